"""The `forward` that an accelerated module has in place of its class's."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from solvent.core.options import CURRENT
from solvent.errors import UsageError
from solvent.pytorch.modes import CompiledRouting, Routing
from solvent.pytorch.program import SUBSTITUTES, UNTRACED, Program, trace
from solvent.pytorch.recording import MISS
from solvent.pytorch.rehearsal import compile_ahead
from solvent.runtime.compiler import BEFORE_COMPILING

_MOST_PROGRAMS = 16
"""A module whose attributes or arguments keep changing runs as written from then on."""
_C = torch._C
_ROUTED_LAYERS = ("conv", "batchnorm", "instancenorm", "normalization", "pooling", "fold")


class Forward:
    def __init__(self, module: nn.Module, programs: list[Program] | None = None) -> None:
        self._module = weakref.ref(module)  # or a cycle would keep a deleted model's memory
        self._programs = [] if programs is None else programs

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self._module(),)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Libraries read its signature."""
        return self._own(self._alive())

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def _alive(self) -> nn.Module:
        if (module := self._module()) is None:
            raise UsageError("the accelerated module of this `forward` was deleted; keep it, or make a deep copy")
        return module

    def _own(self, module: nn.Module) -> Callable[..., Any]:
        return type(module).forward.__get__(module)  # type: ignore[no-any-return]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._alive()
        if is_dynamo_compiling():
            if _C._len_torch_function_stack():
                return type(module).forward(module, *args, **kwargs)
            with CompiledRouting():
                return type(module).forward(module, *args, **kwargs)
        if (depth := _C._len_torch_function_stack()) and type(_C._get_function_stack_at(depth - 1)) is Routing:
            outer = _C._pop_torch_function_stack()
            try:
                return self._enter(module, args, kwargs)
            finally:
                _C._push_on_torch_function_stack(outer)
        return self._enter(module, args, kwargs)

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _C._is_tracing() or _C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active():
            return self._own(module)(*args, **kwargs)  # whatever watches PyTorch's operators must see them
        if rehearsal := CURRENT.get().rehearsal:
            with rehearsal.inside(module):
                program = self._traced(module, args, kwargs)
                if program and not program.refusal:
                    calls = [
                        rehearsal.watched(call, *note) for call, note in zip(program.calls, program.notes, strict=True)
                    ]
                    return program.run(module, args, kwargs, calls, None)
                rehearsal.note_untraced(program.refusal if program else "it has a `forward` of its own")
                return self._as_written(module, args, kwargs)
        for program in self._programs:
            if (result := program.run(module, args, kwargs, program.calls, None)) is not MISS:
                break
        else:
            result = self._first_run(module, args, kwargs)
        return self._as_written(module, args, kwargs) if result is UNTRACED or result is MISS else result

    def _traced(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program | None:
        with _C.DisableTorchFunction():
            return trace(module, args, kwargs, Forward)

    def _first_run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(self._programs) >= _MOST_PROGRAMS or not (program := self._traced(module, args, kwargs)):
            return UNTRACED
        self._programs.insert(0, program)
        run = functools.partial(program.run, module, args, kwargs, program.calls)
        token = BEFORE_COMPILING.set(functools.partial(compile_ahead, run))
        try:
            return run(None)
        finally:
            BEFORE_COMPILING.reset(token)

    def _as_written(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        own = self._own(module)
        function: Any = getattr(own, "__func__", None)
        if function in SUBSTITUTES:
            own = SUBSTITUTES[function].__get__(module)
        elif _has_no_routes(function):  # a mode would keep attention from its fast path
            return own(*args, **kwargs)
        with Routing():
            return own(*args, **kwargs)

    def replica(self) -> nn.Module:
        """`nn.DataParallel` copies attributes as they are, but each replica needs a `forward` of its own."""
        module = self._alive()
        replica = type(module)._replicate_for_data_parallel(module)
        _install(replica, Forward(replica, self._programs))
        return replica  # type: ignore[no-any-return]


class _AroundOwn(Forward):
    """For a module that already had a `forward` of its own, which then runs as it is."""

    def __init__(self, module: nn.Module, own: Callable[..., Any]) -> None:
        super().__init__(module)
        self.own = own

    def __reduce__(self) -> tuple[Any, ...]:
        return _AroundOwn, (self._module(), None), {"own": self.own}

    def _own(self, module: nn.Module) -> Callable[..., Any]:
        return self.own

    def _traced(self, *_: Any) -> None:
        return None


def _has_no_routes(forward: Any) -> bool:
    home, _, name = str(getattr(forward, "__module__", "")).rpartition(".")
    return home == "torch.nn.modules" and name not in _ROUTED_LAYERS


def _install(module: nn.Module, forward: Forward) -> None:
    vars(module).update(forward=forward, _replicate_for_data_parallel=functools.partial(Forward.replica, forward))


def accelerate(model: nn.Module) -> nn.Module:
    """Makes the model run on Solvent, in place, and returns it. `restore` undoes that.

    Its convolutions, norms, pooling, fold and unfold go to Solvent, fused with their neighbours where that is safe.
    """
    for module in _modules(model):
        own, forward = vars(module).get("forward"), inspect.getattr_static(type(module), "forward")
        is_idle = _has_no_routes(forward) and not isinstance(module, nn.Sequential)
        if inspect.isfunction(forward) and not is_idle and not isinstance(own, Forward):
            _install(module, Forward(module) if own is None else _AroundOwn(module, own))
    return model


def restore(model: nn.Module) -> nn.Module:
    """Undoes `accelerate`, in place, and returns the model."""
    for module in _modules(model):
        if isinstance(forward := vars(module).get("forward"), Forward):
            del vars(module)["forward"], vars(module)["_replicate_for_data_parallel"]
            if isinstance(forward, _AroundOwn):
                vars(module)["forward"] = forward.own
    return model


def is_accelerated(model: nn.Module) -> bool:
    return any(isinstance(vars(module).get("forward"), Forward) for module in _modules(model))


def _modules(model: Any) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise UsageError("model is TorchScript, whose calls Solvent cannot reach; accelerate the Python model")
    # torch.compile's wrapper passes attributes on to the module inside, which is listed too.
    return [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule) and "_orig_mod" not in m._modules]
