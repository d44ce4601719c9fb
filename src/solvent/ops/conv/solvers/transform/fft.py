"""Convolution by real FFTs of overlapping tiles, whose time hardly depends on the size of the filter."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers.transform.base import Transform, depth_and_rows
from solvent.ops.conv.solvers.transform.schedule import STEP_FLOPS, Schedule
from solvent.ops.conv.solvers.transform.solver import TransformSolver
from solvent.ops.conv.solvers.transform.tiling import TileAxis, extents, last_axes, tile_axis
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype

_MIN_TAPS = 25
_FEW_CHANNELS_SLOWNESS = 16
_MAX_LENGTH = 2**20
# Even lengths with small factors only, which every FFT library is fast on.
_LENGTHS = sorted(n for odd in (1, 3, 5, 7, 9, 15) for power in range(1, 21) if (n := odd << power) <= _MAX_LENGTH)
ERROR_PER_LEVEL = 1 + 4 * math.sqrt(2)  # roundings: a twiddle factor's own, and a butterfly's four at its norm


class _Fourier(Transform):
    channels_inner = False
    element_flops = 250
    library_copies = 3  # a packed input, the result, and the library's own work area

    def __init__(self, problem: ConvProblem, tile_axes: Sequence[TileAxis]) -> None:
        self._lengths, self._dims = [along.length for along in tile_axes], tuple(range(-len(tile_axes), 0))
        self._frequencies = (*self._lengths[:-1], self._lengths[-1] // 2 + 1)
        super().__init__(problem, tile_axes, math.prod(self._frequencies), acc_dtype(problem.dtype).to_complex())
        self._taps = [slice(0, n, step) for n, step in zip(extents(problem), problem.dilation, strict=True)]
        self._results = [slice(0, along.hop, along.step) for along in tile_axes]

    def sources(self, tiles: torch.Tensor, out: torch.Tensor, spare: torch.Tensor, constants: Any) -> None:
        self._as_tiles(out).copy_(torch.fft.rfftn(tiles, dim=self._dims))

    def filters(self, w: torch.Tensor, out: torch.Tensor, spare: torch.Tensor, constants: Any) -> None:
        tiles = self._zeros(out, spare)
        last_axes(tiles, self._taps).copy_(w.flip(self._dims) if self.problem.direction == BACKWARD_DATA else w)
        self._conjugate(tiles, out)

    def gradients(self, tiles: torch.Tensor, out: torch.Tensor, spare: torch.Tensor, constants: Any) -> None:
        padded = self._zeros(out, spare)
        last_axes(padded, self._results).copy_(tiles)
        self._conjugate(padded, out)

    def results(self, spectrum: torch.Tensor, spare: torch.Tensor, constants: Any) -> torch.Tensor:
        return last_axes(self._inverse(spectrum), self._results)

    def weights(self, spectrum: torch.Tensor, spare: torch.Tensor, constants: Any) -> torch.Tensor:
        return last_axes(self._inverse(spectrum), self._taps)

    def _as_tiles(self, spectrum: torch.Tensor) -> torch.Tensor:
        return spectrum.movedim(0, -1).view(*spectrum.shape[1:], *self._frequencies)

    def _zeros(self, spectrum: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
        return spare[: math.prod(spectrum.shape[1:]) * self.elements].view(*spectrum.shape[1:], *self._lengths).zero_()

    def _conjugate(self, tiles: torch.Tensor, out: torch.Tensor) -> None:
        """Writes the conjugate spectrum, which makes the product a correlation. It also carries the inverse's scale."""
        torch.conj_physical(torch.fft.rfftn(tiles, dim=self._dims, norm="forward"), out=self._as_tiles(out))

    def _inverse(self, spectrum: torch.Tensor) -> torch.Tensor:
        tiles: torch.Tensor = torch.fft.irfftn(self._as_tiles(spectrum), self._lengths, self._dims, norm="forward")
        return tiles


def axis_tilings(problem: ConvProblem, axis: int) -> list[TileAxis]:
    """Tiles whose length is a power of two, and one tile for the whole axis."""
    extent, size = extents(problem)[axis], problem.inputs[0].shape[2 + axis]
    along = tile_axis(problem, axis, extent)
    reach = (along.total - 1) * along.step + extent
    # The transform is circular, so the zeros before a whole axis can also serve as those after it.
    shared = max(0, min(along.origin, reach - (along.origin + (size - 1) * along.spacing + 1), extent - 1))
    least = max(reach - shared, extent)
    whole = [along._replace(results=along.total, length=n) for n in _LENGTHS if n >= least][:1]
    return whole + [tile_axis(problem, axis, n) for n in _LENGTHS if extent < n < least and n.bit_count() == 1]


@functools.lru_cache(256)
def _cheapest(problem: ConvProblem) -> Schedule | None:
    """The schedule with the least work, or None if no tile fits the workspace."""
    choices = itertools.product(*(axis_tilings(problem, axis) for axis in range(problem.rank)))
    fitting = (schedule for tile_axes in choices if (schedule := Schedule(_Fourier(problem, tile_axes))).fits)
    # `work` is for tiles of about 64x64. Larger ones have more levels, and leave the cache.
    return min(fitting, key=lambda s: s.work * (24 + math.log2(s.transform.elements)), default=None)


class FFT(TransformSolver):
    def transform(self, problem: ConvProblem) -> Transform:
        schedule = _cheapest(problem)
        assert schedule, "the solver refuses this problem"
        return schedule.transform

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if problem.taps < _MIN_TAPS * math.prod(problem.stride):
            return f"needs a filter of {_MIN_TAPS} taps, times the strides, to repay its transforms"
        if not (schedule := _cheapest(problem)):
            return "needs too much workspace even for one tile"
        # A direct sum is slower the fewer channels share its loads.
        direct = problem.flops * max(1, _FEW_CHANNELS_SLOWNESS / min(depth_and_rows(problem)))
        if schedule.work > 2 * (direct + STEP_FLOPS):
            return "would do far more work than a direct sum"
        return super().refusal(problem, device)

    def error_allowance(self, problem: ConvProblem) -> float:
        """The worst case of three transforms in the 2-norm. Their errors spread evenly over a tile."""
        unit = torch.finfo(acc_dtype(problem.dtype)).eps / 2
        return 3 * ERROR_PER_LEVEL * unit * math.log2(self.transform(problem).elements)


SOLVERS = (
    FFT("conv.fft.fwd", FORWARD),
    FFT("conv.fft.bwd", BACKWARD_DATA),
    FFT("conv.fft.wrw", BACKWARD_WEIGHTS),
)
