"""The strips worth trying on vector units, the likeliest first."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import replace

from solvent.ops.conv.solvers.grouped.config import GroupedLayer, LaneStep, VectorStrips, gathers, modes, step_of

_MAX_WORDS = 200  # beyond this, registers spill
_MAX_SECONDS = 3.8
_MAX_PRODUCTS, _MAX_LOADS_AHEAD, _MAX_STORES, _MAX_PASSES = 450, 20, 32, 4
_UNITS = (1, 2, 4, 7, 8, 14, 16)
_SHAPES, _NEAR = 5, 1.6
_FILLS = (8, 12, 16, 24, 48, 96, 192, 384)
_REGISTERS = 65536


def words(layer: GroupedLayer, config: VectorStrips) -> int:
    """The registers that a lane's values take."""
    step = step_of(layer, config)
    incoming = step.loaded + layer.for_weights * step.results
    packed = (config.ahead == 1) * incoming * max(layer.itemsize / 4, 1 / max(config.vector, config.run))
    return int((step.weights + step.kept + step.row + layer.residual * step.results + packed) * config.vector)


def resident_warps(layer: GroupedLayer, config: VectorStrips) -> int:
    """About how many fit on a processor. Each load of a long row also holds an address."""
    addresses = 0 if layer.is_planar else step_of(layer, config).loads
    return 4 * min(12, _REGISTERS // (128 * min(255, words(layer, config) + addresses + 2 + 14 * layer.for_weights)))


def instructions(layer: GroupedLayer, config: VectorStrips) -> float:
    """A lane's for one step, counted in compiled kernels."""
    step = step_of(layer, config)
    load = 4 if layer.is_planar else 8
    weights = 0 if config.resident else step.taps * (3 + config.vector)
    widening = (step.loaded + step.results / 2) * (layer.itemsize < 4)
    moves = layer.for_weights * step.kept
    body = (step.products + widening + moves) * config.vector + load * step.loads + weights
    return (1 if config.resident else step.outer_taps) * (body + 20) + 5 * step.results / step.out_run + 20


def _cost(layer: GroupedLayer, config: VectorStrips) -> float:
    """In instructions for one result, where moving a byte takes as long as ten."""
    step = step_of(layer, config)
    programs = step.outer_taps if layer.for_weights else 1
    issued = programs * instructions(layer, config) / (step.results * config.vector)
    needed = step.strip.stencil.advance * step.roll.stencil.advance
    needed *= math.prod(axis[1] for axis in layer.axes[: len(layer.axes) - config.axes]) ** (1 - layer.backward)
    rereads = step.loaded * step.outer_taps / step.passes / needed
    scattered = step.strip.stencil.outputs / step.out_run if layer.is_planar else 1
    slowness = 1 + 0.15 * rereads + 0.5 / (config.vector * config.run * layer.itemsize)
    slowness += (0.1 if layer.for_weights else 0.25) * scattered
    moved = 10 * layer.itemsize * (1 + needed / step.results) * slowness
    return math.hypot(issued, moved) * (1 + words(layer, config) / 1000)


def _compile_seconds(layer: GroupedLayer, config: VectorStrips, step: LaneStep) -> float:
    """Roughly, on one core of a server. For each load, Triton walks all that depends on it."""

    def loads_of(pieces: int, run: int) -> int:
        return pieces.bit_count() if run == 1 and gathers(pieces, layer.is_planar) else pieces

    loads = step.passes * len(step.roll.rows) * loads_of(len(step.strip.pieces), step.source_run)
    loads += (layer.for_weights or layer.residual) * loads_of(step.results // step.out_run, step.out_run)
    loads *= 1 + (config.ahead == 1)
    if layer.for_weights:
        others = 0.02 * step.taps
    else:
        weight_loads = step.passes * step.strip.stencil.taps.bit_count() * (config.vector if config.resident else 1)
        others = 0.0005 * weight_loads * step.products + 0.06 * layer.activation * step.results
    return 0.75 + 0.0014 * step.products + loads * (0.023 + 0.0004 * step.products) + others


def _fits(layer: GroupedLayer, config: VectorStrips, step: LaneStep) -> bool:
    return (
        (config.resident == 1 or step.outer_taps > 1)
        and (config.ahead == 0 or step.loads <= _MAX_LOADS_AHEAD)
        and step.products <= _MAX_PRODUCTS
        and step.passes <= _MAX_PASSES
        and step.results // step.out_run <= _MAX_STORES
        and words(layer, config) <= _MAX_WORDS
        and _compile_seconds(layer, config, step) <= _MAX_SECONDS
    )


def _candidates(layer: GroupedLayer, axes: int, resident: int) -> list[VectorStrips]:
    widest = layer.vector if layer.sources == layer.outputs == 1 else 1
    vectors = [v for v in (1, 2, 4, 8) if v <= widest]
    runs = {layer.run, min(layer.run, 4)} if axes else {1}
    found = []
    for vector, units in itertools.product(vectors, _UNITS if axes else [1]):
        if units * layer.unrolled_taps(axes) <= _MAX_PRODUCTS:
            run = max((run for run in runs if units % layer.y_run(run) == 0), default=None)
            options = (VectorStrips(axes, units, run, resident, ahead, 0, vector) for ahead in (resident, 0) if run)
            found += [c for c in options if _fits(layer, c, step_of(layer, c))][:1]
    return found


def _one_wave(layer: GroupedLayer, config: VectorStrips) -> int:
    return max(fill for fill in _FILLS if fill <= resident_warps(layer, config))


@functools.lru_cache(1024)
def shapes(layer: GroupedLayer) -> tuple[VectorStrips, ...]:
    """Each with its usual fill."""
    found = [config for mode in modes(layer) for config in _candidates(layer, *mode)]
    found = found or [VectorStrips(0, 1, 1, 0, 0, 0, 1)]
    ranked = sorted(found, key=lambda config: _cost(layer, config))
    chosen = [config for config in ranked[:_SHAPES] if _cost(layer, config) < _NEAR * _cost(layer, ranked[0])]
    first = chosen[0]
    if layer.is_planar:  # only lanes on neighbouring rows make long accesses
        one_axis = [config for config in ranked if config.axes == 1]
        chosen[1:1] = one_axis[:1]
        chosen += [config for config in one_axis if config.units in (7, 8) and config.resident and layer.run < 4][:1]
    if first.ahead and first.vector * layer.itemsize >= 8 and not layer.for_weights:
        chosen.insert(1, replace(first, ahead=2))
    elif first.ahead:
        chosen.append(replace(first, ahead=0))
    return tuple(replace(config, fill=_one_wave(layer, config)) for config in dict.fromkeys(chosen))


def fills(layer: GroupedLayer, config: VectorStrips) -> list[int]:
    """Around one wave of programs, and several waves."""
    most = 48 if not layer.is_planar or config.fill < 16 else 96 if layer.for_weights else _FILLS[-1]
    return [fill for fill in _FILLS if config.fill * 0.6 <= fill <= most]
