"""Stages layers with few channels, which would leave most of each WGMMA's K empty.

In channels last, the pixels under one row of the filter lie side by side. A view whose "pixels" overlap makes them the
channels of a layer with a single tap along that axis. Only the padding has to be written out. The kernel that does so
gives each program a tile of rows by columns of the copy, and all its warps do the same work. Its only shared memory is
the compiler's, if the loads and the stores need different layouts.
"""

from __future__ import annotations

import math
from dataclasses import replace

from solvent.core.tensor_spec import TensorSpec, dense_strides
from solvent.framework.kernel_solver import Launches
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, ConvProblem
from solvent.ops.conv.solvers.common.packing import copy_name, transposed
from solvent.ops.conv.solvers.operands import PixelAxis, Pixels, pixel_offsets
from solvent.ops.conv.solvers.sm90.staging import Staged, copies_in, gradient_operand, is_readable, with_operands
from solvent.runtime.device import Device
from solvent.runtime.indexing import FastDivmod, ceil_div, divide, divisor, within
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Multiple
from solvent.runtime.overlap import gdc_launch_dependents, is_pdl_worthwhile, supports_pdl, wait_for_earlier
from solvent.runtime.tensor_map import ALIGNMENT, MAX_ELEMENT_STRIDE

_MAX_CHANNELS = 15
_ROWS, _COLUMNS = 16, 128


@jit
def pad_rows(
    source: tl.tensor,
    out: tl.tensor,
    view: Pixels,
    rows: tl.tensor,
    width: tl.tensor,
    pixel_stride: tl.tensor,
    first: tl.tensor,
    direction: tl.tensor,
    channels: tl.tensor,
    length: tl.tensor,
    column_tiles: FastDivmod,
    PADDED: tl.constexpr,
    USE_PDL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Backwards, so that the rows which the convolution reads first are the ones still in L2.
    row_tile, column_tile = divide(tl.num_programs(0) - 1 - tl.program_id(0), column_tiles, False)
    row, column = row_tile * ROWS + tl.arange(0, ROWS), column_tile * COLUMNS + tl.arange(0, COLUMNS)
    pixel, channel = first + column // PADDED * direction, column % PADDED
    offsets = pixel_offsets(row, view, 1, False)[:, None] + (pixel * pixel_stride + channel * view.channel_stride)
    exists = (row < rows)[:, None]
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    values = tl.load(source + offsets, exists & (within(pixel, width, False) & (channel < channels))[None, :], 0.0)
    tl.store(out + row[:, None] * length + column[None, :], values, exists & (column < length)[None, :])


def _windows(
    launches: Launches,
    name: str,
    spec: TensorSpec,
    padded: int,
    taps: int,
    positions: tuple[int, int, int],
    direction: int = 1,
) -> TensorSpec:
    """A view whose channels are `taps` pixels of `padded` channels. `positions` is their first, step and count."""
    (first, step, count), (batch, channels, *sizes, width) = positions, spec.shape
    shape, pixels = (batch, taps * padded, *sizes, count), (count - 1) * step + taps
    is_whole = (first, direction, channels) == (0, 1, padded) and pixels <= width
    if is_whole and spec.strides[-1] == channels and (spec.strides[1] == 1 or channels == 1):
        view = replace(spec, shape=shape, strides=(spec.strides[0], 1, *spec.strides[2:-1], step * padded))
        if is_readable(view):
            return view
    rows, length = batch * math.prod(sizes), pixels * padded
    length += -length % (ALIGNMENT // spec.dtype.itemsize)
    device, column_tiles = launches.device, ceil_div(length, _COLUMNS)
    region = launches.scratch(copy_name(name), spec.dtype, rows * length)
    axes = zip(sizes[::-1], spec.strides[-2:1:-1], strict=True)
    launches.launch(
        pad_rows,
        ceil_div(rows, _ROWS) * column_tiles,
        (name, copy_name(name)),
        {
            "view": Pixels(tuple(PixelAxis(divisor(size), stride) for size, stride in axes), *spec.strides[:2]),
            "rows": rows,
            "width": width,
            "pixel_stride": spec.strides[-1],
            "first": first,
            "direction": direction,
            "channels": channels,
            "length": Multiple(length, ALIGNMENT // spec.dtype.itemsize),
            "column_tiles": divisor(column_tiles),
            "PADDED": padded,
            "USE_PDL": supports_pdl(device),
            "ROWS": _ROWS,
            "COLUMNS": _COLUMNS,
        },
        overlaps=is_pdl_worthwhile(device, region.count * spec.dtype.itemsize),
    )
    launches.substitutes[name] = copy_name(name)
    batch_stride, *strides, _ = dense_strides((batch, *sizes, length), range(len(sizes) + 2))
    return TensorSpec(shape, (batch_stride, 1, *strides, step * padded), spec.dtype)


def _with_axis(spec: TensorSpec, dim: int, size: int = 1, stride: int = 0) -> TensorSpec:
    shape, strides = (*spec.shape[:dim], size, *spec.shape[dim:]), (*spec.strides[:dim], stride, *spec.strides[dim:])
    return replace(spec, shape=shape, strides=strides)


def _as_volume(problem: ConvProblem) -> ConvProblem:
    """Makes the rows of large patches an axis of their own, as im2col cannot stride from one to the next."""
    (taps, step, padding, dilation), x, rows = problem.axes[0], problem.x, problem.y.shape[2]
    height = (taps - 1) * dilation + 1
    if problem.rank != 2 or step <= MAX_ELEMENT_STRIDE or padding or (rows - 1) * step + height > x.shape[2]:
        return problem
    x = _with_axis(replace(x, shape=(*x.shape[:2], height, x.shape[3])), 2, rows, step * x.strides[2])
    residual = problem.residual and _with_axis(problem.residual, 3)
    geometry = {"stride": (1, 1, 1), "padding": (0, 0, 0), "dilation": (1, dilation, 1)}
    return replace(problem, x=x, w=_with_axis(problem.w, 2), y=_with_axis(problem.y, 3), residual=residual, **geometry)  # type: ignore[arg-type]


def stage_few_channels(problem: ConvProblem, device: Device) -> Staged | str:
    """Stages the problem with the taps of its last axis as channels, or says why it cannot be."""
    source, (taps, step, padding, dilation) = problem.inputs[0], problem.axes[-1]
    channels, backward = source.shape[1], problem.direction == BACKWARD_DATA
    if channels > _MAX_CHANNELS or problem.groups > 1:
        return f"is for one group of at most {_MAX_CHANNELS} channels"
    if taps == 1 or dilation > 1 or (backward and step > 1):
        return "needs neighbouring taps along the last axis" + ", and a stride of 1 there" * backward
    whole = ALIGNMENT // math.gcd(ALIGNMENT, step * problem.dtype.itemsize)
    padded, launches = channels + -channels % whole, Launches(problem, device)
    positions = (padding + 1 - taps, 1, problem.x.shape[-1]) if backward else (-padding, step, problem.y.shape[-1])
    changes: dict[str, object] = {"stride": (*problem.stride[:-1], 1), "padding": (*problem.padding[:-1], 0)}
    if problem.direction == BACKWARD_WEIGHTS:
        second = gradient_operand(launches, problem.y)
        shape = (problem.w.shape[0], taps * padded, *problem.filter[:-1], 1)
        changes["w"] = TensorSpec.dense(shape, problem.dtype, channels_last=True)
    elif backward:
        second = transposed(
            _windows(launches, "w", transposed(problem.w), padded, taps, (taps - 1, 1, 1), direction=-1)
        )
    else:
        second = _windows(launches, "w", problem.w, padded, taps, (0, 1, 1))
    # The source is copied last, so that L2 still holds some of it.
    first = _windows(launches, "y" if backward else "x", source, padded, taps, positions)
    inner = with_operands(problem, first, second, **changes)
    return Staged(inner if backward else _as_volume(inner), launches, copies_in(inner, launches), padded)
