"""The configs worth trying on CUDA cores, the likeliest first."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import replace

from solvent.ops.conv.solvers.grouped.config import GroupedLayer, LaneStep, SimtConfig, gathers, modes, step_of

_MAX_REGISTERS = 200  # beyond this, registers spill
_MAX_SECONDS = 3.8
_MAX_MULTIPLIES, _MAX_PREFETCHED_LOADS, _MAX_STORES, _MAX_PASSES = 450, 20, 32, 4
_TILE_WIDTHS = (1, 2, 4, 7, 8, 14, 16)
_MAX_CONFIGS, _NEAR = 5, 1.6
_WARPS_PER_SM = (8, 12, 16, 24, 48, 96, 192, 384)
_SM_REGISTERS = 65536


def registers(layer: GroupedLayer, config: SimtConfig) -> int:
    """The registers that a lane's values take."""
    step = step_of(layer, config)
    incoming = step.loaded + layer.is_wgrad * step.results
    packed = (
        (config.prefetch_depth == 1) * incoming * max(layer.itemsize / 4, 1 / max(config.vector, config.vector_width))
    )
    return int((step.weights + step.kept + step.row + layer.residual * step.results + packed) * config.vector)


def resident_warps(layer: GroupedLayer, config: SimtConfig) -> int:
    """About how many warps fit on an SM. Each load of a long row also holds an address."""
    addresses = 0 if layer.is_nchw else step_of(layer, config).loads
    return 4 * min(
        12, _SM_REGISTERS // (128 * min(255, registers(layer, config) + addresses + 2 + 14 * layer.is_wgrad))
    )


def instructions(layer: GroupedLayer, config: SimtConfig) -> float:
    """A lane's instructions for one step, as counted in compiled kernels."""
    step = step_of(layer, config)
    load = 4 if layer.is_nchw else 8
    weights = 0 if config.resident else step.taps * (3 + config.vector)
    widening = (step.loaded + step.results / 2) * (layer.itemsize < 4)
    moves = layer.is_wgrad * step.kept
    body = (step.multiplies + widening + moves) * config.vector + load * step.loads + weights
    return (1 if config.resident else step.outer_taps) * (body + 20) + 5 * step.results / step.out_vector_width + 20


def _cost(layer: GroupedLayer, config: SimtConfig) -> float:
    """The cost of one result in instructions, where moving a byte takes as long as ten."""
    step = step_of(layer, config)
    programs = step.outer_taps if layer.is_wgrad else 1
    issued = programs * instructions(layer, config) / (step.results * config.vector)
    needed = step.output_tile.stencil.advance * step.sliding_window.stencil.advance
    needed *= math.prod(axis[1] for axis in layer.axes[: len(layer.axes) - config.unrolled_axes]) ** (
        1 - layer.backward
    )
    rereads = step.loaded * step.outer_taps / step.passes / needed
    scattered = step.output_tile.stencil.outputs / step.out_vector_width if layer.is_nchw else 1
    slowness = 1 + 0.15 * rereads + 0.5 / (config.vector * config.vector_width * layer.itemsize)
    slowness += (0.1 if layer.is_wgrad else 0.25) * scattered
    moved = 10 * layer.itemsize * (1 + needed / step.results) * slowness
    return math.hypot(issued, moved) * (1 + registers(layer, config) / 1000)


def _compile_seconds(layer: GroupedLayer, config: SimtConfig, step: LaneStep) -> float:
    """A rough compile time, on one core of a server. For each load, Triton visits all that depends on it."""

    def loads_of(pieces: int, vector_width: int) -> int:
        return pieces.bit_count() if vector_width == 1 and gathers(pieces, layer.is_nchw) else pieces

    loads = (
        step.passes * len(step.sliding_window.rows) * loads_of(len(step.output_tile.pieces), step.source_vector_width)
    )
    loads += (layer.is_wgrad or layer.residual) * loads_of(step.results // step.out_vector_width, step.out_vector_width)
    loads *= 1 + (config.prefetch_depth == 1)
    if layer.is_wgrad:
        others = 0.02 * step.taps
    else:
        weight_loads = (
            step.passes * step.output_tile.stencil.taps.bit_count() * (config.vector if config.resident else 1)
        )
        others = 0.0005 * weight_loads * step.multiplies + 0.06 * layer.activation * step.results
    return 0.75 + 0.0014 * step.multiplies + loads * (0.023 + 0.0004 * step.multiplies) + others


def _fits(layer: GroupedLayer, config: SimtConfig, step: LaneStep) -> bool:
    return (
        (config.resident == 1 or step.outer_taps > 1)
        and (config.prefetch_depth == 0 or step.loads <= _MAX_PREFETCHED_LOADS)
        and step.multiplies <= _MAX_MULTIPLIES
        and step.passes <= _MAX_PASSES
        and step.results // step.out_vector_width <= _MAX_STORES
        and registers(layer, config) <= _MAX_REGISTERS
        and _compile_seconds(layer, config, step) <= _MAX_SECONDS
    )


def _candidates(layer: GroupedLayer, axes: int, resident: int) -> list[SimtConfig]:
    widest = layer.vector if layer.sources == layer.outputs == 1 else 1
    vectors = [v for v in (1, 2, 4, 8) if v <= widest]
    vector_widths = {layer.vector_width, min(layer.vector_width, 4)} if axes else {1}
    found = []
    for vector, tile_width in itertools.product(vectors, _TILE_WIDTHS if axes else [1]):
        if tile_width * layer.unrolled_taps(axes) <= _MAX_MULTIPLIES:
            vector_width = max(
                (
                    vector_width
                    for vector_width in vector_widths
                    if tile_width % layer.y_vector_width(vector_width) == 0
                ),
                default=None,
            )
            options = (
                SimtConfig(axes, tile_width, vector_width, resident, prefetch_depth, 0, vector)
                for prefetch_depth in (resident, 0)
                if vector_width
            )
            found += [c for c in options if _fits(layer, c, step_of(layer, c))][:1]
    return found


def _one_wave(layer: GroupedLayer, config: SimtConfig) -> int:
    return max(warps_per_sm for warps_per_sm in _WARPS_PER_SM if warps_per_sm <= resident_warps(layer, config))


@functools.lru_cache(1024)
def configs(layer: GroupedLayer) -> tuple[SimtConfig, ...]:
    """The best few configs, each with its usual `warps_per_sm`."""
    found = [config for mode in modes(layer) for config in _candidates(layer, *mode)]
    found = found or [SimtConfig(0, 1, 1, 0, 0, 0, 1)]
    ranked = sorted(found, key=lambda config: _cost(layer, config))
    chosen = [config for config in ranked[:_MAX_CONFIGS] if _cost(layer, config) < _NEAR * _cost(layer, ranked[0])]
    first = chosen[0]
    if layer.is_nchw:  # only lanes on neighbouring rows make long accesses
        one_axis = [config for config in ranked if config.unrolled_axes == 1]
        chosen[1:1] = one_axis[:1]
        chosen += [
            config for config in one_axis if config.tile_width in (7, 8) and config.resident and layer.vector_width < 4
        ][:1]
    if first.prefetch_depth and first.vector * layer.itemsize >= 8 and not layer.is_wgrad:
        chosen.insert(1, replace(first, prefetch_depth=2))
    elif first.prefetch_depth:
        chosen.append(replace(first, prefetch_depth=0))
    return tuple(replace(config, warps_per_sm=_one_wave(layer, config)) for config in dict.fromkeys(chosen))


def occupancies(layer: GroupedLayer, config: SimtConfig) -> list[int]:
    """The values of `warps_per_sm` to tune: around one wave of programs, and several waves."""
    most = 48 if not layer.is_nchw or config.warps_per_sm < 16 else 96 if layer.is_wgrad else _WARPS_PER_SM[-1]
    return [warps_per_sm for warps_per_sm in _WARPS_PER_SM if config.warps_per_sm * 0.6 <= warps_per_sm <= most]
