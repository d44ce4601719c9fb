"""The strips worth trying on vector units, the likeliest first."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import replace

from solvent.ops.conv.solvers.strips.shapes import Layer, Step, VectorStrips, modes, step_of

# Beyond these a kernel spills registers, or takes more than a few seconds to compile.
_MOST_WORDS, _MOST_PRODUCTS, _MOST_LOADS, _MOST_LOADS_AHEAD, _MOST_RESULTS, _MOST_COPIES = 200, 500, 56, 20, 32, 7
_UNITS = (1, 2, 4, 7, 8, 14, 16)
_SHAPES, _NEAR = 5, 1.6
_FILLS = (8, 12, 16, 24, 48, 96, 192)
_REGISTERS = 65536


def words(layer: Layer, config: VectorStrips) -> int:
    """The registers that a lane's values take."""
    step = step_of(layer, config)
    incoming = step.loaded + layer.for_weights * step.results
    packed = (config.ahead == 1) * incoming * max(layer.itemsize / 4, 1 / max(config.vector, config.run))
    return int((step.weights + step.kept + step.row + layer.residual * step.results + packed) * config.vector)


def resident_warps(layer: Layer, config: VectorStrips) -> int:
    """About how many fit on a processor. Each load of a long row also holds an address."""
    addresses = 0 if layer.is_planar else step_of(layer, config).loads
    return 4 * min(12, _REGISTERS // (128 * min(255, words(layer, config) + addresses + 2 + 14 * layer.for_weights)))


def instructions(layer: Layer, config: VectorStrips) -> float:
    """A lane's for one step, counted in compiled kernels."""
    step = step_of(layer, config)
    load = 4 if layer.is_planar else 8
    weights = 0 if config.resident else step.taps * (3 + config.vector)
    widening = (step.loaded + step.results / 2) * (layer.itemsize < 4)
    moves = layer.for_weights * step.kept
    body = (step.products + widening + moves) * config.vector + load * step.loads + weights
    return (1 if config.resident else step.outer_taps) * (body + 20) + 5 * step.results / step.out_run + 20


def _cost(layer: Layer, config: VectorStrips) -> float:
    """In instructions for one result, where moving a byte takes as long as ten."""
    step = step_of(layer, config)
    passes = step.outer_taps if layer.for_weights else 1
    issued = passes * instructions(layer, config) / (step.results * config.vector)
    needed = step.strip.stencil.advance * step.roll.stencil.advance
    needed *= math.prod(axis[1] for axis in layer.axes[: len(layer.axes) - config.axes]) ** (1 - layer.backward)
    rereads = step.loaded * step.outer_taps / step.copies / needed
    scattered = step.strip.stencil.outputs / step.out_run if layer.is_planar else 1
    slowness = 1 + 0.15 * rereads + 0.5 / (config.vector * config.run * layer.itemsize) + (0.1 if layer.for_weights else 0.25) * scattered
    moved = 10 * layer.itemsize * (1 + needed / step.results) * slowness
    return math.hypot(issued, moved) * (1 + words(layer, config) / 1000)


def _fits(layer: Layer, config: VectorStrips, step: Step) -> bool:
    loads = _MOST_LOADS_AHEAD if config.ahead else _MOST_LOADS
    stores = step.results // step.out_run
    return (
        step.products + 4 * stores <= _MOST_PRODUCTS + 16
        and step.copies <= _MOST_COPIES
        and (step.loads <= loads and stores <= _MOST_RESULTS)
        and words(layer, config) <= _MOST_WORDS
        and (config.resident == 1 or step.outer_taps > 1)
    )


def _candidates(layer: Layer, axes: int, resident: int) -> list[VectorStrips]:
    widest = layer.vector if layer.sources == layer.outputs == 1 else 1
    vectors = [v for v in (1, 2, 4, 8) if v <= widest]
    runs = {layer.run, min(layer.run, 4)} if axes else {1}
    found = []
    for vector, units in itertools.product(vectors, _UNITS if axes else [1]):
        if units * layer.unrolled_taps(axes) <= _MOST_PRODUCTS:
            run = max((run for run in runs if units % layer.y_run(run) == 0), default=None)
            options = (VectorStrips(axes, units, run, resident, ahead, 0, vector) for ahead in (resident, 0) if run)
            found += [c for c in options if _fits(layer, c, step_of(layer, c))][:1]
    return found


def _one_wave(layer: Layer, config: VectorStrips) -> int:
    return max(fill for fill in _FILLS if fill <= resident_warps(layer, config))


@functools.lru_cache(1024)
def shapes(layer: Layer) -> tuple[VectorStrips, ...]:
    """Each with its usual fill."""
    found = [config for mode in modes(layer) for config in _candidates(layer, *mode)]
    found = found or [VectorStrips(0, 1, 1, 0, 0, 0, 1)]
    ranked = sorted(found, key=lambda config: _cost(layer, config))
    chosen = [config for config in ranked[:_SHAPES] if _cost(layer, config) < _NEAR * _cost(layer, ranked[0])]
    if layer.is_planar and layer.run < 4:  # in a small image, only lanes on neighbouring rows make long accesses
        one_axis = [config for config in ranked if config.axes == 1]
        chosen += one_axis[:1] + [config for config in one_axis if config.units in (7, 8) and config.resident][:1]
    first = chosen[0]
    if first.ahead:
        is_pipelined = first.vector * layer.itemsize >= 8 and not layer.for_weights
        chosen.append(replace(first, ahead=2 * is_pipelined))
    return tuple(replace(config, fill=_one_wave(layer, config)) for config in dict.fromkeys(chosen))


def fills(layer: Layer, config: VectorStrips) -> list[int]:
    """Around one wave of programs, and several waves."""
    most = _FILLS[-1] if layer.is_planar and config.fill >= 24 else 48
    return [fill for fill in _FILLS if config.fill * 0.6 <= fill <= most]
