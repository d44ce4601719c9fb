"""PyTorch's own fold and unfold."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch.nn.functional as F

from solvent.core.invoker import Tensors
from solvent.framework.vendor_solver import Vendor
from solvent.ops.fold.problem import FOLD, UNFOLD, FoldProblem
from solvent.runtime.device import Device
from solvent.runtime.launch import INT32_LIMIT

_SMALL_SLICE = 8192


class VendorFold(Vendor[FoldProblem]):
    def refusal(self, problem: FoldProblem, device: Device) -> str | None:
        if len(problem.windows.sizes) == 3:
            return "has no 3D form"
        if max(problem.x.numel, problem.columns.numel) >= INT32_LIMIT * problem.x.shape[0]:
            return "needs images and their columns below 2^31 elements"
        sums = problem.direction == FOLD and math.prod(problem.windows.overlaps) > 1
        if sums and problem.x.dtype.itemsize == 2 and not device.is_gpu:
            return "keeps its sums in 16 bits on the CPU"
        return None

    def preference(self, problem: FoldProblem, device: Device) -> float:
        """The vendor beats the slices only where each of those would be so small that Python's time counts."""
        return 0.3 if device.is_gpu or problem.columns.numel < _SMALL_SLICE * problem.windows.taps else 0.1

    def function(self, problem: FoldProblem, device: Device) -> Callable[..., Tensors]:
        windows, shape = problem.windows, problem.x.shape
        given = (windows.sizes, windows.kernel, windows.dilation, windows.padding, windows.stride)
        sizes, *geometry = [(first, *values)[-2:] for first, values in zip((1, 1, 1, 0, 1), given, strict=True)]
        if problem.direction == UNFOLD:
            return lambda x: (F.unfold(x if len(shape) == 4 else x.unsqueeze(2), *geometry),)
        return lambda columns: (F.fold(columns, sizes, *geometry).view(shape),)


SOLVERS = (VendorFold("fold.vendor.unfold", UNFOLD), VendorFold("fold.vendor.fold", FOLD))
