"""The text that a custom operator's call carries: its problem, its outputs' layouts, and the options.

Exported programs store this text, so it is a stored format with a version. It is JSON that names fields as problem
lines do, and no Python class or module. A field that has its default is left out, and a symbolic size is
`{"symbol": i}`, an index into the operator's `sizes`.

Renaming a field or changing its meaning needs a new `VERSION`, and a step in `_load` that upgrades the old text.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import SymInt

from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.tensor_spec import Shape
from solvent.errors import UsageError
from solvent.runtime.dtypes import BY_NAME, type_name

VERSION = 1
"""Release 0.1 wrote no version."""
_Layout = tuple[Shape, Shape, torch.dtype]


def encode_problem(problem: Problem) -> tuple[str, list[SymInt]]:
    """The text for a problem and its outputs' layouts, and the symbolic sizes that it refers to."""
    places: dict[Any, int] = {}
    sizes: list[SymInt] = []

    def plain(value: Any) -> Any:
        if isinstance(value, SymInt):
            if (place := places.setdefault(value.node.expr, len(sizes))) == len(sizes):
                sizes.append(value)
            return {"symbol": place}
        if isinstance(value, torch.dtype):
            return type_name(value)
        if fields := _fields(type(value)):  # type: ignore[arg-type]
            # Comparing with `==` would tie a compiled graph to a symbolic size's present value.
            items = ((name, getattr(value, name), field.default) for name, field in fields.items())
            return {name: plain(item) for name, item, default in items if item is not default}
        return list(map(plain, value)) if isinstance(value, tuple) else value

    outputs = [plain((spec.shape, spec.strides, spec.dtype)) for spec in problem.outputs]
    return _dump(problem={"direction": problem.direction} | plain(problem), outputs=outputs), sizes


def decode_problem(text: str, sizes: Sequence[Any], classes: Mapping[str, type[Problem]]) -> Problem:
    """`classes` has the primitive's problem class for each direction."""
    stored = _load(text, _upgrade_problem)["problem"]
    if stored["direction"] not in classes:
        raise _from_later_release(f"the direction {stored['direction']!r}")
    problem_class = classes[stored["direction"]]
    if "direction" not in _fields(problem_class):  # the class has only that one
        del stored["direction"]
    return _decoded(stored, problem_class, sizes)  # type: ignore[no-any-return]


def decode_outputs(text: str, sizes: Sequence[Any]) -> list[_Layout]:
    """Each output's shape, strides and type. It forms no problem, whose checks would add guards on symbolic sizes."""
    return [
        (_decoded(shape, Shape, sizes), _decoded(strides, Shape, sizes), _decoded(dtype, torch.dtype, sizes))
        for shape, strides, dtype in _load(text, _upgrade_problem)["outputs"]
    ]


def encode_options(settings: Options) -> str:
    return _dump(options={name: value for name, value in settings._asdict().items() if value not in (None, ())})


@functools.lru_cache(64)
def decode_options(text: str) -> Options:
    return Options.from_json(_load(text, _upgrade_options)["options"])


def _dump(**content: Any) -> str:
    return json.dumps({"version": VERSION, **content}, separators=(",", ":"))


def _load(text: str, upgrade_unversioned: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    stored = json.loads(text)
    if "version" not in stored:
        return upgrade_unversioned(stored)
    if stored["version"] != VERSION:
        raise _from_later_release(f"format {stored['version']}, and this release reads up to format {VERSION}")
    return stored  # type: ignore[no-any-return]


def _from_later_release(what: str) -> UsageError:
    return UsageError(
        f"this program was exported with a newer Solvent: it uses {what}. Upgrade Solvent, or export the model again"
    )


def _upgrade_problem(stored: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1 wrapped every object in one that named its class, and named types as PyTorch does."""

    def unwrapped(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(unwrapped, value)) if isinstance(value, list) else value
        ((kind, content),) = value.items()
        if kind == "size":
            return {"symbol": content}
        if kind == "dtype":
            return type_name(getattr(torch, content))
        implied = {"direction": "bias"} if kind == "BiasProblem" else {}
        return implied | {name: unwrapped(item) for name, item in content.items()}

    return {name: unwrapped(value) for name, value in stored.items()}


def _upgrade_options(stored: list[Any]) -> dict[str, Any]:
    """Release 0.1 stored the options by position, and after them two items that were no settings."""
    names = "find_mode", "workspace_limit", "switches", "find_enforce", "check_numerics", "log_calls"
    return {"options": dict(zip(names, stored, strict=False))}


class _Field(typing.NamedTuple):
    annotation: Any
    default: Any


@functools.cache
def _fields(record: Any) -> dict[str, _Field]:
    """The constructor's arguments of a dataclass or a named tuple. Any other type has none."""
    if dataclasses.is_dataclass(record):
        defaults = {each.name: each.default for each in dataclasses.fields(record) if each.init}
    elif hasattr(record, "_fields"):
        defaults = dict.fromkeys(record._fields, dataclasses.MISSING) | record._field_defaults
    else:
        return {}
    annotations = typing.get_type_hints(record)
    return {name: _Field(annotations[name], default) for name, default in defaults.items()}


def _decoded(value: Any, annotation: Any, sizes: Sequence[Any]) -> Any:
    """A field's value from its JSON. The field's annotation says what to build."""
    if value is None:
        return None
    if isinstance(annotation, types.UnionType):
        annotation, _ = typing.get_args(annotation)  # `X | None`
    if isinstance(value, list):
        item_type, _ = typing.get_args(annotation)  # `tuple[X, ...]`
        return tuple(_decoded(item, item_type, sizes) for item in value)
    if annotation is torch.dtype:
        if value not in BY_NAME:
            raise _from_later_release(f"the type {value!r}")
        return BY_NAME[value]
    if not isinstance(value, dict):
        return value
    if annotation is int:
        return sizes[value["symbol"]]
    fields = _fields(annotation)
    for name in value.keys() - fields.keys():
        raise _from_later_release(f"the field {name!r}")
    return annotation(**{name: _decoded(item, fields[name].annotation, sizes) for name, item in value.items()})
