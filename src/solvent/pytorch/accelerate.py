"""`accelerate` and `restore`, and the path from a module's call to its captured `forward`.

A module's class and its `forward` are left alone, since other libraries wrap and rebind those. The call is
redirected instead, as `nn.Module.compile` does it.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from solvent.core.calls import CALLS
from solvent.core.dispatch.selection import DRY_RUN
from solvent.core.options import CURRENT
from solvent.errors import UsageError
from solvent.pytorch import recurrent
from solvent.pytorch.batch_norms import needs_our_forward
from solvent.pytorch.cpu_layers import cpu_forward, depends_on_input
from solvent.pytorch.passes.routing import cpu_gains_from_graphs
from solvent.runtime.torch_internals import (
    CALL_OVERRIDE,
    CALL_WITH_HOOKS,
    COMPILED_CHILD,
    DeviceContext,
    are_transforms_active,
    call_with_hooks_around,
    children_of,
    dispatch_mode_count,
    forward_ad_level,
    forward_hook_flags_of,
    function_mode_at,
    function_mode_count,
    hooks_of,
    is_any_autocast_enabled,
    is_jit_tracing,
    set_eval_frame,
    skip_own_frame,
)

if TYPE_CHECKING:
    from solvent.pytorch.capture.frames import Captures

M = TypeVar("M")
_FORWARD = "_solvent_forward"
_HAS_HOOKS = "a module has hooks"
_SEEN_BY_DYNAMO = "solvent"
"""A key among a module's hook flags. No hook has it, but Dynamo then traces the whole call, not just `forward`."""
_MODULE_CALL, _PLAIN_CALL = nn.Module.__call__, getattr(nn.Module, CALL_WITH_HOOKS)
_ROUTED_LAYERS = ("conv", "batchnorm", "instancenorm", "normalization", "pooling", "fold")
_call_with_hooks = call_with_hooks_around(_FORWARD)


class Forward:
    """Runs one module's `forward` on Solvent."""

    def __init__(self, module: nn.Module, captures: Captures | None = None) -> None:
        self.module = weakref.ref(module)  # or a cycle would keep a deleted model's memory
        self.captures = captures
        self.break_reason: str | None = None
        """Why a graph must not go on into the module, as the latest capture of one above it found."""
        self.gains_nothing = _gains_nothing(module)
        self.left_to_pytorch: tuple[Any, ...] | None = None
        """The modes of the latest call on the CPU that had nothing to gain."""
        self.left_input: tuple[Any, ...] | None = None
        """The `_kind_of_input` of that call, or None if no input could have gained."""

    def __reduce__(self) -> tuple[Any, ...]:
        module = self.module()
        if module is None or isinstance(module, torch.fx.GraphModule):  # whose copy is built from its attributes
            return type(None), ()
        return install, (module,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if isinstance(module, nn.RNNBase):
            return recurrent.routed(module.forward, args, kwargs)
        if not (_is_on_gpu(module, args) or cpu_gains_from_graphs()):
            own = module.forward
            if routed := cpu_forward(own, args):
                return routed(own.__self__, *args, **kwargs)
            if args and type(args[0]) is Tensor and not DRY_RUN.get():
                self.left_input = (_kind_of_input(args[0]) or (None,)) if depends_on_input(own) else None
                self.left_to_pytorch = module.training, CURRENT.get(), CALLS.generation
            return own(*args, **kwargs)
        if self.captures is None:
            self.captures = _new_captures()
        return self.captures.run(module, args, kwargs)


def _new_captures() -> Captures:
    from solvent.pytorch.capture.frames import Captures  # it imports Dynamo, which takes seconds

    return Captures(_prepare_capture)


def _kind_of_input(x: Tensor) -> tuple[Any, ...] | None:
    """The properties of an input that decide whether a layer on the CPU stays with PyTorch."""
    if x.layout is not torch.strided or x.is_nested:
        return None
    return x.shape, x.stride(), x.dtype, is_any_autocast_enabled()


def _call(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        from solvent.pytorch.capture import frames

        return frames.inlined_call(forward.module(), forward, args, kwargs)
    caller = sys._getframe(1)
    module: Any = caller.f_locals["self"] if caller.f_code is _MODULE_CALL.__code__ else forward.module()
    if (
        forward.left_to_pytorch
        and args
        and type(x := args[0]) is Tensor
        and x.is_cpu
        and forward.left_to_pytorch == (module.training, CURRENT.get(), CALLS.generation)
        and (forward.left_input is None or forward.left_input == _kind_of_input(x))
    ):
        return getattr(module, CALL_WITH_HOOKS)(*args, **kwargs)
    dynamo = set_eval_frame(None)
    try:
        if forward.module() is not module:  # a copy of its attributes, such as one of DataParallel's replicas
            forward = _adopt(module, forward)
        is_compiled = dynamo is not None and not hasattr(dynamo, "is_solvents")
        if not (is_compiled or forward.gains_nothing or _is_intercepted()):
            if dry_run := DRY_RUN.get():
                with dry_run.inside(module):
                    return _call_with_hooks(module, *args, **kwargs)
            return _call_with_hooks(module, *args, **kwargs)
        if is_compiled:
            set_eval_frame(dynamo)
            if of_class := getattr(type(module), CALL_OVERRIDE):  # by which the backend routes recurrent modules
                return of_class(module, *args, **kwargs)
        return getattr(module, CALL_WITH_HOOKS)(*args, **kwargs)
    finally:
        set_eval_frame(dynamo)


skip_own_frame(_call)
skip_own_frame(_kind_of_input)


def _is_intercepted() -> bool:
    """Whether a tracer, mode or transform is active, which must see PyTorch's operators. torch.fx patches the call."""
    if function_mode_count():
        modes = map(function_mode_at, range(function_mode_count()))
        if not all(isinstance(mode, DeviceContext) for mode in modes):
            return True
    return bool(
        is_jit_tracing()
        or dispatch_mode_count()
        or are_transforms_active()
        or forward_ad_level() >= 0
        or nn.Module.__call__ is not _MODULE_CALL
    )


def _is_on_gpu(module: nn.Module, args: tuple[Any, ...]) -> bool:
    if not torch.cuda.is_initialized():
        return False
    if args and isinstance(args[0], Tensor) and args[0].is_cuda:
        return True
    return getattr(next(itertools.chain(module.parameters(), module.buffers()), None), "is_cuda", False)


def _gains_nothing(module: nn.Module) -> bool:
    """Whether a capture that starts there could gain nothing, as for PyTorch's activations and parallel wrappers."""
    forward = getattr(type(module), "forward", None)
    home = str(getattr(forward, "__module__", ""))
    has_own_call = getattr(type(module), CALL_WITH_HOOKS) is not _PLAIN_CALL
    if has_own_call or home.startswith(("torch.nn.parallel", "torch.distributed")):
        return True
    if isinstance(module, nn.RNNBase):
        return False
    package, _, name = home.rpartition(".")
    return package == "torch.nn.modules" and name not in _ROUTED_LAYERS and forward is not nn.Sequential.forward


def install(module: nn.Module, captures: Captures | None = None) -> Forward:
    """Sends the module's calls to Solvent. Pickles name this function, and pass a module without attributes."""
    forward = Forward(module, captures)
    vars(module).update({_FORWARD: forward, CALL_OVERRIDE: functools.partial(_call, forward)})
    return forward


def _adopt(module: nn.Module, forward: Forward) -> Forward:
    """Installs a `Forward` in a shallow copy. A replica lives for one step, so it shares the original's captures."""
    if forward.captures is None and _is_on_gpu(module, ()):
        forward.captures = _new_captures()
    return install(module, forward.captures)


def forward_of(module: nn.Module) -> Forward | None:
    """The module's `Forward`, or None unless its own calls go to Solvent."""
    call = vars(module).get(CALL_OVERRIDE)
    is_ours = isinstance(call, functools.partial) and call.func is _call and call.args[0].module() is module
    return call.args[0] if is_ours else None  # type: ignore[union-attr]


def _is_compiled(module: nn.Module) -> bool:
    """Whether `nn.Module.compile` has compiled the module, which Solvent then leaves alone."""
    call = vars(module).get(CALL_OVERRIDE)
    return call is not None and getattr(call, "func", None) is not _call


def _prepare_capture(model: nn.Module) -> list[nn.Module]:
    """Lets Dynamo meet `_call` in each module that ends a graph or gets our `forward`.

    Returns the submodules that end a graph because they have hooks.
    """
    modules, compiled = modules_of(model), {id(children_of(each).get(COMPILED_CHILD)) for each in model.modules()}
    for module in modules:
        reason = "a module is compiled by torch.compile" if id(module) in compiled else _break_reason(module)
        if not _is_compiled(module) and (reason or CALL_OVERRIDE in vars(module) or not _gains_nothing(module)):
            (forward_of(module) or install(module)).break_reason = reason
        if (reason and reason != _HAS_HOOKS) or _is_compiled(module) or needs_our_forward(module):
            forward_hook_flags_of(module)[_SEEN_BY_DYNAMO] = False
    return [m for m in modules if m is not model and (forward := forward_of(m)) and forward.break_reason == _HAS_HOOKS]


def _break_reason(module: nn.Module) -> str | None:
    if any(hooks_of(module)) and not _has_only_pytorchs_hooks(module):
        return _HAS_HOOKS
    if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor and not module.training:
        return "a TransformerEncoder may drop its padding, which Dynamo would keep"
    return None


def _has_only_pytorchs_hooks(module: nn.Module) -> bool:
    """The hooks of weight norm, spectral norm and pruning only compute a weight, and can be part of a graph."""
    hooks = [hook for table in hooks_of(module) for hook in table.values()]
    return all(type(hook).__module__.startswith("torch.nn.utils.") for hook in hooks)


def accelerate(model: M) -> M:
    """Makes a module, or the modules of a diffusers pipeline, run on Solvent, in place. `restore` undoes that.

    Its convolutions, norms, pooling, fold, unfold and recurrent layers go to Solvent, fused with their neighbours where
    that is safe.
    """
    for module in modules_of(model):
        if not (_gains_nothing(module) or _is_compiled(module) or forward_of(module)):
            install(module)
    return model


def restore(model: M) -> M:
    """Undoes `accelerate`, in place, and returns the model."""
    for module in modules_of(model):
        vars(module).pop(_FORWARD, None)
        forward_hook_flags_of(module).pop(_SEEN_BY_DYNAMO, None)
        if not _is_compiled(module):
            vars(module).pop(CALL_OVERRIDE, None)
    return model


def roots_of(model: Any) -> dict[str, nn.Module]:
    """The model itself, without a name, or the modules of a pipeline."""
    if isinstance(model, torch.jit.ScriptModule):
        raise UsageError("model is TorchScript, whose calls Solvent cannot reach; accelerate the Python model")
    if isinstance(model, nn.Module):
        return {"": model}
    if not isinstance(components := getattr(model, "components", None), Mapping):
        raise TypeError(f"model must be a torch.nn.Module or a diffusers pipeline, not {type(model).__name__}")
    return {name: each for name, each in components.items() if isinstance(each, nn.Module)}


def modules_of(model: Any) -> list[nn.Module]:
    found = (module for root in roots_of(model).values() for module in root.modules())
    # torch.compile's wrapper passes attributes on to the module inside, which is listed too.
    return [m for m in found if not isinstance(m, torch.jit.ScriptModule) and COMPILED_CHILD not in children_of(m)]
