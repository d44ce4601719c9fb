"""The CUDA graphs of one forward pass and of its backward pass, with the tensors that they read and write."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from solvent.errors import NotApplicableError
from solvent.pytorch.cuda_graphs import cuda
from solvent.pytorch.cuda_graphs.signature import Signature
from solvent.pytorch.modes import Modes
from solvent.pytorch.passes.conversions import is_dense
from solvent.runtime.torch_internals import foreach_copy_, foreach_mul, no_autocast, saved_values

Run = Callable[..., Sequence[Any]]
_MIN_SEGMENT_BYTES, _MAX_SEGMENTS = 25 * 2**20, 8
"""A segment's gradients fill at least one of DDP's buckets, whose default size this is."""
_MAX_BUFFER_ELEMENTS = 2**16


class Segment(NamedTuple):
    """A part of the backward pass. Its gradients go out before the next part runs, so that DDP can start on them."""

    graph: Any
    groups: list[tuple[list[int], list[Tensor]]]
    """Positions among the inputs, and their gradients. One launch copies a group."""

    @property
    def positions(self) -> list[int]:
        return [position for positions, _ in self.groups for position in positions]

    def replay(self) -> list[Tensor]:
        """The gradients in the order of `positions`, in memory of their own."""
        self.graph.replay()
        return [copy for _, gradients in self.groups for copy in foreach_mul(gradients, 1)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _like(tensor: Tensor) -> Tensor:
    """An empty tensor with the same strides. `empty_like` would pack a slice, and the graph may depend on those."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _by_kind(tensors: dict[int, Tensor]) -> list[tuple[list[int], list[Tensor]]]:
    """Groups the tensors for a `_foreach` function, which takes one launch only for dense tensors of one type."""
    groups = collections.defaultdict(list)
    for position, tensor in tensors.items():
        groups[tensor.dtype, is_dense(tensor)].append(position)
    return [(positions, [tensors[position] for position in positions]) for positions in groups.values()]


class Recording:
    """A captured step. Capturing it changes no buffer, no gradient and no random state."""

    def __init__(
        self, run: Run, signature: Signature, inputs: Sequence[Any], used: tuple[int, ...], pool: cuda.GraphPool
    ) -> None:
        """`used` are the positions of the results that will get gradients."""
        self.run, self.signature, self.used, self.pool, self.modes = run, signature, used, pool, Modes.current()
        self.is_valid = True
        """False once a backward pass has had to do without it. The next would probably have to as well."""
        self.segments: list[Segment] = []
        self._sizes: dict[int, int] = {}
        self._written = {_storage(inputs[position]) for position in signature.written}
        saved_bytes = self._warm_up(inputs)
        with cuda.capturing(signature.device, pool, saved_bytes) as (graphs, cut):
            self.arguments = [_like(inputs[position]) for position in signature.arguments]
            leaves = self._leaves(inputs, self.arguments)
            self.before = self._copy_buffers(inputs) if used else []
            with self.modes.entered():
                results = run(*leaves)
            self.is_differentiable = [getattr(each, "requires_grad", False) for each in results]
            if used:
                saved = _saved_storages([results[position] for position in used])
                self.saved = [position for position in signature.state if _storage(inputs[position]) in saved]
                """The inputs that must not change before the backward pass."""
                cut()
                # Once the caller has its copy, a result's memory is free for its gradient.
                outputs = (results[position].data for position in used)
                self.gradients = [_like(each) if _storage(each) in saved else each for each in outputs]
                parts = self._capture_backward(leaves, results, cut)
        self._forward = graphs[0]
        self._results = [each.detach() if isinstance(each, Tensor) else each for each in results]
        if used:
            self.segments = [Segment(graph, _by_kind(part)) for graph, part in zip(graphs[1:], parts, strict=True)]

    def writes_into_arguments(self, inputs: Sequence[Any]) -> bool:
        """An argument may be a view of a buffer, and its copy would then miss the buffer's change."""
        return bool(self._written) and any(_storage(inputs[each]) in self._written for each in self.signature.arguments)

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        """The results, in memory of their own."""
        for position, argument in zip(self.signature.arguments, self.arguments, strict=True):
            argument.copy_(inputs[position])
        self._forward.replay()
        return [each.clone() if isinstance(each, Tensor) else each for each in self._results]

    def _leaves(self, inputs: Sequence[Any], arguments: Sequence[Tensor]) -> list[Any]:
        """The inputs without their hooks, gradients and version counters."""
        leaves = list(inputs)
        given = [
            *((position, inputs[position].data) for position in self.signature.state),
            *zip(self.signature.arguments, arguments, strict=True),
        ]
        for position, tensor in given:
            leaves[position] = tensor.detach().requires_grad_(
                inputs[position].requires_grad and self.modes.records_gradients
            )
        return leaves

    def _copy_buffers(self, inputs: Sequence[Any]) -> list[tuple[list[int], list[Tensor]]]:
        """The buffers as they were before the forward pass, in case that must be computed again."""
        small = (each for each in self.signature.state if inputs[each].numel() <= _MAX_BUFFER_ELEMENTS)
        buffers = {*self.signature.written, *(each for each in small if not isinstance(inputs[each], nn.Parameter))}
        copies = _by_kind({position: torch.empty_like(inputs[position]) for position in sorted(buffers)})
        for positions, group in copies:
            foreach_copy_(group, [inputs[position] for position in positions])
        return copies

    def _warm_up(self, inputs: Sequence[Any]) -> int:
        """Runs the step once on copies, to load and check kernels, and to find what a capture cannot hold.

        Returns the bytes that the forward pass keeps for the backward pass.
        """
        device, saved_bytes = self.signature.device, 0
        with cuda.warmup(device), cuda.rng_state_set_to(cuda.random_state(device), device):
            before = cuda.allocated_bytes(device)
            with torch.no_grad():
                leaves = self._leaves(inputs, [_like(inputs[p]).copy_(inputs[p]) for p in self.signature.arguments])
                for position in self.signature.written:
                    leaves[position] = leaves[position].clone()
            with self.modes.entered():
                inside = Modes.current()
                results = self.run(*leaves)
                if Modes.current() != inside:
                    raise NotApplicableError("it leaves the gradient mode or autocast changed")
            if self.used:
                saved_bytes = cuda.allocated_bytes(device) - before
                found = self._differentiate(leaves, results, [torch.zeros_like(results[p]) for p in self.used])
                if any(each.layout is not torch.strided for each in found.values()):
                    raise NotApplicableError("it has a sparse gradient")
                self._sizes = {position: each.nbytes for position, each in found.items()}
        return saved_bytes

    def _differentiate(self, leaves: list[Any], results: Sequence[Any], gradients: list[Tensor]) -> dict[int, Tensor]:
        positions = self.signature.trained
        outputs, sources = [results[position] for position in self.used], [leaves[position] for position in positions]
        with no_autocast():
            found = torch.autograd.grad(outputs, sources, gradients, allow_unused=True)
        return {position: each for position, each in zip(positions, found, strict=True) if each is not None}

    def _capture_backward(
        self, leaves: list[Any], results: Sequence[Any], cut: Callable[[], None]
    ) -> list[dict[int, Tensor]]:
        """The gradients that each segment completes."""
        parts: list[list[int]] = [[]]
        left = sum(self._sizes.values())
        wanted, size = max(_MIN_SEGMENT_BYTES, left // _MAX_SEGMENTS), 0

        def completes(position: int) -> Callable[[Tensor], None]:
            def hook(_: Tensor) -> None:
                nonlocal left, size
                parts[-1].append(position)
                left, size = left - self._sizes[position], size + self._sizes[position]
                if size >= wanted and left:
                    cut()
                    parts.append([])
                    size = 0

            return hook

        hooks = [leaves[position].register_hook(completes(position)) for position in self._sizes]
        found = self._differentiate(leaves, results, self.gradients)
        for hook in hooks:
            hook.remove()
        return [{position: found[position] for position in part} for part in parts]


def _saved_storages(results: Sequence[Tensor]) -> set[int]:
    """The addresses of the storages that the results' backward pass reads."""
    storages: set[int] = set()
    seen, waiting = set(), [each.grad_fn for each in results]
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            for value in saved_values(node):
                saved = value if isinstance(value, tuple) else (value,)
                storages.update(_storage(each) for each in saved if isinstance(each, Tensor))
    return storages
