"""All base arguments of the driver."""

from __future__ import annotations

import difflib

from solvent.errors import UsageError
from solvent.miopen import batch_norm, conv, fold
from solvent.miopen.command import SUFFIXES, Base

BASES: dict[str, Base] = {**conv.BASES, **batch_norm.BASES, **fold.BASES}


def summary() -> str:
    names = [name for name in BASES if not name.endswith(tuple(filter(None, SUFFIXES)))]
    return f"{', '.join(names)}, each also with the suffix {', '.join(filter(None, SUFFIXES))}"


def base(name: str) -> Base:
    if name not in BASES:
        nearest = difflib.get_close_matches(name, BASES, 1)
        hint = f" (the nearest is {nearest[0]})" if nearest else ""
        raise UsageError(f"unknown command {name!r}{hint}; the driver has {summary()}")
    return BASES[name]
