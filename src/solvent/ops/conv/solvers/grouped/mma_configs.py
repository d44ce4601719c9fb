"""The strips worth trying on matrix units, the likeliest first."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from solvent.ops.conv.solvers.grouped.config import GroupedLayer, MatrixStrips, modes, step_of
from solvent.runtime.device import Device

_MAX_WORDS = 215  # beyond this, registers spill
# Beyond these, a kernel takes more than a few seconds to compile.
_MAX_PRODUCTS, _MAX_LOADS, _MAX_RESULTS, _MAX_WEIGHT_BYTES = 64, 30, 16, 600
_FILLS, _PLANAR_FILLS = (4, 8, 12, 16, 48), (8, 12, 16, 24, 48, 96)


class _Wish(NamedTuple):
    """A config, before it is fitted to the filter and the chip."""

    axes: int
    units: int
    lanes: int
    warps: int
    ahead: int
    fill: int
    is_stacked: bool = False


# By whether the images are planar, whether it is backward weights, and the tile's channels. Triton splits a product
# among warps by its rows only, so a small block goes to one warp, and a program takes a stack of them.
_WISHES = {
    (False, False, 16): (
        _Wish(2, 2, 16, 4, 1, 16, True), _Wish(2, 4, 16, 4, 2, 8, True), _Wish(2, 4, 16, 4, 1, 12, True),
        _Wish(2, 2, 16, 4, 3, 8, True), _Wish(2, 1, 16, 4, 1, 16, True),
    ),
    (False, False, 32): (_Wish(2, 1, 64, 4, 2, 12), _Wish(2, 1, 128, 8, 2, 16), _Wish(2, 1, 16, 1, 2, 8)),
    (False, False, 64): (_Wish(2, 1, 64, 4, 2, 4), _Wish(2, 1, 64, 4, 1, 8), _Wish(2, 1, 128, 8, 1, 8)),
    (False, True, 16): (_Wish(2, 4, 16, 4, 2, 4, True), _Wish(2, 2, 16, 4, 3, 4, True), _Wish(2, 2, 16, 4, 1, 8, True)),
    (False, True, 32): (_Wish(2, 2, 16, 2, 3, 8), _Wish(1, 7, 16, 4, 2, 4, True), _Wish(1, 4, 16, 2, 2, 8, True)),
    (False, True, 64): (_Wish(1, 4, 16, 4, 2, 12), _Wish(1, 2, 32, 4, 2, 12)),
    (True, False, 16): (_Wish(1, 4, 32, 2, 0, 48), _Wish(2, 4, 32, 2, 1, 48), _Wish(1, 2, 32, 1, 0, 24)),
    (True, False, 32): (_Wish(1, 2, 64, 4, 0, 48), _Wish(2, 2, 64, 4, 1, 8)),
    (True, False, 64): (_Wish(2, 1, 64, 4, 0, 8), _Wish(1, 1, 64, 4, 0, 8)),
    (True, True, 16): (_Wish(2, 2, 16, 1, 1, 8), _Wish(1, 4, 32, 1, 0, 24), _Wish(2, 4, 16, 1, 0, 8)),
    (True, True, 32): (_Wish(1, 2, 32, 2, 0, 16), _Wish(1, 2, 16, 2, 1, 12)),
    (True, True, 64): (_Wish(1, 2, 32, 4, 0, 16), _Wish(1, 2, 16, 4, 1, 8)),
}  # fmt: skip


def words(layer: GroupedLayer, config: MatrixStrips) -> int:
    """The registers that a thread's values take. Weights can stay in shared memory."""
    step = step_of(layer, config)
    (source_tile, out_tile), threads = step.tiles, 32 * config.warps // config.stack
    if layer.for_weights:
        sums = step.taps * source_tile * out_tile / min(threads, 2 * out_tile)
        sums += step.kept * config.lanes * out_tile * layer.itemsize / 4 / threads
    else:
        sums = (step.kept + layer.residual * step.results) * config.lanes * out_tile / threads
    incoming = step.loaded * source_tile + layer.for_weights * step.results * out_tile
    width = max(layer.itemsize / 4, 1 / (config.run if layer.is_planar else layer.vector))
    return int(sums + (0.5, 1, 0)[min(config.ahead, 2)] * incoming * config.lanes * width / threads)


def shared_bytes(layer: GroupedLayer, config: MatrixStrips) -> int:
    """At most: the tiles in flight, the weights, and a result on its way out."""
    step, stages = step_of(layer, config), config.ahead + 1 if config.ahead > 1 else 1
    source_tile, out_tile = step.tiles
    tiles = stages * step.loaded * source_tile * config.lanes
    if layer.for_weights:
        others = (stages * step.results + step.kept) * out_tile * config.lanes + 2 * source_tile * out_tile
    else:
        others = (1 if config.resident else stages) * step.weights * source_tile * out_tile
        others += (2 * step.out_run + layer.residual * stages * step.results) * out_tile * config.lanes
    return (tiles + others) * config.stack * layer.itemsize


def _fitted(layer: GroupedLayer, wish: _Wish, device: Device) -> MatrixStrips | None:
    """The nearest config that fits: with a shorter strip, and then with less unrolled."""
    blocks = -(-layer.groups // layer.block()[0])
    stack = 1
    if wish.is_stacked:  # the highest that leaves few warps idle
        stack = max(n for n in (1, 2, 4) if n <= wish.warps and -blocks % n <= blocks // 7)
    warps = stack if wish.is_stacked else wish.warps
    # Other chips have no more than this many registers for a wave of 32, or compile such kernels slowly.
    most_words = _MAX_WORDS if device.is_nvidia else _MAX_WORDS // 2
    for axes, resident in (mode for mode in modes(layer) if mode[0] <= wish.axes):
        for units in sorted({wish.units, min(wish.units, 4), min(wish.units, 2), 1} if axes else {1}, reverse=True):
            run = math.gcd(layer.run, units * layer.axes[-1][1]) if axes else 1
            if units * layer.unrolled_taps(axes) > _MAX_PRODUCTS or (layer.is_planar and units > layer.y_run(run)):
                continue
            ahead = wish.ahead if resident else 0 if layer.is_planar else 2
            ahead = ahead if device.is_nvidia else min(ahead, resident)
            config = MatrixStrips(axes, units, run, resident, ahead, wish.fill, wish.lanes, warps, stack)
            step = step_of(layer, config)
            weight_bytes = step.weights * math.prod(step.tiles) * layer.itemsize * stack / (32 * warps)  # a thread's
            if (
                (resident or step.outer_taps > 1)
                and step.products * (1 if resident else layer.itemsize // 2) <= _MAX_PRODUCTS
                and (step.loads <= _MAX_LOADS and step.results <= _MAX_RESULTS)
                and (layer.for_weights or weight_bytes <= _MAX_WEIGHT_BYTES)
                and words(layer, config) <= most_words
                and shared_bytes(layer, config) <= device.shared_bytes
            ):
                return config
    return None


@functools.lru_cache(1024)
def shapes(layer: GroupedLayer, device: Device) -> tuple[MatrixStrips, ...]:
    """Each with its usual fill."""
    wishes = _WISHES[layer.is_planar, layer.for_weights, max(layer.block()[1])]
    fitted = filter(None, (_fitted(layer, wish, device) for wish in wishes))
    unique: dict[MatrixStrips, MatrixStrips] = {}
    for config in fitted:
        unique.setdefault(replace(config, fill=0), config)
    return tuple(unique.values())


def fills(layer: GroupedLayer, config: MatrixStrips) -> list[int]:
    ladder = _PLANAR_FILLS if layer.is_planar else _FILLS
    return [fill for fill in ladder if fill >= config.warps]
