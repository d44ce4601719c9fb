"""The configs worth trying on tensor cores, the likeliest first."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from solvent.ops.conv.solvers.grouped.config import GroupedLayer, MmaConfig, modes, step_of
from solvent.runtime.device import Device

_MAX_REGISTERS = 215  # beyond this, registers spill
# Beyond these, a kernel takes more than a few seconds to compile.
_MAX_MULTIPLIES, _MAX_LOADS, _MAX_RESULTS, _MAX_WEIGHT_BYTES = 64, 30, 16, 600
_WARPS_PER_SM, _NCHW_WARPS_PER_SM = (4, 8, 12, 16, 48), (8, 12, 16, 24, 48, 96)


class _Preset(NamedTuple):
    """A config, before it is fitted to the filter and the chip."""

    unrolled_axes: int
    tile_width: int
    lanes: int
    warps: int
    prefetch_depth: int
    warps_per_sm: int
    is_stacked: bool = False


# By whether the images are NCHW, whether it is wgrad, and the tile's channels. Triton splits an MMA
# among warps by its rows only, so a small block goes to one warp, and a program takes a stack of them.
_PRESETS = {
    (False, False, 16): (
        _Preset(2, 2, 16, 4, 1, 16, True), _Preset(2, 4, 16, 4, 2, 8, True), _Preset(2, 4, 16, 4, 1, 12, True),
        _Preset(2, 2, 16, 4, 3, 8, True), _Preset(2, 1, 16, 4, 1, 16, True),
    ),
    (False, False, 32): (_Preset(2, 1, 64, 4, 2, 12), _Preset(2, 1, 128, 8, 2, 16), _Preset(2, 1, 16, 1, 2, 8)),
    (False, False, 64): (_Preset(2, 1, 64, 4, 2, 4), _Preset(2, 1, 64, 4, 1, 8), _Preset(2, 1, 128, 8, 1, 8)),
    (False, True, 16): (
        _Preset(2, 4, 16, 4, 2, 4, True), _Preset(2, 2, 16, 4, 3, 4, True), _Preset(2, 2, 16, 4, 1, 8, True),
    ),
    (False, True, 32): (_Preset(2, 2, 16, 2, 3, 8), _Preset(1, 7, 16, 4, 2, 4, True), _Preset(1, 4, 16, 2, 2, 8, True)),
    (False, True, 64): (_Preset(1, 4, 16, 4, 2, 12), _Preset(1, 2, 32, 4, 2, 12)),
    (True, False, 16): (_Preset(1, 4, 32, 2, 0, 48), _Preset(2, 4, 32, 2, 1, 48), _Preset(1, 2, 32, 1, 0, 24)),
    (True, False, 32): (_Preset(1, 2, 64, 4, 0, 48), _Preset(2, 2, 64, 4, 1, 8)),
    (True, False, 64): (_Preset(2, 1, 64, 4, 0, 8), _Preset(1, 1, 64, 4, 0, 8)),
    (True, True, 16): (_Preset(2, 2, 16, 1, 1, 8), _Preset(1, 4, 32, 1, 0, 24), _Preset(2, 4, 16, 1, 0, 8)),
    (True, True, 32): (_Preset(1, 2, 32, 2, 0, 16), _Preset(1, 2, 16, 2, 1, 12)),
    (True, True, 64): (_Preset(1, 2, 32, 4, 0, 16), _Preset(1, 2, 16, 4, 1, 8)),
}  # fmt: skip


def registers(layer: GroupedLayer, config: MmaConfig) -> int:
    """The registers that a thread's values take. Weights can stay in shared memory."""
    step = step_of(layer, config)
    (source_tile, out_tile), threads = step.tiles, 32 * config.warps // config.stack
    if layer.is_wgrad:
        acc = step.taps * source_tile * out_tile / min(threads, 2 * out_tile)
        acc += step.kept * config.lanes * out_tile * layer.itemsize / 4 / threads
    else:
        acc = (step.kept + layer.residual * step.results) * config.lanes * out_tile / threads
    incoming = step.loaded * source_tile + layer.is_wgrad * step.results * out_tile
    width = max(layer.itemsize / 4, 1 / (config.vector_width if layer.is_nchw else layer.vector))
    return int(acc + (0.5, 1, 0)[min(config.prefetch_depth, 2)] * incoming * config.lanes * width / threads)


def shared_bytes(layer: GroupedLayer, config: MmaConfig) -> int:
    """An upper bound on shared memory: the tiles in flight, the weights, and a result on its way out."""
    step, stages = step_of(layer, config), config.prefetch_depth + 1 if config.prefetch_depth > 1 else 1
    source_tile, out_tile = step.tiles
    tiles = stages * step.loaded * source_tile * config.lanes
    if layer.is_wgrad:
        others = (stages * step.results + step.kept) * out_tile * config.lanes + 2 * source_tile * out_tile
    else:
        others = (1 if config.resident else stages) * step.weights * source_tile * out_tile
        others += (2 * step.out_vector_width + layer.residual * stages * step.results) * out_tile * config.lanes
    return (tiles + others) * config.stack * layer.itemsize


def _fit_preset(layer: GroupedLayer, preset: _Preset, device: Device) -> MmaConfig | None:
    """The nearest config that fits: with a narrower output tile, and then with less unrolled."""
    blocks = -(-layer.groups // layer.block()[0])
    stack = 1
    if preset.is_stacked:  # the highest that leaves few warps idle
        stack = max(n for n in (1, 2, 4) if n <= preset.warps and -blocks % n <= blocks // 7)
    warps = stack if preset.is_stacked else preset.warps
    # Other chips have no more than this many registers for a warp of 32, or compile such kernels slowly.
    max_registers = _MAX_REGISTERS if device.is_nvidia else _MAX_REGISTERS // 2
    for axes, resident in (mode for mode in modes(layer) if mode[0] <= preset.unrolled_axes):
        for tile_width in sorted(
            {preset.tile_width, min(preset.tile_width, 4), min(preset.tile_width, 2), 1} if axes else {1}, reverse=True
        ):
            vector_width = math.gcd(layer.vector_width, tile_width * layer.axes[-1][1]) if axes else 1
            if tile_width * layer.unrolled_taps(axes) > _MAX_MULTIPLIES or (
                layer.is_nchw and tile_width > layer.y_vector_width(vector_width)
            ):
                continue
            prefetch_depth = preset.prefetch_depth if resident else 0 if layer.is_nchw else 2
            prefetch_depth = prefetch_depth if device.is_nvidia else min(prefetch_depth, resident)
            config = MmaConfig(
                axes,
                tile_width,
                vector_width,
                resident,
                prefetch_depth,
                preset.warps_per_sm,
                preset.lanes,
                warps,
                stack,
            )
            step = step_of(layer, config)
            weight_bytes = step.weights * math.prod(step.tiles) * layer.itemsize * stack / (32 * warps)  # a thread's
            if (
                (resident or step.outer_taps > 1)
                and step.multiplies * (1 if resident else layer.itemsize // 2) <= _MAX_MULTIPLIES
                and (step.loads <= _MAX_LOADS and step.results <= _MAX_RESULTS)
                and (layer.is_wgrad or weight_bytes <= _MAX_WEIGHT_BYTES)
                and registers(layer, config) <= max_registers
                and shared_bytes(layer, config) <= device.shared_bytes
            ):
                return config
    return None


@functools.lru_cache(1024)
def configs(layer: GroupedLayer, device: Device) -> tuple[MmaConfig, ...]:
    """The presets that fit, each with its usual `warps_per_sm`."""
    presets = _PRESETS[layer.is_nchw, layer.is_wgrad, max(layer.block()[1])]
    fitted = filter(None, (_fit_preset(layer, preset, device) for preset in presets))
    unique: dict[MmaConfig, MmaConfig] = {}
    for config in fitted:
        unique.setdefault(replace(config, warps_per_sm=0), config)
    return tuple(unique.values())


def occupancies(layer: GroupedLayer, config: MmaConfig) -> list[int]:
    ladder = _NCHW_WARPS_PER_SM if layer.is_nchw else _WARPS_PER_SM
    return [warps_per_sm for warps_per_sm in ladder if warps_per_sm >= config.warps]
