"""Rough times of the sm_90 wgrad instances, fitted to an H100. Rates are in cycles of one SM."""

from __future__ import annotations

from solvent.ops.conv.prologue import Prologue
from solvent.ops.conv.solvers.sm90.costs import soft_max, straddled_share, with_rewriting
from solvent.ops.conv.solvers.sm90.prologue import WARP_STEP_BYTES, mends_padding
from solvent.ops.conv.solvers.sm90.wgrad import WgradFit
from solvent.ops.conv.solvers.sm90.wgrad_planes import PlanesFit
from solvent.runtime.indexing import ceil_div, power_of_two_above

_CYCLE = 6e-10
_WGMMA_CYCLES = 18.0
_STEP_CYCLES = 21.6
_MIN_STEP_CYCLES = 234.0
_GRADIENT_BYTE_CYCLES = 0.0151
_STRADDLING_SLOWNESS = 1.61
_PIXEL_BYTE_CYCLES = 0.0174
_PIXEL_CYCLES = 0.838
_IM2COL_PIXEL_CYCLES = 0.21
_STRADDLING_PIXEL_CYCLES = 1.54
_NCHW_PIXEL_CYCLES = 4.6
_TRANSPOSED_BYTE_CYCLES = 0.00975
_IM2COL_REWRITE_CYCLES = 300.0
_MENDING_CYCLES = 650.0
_NORM_CYCLES, _NORM_STEP_CYCLES, _SMOOTH_SLOWNESS = 100.0, 320.0, 2.0
_STORED_BYTE_CYCLES = 0.0159
_BYTE_SECONDS = 3.66e-13
_PARTIALS_BYTE_SECONDS = 5.16e-13
_LAUNCH_SECONDS = 1.93e-6
_NEXT_LAUNCH_SECONDS = 1.72e-6


def seconds(fit: WgradFit | PlanesFit) -> float:
    """A rough time, by which instances are ranked. It leaves out the copies."""
    if isinstance(fit, PlanesFit):
        columns = fit.instance.n * fit.instance.lines
        step = _CYCLE * (fit.instance.m + columns) * 3
        each = fit.steps_per_split * step + _CYCLE * 4 * fit.instance.m * columns * _STORED_BYTE_CYCLES
        busy = ceil_div(fit.tiles * fit.splits, fit.device.num_sms) * each
        summing = _NEXT_LAUNCH_SECONDS + 4 * fit.splits * fit.staged.problem.w.numel * _PARTIALS_BYTE_SECONDS
        return _LAUNCH_SECONDS + soft_max(busy, fit.staged.min_bytes * _BYTE_SECONDS) + summing
    problem, step = fit.staged.problem, _step_seconds(fit)
    if problem.prologue:
        step = _with_prologue(step, fit, problem.prologue)
    size = fit.instance.m * fit.instance.lines * fit.blocks * fit.channels * (4 if fit.splits > 1 else 2)
    each = fit.steps_per_split * step + _CYCLE * size * _STORED_BYTE_CYCLES
    busy = ceil_div(fit.tiles * fit.splits, fit.device.num_sms) * each
    summing = _NEXT_LAUNCH_SECONDS + 4 * fit.splits * problem.w.numel * _PARTIALS_BYTE_SECONDS if fit.splits > 1 else 0
    return _LAUNCH_SECONDS + soft_max(busy, fit.staged.min_bytes * _BYTE_SECONDS) + summing


def _with_prologue(step: float, fit: WgradFit, prologue: Prologue) -> float:
    mends = mends_padding(fit.staged.problem)
    if fit.instance.patch_axes or not mends:
        more = _IM2COL_REWRITE_CYCLES * bool(fit.loads.im2col) + _MENDING_CYCLES * mends
        return with_rewriting(step, prologue, fit.rewriters, fit.x_bytes, more)
    steps = power_of_two_above(fit.x_bytes) / (fit.rewriters * WARP_STEP_BYTES)  # see `wgrad_prologue`
    each = _NORM_STEP_CYCLES * (1 if prologue.is_piecewise_linear else _SMOOTH_SLOWNESS)
    return with_rewriting(step, None, fit.rewriters, fit.x_bytes, _NORM_CYCLES + steps * each)


def _step_seconds(fit: WgradFit) -> float:
    """The time of a K step. A narrow WGMMA is bound by reading shared memory."""
    instance, columns = fit.instance, fit.blocks * fit.channels
    wgmmas = instance.m * instance.lines / 64 * instance.k / 16
    mma = wgmmas * max(columns / 2, _WGMMA_CYCLES + columns / 4) + _STEP_CYCLES
    slowness = 1 + straddled_share(2 * fit.rows, 128) * _STRADDLING_SLOWNESS
    gradient = 2 * min(instance.m, fit.rows) * instance.k * _GRADIENT_BYTE_CYCLES * slowness
    pixel = instance.bytes * _PIXEL_BYTE_CYCLES + _PIXEL_CYCLES + _IM2COL_PIXEL_CYCLES * bool(fit.loads.im2col)
    if fit.loads.nchw_boxes:
        mma += fit.x_bytes * _TRANSPOSED_BYTE_CYCLES
        pixel += _NCHW_PIXEL_CYCLES
    else:
        pixel += straddled_share(2 * fit.x.shape[1], instance.bytes) * _STRADDLING_PIXEL_CYCLES
    return _CYCLE * soft_max(max(mma, _MIN_STEP_CYCLES), gradient + fit.x_bytes / instance.bytes * pixel)
