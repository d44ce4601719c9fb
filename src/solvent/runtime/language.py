"""Triton's language, or stand-ins that let kernel modules be imported without it."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from typing import Any

from solvent.runtime.locks import open_after_fork

TESTED_RELEASES = ((3, 6), (3, 7), (3, 8), (3, 9))
"""The Triton releases that the tests compile with. A later one is tried too, as first use checks each kernel."""

tl: Any
gl: Any = None
VERSION: str | None
RELEASE: tuple[int, ...] = ()
UNAVAILABLE: str | None
"""Why kernels cannot be used, or None."""
INTERPRETING = False

try:
    import triton
    import triton.language
except Exception as error:  # a broken installation raises more than ImportError
    tl = VERSION = None
    UNAVAILABLE = f"Triton cannot be imported ({error})"
else:
    tl = triton.language
    VERSION = triton.__version__
    UNAVAILABLE = None
    RELEASE = tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))
    if min(TESTED_RELEASES) > RELEASE:
        UNAVAILABLE = f"Triton {VERSION} is too old (use 3.6 or later)"
    else:
        INTERPRETING = triton.knobs.runtime.interpret

NO_GLUON = UNAVAILABLE
"""Why Gluon kernels cannot be used, or None."""
if not NO_GLUON:
    try:
        from triton.experimental import gluon

        gl = gluon.language
    except Exception as error:
        NO_GLUON = f"Gluon cannot be imported ({error})"

_unhashed: list[Any] = []
_hashing = open_after_fork(threading.Lock())


def jit(function: Callable[..., Any]) -> Any:
    if VERSION is None:
        return function
    _unhashed.append(kernel := triton.jit(function))
    return kernel


def ptx_jit(function: Callable[..., Any]) -> Any:
    """Decorates a Triton kernel that calls Solvent's own builtins, whose code Triton leaves out of its cache key."""
    kernel = jit(function)
    kernel.has_builtins = True
    return kernel


def gluon_jit(function: Callable[..., Any]) -> Any:
    """Decorates a Gluon kernel. Its helpers take `jit`, and are compiled in their caller's language."""
    if NO_GLUON or INTERPRETING:
        return jit(function)
    _unhashed.append(kernel := gluon.jit(function))
    return kernel


def builtin(function: Callable[..., Any]) -> Any:
    """Marks Python code that kernels call while they are compiled."""
    function.__triton_builtin__ = True  # type: ignore[attr-defined]
    return function


@builtin
def is_compiled_for_nvidia(_semantic: Any = None) -> Any:
    """Tells a kernel whether it may use PTX. The interpreter gives no `_semantic`."""
    return tl.constexpr(_semantic is not None and _semantic.builder.options.backend_name == "cuda")


def hash_in_order() -> None:
    """Hashes all kernels in the order of their definition. Call it before hashing any one of them.

    Triton's key for a kernel depends on which of its helpers were hashed earlier. Left to the order
    of use, a process would miss in the disk cache what another has compiled.
    """
    with _hashing:
        while _unhashed:
            hash(_unhashed.pop(0))
