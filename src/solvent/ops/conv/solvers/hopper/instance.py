"""What every kernel instance has, and what both kernels' hosts share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from solvent.core.invoker import Plan
from solvent.core.solver import Config
from solvent.core.tensor_spec import TensorSpec
from solvent.core.workspace import Workspace
from solvent.ops.conv.solvers.hopper.staging import Staged
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div
from solvent.runtime.language import tl
from solvent.runtime.tensor_map import LONGEST_BOX, TensorMap, Walk

IM2COL, PATCH, ROW = "im2col", "patch", "row"
PATCH_WIDTH = 8
"""A product steps from one group of eight pixels to the next by any stride, so those can be a patch's rows."""


@dataclass(frozen=True)
class Instance(Config, ABC):
    """One member of a kernel family. Its id spells out its fields."""

    load: str
    """`im2col` loads the pixels again for each tap. A `patch` serves the taps of two axes, and a `row` of one."""
    m: int
    n: int
    bytes: int
    """Of one pixel's channels in a load."""

    @property
    def patch_axes(self) -> int:
        return {IM2COL: 0, ROW: 1, PATCH: 2}[self.load]

    @abstractmethod
    def fit(self, staged: Staged, device: Device) -> Fit | str:
        """How it would run the problem, or why it cannot."""


class Fit(ABC):
    """An instance on one problem."""

    @property
    @abstractmethod
    def seconds(self) -> float:
        """A rough time, by which instances are listed."""

    @abstractmethod
    def plan(self, workspace: Workspace, out: TensorSpec) -> Plan:
        """Its `run` takes the staged operands in place of the problem's first two inputs."""


@dataclass(frozen=True)
class Reads:
    """How one spatial axis of a tensor is read: `count` positions, each by up to `taps` taps."""

    size: int
    first: int
    step: int
    count: int
    taps: int
    dilation: int
    farthest_shift: int


@dataclass(frozen=True)
class Loads:
    """How a kernel's pixels are cut into loads. Axes come innermost first."""

    extents: tuple[int, ...]
    """Positions of each axis in one load; all 1 for im2col, whose loads run on from axis to axis."""
    counts: tuple[int, ...]
    total: int
    box: tuple[int, ...]
    """Without its channels."""
    walks: tuple[Walk, ...] = ()

    @property
    def pixels(self) -> int:
        return math.prod(self.box)

    def group_rows(self, reads: list[Reads]) -> int:
        """Rows of the box from one group of eight pixels to the next."""
        return self.box[0] * reads[1].step if self.extents[1:] and self.extents[1] > 1 else 8

    def tensor_map(self, spec: TensorSpec, channels: int, offset: int) -> TensorMap:
        order = 1, *range(len(spec.shape) - 1, 1, -1), 0
        shape, strides = (tuple(values[dim] for dim in order) for values in (spec.shape, spec.strides))
        return TensorMap(spec.dtype, shape, strides, (channels, *self.box), offset, self.walks)


def cut(patch_axes: int, pixels: int, reads: list[Reads], batch: int, taps: list[int]) -> Loads | str:
    """Loads of `pixels` positions, with the halo for `taps` taps along each axis; or why there are none."""
    rank = len(reads)
    if not patch_axes:
        walks = tuple(Walk(axis.first, axis.step, axis.count) for axis in reads)
        if not all(w.is_possible(axis.size, axis.farthest_shift, rank) for w, axis in zip(walks, reads, strict=True)):
            return "im2col cannot reach so large a stride, padding or filter"
        counts = tuple(axis.count for axis in reads)
        return Loads((1,) * rank, counts, ceil_div(batch * math.prod(counts), pixels), (pixels,), walks)
    if patch_axes > rank:
        return "a patch needs two axes"
    if reads[0].step != 1:
        return "a patch or a row needs a stride of 1 along the last axis"
    extents = ((pixels,) if patch_axes == 1 else (PATCH_WIDTH, pixels // PATCH_WIDTH)) + (1,) * (rank - patch_axes)
    box = [(e - 1) * axis.step + (t - 1) * axis.dilation + 1 for e, axis, t in zip(extents, reads, taps, strict=True)]
    if max(box) > LONGEST_BOX:
        return f"the halo makes a load longer than {LONGEST_BOX} pixels"
    counts = tuple(ceil_div(axis.count, extent) for axis, extent in zip(reads, extents, strict=True))
    return Loads(extents, counts, batch * math.prod(counts), (*box, 1))


def kernel_type(dtype: torch.dtype) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))


def scratch_bytes(warpgroups: int, piece: int, itemsize: int) -> int:
    """The shared memory that Triton takes: each warpgroup turns a piece on its way to memory."""
    return warpgroups * 64 * piece * itemsize + 256
