"""The words of a problem's line, and the limits of its tensors.

A tensor is `shape[:cl|:strides][@alignment][/type]`, with the type only where it is not the line's. A list joins
tensors with commas. `3of768` is a repeat, and the name of an earlier list stands for its tensors. No character of a
line means anything to a shell.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from solvent.core.tensor_spec import Shape, TensorSpec, join, split
from solvent.errors import UsageError
from solvent.framework.windows import MIN_GEOMETRY
from solvent.runtime.cache import by_sizes
from solvent.runtime.dtypes import BY_NAME, FLOAT_NAMES, FLOAT_TYPES, type_name, type_names

TensorList = tuple[TensorSpec, ...]

ELEMENT_LIMIT = 2**48
MAX_LIST_LENGTH = 2**20
_REPEAT = re.compile(r"([1-9]\d{0,6})of")


class Line(dict[str, str]):
    """The words after a primitive's name: a direction, a type, and then `name=value` fields and bare flags."""

    def __init__(self, primitive: str, words: Sequence[str], kinds: Sequence[str] = FLOAT_NAMES) -> None:
        if len(words) < 2 or words[1] not in kinds:
            raise UsageError(f"a problem starts with {primitive!r}, a direction and a type ({', '.join(kinds)})")
        super().__init__(word.partition("=")[::2] for word in words[2:])
        self.direction, self.kind = words[:2]
        self.dtype = BY_NAME.get(self.kind, torch.float32)

    def expect(self, required: Sequence[str], optional: Sequence[str], flags: Sequence[str] = ()) -> None:
        """Refuses a line that lacks a required field, has an unknown one, or gives a flag a value."""
        flags = [*flags, "deterministic"]
        known = dict.fromkeys([*required, *optional, *flags])
        if unknown := self.keys() - known.keys():
            raise UsageError(f"unknown field {min(unknown)!r}; expected one of {', '.join(known)}")
        if missing := set(required) - self.keys():
            raise UsageError(f"the problem lacks {min(missing)}=")
        for name in filter(self.get, flags):
            raise UsageError(f"{name} takes no value")

    def flag(self, name: str) -> bool:
        return name in self

    def tensor(self, name: str) -> TensorSpec:
        return self._tensor(self[name], name)

    def _tensor(self, text: str, name: str) -> TensorSpec:
        layout, dtype = self._split_type(text, name)
        return TensorSpec.parse(layout, dtype, name)

    def _split_type(self, text: str, name: str) -> tuple[str, torch.dtype]:
        text, slash, kind = text.partition("/")
        if slash and kind not in BY_NAME:
            raise UsageError(f"the type of {name} must be one of {', '.join(BY_NAME)}, not {kind!r}")
        return text, BY_NAME[kind] if slash else self.dtype

    def tensor_list(self, name: str) -> TensorList:
        source = self[name].partition("/")[0]
        if source in self and source != name and self[source].partition("/")[0] not in self:
            _, dtype = self._split_type(self[name], name)
            return tuple(replace(spec, dtype=dtype) for spec in self.tensor_list(source))
        return tuple(self._expand(self[name], name))

    def _expand(self, text: str, name: str) -> list[TensorSpec]:
        specs = list[TensorSpec]()
        for item in text.split(","):
            repeat = _REPEAT.match(item)
            count, tensor = (int(repeat[1]), item[repeat.end() :]) if repeat else (1, item)
            if len(specs) + count > MAX_LIST_LENGTH:
                raise UsageError(f"{name} is beyond the limit of 2^20 tensors")
            specs += [self._tensor(tensor, name)] * count
        return specs

    def data_type(self, name: str) -> torch.dtype:
        return BY_NAME[str(self.choice(name, list(BY_NAME)))]

    def integer(self, name: str) -> int:
        if not re.fullmatch(r"-?\d{1,18}", self[name]):
            raise UsageError(f"{name} must be a whole number, not {self[name]!r}")
        return int(self[name])

    def choice(self, name: str, choices: Sequence[str]) -> str | None:
        if name in self and self[name] not in choices:
            raise UsageError(f"{name} must be one of {', '.join(choices)}, not {self[name]!r}")
        return self.get(name)

    def per_axis(self, name: str, rank: int, least: int) -> Shape:
        """One value for each axis, from one for all or one for each. `least` is also the default."""
        values = split(self.get(name, str(least)), name)
        if len(values) not in (1, rank) or min(values) < least:
            raise UsageError(f"{name} must be one value or one for each axis, none below {least}")
        return values * (rank // len(values))

    def windows(self, rank: int) -> tuple[Shape, Shape, Shape]:
        stride, padding, dilation = (self.per_axis(name, rank, least) for name, least in MIN_GEOMETRY.items())
        return stride, padding, dilation


def words_of(values: Mapping[str, Any], dtype: torch.dtype) -> list[str]:
    """The words for these fields in a line whose type is `dtype`. None, False and an empty list have none."""
    words, lists = [], dict[str, TensorList]()
    for name, value in values.items():
        if value is None or value is False:
            continue
        kind = type(value)
        if kind is TensorSpec:
            words.append(f"{name}={value}" if value.dtype is dtype else f"{name}={value}/{type_name(value.dtype)}")
        elif kind is not tuple:
            words.append(name if value is True else f"{name}={type_name(value) if kind is torch.dtype else value}")
        elif value and type(value[0]) is TensorSpec:
            words.append(f"{name}={_list_text(name, value, dtype, lists)}")
        elif value:
            words.append(f"{name}={join(value)}")
    return words


@by_sizes
def window_values(stride: Shape, padding: Shape, dilation: Shape) -> Mapping[str, Shape]:
    """The geometry that a line shows, which is what differs from the default on some axis."""
    given = zip(MIN_GEOMETRY.items(), (stride, padding, dilation), strict=True)
    return {name: values for (name, default), values in given if set(values) != {default}}


def _list_text(name: str, specs: TensorList, dtype: torch.dtype, earlier: dict[str, TensorList]) -> str:
    """`earlier` has the lists that the line has spelled out so far, and gains this one if it is new."""

    def suffix(spec: TensorSpec) -> str:
        return "" if spec.dtype == dtype else f"/{type_name(spec.dtype)}"

    if all(spec.dtype == specs[0].dtype for spec in specs):
        for source, others in earlier.items():
            if len(others) == len(specs) and all(str(a) == str(b) for a, b in zip(specs, others, strict=True)):
                return source + suffix(specs[0])
    earlier[name] = specs
    runs = [(text, len(list(run))) for text, run in itertools.groupby(f"{spec}{suffix(spec)}" for spec in specs)]
    return ",".join(text if count == 1 else f"{count}of{text}" for text, count in runs)


def check_spec(name: str, spec: TensorSpec, dtypes: tuple[torch.dtype, ...] = FLOAT_TYPES) -> None:
    for size in spec.shape:  # `min` would tie a compiled graph to the order of its sizes
        if size < 1:
            raise UsageError(f"{name}={spec} is empty")
    if spec.numel > ELEMENT_LIMIT or spec.span > ELEMENT_LIMIT:
        raise UsageError(f"{name}={spec} is beyond the limit of 2^48 elements")
    if spec.dtype not in dtypes:
        raise UsageError(f"{name} has type {spec.dtype}, but must be one of {type_names(dtypes)}")


def half_batch(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=(spec.shape[0] // 2, *spec.shape[1:]))
