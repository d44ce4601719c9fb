"""Rough times of the sm_90 instances for wgrad in TF32, fitted to an H100. Rates are in cycles of one SM."""

from __future__ import annotations

import math

from solvent.ops.conv.solvers.sm90.costs import soft_max, straddled_share
from solvent.ops.conv.solvers.sm90.tf32_wgrad.instances import Tf32WgradFit
from solvent.ops.conv.solvers.sm90.tf32_wgrad.kernel import SIDE
from solvent.runtime.indexing import ceil_div

_CYCLE = 5.6e-10
_WAITING_CYCLES = 25.9
_ROW_OF_X_CYCLES = 1.33
_CONFLICT_CYCLES = 1.2
_TRANSPOSED_CYCLES = 2.5
_TRANSPOSER_CYCLES = 5.01
_CLIPPED_ROW_CYCLES = 7.44
_BYTE_CYCLES = 0.0221
_IM2COL_ROW_CYCLES = 0.559
_SPLIT_LINE_CYCLES = 0.836
_STRIDED_SLOWNESS = 0.352
_DRIFTING_SHARE = 0.145
_UNEVEN_SHARE = 0.175
_BYTE_SECONDS = 3.44e-13
_PARTIALS_BYTE_SECONDS = 5.73e-13
_LAUNCH_SECONDS = 4.38e-06
_NEXT_LAUNCH_SECONDS = 4.68e-07


def seconds(fit: Tf32WgradFit) -> float:
    """A rough time, by which instances are ranked. It leaves out the copies."""
    instance, problem, operands = fit.instance, fit.staged.problem, fit.operands
    steps = ceil_div(fit.tiles * fit.splits, fit.device.num_sms) * fit.steps_per_split
    busy = steps * _step_cycles(fit) * _CYCLE
    x = problem.x.numel * _missed_share(fit.column_tiles, fit.filters % instance.n)
    gradient = problem.y.numel * _missed_share(fit.row_tiles, fit.blocks * operands.channels % instance.m)
    memory = (fit.staged.min_bytes + 4 * (x + gradient)) * _BYTE_SECONDS
    summing = _NEXT_LAUNCH_SECONDS + 4 * fit.splits * problem.w.numel * _PARTIALS_BYTE_SECONDS
    return _LAUNCH_SECONDS + soft_max(busy, memory) + summing * (fit.splits > 1 or fit.may_overrun)


def _missed_share(tiles: int, rest: int) -> float:
    """How much of an operand is read again. Tiles that share it drift apart, the more so if the last is smaller."""
    return (tiles > 1) * (_DRIFTING_SHARE + _UNEVEN_SHARE * bool(rest))


def _step_cycles(fit: Tf32WgradFit) -> float:
    """A step is bound by its WGMMAs, shared memory, the transposing warps or its loads."""
    instance, operands, x = fit.instance, fit.operands, fit.operands.x
    m, n, is_nchw = instance.m, instance.n, operands.is_gradient_nchw
    transposed = n * (not is_nchw)
    shared = (
        m * n / 64 + m * (_ROW_OF_X_CYCLES + _CONFLICT_CYCLES * (not x.is_swizzled)) + transposed * _TRANSPOSED_CYCLES
    )
    mma = soft_max(m * n / 32, shared)
    # While one warpgroup waits for its stage and its registers, the others keep the tensor cores busy.
    mma = soft_max(mma, mma / instance.warpgroups + _WAITING_CYCLES)
    x_row = _row_cycles(x.row_bytes, math.gcd(*x.byte_strides)) + _IM2COL_ROW_CYCLES * bool(x.im2col)
    if fit.staged.nchw and x.box[1] >= 8 and operands.pixel_bytes > 4:
        x_row *= 1 + _STRIDED_SLOWNESS
    gradient_row = _row_cycles(4 * SIDE, 4 * math.gcd(*(stride for stride in operands.gradient.strides if stride > 1)))
    if is_nchw and operands.gradient.shape[-1] % SIDE:
        gradient_row += _CLIPPED_ROW_CYCLES / operands.lengths[0]
    loading = fit.loads * operands.stage.load_size / x.row_bytes * x_row + min(n, fit.filters) * gradient_row
    return soft_max(soft_max(mma, transposed * _TRANSPOSER_CYCLES), loading)


def _row_cycles(size: int, alignment: int) -> float:
    """The cycles that TMA takes for a row of `size` bytes, which are more if it splits a cache line."""
    return size * _BYTE_CYCLES + straddled_share(alignment, 128) * _SPLIT_LINE_CYCLES
