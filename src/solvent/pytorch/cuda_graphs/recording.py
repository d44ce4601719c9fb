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

Run = Callable[..., Sequence[Any]]
_MIN_SEGMENT_BYTES, _MAX_SEGMENTS = 25 * 2**20, 8
"""The size is that of DDP's buckets."""
_MAX_BUFFER_ELEMENTS = 2**16


class Segment(NamedTuple):
    """A part of the backward pass. Its gradients go out before the next part runs, so that DDP can start on them."""

    graph: Any
    groups: list[tuple[list[int], list[Tensor]]]
    """Places among the inputs, and their gradients. One launch copies a group."""

    @property
    def places(self) -> list[int]:
        return [place for places, _ in self.groups for place in places]

    def replay(self) -> list[Tensor]:
        """The gradients in the order of `places`, in memory of their own."""
        self.graph.replay()
        return [copy for _, gradients in self.groups for copy in torch._foreach_mul(gradients, 1)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _like(tensor: Tensor) -> Tensor:
    """`empty_like` would pack a slice, and the graph may depend on its strides."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _by_kind(tensors: dict[int, Tensor]) -> list[tuple[list[int], list[Tensor]]]:
    """A `_foreach` function takes one launch only for dense tensors of one type."""
    groups = collections.defaultdict(list)
    for place, tensor in tensors.items():
        groups[tensor.dtype, is_dense(tensor)].append(place)
    return [(places, [tensors[place] for place in places]) for places in groups.values()]


class Recording:
    """Making one changes nothing: no buffer, no gradient, and no random state."""

    def __init__(
        self, run: Run, signature: Signature, inputs: Sequence[Any], used: tuple[int, ...], pool: cuda.Pool
    ) -> None:
        """`used` are the places of the results that will get gradients."""
        self.run, self.signature, self.used, self.pool, self.modes = run, signature, used, pool, Modes.current()
        self.is_valid = True
        """False once a backward pass has had to do without it. The next would probably have to as well."""
        self.segments: list[Segment] = []
        self._sizes: dict[int, int] = {}
        self._written = {_storage(inputs[place]) for place in signature.written}
        kept_bytes = self._try(inputs)
        with cuda.capturing(signature.device, pool, kept_bytes) as (graphs, cut):
            self.arguments = [_like(inputs[place]) for place in signature.arguments]
            leaves = self._leaves(inputs, self.arguments)
            self.before = self._copy_buffers(inputs) if used else []
            with self.modes.entered():
                results = run(*leaves)
            self.is_differentiable = [getattr(each, "requires_grad", False) for each in results]
            if used:
                saved = _saved_storages([results[place] for place in used])
                self.saved = [place for place in signature.state if _storage(inputs[place]) in saved]
                """The inputs that must not change before the backward pass."""
                cut()
                # Once the caller has its copy, a result's memory is free for its gradient.
                outputs = (results[place].data for place in used)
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
        for place, argument in zip(self.signature.arguments, self.arguments, strict=True):
            argument.copy_(inputs[place])
        self._forward.replay()
        return [each.clone() if isinstance(each, Tensor) else each for each in self._results]

    def _leaves(self, inputs: Sequence[Any], arguments: Sequence[Tensor]) -> list[Any]:
        """The inputs without their hooks, gradients and version counters."""
        leaves = list(inputs)
        given = [
            *((place, inputs[place].data) for place in self.signature.state),
            *zip(self.signature.arguments, arguments, strict=True),
        ]
        for place, tensor in given:
            leaves[place] = tensor.detach().requires_grad_(inputs[place].requires_grad and self.modes.records_gradients)
        return leaves

    def _copy_buffers(self, inputs: Sequence[Any]) -> list[tuple[list[int], list[Tensor]]]:
        """The buffers as they were before the forward pass, in case that must be computed again."""
        small = (each for each in self.signature.state if inputs[each].numel() <= _MAX_BUFFER_ELEMENTS)
        buffers = {*self.signature.written, *(each for each in small if not isinstance(inputs[each], nn.Parameter))}
        copies = _by_kind({place: torch.empty_like(inputs[place]) for place in sorted(buffers)})
        for places, group in copies:
            torch._foreach_copy_(group, [inputs[place] for place in places])
        return copies

    def _try(self, inputs: Sequence[Any]) -> int:
        """Runs it all once on copies, to load and check kernels, and to find what a capture cannot hold.

        Returns the bytes that the forward pass keeps for the backward pass.
        """
        device, kept_bytes = self.signature.device, 0
        with cuda.trial(device), cuda.drawing_from(cuda.random_state(device), device):
            before = cuda.allocated_bytes(device)
            with torch.no_grad():
                leaves = self._leaves(inputs, [_like(inputs[p]).copy_(inputs[p]) for p in self.signature.arguments])
                for place in self.signature.written:
                    leaves[place] = leaves[place].clone()
            with self.modes.entered():
                inside = Modes.current()
                results = self.run(*leaves)
                if Modes.current() != inside:
                    raise NotApplicableError("it leaves the gradient mode or autocast changed")
            if self.used:
                kept_bytes = cuda.allocated_bytes(device) - before
                found = self._differentiate(leaves, results, [torch.zeros_like(results[p]) for p in self.used])
                if any(each.layout is not torch.strided for each in found.values()):
                    raise NotApplicableError("it has a sparse gradient")
                self._sizes = {place: each.nbytes for place, each in found.items()}
        return kept_bytes

    def _differentiate(self, leaves: list[Any], results: Sequence[Any], gradients: list[Tensor]) -> dict[int, Tensor]:
        places = self.signature.trained
        outputs, sources = [results[place] for place in self.used], [leaves[place] for place in places]
        with torch._C._DisableAutocast():
            found = torch.autograd.grad(outputs, sources, gradients, allow_unused=True)
        return {place: each for place, each in zip(places, found, strict=True) if each is not None}

    def _capture_backward(
        self, leaves: list[Any], results: Sequence[Any], cut: Callable[[], None]
    ) -> list[dict[int, Tensor]]:
        """The gradients that each segment completes."""
        parts: list[list[int]] = [[]]
        left = sum(self._sizes.values())
        wanted, size = max(_MIN_SEGMENT_BYTES, left // _MAX_SEGMENTS), 0

        def completes(place: int) -> Callable[[Tensor], None]:
            def hook(_: Tensor) -> None:
                nonlocal left, size
                parts[-1].append(place)
                left, size = left - self._sizes[place], size + self._sizes[place]
                if size >= wanted and left:
                    cut()
                    parts.append([])
                    size = 0

            return hook

        hooks = [leaves[place].register_hook(completes(place)) for place in self._sizes]
        found = self._differentiate(leaves, results, self.gradients)
        for hook in hooks:
            hook.remove()
        return [{place: found[place] for place in part} for part in parts]


def _saved_storages(results: Sequence[Tensor]) -> set[int]:
    """Those that the backward pass reads."""
    storages: set[int] = set()
    seen, waiting = set(), [each.grad_fn for each in results]
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            for name in (name for name in dir(node) if name.startswith("_saved_") or name == "saved_tensors"):
                saved = value if isinstance(value := getattr(node, name), tuple) else (value,)
                storages.update(_storage(each) for each in saved if isinstance(each, Tensor))
    return storages
