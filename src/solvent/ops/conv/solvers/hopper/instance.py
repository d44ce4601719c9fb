"""What every kernel instance has, and what both kernels' hosts share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from solvent.core.invoker import Plan
from solvent.core.solver import Config
from solvent.core.tensor_spec import TensorSpec
from solvent.core.workspace import Workspace
from solvent.ops.conv.solvers.hopper.loads import Loads, Reads, by_im2col, by_patches
from solvent.ops.conv.solvers.hopper.staging import Staged
from solvent.runtime.device import Device
from solvent.runtime.language import tl

IM2COL, PATCH, ROW = "im2col", "patch", "row"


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

    def cut(self, staged: Staged, pixels: int, reads: list[Reads], batch: int, taps: list[int]) -> Loads | str:
        """Its loads of `pixels` positions, with the halo of `taps` along each axis; or why there are none."""
        if staged.planar and self.load != ROW:
            return "channels first is read in rows"
        if not self.patch_axes:
            return by_im2col(pixels, reads, batch)
        if max(taps) == 1:
            return "a patch or a row needs several taps"
        return by_patches(self.patch_axes, pixels, reads, batch, taps, self.bytes // 2 * staged.planar)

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


def kernel_type(dtype: torch.dtype) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))


def scratch_bytes(warpgroups: int, piece: int, itemsize: int) -> int:
    """The shared memory that Triton takes: each warpgroup turns a piece on its way to memory."""
    return warpgroups * 64 * piece * itemsize + 256
