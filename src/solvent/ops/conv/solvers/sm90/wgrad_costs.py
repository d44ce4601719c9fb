"""Rough times of the sm_90 wgrad instances, fitted to an H100. Rates are in cycles of one SM."""

from __future__ import annotations

from solvent.core.cost_model import FITTED_SMS
from solvent.ops.conv.prologue import Prologue
from solvent.ops.conv.solvers.sm90.costs import soft_max, straddled_share, with_rewriting
from solvent.ops.conv.solvers.sm90.prologue import WARP_STEP_BYTES, mends_padding
from solvent.ops.conv.solvers.sm90.wgrad import WgradFit
from solvent.ops.conv.solvers.sm90.wgrad_bands import BandFit
from solvent.ops.conv.solvers.sm90.wgrad_planes import PlanesFit
from solvent.runtime.indexing import ceil_div, power_of_two_above

_CYCLE = 6e-10
# A step of K
_WGMMA_CYCLES = 18.8
_MMA_SHARE = 0.825
_STEP_CYCLES = 54.2
_MIN_STEP_CYCLES = 99.1
_GRADIENT_BYTE_CYCLES = 0.0111
_STRADDLING_SLOWNESS = 1.98
_PIXEL_BYTE_CYCLES = 0.0142
_PIXEL_CYCLES = 1.32
_IM2COL_PIXEL_CYCLES = 0.0107
_STRADDLING_PIXEL_CYCLES = 2.61
_NCHW_PIXEL_CYCLES = 4.58
_TRANSPOSED_BYTE_CYCLES = 0.0165
_BAND_CYCLES = 671.0
_BAND_PIXEL_CYCLES = 1.56
_MIN_BAND_PIXEL_CYCLES = 2.56
_PLANE_CYCLES = 215.0
_PLANE_GRADIENT_ROW_CYCLES = 4.5
_PLANE_ROW_CYCLES = 2.66
_PERIODIC_ROW_CYCLES = 0.7
_SHIFTED_ROW_CYCLES = 1.68
# A prologue
_IM2COL_REWRITE_CYCLES = 300.0
_MENDING_CYCLES = 650.0
_NORM_CYCLES, _NORM_STEP_CYCLES, _SMOOTH_SLOWNESS = 100.0, 320.0, 2.0
# The end of an item
_STORED_BYTE_CYCLES = 0.0151
_SENT_BYTE_CYCLES = 0.0323
# The whole chip
_FLOP_SECONDS = 1.05e-15
_BYTE_SECONDS = 3.65e-13
_NCHW_BYTE_SECONDS = 4.21e-13
_CLUSTER_BYTE_SECONDS = 1.18e-13
_PARTIALS_BYTE_SECONDS = 4.95e-13
_REORDERED_WEIGHT_SECONDS = 2.01e-12
_LAUNCH_SECONDS = 2.02e-6
_CLUSTER_SECONDS = 1.86e-6
_NEXT_LAUNCH_SECONDS = 2.05e-6


def seconds(fit: WgradFit | PlanesFit) -> float:
    """A rough time, by which instances are ranked. It leaves out the copies."""
    instance, problem = fit.instance, fit.staged.problem
    if isinstance(fit, PlanesFit):
        size, terms, step = instance.m * instance.lines * instance.n, 64.0, _plane_seconds(fit)
        is_cluster, is_summed, is_reordered = False, True, True
    else:
        size, terms = instance.m * instance.lines * fit.blocks * fit.channels, float(fit.instance.k)
        if isinstance(fit, BandFit):
            terms = fit.loads.terms / fit.loads.counts[1]
        step = _band_seconds(fit, terms) if isinstance(fit, BandFit) else _step_seconds(fit)
        if problem.prologue:
            step = _with_prologue(step, fit, problem.prologue)
        is_cluster, is_reordered = fit.cluster > 1, not fit.given.w.is_channels_last
        is_summed = fit.splits > fit.cluster or fit.usual_splits > 1 or fit.takes_other_pixels or is_reordered
    itemsize, items = 4 if fit.splits > 1 else 2, fit.tiles * fit.splits
    ending = _CYCLE * size * itemsize * (_SENT_BYTE_CYCLES if is_cluster else _STORED_BYTE_CYCLES)
    steps, waves = items * fit.steps_per_split, ceil_div(items, fit.device.num_sms)
    # Tensor cores on all SMs draw so much power that the clock drops.
    busy = soft_max(
        waves * (fit.steps_per_split * step + ending) - ending,
        2 * steps * size * terms * _FLOP_SECONDS * FITTED_SMS / fit.device.num_sms,
    )
    reading = fit.staged.min_bytes * (_NCHW_BYTE_SECONDS if fit.staged.nchw else _BYTE_SECONDS)
    if is_cluster:  # the tiles that share loads lie in different GPCs, so each fetches its own from L2
        reading = soft_max(reading, steps * 2 * terms * (instance.m + instance.n) * _CLUSTER_BYTE_SECONDS)
    total = _LAUNCH_SECONDS + soft_max(busy, reading) + ending + _CLUSTER_SECONDS * is_cluster
    if is_summed:
        weight = itemsize * (1 if is_cluster else fit.splits) * _PARTIALS_BYTE_SECONDS
        total += _NEXT_LAUNCH_SECONDS + problem.w.numel * (weight + _REORDERED_WEIGHT_SECONDS * is_reordered)
    return total + _NEXT_LAUNCH_SECONDS * bool(problem.bias)


def _plane_seconds(fit: PlanesFit) -> float:
    """The time of a K step, which TMA bounds."""
    row = _PLANE_ROW_CYCLES + _PERIODIC_ROW_CYCLES * (fit.period > 1) + _SHIFTED_ROW_CYCLES * (fit.x_alignment == 8)
    return _CYCLE * (
        _PLANE_CYCLES + fit.instance.m * _PLANE_GRADIENT_ROW_CYCLES + fit.instance.lines * fit.instance.n * row
    )


def _band_seconds(fit: BandFit, terms: float) -> float:
    """The time of a band with so many terms of K. Loading and transposing overlap the WGMMAs only in part."""
    pixels = fit.loads.bands.x.box + fit.loads.bands.gradient.box
    mma = _MMA_SHARE * terms * fit.instance.lines * fit.blocks * 2
    return _CYCLE * (_BAND_CYCLES + soft_max(mma + pixels * _BAND_PIXEL_CYCLES, pixels * _MIN_BAND_PIXEL_CYCLES))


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
    mma = _MMA_SHARE * wgmmas * max(columns / 2, _WGMMA_CYCLES + columns / 4) + _STEP_CYCLES
    slowness = 1 + straddled_share(2 * fit.rows, 128) * _STRADDLING_SLOWNESS
    gradient = 2 * min(instance.m, fit.rows) * instance.k * _GRADIENT_BYTE_CYCLES * slowness
    pixel = instance.bytes * _PIXEL_BYTE_CYCLES + _PIXEL_CYCLES + _IM2COL_PIXEL_CYCLES * bool(fit.loads.im2col)
    if fit.loads.nchw_boxes:
        mma += fit.x_bytes * _TRANSPOSED_BYTE_CYCLES
        pixel += _NCHW_PIXEL_CYCLES
    else:
        pixel += straddled_share(2 * fit.x.shape[1], instance.bytes) * _STRADDLING_PIXEL_CYCLES
    return _CYCLE * soft_max(max(mma, _MIN_STEP_CYCLES), gradient + fit.x_bytes / instance.bytes * pixel)
