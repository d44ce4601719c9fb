"""A fusion plan's test data, and the sample of its results that is checked."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from solvent.core.primitive import Expected, Primitive
from solvent.core.sampling import fill_uniform, sample_positions
from solvent.core.tensor_spec import TensorSpec
from solvent.ops.fusion_plan import reference
from solvent.ops.fusion_plan.operators import BatchNormOperator, Convolution
from solvent.ops.fusion_plan.problem import FusionProblem, Key, parse, unique_names

_RANGES = {
    "scale": (-2, 2),
    **dict.fromkeys(("running_mean", "saved_mean"), (-0.5, 0.5)),
    **dict.fromkeys(("running_var", "saved_invstd"), (0.5, 2)),
}
_LIKE_X = ("input", "residual", "forward_input", "result")


class FusionPrimitive(Primitive[FusionProblem]):
    name = "chain"
    linear = False
    self_test = ("chain fwd fp32 x=2x16x14x14 conv w=32x16x3x3 padding=1 bias activation=relu",)

    def parse(self, words: list[str]) -> FusionProblem:
        return parse(words)

    def fill(self, problem: FusionProblem, inputs: Sequence[Tensor], exact: bool, generator: torch.Generator) -> None:
        for ((_, name), spec), flat in zip(problem.keyed_inputs.items(), inputs, strict=True):
            # This bound keeps a convolution's result as large as a bias or residual, so a missing addend shows.
            bound = math.sqrt(3 / math.prod(spec.shape[1:])) if name == "weight" else 1
            fill_uniform(flat, *_RANGES.get(name, (-bound, bound)), generator)

    def expect(self, problem: FusionProblem, inputs: Sequence[Tensor], generator: torch.Generator) -> list[Expected]:
        dim, positions = _sample(problem, 2**24 if inputs[0].is_cuda else 2**21, generator)
        rank = len(problem.x.shape)

        def is_sampled(key: Key) -> bool:
            return len(positions) < problem.x.shape[dim] and (dim == 1 or key[1] in _LIKE_X)

        tensors = {}
        for key, tensor in zip(problem.keyed_inputs, inputs, strict=False):
            tensor = tensor.view(1, -1, *(1,) * (rank - 2)) if tensor.dim() == 1 else tensor
            tensors[key] = tensor.index_select(dim, positions) if is_sampled(key) else tensor
        values = reference.evaluate(problem, tensors)
        given = list(problem.keyed_inputs.items())
        results = problem.keyed_outputs | dict(given[i] for i in problem.updated)

        def expected(name: str, key: Key, spec: TensorSpec) -> Expected:
            found = values[key].stored(spec.dtype)
            value, error = found.value, found.error.expand_as(found.value)
            index = [torch.arange(size, device=value.device) for size in value.shape]
            if is_sampled(key):
                index[dim] = positions
            if len(spec.shape) == 1:
                index, value, error = index[1:2], value.flatten(), error.flatten()
            return Expected(index, value, 0.0, 0.0, error, name)

        return [expected(name, *result) for name, result in zip(unique_names(results), results.items(), strict=True)]


def _sample(problem: FusionProblem, budget: int, generator: torch.Generator) -> tuple[int, Tensor]:
    """A dimension and the positions to check in it. Statistics need all images, and a convolution all channels."""
    operators, shape = problem.operators, problem.x.shape
    needs_statistics = any(isinstance(op, BatchNormOperator) and not op.is_frozen for op in operators)
    convolves = any(isinstance(op, Convolution) for op in operators)
    dim = 0 if convolves else 1
    work = max(x.numel * (op.unfused(x).taps if isinstance(op, Convolution) else 1) for _, op, x, _ in problem.nodes)
    largest = max(work, *(node.y.numel for node in problem.nodes))
    count = shape[dim] if needs_statistics and convolves else max(2, budget * shape[dim] // largest)
    return dim, sample_positions(shape[dim], count, generator)


PRIMITIVE = FusionPrimitive()
