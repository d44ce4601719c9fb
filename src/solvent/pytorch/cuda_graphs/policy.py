"""Decides, for each call of a graph, between a replay and the plain calls, and when to make a recording."""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections.abc import Hashable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from solvent.core.db import database
from solvent.core.dispatch.diagnostics import is_watching
from solvent.core.measure.find import summary
from solvent.core.options import CURRENT, resolved
from solvent.pytorch.cuda_graphs import cuda
from solvent.pytorch.cuda_graphs.autograd import ReplayedStep
from solvent.pytorch.cuda_graphs.recording import Recording, Run
from solvent.pytorch.cuda_graphs.signature import Signature
from solvent.runtime.cache import BoundedCache
from solvent.runtime.device import is_out_of_memory
from solvent.runtime.precision import convolution_modes
from solvent.runtime.torch_internals import current_backward_pass, keeps_graph

log = logging.getLogger("solvent")

WARM_CALLS = 2
MAX_RECORDINGS = 8
"""The limit on one graph's recordings, for a model whose parameters keep moving. A failure counts as three."""
_MIN_HOST_SHARE = 0.3
"""The host's time over the GPU's from which a graph is replayed. The rest of a step needs the host too."""
_EARLY_CALLS, _LATER_INTERVAL = 16, 64
"""Each early call is timed, and then one in so many."""
_address = Tensor.data_ptr
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
"""The threads that have run a graph. While one captures, another's random numbers and synchronisations would fail."""


class _History:
    """What has been observed of the calls that one recording could serve."""

    def __init__(self) -> None:
        self.calls = 0
        self.stopwatch: cuda.CallTimer | None = None
        self.waits_for_host = False
        self.used: dict[int, set[int]] = {}
        """For the latest backward passes, the positions of the results that got gradients."""
        self.is_irregular = False
        """Whether some backward pass has kept its graph, or has been differentiated."""

    def note_gradient(self, position: int, gradient: Tensor | None) -> None:
        self.is_irregular |= keeps_graph() or torch.is_grad_enabled()
        if gradient is not None:
            self.used.setdefault(current_backward_pass(), set()).add(position)
        if len(self.used) > WARM_CALLS:
            del self.used[min(self.used)]

    def usual_gradients(self) -> tuple[int, ...] | None:
        """The results that get gradients, if each backward pass has been like the others."""
        kinds = {tuple(sorted(positions)) for positions in self.used.values()}
        return kinds.pop() if len(kinds) == 1 and len(self.used) == WARM_CALLS and not self.is_irregular else None


def _overlaps(tensor: Tensor) -> bool:
    """Whether elements may share memory, as after `expand`, so that nothing can be copied into such strides."""
    end = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= end:
            return True
        end += stride * max(size - 1, 0)
    return False


class GraphReplayer:
    def __init__(self, run: Run, signature: Signature) -> None:
        self._run, self._signature = run, signature
        self._histories: BoundedCache[Hashable, _History] = BoundedCache(64)
        self._recorded: dict[tuple[Any, ...], Recording] = {}
        self._attempts = 0
        state = set(signature.state)
        self._is_state = [position in state for position in range(max(state, default=-1) + 1)]

    def __call__(self, inputs: Sequence[Any], pools: weakref.WeakSet[cuda.GraphPool]) -> Sequence[Any]:
        signature = self._signature
        # A checkpoint's second run is there to save memory, which a recording would keep.
        if (context := cuda.context(signature.device)) is None or current_backward_pass() >= 0:
            return self._run(*inputs)
        _threads.add(threading.current_thread())
        addresses = tuple(map(_address, compress(inputs, self._is_state))), database.changes()
        sizes = (
            *[(inputs[i].shape, inputs[i].stride()) for i in signature.arguments],
            *[inputs[i] for i in signature.sizes],
        )
        key = addresses, context, sizes, CURRENT.get(), convolution_modes(), torch.is_inference_mode_enabled()
        recording = self._recorded.get(key)
        if recording is None:
            if (history := self._histories.get(key)) is None:
                self._histories.put(key, history := _History())
            if (recording := self._record_if_due(key, history, inputs, pools)) is None:
                return self._run_and_observe(history, inputs)
        elif not recording.is_valid:
            del self._recorded[key]
            return self._run(*inputs)
        # The pool may be held by a forward pass whose backward pass is yet to come.
        if recording.writes_into_arguments(inputs) or not recording.pool.lock.acquire(blocking=False):
            return self._run(*inputs)
        if recording.used:
            return ReplayedStep(recording, inputs).run()
        try:
            return recording.replay(inputs)
        finally:
            recording.pool.lock.release()

    def _run_and_observe(self, history: _History, inputs: Sequence[Any]) -> Sequence[Any]:
        """A plain call that adds to the history. The first has other waits, and is not timed."""
        history.calls += 1
        if self._attempts >= MAX_RECORDINGS or (history.calls > _EARLY_CALLS and history.calls % _LATER_INTERVAL):
            return self._run(*inputs)
        if history.calls == 1 or history.stopwatch:
            results = self._run(*inputs)
        else:
            with cuda.CallTimer() as stopwatch:
                results = self._run(*inputs)
            history.stopwatch = stopwatch
        for position, result in enumerate(results):
            if isinstance(result, Tensor) and result.requires_grad:
                result.register_hook(
                    torch.utils.hooks.unserializable_hook(functools.partial(history.note_gradient, position))
                )
        return results

    def _record_if_due(
        self, key: tuple[Any, ...], history: _History, inputs: Sequence[Any], pools: weakref.WeakSet[cuda.GraphPool]
    ) -> Recording | None:
        if history.stopwatch and (share := history.stopwatch.host_share()) is not None:
            history.stopwatch, history.waits_for_host = None, share >= _MIN_HOST_SHARE
        if not history.waits_for_host or self._attempts >= MAX_RECORDINGS:
            return None
        used = history.usual_gradients() if self._signature.trained else ()
        settings = resolved(CURRENT.get())
        if used is None or settings.cuda_graphs is False or is_watching(settings) or not self._may_capture(inputs):
            return None
        self._attempts += 1
        del self._histories[key]
        addresses, context, *_ = key
        # Recordings that hold the old addresses of moved parameters are of no more use.
        self._recorded = {
            (held, *others): each for (held, *others), each in self._recorded.items() if held == addresses
        }
        try:
            recording = Recording(self._run, self._signature, inputs, used, cuda.GraphPool.free_among(pools, context))
        except Exception as error:  # if the fault is the model's, the plain call will raise it
            log.info("a graph is not replayed: %s", summary(error))
            # A wait may have been a kernel's first check, which will not come again. Another shortage would.
            self._attempts = MAX_RECORDINGS if is_out_of_memory(error) else self._attempts + 2
            return None
        log.info("a graph is replayed from now on")
        self._recorded[key] = recording
        return recording

    def _may_capture(self, inputs: Sequence[Any]) -> bool:
        if any(_overlaps(inputs[position]) for position in self._signature.arguments):
            return False
        return not any(thread.is_alive() for thread in _threads if thread is not threading.current_thread())
