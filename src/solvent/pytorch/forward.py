"""The `forward` that an accelerated module has in place of its class's."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from solvent.core.options import CURRENT
from solvent.errors import UsageError
from solvent.pytorch.modes import Routing, is_routing
from solvent.pytorch.program import SUBSTITUTES, UNTRACED, Program, trace
from solvent.pytorch.recording import MISS
from solvent.pytorch.rehearsal import Rehearsal, compile_ahead
from solvent.runtime.compiler import BEFORE_COMPILING

_MOST_PROGRAMS = 8
"""In each mode. A module whose attributes or arguments keep changing runs as written from then on."""
_MODULE_CALL = nn.Module.__call__
_C = torch._C
_ROUTED_LAYERS = ("conv", "batchnorm", "instancenorm", "normalization", "pooling", "fold")


class Forward:
    def __init__(self, module: nn.Module, programs: dict[Any, list[Program]] | None = None) -> None:
        self._module = weakref.ref(module)  # or a cycle would keep a deleted model's memory
        self._programs = {} if programs is None else programs

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(module := self._module(), torch.fx.GraphModule):  # its copy is built from its attributes
            return type(None), ()
        return _forward_of, (module,)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__code__", "__name__", "__qualname__", "__self__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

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

    def _compiled(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._alive()
        if is_dynamo_compiling():
            if is_routing():
                return self._compiled(module, *args, **kwargs)
            with Routing():
                return self._compiled(module, *args, **kwargs)
        if (depth := _C._len_torch_function_stack()) and type(_C._get_function_stack_at(depth - 1)) is Routing:
            outer = _C._pop_torch_function_stack()
            try:
                return self._enter(module, args, kwargs)
            finally:
                _C._push_on_torch_function_stack(outer)
        return self._enter(module, args, kwargs)

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_watched():
            return self._own(module)(*args, **kwargs)
        programs = self._programs.setdefault((module.training, torch.is_grad_enabled()), [])
        if rehearsal := CURRENT.get().rehearsal:
            with rehearsal.inside(module):
                return self._rehearse(rehearsal, programs, module, args, kwargs)
        for program in programs:
            if (result := program.run(module, args, kwargs, program.calls, None)) is not MISS:
                break
        else:
            result = self._first_run(programs, module, args, kwargs)
        return self._as_written(module, args, kwargs) if result is UNTRACED or result is MISS else result

    def _traced(self, programs: list[Program], *call: Any) -> Program | str:
        """Or why there is no trace."""
        if len(programs) >= _MOST_PROGRAMS:
            return "its attributes or arguments keep changing"
        with _C.DisableTorchFunction():
            return trace(*call, is_own_forward=_stands_for_class)  # type: ignore[misc]

    def _first_run(self, programs: list[Program], *call: Any) -> Any:
        if isinstance(program := self._traced(programs, *call), str):
            return UNTRACED
        programs.insert(0, program)
        run = functools.partial(program.run, *call, program.calls)
        token = BEFORE_COMPILING.set(functools.partial(compile_ahead, run))
        try:
            return run(None)
        finally:
            BEFORE_COMPILING.reset(token)

    def _rehearse(self, rehearsal: Rehearsal, programs: list[Program], *call: Any) -> Any:
        program = next((p for p in programs if p.run(*call, None, None) is True), None) or self._traced(programs, *call)
        if isinstance(program, Program) and not program.refusal:
            calls = [rehearsal.watched(each, *note) for each, note in zip(program.calls, program.notes, strict=True)]
            return program.run(*call, calls, None)
        rehearsal.note_untraced(program if isinstance(program, str) else str(program.refusal))
        return self._as_written(*call)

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
        _install(replica, _forward_of(replica, self._programs))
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

    def _compiled(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.own(*args, **kwargs)

    def _traced(self, *_: Any) -> str:
        return "it has a `forward` of its own"


_KINDS: weakref.WeakKeyDictionary[type, type[Forward]] = weakref.WeakKeyDictionary()


def _forward_of(module: nn.Module, programs: dict[Any, list[Program]] | None = None) -> Forward:
    """Each class of module gets its own copy of the code, as torch.compile compiles one code object only 8 times."""
    if type(module) not in _KINDS:
        names = "__call__", "_compiled"
        copies = {name: FunctionType(getattr(Forward, name).__code__.replace(), globals()) for name in names}
        _KINDS[type(module)] = type("Forward", (Forward,), copies)
    return _KINDS[type(module)](module, programs)


def _stands_for_class(forward: Any) -> bool:
    return isinstance(forward, Forward) and not isinstance(forward, _AroundOwn)


def _is_watched() -> bool:
    """Whatever records or transforms PyTorch's operators must see them. torch.fx replaces a module's call."""
    return bool(
        _C._is_tracing()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or nn.Module.__call__ is not _MODULE_CALL
    )


def _has_no_routes(forward: Any) -> bool:
    home, _, name = str(getattr(forward, "__module__", "")).rpartition(".")
    return home == "torch.nn.modules" and name not in _ROUTED_LAYERS


def _install(module: nn.Module, forward: Forward) -> None:
    vars(module).update(forward=forward, _replicate_for_data_parallel=functools.partial(Forward.replica, forward))


def accelerate(model: nn.Module) -> nn.Module:
    """Makes the model run on Solvent, in place, and returns it. `restore` undoes that.

    Its convolutions, norms, pooling, fold and unfold go to Solvent, fused with their neighbours where that is safe.
    """
    for module in modules_of(model):
        own, forward = vars(module).get("forward"), inspect.getattr_static(type(module), "forward")
        is_idle = _has_no_routes(forward) and not isinstance(module, nn.Sequential)
        if inspect.isfunction(forward) and not is_idle and not isinstance(own, Forward):
            _install(module, _forward_of(module) if own is None else _AroundOwn(module, own))
    return model


def restore(model: nn.Module) -> nn.Module:
    """Undoes `accelerate`, in place, and returns the model."""
    for module in modules_of(model):
        attributes = vars(module)
        if getattr(attributes.get("_replicate_for_data_parallel"), "func", None) is Forward.replica:
            del attributes["_replicate_for_data_parallel"]
        if isinstance(forward := attributes.get("forward"), _AroundOwn):
            attributes["forward"] = forward.own
        elif isinstance(forward, Forward):
            del attributes["forward"]
    return model


def modules_of(model: Any) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise UsageError("model is TorchScript, whose calls Solvent cannot reach; accelerate the Python model")
    # torch.compile's wrapper passes attributes on to the module inside, which is listed too.
    return [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule) and "_orig_mod" not in m._modules]
