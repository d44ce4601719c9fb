"""The problem of a fusion plan, and its one-line form."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from solvent.core.problem import Problem
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.fusion_patterns import Kind, Trait
from solvent.framework.problem_lines import Line, check_spec
from solvent.ops.batch_norm.problem import RUNNING
from solvent.ops.fusion_plan.operators import KINDS, Backward, BatchNorm, Convolution, Operator
from solvent.runtime.dtypes import type_name

FORWARD = "fwd"
Key = tuple[int, str]
"""Identifies a tensor or a scalar of a plan, by its operator's position and its name in that operator."""
INPUT: Key = (-1, "input")
RESULT: Key = (-1, "result")


class PlanNode(NamedTuple):
    """An operator with its position in a plan and the specs of its input and result."""

    at: int
    operator: Operator
    x: TensorSpec
    """The operator's input. For a backward operator, the input of its forward operator."""
    y: TensorSpec
    """The operator's result. Neighbouring backward operators all have the gradient of their `forward_input`."""

    @property
    def kind(self) -> Kind:
        return self.operator.kind

    @property
    def traits(self) -> Trait:
        return self.operator.traits


@dataclass(frozen=True)
class FusionProblem(Problem):
    """The operators, applied to x in order. Their own inputs follow x, and their own outputs follow the result."""

    primitive: ClassVar[str] = "chain"
    directions: ClassVar = (FORWARD,)
    x: TensorSpec
    operators: tuple[Operator, ...]
    deterministic: bool = False
    direction: str = FORWARD

    def __post_init__(self) -> None:
        if self.direction != FORWARD:
            raise UsageError(f"the direction must be fwd, also with backward operators, not {self.direction!r}")
        if not self.operators:
            raise UsageError(f"a fusion plan needs an operator: {', '.join(KINDS)}")
        check_input("x", self.x)
        _ = self.nodes

    def __str__(self) -> str:
        words = ["chain", self.direction, type_name(self.x.dtype), f"x={self.x}", *map(str, self.operators)]
        return " ".join(words + ["deterministic"] * self.deterministic)

    @functools.cached_property
    def nodes(self) -> list[PlanNode]:
        nodes: list[PlanNode] = []
        for operator in self.operators:
            with naming_operator(len(nodes), operator.word):
                nodes.append(bind(self.x, nodes, operator))
        return nodes

    @property
    def segments(self) -> list[list[PlanNode]]:
        """The nodes, split where forward and backward operators meet."""
        return [list(segment) for _, segment in itertools.groupby(self.nodes, is_backward)]

    @functools.cached_property
    def keyed_inputs(self) -> dict[Key, TensorSpec]:
        specs = {(at, name): spec for at, op, x, _ in self.nodes for name, spec in op.inputs(x).items()}
        return {INPUT: self.x} | specs

    @functools.cached_property
    def keyed_outputs(self) -> dict[Key, TensorSpec]:
        specs = {(at, name): spec for at, op, x, _ in self.nodes for name, spec in op.outputs(x).items()}
        return {RESULT: self.nodes[-1].y} | specs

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
        return dict(zip(unique_names(self.keyed_scalars), self.keyed_scalars.values(), strict=True))

    @property
    def updated(self) -> tuple[int, ...]:
        updating = [at for at, op in enumerate(self.operators) if isinstance(op, BatchNorm) and op.is_updating]
        return tuple(i for i, (at, name) in enumerate(self.keyed_inputs) if at in updating and name in RUNNING)

    @property
    def flops(self) -> int:
        return sum(op.unfused(x).flops if isinstance(op, Convolution) else x.numel for _, op, x, _ in self.nodes)


def is_backward(node: PlanNode) -> bool:
    return isinstance(node.operator, Backward)


def result_of(x: TensorSpec, nodes: Sequence[PlanNode]) -> TensorSpec:
    """The result of applying the nodes' operators to x."""
    return nodes[-1].y if nodes else x


def bind(x: TensorSpec, nodes: Sequence[PlanNode], operator: Operator) -> PlanNode:
    """Checks an operator, and binds it to the result of applying `nodes` to x."""
    x = result_of(x, nodes)
    if not isinstance(operator, Backward):
        operator.check(x)
        return PlanNode(len(nodes), operator, x, operator.result(x))
    operator.check_gradient(x, is_first=not (nodes and is_backward(nodes[-1])))
    if first := operator.forward_input:
        return PlanNode(len(nodes), operator, first, operator.result(first))
    return PlanNode(len(nodes), operator, nodes[-1].operator.result(nodes[-1].x), x)


def check_input(name: str, x: TensorSpec) -> None:
    if len(x.shape) < 2:
        raise UsageError(f"{name} must have at least 2 dimensions, but has shape {list(x.shape)}")
    check_spec(name, x)


def unique_names(keys: Iterable[Key]) -> list[str]:
    """The keys' names, with a count after a repeated one: `weight`, `weight2`."""
    seen, names = collections.Counter[str](), []
    for _, name in keys:
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}{seen[name]}")
    return names


@contextmanager
def naming_operator(at: int, name: str) -> Iterator[None]:
    """Starts the message of a usage error in the block with the operator's position and name."""
    try:
        yield
    except (UsageError, TypeError) as error:
        raise type(error)(f"operator {at + 1} ({name}): {error}") from None


def parse(words: list[str]) -> FusionProblem:
    """Reads the words of a problem line after `chain`. By default `forward_input` has the gradient's layout."""
    deterministic, words = "deterministic" in words, [word for word in words if word != "deterministic"]
    starts = [i for i, word in enumerate(words) if i > 1 and word.partition("=")[0] in KINDS]
    head, *groups = (words[start:end] for start, end in itertools.pairwise([0, *starts, len(words)]))
    line = Line("chain", head)
    line.expect(["x"], list(KINDS))
    x, nodes = line.tensor("x"), list[PlanNode]()
    check_input("x", x)
    for group in groups:
        kind = KINDS[group[0].partition("=")[0]]
        with naming_operator(len(nodes), kind.word):
            operator = kind.read(Line("chain", [*head[:2], *group]), result_of(x, nodes))
            if isinstance(operator, Backward) and not (nodes and is_backward(nodes[-1])):
                operator = replace(operator, forward_input=operator.forward_input or result_of(x, nodes))
            nodes.append(bind(x, nodes, operator))
    return FusionProblem(x, tuple(node.operator for node in nodes), deterministic, line.direction)
