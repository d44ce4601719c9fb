"""The kernels before and after the forward layer of `all_phases`.

One spreads the weights, and the other moves the results to their places. In both, a program takes a run of the elements
that it writes, and all warps do the same work.

Zero times an infinity is NaN, which would reach pixels that do not depend on it. So the second kernel computes every
NaN again, term by term.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.ops.conv.solvers.common.non_finite import any_nan
from solvent.ops.conv.solvers.epilogue import Epilogue, apply_epilogue
from solvent.runtime.indexing import FastDivmod, divide, within
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier


class Axis(NamedTuple):
    """One spatial axis. Pixel a of a block multiplies position i of its window by the tap `_tap(axis, a, i)`."""

    block: Integer
    window: FastDivmod
    step: int  # from one window to the next, in the source
    padding: int  # before the first window
    first_tap: int
    stride: int
    taps: int
    size: int  # of the source
    source_stride: int
    weight_stride: int


class Weights(NamedTuple):
    channels: FastDivmod  # of the output
    depth: int  # the channels of the source
    channel_stride: int
    depth_stride: int
    bias_stride: int


class Digit(NamedTuple):
    """One dimension of the output: its number, its size, and where its steps lead among the blocks."""

    dim: Integer
    size: FastDivmod
    block: Integer
    stride_within: int
    stride: int


@jit
def _tap(axis: Axis, pixel: tl.tensor, position: tl.tensor) -> tl.tensor:
    return axis.first_tap + pixel - position * axis.stride


@jit
def spread_weights(
    w: tl.tensor,
    bias: tl.tensor,
    spread: tl.tensor,
    spread_bias: tl.tensor,
    axes: tl.tuple,
    weights: Weights,
    padded_depth: FastDivmod,
    count: tl.tensor,
    USE_PDL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, term = divide(index, padded_depth, False)
    is_first = term == 0
    positions: tl.tuple = ()
    for a in tl.static_range(len(axes)):
        row, position = divide(row, axes[a].window, False)
        positions += (position,)
        is_first &= position == 0
    pixel, channel = divide(row, weights.channels, False)
    offsets = channel * weights.channel_stride + term * weights.depth_stride
    is_used = (index < count) & (term < weights.depth)
    for a in tl.static_range(len(axes)):
        tap = _tap(axes[a], pixel % axes[a].block, positions[a])
        pixel //= axes[a].block
        is_used &= within(tap, axes[a].taps, False)
        offsets += tap * axes[a].weight_stride
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    tl.store(spread + index, tl.load(w + offsets, is_used, 0.0), index < count)
    if bias is not None:
        tl.store(spread_bias + row, tl.load(bias + channel * weights.bias_stride), is_first & (index < count))


@jit
def _coordinate(index: tl.tensor, digits: tl.tuple, DIM: tl.constexpr) -> tl.tensor:
    found = index
    for d in tl.static_range(len(digits)):
        index, value = divide(index, digits[d].size, False)
        if digits[d].dim == DIM:
            found = value
    return found


@jit
def _recomputed(
    source: tl.tensor,
    w: tl.tensor,
    index: tl.tensor,
    wanted: tl.tensor,
    digits: tl.tuple,
    axes: tl.tuple,
    weights: Weights,
    batch_stride: tl.tensor,
    depth_stride: tl.tensor,
) -> tl.tensor:
    """The sums of the `wanted` outputs. It stops once all are NaN, as they soon are if the input has overflowed."""
    TERMS: tl.constexpr = 16
    source += _coordinate(index, digits, 0) * batch_stride
    w += _coordinate(index, digits, 1) * weights.channel_stride
    total, step, steps = tl.zeros(index.shape, tl.float32), weights.depth * 0, 1
    for a in tl.static_range(len(axes)):
        steps *= axes[a].window.value
    while (step < steps) & (tl.max((wanted & (total == total)).to(tl.int32)) > 0):
        rest, is_used, is_inside, left, right = step, wanted, wanted, source, w
        for a in tl.static_range(len(axes)):
            rest, position = divide(rest, axes[a].window, False)
            pixel = _coordinate(index, digits, len(axes) + 1 - a)
            tap = _tap(axes[a], pixel % axes[a].block, position)
            place = pixel // axes[a].block * axes[a].step - axes[a].padding + position
            is_used &= within(tap, axes[a].taps, False)
            is_inside &= within(place, axes[a].size, False)
            left += place * axes[a].source_stride
            right += tap * axes[a].weight_stride
        for first in tl.range(0, weights.depth, TERMS, num_stages=1):
            term = first + tl.arange(0, TERMS)[:, None]
            exists = is_used[None, :] & (term < weights.depth)
            values = tl.load(left[None, :] + term * depth_stride, exists & is_inside[None, :], 0.0).to(tl.float32)
            total += tl.sum(values * tl.load(right[None, :] + term * weights.depth_stride, exists, 0.0), 0)
        step += 1
    return total


@jit
def place_blocks(
    blocks: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    w: tl.tensor,
    epilogue: Epilogue,
    activation: tl.tuple,
    digits: tl.tuple,
    axes: tl.tuple,
    weights: Weights,
    batch_stride: tl.tensor,
    depth_stride: tl.tensor,
    count: tl.tensor,
    USE_PDL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    FEW: tl.constexpr = 32
    # Backwards, so that it starts with the blocks that L2 still holds.
    start = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK
    index = start + tl.arange(0, BLOCK)
    rest, offsets = tl.minimum(index, count - 1), 0
    for d in tl.static_range(len(digits)):
        value = rest
        if d + 1 < len(digits):
            rest, value = divide(rest, digits[d].size, False)
        whole = (value.to(tl.uint32) // digits[d].block).to(tl.int32)
        offsets += whole * digits[d].stride + (value - whole * digits[d].block) * digits[d].stride_within
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    values = tl.load(blocks + offsets)
    tl.store(out + index, values, index < count)
    if any_nan(values.to(tl.float32)) > 0:
        tl.debug_barrier()  # other threads read what this one has stored
        for first in tl.range(start, start + BLOCK, FEW, num_stages=1):
            few = first + tl.arange(0, FEW)
            stored = tl.load(out + few, few < count, 0.0).to(tl.float32)
            again = _recomputed(source, w, few, stored != stored, digits, axes, weights, batch_stride, depth_stride)
            bias = None
            if epilogue.bias is not None:
                bias = tl.load(epilogue.bias + _coordinate(few, digits, 1) * weights.bias_stride)
            again = apply_epilogue(again, None, bias, None, epilogue, activation)
            tl.debug_barrier()
            tl.store(out + few, again.to(out.dtype.element_ty), stored != stored)
