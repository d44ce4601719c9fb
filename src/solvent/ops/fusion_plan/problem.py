"""Chain problems and their one-line form."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from solvent.core.problem import Problem
from solvent.core.tensor_spec import DTYPE_NAMES, TensorSpec
from solvent.errors import UsageError
from solvent.framework.problem_lines import Line, check_spec
from solvent.ops.batch_norm.problem import RUNNING
from solvent.ops.fusion_plan.operators import KINDS, Backward, BatchNorm, Convolution, Operator

FORWARD = "fwd"
Key = tuple[int, str]
"""A tensor or a number: its operator's position, and its name there."""
INPUT: Key = (-1, "input")
RESULT: Key = (-1, "result")


class Link(NamedTuple):
    """An operator in its place."""

    at: int
    operator: Operator
    x: TensorSpec
    """What reaches it; or, if it is a backward operator, its forward operator."""
    y: TensorSpec
    """What has been computed once it, and the backward operators before it, have run."""

    def keys(self, *names: str) -> list[Key]:
        return [(self.at, name) for name in names]


@dataclass(frozen=True)
class ChainProblem(Problem):
    """x goes through the operators in order. Its inputs are x and theirs; its outputs, the result and their others."""

    primitive: ClassVar[str] = "chain"
    x: TensorSpec
    operators: tuple[Operator, ...]
    deterministic: bool = False
    direction: str = FORWARD

    def __post_init__(self) -> None:
        if self.direction != FORWARD:
            raise UsageError(f"the direction must be fwd, also with backward operators, not {self.direction!r}")
        if not self.operators:
            raise UsageError(f"a chain needs an operator: {', '.join(KINDS)}")
        check_input("x", self.x)
        _ = self.links

    def __str__(self) -> str:
        words = ["chain", self.direction, DTYPE_NAMES[self.x.dtype], f"x={self.x}", *map(str, self.operators)]
        return " ".join(words + ["deterministic"] * self.deterministic)

    @functools.cached_property
    def links(self) -> list[Link]:
        links: list[Link] = []
        for operator in self.operators:
            with blaming(len(links), operator.word):
                links.append(linked(self.x, links, operator))
        return links

    @property
    def stretches(self) -> list[list[Link]]:
        """The links, cut where forward and backward operators meet."""
        return [list(links) for _, links in itertools.groupby(self.links, is_backward)]

    @functools.cached_property
    def keyed_inputs(self) -> dict[Key, TensorSpec]:
        specs = {(at, name): spec for at, op, x, _ in self.links for name, spec in op.inputs(x).items()}
        return {INPUT: self.x} | specs

    @functools.cached_property
    def keyed_outputs(self) -> dict[Key, TensorSpec]:
        specs = {(at, name): spec for at, op, x, _ in self.links for name, spec in op.outputs(x).items()}
        return {RESULT: self.links[-1].y} | specs

    @property
    def keyed_scalars(self) -> dict[Key, float]:
        return {(at, name): value for at, op in enumerate(self.operators) for name, value in op.scalars.items()}

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(self.keyed_inputs.values())

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(self.keyed_outputs.values())

    @property
    def scalars(self) -> dict[str, float]:
        return dict(zip(numbered(self.keyed_scalars), self.keyed_scalars.values(), strict=True))

    @property
    def updated(self) -> tuple[int, ...]:
        updating = [at for at, op in enumerate(self.operators) if isinstance(op, BatchNorm) and op.is_updating]
        return tuple(i for i, (at, name) in enumerate(self.keyed_inputs) if at in updating and name in RUNNING)

    @property
    def flops(self) -> int:
        return sum(op.alone(x).flops if isinstance(op, Convolution) else x.numel for _, op, x, _ in self.links)


def is_backward(link: Link) -> bool:
    return isinstance(link.operator, Backward)


def reaching(x: TensorSpec, links: Sequence[Link]) -> TensorSpec:
    """What the links make of x."""
    return links[-1].y if links else x


def linked(x: TensorSpec, links: Sequence[Link], operator: Operator) -> Link:
    """Checks an operator, and places it behind the links that start at x."""
    x = reaching(x, links)
    if not isinstance(operator, Backward):
        operator.check(x)
        return Link(len(links), operator, x, operator.result(x))
    operator.check_gradient(x, is_first=not (links and is_backward(links[-1])))
    if first := operator.forward_input:
        return Link(len(links), operator, first, operator.result(first))
    return Link(len(links), operator, links[-1].operator.result(links[-1].x), x)


def check_input(name: str, x: TensorSpec) -> None:
    if len(x.shape) < 2:
        raise UsageError(f"{name} must have at least 2 dimensions, but has shape {list(x.shape)}")
    check_spec(name, x)


def numbered(keys: Iterable[Key]) -> list[str]:
    """Their names. The second of one name gets a 2, and so on."""
    seen, names = collections.Counter[str](), []
    for _, name in keys:
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}{seen[name]}")
    return names


@contextmanager
def blaming(at: int, name: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, TypeError) as error:
        raise type(error)(f"operator {at + 1} ({name}): {error}") from None


def parse(words: list[str]) -> ChainProblem:
    """Reads the words after `chain`. Without `forward_input=`, that is laid out as the gradient."""
    deterministic, words = "deterministic" in words, [word for word in words if word != "deterministic"]
    starts = [i for i, word in enumerate(words) if i > 1 and word.partition("=")[0] in KINDS]
    head, *groups = (words[start:end] for start, end in itertools.pairwise([0, *starts, len(words)]))
    line = Line("chain", head)
    line.expect(["x"], list(KINDS))
    x, links = line.tensor("x"), list[Link]()
    check_input("x", x)
    for group in groups:
        kind = KINDS[group[0].partition("=")[0]]
        with blaming(len(links), kind.word):
            operator = kind.read(Line("chain", [*head[:2], *group]), reaching(x, links))
            if isinstance(operator, Backward) and not (links and is_backward(links[-1])):
                operator = replace(operator, forward_input=operator.forward_input or reaching(x, links))
            links.append(linked(x, links, operator))
    return ChainProblem(x, tuple(link.operator for link in links), deterministic, line.direction)
