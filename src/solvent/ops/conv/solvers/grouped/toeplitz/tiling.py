"""The configs of the Toeplitz kernels, and what follows from one: shared memory, registers and the grid."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from solvent.core.solver import Config
from solvent.core.tensor_spec import TensorSpec
from solvent.kernels import warp
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.grouped.toeplitz.fprop_dgrad_kernel import Window
from solvent.ops.conv.solvers.grouped.toeplitz.planes import Grid, Image, Planes
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div, divisor, power_of_two_above

STEP_ROWS = 16
_STEP_BYTES = 128  # by which the planes move in a step
_MAX_STEPS = 48  # bounds that, and the length of a sum on tensor cores, which round towards zero
_MAX_ACCUMULATORS = {True: 64, False: 80}  # of a thread in wgrad, by whether it is channels last
_OTHER_REGISTERS, _SM_REGISTERS, _SYSTEM_BYTES = 28, 65536, 1024
_SHORTEST_PREFETCH = 1024  # bytes of a row
_NARROWEST_LATE, _NARROWEST_WITH_FEW_PROGRAMS = 32, 48  # columns; both were measured


@dataclass(frozen=True)
class ToeplitzConfig(Config):
    columns: int
    """Output columns of a program, a multiple of 8."""
    channels: int
    """Channels of a program."""
    vector: int
    """Elements of one access: 8 channels in channels last, and 1 to 4 columns in NCHW."""

    @property
    def is_channels_last(self) -> bool:
        return self.vector == 8

    @property
    def warps(self) -> int:
        return min(16, self.channels)


class Layer(NamedTuple):
    """All that decides a problem's kernels, with the padding as the tensor under the filter sees it."""

    is_wgrad: bool
    is_folded: bool
    height: int
    width: int
    padding: int  # on the left
    vector: int  # the widest
    has_residual: bool
    sums_bias: bool

    @classmethod
    def of(cls, problem: ConvProblem) -> Layer:
        is_wgrad, (height, width) = problem.direction == BACKWARD_WEIGHTS, (1, *problem.w.shape[2:])[-2:]
        is_folded = height == image_of(problem.x).height == 1
        terms = problem.residual is not None, is_wgrad and problem.bias is not None
        return cls(is_wgrad, is_folded, height, width, paddings(problem)[1], widest_vector(problem), *terms)


def paddings(problem: ConvProblem) -> tuple[int, ...]:
    """The rows above the source and the columns left of it."""
    is_turned = problem.direction == BACKWARD_DATA
    return (0, *(taps - 1 - padding if is_turned else padding for taps, _, padding, _ in problem.axes))[-2:]


def _images(problem: ConvProblem) -> tuple[str, str]:
    """The names of the source, which lies under the filter, and of the other image."""
    return ("y", "x") if problem.direction == BACKWARD_DATA else ("x", "y")


def reaches_source(problem: ConvProblem) -> bool:
    """Whether every output has some of the source under its filter, and not padding alone."""
    source, out = (image_of(getattr(problem, name))[:2] for name in _images(problem))
    sizes = zip(source, out, image_of(problem.w)[:2], paddings(problem), strict=True)
    return all(0 <= before < taps and count <= before + size for size, count, taps, before in sizes)


def widest_vector(problem: ConvProblem) -> int:
    """8 if all images can be accessed as channels last, up to 4 if as NCHW, and 0 if neither."""
    specs = [spec for spec in (problem.x, problem.y, problem.residual) if spec]
    if all(operands.vector_along(spec, 1, spec.shape[1]) == 8 for spec in specs):
        return 8
    if any(spec.strides[-1] != 1 for spec in specs):
        return 0
    return math.gcd(4, *(operands.vector_along(spec, len(spec.shape) - 1, spec.shape[-1]) for spec in specs))


def image_of(spec: TensorSpec) -> Image:
    height, width = (1, *spec.shape[2:])[-2:]
    return Image(height, width, 0, spec.strides[0], spec.strides[1], spec.strides[-2], spec.strides[-1])


def _planes(layer: Layer, config: ToeplitzConfig, start: int, blocks: int, halo: int, left: int) -> Planes:
    """The strides are chosen by their remainders of 128 bytes, so that a warp's accesses meet in no bank."""
    block_stride = 16 * ((STEP_ROWS + halo) // 2 | 1)
    parity_stride = blocks * block_stride + (64 - blocks * block_stride) % 128
    channel_stride = parity_stride + blocks * block_stride + (16 - parity_stride - blocks * block_stride) % 128
    is_last, row_threads = config.is_channels_last, 32 * config.warps // STEP_ROWS
    if is_last:
        lanes = config.channels // 8
        channel_step, column_step = config.channels, row_threads // lanes
    else:
        lanes = min(row_threads, power_of_two_above(8 * blocks // config.vector))
        channel_step, column_step = row_threads // lanes, lanes * config.vector
    prefetches = is_last and 2 * config.columns * config.channels >= _SHORTEST_PREFETCH
    return Planes(
        start=start,
        channel_stride=channel_stride,
        skew=32 * is_last,
        parity_stride=parity_stride,
        block_stride=block_stride,
        blocks=blocks,
        halo=halo,
        fold=layer.is_folded * config.columns,
        left=left,
        channels_last=is_last,
        size=2 * config.vector,
        lanes=lanes,
        column_step=column_step,
        column_accesses=ceil_div(8 * blocks, column_step),
        channel_step=channel_step,
        channel_accesses=config.channels // channel_step,
        prefetches=prefetches,
        is_late=prefetches and config.columns >= _NARROWEST_LATE,
    )


def _end(planes: Planes, channels: int) -> int:
    return int(planes.start + channels * planes.channel_stride + channels // 8 * planes.skew)


def accesses(planes: Planes) -> int:
    """Those of a thread in a step."""
    return int(planes.column_accesses * planes.channel_accesses)


class Tiling:
    """A config's kernel for a layer. `source` is the tensor under the filter, and `out` for wgrad the gradient."""

    def __init__(self, layer: Layer, config: ToeplitzConfig) -> None:
        self.config, blocks, each = config, config.columns // 8, config.channels // config.warps
        shift = 0 if config.is_channels_last else -layer.padding % config.vector
        reach = ceil_div(shift + layer.width + 7, 8)
        height, pairs, self.bands = layer.height, layer.height // 2 + 1, 1
        if layer.is_wgrad:
            most_pairs = max(1, _MAX_ACCUMULATORS[config.is_channels_last] // (4 * each * reach))
            self.bands = ceil_div(height, 2 * most_pairs - layer.sums_bias)
            height = ceil_div(height, self.bands)
            pairs = ceil_div(height + layer.sums_bias, 2)
        self.window = Window(height, layer.width, pairs, reach, shift)

        weights_bytes = 0 if layer.is_wgrad else 32 * config.channels * pairs * (reach + 1)
        self.out = _planes(layer, config, weights_bytes, blocks, 0, 0)
        self.source = _planes(
            layer, config, _end(self.out, config.channels), blocks + reach - 1, height // 2 * 2, layer.padding + shift
        )
        self._sums_bytes = layer.is_wgrad * config.warps * 512 * pairs * reach

        loads = accesses(self.source) + (layer.is_wgrad or layer.has_residual) * accesses(self.out)
        held = 4 * each * pairs * reach if layer.is_wgrad else 4 * blocks + 4 * reach
        self._registers = _OTHER_REGISTERS + loads * ceil_div(config.vector, 2) + held
        with_weights = self._registers + 8 * layer.has_residual + 4 * each * pairs * reach
        self.is_resident = config.is_channels_last and 32 * config.warps * with_weights <= _SM_REGISTERS
        """Whether fprop and dgrad keep the Toeplitz matrices in registers."""

    def shared_bytes(self, steps: int = _MAX_STEPS) -> int:
        planes_bytes = _end(self.source, self.config.channels) + _STEP_BYTES * steps
        return warp.START_BYTES + max(self._sums_bytes, planes_bytes)

    def occupancy(self, device: Device) -> int:
        """The programs that share an SM, or 0 if none fits. In channels last, one with more registers beats two."""
        warps, registers = self.config.warps, ceil_div(self._registers, 8) * 8
        by_memory = (device.shared_bytes + _SYSTEM_BYTES) // (self.shared_bytes() + warp.START_BYTES + _SYSTEM_BYTES)
        most = 1 if self.config.is_channels_last else 8 if self.config.columns < _NARROWEST_WITH_FEW_PROGRAMS else 4
        return (registers < 256) * min(most, by_memory, _SM_REGISTERS // (32 * warps * registers))

    def register_limit(self, device: Device) -> int:
        return min(255, _SM_REGISTERS // (32 * self.config.warps * self.occupancy(device)) // 8 * 8)

    def image(self, problem: ConvProblem, name: str) -> Image:
        """The problem's tensor `name`, for the kernel."""
        source, out = _images(problem)
        image = image_of(getattr(problem, name))._replace(padding=paddings(problem)[0] * (name == source))
        width = getattr(problem, out).shape[-1]
        return image._replace(height=ceil_div(width, self.out.fold), row_stride=0) if self.out.fold else image

    def grid(self, problem: ConvProblem, device: Device) -> tuple[Grid, int]:
        """The grid and its segments. They are as long as they can be while they fill whole waves."""
        config, halo = self.config, self.source.halo
        source, out = (self.image(problem, name) for name in _images(problem))
        images, channels = problem.x.shape[:2]
        below = out.height + image_of(problem.w).height - 1 - source.padding - source.height
        period = source.height + max(source.padding, below)  # neighbours share their padding, which may be uneven
        all_rows = (images - 1) * period + out.height
        across = ceil_div(channels, config.channels), 1 if self.out.fold else ceil_div(out.width, config.columns)
        tiles, wave = math.prod(across) * self.bands, device.num_sms * self.occupancy(device)
        fewest = ceil_div(all_rows, STEP_ROWS * _MAX_STEPS - halo)
        first = ceil_div(fewest * tiles, wave)
        counts = {waves: waves * wave // tiles for waves in range(first, first + 4)}
        waves = min(counts, key=lambda waves: waves * (ceil_div(all_rows, counts[waves]) + halo + 2 * STEP_ROWS))
        rows = max(ceil_div(all_rows, counts[waves]), min(all_rows, -halo % STEP_ROWS or STEP_ROWS))
        steps = ceil_div(rows + halo, STEP_ROWS)
        idle_steps = steps - ceil_div(rows, STEP_ROWS)
        grid = Grid(divisor(across[0]), divisor(across[1]), divisor(period), images, channels, rows, steps, idle_steps)
        return grid, ceil_div(all_rows, rows)


tiling_of = functools.lru_cache(4096)(Tiling)


@functools.lru_cache(256)
def fitting_configs(layer: Layer, device: Device) -> list[ToeplitzConfig]:
    """All configs, also those for less aligned rows, which let one kernel serve every image size."""
    vectors = [8] if layer.vector == 8 else [vector for vector in (4, 2, 1) if vector <= layer.vector]
    configs = [
        ToeplitzConfig(columns, channels, vector)
        for vector in vectors
        for columns in (32, 16, 8, 24, 40, 48, 56, 64, 128)
        for channels in ((32, 16) if vector == 8 else (4,))
    ]
    tilings = (tiling_of(layer, config) for config in configs)
    return [each.config for each in tilings if each.occupancy(device) and each.source.halo < STEP_ROWS * _MAX_STEPS]
