"""Hands a Gluon kernel to Triton's compiler. Import it only where Gluon is available."""

from __future__ import annotations

from typing import Any

from triton.compiler import code_generator
from triton.experimental.gluon._runtime import GluonASTSource

from solvent.runtime import tensor_map
from solvent.runtime.language import RELEASE, tl

_parse_type = code_generator.str_to_ty
_GENERIC = "descriptor" if RELEASE >= (3, 9) else 0
"""The generic address space, in which a TMA descriptor is passed."""


def _parse_type_or_map(name: Any, *more: Any) -> Any:
    """Parses a TMA descriptor's type as a generic pointer, because Triton's own descriptors cannot reach inline PTX."""
    if type(name) is tuple:
        return tl.tuple_type([_parse_type_or_map(each, *more) for each in name])
    return tl.pointer_type(tl.int8, _GENERIC) if name == tensor_map.TYPE_NAME else _parse_type(name, *more)


code_generator.str_to_ty = _parse_type_or_map


def _map_paths(types: Any, path: tuple[int, ...] = ()) -> list[tuple[int, ...]]:
    """Where the TMA descriptors lie among nested tuples of types."""
    if not isinstance(types, tuple):
        return [path] * (types == tensor_map.TYPE_NAME)
    return [found for i, each in enumerate(types) for found in _map_paths(each, (*path, i))]


class Source(GluonASTSource):  # type: ignore[misc]
    def __init__(self, kernel: Any, signature: dict[str, Any], constants: Any, attributes: dict[Any, Any]) -> None:
        maps = {path: [["tt.nv_tma_desc", 1]] for path in _map_paths(tuple(signature.values()))}
        super().__init__(kernel, signature, constants, attributes | maps)
