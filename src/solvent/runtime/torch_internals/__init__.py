"""Every use of PyTorch's private interfaces, so that a new release of PyTorch is checked against one package.

This module is imported with Solvent, and must not import Dynamo or Inductor. The other modules here do.
Names are bound to PyTorch's C functions where possible, since a warm call would notice a Python wrapper.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, _compile, _guards, _prims_common, nn
from torch._C._dynamo import eval_frame, guards
from torch._higher_order_ops import wrap
from torch._subclasses import fake_tensor
from torch.amp import autocast_mode
from torch.autograd import forward_ad
from torch.utils import _device, _python_dispatch, _pytree, checkpoint

_C: Any = torch._C
_aten = torch.ops.aten
_Flag = Callable[[], bool]
_Context = Callable[[], AbstractContextManager[Any]]

# Getters that warm calls read. The public ones wrap these in Python, which takes several times as long.

is_jit_tracing: _Flag = _C._is_tracing
is_autocast_available: Callable[[str], bool] = _C._is_autocast_available
is_cudnn_enabled: _Flag = _C._get_cudnn_enabled
is_mkldnn_enabled: _Flag = _C._get_mkldnn_enabled
is_cudnn_deterministic: _Flag = _C._get_cudnn_deterministic
are_algorithms_deterministic: _Flag = _C._get_deterministic_algorithms
fp32_precision: Callable[[str, str], str] = _C._get_fp32_precision_getter
is_flash_sdp_enabled: _Flag = _C._get_flash_sdp_enabled
is_efficient_sdp_enabled: _Flag = _C._get_mem_efficient_sdp_enabled
is_cudnn_sdp_enabled: _Flag = _C._get_cudnn_sdp_enabled
is_math_sdp_enabled: _Flag = _C._get_math_sdp_enabled
sdp_priority_order: Callable[[], list[int]] = _C._get_sdp_priority_order  # has no public getter

# The libraries' switches. `torch.backends` is slower, and refuses some changes once its flags are frozen.

set_fp32_precision = _C._set_fp32_precision_setter
set_cudnn_deterministic = _C._set_cudnn_deterministic
set_cudnn_benchmark = _C._set_cudnn_benchmark
cublas_fp16_reduction = _C._get_cublas_allow_fp16_reduced_precision_reduction
set_cublas_fp16_reduction = _C._set_cublas_allow_fp16_reduced_precision_reduction
cublas_bf16_reduction = _C._get_cublas_allow_bf16_reduced_precision_reduction
set_cublas_bf16_reduction = _C._set_cublas_allow_bf16_reduced_precision_reduction
cublas_fp16_accumulation = _C._get_cublas_allow_fp16_accumulation
set_cublas_fp16_accumulation = _C._set_cublas_allow_fp16_accumulation

# CUDA. These are None in a build without it.

current_gpu: Any = getattr(_C, "_cuda_getDevice", None)  # `torch.cuda.current_device` without its Python checks
is_stream_capturing: Any = getattr(_C, "_cuda_isCurrentStreamCapturing", None)  # likewise unwrapped
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)  # the handle, without a `Stream` object
# Sends one stream's allocations, from any thread, to a pool. `torch.cuda.use_mem_pool` covers only the calling thread.
begin_allocating_to_pool: Any = getattr(_C, "_cuda_beginAllocateCurrentStreamToPool", None)
end_allocating_to_pool: Any = getattr(_C, "_cuda_endAllocateToPool", None)

# Tensors

# Inductor's allocators, which skip the dispatcher and take a third of the time of `torch.empty_strided`.
empty_strided_cpu: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cpu
empty_strided_cuda: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cuda
TensorGuards = guards.TensorGuards  # checks the metadata of many tensors in one C call, which nothing public does
suggest_memory_format = _prims_common.suggest_memory_format  # ATen's rule for a result's layout, which only C++ exports
# Properties of a tensor or storage that have no public accessor.
is_view: Callable[[Tensor], bool] = _C.TensorBase._is_view
is_zero_tensor: Callable[[Tensor], bool] = _C.TensorBase._is_zerotensor
is_legacy_batched: Callable[[Tensor], bool] = _C._functorch.is_legacy_batchedtensor
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
storage_identity: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")  # a fake one has no address
# Traversals of nested containers that know the classes which libraries have registered. PyTorch has no public ones.
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a `DTensor`, or any other tensor itself. `to_local` would go through autograd."""
    return getattr(tensor, "_local_tensor", tensor)


# Operators without a public function, or whose public function hides results or arguments.

convolution_with_switches = torch._convolution  # takes cuDNN's switches as arguments, and not from the process
batch_norm_with_statistics = _C._VariableFunctions._batch_norm_impl_index  # also returns the mean and invstd
traceable_batch_norm = _aten._native_batch_norm_legit  # its schema declares that the running statistics change
rms_norm_with_invstd = torch._fused_rms_norm
prelu_backward = _aten._prelu_kernel_backward.default
softmax_backward, log_softmax_backward = torch._softmax_backward_data, torch._log_softmax_backward_data
ctc_loss_with_alphas, ctc_loss_backward = _aten._ctc_loss.default, _aten._ctc_loss_backward.default
hardswish_, silu_ = _C._nn.hardswish_, _C._nn.silu_  # `torch.nn.functional` wraps these in Python
PAD_FUNCTIONS = torch.nn.functional.pad, _C._nn.pad  # Dynamo records the one that the other wraps
# One launch for a list of tensors. Not all supported releases have `torch.foreach`.
foreach_add_, foreach_copy_, foreach_mul = torch._foreach_add_, torch._foreach_copy_, torch._foreach_mul
foreach_add, foreach_addcmul, foreach_rsqrt = torch._foreach_add, torch._foreach_addcmul, torch._foreach_rsqrt
weight_norm = torch._weight_norm  # the function that both of PyTorch's weight norms call
CAST_OPERATOR = "_to_copy"  # the name of the operator behind `Tensor.to`

# Which library PyTorch would run, and in which layout. Only running the operator would tell that publicly.

select_conv_backend = _C._select_conv_backend
conv_memory_format = _C._conv_determine_backend_memory_format


def cudnn_takes_batch_norm(x: Tensor, scale: Tensor, eps: float) -> bool:
    """Whether PyTorch would train on cuDNN, by an algorithm that keeps no reserve space for its backward pass."""
    backend = _C._select_batch_norm_backend(x, scale, scale, scale, scale, True, eps)
    return backend == _C._BatchNormBackend.Cudnn and not _C._get_cudnn_batch_norm_reserve_space_size(x, True)


def onednn_supports(dtype: torch.dtype) -> bool:
    """Whether oneDNN has kernels for this 16-bit type on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    onednn = torch.ops.mkldnn
    return bool(onednn._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else onednn._is_mkldnn_fp16_supported())


# Autocast. The public calls take one device type at a time.

is_any_autocast_enabled: _Flag = _C._is_any_autocast_enabled
no_autocast: _Context = _C._DisableAutocast
# The calls that Dynamo's graphs hold for `with torch.autocast(...)`.
enter_autocast, exit_autocast = autocast_mode._enter_autocast, autocast_mode._exit_autocast


def has_autocast_rule(name: str, device_type: str) -> bool:
    """Whether autocast changes the types of this ATen operator. Only the documentation lists that publicly."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{device_type.upper()}"))


# Autograd's state, for which PyTorch has public setters at most.

# The innermost level of forward-mode differentiation, or -1.
forward_ad_level: Callable[[], int] = functools.partial(vars(forward_ad).__getitem__, "_current_level")
# The innermost pair of saved-tensor hooks, such as a checkpoint's, or None.
saved_tensor_hooks = functools.partial(_C._autograd._top_saved_tensors_default_hooks, True)
current_backward_pass: Callable[[], int] = _C._current_graph_task_id  # its number, or -1
keeps_graph: _Flag = _C._autograd._get_current_graph_task_keep_graph  # the running backward pass's `retain_graph`
any_requires_grad: Callable[..., bool] = _C._any_requires_grad  # looks into lists of tensors, in one C call
# Contexts that skip autograd's kernels, and with the second also version counters. `no_grad` skips neither.
dispatch_below_autograd: _Context = _C._AutoDispatchBelowAutograd
dispatch_below_version_counters: _Context = _C._AutoDispatchBelowADInplaceOrView
# Where each kind of checkpoint, reentrant or not, keeps the function for its second run. Neither has a hook for it.
RECOMPUTE_ATTRIBUTES = {
    checkpoint.CheckpointFunction._backward_cls: "run_function",
    checkpoint._CheckpointFrame: "recompute_fn",
}


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which serves torch.func and costs microseconds."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def saved_values(node: Any) -> list[Any]:
    """What an autograd node has saved for its backward pass. A built-in node shows that only by private attributes."""
    return [getattr(node, name) for name in dir(node) if name.startswith("_saved_") or name == "saved_tensors"]


# Modes and transforms. PyTorch lets a program enter them, but not list or suspend them.

dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
dispatch_mode = _C._get_dispatch_mode  # the active mode with a key such as those below, or None
TRACING_MODE_KEYS = _C._TorchDispatchModeKey.FAKE, _C._TorchDispatchModeKey.PROXY
no_dispatch_modes = _python_dispatch._disable_current_modes
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
function_mode_at = _C._get_function_stack_at
current_function_mode: Callable[[], Any] = torch.overrides._get_current_function_mode
no_torch_function: _Context = _C.DisableTorchFunction
are_transforms_active: _Flag = _C._are_functorch_transforms_active
DeviceContext = _device.DeviceContext  # the function mode behind `torch.set_default_device`
TorchDispatchMode = _python_dispatch.TorchDispatchMode  # documented, but exported only from here

# Fake tensors, which no public module exports.

FakeTensor = fake_tensor.FakeTensor
FakeTensorMode = fake_tensor.FakeTensorMode
no_fake_mode = fake_tensor.unset_fake_temporarily
detect_fake_mode = _guards.detect_fake_mode


def captured_value(node: torch.fx.Node) -> torch.Tensor | None:
    """The real tensor for which Dynamo has made this input of the graph that it is compiling, if there is one."""
    value = getattr(node.meta.get("grapharg"), "example", None)
    return value if type(value) in (torch.Tensor, torch.nn.Parameter) else None


# What Dynamo's graphs hold, none of which has a public name.

OpOverload = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
schema_of: Callable[[OpOverload], Any] = operator.attrgetter("_schema")
tag_activation_checkpoint = wrap.tag_activation_checkpoint  # a checkpoint's node
CHECKPOINT_CONTEXT_KEY = "_checkpoint_context_fn"  # in the `meta` of a checkpoint's graph
STATIC_INPUT_KEY = "_dynamo_static_input_type"  # among the attributes of a buffer's placeholder
set_grad_enabled = _C._set_grad_enabled  # the call for `with torch.no_grad()`
log_api_usage = _C._log_api_usage_once
ASSERTIONS = torch._assert, torch._check

# Dynamo, as far as it can be steered without importing it, which `torch.compiler`'s functions would do.

disable_dynamo = _compile._disable_dynamo
set_eval_frame = eval_frame.set_eval_frame  # installs this thread's frame callback, and returns the previous one


def skip_own_frame(function: Callable[..., Any]) -> None:
    """Keeps Dynamo from compiling the function as a frame of its own. It may still inline it, and compile callees."""
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


def can_register_backend() -> bool:
    """Whether something has imported Dynamo's registry of backends, and its tracer."""
    needed = {"backends.registry": "register_backend", "symbolic_convert": "InstructionTranslator"}
    return all(hasattr(sys.modules.get(f"torch._dynamo.{module}"), name) for module, name in needed.items())


def register_backend(compiler: Callable[..., Any], name: str, run_recurrent: Callable[..., Any]) -> None:
    """Names a backend of `torch.compile`, unless the name is taken. The public way is an installed entry point.

    Dynamo shows a backend no recurrent module. Under this one, `run_recurrent` is given their calls and arguments.
    """
    registry = sys.modules["torch._dynamo.backends.registry"]
    if name not in registry._COMPILER_FNS:
        registry.register_backend(compiler, name=name)

    def is_ours(tracer: Any) -> bool:
        return getattr(tracer.output.compiler_fn, "compiler_fn", None) is compiler

    # A backend is called only after the trace, so this is its one chance. Other backends' traces stay as they are.
    sys.modules["torch._dynamo.symbolic_convert"].compare_op_handlers.update(string_comparisons(is_ours))
    variable, trace_call = replaced_calls(is_ours)
    variable.call_function = trace_call
    builder = sys.modules["torch._dynamo.variables.builder"].VariableBuilder
    wrap_module, call = builder.wrap_module, _recurrent_call(compiler, run_recurrent)

    def wrap_and_route(self: Any, module: nn.Module) -> Any:
        if isinstance(module, nn.RNNBase) and is_ours(self.tx):
            setattr(nn.RNNBase, CALL_OVERRIDE, call)  # on the class, since other instances may reuse this trace
        return wrap_module(self, module)

    builder.wrap_module = wrap_and_route


def _recurrent_call(compiler: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
    """A module's `__call__` that uses `run` inside a function which `compiler` compiles, and is plain elsewhere."""

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            backend: Any = (callback := set_eval_frame(None))
            try:
                while hasattr(backend, "_torchdynamo_orig_backend"):
                    backend = backend._torchdynamo_orig_backend
                if getattr(backend, "compiler_fn", None) is compiler:
                    return run(module._call_impl, args, kwargs)
            finally:
                set_eval_frame(callback)
        return module._call_impl(*args, **kwargs)

    skip_own_frame(call)
    return call


TRACED_AS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""Functions of PyTorch's at which Dynamo would end its graph, with those that Solvent's graphs call in their place."""


def replaced_calls(applies: Callable[[Any], bool]) -> tuple[Any, Callable[..., Any]]:
    """Dynamo's class of PyTorch's functions, and a `call_function` that follows `TRACED_AS` where `applies` accepts."""
    variable = sys.modules["torch._dynamo.variables.torch"].TorchInGraphFunctionVariable
    call_function = variable.call_function

    def trace_call(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        from solvent.runtime.torch_internals.cudnn_flags import flags_around_loss  # Dynamo is whole only by now

        if applies(tx) and (block := flags_around_loss(self.value, tx)) is not None:
            return block
        ours = next((ours for theirs, ours in TRACED_AS.items() if self.value is theirs), None)
        return call_function(variable(ours) if ours and applies(tx) else self, tx, args, kwargs)

    return variable, trace_call


def string_comparisons(applies: Callable[[Any], bool]) -> dict[str, Callable[..., Any]]:
    """Dynamo's handlers of `==` and `!=`, mended for each tracer that `applies` accepts.

    Before 2.13, Dynamo breaks the graph where a tensor is compared with a string, as in the frame cache of video VAEs.
    """
    tracing = sys.modules["torch._dynamo.symbolic_convert"]

    def mended(symbol: str) -> Callable[..., Any]:
        compare = tracing.compare_op_handlers[symbol]

        def handle(tracer: Any, operands: list[Any], named: Any) -> Any:
            a, b = operands
            if applies(tracer) and a.is_tensor() and b.is_python_constant() and type(b.as_python_constant()) is str:
                return tracing.ConstantVariable.create(symbol == "!=")
            return compare(tracer, operands, named)

        return handle

    return {symbol: mended(symbol) for symbol in ("==", "!=")} if torch.__version__ < "2.13" else {}


def no_donated_buffers() -> AbstractContextManager[Any]:
    """A context in which a compiled backward pass keeps its saved tensors, and so can run more than once."""
    from torch._functorch import config  # only benchmarks need it

    return config.patch(donated_buffer=False)  # type: ignore[no-any-return]


# Modules. Their calls and hooks can be set publicly, but not read or redirected.

CALL_OVERRIDE = "_compiled_call_impl"  # the attribute that `__call__` prefers, as `nn.Module.compile` sets it
CALL_WITH_HOOKS = "_call_impl"  # the method that `__call__` runs otherwise
KEYWORD_HOOK_FLAGS = "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"
BACKWARD_HOOK_TABLES = "_backward_hooks", "_backward_pre_hooks"
forward_hooks_of: Callable[[nn.Module], dict[int, Any]] = operator.attrgetter("_forward_hooks")
forward_hook_flags_of: Callable[[nn.Module], dict[Any, bool]] = operator.attrgetter("_forward_hooks_with_kwargs")
has_global_hooks: _Flag = nn.modules.module._has_any_global_hook
# A module's own tables. `children` and `parameters` are generators, and reading `weight` runs its parametrization.
children_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
parameters_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
COMPILED_CHILD = "_orig_mod"  # the name under which the wrapper of `torch.compile` holds its module
ConvNd = nn.modules.conv._ConvNd  # the base of all convolution layers, other libraries' included
conv_forward_of = operator.attrgetter("_conv_forward")  # the method that a subclass may override in place of `forward`
unbatched_rank: Callable[[nn.Module], int] = operator.methodcaller("_get_no_batch_dim")  # of an instance norm's input


def hooks_of(module: nn.Module) -> tuple[Mapping[int, Callable[..., Any]], ...]:
    """The module's four tables of hooks. Dynamo traces this function."""
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def call_with_hooks_around(attribute: str) -> Callable[..., Any]:
    """PyTorch's own code for running a module's hooks, made to call `attribute` where it calls `forward`."""
    code = nn.Module._call_impl.__code__
    names = tuple(attribute if name == "forward" else name for name in code.co_names)
    return FunctionType(code.replace(co_names=names), nn.Module._call_impl.__globals__)


# Distributed training


def process_group_named(name: str) -> Any:
    """The group with this `group_name`, for which there is no public look-up."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined,arg-type]


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether FSDP shards the module's parameters. Only the module that was passed to it changes its class."""
    return getattr(module, "_is_fsdp_managed_module", False)


def fsdp_root_restorer(modules: Iterable[Any]) -> Callable[[], None]:
    """Returns what makes FSDP forget a root that it chooses from now on. It has no public way to choose again."""
    unused = [state for module in modules if (state := module._get_fsdp_state())._is_root is None]

    def restore() -> None:
        for state in unused:
            state._is_root = None
            state._state_ctx.all_states.clear()

    return restore


# Optimizers


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook, the optimizer's own or a global one, runs before or after its step. They can only be added."""
    module = sys.modules[torch.optim.Optimizer.__module__]
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return any((*own, module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks))


def is_scheduler_wrapper(step: Callable[..., Any]) -> bool:
    """Whether a learning rate scheduler has wrapped this `step`, which it does only to warn of a wrong order."""
    return hasattr(step, "_wrapped_by_lr_sched")


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """How many tensors and storage objects refer to the memory. C++ keeps that count, and nothing public shows it."""
    return int(_C._storage_Use_Count(storage._cdata))
