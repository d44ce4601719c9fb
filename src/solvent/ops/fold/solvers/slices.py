"""Fold and unfold as copies and sums of strided views: the CPU's path, which runs anywhere."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from solvent.core.heuristics.workspace_limit import default_limit
from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Config, Solver
from solvent.core.tensor_spec import Shape, dense_strides
from solvent.core.workspace import ALIGNMENT, Workspace
from solvent.framework.pieces import Piece, piece_bytes, piece_shape, pieces
from solvent.ops.fold.problem import FOLD, UNFOLD, FoldProblem, Windows
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.indexing import ceil_div

_MIN_INNER_LOOP = 8


class _TapRange(NamedTuple):
    """Along one axis, consecutive taps, and the windows in which they all lie inside the image."""

    taps: range
    windows: range


class _Slice(NamedTuple):
    """Part of each plane: the arguments of `as_strided`, less batch and channels."""

    shape: Shape
    strides: Shape
    offset: int

    def of(self, planes: torch.Tensor) -> torch.Tensor:
        shape, strides = planes.shape[:2] + self.shape, planes.stride()[:2] + self.strides
        return planes.as_strided(shape, strides, planes.storage_offset() + self.offset)


def _spans(windows: Windows, axis: int, band: range, longest: int) -> Iterator[_TapRange]:
    """Groups an axis's taps into spans of at most `longest`. `band` holds the pixels that count as inside."""
    size, count, stride = len(band), windows.counts[axis], windows.stride[axis]

    def inside(tap: int) -> range:
        start = tap * windows.dilation[axis] - windows.padding[axis] - band.start
        return range(max(0, ceil_div(-start, stride)), min(count, ceil_div(size - start, stride))) or range(0)

    for places, group in itertools.groupby(range(windows.kernel[axis]), inside):
        taps = list(group)
        for first in taps[::longest]:
            yield _TapRange(range(first, min(first + longest, taps[-1] + 1)), places)


def _each_window(windows: Windows, axis: int, band: range) -> Iterator[_TapRange]:
    size, taps, dilation = len(band), windows.kernel[axis], windows.dilation[axis]
    for place in range(windows.counts[axis]):
        start = place * windows.stride[axis] - windows.padding[axis] - band.start
        if inside := range(max(0, ceil_div(-start, dilation)), min(taps, ceil_div(size - start, dilation))):
            yield _TapRange(inside, range(place, place + 1))


def _apart(windows: Windows, axis: int, band: range) -> list[_TapRange]:
    """Few spans, within each of which no two taps meet on a pixel: those of one period, or of one window."""
    period, is_inner_loop = windows.periods[axis], axis == len(windows.sizes) - 1
    longest = 1 if is_inner_loop and period < _MIN_INNER_LOOP else period
    is_by_window = windows.counts[axis] < ceil_div(windows.kernel[axis], longest)
    return list(_each_window(windows, axis, band) if is_by_window else _spans(windows, axis, band, longest))


def _in_columns(windows: Windows, strides: Shape, spans: tuple[_TapRange, ...]) -> _Slice:
    """A block of spans as a view of the columns, which have these `strides`."""
    axes = range(len(spans))
    steps = [strides[1] * step for step in dense_strides(windows.kernel, axes)]
    steps += [strides[2] * step for step in dense_strides(windows.counts, axes)]
    return _view(spans, steps, 0)


def _in_image(windows: Windows, strides: Shape, spans: tuple[_TapRange, ...]) -> _Slice:
    steps = [a * b for each in (windows.dilation, windows.stride) for a, b in zip(each, strides[2:], strict=True)]
    return _view(spans, steps, -sum(a * b for a, b in zip(windows.padding, strides[2:], strict=True)))


def _view(spans: tuple[_TapRange, ...], steps: list[int], origin: int) -> _Slice:
    ranges = [*(span.taps for span in spans), *(span.windows for span in spans)]
    offset = origin + sum(along.start * step for along, step in zip(ranges, steps, strict=True))
    # The step along a single element is unused, and may not fit in 64 bits.
    strides = tuple(step * (len(along) > 1) for along, step in zip(ranges, steps, strict=True))
    return _Slice(tuple(map(len, ranges)), strides, offset)


def _blocks(spans: list[list[_TapRange]]) -> Iterator[tuple[_TapRange, ...]]:
    return itertools.product(*([span for span in along if span.windows] for along in spans))


def _margins(windows: Windows, spans: list[list[_TapRange]]) -> Iterator[tuple[_TapRange, ...]]:
    """The parts of the columns that lie in the padding."""
    whole = [_TapRange(range(taps), range(count)) for taps, count in zip(windows.kernel, windows.counts, strict=True)]
    for axis, along in enumerate(spans):
        for taps, inside in along:
            for outside in filter(None, (range(inside.start), range(inside.stop, windows.counts[axis]))):
                yield *whole[:axis], _TapRange(taps, outside), *whole[axis + 1 :]


class _Slices(Solver[FoldProblem]):
    def preference(self, problem: FoldProblem, device: Device) -> float:
        return 0.2


def _planes(problem: FoldProblem, device: Device) -> Shape:
    """The batch and channels of a piece."""
    plane = (problem.x.numel + problem.columns.numel) // math.prod(problem.x.shape[:2]) * problem.x.dtype.itemsize
    return piece_shape(
        problem.x.shape[:2], (0, 1), (16 if problem.direction == UNFOLD else 4) * piece_bytes(device) // plane
    )


class SlicesUnfold(_Slices):
    def plan(self, problem: FoldProblem, device: Device, config: Config) -> Plan:
        windows, planes, lengths = problem.windows, problem.x.shape[:2], _planes(problem, device)
        spans = [
            list(_spans(windows, axis, range(windows.sizes[axis]), taps)) for axis, taps in enumerate(windows.kernel)
        ]
        margins = [_in_columns(windows, problem.columns.strides, block) for block in _margins(windows, spans)]
        copies = [
            (_in_image(windows, problem.x.strides, block), _in_columns(windows, problem.columns.strides, block))
            for block in _blocks(spans)
        ]

        def run(inputs: Tensors, outputs: Tensors, workspace: None) -> None:
            columns = outputs[0][:, :: windows.taps]
            for piece in pieces(planes, lengths):
                source, target = inputs[0][piece], columns[piece]
                for taken, given in copies:
                    given.of(target).copy_(taken.of(source))
                for margin in margins:
                    margin.of(target).zero_()

        return Plan(run)


def _fold_moves(problem: FoldProblem, cuts: Piece) -> list[tuple[_Slice, _Slice]]:
    """Pairs of views that move the columns to one band of each plane. The band is stored on its own."""
    windows = problem.windows
    bands = [range(size)[cut] for size, cut in zip(windows.sizes, cuts, strict=True)]
    strides = dense_strides((1, 1, *map(len, bands)), range(2 + len(bands)))
    start = sum(band.start * stride for band, stride in zip(bands, strides[2:], strict=True))
    moves = []
    for block in _blocks([_apart(windows, axis, band) for axis, band in enumerate(bands)]):
        given = _in_image(windows, strides, block)
        moves.append(
            (_in_columns(windows, problem.columns.strides, block), given._replace(offset=given.offset - start))
        )
    return moves


class SlicesFold(_Slices):
    def plan(self, problem: FoldProblem, device: Device, config: Config) -> Plan:
        windows, x, scratch, sums = problem.windows, problem.x, Workspace(), None
        lengths, adds = (*_planes(problem, device), *windows.sizes), math.prod(windows.overlaps) > 1
        if adds and acc_dtype(x.dtype) != x.dtype:
            most = default_limit(problem) // ALIGNMENT * ALIGNMENT // torch.float32.itemsize  # beyond it, in bands
            lengths = piece_shape(x.shape, range(len(lengths)), min(math.prod(lengths), most))
            sums = scratch.reserve(torch.float32, math.prod(lengths))
        bands = [(cuts, _fold_moves(problem, cuts)) for cuts in pieces(windows.sizes, lengths[2:])]
        moved = sum(math.prod(taken.shape) for _, moves in bands for taken, _ in moves)
        has_gaps = adds or moved < math.prod(windows.sizes)
        move = torch.Tensor.add_ if adds else torch.Tensor.copy_

        def run(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
            columns = inputs[0][:, :: windows.taps]
            for piece, (cuts, moves) in itertools.product(pieces(x.shape[:2], lengths[:2]), bands):
                source, image = columns[piece], outputs[0][piece + cuts]
                target = sums.of(workspace)[: image.numel()].view(image.shape) if sums else image
                if has_gaps:
                    target.zero_()
                for taken, given in moves:
                    move(given.of(target), taken.of(source))
                if sums:
                    image.copy_(target)

        return Plan(run, scratch.size)


SOLVERS = (SlicesUnfold("fold.slices.unfold", UNFOLD), SlicesFold("fold.slices.fold", FOLD))
