"""The base of all problems."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import fields
from typing import Any, ClassVar

from solvent.core.tensor_spec import TensorSpec


@functools.cache
def _fields_of(kind: Any) -> Callable[[Any], Any]:
    return operator.attrgetter(*(field.name for field in fields(kind)))


class Problem(ABC):
    """One direction of one primitive on tensors of known shape, strides, type and alignment.

    Subclasses are frozen dataclasses, so a problem is the key of every cache. `str` gives one line,
    starting with the primitive's name, that `registry.parse_problem` reads back.
    """

    primitive: ClassVar[str]
    directions: ClassVar[tuple[str, ...]]
    """The values that `direction` may have. Each solver serves one."""
    direction: str
    deterministic: bool

    def __init_subclass__(cls) -> None:
        """Gives each subclass the cached hash, which `dataclass` then keeps. Selection hashes a problem many times."""
        cls.__hash__ = Problem.__hash__  # type: ignore[method-assign]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(_fields_of(type(self))(self))

    @property
    @abstractmethod
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The input tensors, in the order an invoker takes them. A list of tensors is consecutive entries."""

    @property
    @abstractmethod
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The output tensors, if any, in the order an invoker returns them. Solvent allocates them without gaps."""

    @property
    def scalars(self) -> dict[str, float]:
        """The numbers that an invoker takes after its tensors, with the values that checks use.

        Their values are no part of the problem, so a momentum that changes on each call needs no new selection.
        """
        return {}

    @property
    def features(self) -> frozenset[str]:
        """What the problem asks for that only some solvers know of. All others step aside."""
        return frozenset()

    @property
    def updated(self) -> tuple[int, ...]:
        """The positions of the inputs that a call changes in place."""
        return ()

    @property
    @abstractmethod
    def flops(self) -> int:
        """Useful floating-point operations, a multiply-add counting as two."""

    def halved(self) -> Problem | None:
        """A similar problem of half the size, on which a kernel is cheaper to check."""
        return None

    @property
    def is_slow_to_check(self) -> bool:
        """Whether the reference takes long although the tensors are small, so that a check should halve the problem."""
        return False

    @property
    def bytes(self) -> int:
        """The fewest bytes that any solver must read and write."""
        return self.data_bytes

    @property
    def data_bytes(self) -> int:
        """The size of the tensors, without gaps or repeats."""
        return sum(min(spec.numel, spec.span) * spec.dtype.itemsize for spec in self.inputs + self.outputs)

    @property
    def updated_bytes(self) -> int:
        """The size of the inputs that change in place. `data_bytes` counts their read, and not their write."""
        return sum(self.inputs[i].numel * self.inputs[i].dtype.itemsize for i in self.updated)

    @property
    def memory_bytes(self) -> int:
        """The memory that the tensors occupy."""
        return sum(spec.span * spec.dtype.itemsize for spec in self.inputs + self.outputs)
