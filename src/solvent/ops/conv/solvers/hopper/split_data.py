"""Adds the parts of a split forward or backward-data sum in a fixed order, and applies the epilogue."""

from __future__ import annotations

from solvent.core.workspace import Region
from solvent.ops.common.activation_kernels import kind
from solvent.ops.conv.solvers.epilogue import finished
from solvent.ops.conv.solvers.hopper.staging import Staged
from solvent.ops.conv.solvers.operands import pointer
from solvent.runtime.device import Device
from solvent.runtime.indexing import Divisor, ceil_div, divide, divisor
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Launch, Pointer
from solvent.runtime.overlap import admit_next, can_overlap, wait_for_earlier

_BLOCK, _AT_ONCE = 256, 8


@jit
def finish_parts(
    parts: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    channel_stride: Divisor,
    channels: Divisor,
    bias_stride: tl.tensor,
    activation: tl.tuple,
    SCALED: tl.constexpr,
    OVERLAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists, total = index < count, tl.zeros((BLOCK,), tl.float32)
    wait_for_earlier(OVERLAPS)
    admit_next(OVERLAPS)
    for first in range(0, splits, AT_ONCE):
        for more in tl.static_range(AT_ONCE):
            total += tl.load(parts + (first + more) * count + index, exists & (first + more < splits), 0.0)
    if bias is not None:
        channel = divide(divide(index, channel_stride, False)[0], channels, False)[1]
        bias = tl.load(bias + channel * bias_stride, exists, 0.0)
    if residual is not None:
        residual = tl.load(residual + index, exists, 0.0)
    result = finished(total, bias, residual, alpha, beta, SCALED, activation)
    tl.store(out + index, result.to(out.dtype.element_ty), exists)


def epilogue_pointers(staged: Staged) -> tuple[Pointer | None, Pointer | None, Pointer]:
    """Bias, residual and output."""
    bias, residual = staged.problem.bias, staged.problem.residual
    return (
        Pointer(bias.dtype, bias.dtype.itemsize) if bias else None,
        residual.pointer if residual else None,
        pointer(staged.problem.outputs[0], staged.output.offset if staged.output else 0),
    )


def finishing_launch(staged: Staged, device: Device, parts: Region) -> Launch:
    """To be called with the workspace, bias, residual, output and scalars. Each part is laid out like the output."""
    problem, out = staged.problem, staged.problem.outputs[0]
    return Launch(
        finish_parts,
        device,
        ceil_div(out.numel, _BLOCK),
        (parts.pointer, *epilogue_pointers(staged)),
        {
            "alpha": Fixed(None),  # unless calls give them
            "beta": Fixed(None),
            "count": out.numel,
            "splits": parts.count // out.numel,
            "channel_stride": divisor(max(1, out.strides[1])),
            "channels": divisor(out.shape[1]),
            "bias_stride": problem.bias.strides[0] if problem.bias else 0,
            "activation": kind(problem.activation),
            "SCALED": problem.scaled,
            "OVERLAPS": can_overlap(device),
            "BLOCK": _BLOCK,
            "AT_ONCE": _AT_ONCE,
        },
        scalars=len(problem.scalars),
        overlaps=can_overlap(device),
    )
