"""Test data and tolerance for dgrad with a norm's backward sums.

The convolution's operands have few digits, so its result is exact, and the rest is checked as the norm is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from solvent.core.primitive import Expected
from solvent.core.sampling import sample_positions, shrink
from solvent.framework.named_primitive import Reference, sample_limit
from solvent.ops.batch_norm import primitive as batch_norm
from solvent.ops.batch_norm.reference import mask_bytes
from solvent.ops.conv import reference
from solvent.ops.conv.sums_problem import SumsProblem, of_norm
from solvent.ops.norm.primitive import PRIMITIVE as group_norm
from solvent.ops.norm.problem import NormProblem

_PIECE = 2**24


def fill(problem: SumsProblem, inputs: Sequence[Tensor], generator: torch.Generator) -> None:
    """Completes the inputs, of which the convolution's hold small integers."""
    given = dict(zip(problem.named_inputs, inputs, strict=True))
    for name in given.keys() & {"w", "residual"}:  # or the sums would be too large for fp16
        given[name] /= 16
    for names in problem.norm_names:
        vectors = of_norm(names, given)
        if isinstance(norm := problem.norm, NormProblem):
            none = inputs[0].new_empty(0)
            group_norm.fill(norm, [vectors.get(name, none) for name in norm.named_inputs], False, generator)
        else:
            batch_norm.fill_named(norm, vectors, generator)
    if problem.mask:
        given["mask"].copy_(mask_bytes(given["norm_output"]))


def expect(problem: SumsProblem, inputs: Sequence[Tensor], generator: torch.Generator) -> list[Expected]:
    named, shape = problem.by_name(inputs), problem.conv.x.shape
    images, *others = (torch.arange(size, device=inputs[0].device) for size in shape)
    operands, parts = inputs[: len(problem.conv.inputs)], images.split(max(1, _PIECE // math.prod(shape[1:])))
    dy = torch.cat([reference.rounded(problem.conv, operands, [p, *others]).to(problem.dtype) for p in parts])
    if isinstance(norm := problem.norm, NormProblem):
        given, counts = {"dy": dy, **of_norm(problem.norm_names[0], named)}, shrink(shape, sample_limit(dy))
        index = [sample_positions(size, count, generator) for size, count in zip(shape, counts, strict=True)]
        x = group_norm.expected(norm, "x", norm.x, index, Reference(dy[torch.meshgrid(index, indexing="ij")]))
        return [x, *group_norm.expect(norm, [given[name] for name in norm.named_inputs], generator)]
    found, outputs = list[Expected](), problem.named_outputs
    for names in problem.norm_names:
        gradient = {} if found else {"dresidual" if problem.after_residual else "dy": outputs["x"]}
        given, specs = {"dy": dy, **of_norm(names, named)}, gradient | of_norm(names, outputs)
        found += batch_norm.expected(norm, given, specs, generator)
    return found
