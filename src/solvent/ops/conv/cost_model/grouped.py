"""Rough times of the depthwise and grouped solvers on an H100."""

from __future__ import annotations

import functools
from typing import NamedTuple

from solvent.core.cost_model import BYTES_PER_SECOND, LAUNCH_SECONDS
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers.grouped import mma_configs, simt_configs
from solvent.ops.conv.solvers.grouped.config import GroupedConfig, GroupedLayer, MmaConfig, SimtConfig, step_of
from solvent.ops.conv.solvers.grouped.copies import copied, images, in_one_layout
from solvent.ops.conv.solvers.grouped.launches import packs_weights
from solvent.ops.conv.solvers.grouped.layout import LaneLayout
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div

_LINE_BYTES = 128


class _Warp(NamedTuple):
    """What one warp does in a step, and before or after its main loop."""

    resident: int  # how many share an SM
    arithmetic: float  # instructions
    loads: float
    stores: float
    waits: float  # for memory, one after another
    weights: float  # values that a thread loads, or accumulators that it stores


class _CostTerms(NamedTuple):
    warp: _Warp
    warps: int  # on the busiest SM
    waves: int
    steps: int
    lines: float  # of the cache, that one access touches
    moved: float  # the fewest bytes
    reread: float  # the share of steps that repeat another segment's
    loaded: float  # bytes, for one warp's step
    partials: float  # bytes
    rounds: int  # of the kernel that adds them up


class _Rates(NamedTuple):
    """Nanoseconds for each unit of `_CostTerms`, fitted to measured times."""

    start: float
    arithmetic: float
    access: float
    load_line: float
    store_line: float
    loaded_byte: float
    weight: float
    wait: float
    lone_arithmetic: float
    lone_access: float
    lone_weight: float
    step: float
    byte: float
    reread_byte: float
    scattered_byte: float
    part_byte: float
    sum_round: float


_RATES = {
    (False, False, False): _Rates(
        2400, 0.16, 0.1, 0.17, 0.27, 0.015, 2.3, 510, 0.3, 1.3, 9.6, 170, 4.0e-4, 1.9e-5, 2.7e-6, 5.0e-4, 1000,
    ),
    (False, False, True): _Rates(
        3200, 0.13, 0.52, 0.18, 0.4, 0.013, 1.5, 330, 0.77, 1.6, 24, 92, 3.5e-4, 1.3e-4, 4.7e-6, 9.0e-4, 730,
    ),
    (False, True, False): _Rates(
        2900, 0.15, 0.067, 0.042, 0.76, 1.5e-3, 0.77, 53, 0.43, 2, 3.9, 460, 3.6e-4, 9.7e-6, 1.5e-5, 5.0e-4, 1000,
    ),
    (False, True, True): _Rates(
        3700, 0.15, 0.095, 0.09, 0.4, 2.4e-3, 3.2, 260, 1.3, 1.5, 10, 130, 4.0e-4, 2.2e-5, 4.4e-6, 2.6e-3, 1100,
    ),
    (True, False, False): _Rates(
        2400, 0.78, 0.29, 0.22, 2.2, 0.034, 5.9, 960, 4.6, 2.1, 2.6, 77, 3.5e-4, 2.3e-5, 3.0e-6, 5.0e-4, 1000,
    ),
    (True, False, True): _Rates(
        2400, 0.59, 0.29, 0.15, 0.4, 4.8e-3, 1.9, 770, 0.44, 31, 60, 16, 4.3e-4, 7.1e-4, 3.0e-6, 6.7e-4, 430,
    ),
    (True, True, False): _Rates(
        1100, 1.9, 1.4, 0.033, 3.2, 1.4e-3, 8.7, 2000, 1.1, 1.7, 95, 24, 3.6e-4, 1.2e-5, 4.9e-5, 5.0e-4, 1000,
    ),
    (True, True, True): _Rates(
        2500, 1.1, 1.9, 0.85, 0.4, 2.6e-3, 1.4, 690, 0.83, 3.8, 6.4, 44, 4.0e-4, 3.0e-4, 3.3e-5, 7.6e-4, 700,
    ),
}  # fmt: skip
"""By whether the kernel is on tensor cores, in NCHW, and wgrad."""


def _nanoseconds(work: _CostTerms, rates: _Rates) -> float:
    """An SM is bound by its instructions or its cache, a wave by its waits, and the whole by memory."""
    warp, accesses = work.warp, work.warp.loads + work.warp.stores
    issuing = warp.arithmetic * rates.arithmetic + accesses * rates.access
    caching = (
        work.lines * (warp.loads * rates.load_line + warp.stores * rates.store_line) + work.loaded * rates.loaded_byte
    )
    busy = work.warps * (work.steps * (issuing**3 + caching**3) ** (1 / 3) + warp.weights * rates.weight)
    alone = (
        rates.step + warp.waits * rates.wait + warp.arithmetic * rates.lone_arithmetic + accesses * rates.lone_access
    )
    waiting = work.waves * (work.steps * alone + warp.weights * rates.lone_weight)
    moving = work.moved * (rates.byte + work.reread * rates.reread_byte + work.lines * rates.scattered_byte)
    summing = work.partials * rates.part_byte + work.rounds * rates.sum_round
    total: float = rates.start + (busy**3 + waiting**3 + moving**3) ** (1 / 3) + summing
    return total


@functools.lru_cache(4096)
def _warp(layer: GroupedLayer, config: GroupedConfig, shared_bytes: int) -> _Warp:
    step = step_of(layer, config)
    rounds = 1 if config.resident else step.outer_taps
    loads, results, weights = (
        float(step.loads * rounds),
        step.results / step.out_vector_width,
        float(step.weights * config.resident),
    )
    if isinstance(config, SimtConfig):
        resident, arithmetic = simt_configs.resident_warps(layer, config), simt_configs.instructions(layer, config)
        loads += step.taps * rounds * (not config.resident) / 2
        weights *= config.vector
    else:
        assert isinstance(config, MmaConfig)
        (source_tile, out_tile), threads = step.tiles, 32 * config.warps // config.stack
        by_registers = 65536 // (32 * config.warps * min(255, mma_configs.registers(layer, config) + 56))
        resident = config.warps * max(1, min(by_registers, shared_bytes // mma_configs.shared_bytes(layer, config)))
        arithmetic = rounds * step.multiplies * config.lanes * source_tile * out_tile * layer.itemsize / (128 * threads)
        loads *= config.lanes * source_tile / (threads * layer.vector)
        results *= config.lanes * out_tile / (threads * layer.vector)
        weights *= source_tile * out_tile / (threads * 4)
    loads, stores = (loads + results, 0.0) if layer.is_wgrad else (loads, results)
    return _Warp(resident, arithmetic, loads, stores, rounds * (1, 0.5, 0.25)[min(config.prefetch_depth, 2)], weights)


class GroupedTimer:
    def __init__(self, problem: ConvProblem, device: Device) -> None:
        self._problem, self._device = in_one_layout(problem), device
        self._layer, self._moved = GroupedLayer.of(self._problem), problem.bytes
        sizes = (images(problem)[name].numel * problem.dtype.itemsize for name in copied(problem))
        self._copying = sum(LAUNCH_SECONDS + 2 * size / BYTES_PER_SECOND for size in sizes)

    def __call__(self, config: GroupedConfig) -> float:
        layer = self._layer
        rates = _RATES[isinstance(config, MmaConfig), layer.is_nchw, layer.is_wgrad]
        packing = LAUNCH_SECONDS * packs_weights(self._problem, layer, config)
        return self._copying + packing + 1e-9 * _nanoseconds(self.work(config), rates)

    def work(self, config: GroupedConfig) -> _CostTerms:
        layer, device = self._layer, self._device
        layout, warp = LaneLayout(self._problem, layer, device, config), _warp(layer, config, device.shared_bytes)
        step = layout.step
        width = layer.vector if step.stack else step.tiles[0]
        span = 32 * width * layer.itemsize
        pieces = 1.0
        if layer.is_nchw:  # a warp's lanes lie in one run of memory, unless each row belongs to another segment
            span = 32 * step.output_tile.stencil.outputs * layer.itemsize
            pieces = max(1, 32 / layout.positions if config.unrolled_axes < 2 else 32 / layout.tiles_across)
        warps = ceil_div(layout.programs, device.num_sms) * layout.warps
        return _CostTerms(
            warp,
            warps,
            ceil_div(warps, warp.resident),
            layout.items_per_lane * (layout.steps + layout.lead),
            pieces + span / _LINE_BYTES,
            self._moved,
            layout.lead / layout.steps,
            warp.loads * 32 * width * step.source_vector_width * layer.itemsize,
            4 * layout.splits * layout.partial_size if layer.is_wgrad else 0,
            ceil_div(layout.splits, 128) if layer.is_wgrad else 0,
        )
