"""`accelerate` and `restore`, and the path from a module's call to its captured `forward`.

A module's class and its `forward` are left alone, since other libraries wrap and rebind those. The call goes through
`_compiled_call_impl` instead, as it does after `nn.Module.compile`.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext

from solvent.core.calls import CALLS
from solvent.core.dispatch.selection import DRY_RUN
from solvent.core.options import CURRENT
from solvent.errors import UsageError
from solvent.pytorch.batch_norms import needs_our_forward
from solvent.pytorch.cpu_layers import cpu_forward, depends_on_input
from solvent.pytorch.passes.routing import cpu_gains_from_graphs

if TYPE_CHECKING:
    from solvent.pytorch.capture.frames import Captures

M = TypeVar("M")
_C = torch._C
_CALL, _FORWARD = "_compiled_call_impl", "_solvent_forward"
HOOKS = "a module has hooks"
_SEEN_BY_DYNAMO = "solvent"
"""A key among a module's hook flags. No hook has it, but Dynamo then traces the whole call, not just `forward`."""
_MODULE_CALL, _CALL_WITH_HOOKS = nn.Module.__call__, nn.Module._call_impl
_ROUTED_LAYERS = ("conv", "batchnorm", "instancenorm", "normalization", "pooling", "fold")
# PyTorch's own code for running hooks, made to call our attribute where it calls `forward`.
_call_with_hooks = FunctionType(
    _CALL_WITH_HOOKS.__code__.replace(
        co_names=tuple(_FORWARD if name == "forward" else name for name in _CALL_WITH_HOOKS.__code__.co_names)
    ),
    _CALL_WITH_HOOKS.__globals__,
)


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
        if not (_is_on_gpu(module, args) or cpu_gains_from_graphs()):
            own = module.forward
            if routed := cpu_forward(own, args):
                return routed(own.__self__, *args, **kwargs)
            if args and type(args[0]) is Tensor and not DRY_RUN.get():
                self.left_input = (_kind_of_input(args[0]) or (None,)) if depends_on_input(own) else None
                self.left_to_pytorch = module.training, CURRENT.get(), CALLS.generation
            return own(*args, **kwargs)
        if self.captures is None:
            from solvent.pytorch.capture.frames import Captures  # it imports Dynamo, which takes seconds

            self.captures = Captures()
        return self.captures.run(module, args, kwargs)


def _kind_of_input(x: Tensor) -> tuple[Any, ...] | None:
    """The properties of an input that decide whether a layer on the CPU stays with PyTorch."""
    if x.layout is not torch.strided or x.is_nested:
        return None
    return x.shape, x.stride(), x.dtype, _C._is_any_autocast_enabled()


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
        return module._call_impl(*args, **kwargs)
    dynamo = eval_frame.set_eval_frame(None)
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
            eval_frame.set_eval_frame(dynamo)
        return module._call_impl(*args, **kwargs)
    finally:
        eval_frame.set_eval_frame(dynamo)


# Dynamo must not compile these two as frames of their own.
_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
eval_frame.set_code_exec_strategy(_call.__code__, _SKIP)
eval_frame.set_code_exec_strategy(_kind_of_input.__code__, _SKIP)


def _is_intercepted() -> bool:
    """Whether a tracer, mode or transform is active, which must see PyTorch's operators. torch.fx patches the call."""
    if _C._len_torch_function_stack():
        modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
        if not all(isinstance(mode, DeviceContext) for mode in modes):
            return True
    return bool(
        _C._is_tracing()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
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
    if type(module)._call_impl is not _CALL_WITH_HOOKS or home.startswith(("torch.nn.parallel", "torch.distributed")):
        return True
    package, _, name = home.rpartition(".")
    return package == "torch.nn.modules" and name not in _ROUTED_LAYERS and forward is not nn.Sequential.forward


def install(module: nn.Module, captures: Captures | None = None) -> Forward:
    """Sends the module's calls to Solvent. Pickles name this function, and pass a module without attributes."""
    forward = Forward(module, captures)
    vars(module).update({_FORWARD: forward, _CALL: functools.partial(_call, forward)})
    return forward


def _adopt(module: nn.Module, forward: Forward) -> Forward:
    """Installs a `Forward` in a shallow copy. A replica lives for one step, so it shares the original's captures."""
    if forward.captures is None and _is_on_gpu(module, ()):
        from solvent.pytorch.capture.frames import Captures

        forward.captures = Captures()
    return install(module, forward.captures)


def forward_of(module: nn.Module) -> Forward | None:
    """The module's `Forward`, or None unless its own calls go to Solvent."""
    call = vars(module).get(_CALL)
    is_ours = isinstance(call, functools.partial) and call.func is _call and call.args[0].module() is module
    return call.args[0] if is_ours else None  # type: ignore[union-attr]


def _is_compiled(module: nn.Module) -> bool:
    """Whether `nn.Module.compile` has compiled the module, which Solvent then leaves alone."""
    call = vars(module).get(_CALL)
    return call is not None and getattr(call, "func", None) is not _call


def prepare_capture(model: nn.Module) -> list[nn.Module]:
    """Lets Dynamo meet `_call` in each module that ends a graph or gets our `forward`. Returns all modules."""
    modules, compiled = modules_of(model), {id(each._modules.get("_orig_mod")) for each in model.modules()}
    for module in modules:
        reason = "a module is compiled by torch.compile" if id(module) in compiled else _break_reason(module)
        if not _is_compiled(module) and (reason or _CALL in vars(module) or not _gains_nothing(module)):
            (forward_of(module) or install(module)).break_reason = reason
        if (reason and reason != HOOKS) or _is_compiled(module) or needs_our_forward(module):
            module._forward_hooks_with_kwargs[_SEEN_BY_DYNAMO] = False  # type: ignore[index]
    return modules


def _break_reason(module: nn.Module) -> str | None:
    if any(hooks_of(module)) and not _has_only_pytorchs_hooks(module):
        return HOOKS
    if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor and not module.training:
        return "a TransformerEncoder may drop its padding, which Dynamo would keep"
    return None


def hooks_of(module: nn.Module) -> tuple[Mapping[int, Callable[..., Any]], ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def _has_only_pytorchs_hooks(module: nn.Module) -> bool:
    """The hooks of weight norm, spectral norm and pruning only compute a weight, and can be part of a graph."""
    hooks = [hook for table in hooks_of(module) for hook in table.values()]
    return all(type(hook).__module__.startswith("torch.nn.utils.") for hook in hooks)


def accelerate(model: M) -> M:
    """Makes a module, or the modules of a diffusers pipeline, run on Solvent, in place. `restore` undoes that.

    Its convolutions, norms, pooling, fold and unfold go to Solvent, fused with their neighbours where that is safe.
    """
    for module in modules_of(model):
        if not (_gains_nothing(module) or _is_compiled(module) or forward_of(module)):
            install(module)
    return model


def restore(model: M) -> M:
    """Undoes `accelerate`, in place, and returns the model."""
    for module in modules_of(model):
        vars(module).pop(_FORWARD, None)
        module._forward_hooks_with_kwargs.pop(_SEEN_BY_DYNAMO, None)  # type: ignore[call-overload]
        if not _is_compiled(module):
            vars(module).pop(_CALL, None)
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
    return [m for m in found if not isinstance(m, torch.jit.ScriptModule) and "_orig_mod" not in m._modules]
