"""Rough times of the sm_90 wgrad instances, fitted to an H100. Rates are in cycles of one SM."""

from __future__ import annotations

from solvent.core.cost_model import FITTED_SMS
from solvent.ops.conv.prologue import Prologue
from solvent.ops.conv.solvers.sm90.costs import soft_max, straddled_share, with_rewriting
from solvent.ops.conv.solvers.sm90.prologue import WARP_STEP_BYTES, mends_padding
from solvent.ops.conv.solvers.sm90.wgrad.bands import BandFit
from solvent.ops.conv.solvers.sm90.wgrad.instances import WgradFit
from solvent.ops.conv.solvers.sm90.wgrad.planes import PlanesFit
from solvent.runtime.indexing import ceil_div, power_of_two_above

_CYCLE = 6e-10
# A step of K
_WGMMA_CYCLES = 18.7
_MMA_SHARE = 0.843
_STEP_CYCLES = 59.9
_GRADIENT_BYTE_CYCLES = 0.0112
_STRADDLING_SLOWNESS = 1.98
_PIXEL_BYTE_CYCLES = 0.0177
_PIXEL_CYCLES = 1.26
_STRADDLING_PIXEL_CYCLES = 2.2
_OVERHANGING_PIXEL_CYCLES = 0.265
_CONTENTION = 1.18
_NCHW_PIXEL_CYCLES = 4.32
_TRANSPOSED_BYTE_CYCLES = 0.0116
_BAND_CYCLES = 968.0
_PLANE_ROW_CYCLES = 3.18
_UNALIGNED_ROW_CYCLES = 1.34
_PLANE_PIXEL_CYCLES = 0.0504
_BOX_CYCLES = 15.9
_FRAGMENT_CYCLES = 646.0
_ODD_FRAGMENT_CYCLES = 164.0
_PLANE_COLUMN_CYCLES = 0.102
# A prologue
_IM2COL_REWRITE_CYCLES = 300.0
_MENDING_CYCLES = 650.0
_NORM_CYCLES, _NORM_STEP_CYCLES, _SMOOTH_SLOWNESS = 100.0, 320.0, 2.0
# The end of an item
_STORED_BYTE_CYCLES = 0.0199
# The whole chip
_FLOP_SECONDS = 1.02e-15
_BYTE_SECONDS = 3.59e-13
_NCHW_BYTE_SECONDS = 4.28e-13
_PARTIALS_BYTE_SECONDS = 4.25e-13
_REORDERED_WEIGHT_SECONDS = 2.3e-12
_LAUNCH_SECONDS = 2.15e-6
_NEXT_LAUNCH_SECONDS = 1.99e-6


def seconds(fit: WgradFit | PlanesFit) -> float:
    """A rough time, by which instances are ranked. It leaves out the copies."""
    problem, items, num_sms = fit.staged.problem, fit.tiles * fit.splits, fit.device.num_sms
    if isinstance(fit, PlanesFit):
        columns, terms, step = fit.line_columns, fit.pixels / fit.plane_steps, _plane_seconds(fit)
        is_summed = is_reordered = True
    else:
        columns, terms = fit.blocks * fit.channels, fit.instance.k
        if isinstance(fit, BandFit):
            terms = fit.loads.terms / fit.loads.counts[1]
        step = _band_seconds(fit, terms) if isinstance(fit, BandFit) else _step_seconds(fit)
        if problem.prologue:
            step = _with_prologue(step, fit, problem.prologue)
        is_reordered = not fit.given.w.is_channels_last
        is_summed = max(fit.splits, fit.usual_splits) > 1 or fit.takes_other_pixels or is_reordered
    size, itemsize = fit.instance.m * fit.instance.lines * columns, 4 if fit.splits > 1 else 2
    storing = _CYCLE * size * itemsize * _STORED_BYTE_CYCLES
    busy = ceil_div(items, num_sms) * (fit.steps_per_split * step + storing) - storing
    # Tensor cores on all SMs draw so much power that the clock drops.
    throttled = 2 * items * fit.steps_per_split * size * terms * _FLOP_SECONDS * FITTED_SMS / num_sms
    reading = fit.staged.min_bytes * (_NCHW_BYTE_SECONDS if fit.staged.nchw else _BYTE_SECONDS)
    weight = itemsize * fit.splits * _PARTIALS_BYTE_SECONDS + _REORDERED_WEIGHT_SECONDS * is_reordered
    summing = (_NEXT_LAUNCH_SECONDS + problem.w.numel * weight) * is_summed + _NEXT_LAUNCH_SECONDS * bool(problem.bias)
    return _LAUNCH_SECONDS + soft_max(soft_max(busy, throttled), reading) + storing + summing


def _plane_seconds(fit: PlanesFit) -> float:
    """The time of a K step: for TMA's rows, or for a warpgroup to load its fragments and then multiply them."""
    instance = fit.instance
    row = _PLANE_ROW_CYCLES + _UNALIGNED_ROW_CYCLES * (fit.x_alignment == 8)
    gradient = fit.loaded_rows * fit.gradient_pixels * _PLANE_PIXEL_CYCLES + fit.boxes * _BOX_CYCLES
    blocks = instance.m // 64 * instance.lines
    fragments = blocks / instance.warpgroups * (_FRAGMENT_CYCLES + _ODD_FRAGMENT_CYCLES * (fit.boxes == 16))
    mma = fragments + blocks * instance.n * _PLANE_COLUMN_CYCLES
    return _CYCLE * soft_max(gradient + instance.lines * fit.line_columns * row, mma)


def _band_seconds(fit: BandFit, terms: float) -> float:
    """The time of a band with so many terms of K. Loading and transposing overlap the WGMMAs only in part."""
    mma = _MMA_SHARE * terms * fit.instance.lines * fit.blocks * 2
    return _CYCLE * (_BAND_CYCLES + mma)


def _with_prologue(step: float, fit: WgradFit, prologue: Prologue) -> float:
    mends = mends_padding(fit.staged.problem)
    if fit.instance.patch_axes or not mends:
        more = _IM2COL_REWRITE_CYCLES * bool(fit.loads.im2col) + _MENDING_CYCLES * mends
        return with_rewriting(step, prologue, fit.rewriters, fit.x_bytes, more)
    steps = power_of_two_above(fit.x_bytes) / (fit.rewriters * WARP_STEP_BYTES)  # see `norm_prologue.py`
    each = _NORM_STEP_CYCLES * (1 if prologue.is_piecewise_linear else _SMOOTH_SLOWNESS)
    return with_rewriting(step, None, fit.rewriters, fit.x_bytes, _NORM_CYCLES + steps * each)


def _step_seconds(fit: WgradFit) -> float:
    """The time of a K step. A narrow WGMMA is bound by reading shared memory."""
    instance, columns = fit.instance, fit.blocks * fit.channels
    wgmmas = instance.m * instance.lines / 64 * instance.k / 16
    mma = _MMA_SHARE * wgmmas * max(columns / 2, _WGMMA_CYCLES + columns / 4) + _STEP_CYCLES
    pitch = 2 * (fit.reads[0].positions if fit.loads.nchw_boxes else fit.rows)
    slowness = 1 + straddled_share(pitch, 128) * _STRADDLING_SLOWNESS
    gradient = 2 * min(instance.m, fit.rows) * instance.k * _GRADIENT_BYTE_CYCLES * slowness
    pixel = instance.bytes * _PIXEL_BYTE_CYCLES + _PIXEL_CYCLES
    if fit.loads.nchw_boxes:
        mma += fit.x_bytes * _TRANSPOSED_BYTE_CYCLES
        pixel += _NCHW_PIXEL_CYCLES
    else:
        pixel += straddled_share(2 * fit.x.shape[1], instance.bytes) * _STRADDLING_PIXEL_CYCLES
    overhang = fit.loads.pixels * _OVERHANGING_PIXEL_CYCLES * bool(fit.x.shape[1] % fit.channels)
    idle = max(0, 1 - fit.tiles * fit.splits / fit.device.num_sms)  # idle SMs leave L2 to the others
    loading = (gradient + fit.x_bytes / instance.bytes * pixel + overhang) / (1 + idle * _CONTENTION)
    return _CYCLE * soft_max(mma, loading)
