"""All that replaying asks of CUDA: capture, memory pools, timing and random state."""

from __future__ import annotations

import functools
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from solvent.errors import NotApplicableError
from solvent.runtime.collector import COLLECTOR_PAUSED
from solvent.runtime.torch_internals import (
    begin_allocating_to_pool,
    current_gpu,
    current_raw_stream,
    end_allocating_to_pool,
    is_cudnn_enabled,
    is_cudnn_sdp_enabled,
    is_efficient_sdp_enabled,
    is_flash_sdp_enabled,
    is_math_sdp_enabled,
    is_stream_capturing,
    sdp_priority_order,
)


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def context(device: torch.device) -> Hashable | None:
    """The stream and the switches that a recording is good for. None inside the user's own capture."""
    if current_gpu() != device.index or is_stream_capturing():
        return None
    attention = (
        is_flash_sdp_enabled(),
        is_efficient_sdp_enabled(),
        is_cudnn_sdp_enabled(),
        is_math_sdp_enabled(),
        *sdp_priority_order(),
    )
    return device, current_raw_stream(device.index), is_cudnn_enabled(), attention


def allocated_bytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device)


def random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device)


@contextmanager
def rng_state_set_to(state: Tensor, device: torch.device) -> Iterator[None]:
    """Gives the device's generator this state for the block, and then restores the earlier one."""
    before = random_state(device)
    torch.cuda.set_rng_state(state, device)
    try:
        yield
    finally:
        torch.cuda.set_rng_state(before, device)


class CallTimer:
    """Times a block on the host and on the GPU, without waiting for the GPU."""

    def __enter__(self) -> CallTimer:
        self._events = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._events[0].record()
        self._seconds = -time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self._seconds += time.perf_counter()
        self._events[1].record()

    def host_share(self) -> float | None:
        """The host's time over the time that passed on the GPU, where waits count too. None until the GPU is done."""
        if not self._events[1].query():
            return None
        return self._seconds * 1e3 / max(self._events[0].elapsed_time(self._events[1]), 1e-3)


@functools.cache
def _side_stream(replaying: torch.cuda.Stream) -> tuple[torch.cuda.Stream, Any]:
    """The one stream that captures for `replaying`, as a pool reuses memory only within one; and a pool for cuBLAS."""
    return torch.cuda.Stream(replaying.device), torch.cuda.graph_pool_handle()


def _pin_workspaces(device: torch.device, pool: Any) -> None:
    """Makes cuBLAS take this stream's workspaces, for this thread and autograd's, from a pool that is never freed.

    A graph holds their addresses, yet PyTorch drops them when another graph is deleted, or when Inductor captures one.
    """
    begin_allocating_to_pool(device.index, pool)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            x = torch.ones(16, 16, device=device, requires_grad=True)
            torch.autograd.grad(torch.addmm(x[0], x, x).mm(x).sum(), x)
    finally:
        end_allocating_to_pool(device.index, pool)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """Runs the block alone on the side stream. Streams share no cached memory, so the cache is emptied around it."""
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    stream, workspaces = _side_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream):
            _pin_workspaces(device, workspaces)
            yield
    finally:
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()


@contextmanager
def warmup(device: torch.device) -> Iterator[None]:
    """Wraps a run of what will be captured. Raises if the run waited for the GPU, or its memory cannot be spared.

    A pool serves only its graphs, so there must be room beside it for calls that cannot be replayed.
    """
    before = torch.cuda.get_sync_debug_mode()
    with _on_side_stream(device), warnings.catch_warnings(record=True, action="always") as caught:
        held, (free, _) = torch.cuda.memory_reserved(device), torch.cuda.mem_get_info(device)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
        needed = torch.cuda.memory_reserved(device) - held
    if 3 * needed > free:
        raise MemoryError("it needs over a third of the free memory")
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        raise NotApplicableError("it waits for the GPU")


class GraphPool:
    """Memory that recordings share. One may use it at a time, from its forward pass to the end of its backward pass."""

    def __init__(self, owner: Hashable) -> None:
        self.owner, self.lock = owner, threading.Lock()
        self.graph: Any = None
        """The first CUDA graph that was captured into the pool. PyTorch keeps a pool only as long as it has a graph."""

    @classmethod
    def free_among(cls, pools: weakref.WeakSet[GraphPool], owner: Hashable) -> GraphPool:
        """An unlocked pool of `owner`, or a new one. That is a `context`, as only one stream keeps replays in order."""
        pool = next((pool for pool in pools if pool.owner == owner and not pool.lock.locked()), None) or cls(owner)
        pools.add(pool)
        return pool


def _recover(device: torch.device, handle: Any) -> None:
    """A capture that CUDA has cancelled leaves the allocator and the generator believing that it goes on."""
    with suppress(RuntimeError):
        end_allocating_to_pool(device.index, handle)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="relaxed")
    graph.capture_end()


@contextmanager
def capturing(device: torch.device, pool: GraphPool, min_bytes: int) -> Iterator[tuple[list[Any], Callable[[], None]]]:
    """Captures the block. Yields the list of CUDA graphs, and a function that ends the present one and begins another.

    A new pool starts as one piece of `min_bytes`. Freed tensors then merge, where separate pieces would fragment.
    """
    graphs: list[Any] = []
    handle = pool.graph.pool() if pool.graph else torch.cuda.graph_pool_handle()

    def begin() -> None:
        graphs.append(torch.cuda.CUDAGraph())
        # Relaxed, so that autograd's thread may end what this one began, and a data loader's may go on.
        graphs[-1].capture_begin(handle, capture_error_mode="relaxed")

    def end() -> None:
        with warnings.catch_warnings(action="ignore"):  # about an empty graph
            try:
                graphs[-1].capture_end()
            except RuntimeError:
                _recover(device, handle)
                raise
        pool.graph = pool.graph or graphs[-1]

    def cut() -> None:
        end()
        begin()

    with COLLECTOR_PAUSED, _on_side_stream(device):  # a collected object may call CUDA in a way that ends a capture
        begin()
        try:
            if pool.graph is None and min_bytes > 0:
                torch.empty(min_bytes, dtype=torch.uint8, device=device)
            yield graphs, cut
        except BaseException:
            with suppress(RuntimeError):
                end()
            raise
        end()
