"""Rough times of the sm_90 instances for wgrad in TF32, fitted to an H100. Rates are in cycles of one SM."""

from __future__ import annotations

import math

from solvent.ops.conv.solvers.sm90.costs import soft_max, straddled_share
from solvent.ops.conv.solvers.sm90.tf32_wgrad import Tf32WgradFit
from solvent.ops.conv.solvers.sm90.tf32_wgrad_kernel import SIDE
from solvent.runtime.indexing import ceil_div

_CYCLE = 5.6e-10
_STEP_CYCLES = 4.39
_WAITING_CYCLES = 40.2
_ROW_OF_X_CYCLES = 1.28
_CONFLICT_CYCLES = 1.28
_TRANSPOSED_CYCLES = 2.51
_WRITTEN_CYCLES = 0.0569
_TRANSPOSER_CYCLES = 4.67
_CLIPPED_ROW_CYCLES = 7.56
_BYTE_CYCLES = 0.022
_ROW_CYCLES = 0.0191
_IM2COL_ROW_CYCLES = 0.547
_SPLIT_LINE_CYCLES = 0.0945
_SPLIT_SECTOR_CYCLES = 0.00626
_ITEM_CYCLES = 50.9
_STORED_CYCLES = 0.00203
_DRIFTING_SHARE = 0.129
_UNEVEN_SHARE = 0.154
_BYTE_SECONDS = 3.44e-13
_PARTIALS_BYTE_SECONDS = 4.8e-13
_LAUNCH_SECONDS = 5.32e-06
_NEXT_LAUNCH_SECONDS = 1.36e-06


def seconds(fit: Tf32WgradFit) -> float:
    """A rough time, by which instances are ranked. It leaves out the copies."""
    instance, problem, operands = fit.instance, fit.staged.problem, fit.operands
    item = fit.steps_per_split * _step_cycles(fit) + _ITEM_CYCLES + instance.m * instance.n * _STORED_CYCLES
    busy = ceil_div(fit.tiles * fit.splits, fit.device.num_sms) * item * _CYCLE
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
    loads = fit.loads
    x_rows = loads * operands.stage.load_size / x.row_bytes
    shared = m * n / 64 + m * (_ROW_OF_X_CYCLES + _CONFLICT_CYCLES * (not x.is_swizzled))
    shared += n * _TRANSPOSED_CYCLES * (not is_nchw) + (loads * operands.stage.load_size / 128 + n) * _WRITTEN_CYCLES
    mma = soft_max(m * n / 32 + _STEP_CYCLES, shared)
    # While one warpgroup waits for its stage and its registers, the others keep the tensor cores busy.
    mma = soft_max(mma, mma / instance.warpgroups + _WAITING_CYCLES)
    x_row = _row_cycles(x.row_bytes, math.gcd(*x.byte_strides)) + _IM2COL_ROW_CYCLES * bool(x.im2col)
    gradient_row = _row_cycles(4 * SIDE, 4 * math.gcd(*(stride for stride in operands.gradient.strides if stride > 1)))
    if is_nchw and operands.gradient.shape[-1] % SIDE:
        gradient_row += _CLIPPED_ROW_CYCLES / operands.lengths[0]
    loading = x_rows * x_row + min(n, fit.filters) * gradient_row
    return soft_max(soft_max(mma, n * _TRANSPOSER_CYCLES * (not is_nchw)), loading)


def _row_cycles(size: int, alignment: int) -> float:
    """The cycles that TMA takes for a row of `size` bytes. Those that split a cache line or a sector take longer."""
    splitting = straddled_share(alignment, 128) * _SPLIT_LINE_CYCLES
    return _ROW_CYCLES + splitting + size * (_BYTE_CYCLES + straddled_share(alignment, 32) * _SPLIT_SECTOR_CYCLES)
