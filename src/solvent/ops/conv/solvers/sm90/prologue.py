"""The prologue of the sm_90 fprop and dgrad kernel: two warps rewrite each load of the source in shared memory.

They work between TMA and the consumers, as the NCHW transposer does. A thread keeps the same few channels, and so their
coefficients, for all pixels of a load. A patch or a row is rewritten once for all its taps, and im2col once a tap.
Where the prologue changes zeros, a load that reaches into the padding has those pixels cleared afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from solvent.activations.kernels import activate, kind
from solvent.framework.named_problem import list_name
from solvent.kernels import sm90
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.prologue import Prologue
from solvent.ops.conv.solvers.operands import operand_names
from solvent.ops.conv.solvers.sm90.fprop_dgrad_arguments import BoxAxis, Rewriting, RewritingForm, Shape
from solvent.ops.conv.solvers.sm90.loads import Loads, Reads
from solvent.ops.conv.solvers.sm90.staging import Staged
from solvent.ops.conv.solvers.source import Vectors, coefficients, vector_layouts
from solvent.runtime.indexing import divide, divisor, within
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed


class Load(NamedTuple):
    buffer: tl.tensor
    bytes: tl.tensor
    barrier: tl.tensor  # that TMA signals
    phase: tl.tensor
    channel: tl.tensor  # the first in the source
    place: tl.tuple  # of the first pixel, innermost axis first


def in_pairs(prologue: Prologue) -> bool:
    """Whether the prologue is a rectifier alone, which 16-bit arithmetic computes as well as fp32 does."""
    name, slope = (prologue.activation.name, prologue.activation.alpha) if prologue.activation else ("", 0)
    return not prologue.vectors and (name == "relu" or (name == "leaky_relu" and 2**-10 <= slope <= 1))


def _changes_zeros(prologue: Prologue) -> bool:
    """Whether padding needs clearing. A mere scale does too, as it may be infinite."""
    return bool(prologue.vectors or (prologue.activation and not prologue.activation.keeps_zero))


def why_not_staged(staged: Staged) -> str | None:
    """Why no instance applies the problem's prologue, if it has one."""
    problem = staged.problem
    if problem.prologue and problem.dtype.itemsize != 2:
        return "has a prologue only for 16-bit types"  # TMA would round to TF32 before the mean is taken off
    if problem.prologue and operand_names(problem)[0] in map(list_name, staged.launches.substitutes):
        return "would copy the source, which can apply the prologue as well"
    return None


def why_not_im2col(problem: ConvProblem, reads: Sequence[Reads]) -> str | None:
    """Why im2col loads cannot take the problem's prologue, if it has one."""
    if problem.prologue and _changes_zeros(problem.prologue) and any(axis.reaches_padding for axis in reads):
        return "this prologue keeps the padding at zero only in a patch or a row"
    return None


def arguments(
    problem: ConvProblem, reads: Sequence[Reads], batch: int, loads: Loads, is_patch: bool
) -> Rewriting | Fixed:
    if not (prologue := problem.prologue):
        return Fixed(None)
    box = [BoxAxis(divisor(extent), axis.size) for extent, axis in zip(loads.box, reads, strict=False)]
    pixels, samples = batch * math.prod(axis.positions for axis in reads), problem.x.shape[0]
    spans_samples = prologue.is_per_sample and not is_patch
    return Rewriting(
        vector_layouts(problem),
        problem.inputs[0].shape[1],
        pixels,
        divisor(pixels // samples if spans_samples else loads.total // samples if is_patch else loads.total),
        tuple(box) if is_patch and _changes_zeros(prologue) else (),
        kind(prologue.activation),
        RewritingForm(*map(Fixed, (bool(prologue.vectors), in_pairs(prologue), spans_samples, prologue.eps))),
    )


@jit
def _factors(channel: tl.tensor, sample: tl.tensor, vectors: Vectors, rewriting: Rewriting) -> tl.tuple:
    factors: tl.tuple = ()
    if rewriting.form.has_vectors:
        existing = tl.minimum(channel, rewriting.channels - 1)
        mean, gain, shift = coefficients(
            vectors, rewriting.layouts, sample, existing, rewriting.form.eps, tl.float32, False
        )
        # Channels past the last meet weights of zero, and so must stay finite.
        gain = tl.where(channel == existing, gain, 0.0)
        if rewriting.activation.NAME == "silu":
            gain, shift = gain * 0.5, shift * 0.5
        factors = (mean[None, :], gain[None, :], shift[None, :])
    return factors


@jit
def _changed(values: tl.tensor, factors: tl.tuple, rewriting: Rewriting) -> tl.tensor:
    if rewriting.form.in_pairs:
        result = sm90.rectified(values, rewriting.activation.ALPHA)
    else:
        z = sm90.widened(values)
        if rewriting.form.has_vectors:
            mean, gain, shift = factors
            z = (z - mean) * gain + shift
        if rewriting.activation.NAME == "silu":  # h + h * tanh(h) with h = z / 2, for which the factors are halved
            if not rewriting.form.has_vectors:
                z *= 0.5
            z += z * sm90.tanh(z)
        else:
            z = activate(z, rewriting.activation)
        result = z.to(values.dtype)
    return result


@jit
def rewrite(load: Load, pixel_tile: tl.tensor, vectors: Vectors, rewriting: Rewriting, shape: Shape) -> None:
    """Waits for the load, and applies the prologue to it. A step may read past its end, but writes nothing there."""
    VECTOR: tl.constexpr = 4 if rewriting.form.has_vectors else 8  # more coefficients would not fit in the registers
    STEP: tl.constexpr = 4096  # bytes, of which each thread holds 64
    ROW: tl.constexpr = 2 * shape.depth
    rows, columns = sm90.stage_indices(STEP // ROW, shape.depth, VECTOR)
    first = load.buffer + sm90.swizzled(rows[:, None] * ROW + columns[None, :] * 2, ROW)
    end = load.buffer + load.bytes
    if rewriting.form.spans_samples:
        sample, before = divide(pixel_tile * shape.pixels, rewriting.sample_length, False)
        count = tl.minimum(rewriting.pixels - pixel_tile * shape.pixels, shape.pixels)
        for start in range(-before, count, rewriting.sample_length.value):
            factors = _factors(load.channel + columns, sample, vectors, rewriting)
            low, high = tl.maximum(start, 0) * ROW, tl.minimum(start + rewriting.sample_length.value, count) * ROW
            sm90.mbarrier_wait(load.barrier, load.phase)
            for offset in range(low & -STEP, high, STEP):
                values = _changed(sm90.load_shared(first + offset, shape.dtype), factors, rewriting)
                sm90.store_shared(
                    tl.where(first + offset < load.buffer + low, end, first + offset), load.buffer + high, values
                )
            sample += 1
    else:
        factors = _factors(
            load.channel + columns, divide(pixel_tile, rewriting.sample_length, False)[0], vectors, rewriting
        )
        sm90.mbarrier_wait(load.barrier, load.phase)
        for offset in range(0, load.bytes, STEP):
            values = _changed(sm90.load_shared(first + offset, shape.dtype), factors, rewriting)
            sm90.store_shared(first + offset, end, values)
    if len(rewriting.box) > 0:
        place, is_inside = load.place, load.bytes > 0
        for a in tl.static_range(len(rewriting.box)):
            is_inside &= (place[a] >= 0) & (place[a] + rewriting.box[a].extent.value <= rewriting.box[a].size)
        for offset in range(0, tl.where(is_inside, 0, load.bytes), STEP):
            pixel, addresses = rows + offset // ROW, first + offset
            inside = pixel >= 0
            for a in tl.static_range(len(rewriting.box)):
                pixel, position = divide(pixel, rewriting.box[a].extent, False)
                inside &= within(place[a] + position, rewriting.box[a].size, False)
            sm90.store_shared(tl.where(inside[:, None], end, addresses), end, (addresses * 0).to(shape.dtype))
