"""Learns what each layer of a graph would run, forward and backward, on fake tensors. It compiles no kernel."""

from __future__ import annotations

import contextvars
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Interpreter, Node

from solvent.core.dispatch.choice import Choice
from solvent.core.dispatch.selection import dry_running
from solvent.core.heuristics import heuristic
from solvent.core.heuristics.ranking import Ranked, Ranker
from solvent.core.measure.find import summary
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.errors import SolventError
from solvent.ops.weights.autograd import prepare_weights
from solvent.pytorch.modes import Modes
from solvent.pytorch.passes.conversions import GradientLayout, Layout
from solvent.pytorch.passes.effects import effects, is_call
from solvent.pytorch.passes.fused_ops import FusedOp
from solvent.pytorch.passes.patterns.folded_norm import gains_and_offsets, scale_bias, scale_filters
from solvent.pytorch.passes.patterns.frozen_norm import as_frozen_norm
from solvent.pytorch.passes.routing import ROUTES
from solvent.runtime.device import Device
from solvent.runtime.torch_internals import ConvNd, FakeTensorMode, no_autocast, tree_leaves

log = logging.getLogger("solvent")


class GraphBreak(NamedTuple):
    file: str
    line: int
    reason: str


@dataclass
class Call:
    """One call of the forward pass, with the solutions chosen for its problems, forward and backward."""

    layer: str
    operation: str
    channels_last: bool = False
    """Whether the layout pass has moved the call to channels last."""
    refusal: str | None = None
    chosen: list[Ranked] = field(default_factory=list)

    @property
    def is_convolution(self) -> bool:
        return any(name.startswith("conv") for name in self.operation.split(" + "))


class _StandIn(Choice):
    """A choice that builds nothing until real tensors need it. Building may compile, or select a solver's parts."""

    def __init__(self, chosen: Ranked, build: Callable[[], Choice]) -> None:
        self.chosen, self.cacheable, self._built = chosen, False, functools.cache(build)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._built(), name)


class DryRun:
    """Answers in place of `select` inside `dry_running`. On real tensors, solvers without kernels stand in."""

    def __init__(self, names: Mapping[int, str] | None = None) -> None:
        """`names` maps each module's id to its name in the model."""
        self.chosen: dict[tuple[Problem, Device], Ranked] = {}
        self.calls: list[Call] = []
        self.breaks: dict[GraphBreak, None] = {}
        self.untraced: dict[str, str] = {}
        self._names, self._layers, self._current = names or {}, [""], Call("", "")
        self._choices: dict[tuple[Problem, Device, Options], Choice] = {}

    def select(self, problem: Problem, device: Device, settings: Options) -> Choice:
        if (choice := self._choices.get((problem, device, settings))) is None:
            ranker = Ranker(problem, device, settings)
            ranking = ranker.ranking()
            plain = [ranked for ranked in ranking if not ranked.solution.specializations(device)]
            build = functools.partial(Choice, [*plain, *ranking], device, settings, limit=ranker.limit)
            choice = self._choices[problem, device, settings] = _StandIn(ranking[0], build)
            heuristic.note_use(ranking[0].solution, device)
        self.chosen[problem, device] = choice.chosen
        self._current.chosen.append(choice.chosen)
        for part in choice.chosen.solution.solver.parts(problem):
            self.select(part, device, settings)
        return choice

    def select_again(self) -> None:
        """Chooses anew for each problem met so far, by the present records, without running the graph."""
        selections, self._choices = list(self._choices), {}
        for problem, device, settings in selections:
            self.select(problem, device, settings)

    def note_refusal(self, reason: str) -> None:
        self._current.refusal = reason

    def note_breaks(self, breaks: Iterable[GraphBreak]) -> None:
        for each in breaks:
            self.breaks[each] = None
            self.untraced.setdefault(self._layers[-1], each.reason)

    @contextmanager
    def inside(self, module: nn.Module) -> Iterator[None]:
        self._layers.append(self._names.get(id(module), self._layers[-1]))
        known = len(self.calls)
        try:
            yield
            if isinstance(module, ConvNd) and not any(call.is_convolution for call in self.calls[known:]):
                operation = f"conv{'_transpose' * module.transposed}{len(module.kernel_size)}d"
                self.calls.append(Call(self._layers[-1], operation, refusal="it runs as written"))
        finally:
            self._layers.pop()

    @contextmanager
    def calling(self, function: Any, module_id: int = 0, computes: bool = True) -> Iterator[None]:
        """Attributes the block's selections and refusals to one call, of a function or of the method with this name."""
        call = Call(self._names.get(module_id, self._layers[-1]), getattr(function, "__name__", function))
        if isinstance(function, FusedOp):
            call.operation, call.channels_last = function.name, function.channels_last
        self._current = call
        yield
        self._current = Call("", "")
        if function in ROUTES:
            call.refusal = "its graph has a tensor subclass"
        if call.chosen or call.refusal or computes:
            self.calls.append(call)

    def visit(self, graph: GraphModule, inputs: Sequence[Any]) -> None:
        self.run(_Visitor(graph, self).run, inputs, Modes.current())

    def visit_call(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        def run(*given: Any) -> Any:
            with self.calling(function):
                return function(*given)

        self.run(run, inputs, Modes.current())

    def run(self, function: Callable[..., Any], inputs: Sequence[Any], modes: Modes) -> None:
        """Runs forward and backward on fake tensors, in a new thread, which has none of this one's autograd hooks."""

        from torch.fx.experimental.symbolic_shapes import ShapeEnv  # it lets `item` pass, and is slow to import

        numbers = list(map(_integer_in, inputs))

        def run() -> None:
            if gpus := [each.device for each in inputs if isinstance(each, Tensor) and each.is_cuda]:
                torch.cuda.set_device(gpus[0])
            with (
                modes.entered(),
                dry_running(self),
                FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()),
            ):
                results = tree_leaves(function(*map(_fake, inputs, numbers)))
                if results := [each for each in results if isinstance(each, Tensor) and each.requires_grad]:
                    _run_backward(results)

        # A CUDA build without a GPU keeps a device guard of the first thread that enters the mode, and crashes once
        # that thread has ended. So this one goes first.
        with FakeTensorMode():
            pass
        with ThreadPoolExecutor(1) as thread:
            thread.submit(contextvars.copy_context().run, run).result()


def _run_backward(results: list[Tensor]) -> None:
    """Runs the backward pass as far as it goes. A model may be of use though that fails, or needs real values."""
    try:
        with no_autocast():
            torch.autograd.backward(results, list(map(torch.empty_like, results)))
    except SolventError:
        raise
    except RuntimeError as error:
        log.info("the dry run of a backward pass ended early: %s", summary(error))


def _integer_in(value: Any) -> int | None:
    """The value of a tensor that may be used as a size, as EnCodec's padding is."""
    is_size = isinstance(value, Tensor) and value.dtype == torch.int64 and value.dim() == 0 and not value.is_meta
    return int(value) if is_size else None


def _fake(value: Any, number: int | None) -> Any:
    if not isinstance(value, Tensor):
        return value
    if number is not None:  # a fake tensor that is made of one number knows its value
        return torch.tensor(number, device=value.device)
    fake = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    fake.requires_grad_(value.requires_grad)
    return fake if value.is_leaf else fake.clone()


_FOR_WEIGHTS = prepare_weights, gains_and_offsets, scale_filters, scale_bias, as_frozen_norm
"""Calls that the passes add on behalf of layers. The report lists only the layers."""


class _Visitor(Interpreter):
    def __init__(self, graph: GraphModule, dry_run: DryRun) -> None:
        super().__init__(graph)
        self._dry_run, self.extra_traceback = dry_run, False

    def run_node(self, node: Node) -> Any:
        if not is_call(node) or isinstance(node.target, Layout | GradientLayout) or node.target in _FOR_WEIGHTS:
            return super().run_node(node)
        # Dynamo's keys are the modules' ids, followed by a count if one is called again.
        key = next(reversed(node.meta.get("nn_module_stack") or [""])).partition("@")[0]
        args, _ = self.fetch_args_kwargs_from_env(node)
        if args and isinstance(args[0], GraphModule):  # a checkpoint
            return _Visitor(args[0], self._dry_run).run(*args[2:])
        computes = not all(each.is_view for each in effects(node).operators)
        with self._dry_run.calling(node.target, int(key) if key.isdecimal() else 0, computes):
            return super().run_node(node)
