"""`interpolate`, with PyTorch's signature."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.core.calls import is_traced
from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec, layout_strides
from solvent.framework import custom_ops
from solvent.framework.arguments import check_tensors, has_no_work
from solvent.framework.arguments import size as whole_number
from solvent.framework.autocast import in_fp32
from solvent.framework.autograd import Operation
from solvent.framework.dispatch import call
from solvent.framework.problem import FORWARD
from solvent.framework.vendor_solver import is_left_to_pytorch, with_strides
from solvent.ops.pool.functional import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
from solvent.ops.resample.problem import EXACT_COORDINATES, TAPS, ResampleProblem, scaled_sizes
from solvent.ops.resample.solvers.vendor import OPERATORS, ignores_scales, rounds_differently
from solvent.runtime.device import describe
from solvent.runtime.dtypes import FLOAT_TYPES
from solvent.runtime.torch_internals import suggest_memory_format

_MODES = {(mode, dims): mode for mode in ("nearest", "nearest-exact", "area") for dims in (3, 4, 5)}
_MODES |= {("linear", 3): "linear", ("bilinear", 4): "linear", ("trilinear", 5): "linear", ("bicubic", 4): "cubic"}
"""Solvent's mode, by PyTorch's and the input's number of dimensions."""
_AREA = {3: adaptive_avg_pool1d, 4: adaptive_avg_pool2d, 5: adaptive_avg_pool3d}
_MAX_REPEATS = 16
"""From 25 on, fp32 rounds some factors' inverses down, and a result may come from the pixel before."""


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """As `torch.nn.functional.interpolate`, which is left with antialiasing, Lanczos and integer types."""
    dims = getattr(input, "ndim", 0)
    operator = OPERATORS.get((_MODES.get((mode, dims), ""), dims))
    tensors = in_fp32(operator, input) if operator else (input,)
    arguments = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    return call(_resolve, tensors, arguments)  # type: ignore[no-any-return]


def _resolve(tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options) -> tuple[Callable[..., Any], bool]:
    (x,), (size, scale_factor, name, corners, recomputes, antialias) = tensors, arguments
    check_tensors({"input": x})

    def in_pytorch(x: Tensor) -> Tensor:
        return F.interpolate(x, *arguments)

    # PyTorch also gets the calls that it refuses, and so raises its own errors.
    mode = _MODES.get((name, x.dim()))
    if not mode or antialias or x.dtype not in FLOAT_TYPES or has_no_work(x):
        return in_pytorch, True
    fields = _size_fields(tuple(x.shape[2:]), size, scale_factor, bool(recomputes), mode == "area")
    if not fields or (corners is not None and (TAPS.get(mode, 1) == 1 or not isinstance(corners, bool))):
        return in_pytorch, True
    if mode == "area":
        if x.dim() != 4 and not x.is_contiguous():  # where Solvent's pools give another layout than PyTorch's
            return in_pytorch, True
        return functools.partial(_AREA[x.dim()], output_size=fields["output"]), True
    is_last = suggest_memory_format(x) != torch.contiguous_format
    layout = "last" if is_last else "first"
    problem = ResampleProblem(FORWARD, TensorSpec.of(x), mode, corners=bool(corners), layout=layout, **fields)
    if ignores_scales(problem) or (not is_traced() and rounds_differently(problem, describe(x.device))):
        return (functools.partial(_picked_as, in_pytorch) if TAPS[mode] == 1 else in_pytorch), True
    if is_left_to_pytorch(problem, x.device, settings):
        return in_pytorch, True
    run, cacheable = Operation(problem, {"x": x}, settings).resolved()
    # The strides of dimensions of size 1 tell later operators which layout to keep.
    is_ambiguous = not is_traced() and 1 in problem.y.shape
    return with_strides(run, layout_strides(problem.y.shape, is_last)) if is_ambiguous else run, cacheable


def _picked_as(nearest: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """PyTorch's nearest resampling, whose gradient goes to the elements that were read. Its own may go to others."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return nearest(x)
    layout, pixels = suggest_memory_format(x), x.flatten(2)
    places = torch.arange(pixels.shape[2], dtype=torch.float64, device=x.device).view(x.shape[2:])
    # The layout and the channels decide which of its kernels PyTorch runs.
    picked = nearest(places.expand(x[:1].shape).clone(memory_format=layout))[0, 0].long()
    return pixels[:, :, picked].clone(memory_format=layout)


def repeats_of(
    sizes: tuple[int, ...], size: Any, scale_factor: Any, mode: str = "nearest", *others: Any
) -> tuple[int, ...] | None:
    """How often `interpolate` with these arguments repeats each pixel along each axis, if that is all that it does."""
    fields = _size_fields(sizes, size, scale_factor, False, False) if TAPS.get(mode) == 1 else {}
    if not fields or any(scale % 1 for scale in fields.get("scales", ())):
        return None
    output = fields.get("output") or scaled_sizes(sizes, fields["scales"])
    if any(length % old or length >= EXACT_COORDINATES for old, length in zip(sizes, output, strict=True)):
        return None
    factors = tuple(int(length // old) for old, length in zip(sizes, output, strict=True))
    return factors if 1 < max(factors) <= _MAX_REPEATS else None


def _size_fields(sizes: tuple[int, ...], size: Any, factor: Any, recomputes: bool, is_area: bool) -> dict[str, Any]:
    """The problem's `output` or `scales`, or nothing if the arguments give no result."""
    given = factor if size is None else size
    values = tuple(given) if isinstance(given, list | tuple) else (given,) * len(sizes)
    if (size is None) == (factor is None) or len(values) != len(sizes) or (recomputes and factor is None):
        return {}
    if factor is None:
        output, scales = tuple(whole_number(value, "size") for value in values), None
    else:
        if not all(isinstance(value, numbers.Real | torch.SymFloat | torch.SymInt) for value in values):
            return {}
        scales = tuple(map(float, values))
        if not all(map(math.isfinite, scales)):
            return {}
        output = scaled_sizes(sizes, scales)
    if any(length < 1 for length in output):
        return {}
    return {"scales": scales} if scales and not (recomputes or is_area) else {"output": output}


custom_ops.define("resample", Operation.replay, ResampleProblem)
