"""A dry run of a model, which learns what each layer would run without compiling a kernel or changing the model."""

from __future__ import annotations

import contextvars
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from solvent.core import heuristic, workers
from solvent.core.choice import Choice
from solvent.core.find import summary
from solvent.core.options import CURRENT, Options, applied
from solvent.core.problem import Problem
from solvent.core.ranking import Knowledge, Ranked
from solvent.runtime import compiler
from solvent.runtime.device import Device

log = logging.getLogger("solvent")

_FEW_KERNELS = 6
"""Threads compile so many before other processes have started."""


@dataclass
class Call:
    layer: str
    operation: str
    refusal: str | None
    chosen: list[Ranked] = field(default_factory=list)
    hides_layout: bool = False


class Rehearsal:
    """Solvers without kernels stand in for the chosen ones, so the values are right, and so is control flow."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self.chosen: dict[tuple[Problem, Device], Ranked] = {}
        self.calls: list[Call] = []
        self.untraced: dict[str, str] = {}
        self._names = {id(module): name for name, module in model.named_modules()} if model is not None else {}
        self._layers, self._current = [""], Call("", "", None)
        self._choices: dict[tuple[Problem, Device, Options], Choice] = {}

    def select(self, problem: Problem, device: Device, settings: Options) -> Choice:
        if (choice := self._choices.get((problem, device, settings))) is None:
            knowledge = Knowledge(problem, device, settings)
            ranking = knowledge.ranking()
            plain = [ranked for ranked in ranking if not ranked.solution.variants(device)]
            choice = Choice([*plain, *ranking], device, settings, limit=knowledge.limit)
            self._choices[problem, device, settings] = choice
            choice.chosen, choice.is_final = ranking[0], False
            heuristic.note_use(ranking[0].solution, device)
        self.chosen[problem, device] = choice.chosen
        self._current.chosen.append(choice.chosen)
        self._current.hides_layout = settings.hides_layout
        return choice

    @contextmanager
    def inside(self, module: nn.Module) -> Iterator[None]:
        self._layers.append(self._names.get(id(module), self._layers[-1]))
        try:
            yield
        finally:
            self._layers.pop()

    def watched(self, function: Callable[..., Any], layer: str, refusal: str | None = None) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            self._current = call = Call(".".join(filter(None, (self._layers[-1], layer))), function.__name__, refusal)
            result = function(*args, **kwargs)
            self._current = Call("", "", None)
            if call.chosen or call.refusal:
                self.calls.append(call)
            return result

        return run

    def note_refusal(self, reason: str) -> None:
        self._current.refusal = reason

    def note_untraced(self, reason: str) -> None:
        self.untraced.setdefault(self._layers[-1], reason)

    def run(self, forward: Callable[[Callable[[Tensor], Tensor]], Any]) -> None:
        """`forward` must pass each tensor of the model's and each input through the function that it is given."""
        copies: dict[int, tuple[Tensor, Tensor]] = {}

        def swap(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
                if isinstance(tensor, nn.Parameter):
                    copy = nn.Parameter(copy, tensor.requires_grad)
                copies[id(tensor)] = tensor, copy if tensor.is_leaf else copy.clone()
            return copies[id(tensor)][1]

        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(gpus), applied(CURRENT.get()._replace(rehearsal=self)):
            results = [tensor for tensor in _tensors_in(forward(swap)) if tensor.requires_grad]
            if results and torch.is_grad_enabled():
                with torch._C._DisableAutocast(), torch.autograd.set_multithreading_enabled(False):
                    torch.autograd.backward(results, list(map(torch.zeros_like, results)))
        self._choices.clear()


def _tensors_in(result: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            yield leaf
        elif is_dataclass(leaf):
            yield from _tensors_in([getattr(leaf, each.name) for each in fields(leaf)])


def compile_ahead(run: Callable[[Any], Any]) -> None:
    """Compiles all kernels of a program and of its backward pass side by side. A failure only loses that gain."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return
    rehearsal = Rehearsal()
    try:
        _apart(lambda: rehearsal.run(run))
    except Exception as error:
        log.info("the dry run ended early: %s", summary(error))
    for device in {device for _, device in rehearsal.chosen}:
        solutions = [ranked.solution for (_, where), ranked in rehearsal.chosen.items() if where == device]
        missing = {v for solution in solutions for v in solution.variants(device) if not compiler.is_cached(v)}
        log.info("compiling %d kernels", len(missing))
        if len(missing) <= _FEW_KERNELS or compiler.usable_cores() <= 2:
            compiler.compile_together(missing)
        else:
            workers.compile_ahead([s for s in solutions if missing.intersection(s.variants(device))], device)


def _apart(action: Callable[[], None]) -> None:
    """Runs it on a thread that has this one's modes, but not its hooks, such as a checkpoint's."""
    modes: list[Any] = [torch.inference_mode(torch.is_inference_mode_enabled())]
    casting = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    modes += [torch.autocast(kind, torch.get_autocast_dtype(kind)) for kind in casting]
    stream, records = torch.cuda.current_stream() if torch.cuda.is_initialized() else None, torch.is_grad_enabled()

    def run() -> None:
        with ExitStack() as stack:
            for mode in (*modes, *([torch.cuda.device(stream.device), torch.cuda.stream(stream)] if stream else ())):
                stack.enter_context(mode)
            torch.set_grad_enabled(records)
            action()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(contextvars.copy_context().run, run).result()
