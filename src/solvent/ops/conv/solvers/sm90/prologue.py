"""The prologue of the sm_90 kernels: more warps rewrite each load of the source in shared memory.

They work between TMA and the consumers, as the NCHW transposer does. A thread keeps the same few channels, and so their
coefficients, for all pixels of a load. A patch or a row is rewritten once for all its taps, and im2col once a tap.

If a patch or a row reaches into the padding, each thread then takes whole pixels, and mends those outside the source:
it clears them again, or for a padding mode copies them from inside. On the other axes, the producer moves the load.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from solvent.activations.kernels import ActivationKind, activate, kind
from solvent.framework.named_problem import list_name
from solvent.kernels import sm90, sm90_registers, sm90_shared
from solvent.ops.conv.problem import BACKWARD_WEIGHTS, REFLECT, ZEROS, ConvProblem
from solvent.ops.conv.prologue import Prologue
from solvent.ops.conv.solvers.operands import operand_names
from solvent.ops.conv.solvers.sm90.config import compiled_in
from solvent.ops.conv.solvers.sm90.loads import Loads, Reads
from solvent.ops.conv.solvers.sm90.staging import Staged
from solvent.ops.conv.solvers.source import Vectors, coefficients, repeated_position, vector_layouts
from solvent.runtime.dtypes import triton_type
from solvent.runtime.indexing import FastDivmod, divide, divisor, within
from solvent.runtime.language import VERSION, jit, tl
from solvent.runtime.launch import Fixed, Integer

WARP_STEP_BYTES = 2048
"""What a warp rewrites at a time."""
_WARP_STEP = tl.constexpr(WARP_STEP_BYTES) if VERSION else 0


class BoxAxis(NamedTuple):
    extent: FastDivmod  # of a load
    size: int  # of the source


class RewritingForm(NamedTuple):
    """Constants. They have a tuple of their own, as Triton loses those that lie beside integers in a nested one."""

    dtype: Integer
    warps: Integer
    channels: Integer  # in a load
    pixels: Integer  # in a load of im2col
    padding_mode: Integer
    has_prologue: Integer
    has_vectors: Integer
    in_pairs: Integer
    by_sample: Integer  # whether a load is rewritten a sample at a time, which also spares what lies past the last
    is_per_sample: Integer
    eps: Fixed


class Rewriting(NamedTuple):
    """How loads of the source get the problem's prologue and padding mode."""

    layouts: Vectors
    channels: int
    pixels: int
    sample_length: FastDivmod  # in loads, or with `by_sample` in pixels
    box: tuple[BoxAxis, ...]  # innermost first, and empty if no padding needs mending
    activation: ActivationKind
    form: RewritingForm


class Load(NamedTuple):
    buffer: tl.tensor
    bytes: tl.tensor
    barrier: tl.tensor  # that TMA signals
    phase: tl.tensor
    channel: tl.tensor  # the first in the source
    place: tl.tuple  # of the first pixel, innermost axis first


def warps(problem: ConvProblem, has_room: bool) -> int:
    """The warps that change the source: for a prologue, a warpgroup if there is room for one."""
    return 0 if not problem.changes_source else 4 if problem.prologue and has_room else 2


def in_pairs(prologue: Prologue) -> bool:
    """Whether the activation is a rectifier, which 16-bit arithmetic computes as well as fp32 does."""
    name, slope = (prologue.activation.name, prologue.activation.alpha) if prologue.activation else ("", 0)
    return name == "relu" or (name == "leaky_relu" and 2**-10 <= slope <= 1)


def mends_padding(problem: ConvProblem) -> bool:
    """Whether the zeros that TMA pads with need mending. They do after a mere scale too, which may be infinite."""
    prologue = problem.prologue or Prologue()
    changes_zeros = prologue.vectors or (prologue.activation and not prologue.activation.keeps_zero)
    return bool(changes_zeros) or problem.padding_mode != ZEROS


def why_not_staged(staged: Staged) -> str | None:
    """Why no instance makes the problem's changes to its source, if it has any."""
    problem = staged.problem
    if not problem.changes_source:
        return None
    if problem.dtype.itemsize != 2:  # TMA would round to TF32 before the mean is taken off
        return "changes only a source of a 16-bit type"
    if operand_names(problem)[0] in map(list_name, staged.launches.substitutes):
        return "would copy the source, and such a pass can change it as well"
    return None


def why_not_fitting(problem: ConvProblem, reads: Sequence[Reads], loads: Loads, patch_axes: int) -> str | None:
    if not patch_axes and mends_padding(problem) and any(axis.reaches_padding for axis in reads):
        return "only a patch or a row can have its padding mended"
    if problem.padding_mode != ZEROS:
        times = 2 if problem.padding_mode == REFLECT else 1
        for axis, extent in zip(reads[:patch_axes], loads.box, strict=False):
            if times * -axis.first >= extent or times * axis.overhang > axis.farthest_shift:
                return "a load would lack the pixels that its padding repeats"
    return None


def arguments(
    problem: ConvProblem, reads: Sequence[Reads], batch: int, loads: Loads, is_patch: bool, channels: int, warps: int
) -> Rewriting | Fixed:
    """The kernel's argument, for so many `warps` that rewrite loads of so many `channels`."""
    if not problem.changes_source:
        return Fixed(None)
    prologue = problem.prologue or Prologue()
    box = [BoxAxis(divisor(extent), axis.size) for extent, axis in zip(loads.box, reads, strict=False)]
    pixels, samples = batch * math.prod(axis.positions for axis in reads), problem.x.shape[0]
    # wgrad also sums the pixels past the last. Their gradient is zero, so they must stay finite.
    spares_end = problem.direction == BACKWARD_WEIGHTS and mends_padding(problem)
    by_sample = not is_patch and (prologue.is_per_sample or spares_end)
    samples = samples if prologue.is_per_sample else 1
    form = compiled_in(
        dtype=triton_type(problem.dtype),
        warps=warps,
        channels=channels,
        pixels=loads.pixels if by_sample else 0,
        padding_mode=problem.padding_mode,
        has_prologue=bool(problem.prologue),
        has_vectors=bool(prologue.vectors),
        in_pairs=in_pairs(prologue),
        by_sample=by_sample,
        is_per_sample=by_sample and prologue.is_per_sample,
        eps=prologue.eps,
    )
    return Rewriting(
        vector_layouts(problem),
        problem.inputs[0].shape[1],
        pixels,
        divisor((pixels if by_sample else loads.total) // samples),
        tuple(box) if is_patch and mends_padding(problem) else (),
        kind(prologue.activation),
        RewritingForm(**form),
    )


@jit
def moved_inside(place: tl.tuple, rewriting: Rewriting, PATCH_AXES: tl.constexpr) -> tl.tuple:
    """Where a load with a padding mode starts: inside the source, on the axes along which it has one pixel."""
    moved: tl.tuple = ()
    for a in tl.static_range(len(place)):
        position = place[a]
        if a >= PATCH_AXES and a < len(rewriting.box):
            position = repeated_position(position, rewriting.box[a].size - 1, rewriting.form.padding_mode == "reflect")
        moved += (position,)
    return moved


@jit
def coefficients_of(channels: tl.tensor, sample: tl.tensor, vectors: Vectors, rewriting: Rewriting) -> tl.tuple:
    """The mean, gain and shift. Channels past the last meet weights of zero, and so must stay finite."""
    channel = tl.minimum(channels, rewriting.channels - 1)
    mean, gain, shift = coefficients(vectors, rewriting.layouts, sample, channel, rewriting.form.eps, tl.float32, False)
    return mean, tl.where(channel == channels, gain, 0.0), tl.where(channel == channels, shift, 0.0)


@jit
def changed(values: tl.tensor, terms: tl.tuple, rewriting: Rewriting) -> tl.tensor:
    """The prologue of pixels by channels, whose coefficients are `terms`."""
    if rewriting.form.has_vectors or not rewriting.form.in_pairs:
        z = sm90_registers.widened(values)
        if rewriting.form.has_vectors:
            z = (z - terms[0][None, :]) * terms[1][None, :] + terms[2][None, :]
        values = (z if rewriting.form.in_pairs else activate(z, rewriting.activation)).to(rewriting.form.dtype)
    if rewriting.form.in_pairs:
        values = sm90_registers.rectified(values, rewriting.activation.ALPHA)
    return values


@jit
def _apply(
    load: Load, low: tl.tensor, high: tl.tensor, sample: tl.tensor, vectors: Vectors, rewriting: Rewriting
) -> None:
    """Waits for the load, and rewrites its bytes from `low` to `high`. A step may read past its end."""
    WARPS: tl.constexpr = rewriting.form.warps
    CHANNELS: tl.constexpr = rewriting.form.channels
    VECTOR: tl.constexpr = 4 if rewriting.form.has_vectors else 8  # more coefficients would not fit in the registers
    STEP: tl.constexpr = _WARP_STEP * WARPS
    ROW: tl.constexpr = 2 * CHANNELS
    rows, columns = sm90_shared.stage_indices(STEP // ROW, CHANNELS, VECTOR, CHANNELS // VECTOR, WARPS)
    terms = coefficients_of(load.channel + columns, sample, vectors, rewriting)
    # The swizzle repeats after 8 rows. Showing the compiler so saves it a register for each access.
    first = (
        load.buffer
        + (rows & -8)[:, None] * ROW
        + sm90_shared.swizzled((rows & 7)[:, None] * ROW + columns[None, :] * 2, ROW)
    )
    sm90.mbarrier_wait(load.barrier, load.phase)
    # A warpgroup has the registers to load a step ahead. Shared memory is slow to answer while WGMMA reads it.
    # Beside the loop over samples, a norm's coefficients would make it spill.
    LOADS_AHEAD: tl.constexpr = WARPS == 4 and not (rewriting.form.by_sample and vectors.mean is not None)
    if LOADS_AHEAD:
        ahead = sm90_shared.load_shared(first + (low & -STEP), rewriting.form.dtype)
    for offset in range(low & -STEP, high, STEP):
        if LOADS_AHEAD:
            values = ahead
            ahead = sm90_shared.load_shared(
                first + tl.where(offset + STEP < high, offset + STEP, offset), rewriting.form.dtype
            )
        else:
            values = sm90_shared.load_shared(first + offset, rewriting.form.dtype)
        sm90_shared.store_shared(first + offset, load.buffer + low, high - low, changed(values, terms, rewriting))


@jit
def _mend_padding(load: Load, rewriting: Rewriting) -> None:
    WARPS: tl.constexpr = rewriting.form.warps
    CHANNELS: tl.constexpr = rewriting.form.channels
    ROW: tl.constexpr = 2 * CHANNELS
    rows, columns = sm90_shared.stage_indices(32 * WARPS, CHANNELS, 8, 1, WARPS)
    tl.debug_barrier()  # other threads have rewritten these pixels
    for start in range(0, load.bytes // ROW, 32 * WARPS):
        pixel = start + rows
        rest, repeated, stride, inside = pixel, pixel * 0, 1, pixel >= 0
        for a in tl.static_range(len(rewriting.box)):
            extent, size = rewriting.box[a].extent, rewriting.box[a].size
            rest, position = divide(rest, extent, False)
            inside &= within(load.place[a] + position, size, False)
            position = repeated_position(load.place[a] + position, size - 1, rewriting.form.padding_mode == "reflect")
            # No output reads a pixel whose original lies outside the load.
            repeated += tl.minimum(tl.maximum(position - load.place[a], 0), extent.value - 1) * stride
            stride *= extent.value
        offsets = tl.where(inside, load.bytes, pixel * ROW)[:, None] + columns[None, :] * 2
        if rewriting.form.padding_mode == "zeros":
            values = (offsets * 0).to(rewriting.form.dtype)
        else:
            originals = repeated[:, None] * ROW + columns[None, :] * 2
            values = sm90_shared.load_shared(load.buffer + sm90_shared.swizzled(originals, ROW), rewriting.form.dtype)
        sm90_shared.store_shared(load.buffer + sm90_shared.swizzled(offsets, ROW), load.buffer, load.bytes, values)


@jit
def rewrite(load: Load, pixel_tile: tl.tensor, vectors: Vectors, rewriting: Rewriting) -> None:
    """Waits for the load, and changes it as the problem asks."""
    if rewriting.form.by_sample:
        length = rewriting.sample_length.value
        sample, before = divide(pixel_tile * rewriting.form.pixels, rewriting.sample_length, False)
        count = tl.minimum(rewriting.pixels - pixel_tile * rewriting.form.pixels, rewriting.form.pixels)
        for start in range(-before, count, length):
            low, high = tl.maximum(start, 0), tl.minimum(start + length, count)
            _apply(
                load, low * 2 * rewriting.form.channels, high * 2 * rewriting.form.channels, sample, vectors, rewriting
            )
            sample += 1
    elif rewriting.form.has_prologue:
        sample, _ = divide(pixel_tile, rewriting.sample_length, False)
        _apply(load, load.bytes * 0, load.bytes, sample, vectors, rewriting)
    else:
        sm90.mbarrier_wait(load.barrier, load.phase)
    if len(rewriting.box) > 0:
        is_inside = load.bytes > 0
        for a in tl.static_range(len(rewriting.box)):
            is_inside &= (load.place[a] >= 0) & (load.place[a] + rewriting.box[a].extent.value <= rewriting.box[a].size)
        if not is_inside:
            _mend_padding(load, rewriting)
