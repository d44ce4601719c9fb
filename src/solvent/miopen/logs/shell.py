"""Splits a command into words as shells do, but expands and runs nothing."""

from __future__ import annotations

import re

from solvent.errors import UsageError

MAX_COMMAND_LENGTH = 4096
_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<flag>-[#&$])(?!\S)  # MIOpenDriver's, which lists hold without quotes
      | (?P<redirection>(?P<number>\d{0,19}|[&*])(?:>>?|<<?)[&|]?\s*+(?:
            "[^"]*+" | '[^']*+' | `[^`]*+` | [$>]\((?:[^()]|\([^()]*+\))*+\) | \\[ ] | [^\s;&|<>()"'`]
        )*+)
      | (?P<end>[;&|#]|$)
      | (?P<word>(?:
            (?<![^\s=])(?:"[^"]*+"|'[^']*+') | "\w*+" | '\w*+' | \\. | \$\( | [^\s;&|<>()"'`]
          | <\d++(?:-\d++)*+>  # as in the solver ConvBinWinoRxS<2-3>
        )++)
      | (?P<stray>.)
    )""",
    re.VERBOSE,
)
_QUOTING = re.compile(r"""\\(.)|"([^"]*)"|'([^']*)'""")
_VARIABLE = re.compile(r"\$[\w{(@*]|%[\w%~*]")
_OPENERS = {'"': '"', "'": "'", "`": "`", ")": "("}


def words(text: str, opened: str = "") -> list[str]:
    """The words up to the command's end, without redirections.

    `opened` has the quotes and brackets that come earlier in the line, whose partners end the command too.
    """
    found: list[str] = []
    for token in _TOKEN.finditer(text, 0, MAX_COMMAND_LENGTH):
        if token.end() == MAX_COMMAND_LENGTH:
            raise UsageError(f"the command has more than {MAX_COMMAND_LENGTH:,} characters")
        if word := token["word"] or token["flag"]:
            if "$(" in word:
                raise UsageError("the command takes a value from $(...), which is never run; write the value out")
            found.append(_QUOTING.sub(lambda quoted: quoted[quoted.lastindex or 0], word))
        elif token["redirection"]:
            if token["number"].isdigit() and found and found[-1].startswith("-") and len(found[-1]) == 2:
                found.append(token["number"])  # as in `-F 1>log`
        elif (stray := token["stray"]) and _OPENERS.get(stray, "no partner") not in opened:
            causes = {"`": "the command takes a value from `...`, which is never run; write the value out"}
            raise UsageError("no closing quotation" if stray in "\"'" else causes.get(stray, f"unexpected {stray!r}"))
        else:
            break
    return found


def has_variable(word: str) -> bool:
    return bool(_VARIABLE.search(word))
