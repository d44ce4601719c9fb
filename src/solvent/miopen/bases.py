"""All base arguments of the driver."""

from __future__ import annotations

import difflib

from solvent.errors import UsageError
from solvent.miopen import conv
from solvent.miopen.command import Base

BASES: dict[str, Base] = {**conv.BASES}


def base(name: str) -> Base:
    if name not in BASES:
        nearest = difflib.get_close_matches(name, BASES, 1)
        hint = f" (the nearest is {nearest[0]})" if nearest else ""
        raise UsageError(f"unknown command {name!r}{hint}; the driver has {', '.join(BASES)}")
    return BASES[name]
