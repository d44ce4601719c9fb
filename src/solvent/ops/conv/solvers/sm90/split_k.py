"""Adds the parts of a split forward or backward-data sum in a fixed order, and applies the epilogue."""

from __future__ import annotations

from solvent.activations.kernels import kind
from solvent.core.workspace import Region
from solvent.ops.conv.solvers.epilogue import NO_SCALARS, finished, load_norm, scalar_count, term_pointers
from solvent.ops.conv.solvers.operands import pointer
from solvent.ops.conv.solvers.sm90.fprop_dgrad_arguments import SampleBias, sample_bias
from solvent.ops.conv.solvers.sm90.staging import Staged
from solvent.runtime.device import Device
from solvent.runtime.indexing import FastDivmod, ceil_div, divide, divisor
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Launch, Pointer
from solvent.runtime.overlap import gdc_launch_dependents, supports_pdl, wait_for_earlier

_BLOCK, _AT_ONCE = 256, 8


@jit
def finish_parts(
    parts: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    mean: tl.tensor,
    var: tl.tensor,
    out: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    channel_stride: FastDivmod,
    channels: FastDivmod,
    bias_stride: tl.tensor,
    sample_bias: SampleBias,
    activation: tl.tuple,
    SCALED: tl.constexpr,
    USE_PDL: tl.constexpr,
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists, total = index < count, tl.zeros((BLOCK,), tl.float32)
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    for first in range(0, splits, AT_ONCE):
        for more in tl.static_range(AT_ONCE):
            total += tl.load(parts + (first + more) * count + index, exists & (first + more < splits), 0.0)
    gain, channel = None, divide(divide(index, channel_stride, False)[0], channels, False)[1]
    if bias is not None:
        bias = tl.load(bias + channel * bias_stride, exists, 0.0)
    if var is not None:
        gain, bias = load_norm(bias, scale, shift, mean, var, eps, channel, exists)
    if residual is not None:
        offsets = index
        if len(sample_bias) > 0:
            offsets = divide(index, sample_bias.out_stride, False)[0] * sample_bias.stride + channel
        residual = tl.load(residual + offsets, exists, 0.0)
    result = finished(total, gain, bias, residual, alpha, beta, SCALED, activation)
    tl.store(out + index, result.to(out.dtype.element_ty), exists)


def epilogue_pointers(staged: Staged) -> tuple[Pointer | None, ...]:
    """The epilogue's tensors, and the output."""
    out = pointer(staged.problem.outputs[0], staged.output.offset if staged.output else 0)
    return *term_pointers(staged.problem), out


def finishing_launch(staged: Staged, device: Device, parts: Region) -> Launch:
    """To be called with the workspace, `epilogue_pointers` and scalars. Each part is laid out like the output."""
    problem, out = staged.problem, staged.problem.outputs[0]
    return Launch(
        finish_parts,
        device,
        ceil_div(out.numel, _BLOCK),
        (parts.pointer, *epilogue_pointers(staged)),
        {
            **NO_SCALARS,
            "count": out.numel,
            "splits": parts.count // out.numel,
            "channel_stride": divisor(max(1, out.strides[1])),
            "channels": divisor(out.shape[1]),
            "bias_stride": problem.bias.strides[0] if problem.bias else 0,
            "sample_bias": sample_bias(problem),
            "activation": kind(problem.activation),
            "SCALED": problem.scaled,
            "USE_PDL": supports_pdl(device),
            "BLOCK": _BLOCK,
            "AT_ONCE": _AT_ONCE,
        },
        scalars=scalar_count(problem),
        overlaps=supports_pdl(device),
    )
