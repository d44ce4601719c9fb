"""The split-K reduction of sm_90 fprop and dgrad: adds partial sums in a fixed order, and applies the epilogue.

A program takes a block of consecutive output elements, and all its warps do the same work. Each thread sums in its
registers, so the kernel allocates no shared memory.
"""

from __future__ import annotations

from solvent.framework.kernel_solver import Launches
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers.epilogue import (
    Epilogue,
    apply_epilogue,
    epilogue_arguments,
    epilogue_names,
    load_norm,
)
from solvent.ops.conv.solvers.sm90.fprop_dgrad.arguments import SampleBias, sample_bias
from solvent.runtime.indexing import FastDivmod, ceil_div, divide, divisor
from solvent.runtime.language import jit, tl
from solvent.runtime.overlap import gdc_launch_dependents, supports_pdl, wait_for_earlier

_BLOCK, _AT_ONCE = 256, 8


@jit
def finish_split_k(
    partials: tl.tensor,
    out: tl.tensor,
    epilogue: Epilogue,
    count: tl.tensor,
    splits: tl.tensor,
    channel_stride: FastDivmod,
    channels: FastDivmod,
    bias_stride: tl.tensor,
    sample_bias: SampleBias,
    activation: tl.tuple,
    USE_PDL: tl.constexpr,
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists, acc = index < count, tl.zeros((BLOCK,), tl.float32)
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    for first in range(0, splits, AT_ONCE):
        for more in tl.static_range(AT_ONCE):
            acc += tl.load(partials + (first + more) * count + index, exists & (first + more < splits), 0.0)
    gain, bias, residual = None, None, None
    channel = divide(divide(index, channel_stride, False)[0], channels, False)[1]
    if epilogue.bias is not None:
        bias = tl.load(epilogue.bias + channel * bias_stride, exists, 0.0)
    if epilogue.var is not None:
        gain, bias = load_norm(bias, epilogue, channel, exists)
    if epilogue.residual is not None:
        offsets = index
        if len(sample_bias) > 0:
            offsets = divide(index, sample_bias.out_stride, False)[0] * sample_bias.stride + channel
        residual = tl.load(epilogue.residual + offsets, exists, 0.0)
    result = apply_epilogue(acc, gain, bias, residual, epilogue, activation)
    tl.store(out + index, result.to(out.dtype.element_ty), exists)


def add_finishing(launches: Launches, problem: ConvProblem, splits: int) -> None:
    """Adds the launch that finishes the scratch `partials`, each of whose `splits` is laid out like the output."""
    device, ((name, out),) = launches.device, problem.named_outputs.items()
    launches.launch(
        finish_split_k,
        ceil_div(out.numel, _BLOCK),
        ("partials", name, epilogue_names(problem)),
        {
            **epilogue_arguments(problem),
            "count": out.numel,
            "splits": splits,
            "channel_stride": divisor(max(1, out.strides[1])),
            "channels": divisor(out.shape[1]),
            "sample_bias": sample_bias(problem),
            "USE_PDL": supports_pdl(device),
            "BLOCK": _BLOCK,
            "AT_ONCE": _AT_ONCE,
        },
        overlaps=supports_pdl(device),
    )
