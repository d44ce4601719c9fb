"""Parameters that one Adam problem steps together, and the quick test that they have not changed since."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import CALLS
from solvent.core.options import CURRENT
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.dispatch import runner
from solvent.framework.kernel_solver import RepeatedInputs
from solvent.kernels.tensor_lists import MAX_TENSORS
from solvent.ops.adam.formula import Formula
from solvent.ops.adam.members import Member, step_singly
from solvent.ops.adam.problem import DEVICE_SCALARS, LOSS_SCALING, STEP, AdamProblem, moment_names
from solvent.runtime.torch_internals import TensorGuards

MAX_PARAMETERS = MAX_TENSORS
"""The GPU starts on one batch while the host reads the addresses of the next."""
_ADDRESS, _GRAD = Tensor.data_ptr, operator.attrgetter("grad")


class Batch:
    """Plain parameters of one device and type. It holds no gradient, and no state that the user could want to free."""

    def __init__(self, members: Sequence[Member], is_state_shared: bool) -> None:
        params, _, moments, grads = zip(*members, strict=True)
        self.params, self._device, amsgrad = params, params[0].device, len(moments[0]) > len(moment_names(False))
        specs = tuple(TensorSpec(tuple(param.shape), param.stride(), param.dtype) for param in params)
        self._problem = AdamProblem(STEP, specs, amsgrad=amsgrad, grad_dtype=grads[0].dtype)
        inputs = _fixed_inputs(members)
        self._inputs = None if is_state_shared else inputs
        self._addresses = [*map(_ADDRESS, inputs if is_state_shared else params)]
        self._workspaces: dict[Any, Tensor] = {}
        # A change of device, type or layout gives a tensor new memory, but a transposed view keeps its address.
        self._transposable = [param for param in params if _has_equal_axes(param)]
        self._fit = TensorGuards(*grads, *self._transposable, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def step(self, members: Sequence[Member], formula: Formula) -> None:
        """The first step, on the members that the batch was made of."""
        self._run(_fixed_inputs(members), [member.grad for member in members], formula)
        torch.autograd.graph.increment_version(self.params)

    def step_again(self, state: Mapping[Tensor, Any], formula: Formula, amsgrad: bool) -> bool:
        """Steps the parameters that have a gradient, unless one is unlike the first, or another tensor has moved."""
        grads, stepped = [*map(_GRAD, self.params)], self.params
        if not self._fit(*grads, *self._transposable):
            pairs = [*zip(self.params, grads, strict=True)]
            if not self._fit(*[param.detach() if grad is None else grad for param, grad in pairs], *self._transposable):
                return False
            absent, stepped = self.params[0].new_empty(0), tuple(param for param, grad in pairs if grad is not None)
            grads = [absent if grad is None else grad for grad in grads]
        try:
            inputs = self._inputs or self._look_up(state)
            addresses = [*map(_ADDRESS, self.params if self._inputs else inputs)]
        except (KeyError, TypeError, RuntimeError):  # the state was cleared, or replaced by what is no plain tensor
            return False
        if amsgrad != self._problem.amsgrad or addresses != self._addresses:
            return False
        if stepped:
            self._run(inputs, grads, formula)
            torch.autograd.graph.increment_version(stepped)
        return True

    def _look_up(self, state: Mapping[Tensor, Any]) -> RepeatedInputs:
        states, inputs = [*map(state.__getitem__, self.params)], RepeatedInputs(self.params)
        for name in (STEP, *moment_names(self._problem.amsgrad)):
            inputs += map(operator.itemgetter(name), states)
        return inputs

    def _run(self, inputs: RepeatedInputs, grads: Sequence[Tensor], formula: Formula) -> None:
        """`inputs` has the parameters and their state so far."""
        device, tensors = self._device, {}
        for name in DEVICE_SCALARS:
            # A CPU tensor is read as a number, which costs no synchronisation.
            if isinstance(value := getattr(formula, name), Tensor) and (name in LOSS_SCALING or not value.is_cpu):
                tensors[name] = value.to(device, non_blocking=device.type != "cpu")
        kinds = tuple([(name, tensor.dtype) for name, tensor in tensors.items()])
        key = str(self._problem), device, formula.rule, formula.maximize, kinds, CURRENT.get()
        if (found := CALLS.get(key)) is None:
            specs: dict[str, Any] = {name: TensorSpec.dense((), dtype) for name, dtype in kinds}
            problem = replace(self._problem, rule=formula.rule, maximize=formula.maximize, **specs)
            run, cacheable = runner(problem, device, CURRENT.get())
            found = run, operator.attrgetter(*problem.scalars)
            self._workspaces.clear()
            if cacheable:
                CALLS.put(key, found)
        run, numbers = found
        inputs.fixed, inputs.workspaces = len(inputs), self._workspaces
        inputs += [*grads, *tensors.values(), *map(float, numbers(formula))]
        try:
            run(inputs)
        finally:
            del inputs[inputs.fixed :]


def _fixed_inputs(members: Sequence[Member]) -> RepeatedInputs:
    params, steps, moments, _ = zip(*members, strict=True)
    return RepeatedInputs(itertools.chain(params, steps, *zip(*moments, strict=True)))


def batches_of(members: Iterable[Member], is_state_shared: bool) -> list[Batch]:
    """Batches of plain members."""
    return [Batch(chosen, is_state_shared) for chosen in _divided(members)]


def step_anew(members: Sequence[Member], formula: Formula, is_state_shared: bool) -> list[Batch]:
    """Steps any members, and returns the batches that can serve the next step too."""
    if not members:
        return []
    plain: list[Member] = []
    viewed: list[Member] = []
    singles: list[Member] = []
    for member in members:
        if member.is_plain:
            plain.append(member)
        else:
            view = member.viewed(may_copy_grad=formula.grad_scale is None)
            (viewed if view.is_plain else singles).append(view)
    lasting = _divided(plain)
    batches = [(Batch(chosen, is_state_shared), chosen) for chosen in lasting + _divided(viewed)]
    for batch, chosen in batches:
        batch.step(chosen, formula)
    step_singly(singles, formula)
    return [batch for batch, _ in batches[: len(lasting)]]


def _divided(members: Iterable[Member]) -> list[list[Member]]:
    """With the largest parameters first, little is left for the GPU to do when the host has finished."""
    kinds: dict[Any, list[Member]] = {}
    for member in sorted(members, key=lambda member: -member.param.numel()):
        kinds.setdefault((member.param.device, member.param.dtype, member.grad.dtype), []).append(member)
    parts = []
    for alike in kinds.values():
        # Parameters that share memory must be stepped one after the other.
        length = 1 if _share_memory(member.param for member in alike) else MAX_PARAMETERS
        ends = range(len(alike), 0, -length)[::-1]  # the first batch is the short one, so the GPU starts sooner
        parts += [alike[max(0, end - length) : end] for end in ends]
    return parts


def _has_equal_axes(param: Tensor) -> bool:
    sizes = [size for size in param.shape if size > 1]
    return len(set(sizes)) < len(sizes)


def _share_memory(params: Iterable[Tensor]) -> bool:
    spans = sorted((param.data_ptr(), param.nbytes) for param in params)
    return any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans))
