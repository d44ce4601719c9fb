"""Which tilings suit a problem. In each list, the first is the default."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from solvent.ops.batch_norm.problem import BACKWARD, BatchNormProblem
from solvent.ops.batch_norm.solvers.layout import BatchNormTiling, has_inner_channels
from solvent.runtime.device import Device

_LINE_BYTES = 128
_SHORT_CHANNEL = 256
"""Up to this many samples, a block of warps would be mostly idle."""


def _line(problem: BatchNormProblem) -> int:
    """The elements in a cache line."""
    return _LINE_BYTES // problem.x.dtype.itemsize


def _unroll(problem: BatchNormProblem) -> int:
    return 2 if problem.direction == BACKWARD else 4


def streaming(problem: BatchNormProblem) -> BatchNormTiling:
    """The tiling of a pass that sums nothing: small programs with long rows, which the GPU starts in memory order."""
    line = _line(problem)
    rows = (width for width in (4 * line, 2 * line) if -problem.channels % width < line)
    channels = next(rows, line) if has_inner_channels(problem) else 1
    return BatchNormTiling(channels, unroll=2, warps=4, ctas_per_sm=0, stages=1, launches=1)


def likely(problem: BatchNormProblem, device: Device) -> list[BatchNormTiling]:
    """The tilings that Find times. The default depends on image size and batch only with many short channels."""
    if problem.only_streams:
        tilings = [streaming(problem), replace(streaming(problem), unroll=4)]
        one_warp = replace(tilings[0], warps=1)
    else:
        tilings = (_channels_last if has_inner_channels(problem) else _channels_first)(problem, device)
        one_warp = BatchNormTiling(1, unroll=2, warps=1, ctas_per_sm=32, stages=1, launches=2)
    is_short = not has_inner_channels(problem) and problem.samples <= _SHORT_CHANNEL
    return [one_warp, *tilings] if is_short and _has_many_channels(problem, device) else tilings


def _has_many_channels(problem: BatchNormProblem, device: Device) -> bool:
    return problem.channels > 4 * device.num_sms


def _channels_last(problem: BatchNormProblem, device: Device) -> list[BatchNormTiling]:
    """NVIDIA's assembler moves plain loads down to their use. Wide `cp.async` copies keep more in flight."""
    plain = BatchNormTiling(_line(problem), 2 * _unroll(problem), warps=8, ctas_per_sm=2, stages=1, launches=3)
    prefetching = BatchNormTiling(_line(problem), _unroll(problem), warps=4, ctas_per_sm=2, stages=4, launches=3)
    if device.is_nvidia and problem.channels * problem.x.dtype.itemsize % 8 == 0:
        return [prefetching, replace(prefetching, channels=prefetching.channels // 2)]
    return [plain, replace(plain, ctas_per_sm=4)]


def _channels_first(problem: BatchNormProblem, device: Device) -> list[BatchNormTiling]:
    usual = BatchNormTiling(1, 2 * _unroll(problem), warps=8, ctas_per_sm=2, stages=1, launches=2)
    few = replace(usual, warps=16, ctas_per_sm=1)  # so few channels at a time that L2 may hold them for the second pass
    small = BatchNormTiling(1, unroll=4, warps=4, ctas_per_sm=8, stages=1, launches=2)
    large = [few, usual] if problem.direction == BACKWARD else [usual, few]
    return [small, *large] if _has_many_channels(problem, device) else [*large, small]


def further(problem: BatchNormProblem, device: Device) -> Iterator[BatchNormTiling]:
    """The further tilings that tuning searches."""
    line, unroll = _line(problem), _unroll(problem)
    if problem.only_streams:
        widths = (line, 4 * line) if has_inner_channels(problem) else (1,)
        for channels, (unroll, warps) in itertools.product(widths, ((2, 4), (1, 8), (2, 8), (4, 8))):
            yield replace(streaming(problem), channels=channels, unroll=unroll, warps=warps)
    elif has_inner_channels(problem):
        for channels in (line, line // 2):
            yield BatchNormTiling(channels, 2 * unroll, warps=4, ctas_per_sm=2, stages=3, launches=3)
            yield BatchNormTiling(channels, 2 * unroll, warps=4, ctas_per_sm=3, stages=1, launches=3)
            yield BatchNormTiling(channels // 2, 2 * unroll, warps=8, ctas_per_sm=2, stages=1, launches=2)
    else:
        for (warps, ctas_per_sm), stages in itertools.product(((2, 16), (8, 2), (16, 1)), (1, 3)):
            yield BatchNormTiling(1, unroll, warps, ctas_per_sm, stages, launches=2)
        if problem.channels <= device.num_sms:
            yield BatchNormTiling(1, unroll=4, warps=4, ctas_per_sm=8, stages=1, launches=3)
            yield BatchNormTiling(1, unroll, warps=8, ctas_per_sm=2, stages=3, launches=3)
