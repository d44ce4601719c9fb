"""All base arguments of the driver."""

from __future__ import annotations

import difflib
import re

from solvent.errors import UsageError
from solvent.miopen.driver.command import SUFFIXES, Base
from solvent.miopen.driver.commands import (
    activation,
    adam,
    batch_norm,
    conv,
    ctc,
    dropout,
    fold,
    fusion,
    lrn,
    norm,
    pool,
    reduce,
    rnn,
    softmax,
    tensor_op,
)

_MODULES = (
    conv,
    batch_norm,
    fold,
    pool,
    activation,
    softmax,
    lrn,
    norm,
    reduce,
    tensor_op,
    dropout,
    fusion,
    adam,
    rnn,
    ctc,
)
BASES: dict[str, Base] = {name: each for module in _MODULES for name, each in module.BASES.items()}
_LOGGED_NAMES = {"reducefp": "reduce"}
_ABSENT = "gemm|cat|getitem|rope|kthvalue|glu|softmarginloss|multimarginloss|sum"
_TYPE = "(?:b?fp(?:8|16)|fp32|fp64|int8?)"


def summary() -> str:
    names = [name for name in BASES if not name.endswith(tuple(filter(None, SUFFIXES)))]
    return f"{', '.join(names)}, each also with the suffix {', '.join(filter(None, SUFFIXES))}"


def is_known(name: str) -> bool:
    """Whether it is one of MIOpenDriver's bases, supported or not."""
    plain = re.sub(f"{_TYPE}$", "", name)
    return name in BASES or name in _LOGGED_NAMES or plain in BASES or bool(re.fullmatch(_ABSENT, plain))


def base(name: str) -> Base:
    name = _LOGGED_NAMES.get(name, name)
    if name == "???":
        raise UsageError("??? is how MIOpen logs pooling in a type other than fp32 and fp16; write poolbfp16 for bf16")
    if (typed := re.fullmatch(r"(\w+?)(int8?|b?fp8)", name)) and typed[1] in BASES:
        raise UsageError(f"{name}: the type {typed[2]} is not supported, only fp16, bfp16, fp32 and fp64")
    if absent := re.fullmatch(f"({_ABSENT}){_TYPE}?", name):
        raise UsageError(f"MIOpen's {absent[1]} is not supported; the driver has {summary()}")
    if name not in BASES:
        nearest = difflib.get_close_matches(name, BASES, 1)
        hint = f" (the nearest is {nearest[0]})" if nearest else ""
        raise UsageError(f"unknown command {name!r}{hint}; the driver has {summary()}")
    return BASES[name]
