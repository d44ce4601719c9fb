"""Rough times of the Toeplitz kernels on an H100."""

from __future__ import annotations

from typing import NamedTuple

from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers.grouped.toeplitz.tiling import Layer, ToeplitzConfig, accesses, tiling_of
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div


class _Terms(NamedTuple):
    """Counts of work, or the nanoseconds that one of each takes."""

    start: float
    reduction: float  # wgrad's second launch
    partials: float  # bytes of them
    mmas: float  # this and the next three are instructions, on the busiest SM
    shared_loads: float
    accesses: float
    setup: float  # words of weights that are written, or of accumulators that are summed
    steps: float  # this and the next follow one another in a warp
    lone_instructions: float
    moved: float  # the fewest bytes
    split_rows: float  # the same, if tiles cut the rows of NCHW
    requests: float  # to L2


_RATES = {
    True: _Terms(1600, 1600, 0.003, 0.91, 0.32, 8.1, 0.23, 340, 7.3, 0.00037, 5e-05, 0.018),
    False: _Terms(1800, 2900, 0.00094, 0.86, 0.62, 1.4, 0.073, 440, 4.8, 0.00036, 0.0002, 0.0081),
}
"""Fitted to measured times, by whether the layout is channels last."""


def _counts(problem: ConvProblem, device: Device, config: ToeplitzConfig) -> _Terms:
    layer = Layer.of(problem)
    tiling = tiling_of(layer, config)
    (grid, segments), window, source, out = tiling.grid(problem, device), tiling.window, tiling.source, tiling.out
    column_tiles = grid.column_tiles.value
    programs = ceil_div(grid.channel_tiles.value * column_tiles * segments * tiling.bands, device.num_sms)
    waves, matrices = ceil_div(programs, tiling.occupancy(device)), window.pairs * window.reach
    is_loaded = not (layer.is_wgrad or tiling.is_resident)
    mmas, loads = matrices * out.blocks, window.pairs * source.blocks + out.blocks + 2 * matrices * is_loaded
    products = config.channels * (grid.steps - grid.idle_steps)
    across = ceil_div(problem.y.shape[-1], config.columns)
    columns = min(8 * source.blocks, problem.x.shape[-1]) * across / problem.y.shape[-1]
    requested = problem.y.numel * tiling.bands * (1 + columns * (1 + source.halo / grid.rows))
    return _Terms(
        1,
        layer.is_wgrad,
        layer.is_wgrad * 4 * column_tiles * segments * problem.w.numel,
        programs * products * mmas,
        programs * products * loads,
        programs * grid.steps * config.warps * (accesses(source) + accesses(out) * (1 + layer.has_residual)),
        programs * config.channels * 8 * (matrices + window.pairs),
        waves * grid.steps,
        waves * products // config.warps * (mmas + loads),
        problem.bytes,
        problem.bytes * (column_tiles > 1 and not config.is_channels_last),
        requested / (config.channels if config.is_channels_last else config.columns),
    )


def _nanoseconds(counts: _Terms, rates: _Terms) -> float:
    """An SM is bound by its instructions, a wave by its latencies, and the whole by DRAM or L2."""
    t = _Terms(*(count * rate for count, rate in zip(counts, rates, strict=True)))
    bounds = t.mmas + t.shared_loads + t.accesses, t.steps + t.lone_instructions, t.moved + t.split_rows, t.requests
    longest: float = sum(bound**3 for bound in bounds) ** (1 / 3)
    return t.start + t.reduction + t.partials + t.setup + longest


def seconds(problem: ConvProblem, device: Device, config: ToeplitzConfig) -> float:
    return 1e-9 * _nanoseconds(_counts(problem, device, config), _RATES[config.is_channels_last])
