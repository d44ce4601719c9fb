"""The private interfaces of Dynamo and Inductor. Importing this module imports Dynamo, which takes seconds.

`torch.compile` is their only public entry, and it shares its settings, caches and limits with the user's own calls.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame, exc, pgo, trace_rules, types
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.hooks import Hooks
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator, TensorifyState
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

FrameResult = types.ConvertFrameReturn  # what a frame callback returns
SizeHistory = pgo.CodeState  # the sizes that one function has met, from which Dynamo tells which of them vary
OperatorError = exc.TorchRuntimeError  # an operator refused its fake arguments
COMPILE_LOCK = convert_frame.compile_lock
graph_break = torch._dynamo.graph_break
is_skipped = trace_rules.check  # whether Dynamo leaves this code alone, for every backend
forget_compiled = eval_frame.reset_code  # drops what was compiled for one code object; `torch.compiler.reset` drops all


class FrameCallback:
    """The base of a callback for `set_eval_frame`. Its `convert` compiles a frame as `torch.compile` would."""

    def __init__(self, backend: Callable[..., Any]) -> None:
        self._torchdynamo_orig_backend = backend  # by which Dynamo tells cached frames apart
        inner = convert_frame.convert_frame_assert(backend, one_graph=False)
        self.convert = convert_frame.catch_errors_wrapper(inner, Hooks())


class FrameGuards:
    """The checks by which Dynamo decides whether a compiled frame serves a call."""

    def __init__(self, result: Any) -> None:
        self._manager = result.guarded_code.guard_manager

    def yield_to(self, others: Sequence[FrameGuards]) -> None:
        """Refuses every call that one of the others accepts."""
        older = [each._manager for each in others]
        self._manager.root.add_lambda_guard(lambda frame: not any(each.check(frame) for each in older), ["older"], None)

    def exempt_from_recompile_limit(self) -> None:
        """An entry that is tied to an object which no frame has does not count towards anybody's limit."""
        self._manager.id_matched_objs["solvent"] = weakref.ref(FrameGuards)


def cause_of(error: Exception) -> Any:
    """The error of the backend that Dynamo has wrapped in this one, or None."""
    return getattr(error, "inner_exception", None)


def user_stack_of(error: Exception) -> list[Any]:
    """The frames of the traced program in which Dynamo raised the error."""
    return getattr(error, "real_stack", None) or []


def traced_code() -> Iterable[CodeType]:
    """The code of all functions that the trace under way has entered."""
    return TracingContext.get().traced_code


def drop_guards(attributes: Iterable[str]) -> None:
    """Removes the guards on attributes of these names from the trace under way."""
    guards, endings = TracingContext.get().guards_context.dynamo_guards, tuple(f".{name}" for name in attributes)
    for guard in [each for each in guards if each.name.endswith(endings)]:
        guards.inner.discard(guard)


def guard_on(module: ModuleType, attribute: str) -> None:
    """Makes the trace under way depend on the value of a Python module's attribute."""
    source = AttrSource(InstructionTranslator.current_tx().import_source(module.__name__), attribute)
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def is_steady_float(placeholder: Node) -> bool:
    """Whether the input is a Python float that has had one value in all traces of the function being traced."""
    given = placeholder.meta.get("grapharg")
    if not (given and given.pass_arg_as_tensor and given.example.is_floating_point()):
        return False
    value = pgo.FrameStateSizeEntry.make_scalar(given.example.item())
    history = pgo.process_automatic_dynamic(InstructionTranslator.current_tx(), given.source.name, value)
    return torch._dynamo.config.automatic_dynamic_shapes and history.scalar is not pgo.auto_dynamic


def copy_input_sources(old: GraphModule, new: GraphModule) -> None:
    """Copies Dynamo's notes on where a graph's inputs come from, by which AOTAutograd tells parameters."""
    for name in ("_param_name_to_source", "_source_to_user_stacks"):
        setattr(new, name, getattr(old, name, None))
    inputs = (each.graph.find_nodes(op="placeholder") for each in (old, new))
    for original, copy in zip(*inputs, strict=True):
        copy._dynamo_source = getattr(original, "_dynamo_source", None)


def inductor(mode: str | None, options: Mapping[str, Any] | None) -> Callable[..., Callable[..., Any]]:
    """The default backend of `torch.compile`, as that builds it from these arguments."""
    backend = torch._TorchCompileInductorWrapper(mode, options, None)

    def compile_graph(graph: GraphModule, inputs: Sequence[Any]) -> Any:
        compiled = backend(graph, inputs)
        TensorifyState.clear()  # or a float that this trace took for a constant would be one in all later traces
        return compiled

    return compile_graph


def add_inductor_fallback(operator: Any) -> None:
    """Makes Inductor call the operator as it is, with the strides that were traced."""
    from torch._inductor import lowering  # which `accelerate` never needs

    if operator not in lowering.lowerings:
        lowering.make_fallback(operator, layout_constraint=lowering.constrain_to_fake_tensors)
