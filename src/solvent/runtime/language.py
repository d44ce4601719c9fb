"""Triton's language, or stand-ins that let kernel modules be imported without it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

SUPPORTED_VERSIONS = ("3.6", "3.7", "3.8")

tl: Any
jit: Callable[[Callable[..., Any]], Any]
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

    def jit(function: Callable[..., Any]) -> Any:
        return function

else:
    tl = triton.language
    jit = triton.jit
    VERSION = triton.__version__
    UNAVAILABLE = None
    if ".".join(triton.__version__.split(".")[:2]) not in SUPPORTED_VERSIONS:
        UNAVAILABLE = f"Triton {VERSION} is not supported (use {', '.join(SUPPORTED_VERSIONS)})"
    else:
        INTERPRETING = triton.knobs.runtime.interpret
