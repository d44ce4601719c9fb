"""What the norms' vendor solvers share: when PyTorch gets a whole call, and when its statistics can be trusted.

On the CPU they are checked after each call, and a bad case is redone by Solvent's own solver. On a GPU that check would
make the host wait, so there the kernels are the default wherever they have been timed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import is_traced
from solvent.core.db import shipped
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.solver import Solver
from solvent.framework.dispatch import allows_whole_calls, chooses_vendor, goes_to_pytorch, has_kernels
from solvent.runtime.device import Device, describe

MAX_CONTIGUOUS_SUM = 2**16
"""Neighbouring elements that PyTorch's backward passes on the CPU may add in a few lanes, before their sums drift."""
_MIN_INVSTD = 2.0**-32
"""The backward passes take invstd's cube, which must not underflow."""


def is_checked(device: Device) -> bool:
    """Whether the vendor's statistics are checked: on the CPU, except where the benchmark compiles its operators."""
    return not (device.is_gpu or torch.compiler.is_compiling())


def is_trusted(mean: Tensor | None, invstd: Tensor, max_deviations: float = 8) -> bool:
    """Whether nothing has overflowed, and the mean is near enough to 0.

    PyTorch scales x and the mean apart, so each power of two in the mean's distance from 0 costs a bit or two.
    """
    if not invstd.min().item() >= _MIN_INVSTD:
        return False
    return mean is None or (mean * invstd).abs_().max().item() <= max_deviations


def lazy_fallback(solver: Solver[Any], problem: Problem, device: Device) -> Callable[[Any], Tensors]:
    """What runs the problem's inputs on `solver`, which is built when it is first needed."""
    invoker = functools.cache(lambda: solver.build(problem, device))
    return lambda inputs: invoker().unchecked(inputs)


def runs_in_pytorch(problem: Problem, device: torch.device, settings: Options) -> bool:
    """Whether PyTorch gets a whole call: as in `goes_to_pytorch`, and on a GPU whose kernels have not been timed."""
    if is_traced():
        return False
    if device.type != "cuda" or not has_kernels(device):
        return goes_to_pytorch(problem, device, settings)
    if shipped.covers(describe(device)):
        return False
    return allows_whole_calls(problem.primitive, settings) and chooses_vendor(problem, device, settings)
