"""Where Solvent's kernels were measured to be faster than the best of PyTorch's."""

from __future__ import annotations

import math

from solvent.core.db import shipped
from solvent.ops.attention.problem import AttentionProblem
from solvent.ops.attention.solvers.sm90.solver import why_not_hopper
from solvent.runtime.device import Device

VENDOR_DEPTH = 256
"""Beyond this head size PyTorch has only its slow kernel."""
_TRAINING_DEPTH = 64
"""Up to this head size the exponentials take as long as the products, so the backward pass can afford more of those."""
_LEAST_QUERIES = 128
"""Fewer leave most of a tile idle, where PyTorch divides the keys among the SMs."""
_LEAST_SCORES = 2**21
"""Smaller problems take as long as their launches."""


def is_faster(problem: AttentionProblem, device: Device, is_training: bool) -> bool:
    """`problem` is the forward pass. In training, the backward pass counts too."""
    if (device.is_gpu and not shipped.covers(device)) or why_not_hopper(problem, device):
        return False
    depth = max(problem.depth, problem.value_depth)
    if depth > VENDOR_DEPTH:
        return True
    return _is_large(problem) and (depth <= _TRAINING_DEPTH or not is_training)


def beats_matmuls(problem: AttentionProblem, device: Device, is_training: bool) -> bool:
    """Whether to replace attention that is written out. With wide heads, its backward pass is efficient as it is."""
    is_wide = max(problem.depth, problem.value_depth) > VENDOR_DEPTH
    return _is_large(problem) and is_faster(problem, device, False) and not (is_training and is_wide)


def _is_large(problem: AttentionProblem) -> bool:
    return problem.queries >= _LEAST_QUERIES and math.prod(problem.scores) >= _LEAST_SCORES
