"""Captures a module's `forward` with Dynamo, without touching what the user's own `torch.compile` depends on.

The frame callback here stands where `torch.compile` puts its own. It applies our settings only while it compiles, keeps
its own counts and size history, and compiles a private copy of `forward`. A frame that fails runs as written, and the
modules that it calls are then captured on their own.
"""

from __future__ import annotations

import collections
import logging
import os
import re
import sys
import weakref
from collections.abc import Callable
from traceback import FrameSummary
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from solvent.core.dispatch.selection import DRY_RUN, dry_running
from solvent.errors import NotApplicableError
from solvent.pytorch import batch_norms
from solvent.pytorch.capture.captured import RUNNING, CapturedGraph, Replays
from solvent.pytorch.dry_run import GraphBreak
from solvent.pytorch.passes.effects import example, is_call
from solvent.pytorch.progress import waiting
from solvent.runtime.precision import convolution_modes
from solvent.runtime.torch_internals import (
    BACKWARD_HOOK_TABLES,
    CALL_WITH_HOOKS,
    KEYWORD_HOOK_FLAGS,
    children_of,
    dynamo,
    forward_hooks_of,
    has_global_hooks,
    hooks_of,
    is_fsdp_managed,
    saved_tensor_hooks,
    set_eval_frame,
)
from solvent.runtime.torch_internals.dynamo_state import is_our_capture, own_state

log = logging.getLogger("solvent")

MAX_COMPILES = 8
"""How often one function is compiled in one mode. Calls that match none of those compilations run as written."""
_MAX_VARIANTS = 16
_BREAK_PREFIX = "Solvent ends the graph: "
_RUN_AS_WRITTEN = dynamo.FrameResult(apply_to_code=False)
"""Runs a frame as written, without marking its code for the user's own compiling."""
torch.compiler.allow_in_graph([batch_norms.synchronized_batch_norm, batch_norms.cumulative_batch_norm])


def inlined_call(module: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What Dynamo traces for a module with this `accelerate.Forward`. Hooks end the graph, and run as written."""
    if is_our_capture():
        if forward.break_reason:
            dynamo.graph_break(msg=f"{_BREAK_PREFIX}{forward.break_reason};")
        if batch_norms.needs_our_forward(module) and not any(hooks_of(module)):
            return batch_norms.forward(module, *args, **kwargs)
    return getattr(module, CALL_WITH_HOOKS)(*args, **kwargs)


class Captures:
    """All that has been captured of one module.

    `prepare` readies that module before each capture, and returns the submodules whose hooks will end a graph.
    """

    def __init__(self, prepare: Callable[[nn.Module], list[nn.Module]]) -> None:
        self._prepare = prepare
        self._variants: dict[Any, _Variant] = {}
        self._replays = Replays()
        self._hooks: dict[int, tuple[Any, ...]] = {}
        """The hook tables of each module at which a graph has been broken."""
        self._methods: dict[tuple[type, str], Any] = {}
        """The methods that have been traced, by class and name. Dynamo does not notice that a class gets another."""

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        own = module.forward
        function = own.__func__ if type(own) is MethodType and own.__self__ is module else None
        is_checkpointed = saved_tensor_hooks() is not None
        key = (
            function,
            function is nn.Sequential.forward and len(children_of(module)),
            module.training,
            torch.is_grad_enabled(),
            is_checkpointed,
            convolution_modes()[0],
            *[name for name, tables in self._hooks.items() if not any(tables)],
            *[now for (kind, name), known in self._methods.items() if (now := getattr(kind, name, None)) is not known],
        )
        variant = self._variants.get(key)
        if variant is None and len(self._variants) < _MAX_VARIANTS:
            variant = self._variants[key] = _Variant(module, function, weakref.ref(self), is_checkpointed)
        if variant is None or (children_of(module) and has_global_hooks()):
            return own(*args, **kwargs)
        token = RUNNING.set((*RUNNING.get(), (module, self._replays)))
        set_eval_frame(variant)
        try:
            return variant.function(module, *args, **kwargs)
        finally:
            set_eval_frame(None)
            RUNNING.reset(token)
            if dry_run := DRY_RUN.get():
                dry_run.note_breaks(variant.breaks)

    def watch_modules(self, model: nn.Module) -> None:
        """Notes what the capture that is about to start depends on."""
        self._replays.is_sharded |= any(map(is_fsdp_managed, model.modules()))
        for module in self._prepare(model):
            self._hooks.setdefault(id(forward_hooks_of(module)), hooks_of(module))

    def watch_methods(self, model: nn.Module, traced: set[CodeType]) -> None:
        for kind in {type(module) for module in model.modules()}:
            for name, method in (item for base in kind.__mro__ for item in vars(base).items()):
                if isinstance(method, FunctionType) and (name == "forward" or method.__code__ in traced):
                    self._methods.setdefault((kind, name), getattr(kind, name))


def _call_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


def _private_function(module: nn.Module, function: Any) -> FunctionType:
    """A copy of `forward`. Dynamo keeps what it compiles on the code object, so that is then ours and dies with us."""
    if function is nn.Sequential.forward:  # Dynamo cannot resume inside a loop, so one hook would cost it all
        steps = [f"    input = layers[{place}](input)" for place in range(len(list(module)))]  # type: ignore[call-overload]
        lines = "def forward(self, input):", "    layers = tuple(self)", *steps, "    return input"
        exec(compile("\n".join(lines), "<nn.Sequential>", "exec"), scope := {"__name__": __name__})
        return scope["forward"]  # type: ignore[return-value]
    if function is type(module).forward and batch_norms.needs_our_forward(module):
        function = batch_norms.forward
    if not isinstance(function, FunctionType) or dynamo.is_skipped(function.__code__):
        function = _call_forward
    code = function.__code__.replace()
    private = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    private.__kwdefaults__ = function.__kwdefaults__
    return private


class _Variant(dynamo.FrameCallback):
    """Dynamo's frame callback for one module in one mode."""

    is_solvents = True

    def __init__(self, module: nn.Module, function: Any, owner: Callable[[], Any], is_checkpointed: bool) -> None:
        self.function, self._owner = _private_function(module, function), owner
        self._older: dict[CodeType, list[dynamo.FrameGuards]] = collections.defaultdict(list)
        """Under a checkpoint, the guards of each function's earlier compilations."""
        self._is_checkpointed = is_checkpointed
        self.breaks: dict[GraphBreak, None] = {}
        # Dynamo tells cached frames apart by their back end, so each variant has an object of its own.
        self._backend = _Backend()
        super().__init__(self._backend)
        weakref.finalize(self, _forget, self._backend, self.function.__code__).atexit = False
        self._compiles: collections.Counter[CodeType] = collections.Counter()
        self._sizes: Any = collections.defaultdict(dynamo.SizeHistory)

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> dynamo.FrameResult:
        code = frame.f_code
        if self._compiles[code] >= MAX_COMPILES:
            return _RUN_AS_WRITTEN
        if dynamo.is_skipped(code):  # Dynamo skips this code for every backend
            return dynamo.FrameResult()
        self._compiles[code] += 1
        (module, _), failure = RUNNING.get()[-1], None
        with (
            dynamo.COMPILE_LOCK,
            waiting(f"capturing {type(module).__name__}"),
            own_state(self._sizes) as reasons,
            dry_running(None),  # Dynamo's own fake calls have symbolic sizes, for which nothing can be selected
        ):
            try:
                self._owner().watch_modules(module)
                result = self.convert(frame, cache_entry, frame_state)
                self._owner().watch_methods(module, self._backend.traced)
            except Exception as error:  # if the fault is the model's, its own code will raise it
                failure = error
                self._note(_reason(error), dynamo.user_stack_of(error), code)
                result = _RUN_AS_WRITTEN
                if not isinstance(error, dynamo.OperatorError):  # which other arguments may not meet
                    self._compiles[code] = MAX_COMPILES
            for each in reasons():
                self._note(each.reason, each.user_stack, code)
        if failure:
            is_ours = not isinstance(dynamo.cause_of(failure), NotApplicableError | None)
            log.log(logging.WARNING if is_ours else logging.INFO, "%s runs as written: %s", code.co_qualname, failure)
            del failure  # its traceback holds this frame, and the model
        if result.guarded_code is None:
            if result is not _RUN_AS_WRITTEN:  # it has no tensors, or no operator
                self._compiles[code] = MAX_COMPILES
            return _RUN_AS_WRITTEN
        if self._compiles[code] == MAX_COMPILES:
            self._note("its attributes or arguments keep changing", [], code)
        guards = dynamo.FrameGuards(result)
        if self._is_checkpointed:
            # A checkpoint's second run must save what its first did, so a later graph must not take over a call.
            guards.yield_to(self._older[code])
            self._older[code].append(guards)
        guards.exempt_from_recompile_limit()
        return result

    def _note(self, reason: str, stack: list[FrameSummary], code: CodeType) -> None:
        """Records a graph break at the innermost line that is neither PyTorch's nor Solvent's."""
        places = [(code.co_filename, code.co_firstlineno), *((each.filename, each.lineno or 0) for each in stack)]
        own = [place for place in places if not place[0].startswith(_LIBRARIES)]
        text = ours[1] if (ours := re.search(f"{_BREAK_PREFIX}(.*?);", reason)) else reason.strip().partition("\n")[0]
        self.breaks[GraphBreak(*(own or places)[-1], text)] = None


_LIBRARIES = (*(f"{package.__path__[0]}{os.sep}" for package in (torch, sys.modules["solvent"])), "<")


def _reason(error: Exception) -> str:
    inner = dynamo.cause_of(error) or error
    return str(inner) or type(inner).__name__


def _forget(backend: _Backend, code: CodeType) -> None:
    backend.graphs.clear()
    dynamo.forget_compiled(code)


def _drop_redundant_guards(graph: GraphModule) -> None:
    """Checking a small model takes the host longer than running it, and a quarter of the checks cannot matter.

    A hook with keyword arguments is also in the plain table, and backward hooks do nothing while gradients are off.
    """
    redundant = list(KEYWORD_HOOK_FLAGS)
    results = (example(node) for node in graph.graph.nodes if is_call(node))
    if not (torch.is_grad_enabled() or any(getattr(each, "requires_grad", False) for each in results)):
        redundant += BACKWARD_HOOK_TABLES
    dynamo.drop_guards(redundant)


class _Backend:
    """Dynamo keeps what it is given for good, so it gets only weak references to the graphs."""

    __name__ = "solvent.accelerate"

    def __init__(self) -> None:
        self.graphs: list[CapturedGraph] = []
        self.traced: set[CodeType] = set()

    def __call__(self, graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self.graphs.append(CapturedGraph(graph))
        _drop_redundant_guards(graph)
        self.traced.update(dynamo.traced_code())
        latest: Any = weakref.ref(self.graphs[-1])
        return lambda *given: latest().run(*given)
