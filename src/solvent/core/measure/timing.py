"""The time of one call: everything it launches, with cold caches, as the median of many."""

from __future__ import annotations

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from solvent.core.invoker import Invoker, Tensors
from solvent.core.tensor_spec import FULL_ALIGNMENT, TensorSpec
from solvent.runtime.device import Device

T = TypeVar("T")

REPEATS = 7
_ROTATION_BYTES = 150_000_000  # three times the H100's L2
_MAX_SETS = 12
_MIN_CALLS = 4
_BUDGET_SECONDS = 0.25


def time_once(call: Callable[[], T], device: Device) -> tuple[T, float]:
    """The call's result and its wall-clock seconds, host time included."""
    synchronize(device)
    start = time.perf_counter()
    result = call()
    synchronize(device)
    return result, time.perf_counter() - start


def synchronize(device: Device) -> None:
    if device.torch_device.type not in ("cpu", "meta"):
        torch.accelerator.current_stream(device.torch_device).synchronize()


class Stopwatch:
    """Times invokers of one problem. On a GPU they rotate over copies of `inputs`, to miss in L2."""

    def __init__(self, inputs: Tensors, bytes_moved: int, device: Device) -> None:
        # With one set, a kernel that ends where it began would find its first tiles in L2.
        least = 2 if bytes_moved < 10 * _ROTATION_BYTES else 1
        copies = min(_MAX_SETS, max(least, -(-_ROTATION_BYTES // bytes_moved))) if device.is_gpu else 1
        self._sets = [inputs, *([_copy(tensor) for tensor in inputs] for _ in range(copies - 1))]
        self._device = device
        self._graph: torch.cuda.CUDAGraph | None = None

    def seconds(self, invoker: Invoker, repeats: int = REPEATS) -> float:
        """The median time of a call over `repeats`, or over three if the call is slow."""
        # Inputs that change in place drift towards infinities or subnormal numbers, which the next call must not get.
        originals = {i: self._sets[0][i].clone() for i in invoker.problem.updated}
        try:
            return self._median([functools.partial(invoker.unchecked, inputs) for inputs in self._sets], repeats)
        finally:
            for inputs, (i, original) in itertools.product(self._sets, originals.items()):
                inputs[i].copy_(original)

    def seconds_after(self, prepare: Callable[[Tensors], Callable[[], Tensors]]) -> float:
        """The median time of the calls that `prepare` builds from each set of inputs.

        `prepare` runs on the stream that is timed, since autograd runs a backward pass where the forward pass ran.
        """
        synchronize(self._device)
        index = self._device.torch_device.index
        with torch.cuda.stream(_capture_stream(index)) if self._device.is_gpu else contextlib.nullcontext():
            return self._median(list(map(prepare, self._sets)), REPEATS)

    def _median(self, calls: list[Callable[[], Tensors]], repeats: int) -> float:
        _, rough = time_once(calls[0], self._device)
        if rough * repeats > _BUDGET_SECONDS and self._device.is_gpu:  # the first call may hold a library's search
            _, rough = time_once(calls[0], self._device)
        if rough * repeats > _BUDGET_SECONDS:
            repeats = min(repeats, 3)
        if not self._device.is_gpu or rough * repeats > _BUDGET_SECONDS:
            return statistics.median(time_once(calls[0], self._device)[1] for _ in range(repeats))
        with self._device.made_current():
            # Each graph takes over the memory of the last, or every candidate would reserve its own.
            # After a failure the next starts afresh, as a capture that broke off may still hold the pool.
            graph, last, self._graph = torch.cuda.CUDAGraph(), self._graph, None
            pool = last.pool() if last else None
            seconds = _graph_seconds(graph, pool, calls * -(-_MIN_CALLS // len(calls)), len(calls), repeats)
            self._graph = graph
            return seconds


def _copy(tensor: Any) -> Any:
    if not isinstance(tensor, torch.Tensor):  # one of the problem's scalars
        return tensor
    spec = TensorSpec.of(tensor)
    lead = spec.alignment % FULL_ALIGNMENT // spec.dtype.itemsize
    flat = tensor.new_empty(lead + spec.span)[lead:].copy_(tensor.as_strided((spec.span,), (1,)))
    return flat.as_strided(spec.shape, spec.strides)


@functools.cache
def _capture_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


def _graph_seconds(
    graph: torch.cuda.CUDAGraph, pool: Any, calls: Sequence[Callable[[], Tensors]], rotation: int, repeats: int
) -> float:
    """The median time of a call in a CUDA graph, which takes the host out of the measurement."""
    stream = _capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()  # libraries set up a stream on first use, which capture forbids
        # Thread-local, so that a data loader's thread may go on allocating meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            results: list[Tensors] = []
            for call in calls:  # outputs rotate like the inputs
                results = [*results, call()][-rotation:]
        finally:
            graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        for event in events:
            graph.replay()
            event.record()
        stream.synchronize()
    milliseconds = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))
    return float(milliseconds) / 1e3 / len(calls)
