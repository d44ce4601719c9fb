"""Computes elements of a weight gradient again, term by term, where a kernel has left NaN.

Some kernels fill a tile with zero gradients beyond the output's edge. Zero times an infinity of x is NaN, which would
reach taps that never read that pixel. Nothing else can go wrong that way, so only NaN needs a second look.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.activations.kernels import ActivationKind, activate, kind
from solvent.framework.kernel_solver import View
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.prologue import Prologue
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.source import Vectors, coefficients, vector_layouts, vector_names
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Pointer


class Axis(NamedTuple):
    positions: int  # of the gradient
    size: int  # of x
    taps: int
    stride: int
    padding: int
    dilation: int
    x_stride: int
    gradient_stride: int


class Order(NamedTuple):
    """How a partial sum of the weight gradient lies in memory. Each `run` of taps is padded to `padded_run`."""

    filter_stride: int
    channel_stride: int
    tap_stride: int
    padded_taps: int
    run: int
    padded_run: int


class Changes(NamedTuple):
    """A prologue, which x gets before it is multiplied."""

    exist: Fixed
    layouts: Vectors
    activation: ActivationKind
    eps: Fixed


class RepairGeometry(NamedTuple):
    """The geometry that `recomputed` needs to find the terms of each element."""

    axes: tuple[Axis, ...]  # innermost first
    order: Order
    images: int
    pixels: int
    filters: int  # of a group
    channels: int
    x_strides: tuple[int, ...]  # of images and channels
    gradient_strides: tuple[int, ...]


class Operands(NamedTuple):
    """What a launch needs to compute a weight gradient again."""

    tensors: tuple[View, View, Vectors]
    terms: RepairGeometry
    changes: Changes
    reach: int


def operands_of(problem: ConvProblem, order: Order | None = None) -> Operands:
    """Describes a wgrad problem. By default a partial sum is filters by taps by channels."""
    x, y, channels, taps = problem.x, problem.y, problem.w.shape[1], problem.taps
    sizes = zip(y.shape[2:], x.shape[2:], problem.axes, x.strides[2:], y.strides[2:], strict=True)
    terms = RepairGeometry(
        tuple(Axis(positions, size, *axis, *strides) for positions, size, axis, *strides in sizes)[::-1],
        order or Order(taps * channels, 1, channels, taps, taps, taps),
        x.shape[0],
        operands.pixel_count(y),
        problem.w.shape[0] // problem.groups,
        channels,
        x.strides[:2],
        y.strides[:2],
    )
    prologue = problem.prologue or Prologue()
    constants = kind(prologue.activation), Fixed(prologue.eps)
    changes = Changes(Fixed(bool(problem.prologue)), vector_layouts(problem), *constants)
    # Promising no alignment spares compiling a kernel for each.
    pointer = Pointer(problem.dtype, problem.dtype.itemsize)
    return Operands(
        (View("x", pointer), View("y", pointer), vector_names(problem)), terms, changes, operands.max_index(problem)
    )


@jit
def any_nan(values: tl.tensor) -> tl.tensor:
    """1 if any value is NaN, and otherwise 0."""
    return tl.max((values != values).to(tl.int32))


@jit
def recomputed(
    x: tl.tensor,
    gradient: tl.tensor,
    vectors: Vectors,
    offsets: tl.tensor,
    wanted: tl.tensor,
    terms: RepairGeometry,
    changes: Changes,
) -> tl.tensor:
    """Computes the `wanted` elements at these offsets of a partial sum, one program's threads together.

    The loop stops once all are NaN, and takes the images side by side, so that a step of loss scaling that has
    overflowed everywhere, or one bad image, costs little.
    """
    PIXELS: tl.constexpr = 16
    order = terms.order
    filter_, channel = offsets // order.filter_stride, offsets // order.channel_stride % terms.channels
    taps = offsets // order.tap_stride % order.padded_taps
    taps = taps // order.padded_run * order.run + taps % order.padded_run
    channel += filter_ // terms.filters * terms.channels
    x += channel * terms.x_strides[1]
    gradient += filter_ * terms.gradient_strides[1]
    total, first = tl.zeros(offsets.shape, tl.float32), terms.pixels * 0
    while (first < terms.pixels) & (tl.max((wanted & (total == total)).to(tl.int32)) > 0):
        acc = tl.zeros((PIXELS, offsets.shape[0]), tl.float32)
        for _ in tl.range(32, num_stages=1):
            pixel = first + tl.arange(0, PIXELS)[:, None]
            image, rest, tap = pixel % terms.images, pixel // terms.images, taps[None, :]
            x_offsets, gradient_offsets = image * terms.x_strides[0] + 0 * tap, image * terms.gradient_strides[0]
            exists = (pixel < terms.pixels) & wanted[None, :]
            inside = exists
            for a in tl.static_range(len(terms.axes)):
                axis = terms.axes[a]
                source = rest % axis.positions * axis.stride + tap % axis.taps * axis.dilation - axis.padding
                inside &= (source >= 0) & (source < axis.size)
                x_offsets += source * axis.x_stride
                gradient_offsets += rest % axis.positions * axis.gradient_stride
                rest, tap = rest // axis.positions, tap // axis.taps
            left = tl.load(gradient[None, :] + gradient_offsets, exists, 0.0).to(tl.float32)
            right = tl.load(x[None, :] + x_offsets, inside, 0.0).to(tl.float32)
            if changes.exist:
                existing = tl.where(wanted, channel, 0)[None, :] + 0 * image
                mean, gain, shift = coefficients(
                    vectors, changes.layouts, image, existing, changes.eps, tl.float32, False
                )
                right = activate((right - mean) * gain + shift, changes.activation).to(x.dtype.element_ty)
                right = tl.where(inside, right.to(tl.float32), 0.0)
            acc += left * right
            first += PIXELS
        total += tl.sum(acc, 0)
    return total
