"""Where the gathering kernel keeps a tile's source and output in shared memory: in windows, or as whole images."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from solvent.core.tensor_spec import TensorSpec
from solvent.ops.conv.problem import BACKWARD_DATA, ConvProblem
from solvent.ops.conv.solvers.sm90.fprop_dgrad.geometry import LayerGeometry
from solvent.ops.conv.solvers.sm90.gather.rows import Planes
from solvent.runtime.indexing import ceil_div, divisor
from solvent.runtime.tensor_map import ALIGNMENT

SECTOR_BYTES = 32


class Layout(NamedTuple):
    source: Planes
    out: Planes
    source_bytes: int
    out_bytes: int
    tile_step: int
    """The pixels from one tile to the next."""
    rounding: int = 1
    """See `store_rows`."""
    lead: int = 0
    """How far a window starts before its first pixel."""


def has_gaps(problem: ConvProblem) -> bool:
    """Whether a stride leaves zeros between the output's pixels."""
    return problem.direction == BACKWARD_DATA and max(problem.stride) > 1


@functools.lru_cache(64)
def plane_strides(spec: TensorSpec) -> tuple[int, ...]:
    """The strides of a contiguous plane, innermost first."""
    return tuple(itertools.accumulate(spec.shape[:2:-1], operator.mul, initial=1))


def out_steps(problem: ConvProblem, layer: LayerGeometry) -> list[int]:
    """Along each axis, the output's elements from one pixel to the next."""
    return [len(phases) * step for phases, step in zip(layer.phases, plane_strides(problem.outputs[0]), strict=True)]


def first_read(problem: ConvProblem, layer: LayerGeometry) -> int:
    """Where in its plane the first pixel reads first. In the padding, that is negative."""
    return sum(axis.first * stride for axis, stride in zip(layer.reads, plane_strides(problem.inputs[0]), strict=True))


def plane_alignment(spec: TensorSpec) -> int:
    """The bytes, up to a sector's, at multiples of which all planes start and end."""
    return math.gcd(SECTOR_BYTES, math.gcd(math.prod(spec.shape[2:]), *spec.strides[:2]) * spec.dtype.itemsize)


def in_windows(problem: ConvProblem, layer: LayerGeometry, pixels: int, depth: int, stored_rows: int) -> Layout:
    """The layout for tiles of any `pixels` that follow each other."""
    source, out, gaps = problem.inputs[0], problem.outputs[0], has_gaps(problem)
    # Where stores take most of the time, tiles overlap by a sector, so that none fills part of one inside a plane.
    is_bound_by_stores = layer.depth * layer.taps <= 2 * layer.rows and not gaps
    overlaps = is_bound_by_stores and plane_alignment(out) < SECTOR_BYTES and math.prod(out.shape[2:]) >= 2 * pixels
    overlap = overlaps * SECTOR_BYTES // layer.itemsize
    reads, step = list(zip(layer.reads, plane_strides(source), strict=True)), pixels - overlap
    halo = sum(axis.farthest_shift * stride for axis, stride in reads)
    axes = [(axis.positions, axis.step * stride) for axis, stride in reads]
    loaded, lead = _rows(source, layer.groups, pixels, step, axes, first_read(problem, layer), halo)
    axes = [(axis.positions, each) for axis, each in zip(layer.reads, out_steps(problem, layer), strict=True)]
    stored, _ = _rows(out, layer.groups, pixels + gaps, step, axes, 0, 0)  # gaps reach to the next tile's first pixel
    stored = stored._replace(row_bytes=stored.window * layer.itemsize | ALIGNMENT)  # a warp writes every other row
    return Layout(loaded, stored, depth * loaded.row_bytes, stored_rows * stored.row_bytes, step, overlap or 1, lead)


def _rows(
    spec: TensorSpec, groups: int, pixels: int, tile_step: int, axes: Sequence[tuple[int, int]], first: int, halo: int
) -> tuple[Planes, int]:
    """The rows for tiles of `pixels`, and how far a window must start before its first pixel.

    `axes` has the pixels along each axis, and the elements from one to the next. Pixels read from `first` on, and
    `halo` elements further.
    """
    itemsize, size = spec.dtype.itemsize, math.prod(spec.shape[2:])
    unit = ALIGNMENT // itemsize
    slack = unit - math.gcd(unit, *spec.strides[:2])
    pitch = ceil_div(size + slack, unit) * unit
    # Each pixel lies one step after the last, plus a jump for each axis that it wraps round.
    before, after, period, covered, alignment = 0, halo + 1 + slack, 1, 0, unit
    for count, step in (*axes, (1, pitch)):
        jump = step - covered
        jumps = (period - math.gcd(tile_step, period) + pixels - 1) // period
        before, after = before + max(0, -jump) * jumps, after + max(0, jump) * jumps
        alignment = math.gcd(alignment, jump * (tile_step if period == 1 else 1))
        period, covered = period * count, step * count
    window = ceil_div(before + after + unit - alignment + (first - before) % alignment, unit) * unit
    # A warp touches eight pixels in each of four rows, which must lie in different banks.
    spacing = 8 * itemsize
    row_bytes = window * itemsize + (spacing - window * itemsize) % (2 * spacing)
    images, channels = spec.shape[0], spec.shape[1] // groups
    return Planes(images, channels, size, spec.strides[0], spec.strides[1], divisor(pitch), window, row_bytes), before


def why_not_whole(problem: ConvProblem, layer: LayerGeometry, pixels: int) -> str | None:
    """Why tiles of `pixels` cannot take whole images, each in one bulk copy."""
    if layer.positions > pixels:
        return "an image does not fit in a tile"
    if any(axis.taps > 1 or axis.reaches_padding for axis in layer.reads):
        return "takes whole images only for a filter of one tap, without padding"
    for spec in (problem.inputs[0], problem.outputs[0]):
        size = math.prod(spec.shape[2:])
        run = math.gcd(size * spec.shape[1] // layer.groups, spec.strides[0])
        if spec.strides[1] != size or run * layer.itemsize % ALIGNMENT:
            return f"needs images without gaps, in multiples of {ALIGNMENT} bytes"
    return None


def as_images(problem: ConvProblem, layer: LayerGeometry, pixels: int, depth: int, stored_rows: int) -> Layout:
    """The layout for tiles of as many whole images as `pixels` hold. Each lies as in its tensor."""
    images = pixels // layer.positions

    def planes(spec: TensorSpec, rows: int) -> Planes:
        size = math.prod(spec.shape[2:])
        sizes = spec.shape[0], spec.shape[1] // layer.groups, size, spec.strides[0], spec.strides[1]
        return Planes(*sizes, divisor(rows * size), images * size, size * layer.itemsize)

    source, out = planes(problem.inputs[0], depth), planes(problem.outputs[0], stored_rows)
    sizes = images * depth * source.row_bytes, images * stored_rows * out.row_bytes
    return Layout(source, out, *sizes, images * layer.positions, 1, first_read(problem, layer))
