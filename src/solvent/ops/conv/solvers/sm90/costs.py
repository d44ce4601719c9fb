"""Rough times of the sm_90 instances, fitted to an H100. Rates are in cycles of one SM."""

from __future__ import annotations

import math

from solvent.core.tensor_spec import TensorSpec
from solvent.ops.conv.problem import BACKWARD_DATA
from solvent.ops.conv.prologue import Prologue
from solvent.ops.conv.solvers.sm90.fprop_dgrad import FpropDgradFit
from solvent.ops.conv.solvers.sm90.loads import Loads
from solvent.ops.conv.solvers.sm90.prologue import WARP_STEP_BYTES, in_pairs
from solvent.ops.conv.solvers.sm90.staging import Staged
from solvent.runtime.indexing import ceil_div

_CYCLE = 6e-10
_WGMMA_CYCLES = 18.0
_STEP_CYCLES = 21.6
_MIN_STEP_CYCLES = 234.0
_WEIGHT_BYTE_CYCLES = 0.016
_STRADDLING_SLOWNESS = 1.61
_PIXEL_BYTE_CYCLES = 0.0174
_PIXEL_CYCLES = 0.838
_IM2COL_PIXEL_CYCLES = 0.21
_STRADDLING_PIXEL_CYCLES = 1.54
_NCHW_PIXEL_CYCLES = 4.6
_TRANSPOSED_BYTE_CYCLES = 0.00975
_REWRITE_CYCLES = 300.0
_REWRITTEN_BYTE_CYCLES = 0.02
_COEFFICIENT_CYCLES = 700.0
_REWRITE_STEP_CYCLES = {2: (380.0, 480.0, 1300.0), 4: (300.0, 480.0, 950.0)}
"""By the warps: for a rectifier alone, with a norm, a gate or a clamp, and for any other activation."""
_ITEM_CYCLES = 695.0
_STORED_BYTE_CYCLES = 0.0318
_STORE_CYCLES = 0.172
_COOPERATIVE_STORING = 0.57
_BYTE_SECONDS = 3.66e-13
_PARTIAL_SECTOR_SECONDS = 3.16e-11
_PARTIALS_BYTE_SECONDS = 5.16e-13
_LAUNCH_SECONDS = 1.93e-6
_NEXT_LAUNCH_SECONDS = 1.72e-6
_LINE_BYTES = 128


def seconds(fit: FpropDgradFit) -> float:
    """A rough time, by which instances are ranked. It leaves out the copies."""
    instance, layer = fit.instance, fit.layer
    reuses = max(1.0, math.prod(layer.mean_taps[: instance.patch_axes]))
    straddling = straddled_share(layer.depth * layer.itemsize, instance.bytes)
    weights = 0.0
    if not fit.resident_stages:
        is_backward = fit.staged.problem.direction == BACKWARD_DATA
        share = straddled_share(layer.rows * layer.itemsize, _LINE_BYTES) if is_backward else straddling
        weights = instance.m * instance.bytes * _WEIGHT_BYTE_CYCLES * (1 + share * _STRADDLING_SLOWNESS)
    pixels = fit.loads.pixels / reuses
    step = _step(instance.m, instance.n, instance.bytes, weights, pixels, instance.bytes, straddling, fit.loads)
    if fit.staged.problem.changes_source:
        load_bytes = fit.loads.pixels * instance.bytes
        step = with_rewriting(step * reuses, fit.staged.problem.prologue, fit.rewriters, load_bytes) / reuses
    main_loop = fit.chunks_per_split * math.prod(layer.mean_taps) * step
    size = instance.m * instance.n * (4 if fit.has_partials else layer.itemsize)
    width = layer.store_width[bool(instance.patch_axes)]
    storing = _CYCLE * (_ITEM_CYCLES + size * (_STORED_BYTE_CYCLES + _STORE_CYCLES / width))
    each = ceil_div(fit.items, fit.device.num_sms) * fit.phases_per_item
    if instance.ping_pong:
        busy = main_loop + storing + (each - 1) * soft_max(main_loop, (main_loop + storing) / 2)
    else:
        busy = each * (main_loop + storing * _COOPERATIVE_STORING)
    summing = _summing(4 * fit.splits * fit.staged.problem.outputs[0].numel) if fit.has_partials else 0
    return _launch(busy, fit.staged.min_bytes, _partial_sectors(fit)) + summing


def with_rewriting(seconds: float, prologue: Prologue | None, warps: int, size: int, more_cycles: float = 0) -> float:
    """The time of the steps that read a load of `size` bytes, and that take `seconds` if it is not rewritten."""
    rewriting = _rewriting_cycles(prologue, warps, size) + more_cycles
    return soft_max(seconds + _CYCLE * size * _REWRITTEN_BYTE_CYCLES, _CYCLE * rewriting)


def _rewriting_cycles(prologue: Prologue | None, warps: int, size: int) -> float:
    """The cycles that the rewriters take for a load of `size` bytes."""
    if not prologue:
        return _REWRITE_CYCLES
    is_rectifier = in_pairs(prologue) and not prologue.vectors
    step = _REWRITE_STEP_CYCLES[warps][0 if is_rectifier else 1 if prologue.is_piecewise_linear else 2]
    fixed = _REWRITE_CYCLES + _COEFFICIENT_CYCLES * bool(prologue.vectors)
    return fixed + step * ceil_div(size, warps * WARP_STEP_BYTES)


def copying_seconds(staged: Staged) -> float:
    return sum(map(copy_seconds, staged.copies))


def copy_seconds(spec: TensorSpec) -> float:
    return _NEXT_LAUNCH_SECONDS + 2 * spec.span * spec.dtype.itemsize * _BYTE_SECONDS


def straddled_share(pitch: int, size: int) -> float:
    """The share of loads of `size` bytes, `pitch` apart, that are not aligned to their size."""
    return 1 - math.gcd(pitch, size) / size


def _step(
    rows: int, columns: int, depth_bytes: int, other: float, pixels: float, size: int, straddling: float, loads: Loads
) -> float:
    """The time of a K step that loads `pixels` of `size` bytes. A narrow WGMMA is bound by reading shared memory."""
    mma_cycles = rows / 64 * depth_bytes / 32 * max(columns / 2, _WGMMA_CYCLES + columns / 4) + _STEP_CYCLES
    pixel = size * _PIXEL_BYTE_CYCLES + _PIXEL_CYCLES + _IM2COL_PIXEL_CYCLES * bool(loads.im2col)
    if loads.nchw_boxes:
        mma_cycles += pixels * size * _TRANSPOSED_BYTE_CYCLES
        pixel += _NCHW_PIXEL_CYCLES
    else:
        pixel += straddling * _STRADDLING_PIXEL_CYCLES
    return _CYCLE * soft_max(max(mma_cycles, _MIN_STEP_CYCLES), other + pixels * pixel)


def _partial_sectors(fit: FpropDgradFit) -> float:
    """How many 32-byte sectors of the output the stores fill only in part."""
    layer, out = fit.layer, fit.staged.problem.outputs[0]
    if not layer.pixels_fastest:
        return 0
    length = out.shape[-1] if fit.instance.patch_axes or fit.phases > 1 else math.prod(out.shape[2:])
    contiguous = min(fit.piece, length, fit.loads.extents[0] if fit.instance.patch_axes else length)
    if len(layer.phases[0]) > 1:
        return out.numel * layer.itemsize / 32 * len(layer.phases[0])
    alignment = math.gcd(32, length * layer.itemsize, contiguous * layer.itemsize)
    return out.numel / contiguous * (2 - alignment / 16)


def _summing(partials_bytes: int) -> float:
    return _NEXT_LAUNCH_SECONDS + partials_bytes * _PARTIALS_BYTE_SECONDS


def _launch(busy: float, min_bytes: int, partial_sectors: float = 0) -> float:
    return _LAUNCH_SECONDS + soft_max(busy, min_bytes * _BYTE_SECONDS + partial_sectors * _PARTIAL_SECTOR_SECONDS)


def soft_max(a: float, b: float) -> float:
    return float((a**6 + b**6) ** (1 / 6))
