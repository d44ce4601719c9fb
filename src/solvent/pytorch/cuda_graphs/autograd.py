"""Puts a replayed forward pass into autograd's graph: one node for each segment of its backward pass.

A replay frees and overwrites what the forward pass saved, and gives only the gradients that were recorded. Any other
backward pass, such as one with `create_graph` or `retain_graph`, computes the forward pass again without CUDA graphs.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from solvent.pytorch.cuda_graphs import cuda
from solvent.pytorch.cuda_graphs.recording import Recording
from solvent.runtime.torch_internals import fast_apply, foreach_mul, keeps_graph, version_of

_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: "
    "a tensor of shape {} has changed since the accelerated model's forward pass"
)
_FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have already been "
    "freed). Specify retain_graph=True if you need to backward through the graph a second time."
)


class ReplayedStep:
    """One forward pass and its backward pass. The step holds the lock of the recording's pool until both are done."""

    def __init__(self, recording: Recording, inputs: Sequence[Any]) -> None:
        self._has_pool, self._recording, signature = True, recording, recording.signature
        self._inputs: Sequence[Any] | None = inputs
        self._versions = {position: _version(inputs[position]) for position in (*signature.state, *signature.arguments)}
        self._addresses = [inputs[position].data_ptr() for position in recording.saved]
        self._random = cuda.random_state(signature.device) if signature.is_random else None
        self._before: dict[int, Tensor] = {}
        self._open = {position for position, flag in enumerate(recording.is_differentiable) if flag}
        """The results that may yet have a backward pass."""
        self._computed: dict[int, Any] | None = None
        """The gradients, if the present backward pass does without the recording."""
        self._positions = [segment.positions for segment in recording.segments]
        self._positions[0] += sorted(set(signature.trained).difference(*self._positions))

    def __del__(self) -> None:
        self._release()

    def _release(self) -> None:
        if self._has_pool:
            self._has_pool = False
            self._recording.pool.lock.release()

    def run(self) -> Sequence[Any]:
        inputs, link = self._inputs, None
        assert inputs is not None
        for index in reversed(range(len(self._positions))):
            link = _apply(self, index, link, *[inputs[position] for position in self._positions[index]])
        return link  # type: ignore[return-value]

    def forward(self, ctx: Any, index: int) -> Any:
        """One segment's forward. The first segment's node comes last and has the results; empty tensors link to it."""
        assert self._inputs is not None
        if index:
            return torch.empty(0, device=self._recording.signature.device)
        results = self._recording.replay(self._inputs)
        flags = zip(results, self._recording.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*[each for each, flag in flags if not flag and isinstance(each, Tensor)])
        return tuple(results)

    def backward(self, index: int, gradients: Sequence[Any]) -> list[Any]:
        """The gradients of the segment's inputs."""
        if index == 0:
            self._begin(gradients)
        positions = self._positions[index]
        if self._computed is not None:
            return [self._computed.pop(position, None) for position in positions]
        found: list[Any] = self._recording.segments[index].replay()
        if index == len(self._positions) - 1:
            self._release()
        return found + [None] * (len(positions) - len(found))

    def _begin(self, gradients: Sequence[Any]) -> None:
        recording, inputs = self._recording, self._inputs
        used = tuple(position for position, gradient in enumerate(gradients) if gradient is not None)
        if inputs is None or not self._open.issuperset(used):
            raise RuntimeError(_FREED)
        if not keeps_graph():
            self._open.difference_update(used)
        has_moved = self._addresses != [inputs[position].data_ptr() for position in recording.saved]
        is_usual = used == recording.used and not (has_moved or keeps_graph() or torch.is_grad_enabled())
        if self._has_pool and (self._open or not is_usual):  # the next replay overwrites them
            self._keep_inputs()
        if self._has_pool and is_usual:
            self._check_unchanged(inputs, recording.saved)
            for position, gradient in zip(used, recording.gradients, strict=True):
                gradient.copy_(gradients[position])
        else:
            recording.is_valid = False
            self._release()
            self._computed = self._compute_again(inputs, used, gradients) if used else {}
        if not self._open:
            self._inputs = None

    def _keep_inputs(self) -> None:
        """Takes the buffers and arguments as they were in the forward pass out of the pool."""
        for positions, group in self._recording.before:
            self._before.update(zip(positions, foreach_mul(group, True), strict=True))
        for position, copy in zip(self._recording.signature.arguments, self._recording.arguments, strict=True):
            self._before[position] = copy.clone()

    def _check_unchanged(self, inputs: Sequence[Any], positions: Iterable[int]) -> None:
        for position in positions:
            if _version(inputs[position]) != self._versions[position]:
                raise RuntimeError(_CHANGED.format(list(inputs[position].shape)))

    def _compute_again(self, inputs: Sequence[Any], used: Sequence[int], gradients: Sequence[Any]) -> dict[int, Any]:
        recording, signature, creates_graph = self._recording, self._recording.signature, torch.is_grad_enabled()
        # A copy has no place in the caller's graph, which a gradient's own gradient needs.
        copies = {p: each for p, each in self._before.items() if not (creates_graph and p in signature.trained)}
        needed = frozenset().union(*(signature.sources[position] for position in used))
        self._check_unchanged(inputs, (needed - copies.keys()) & self._versions.keys())
        same_draws = nullcontext() if self._random is None else cuda.rng_state_set_to(self._random, signature.device)
        with recording.modes.entered(), same_draws:
            given = [copies[position].clone() if position in copies else each for position, each in enumerate(inputs)]
            for position in signature.trained:  # a view has none of the tensor's hooks, which will run later
                each = given[position]
                given[position] = each.view_as(each) if each.requires_grad else each.detach().requires_grad_()
            results = recording.run(*given)
        found = torch.autograd.grad(
            [results[position] for position in used],
            [given[position] for position in signature.trained],
            [gradients[position] for position in used],
            create_graph=creates_graph,
            allow_unused=True,
        )
        return dict(zip(signature.trained, found, strict=True))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


class SolventReplay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: ReplayedStep, index: int, link: Tensor | None, *inputs: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.step, ctx.index, ctx.link = step, index, None if link is None else link.device
        return step.forward(ctx, index)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        link = ctx.link and torch.empty(0, device=ctx.link)
        return None, None, link, *ctx.step.backward(ctx.index, gradients)


_apply = fast_apply(SolventReplay)
