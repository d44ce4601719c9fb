"""Triton's language, or stand-ins that let kernel modules be imported without it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

SUPPORTED_VERSIONS = ("3.6", "3.7", "3.8")

tl: Any
VERSION: str | None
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
    if ".".join(triton.__version__.split(".")[:2]) not in SUPPORTED_VERSIONS:
        UNAVAILABLE = f"Triton {VERSION} is not supported (use {', '.join(SUPPORTED_VERSIONS)})"
    else:
        INTERPRETING = triton.knobs.runtime.interpret

_unhashed: list[Any] = []
_hashing = threading.Lock()


def jit(function: Callable[..., Any]) -> Any:
    if VERSION is None:
        return function
    _unhashed.append(kernel := triton.jit(function))
    return kernel


def hash_in_order() -> None:
    """Call this before hashing a kernel.

    Triton's key for a kernel depends on which of its helpers were hashed earlier. Left to the order
    of use, a process would miss in the disk cache what another has compiled.
    """
    with _hashing:
        while _unhashed:
            hash(_unhashed.pop(0))
