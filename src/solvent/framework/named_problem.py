"""The base of the problems whose tensors have names, and whose line follows from their fields."""

from __future__ import annotations

import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, fields, replace
from typing import Any, ClassVar, Self, TypeVar

import torch

from solvent.activations.spec import Activation
from solvent.core.problem import Problem
from solvent.core.tensor_spec import TensorSpec, split
from solvent.errors import UsageError
from solvent.framework.problem_lines import Line, TensorList, check_spec, words_of
from solvent.runtime.dtypes import FLOAT_TYPES, type_name

Specs = Mapping[str, TensorSpec | TensorList | None]
Given = Mapping[str, Any]
"""A call's tensors, lists of tensors and scalars, by name."""

_READERS: dict[str, Callable[[Line, str], Any]] = {
    "Activation": lambda line, name: Activation.parse(line[name]),
    "Shape": lambda line, name: split(line[name], name),
    "TensorList": Line.tensor_list,
    "TensorSpec": Line.tensor,
    "bool": lambda line, name: True,
    "int": Line.integer,
    "str": Line.__getitem__,
    "torch.dtype": Line.data_type,
}
"""How to read a field, by its annotation."""
_LONG_LIST = 16


class NamedProblem(Problem):
    """A subclass is a frozen dataclass with the fields `direction` and `deterministic`, and any of the kinds above.

    Its line has a word for each field that differs from its default. A list of tensors is one field, and as many
    consecutive inputs or outputs, which are named `param[0]`, `param[1]` and so on.
    """

    choices: ClassVar[Mapping[str, Collection[str]]] = {}
    """The words that each `str` field may hold."""
    dtypes: ClassVar[tuple[torch.dtype, ...]] = FLOAT_TYPES
    """The types that the fields may have or hold."""

    def __post_init__(self) -> None:
        for name, allowed in {"direction": self.directions, **self.choices}.items():
            if getattr(self, name) not in (None, *allowed):
                raise UsageError(f"{name} must be one of {', '.join(allowed)}, not {getattr(self, name)!r}")
        for name, spec in self.given_specs.items():
            check_spec(name, spec, self.dtypes)
        self.canonicalize()

    def canonicalize(self) -> None:
        """Checks the fields, and gives those that can be spelled in several ways one spelling."""

    def set(self, **values: Any) -> None:
        """Changes fields of the frozen problem. Only `canonicalize` may call it."""
        vars(self).update(values)

    @abstractmethod
    def tensors(self) -> tuple[Specs, Specs]:
        """The inputs and the outputs, by name and in order. None and an empty list stand for an absent one."""

    @property
    def in_place(self) -> Collection[str]:
        """The names of the inputs, or lists of inputs, that a call changes. Absent ones may be among them."""
        return ()

    @property
    def dtype(self) -> torch.dtype:
        """The type in the problem's line, which is that of the first tensor among its fields."""
        return next(_flattened(self._tensor_fields()))[1].dtype

    @property
    def given_specs(self) -> dict[str, TensorSpec]:
        """The tensors that the fields hold, which may have any layout."""
        return dict(_flattened(self._tensor_fields()))

    @functools.cached_property
    def named_inputs(self) -> dict[str, TensorSpec]:
        return dict(_flattened(self.tensors()[0]))

    @functools.cached_property
    def named_outputs(self) -> dict[str, TensorSpec]:
        return dict(_flattened(self.tensors()[1]))

    @functools.cached_property
    def inputs(self) -> TensorList:
        return tuple(self.named_inputs.values())

    @functools.cached_property
    def outputs(self) -> TensorList:
        return tuple(self.named_outputs.values())

    @functools.cached_property
    def updated(self) -> tuple[int, ...]:
        names = self.in_place
        return tuple(i for i, name in enumerate(self.named_inputs) if list_name(name) in names)

    @functools.cached_property
    def input_positions(self) -> dict[str, int | slice]:
        """Where each input, list of inputs and scalar lies in the flat sequence that an invoker takes."""
        return _positions({**self.tensors()[0], **dict.fromkeys(self.scalars, True)})

    @functools.cached_property
    def output_positions(self) -> dict[str, int | slice]:
        return _positions(self.tensors()[1])

    def by_name(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """An invoker's inputs and scalars by name. A list of tensors is one entry."""
        return {name: inputs[position] for name, position in self.input_positions.items()}

    def halved(self) -> Self | None:
        """Long lists lose their second half. In short ones, the largest tensors lose half their outermost dimension."""
        lists = {name: specs for name, specs in self._tensor_fields().items() if isinstance(specs, tuple) and specs}
        halves: dict[str, Any]
        if (longest := max(map(len, lists.values()), default=0)) >= _LONG_LIST:
            halves = {name: specs[: longest // 2] for name, specs in lists.items() if len(specs) == longest}
        else:
            everything = list(itertools.chain(*lists.values()))
            least = max((spec.numel for spec in everything), default=0) // 4
            dims = {spec.shape: outermost_dim(spec) for spec in everything if spec.shape and spec.numel >= least}
            dims = {shape: dim for shape, dim in dims.items() if shape[dim] >= 4}
            if not dims:
                return None
            halves = {
                name: tuple(half_along(spec, dims[spec.shape]) if spec.shape in dims else spec for spec in specs)
                for name, specs in lists.items()
            }
        return self._if_legal(halves)

    def _if_legal(self, changes: Mapping[str, Any]) -> Self | None:
        try:
            return replace(self, **changes)  # type: ignore[type-var]
        except UsageError:  # another field depends on what was changed
            return None

    def _tensor_fields(self) -> Specs:
        return {each.name: getattr(self, each.name) for each in self._fields() if _kind(each).startswith("Tensor")}

    def __str__(self) -> str:
        return self._line

    @functools.cached_property
    def _line(self) -> str:
        values = {each.name: value for each in self._fields() if (value := getattr(self, each.name)) != each.default}
        return " ".join([self.primitive, self.direction, type_name(self.dtype), *words_of(values, self.dtype)])

    @classmethod
    def parse(cls, words: list[str]) -> Self:
        """Reads the words after the primitive's name."""
        line = Line(cls.primitive, words, list(map(type_name, cls.dtypes)))
        kinds = {each.name: _kind(each) for each in cls._fields()}
        required = [each.name for each in cls._fields() if each.default is MISSING]
        flags = [name for name, kind in kinds.items() if kind == "bool" and name != "deterministic"]
        line.expect(required, [name for name in kinds if name not in (*required, *flags, "deterministic")], flags)
        values = {name: _READERS[kinds[name]](line, name) for name in line}
        return cls(**values, direction=line.direction)  # type: ignore[call-arg]

    @classmethod
    @functools.cache
    def _fields(cls) -> list[Field[Any]]:
        """The fields in the order of the line, where keyword-only ones come last."""
        own = [each for each in fields(cls) if each.name != "direction"]  # type: ignore[arg-type]
        return sorted(own, key=lambda each: each.kw_only is True)


N = TypeVar("N", bound=NamedProblem)


def list_name(name: str) -> str:
    """`param` for `param[3]`. Any other name stays as it is."""
    return name.partition("[")[0]


def outermost_dim(spec: TensorSpec) -> int:
    return max(range(len(spec.shape)), key=lambda dim: spec.strides[dim] * (spec.shape[dim] > 1))


def half_along(spec: TensorSpec, dim: int) -> TensorSpec:
    return replace(spec, shape=(*spec.shape[:dim], spec.shape[dim] // 2, *spec.shape[dim + 1 :]))


def _kind(field: Field[Any]) -> str:
    return str(field.type).removesuffix(" | None")


def _flattened(specs: Specs) -> Iterator[tuple[str, TensorSpec]]:
    for name, value in specs.items():
        if isinstance(value, tuple):
            yield from ((f"{name}[{i}]", spec) for i, spec in enumerate(value))
        elif value:
            yield name, value


def _positions(values: Mapping[str, Any]) -> dict[str, int | slice]:
    positions, start = dict[str, int | slice](), 0
    for name, value in values.items():
        if value:
            count = len(value) if isinstance(value, tuple) else 1
            positions[name] = slice(start, start + count) if isinstance(value, tuple) else start
            start += count
    return positions
