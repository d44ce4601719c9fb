"""Parameters that one Adam problem steps together, and the quick test that they have not changed since."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from solvent.core.calls import CALLS
from solvent.core.options import CURRENT
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.dispatch import runner
from solvent.framework.kernel_solver import RepeatedInputs
from solvent.kernels.tensor_lists import MAX_TENSORS
from solvent.ops.adam.formula import Formula
from solvent.ops.adam.members import Member, step_singly
from solvent.ops.adam.problem import DEVICE_SCALARS, LOSS_SCALING, STEP, AdamProblem, moment_names

MAX_PARAMETERS = MAX_TENSORS
"""The GPU starts on one batch while the host reads the addresses of the next."""
_ADDRESS, _GRAD = Tensor.data_ptr, operator.attrgetter("grad")


class Batch:
    """Plain parameters of one device and type. It holds no gradient, and no state that the user could want to free."""

    def __init__(self, members: Sequence[Member], is_state_shared: bool) -> None:
        params, _, moments, grads = zip(*members, strict=True)
        self.params, self._device, self._amsgrad = params, params[0].device, len(moments[0]) > len(moment_names(False))
        specs = tuple(TensorSpec(tuple(param.shape), param.stride(), param.dtype) for param in params)
        self._problem = AdamProblem(STEP, specs, amsgrad=self._amsgrad, grad_dtype=grads[0].dtype)
        inputs = _fixed_inputs(members)
        self._inputs = None if is_state_shared else inputs
        self._addresses = [*map(_ADDRESS, inputs if is_state_shared else params)]
        self._workspaces: dict[Any, Tensor] = {}
        # One call checks each gradient's class, type, device, shape and strides, many times faster than Python could.
        self._fit = TensorGuards(*grads, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def step(self, members: Sequence[Member], formula: Formula) -> None:
        """The first step, on the members that the batch was made of."""
        self._run(_fixed_inputs(members), [member.grad for member in members], formula)

    def step_again(self, state: Mapping[Tensor, Any], formula: Formula, amsgrad: bool) -> bool:
        """Steps the parameters, unless a gradient is missing or unlike the first, or another tensor has moved.

        A change of device, type or layout gives a tensor new memory, so its address stands for all of those.
        """
        grads = [*map(_GRAD, self.params)]
        if amsgrad != self._amsgrad or not self._fit(*grads):
            return False
        try:
            inputs = self._inputs or self._look_up(state)
            addresses = [*map(_ADDRESS, self.params if self._inputs else inputs)]
        except (KeyError, TypeError, RuntimeError):  # the state was cleared, or replaced by what is no plain tensor
            return False
        if is_unmoved := addresses == self._addresses:
            self._run(inputs, grads, formula)
        return is_unmoved

    def _look_up(self, state: Mapping[Tensor, Any]) -> RepeatedInputs:
        states, inputs = [*map(state.__getitem__, self.params)], RepeatedInputs(self.params)
        for name in (STEP, *moment_names(self._amsgrad)):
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
        torch.autograd.graph.increment_version(self.params)


def _fixed_inputs(members: Sequence[Member]) -> RepeatedInputs:
    params, steps, moments, _ = zip(*members, strict=True)
    return RepeatedInputs(itertools.chain(params, steps, *zip(*moments, strict=True)))


def step_in_batches(members: Iterable[Member], formula: Formula, is_state_shared: bool) -> list[Batch]:
    """Steps the members, and returns the batches that can serve the next step too."""
    kinds: dict[tuple[bool, Any, Any, Any], list[Member]] = {}
    singles = []
    for member in members:
        is_plain = member.is_plain
        view = member if is_plain else member.viewed(may_copy_grad=formula.grad_scale is None)
        if is_plain or view.is_plain:
            kinds.setdefault((is_plain, view.param.device, view.param.dtype, view.grad.dtype), []).append(view)
        else:
            singles.append(view)
    lasting = []
    for (is_plain, *_), alike in kinds.items():
        if _share_memory([member.param for member in alike]):  # they must be stepped one after the other
            batches = [[member] for member in alike]
        else:
            # With the largest first, little is left for the GPU to do when the host has finished.
            alike.sort(key=lambda member: -member.param.numel())
            batches = [alike[start : start + MAX_PARAMETERS] for start in range(0, len(alike), MAX_PARAMETERS)]
        for chosen in batches:
            (batch := Batch(chosen, is_state_shared)).step(chosen, formula)
            lasting += [batch] * is_plain
    step_singly(singles, formula)
    return lasting


def _share_memory(params: Iterable[Tensor]) -> bool:
    spans = sorted((param.data_ptr(), param.nbytes) for param in params)
    return any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans))
