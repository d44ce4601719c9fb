"""The base of the problems whose tensors have names, and whose line follows from their fields."""

from __future__ import annotations

import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, fields, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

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

Reader = Callable[[Line, str], Any]

_READERS: dict[str, Reader] = {
    "Activation": lambda line, name: Activation.parse(line[name]),
    "Shape": lambda line, name: split(line[name], name),
    "TensorList": Line.tensor_list,
    "TensorSpec": Line.tensor,
    "bool": Line.flag,
    "int": Line.integer,
    "str": Line.__getitem__,
    "torch.dtype": Line.data_type,
}
"""How to read a field, by its annotation."""
_LONG_LIST = 16


class NamedProblem(Problem):
    """A subclass is a frozen dataclass with `direction`, `deterministic` and fields of the types in `_READERS`.

    Its line has a word for each field that differs from its default. A list of tensors is one field, and as many
    consecutive inputs or outputs, which are named `param[0]`, `param[1]` and so on. A problem that spells a field
    in its own way overrides `line_values` and `from_line`.
    """

    choices: ClassVar[Mapping[str, Collection[str]]] = {}
    """The words that each `str` field may hold."""
    dtypes: ClassVar[tuple[torch.dtype, ...]] = FLOAT_TYPES
    """The types that the tensors among the fields may have."""
    math_modes: ClassVar[tuple[str, ...]] = ()
    """Words such as `tf32`, which a line may have in place of `fp32`."""

    def __post_init__(self) -> None:
        if self.direction not in self.directions:
            raise UsageError(f"the direction must be one of {', '.join(self.directions)}, not {self.direction!r}")
        for name, allowed in self.choices.items():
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
        return next(iter(self.given_specs.values())).dtype

    @property
    def given_specs(self) -> dict[str, TensorSpec]:
        """The tensors that the fields hold, which may have any layout."""
        return _flattened(self._tensor_fields())

    @functools.cached_property
    def named_inputs(self) -> dict[str, TensorSpec]:
        return _flattened(self.tensors()[0])

    @functools.cached_property
    def named_outputs(self) -> dict[str, TensorSpec]:
        return _flattened(self.tensors()[1])

    @functools.cached_property
    def inputs(self) -> TensorList:
        return tuple(self.named_inputs.values())

    @functools.cached_property
    def outputs(self) -> TensorList:
        return tuple(self.named_outputs.values())

    @functools.cached_property
    def updated(self) -> tuple[int, ...]:
        if not (names := self.in_place):
            return ()
        return tuple(i for i, name in enumerate(self.named_inputs) if list_name(name) in names)

    @functools.cached_property
    def input_positions(self) -> dict[str, int | slice]:
        """Where each input, list of inputs and scalar lies in the flat sequence that an invoker takes."""
        scalars = {name: at for at, name in enumerate(self.scalars, len(self.inputs))}
        return _positions(self.tensors()[0]) | scalars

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
        return {name: getattr(self, name) for name in _line_fields(type(self)).tensors}

    def __str__(self) -> str:
        return self._line

    @functools.cached_property
    def _line(self) -> str:
        return " ".join([self.primitive, self.direction, self.type_word, *words_of(self.line_values(), self.dtype)])

    @property
    def type_word(self) -> str:
        """The line's third word: the name of `dtype`, or one of `math_modes`."""
        return type_name(self.dtype)

    def line_values(self) -> dict[str, Any]:
        """What the line holds after its type, in order. `words_of` says how a value is written."""
        defaults = _line_fields(type(self)).defaults
        return {name: value for name, default in defaults.items() if (value := getattr(self, name)) != default}

    @classmethod
    def parse(cls, words: list[str]) -> Self:
        """Reads the words after the primitive's name."""
        return cls.from_line(Line(cls.primitive, words, [*map(type_name, cls.dtypes), *cls.math_modes]))

    @classmethod
    def from_line(cls, line: Line) -> Self:
        return cls(**cls.read(line))

    @classmethod
    def read(cls, line: Line, /, **own: Reader | None) -> dict[str, Any]:
        """The direction, and the value of each word of the line.

        Args:
            own: The readers of optional words that are no field, or whose field has another spelling or a computed
                default. None for a field that has no word.
        """
        known = _line_fields(cls)
        readers = {name: reader for name, reader in (known.readers | own).items() if reader}
        required = [name for name, default in known.defaults.items() if default is MISSING and name not in own]
        line.expect(required, list(readers), [name for name, reader in readers.items() if reader is Line.flag])
        return {"direction": line.direction} | {name: readers[name](line, name) for name in line}


N = TypeVar("N", bound=NamedProblem)


def list_name(name: str) -> str:
    """`param` for `param[3]`. Any other name stays as it is."""
    return name.partition("[")[0]


def outermost_dim(spec: TensorSpec) -> int:
    return max(range(len(spec.shape)), key=lambda dim: spec.strides[dim] * (spec.shape[dim] > 1))


def half_along(spec: TensorSpec, dim: int) -> TensorSpec:
    return replace(spec, shape=(*spec.shape[:dim], spec.shape[dim] // 2, *spec.shape[dim + 1 :]))


class _LineFields(NamedTuple):
    """A problem type's fields but the direction, in the order of its line, where keyword-only ones come last."""

    defaults: dict[str, Any]
    readers: dict[str, Reader | None]
    tensors: list[str]


@functools.cache
def _line_fields(problem_type: Any) -> _LineFields:
    own = [each for each in fields(problem_type) if each.name != "direction"]
    own.sort(key=lambda each: each.kw_only is True)
    readers = {each.name: _READERS.get(str(each.type).removesuffix(" | None")) for each in own}
    tensors = [name for name, reader in readers.items() if reader in (Line.tensor, Line.tensor_list)]
    return _LineFields({each.name: each.default for each in own}, readers, tensors)


def _flattened(specs: Specs) -> dict[str, TensorSpec]:
    flat = {}
    for name, value in specs.items():
        if type(value) is TensorSpec:
            flat[name] = value
        elif isinstance(value, tuple):
            flat.update((f"{name}[{i}]", spec) for i, spec in enumerate(value))
    return flat


def _positions(specs: Specs) -> dict[str, int | slice]:
    positions, start = dict[str, int | slice](), 0
    for name, value in specs.items():
        if value:
            count = len(value) if isinstance(value, tuple) else 1
            positions[name] = slice(start, start + count) if isinstance(value, tuple) else start
            start += count
    return positions
