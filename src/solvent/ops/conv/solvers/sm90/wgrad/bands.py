"""The sm_90 wgrad instances that cut NCHW images into bands, and their launches."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches, View
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.ops.conv.solvers.sm90.config import Sizes, scratch_bytes
from solvent.ops.conv.solvers.sm90.loads import Loads, Reads
from solvent.ops.conv.solvers.sm90.staging import Staged
from solvent.ops.conv.solvers.sm90.wgrad.bands_kernel import Band, Bands, sm90_wgrad_bands
from solvent.ops.conv.solvers.sm90.wgrad.instances import WgradFit, WgradInstance, reads_of
from solvent.ops.conv.solvers.sm90.wgrad.planes import planes_map, why_no_planes
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div
from solvent.runtime.overlap import supports_pdl
from solvent.runtime.tensor_map import MAX_BOX

_DEPTH = 16
"""The terms of K that the consumers take at a time."""
_DROPPED_BYTES = 1024
_STEP_TERMS = 16
"""What a band costs besides its terms of K, counted in those."""


@dataclass(frozen=True, kw_only=True)
class BandLoads(Loads):
    """Loads of bands. The box is that of x once it is transposed."""

    bands: Bands
    memory: pipeline.Memory
    terms: int
    """The terms of K in all bands of a plane."""


def _band(spec: TensorSpec, rows: int, first: int, transposed: int, start: int) -> Band:
    """The band's transposed pixels start at the byte `start` of a stage, and its load follows them."""
    *depth, height, width = spec.shape[2:]
    box, transposed = 8 * (ceil_div(rows * width + 7, 8) | 1), transposed + -transposed % 8
    sizes = width, height, math.prod(depth), rows
    return Band(
        spec.strides[1], *sizes, ceil_div(2**16, width), box, first, transposed, start, start + 128 * transposed
    )


def _end(band: Band) -> int:
    return band.loaded_bytes + 128 * band.box


@functools.lru_cache(256)
def _by_bands(
    x: TensorSpec, y: TensorSpec, reads: tuple[Reads, ...], taps: tuple[int, ...], device: Device, scratch: int
) -> BandLoads | str:
    """The bands that need the fewest terms of K, for tiles of so many `taps` along each axis; or why there are none."""
    if len(reads) < 2 or reads[0].step > 1 or reads[1].step > 1:
        return "a band needs two axes, with a stride of 1"
    across, down = reads[:2]
    pitch = max(across.size + max(-across.first, across.overhang), across.positions)
    halo = (min(taps[1], down.taps) - 1) * down.dilation
    reach = (taps[1] - 1) * down.dilation * pitch + (ceil_div(across.taps, taps[0]) * taps[0] - 1) * across.dilation

    def terms(rows: int) -> int:
        return _DEPTH * ceil_div((rows - 1) * pitch + across.positions, _DEPTH) if rows else 0

    choices = []
    for rows in range(1, down.positions + 1):
        x_band = _band(x, rows + halo, -across.first, max(terms(rows) + reach, (rows + halo) * pitch), 0)
        gradient = _band(y, rows, 0, max(terms(rows), rows * pitch), _end(x_band))
        size = _end(gradient) + _DROPPED_BYTES
        if max(x_band.box, gradient.box) > MAX_BOX or not pipeline.fits(device, 0, 0, size, 2, scratch):
            break
        memory = pipeline.memory(device, 0, size, 1, scratch, a_stages=1)
        counts = (1, ceil_div(down.positions, rows), *(axis.positions for axis in reads[2:]))
        loads = BandLoads(
            (across.positions, rows, 1)[: len(reads)],
            counts,
            x.shape[0] * math.prod(counts),
            (pitch, rows + halo, 1, 1)[: len(reads) + 1],
            bands=Bands(x_band, gradient, pitch, _end(gradient)),
            memory=memory._replace(b=memory.b._replace(load_bytes=128 * (x_band.box + gradient.box))),
            terms=down.positions // rows * terms(rows) + terms(down.positions % rows),
        )
        choices.append(loads)
    if not choices:
        return "a band would be too long for TMA or for shared memory"
    return min(choices, key=lambda loads: loads.terms + _STEP_TERMS * loads.counts[1])


@dataclass(frozen=True)
class BandInstance(WgradInstance):
    @property
    def patch_axes(self) -> int:
        return 2

    @property
    def fit_type(self) -> type[WgradFit]:
        return BandFit

    def is_candidate(self, sizes: Sizes) -> bool:
        return True

    def fitted_loads(self, staged: Staged, device: Device, taps: list[int]) -> Loads | str:
        problem, reads, scratch = staged.problem, tuple(reads_of(staged)[1]), scratch_bytes(self.lines, 8, 4)
        if problem.bias:
            return "a band has no bias gradient"
        return why_no_planes(problem) or _by_bands(problem.x, problem.y, reads, tuple(taps), device, scratch)


INSTANCES = tuple(BandInstance("band", 64, n, 128, lines, _DEPTH, 1) for n, lines in ((192, 3), (256, 2)))


class BandFit(WgradFit):
    loads: BandLoads

    def refusal(self) -> str | None:
        """None, as the bands were chosen to fit."""
        return None

    @property
    def takes_other_pixels(self) -> bool:
        """The zeros between the gradient's rows always meet pixels of x."""
        return True

    def add_kernel(self, launches: Launches, programs: int, destination: str, arguments: dict[str, Any]) -> None:
        problem, bands, memory = self.staged.problem, self.loads.bands, self.loads.memory
        x, gradient = planes_map(problem.x, 8, bands.x.box, 8), planes_map(problem.y, 8, bands.gradient.box, 8)
        launches.launch(
            sm90_wgrad_bands,
            programs,
            (View("x", x), View("y", gradient), destination),
            arguments | {"bands": bands, "memory": memory},
            overlaps=supports_pdl(self.device),
            reserved_bytes=pipeline.reserved_bytes(memory),
        )
