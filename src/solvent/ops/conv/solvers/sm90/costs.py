"""Rough times of the sm_90 fprop and dgrad instances, fitted to an H100. Rates are in cycles of one SM."""

from __future__ import annotations

import math

from solvent.core.tensor_spec import TensorSpec
from solvent.ops.conv.prologue import Prologue
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.sm90.fprop_dgrad.instances import FpropDgradFit
from solvent.ops.conv.solvers.sm90.fprop_dgrad.weights import are_transposed
from solvent.ops.conv.solvers.sm90.prologue import WARP_STEP_BYTES, in_pairs
from solvent.ops.conv.solvers.sm90.staging import LINE_BYTES, Staged
from solvent.runtime.indexing import ceil_div

_CYCLE = 6e-10
_READ_BYTE_CYCLES = 0.00414
_FILLED_BYTE_CYCLES = 0.0118
_ZEROS_CYCLES = 1.59
_TRANSPOSED_WEIGHT_BYTE_CYCLES = 0.013
_STEP_CYCLES = 32.9
_GATHER_CYCLES = 14.7
_LONE_GATHER_CYCLES = 199.0
_SERIAL_SLOWNESS = 0.3
_MIN_STEP_CYCLES = 273.0
_WEIGHT_BYTE_CYCLES = 0.00793
_STRADDLING_SLOWNESS = 1.78
_PIXEL_BYTE_CYCLES = 0.0177
_PIXEL_CYCLES = 1.07
_IM2COL_PIXEL_CYCLES = 0.166
_STRADDLING_PIXEL_CYCLES = 0.546
_NCHW_PIXEL_CYCLES = 3.78
_TRANSPOSED_BYTE_CYCLES = 0.0244
_REWRITE_CYCLES = 300.0
_REWRITTEN_BYTE_CYCLES = 0.02
_COEFFICIENT_CYCLES = 700.0
_REWRITE_STEP_CYCLES = {2: (380.0, 480.0, 1300.0), 4: (300.0, 480.0, 950.0)}
"""By the warps: for a rectifier alone, with a norm, a gate or a clamp, and for any other activation."""
_ITEM_CYCLES = 89.2
_STORED_BYTE_CYCLES = 0.0407
_STORE_CYCLES = 0.0743
_COOPERATIVE_STORING = 0.739
_BYTE_SECONDS = 3.44e-13
_STORED_BYTE_SECONDS = 3.63e-14
_SM_BYTE_SECONDS = 3.8e-11
_SHARED_LINE_SECONDS = 3.3e-13
_PARTIAL_SECTOR_SECONDS = 3.02e-11
_PARTIALS_BYTE_SECONDS = 3.06e-13
_COPIED_BYTE_SECONDS = 3.24e-13
_LAUNCH_SECONDS = 2.05e-6
_NEXT_LAUNCH_SECONDS = 2.03e-6
_CLUSTER_SECONDS = 2.27e-7
_MULTICAST_SECONDS = 9.87e-8
_CROWDED_SECONDS = 9.16e-7
_IDLE_SPEEDUP = 0.392
_LONE_ELEMENT_SECONDS = 2.06e-13
_MULTICAST_SHARE = 0.888
_CLUSTER_STORING = 4.62


def seconds(fit: FpropDgradFit) -> float:
    """A rough time, by which instances are ranked. It leaves out the copies."""
    instance, layer = fit.instance, fit.layer
    reuses = max(1.0, math.prod(layer.mean_taps[: instance.patch_axes]))
    step = _CYCLE * _step_cycles(fit, fit.loads.pixels / reuses)
    if fit.staged.problem.changes_source:
        load_bytes = fit.loads.pixels * instance.bytes
        step = with_rewriting(step * reuses, fit.staged.problem.prologue, fit.rewriters, load_bytes) / reuses
    main_loop = fit.chunks_per_split * math.prod(layer.mean_taps) * step
    size = instance.m * instance.n * (4 if fit.has_partials else layer.itemsize)
    width = layer.store_width[bool(instance.patch_axes)]
    storing = _CYCLE * (_ITEM_CYCLES + size * (_STORED_BYTE_CYCLES + _STORE_CYCLES / width))
    if instance.sums_in_cluster:
        storing *= _CLUSTER_STORING
    each = ceil_div(fit.items, fit.programs) * fit.phases_per_item
    if instance.ping_pong:
        busy = main_loop + storing + (each - 1) * soft_max(main_loop, (main_loop + storing) / 2)
    else:
        busy = each * (main_loop + storing * _COOPERATIVE_STORING)
    summing = _summing(4 * fit.splits * fit.staged.problem.outputs[0].numel) if fit.has_partials else 0
    stored = fit.staged.problem.outputs[0].numel * layer.itemsize
    memory = fit.staged.min_bytes * _BYTE_SECONDS + stored * _STORED_BYTE_SECONDS
    memory += _partial_sectors(fit) * _PARTIAL_SECTOR_SECONDS
    if fit.row_tiles > 1 and not layer.pixels_fastest:  # SMs that drift apart write the halves of a cache line
        memory += (
            stored * straddled_share(layer.rows * layer.itemsize, LINE_BYTES) / fit.row_tiles * _SHARED_LINE_SECONDS
        )
    # One SM keeps only so many bytes in flight.
    memory = max(memory, fit.staged.problem.inputs[0].numel * layer.itemsize / fit.programs * _SM_BYTE_SECONDS)
    launching = _LAUNCH_SECONDS + _CLUSTER_SECONDS * instance.sums_in_cluster + _MULTICAST_SECONDS * instance.multicast
    if 2 * fit.programs > fit.device.num_sms:  # the next kernel finds no idle SMs to be set up on
        launching += _CROWDED_SECONDS
    clock = 1 - _IDLE_SPEEDUP * (1 - fit.programs / fit.device.num_sms)  # idle SMs leave power and L2 to the others
    return launching + soft_max(busy * clock, memory) + summing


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
    is_lone = spec.strides[1] != 1 and operands.pixels_per_load(spec) == 1  # then each load takes one element
    moving = (spec.span + spec.numel) * spec.dtype.itemsize * _COPIED_BYTE_SECONDS
    return _NEXT_LAUNCH_SECONDS + moving + is_lone * spec.numel * _LONE_ELEMENT_SECONDS


def straddled_share(pitch: int, size: int) -> float:
    """The share of loads of `size` bytes, `pitch` apart, that are not aligned to their size."""
    return 1 - math.gcd(pitch, size) / size


def _step_cycles(fit: FpropDgradFit, pixels: float) -> float:
    """A K step is bound by the tensor cores, by shared memory's bandwidth, or by its loads, of so many `pixels`."""
    instance, layer = fit.instance, fit.layer
    products = instance.m / 64 * (instance.bytes - fit.skipped_bytes / fit.chunks) / 32
    rows = 0 if fit.resident_stages else layer.rows / fit.row_tiles
    mma = max(products * instance.n / 2 + _STEP_CYCLES, _MIN_STEP_CYCLES)
    if fit.gathers_weights:  # it waits for each step, and with few spare registers for each WGMMA
        mma += _LONE_GATHER_CYCLES if instance.ping_pong else _GATHER_CYCLES
        mma *= 1 + _SERIAL_SLOWNESS * (instance.accumulators > 128)
    read, filled = products * 32 * (64 + instance.n), (rows + pixels) * instance.bytes
    shared = read * _READ_BYTE_CYCLES + filled * _FILLED_BYTE_CYCLES
    pixel = instance.bytes * _PIXEL_BYTE_CYCLES + _PIXEL_CYCLES + _IM2COL_PIXEL_CYCLES * bool(fit.loads.im2col)
    if fit.loads.nchw_boxes:
        shared += pixels * instance.bytes * _TRANSPOSED_BYTE_CYCLES
        pixel += _NCHW_PIXEL_CYCLES
    else:
        pixel += straddled_share(layer.depth * layer.itemsize, instance.bytes) * _STRADDLING_PIXEL_CYCLES
    # TMA is slow to fill in zeros, for the channels that the last chunk lacks.
    zeros = (-layer.depth * layer.itemsize % instance.bytes > fit.skipped_bytes) / fit.chunks * _ZEROS_CYCLES
    pixel *= _MULTICAST_SHARE if instance.multicast else 1
    return soft_max(max(mma, shared), pixels * (pixel + zeros) + rows * (_row_cycles(fit) + zeros))


def _row_cycles(fit: FpropDgradFit) -> float:
    """The cycles to load a step's weights for one output channel."""
    problem, size = fit.staged.problem, fit.instance.bytes
    is_transposed = are_transposed(problem)
    pitch = math.gcd(*(stride for stride in problem.w.strides if stride > 1)) * fit.layer.itemsize
    straddling = straddled_share(pitch, LINE_BYTES if is_transposed else size)
    rate = _TRANSPOSED_WEIGHT_BYTE_CYCLES if is_transposed else _WEIGHT_BYTE_CYCLES
    return size * rate * (1 + straddling * _STRADDLING_SLOWNESS)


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


def soft_max(a: float, b: float) -> float:
    return float((a**6 + b**6) ** (1 / 6))
