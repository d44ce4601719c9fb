"""The digest of code does not depend on the version of Python, or on state."""

import functools

from solvent.runtime.code_digest import code_digest

SIZES = {"small": (1, 2.5), "large": frozenset("abc")}
calls = 0


class Scaler:
    FACTOR = 3

    def __init__(self, offset):
        self._offset = offset

    @functools.cached_property
    def _cache(self):
        return {}

    @functools.cached_property
    def total(self):
        return self._offset + self.FACTOR

    def __call__(self, x):
        return self._cache.setdefault(x, x * self.total)


def many_kinds_of_syntax(x, *rest, width=4, **more):
    global calls
    calls += 1
    squares: list[int] = [i * i for i in range(x) if i not in SIZES["small"]]
    text = f"{x:>{width}} {rest!r}" "tail" f"{more}"  # fmt: skip
    try:
        match squares:
            case [first, *_] if first:
                return Scaler(first)(x)
    except (KeyError, TypeError) as error:
        raise ValueError(text) from error

    def inner(y=1):
        return {key: (lambda: y) for key in text[::2]}

    return inner


def test_the_digest_is_the_same_on_every_python():
    """Stored revisions depend on it, so a change of this value makes every record stale."""
    assert code_digest(many_kinds_of_syntax) == "8eb794ffaae8d4be"


def test_values_count_and_state_does_not():
    scaler = Scaler(1)
    before = code_digest((scaler, many_kinds_of_syntax))
    assert (scaler(2), many_kinds_of_syntax(3).__name__) == (8, "inner")
    assert code_digest((scaler, many_kinds_of_syntax)) == before != code_digest((Scaler(2), many_kinds_of_syntax))


def test_a_function_without_source_is_hashed_by_its_bytecode():
    one, same, other = (code_digest(eval(f"lambda x: x + {number}", {"__name__": "typed"})) for number in (1, 1, 2))
    assert one == same != other


def test_an_attribute_counts_where_it_hides_a_default_of_the_class():
    usual, other = Scaler(1), Scaler(1)
    other.FACTOR = 4
    assert code_digest(usual) != code_digest(other)


def test_the_hint_of_an_assignment_counts_only_if_it_makes_a_constant():
    def plain(x):
        y = x
        return y

    def hinted(x):
        y: int
        y: float = x
        return y

    def constant(x):
        y: "tl.constexpr" = x  # noqa: F821, UP037
        return y

    assert code_digest(plain) == code_digest(hinted) != code_digest(constant)
