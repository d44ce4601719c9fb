"""Captures a module's `forward` with Dynamo, without touching what the user's own `torch.compile` depends on.

The frame callback here stands where `torch.compile` puts its own. It applies our settings only while it compiles, keeps
its own counts and size history, and compiles a private copy of `forward`. A frame that fails runs as written, and the
modules that it calls are then captured on their own.
"""

from __future__ import annotations

import collections
import logging
import os
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from traceback import FrameSummary
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame, pgo, trace_rules
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import ConvertFrameReturn
from torch.fx import GraphModule
from torch.nn.modules.module import _has_any_global_hook

from solvent.core.options import CURRENT
from solvent.errors import NotApplicableError
from solvent.pytorch import batch_norms
from solvent.pytorch.accelerate import Forward, forward_of, hooks_of, prepare_capture
from solvent.pytorch.captured import REPLAYS, CapturedGraph, Replays
from solvent.pytorch.dry_run import GraphBreak
from solvent.pytorch.dynamo_state import is_our_capture, own_state
from solvent.pytorch.progress import waiting
from solvent.runtime.precision import convolution_modes

log = logging.getLogger("solvent")

MAX_COMPILES = 8
"""Of one function, in one mode. Calls that match none of those run as written."""
_MAX_VARIANTS = 32
_HOOK = "a module has hooks"
_LEAVE = ConvertFrameReturn(apply_to_code=False)
"""Runs a frame as written, without marking its code for the user's own compiling."""
_MODULE: ContextVar[nn.Module] = ContextVar("solvent_module")
torch.compiler.allow_in_graph([batch_norms.synchronized_batch_norm, batch_norms.cumulative_batch_norm])


def inlined_call(module: Any, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What Dynamo traces for a module with hooks. They are never traced, so they run and see what they always do."""
    if is_our_capture():
        if forward.has_hooks:
            torch._dynamo.graph_break(msg=_HOOK)
        if batch_norms.needs_our_forward(module) and not any(hooks_of(module)):
            return batch_norms.forward(module, *args, **kwargs)
    return module._call_impl(*args, **kwargs)


class Captures:
    """All that has been captured of one module."""

    def __init__(self) -> None:
        self._variants: dict[Any, _Variant] = {}
        self._replays = Replays()
        self._hooks: list[tuple[Any, ...]] = []
        """The hook tables of each module at which a graph has been broken."""
        self._forwards: dict[type[nn.Module], Any] = {}
        """Dynamo does not notice that a class gets another `forward`."""

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        own = module.forward
        function = own.__func__ if type(own) is MethodType and own.__self__ is module else None
        key = (
            getattr(function, "__code__", None),
            function is nn.Sequential.forward and len(module._modules),
            module.training,
            torch.is_grad_enabled(),
            convolution_modes()[0],
            *[place for place, tables in enumerate(self._hooks) if not any(tables)],
            *[kind.forward for kind, known in self._forwards.items() if kind.forward is not known],
        )
        variant = self._variants.get(key)
        if variant is None and len(self._variants) < _MAX_VARIANTS:
            variant = self._variants[key] = _Variant(module, function, weakref.ref(self))
        if (
            variant is None
            or variant.source() is not (function or _call_forward)
            or (module._modules and _has_any_global_hook())
        ):
            return own(*args, **kwargs)
        tokens = _MODULE.set(module), REPLAYS.set(self._replays)
        eval_frame.set_eval_frame(variant)
        try:
            return variant.function(module, *args, **kwargs)
        finally:
            eval_frame.set_eval_frame(None)
            _MODULE.reset(tokens[0])
            REPLAYS.reset(tokens[1])
            if dry_run := CURRENT.get().dry_run:
                dry_run.note_breaks(variant.breaks)

    def watch(self, model: nn.Module) -> None:
        """Notes what the capture that is about to start depends on."""
        for module in prepare_capture(model):
            self._forwards.setdefault(type(module), type(module).forward)
            self._replays.is_sharded |= getattr(module, "_is_fsdp_managed_module", False)
            tables, forward = hooks_of(module), forward_of(module)
            if (
                module is not model
                and forward
                and forward.has_hooks
                and all(tables[0] is not t[0] for t in self._hooks)
            ):
                self._hooks.append(tables)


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
    if not isinstance(function, FunctionType) or trace_rules.check(function.__code__):
        function = _call_forward
    code = function.__code__.replace()
    private = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    private.__kwdefaults__ = function.__kwdefaults__
    return private


class _Variant:
    """Dynamo's frame callback for one module in one mode."""

    is_solvents = True

    def __init__(self, module: nn.Module, function: Any, owner: Callable[[], Captures | None]) -> None:
        self.function, self._owner = _private_function(module, function), owner
        self.source = weakref.ref(function or _call_forward)
        self.breaks: dict[GraphBreak, None] = {}
        # Dynamo tells cached frames apart by their back end, so each variant has an object of its own.
        self._torchdynamo_orig_backend = backend = _Backend()
        inner = convert_frame.convert_frame_assert(backend, one_graph=False)
        self._convert = convert_frame.catch_errors_wrapper(inner, Hooks())
        self._compiles: collections.Counter[CodeType] = collections.Counter()
        self._sizes: Any = collections.defaultdict(pgo.CodeState)

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> ConvertFrameReturn:
        code = frame.f_code
        if self._compiles[code] >= MAX_COMPILES:
            return _LEAVE
        if trace_rules.check(code):  # as Dynamo would find for anybody
            return ConvertFrameReturn()
        self._compiles[code] += 1
        module, failure = _MODULE.get(), None
        with (
            convert_frame.compile_lock,
            waiting(f"capturing {type(module).__name__}"),
            own_state(self._sizes) as reasons,
        ):
            try:
                if owner := self._owner():
                    owner.watch(module)
                result = self._convert(frame, cache_entry, frame_state)
            except Exception as error:  # if the fault is the model's, its own code will raise it
                failure = error
                self._note(_reason(error), getattr(error, "real_stack", None) or [], code)
                result = _LEAVE
                if not isinstance(error, torch._dynamo.exc.TorchRuntimeError):  # which other arguments may not meet
                    self._compiles[code] = MAX_COMPILES
            for each in reasons():
                self._note(each.reason, each.user_stack, code)
        if failure:
            is_ours = not isinstance(getattr(failure, "inner_exception", None), NotApplicableError | None)
            log.log(logging.WARNING if is_ours else logging.INFO, "%s runs as written: %s", code.co_qualname, failure)
            del failure  # its traceback holds this frame, and the model
        if result.guarded_code is None:
            if result is not _LEAVE:  # it has no tensors, or no operator
                self._compiles[code] = MAX_COMPILES
            return _LEAVE
        if self._compiles[code] == MAX_COMPILES:
            self._note("its attributes or arguments keep changing", [], code)
        # An entry that is tied to an object which no frame has does not count towards anybody's recompile limit.
        result.guarded_code.guard_manager.id_matched_objs["solvent"] = weakref.ref(_Variant)  # type: ignore[attr-defined]
        return result

    def _note(self, reason: str, stack: list[FrameSummary], code: CodeType) -> None:
        """Names the innermost line that is neither PyTorch's nor ours."""
        places = [(code.co_filename, code.co_firstlineno), *((each.filename, each.lineno or 0) for each in stack)]
        own = [place for place in places if not place[0].startswith(_LIBRARIES)]
        text = _HOOK if _HOOK in reason else reason.strip().partition("\n")[0]
        self.breaks[GraphBreak(*(own or places)[-1], text)] = None


_LIBRARIES = (*(f"{package.__path__[0]}{os.sep}" for package in (torch, sys.modules["solvent"])), "<")


def _reason(error: Exception) -> str:
    inner = getattr(error, "inner_exception", error)
    return str(inner) or type(inner).__name__


class _Backend:
    __name__ = "solvent.accelerate"

    def __call__(self, graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        return CapturedGraph(graph).run
