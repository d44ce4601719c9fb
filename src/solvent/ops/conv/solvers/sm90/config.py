"""What every sm_90 kernel instance has, and what the host code of both kernels shares."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from solvent.core.solver import Config
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches
from solvent.ops.conv.problem import BACKWARD_DATA, ConvProblem
from solvent.ops.conv.solvers.sm90.loads import Loads, Reads, by_im2col, by_patches
from solvent.ops.conv.solvers.sm90.staging import Staged
from solvent.runtime.device import Device
from solvent.runtime.indexing import power_of_two_above
from solvent.runtime.launch import Fixed

IM2COL, PATCH, ROW = "im2col", "patch", "row"


class Sizes(NamedTuple):
    """The sizes of a layer that do not depend on its batch or image. What is chosen by these alone is compiled once."""

    rows: int
    depth_bytes: int
    """The bytes of one group's channels in the tensor that is loaded by pixels."""
    groups: int
    taps: int
    widest_filter: int
    writes_channels_last: bool

    @classmethod
    def of(cls, problem: ConvProblem) -> Sizes:
        rows, depth = problem.w.shape[0] // problem.groups, problem.w.shape[1]
        if problem.direction == BACKWARD_DATA:
            rows, depth = depth, rows
        is_last = problem.outputs[0].strides[1] == 1
        return cls(rows, depth * problem.dtype.itemsize, problem.groups, problem.taps, max(problem.filter), is_last)


@dataclass(frozen=True)
class Instance(Config, ABC):
    """One member of a kernel family. Its id spells out its fields."""

    load: str
    """`im2col` loads the pixels again for each tap. A `patch` serves the taps of two axes, and a `row` of one."""
    m: int
    n: int
    bytes: int
    """The bytes of one pixel's channels in a load."""

    @property
    def patch_axes(self) -> int:
        return {IM2COL: 0, ROW: 1, PATCH: 2}[self.load]

    def is_default(self, sizes: Sizes) -> bool:
        """Whether the instance is a default for the layer."""
        size = min(128, max(32, power_of_two_above(sizes.depth_bytes)))
        return (self.load, self.m, self.n, self.bytes) == (IM2COL, 64 if sizes.rows <= 64 else 128, 128, size)

    def is_candidate(self, sizes: Sizes) -> bool:
        """Whether the instance is worth estimating for the layer. Estimating all would slow every new size."""
        return self.fits_rows(sizes) and self.fits_depth(sizes)

    def fits_rows(self, sizes: Sizes) -> bool:
        return _padded(sizes.rows, self.m) <= 1.35 * _padded(sizes.rows, 64)

    def fits_depth(self, sizes: Sizes) -> bool:
        """Whether the load width suits the channels. Short loads are slow, so must save padding or fit a group."""
        padded, longer = (_padded(sizes.depth_bytes, size) for size in (self.bytes, 2 * self.bytes))
        saves = self.bytes == 128 or longer > (1 if sizes.groups > 1 else 1.1) * padded
        return saves and (self.bytes == 32 or sizes.depth_bytes > self.bytes // 2)

    def loads(self, staged: Staged, pixels: int, reads: Sequence[Reads], batch: int, taps: list[int]) -> Loads | str:
        """The loads of `pixels` positions, with the halo of `taps` along each axis; or why there are none."""
        if staged.nchw and self.load != ROW:
            return "channels first is read in rows"
        if not self.patch_axes:
            return by_im2col(pixels, tuple(reads), batch)
        if max(taps) == 1:
            return "a patch or a row needs several taps"
        return by_patches(self.patch_axes, pixels, tuple(reads), batch, tuple(taps), self.bytes // 2 * staged.nchw)

    @abstractmethod
    def fit(self, staged: Staged, device: Device) -> Fit | str:
        """How the instance would run the problem, or why it cannot."""


class Fit(ABC):
    """An instance fitted to one problem."""

    @abstractmethod
    def add_launches(self, launches: Launches, out: TensorSpec) -> None:
        """Adds the launches that follow the staging's copies. `out` is the output before staging."""


def _padded(size: int, unit: int) -> int:
    return size + -size % unit


def compiled_in(**values: Any) -> dict[str, Fixed]:
    return {name: Fixed(value) for name, value in values.items()}


def scratch_bytes(warpgroups: int, piece: int, itemsize: int) -> int:
    """The shared memory that Triton takes: each warpgroup transposes a piece of its tile on the way to memory."""
    return warpgroups * 64 * piece * itemsize + 256
