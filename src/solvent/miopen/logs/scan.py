"""Finds the commands, keys and results in one line, among whatever else it holds."""

from __future__ import annotations

import difflib
import functools
import json
import re
from collections.abc import Iterator

from solvent.core import registry
from solvent.errors import UsageError
from solvent.miopen import find_db
from solvent.miopen.driver import bases
from solvent.miopen.logs import logged_command, parsed_command
from solvent.miopen.logs.parsed_command import ParsedCommand, Place
from solvent.miopen.logs.shell import MAX_COMMAND_LENGTH, has_variable

ParsedCommands = tuple[ParsedCommand, ...]

# "#7 1.25 " is the prefix of `docker build`, and "::debug::" that of GitHub's runners.
COMMENT = r"#(?!\d+ \d+\.\d+ )|//|```\w*$|::(?!\w+::)|@?(?i:rem)\s"
DRIVERS = ("MIOpenDriver", "MIOpenDriver.exe")
_MAX_CACHED_LENGTH = 1024
_FLAG = r"""["']?(?:--[A-Za-z]|-[A-Za-z_!@#$%^&~])"""
_FIELDS = r"\w++\s++(?:[bt]?fp?\d\d\s[^=]{0,80}=|\w++\s++[xy]=\d)"
_ARGUMENTS = re.compile(rf"""["']?\s++(?:{_FLAG}|["']?[$%]|{_FIELDS})""")
_SURE_ARGUMENTS = re.compile(rf"\s++(?:(?:--?[A-Za-z]\w*+\s++\d++\s*+){{2}}|{_FIELDS})")
_UTILITIES = ("cat", "sum")
"""MIOpenDriver has bases of these names too."""
_START = re.compile(
    rf"""\s*+(?:(?P<nothing>$|{COMMENT})|(?P<key>{find_db.KEY_START})|(?P<json>\{{)"""
    rf"""|["']?(?P<name>\w{{1,40}}+)(?={_ARGUMENTS.pattern}))"""
)
_PROGRAM = re.compile(
    r"""(?:(?P<driver>MIOpenDriver(?:\.exe)?)|(?<![\w.-])solvent(?:\.exe)?|(?P<variable>\$\{?(?:env:)?\w++|%\w++%))
        ["')}`]{0,3}\s++(?=["']?(?P<name>[\w?$%{}@*]{1,40}+))""",
    re.VERBOSE,
)
_ANY_FLAG = re.compile(r" --?[A-Za-z]\w*+\s")
_TWO_FLAGS = re.compile(r"""(?<![^\s"'`])(\w{3,40}+)(?=\s++(--?[A-Za-z]\w*+)\s++\S++\s++(--?[A-Za-z]\w*+)\s++\S)""")
_UNIQ_COUNT = re.compile(r"(?=.{7} \S) {1,6}+([1-9][0-9]*+)(?<=^.{7}) ")
"""`uniq -c` pads to seven columns. A number that fills them may be a thread's id or a time."""
_CALL = re.compile(r"\S++(?: [^\s-]\S*+)++ -S \S++ --device (?:cpu|cuda)")
"""What `log_calls` writes after the program's name."""
_RESULT = re.compile(r'"problem":\s*+"\s*+(?P<line>(?P<name>\w++)[^"]*+)"')
_COUNT = re.compile(r'"count":\s*+"?([0-9]{1,18})(?:\.0++)?"?\s*+(?:[,}]|$)')
_BETWEEN_OBJECTS = re.compile(r"\}\s*+,?\s*+\{")
_COMMENT_WITHIN = re.compile(r"\s#(?![\d#])")
_ONLY_A_PATH = re.compile(r"""\s*+(?:\w++=\S*+\s++)*+(?:["'][^"']*+|\S*+)""")
_ASSIGNMENT = re.compile(r"""=["'][^\s"']*+$""")
_NOT_RUN = re.compile(
    r"(?:^|[{(]|\b(?:do|then|if) )\s*+@?"
    r"(?i:(?P<searches>[efpz]?grep|rg|sed|awk|findstr|select-string)|echo|printf|write-host|cp|mv|ln|ls|chmod)\s"
)
_QUOTED = re.compile(r"""(?<!\w)(?:"[^"]*+"|'[^']*+')""")
_PROSE = re.compile(r"\w++\s++[A-Za-z][^-=$%]*+")
_ASSIGNED = "the command is kept in a variable, and flags that are added where that is used are not seen"
_COUNTED = "the number that starts the line is taken as a count from `uniq -c`, as are others below a million"
_DEFAULTS = "the command has no flags, so it is taken with the driver's defaults"
_UNENDED = "the logged call lacks its -S and --device, so it may be cut short"
_FINDING = "this call "
"""The start of what `check_numerics` says of a call, which `log_calls` has already logged."""


def scan_counted(line: str) -> ParsedCommands | None:
    """The commands in a line, as `scan` finds them, times any count that `uniq -c` has put before it."""
    if not (line.startswith(" ") and (count := _UNIQ_COUNT.match(line))):
        return scan(line)
    found = scan(line[count.end() :])
    return found and tuple(m._replace(calls=m.calls * int(count[1]), notes=(*m.notes, _COUNTED)) for m in found)


def scan(line: str) -> ParsedCommands | None:
    """The commands in a line: none for a comment or a blank line, and None for other text."""
    start = _START.match(line)
    if start and start["nothing"] is not None:
        return ()
    if start and start["key"]:
        return (parsed_command.of_find_db(line),)
    if '"problem"' in line and (results := tuple(_results(line))):
        return results
    if start and start["name"] and _is_bare(start["name"], line, start.end()):
        return _cached_commands(line, start.start("name"))
    # A log's prefixes differ from line to line, so only the rest is looked up.
    at = line.find("Command [")
    if at < 0 and " --device " in line and _CALL.match(line, line.find("solvent ") + len("solvent ")):
        at = line.find("solvent ")
    if at >= 0 and "MIOpenDriver" not in (prefix := line[:at]) and "solvent " not in prefix and _FINDING not in prefix:
        return _cached_commands(line[at:]) or None
    if "MIOpenDriver" in line or "solvent" in line or "$" in line or "%" in line[:1] or _ANY_FLAG.search(line):
        return _cached_commands(line) or None
    return () if start and start["json"] and _is_object(line) else None


@functools.lru_cache(1024)
def is_name(word: str) -> bool:
    """Whether a command can start with the word."""
    return bases.is_known(word) or word in registry.primitive_names()


@functools.lru_cache(1024)
def _is_meant(word: str) -> bool:
    """Whether the word is a base's or primitive's name, or a misspelling of one."""
    names = [*bases.BASES, *registry.primitive_names()]
    return is_name(word) or (len(word) > 3 and bool(difflib.get_close_matches(word.lower(), names, 1, 0.75)))


def _is_bare(name: str, line: str, at: int) -> bool:
    """Whether `name` starts a command. Scripts run other programs too, so a misspelt name needs more evidence."""
    return name not in _UTILITIES and (is_name(name) or (bool(_SURE_ARGUMENTS.match(line, at)) and _is_meant(name)))


def _cached_commands(text: str, bare_at: int = -1) -> ParsedCommands:
    return (_commands if len(text) <= _MAX_CACHED_LENGTH else _commands.__wrapped__)(text, bare_at)


@functools.lru_cache(parsed_command.CACHED)
def _commands(text: str, bare_at: int) -> ParsedCommands:
    head, *parts = logged_command.PREFIX.split(text)
    found = list(_written(head, bare_at))
    for part in parts:
        read, rest = logged_command.commands(part)
        found += [*read, *_written(rest)]
    return tuple(found or _after_another_name(text))


def _written(text: str, bare_at: int = -1) -> Iterator[ParsedCommand]:
    """The commands that MIOpen's logger did not write."""
    programs = list(filter(_starts_command, _PROGRAM.finditer(text)))
    ends = [*(program.start() for program in programs), len(text)]
    if bare_at >= 0:
        read = parsed_command.of_text(_own_part(text, bare_at, ends[0]), text[:bare_at])
        # MIOpen prints its RNN commands bare, even in a log.
        yield read._replace(place=Place.BARE if read.problems or "rnn" not in text[: ends[0]] else Place.ALONE)
    last, opened = max(bare_at, 0), ""
    for program, end in zip(programs, ends[1:], strict=True):
        before, command = text[last : program.start()], _own_part(text, program.end(), end)
        if has_comment(before):
            return
        opened = "".join(opener for opener in "\"'`(" if opener in before or opener in opened)
        is_alone = not last and _ONLY_A_PATH.fullmatch(before) and not program["variable"]
        last = program.end()
        if call := _CALL.match(command):
            yield parsed_command.of_text(call[0])._replace(calls=int(_FINDING not in before), place=Place.EMBEDDED)
            continue
        read = parsed_command.of_text(command, opened)._replace(place=Place.ALONE if is_alone else Place.EMBEDDED)
        if read.fault and _PROSE.fullmatch(command):
            continue
        if (not_run := _not_run(before)) or _is_excerpt(before, command):
            if read.problems and _ANY_FLAG.search(command) and not (not_run and not_run["searches"]):
                yield read._replace(calls=0)
        elif _ASSIGNMENT.search(before[-_MAX_CACHED_LENGTH:]) and not program[0].rstrip().endswith(("'", '"')):
            has_flags = _ARGUMENTS.match(text, program.end("name"))
            yield read._replace(notes=(*read.notes, _ASSIGNED)) if has_flags else ParsedCommand(fault=_ASSIGNED)
        elif before.endswith("solvent: "):
            yield read._replace(notes=(*read.notes, _UNENDED))
        elif not is_alone and not _ARGUMENTS.match(text, program.end("name")):  # it may be prose
            yield read._replace(notes=(*read.notes, _DEFAULTS))
        else:
            yield read


def has_comment(before: str) -> bool:
    return "#" in before and bool(_COMMENT_WITHIN.search(_QUOTED.sub("", before)))


def _not_run(before: str) -> re.Match[str] | None:
    """Finds a program, such as echo or grep, that takes the command as mere text."""
    return _NOT_RUN.search(re.split(r"[;|&]", before[-_MAX_CACHED_LENGTH:])[-1])


def _starts_command(program: re.Match[str]) -> bool:
    """Whether a program's name starts a command, as prose and other tools' arguments name the programs too."""
    name, text, at = program["name"], program.string, program.end("name")
    has_arguments = bool(_ARGUMENTS.match(text, at))
    if program["driver"] or "driver" in (program["variable"] or "").lower():
        return is_name(name) or has_variable(name) or has_arguments
    if program["variable"]:
        return has_arguments and _is_meant(name.partition("$")[0])
    return is_name(name.partition("$")[0]) or (has_arguments and _is_meant(name))


def _own_part(text: str, start: int, end: int) -> str:
    """A command's text, without the start of a next one that is glued to it."""
    part = text[start : min(end, start + MAX_COMMAND_LENGTH)].partition("MIOpen(")[0]
    if start + len(part) == end < len(text):
        word = part[part.rfind(" ") + 1 :]
        if path := re.search(r"\.{0,2}/", word):
            return part[: len(part) - len(word) + path.start()]
    return part


def _is_excerpt(before: str, command: str) -> bool:
    """Whether the text is the part of a command that PowerShell quotes beside its first error."""
    return before.startswith("+ ") and command.rstrip().endswith("...")


def _after_another_name(text: str) -> Iterator[ParsedCommand]:
    """Commands after a wrapper, a renamed driver or a list's markup."""
    for found in _TWO_FLAGS.finditer(text, 0, MAX_COMMAND_LENGTH):
        (name, *flags), before = found.groups(), text[: found.start()]
        if name in _UTILITIES or not is_name(name) or not before.strip() or has_comment(before) or _not_run(before):
            continue
        word = (before.rstrip("\"'`").split() or [""])[-1]
        if word in ("-m", "--mode") or word.endswith(DRIVERS):  # `conv` is a mode too; the driver had its turn
            continue
        read = parsed_command.of_text(text[found.start() :], before)
        if read.problems:
            note = _ASSIGNED if word.endswith("=") else f"{word!r} is taken for the driver"
            yield read._replace(notes=(*read.notes, note)) if re.search("[A-Za-z][^,]*+$", word) else read
        elif not _ANY_FLAG.match(f" {word} ") and _takes(name, *flags):
            yield read


def _takes(name: str, *flags: str) -> bool:
    """Whether the base has these flags. Other programs have subcommands of the same names, but seldom the flags."""
    try:
        return set(flags) <= {spelling for flag in bases.base(name).flags for spelling in flag.spellings}
    except UsageError:  # an unsupported base has no table
        return bases.is_known(name) and all(len(flag) == 2 for flag in flags)


def _results(line: str) -> Iterator[ParsedCommand]:
    """The records or --json results in a line. A problem has many of those, so only a `count` tells of calls."""
    place = Place.ALONE if line.lstrip().startswith("{") else Place.EMBEDDED
    for text in _BETWEEN_OBJECTS.split(line):
        if (found := _RESULT.search(text)) and is_name(found["name"][:40]):
            read, count = parsed_command.of_text(found["line"]), _COUNT.search(text)
            if "{" not in line:
                read = read._replace(notes=("counts are read only from JSON with one object a line",))
            elif not count and '"count"' in text:
                read = read._replace(notes=("the count is no whole number, and is taken as 1",))
            yield read._replace(calls=int(count[1]) if count else 0, place=place)


def _is_object(line: str) -> bool:
    """Whether the line is a JSON object without a problem, such as a benchmark's summary among its results."""
    try:
        return "problem" not in json.loads(line)
    except (ValueError, RecursionError):
        return False
