"""Which functions a trace may run, which it records, and which end it."""

from __future__ import annotations

import builtins
import dis
import functools
import itertools
import operator
from collections import OrderedDict
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F

_PURE = (
    *(abs, all, any, bool, dict, divmod, enumerate, filter, float, int, iter, len, list, map, max, min, next, pow),
    *(range, reversed, round, set, slice, sorted, str, sum, tuple, zip, OrderedDict),
    *(itertools.chain, itertools.islice, itertools.repeat, operator.index),
)
_OPERATOR_MODULES = (
    *("torch", "torch.functional", "torch.nn.functional"),
    *("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special"),
)
_FACTORIES = ("arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "tensor", "zeros")
_FORBIDDEN = {
    "PUSH_EXC_INFO": "has a `try` or `with` block",
    "STORE_GLOBAL": "sets a global variable",
    "DELETE_GLOBAL": "sets a global variable",
    "IMPORT_NAME": "imports a module",
    "MATCH_CLASS": "has a `match` statement",
    "MATCH_SEQUENCE": "has a `match` statement",
    "MATCH_MAPPING": "has a `match` statement",
}


def is_pure(function: Any) -> bool:
    """Whether it reaches its arguments only through their special methods, and nothing else at all."""
    is_exception = isinstance(function, type) and function is getattr(builtins, function.__name__, None)
    return (
        any(function is pure for pure in _PURE)
        or (is_exception and issubclass(function, Exception))
        or (type(function) is type(len) and function.__module__ == "math")
    )


def is_operator(function: Any, has_tensors: bool) -> bool:
    """Whether a call of it is recorded. Without tensors, most of PyTorch's functions ask for or change its state."""
    name = getattr(function, "__name__", "_")
    if function is torch._assert:
        return True
    if isinstance(function, type) or getattr(function, "__module__", None) not in _OPERATOR_MODULES:
        return False
    if name.startswith(("_", "is_")) or name == "multi_head_attention_forward":  # they may return None or a truth value
        return False
    return has_tensors or name in _FACTORIES


def is_idle(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether it is a dropout that returns its input itself."""
    is_dropout = any(function is each for each in (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d))
    return is_dropout and len(args) > 2 and (args[2] is False or (type(args[1]) in (int, float) and args[1] == 0))


@functools.lru_cache(4096)
def why_impure(code: CodeType, outer: tuple[str, ...] | None = None) -> str | None:
    """What the code does that no stand-in for its variables would notice. `outer` are the ones that outlive it."""
    outer = code.co_freevars if outer is None else outer
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname in _FORBIDDEN:
            return _FORBIDDEN[instruction.opname]
        if instruction.opname in ("STORE_DEREF", "DELETE_DEREF") and instruction.argval in outer:
            return "sets a nonlocal variable"
        if instruction.opname == "IS_OP" and before.opname != "LOAD_CONST":
            return "compares objects with `is`"
    inner = (why_impure(constant, outer) for constant in code.co_consts if isinstance(constant, CodeType))
    return next(filter(None, inner), None)
