"""Wall time and GPU time of a model's step."""

import collections
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch.profiler import ProfilerActivity, profile

_ROUNDS, _ROUND_MS, _MAX_STEPS = 5, 120, 50


def wall_ms(step: Callable[[], object], count: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / count


def median_wall_ms(steps: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The sides take turns, so that a change in the host's speed meets them all."""
    counts = {side: min(_MAX_STEPS, max(1, int(_ROUND_MS / wall_ms(step)))) for side, step in steps.items()}
    rounds = [{side: wall_ms(step, counts[side]) for side, step in steps.items()} for _ in range(_ROUNDS)]
    return {side: statistics.median(each[side] for each in rounds) for side in steps}


def gpu_ms(step: Callable[[], object]) -> collections.Counter[str]:
    """How long each kernel kept the GPU busy. Where two overlap, the time is the earlier one's.

    Launches stay slower once a profiler has been attached, so wall times come first.
    """
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        wall_ms(step)
    events = [each for each in profiler.profiler.kineto_results.events() if each.device_type().name == "CUDA"]
    times: collections.Counter[str] = collections.Counter()
    busy_until = 0
    for start, end, name in sorted((each.start_ns(), each.end_ns(), each.name()) for each in events):
        times[name] += max(0, end - max(start, busy_until)) / 1e6
        busy_until = max(busy_until, end)
    return times
