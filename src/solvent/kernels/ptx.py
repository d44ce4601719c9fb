"""What builtins that emit inline PTX are written with."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from solvent.runtime import language
from solvent.runtime.language import tl


def builtin(function: Callable[..., Any]) -> Any:
    """A builtin that gets constants and tuples as Python values."""

    @functools.wraps(function)
    def unwrapping(*arguments: Any, **keywords: Any) -> Any:
        return function(*map(unwrapped, arguments), **keywords)

    return language.builtin(unwrapping)


def unwrapped(value: Any) -> Any:
    if isinstance(value, tl.tuple):
        return [unwrapped(item) for item in value.values]
    return value.value if isinstance(value, tl.constexpr) else value


def run_ptx(text: str, arguments: Sequence[Any], semantic: Any) -> Any:
    """Runs `text` in every thread. In it, $0 is an integer result and the arguments count from $1."""
    tensors = [semantic.to_tensor(argument) for argument in arguments]
    constraints = ",".join(["=r", *("l" if tensor.dtype.is_ptr() else "r" for tensor in tensors)])
    handles, types = [tensor.handle for tensor in tensors], [tl.int32.to_ir(semantic.builder)]
    call = semantic.builder.create_inline_asm("{\n" + text + "\n}", constraints, handles, types, False, 1)
    return tl.tensor(call.get_result(0), tl.int32)


def numbered(first: int, count: int) -> str:
    return ", ".join(f"${first + i}" for i in range(count))
