"""PyTorch's own convolution (cuDNN, MIOpen or oneDNN), which manages its own workspace."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from solvent.core.db import shipped
from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import UNTRUSTED, Config, Solver
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.vendor_solver import as_specified, copy_as
from solvent.ops.conv.bias_problem import BiasProblem
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, BIAS, FORWARD, ConvProblem, transposed_size
from solvent.ops.conv.solvers.common.chunks import spatial_slice
from solvent.ops.conv.solvers.epilogue import FoldedEpilogue, epilogue_in_place, picker
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.launch import INT32_LIMIT
from solvent.runtime.precision import DETERMINISTIC_CUDNN, library_precision
from solvent.runtime.torch_internals import is_any_autocast_enabled, no_autocast, onednn_supports


class _Extension(NamedTuple):
    """The zeros that an axis of x gets before PyTorch sees it, since PyTorch pads both ends alike."""

    before: int
    after: int
    slack: int
    """How much longer the axis then is than y needs. PyTorch expects less than the stride."""


def _extensions(problem: ConvProblem) -> list[_Extension]:
    found = []
    for size, count, axis in zip(problem.x.shape[2:], problem.y.shape[2:], problem.axes, strict=True):
        (_, stride, padding, _), slack = axis, size - transposed_size(count, *axis)
        before = max(0, min(padding, slack - stride + 1))
        found.append(_Extension(before, max(0, -slack), max(0, slack - before)))
    return found


def _is_extended(problem: ConvProblem) -> bool:
    return any(each.before or each.after for each in _extensions(problem))


def _lacks_kernels(dtype: torch.dtype, device: Device) -> bool:
    """Without oneDNN's 16-bit kernels, the CPU fallback is slow and accumulates in 16 bits."""
    return dtype.itemsize <= 2 and device.torch_device.type == "cpu" and not onednn_supports(dtype)


def _may_hang(problem: ConvProblem, device: Device) -> bool:
    """oneDNN never returns from some 16-bit depthwise layers with few channels and wide filters.

    In bf16 that has been seen in channels last, and in fp16 in both layouts.
    """
    has_few_channels = 1 < problem.groups <= 16 and problem.w.shape[1] == 1 and problem.w.shape[-1] >= 14
    return has_few_channels and problem.dtype.itemsize == 2 and not device.is_gpu


def wgrad_may_crash(problem: ConvProblem, device: Device) -> bool:
    """oneDNN's wgrad overruns a buffer in strided 1x1 layers of fewer than 16 channels.

    It then crashes, hangs or returns wrong sums. That has been seen in 2-D, in channels last, without padding or
    groups. The others are avoided too, as a margin, and as PyTorch tells the layout by strides that a problem drops.
    """
    is_exposed = problem.dtype != torch.float64 and not device.is_gpu
    return is_exposed and problem.taps == 1 and max(problem.stride) > 1 and problem.w.shape[1] < 16


def _summed_channels(problem: ConvProblem) -> int:
    return problem.inputs[0].shape[1] // problem.groups


def _may_drop_taps(problem: ConvProblem, device: Device) -> bool:
    """With AMX, oneDNN has got bf16 layers of few channels wrong where a row of the filter fills whole tiles."""
    channels = _summed_channels(problem)
    fills_tiles = channels < 32 and channels % 2 == 0 and channels * problem.w.shape[-1] % 32 == 0
    is_exposed = problem.dtype == torch.bfloat16 and problem.direction != BACKWARD_WEIGHTS and not device.is_gpu
    return fills_tiles and is_exposed and torch.cpu.get_capabilities().get("amx_tile", False)


def _reads_too_far(problem: ConvProblem, device: Device) -> bool:
    """oneDNN sums 16-bit channels in pairs, and in wgrad a row's pixels.

    It fills an odd count with a neighbour or a zero, and infinity times 0 is NaN.
    """
    if problem.dtype.itemsize != 2 or device.is_gpu:
        return False
    if problem.direction == BACKWARD_WEIGHTS:
        return problem.y.shape[-1] % 2 == 1
    return _summed_channels(problem) % 2 == 1


def _fills_tiles_with_zeros(problem: ConvProblem) -> bool:
    """Where cuDNN has been seen to turn an infinity into NaN in other groups, pixels or taps."""
    width = max(problem.w.shape[0] // problem.groups, problem.w.shape[1])
    if problem.direction != BACKWARD_WEIGHTS and problem.groups > 1 and 1 < width < 16:
        return problem.dtype != torch.float64
    is_strided_backward = problem.direction == BACKWARD_DATA and max(problem.stride) > 1
    is_exposed = is_strided_backward or problem.direction == BACKWARD_WEIGHTS
    return is_exposed and problem.taps > 1 and problem.dtype.itemsize == 2


def _rounds_on_the_way(problem: ConvProblem) -> bool:
    """Where cuDNN's dgrad has been off by two roundings of fp16: under a filter of 400 taps."""
    return problem.direction == BACKWARD_DATA and problem.taps > 256 and problem.dtype.itemsize == 2


def vendor_allowance(dtype: torch.dtype) -> float:
    """The vendor may use Winograd or FFT, and rounds again at each step of the epilogue."""
    return max(8 * torch.finfo(dtype).eps, 2**-40 if dtype == torch.float64 else 2**-13)


class VendorConvolution(Solver[ConvProblem]):
    allocates_outputs = True

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if any(each.slack >= stride for each, stride in zip(_extensions(problem), problem.stride, strict=True)):
            return "needs output padding below the stride"
        if _lacks_kernels(problem.dtype, device):
            return "has no 16-bit kernels for this CPU"
        if _may_hang(problem, device):
            return "may hang on this CPU"
        if problem.direction == BACKWARD_WEIGHTS and wgrad_may_crash(problem, device):
            return "may crash on this CPU"
        if _may_drop_taps(problem, device):
            return "may drop taps on this CPU"
        return None

    def preference(self, problem: ConvProblem, device: Device) -> float:
        # Near 32-bit limits vendors have returned zeros, and asked for many times the tensors' memory.
        if device.is_gpu and max(problem.x.numel, problem.y.numel) >= INT32_LIMIT // 2:
            return UNTRUSTED
        if shipped.covers(device) and (_fills_tiles_with_zeros(problem) or _rounds_on_the_way(problem)):
            return 0.25
        # Our kernels save the vendor's passes over the output, but with groups their half-empty tiles can cost more.
        # The vendor adds a bias in such a pass too, which loses it the lead where our kernels are about as fast.
        # So does the copy that it needs for uneven padding, or of a slice of channels.
        is_close = shipped.covers(device) and problem.dtype.itemsize == 2
        is_copied = _is_extended(problem) or not (problem.x.is_packed and problem.y.is_packed)
        has_passes = problem.is_fused or (is_close and (problem.bias or is_copied))
        return 0.4 if device.is_gpu and has_passes and problem.groups == 1 else 0.9

    def error_allowance(self, problem: ConvProblem) -> float:
        return vendor_allowance(problem.dtype)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        direction, out, ends = problem.direction, problem.outputs[0], _extensions(problem)
        extension = [amount for each in reversed(ends) for amount in each[:2]] if _is_extended(problem) else None
        inside = [slice(each.before, each.before + size) for each, size in zip(ends, problem.x.shape[2:], strict=True)]
        padding = [amount - each.before for amount, each in zip(problem.padding, ends, strict=True)]
        geometry = (problem.stride, padding, problem.dilation)
        plain = (*geometry, False, [0] * problem.rank, problem.groups)
        transposed = (*geometry, True, [each.slack for each in ends], problem.groups)
        # PyTorch would copy a strided view too, but on the CPU it misreads some as channels last.
        packings = [
            None if spec.is_packed else TensorSpec.dense(spec.shape, spec.dtype, not out.is_channels_first)
            for spec in problem.inputs[: 3 if problem.bias else 2]
        ]
        repack = any(packings)
        precision = library_precision("conv", device, problem.dtype, problem.tf32)
        determinism = DETERMINISTIC_CUDNN if problem.deterministic else nullcontext()
        strict = problem.deterministic or not isinstance(precision, nullcontext)
        backward: Callable[..., Tensors] = torch.ops.aten.convolution_backward.default

        def extended(x: torch.Tensor) -> torch.Tensor:
            return torch.constant_pad_nd(x, extension) if extension else x

        def once(first: torch.Tensor, second: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
            if direction == FORWARD:
                return torch.convolution(extended(first), second, bias, *plain)
            if direction == BACKWARD_DATA and (extension or bias is not None):
                whole = torch.convolution(first, second, bias, *transposed)
                return spatial_slice(whole, inside)
            shaped = first.new_empty_strided(out.shape, out.strides)  # only its shape and layout are read
            if direction == BACKWARD_DATA:
                return backward(first, shaped, second, None, *plain, (True, False, False))[0]
            return backward(second, extended(first), shaped, None, *plain, (False, True, False))[1]

        def checked(*operands: Any) -> torch.Tensor:
            if not (result := once(*operands)).sum().isnan():
                return result
            wide: list[Any] = [each if each is None else each.float() for each in operands]
            return once(*wide).to(result.dtype)

        convolve: Callable[..., torch.Tensor] = checked if _reads_too_far(problem, device) else once

        def with_epilogue(*inputs: Any) -> torch.Tensor:
            """Applies the epilogue in the output's type, as a model would, so that the time is PyTorch's own."""
            epilogue = pick(inputs)
            bias, alpha = epilogue.bias, epilogue.alpha
            if alpha == 1:
                z = convolve(inputs[0], inputs[1], bias)
            else:
                terms = FoldedEpilogue(None if bias is None else bias.view(-1, *(1,) * problem.rank), alpha=alpha)
                z = epilogue_in_place(convolve(inputs[0], inputs[1]), terms)
            if problem.norm:  # PyTorch takes its vectors in one type
                vectors = epilogue.scale, epilogue.shift, epilogue.mean, epilogue.var
                scale, shift, mean, var = (v if v is None else v.to(acc_dtype(z.dtype)) for v in vectors)
                z = torch.batch_norm(z, scale, shift, mean, var, False, 0.0, epilogue.eps, torch.backends.cudnn.enabled)
            return epilogue_in_place(
                z, FoldedEpilogue(residual=epilogue.residual, beta=epilogue.beta), problem.activation
            )

        pick = picker(problem)
        compute: Callable[..., torch.Tensor] = with_epilogue if problem.is_fused else convolve

        def run(inputs: Tensors, outputs: Tensors, workspace: None) -> Tensors:
            if repack:
                inputs = [copy_as(item, spec) if spec else item for item, spec in zip_longest(inputs, packings)]
            if not (strict or is_any_autocast_enabled()):  # entering the contexts takes a microsecond
                return (as_specified(compute(*inputs), out),)
            with precision, determinism, no_autocast():
                return (as_specified(compute(*inputs), out),)

        return Plan(run)


class VendorBias(Solver[BiasProblem]):
    def preference(self, problem: BiasProblem, device: Device) -> float:
        return 0.9

    def plan(self, problem: BiasProblem, device: Device, config: Config) -> Plan:
        dims = [0, *range(2, len(problem.y.shape))]
        # On the CPU, a sum over several dimensions may round its running total to 16 bits.
        widen = problem.y.dtype.itemsize == 2 and not device.is_gpu

        def run(inputs: Tensors, outputs: Tensors, workspace: None) -> None:
            if widen:
                outputs[0].copy_(inputs[0].sum(dims, dtype=torch.float32))
            else:
                torch.sum(inputs[0], dims, out=outputs[0])

        return Plan(run)


SOLVERS = (
    VendorConvolution("conv.vendor.fwd", FORWARD),
    VendorConvolution("conv.vendor.bwd", BACKWARD_DATA),
    VendorConvolution("conv.vendor.wrw", BACKWARD_WEIGHTS),
    VendorBias("conv.vendor.bias", BIAS),
)
