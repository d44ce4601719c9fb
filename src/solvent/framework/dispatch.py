"""The call cache, which all functions go through: a warm call is one key and one dictionary hit.

On a miss, a function's `Resolve` checks the arguments and chooses what runs them, which may be PyTorch's own function.
"""

from __future__ import annotations

import marshal
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from solvent.core import registry, switches
from solvent.core.calls import CALLS, frozen, is_lazy, is_traced, materialized
from solvent.core.db import shipped
from solvent.core.dispatch.diagnostics import is_watching
from solvent.core.dispatch.selection import DRY_RUN, select
from solvent.core.dlpack import all_imported, is_array
from solvent.core.invoker import Tensors
from solvent.core.options import CURRENT, Options, resolved
from solvent.core.problem import Problem
from solvent.errors import UsageError
from solvent.runtime.device import describe
from solvent.runtime.precision import convolution_modes
from solvent.runtime.torch_internals import is_cudnn_enabled, is_mkldnn_enabled, no_dispatch_modes, tree_leaves

Run = Callable[[Any], Tensors]
"""Runs a problem: takes its input tensors and then its scalars as one sequence, and returns its outputs."""
Resolve = Callable[[Sequence[Any], tuple[Any, ...], Options], tuple[Callable[..., Any], bool]]
"""Checks a call's tensors, plain arguments and settings. Returns what runs the call, and whether it may be cached."""
RECORDERS: dict[str, Callable[[Problem, Options], Run]] = {}
"""For each primitive, what makes the `Run` that records a problem in a traced graph."""
_WRITTEN: dict[Resolve, Callable[..., Mapping[int, str]]] = {}
_R = TypeVar("_R", bound=Resolve)


def writes(written: Callable[..., Mapping[int, str]]) -> Callable[[_R], _R]:
    """Marks a `Resolve` whose calls may change tensors. Given the plain arguments, `written` names those by place."""

    def mark(resolve: _R) -> _R:
        _WRITTEN[resolve] = written
        return resolve

    return mark


def in_graph(functions: Sequence[Callable[..., Any]], *arguments: Any) -> Any:
    """Puts a call into Dynamo's graph as one node. The first function is given the others, then the arguments."""
    from solvent.framework import dynamo

    return dynamo.enter(tuple([(each.__module__, each.__name__) for each in functions]), dynamo.settings, *arguments)


def call(resolve: Resolve, tensors: Sequence[Any], arguments: tuple[Any, ...], *scalars: float) -> Any:
    """Enters `dispatch` from a public function, which torch.compile or a tensor subclass may intercept."""
    if is_dynamo_compiling():
        return in_graph((call, resolve), tensors, arguments, *scalars)
    if has_torch_function(tensors):
        return handle_torch_function(call, tensors, resolve, tensors, arguments, *scalars)
    return dispatch(resolve, tensors, arguments, CURRENT.get(), *scalars)


def dispatch(
    resolve: Resolve,
    tensors: Sequence[Any],
    arguments: tuple[Any, ...],
    settings: Options,
    *scalars: Any,
    keyed: int = 0,
) -> Any:
    """Calls what `resolve` makes of these arguments with the tensors and scalars. A tensor may be None.

    With `keyed`, only that many leading tensors are part of the cache key, and the caller vouches for the others.
    """
    if is_traced():
        return resolve(tensors, frozen(arguments), settings)[0](*tensors, *scalars)
    try:
        # Arguments may be equal, as 1, 1.0 and True are, although only some are legal. So their types count too.
        types: Any = marshal.dumps(arguments, 2)  # quicker than a loop over them; later versions mark shared objects
    except ValueError:
        types = tuple(map(type, arguments))
    try:
        # A result's layout follows the library that PyTorch would use.
        key: Any = resolve, arguments, types, settings, convolution_modes(), is_cudnn_enabled(), is_mkldnn_enabled()
        for t in tensors[:keyed] if keyed else tensors:  # all that `TensorSpec.of` and `is_lazy` read, and the device
            if t is None:
                key += (None,)
            elif address := t.data_ptr():
                key += t.shape, t.stride(), t.dtype, t.get_device(), address % 16, t.is_neg()
            else:  # empty, meta or lazily zero
                key += t.shape, t.stride(), t.dtype, t.device
        run = CALLS.get(key)
    except (AttributeError, TypeError, RuntimeError):  # what makes no key is left to the checks
        if list in map(type, arguments):
            return dispatch(resolve, tensors, frozen(arguments), settings, *scalars, keyed=keyed)
        key = run = None
    if run is None:
        written = _WRITTEN[resolve](*arguments) if resolve in _WRITTEN else {}
        if any(map(is_array, tensors)):
            return dispatch(resolve, all_imported(tensors, written), arguments, settings, *scalars, keyed=keyed)
        if any(isinstance(tensor, torch.Tensor) and is_lazy(tensor) for tensor in tensors):
            plain = [materialized(t) if isinstance(t, torch.Tensor) else t for t in tensors]
            return dispatch(resolve, plain, arguments, settings, *scalars, keyed=keyed)
        run, cacheable = resolve(tensors, arguments, settings)
        for place, name in written.items():
            _check_writable(name, tensors[place])
        # A tensor given as a stride is hashed by identity, and may change.
        if cacheable and key is not None and not any(isinstance(item, torch.Tensor) for item in tree_leaves(arguments)):
            CALLS.put(key, run)
    return run(*tensors, *scalars) if scalars else run(*tensors)


def _check_writable(name: str, tensor: Any) -> None:
    """Refuses to update an expanded tensor. This comes before anything runs, so that no other has changed by then."""
    if not (isinstance(tensor, torch.Tensor) and tensor.numel()):
        return
    if any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        raise UsageError(
            f"{name} is changed in place, but more than one element of the written-to tensor refers to a single "
            "memory location; pass a clone"
        )


def has_kernels(device: torch.device) -> bool:
    return not describe(device).why_no_kernels()


def kernels_lead(device: torch.device) -> bool:
    """Whether kernels run by default: on a GPU with shipped records, or in the interpreter."""
    return has_kernels(device) and (device.type == "cpu" or shipped.covers(describe(device)))


def goes_to_pytorch(problem: Problem, device: torch.device, settings: Options) -> bool:
    """Whether a function may leave its whole call to PyTorch's, whose autograd costs less than a Python function's.

    That is so where there are no kernels, the vendor is chosen, and no setting asks to see or to change a pass.
    """
    return may_go_to_pytorch(problem.primitive, device, settings) and chooses_vendor(problem, device, settings)


def chooses_vendor(problem: Problem, device: torch.device, settings: Options) -> bool:
    return select(problem, describe(device), settings).chosen.solution.solver.family == "vendor"


def may_go_to_pytorch(primitive: str, device: torch.device, settings: Options) -> bool:
    return not (is_traced() or has_kernels(device)) and allows_whole_calls(primitive, settings)


class _WholeCall(NamedTuple):
    id: str


def allows_whole_calls(primitive: str, settings: Options) -> bool:
    """Whether the vendor is on for all of the primitive's passes, and no setting asks to see one."""
    if is_watching(settings := resolved(settings)):
        return False
    vendors = [solver for solver in registry.solvers(primitive) if solver.family == "vendor"]
    # A primitive whose backward passes need tensors that PyTorch does not give has no vendor solver, only the switch.
    deciding = switches.deciding(vendors or [_WholeCall(f"{primitive}.vendor.call")], settings.switches)  # type: ignore[list-item]
    return all(switch.on for switch in deciding.values())


def runner(problem: Problem, device: torch.device, settings: Options) -> tuple[Run, bool]:
    """Selects a solution, or in a trace the operator. Returns what runs it, and whether that may be cached."""
    if not is_traced():
        choice = select(problem, describe(device), settings)
        return choice.run, choice.cacheable
    if not DRY_RUN.get():
        return RECORDERS[problem.primitive](problem, settings), False
    with no_dispatch_modes():
        select(problem, describe(device), settings)
    outputs = problem.outputs
    return lambda inputs: [inputs[0].new_empty_strided(s.shape, s.strides, dtype=s.dtype) for s in outputs], False
