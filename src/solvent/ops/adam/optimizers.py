"""`Adam`, `AdamW` and Transformers' `AdamW`, as optimizers of PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from solvent.core.calls import eager, is_traced
from solvent.ops.adam.batch import Batch, step_in_batches
from solvent.ops.adam.formula import Formula
from solvent.ops.adam.members import as_scalar, members_of, step_singly
from solvent.ops.adam.private_state import PrivateState
from solvent.ops.adam.problem import LOSS_SCALING, STEP

Group = dict[str, Any]


@dataclass
class _Schedule:
    """How a group's parameters were stepped last time."""

    params: Sequence[Tensor]
    batches: list[Batch] = field(default_factory=list)
    others: list[Tensor] = field(default_factory=list)
    """The parameters that had no gradient, or that must be looked at in every step."""


class _Optimizer(PrivateState):
    """The step that all of the family share. Counts of steps live on the parameter's GPU, so nothing synchronises."""

    _step_supports_amp_scaling = True
    """Makes `GradScaler` set the attributes `grad_scale` and `found_inf`, where it would otherwise wait for the GPU."""

    def forget_state(self) -> None:
        self._schedules: dict[int, _Schedule] = {}

    def _rule(self, group: Group) -> str:
        return "adamw" if group["decoupled_weight_decay"] else "adam"

    def _saved_step(self, step: Tensor, group: Group) -> Any:
        """The count as the optimizer that this one stands in for holds it."""
        return step if group["fused"] or group["capturable"] else step.cpu()

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for group in saved["param_groups"]:
            for key in group["params"]:
                if isinstance(step := saved["state"].get(key, {}).get(STEP), Tensor):
                    saved["state"][key] = {**saved["state"][key], STEP: self._saved_step(step, group)}
        return saved

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. `closure` evaluates the model again, and returns the loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_dynamo_compiling():  # Inductor's kernels and guards would be slower
            eager(self._step_groups)
        else:
            self._step_groups()
        return loss

    def _step_groups(self) -> None:
        # `GradScaler` gives no scale for gradients that it has already divided, and the number 0 if there are none.
        scaling = [x if (x := getattr(self, name, None)) is None else torch.as_tensor(x) for name in LOSS_SCALING]
        is_recorded = bool(self.defaults.get("differentiable"))
        with torch.set_grad_enabled(is_recorded):
            for index, group in enumerate(self.param_groups):
                numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"], *scaling
                formula = Formula(self._rule(group), bool(group.get("maximize")), *map(as_scalar, numbers))
                if is_recorded or is_traced():
                    step_singly(members_of(group["params"], self.own_state, bool(group.get("amsgrad"))), formula)
                else:
                    self._step_group(index, group, formula)

    def _step_group(self, index: int, group: Group, formula: Formula) -> None:
        params, last = group["params"], self._schedules.pop(index, None)
        if not (last and len(last.params) == len(params) and all(map(operator.is_, last.params, params))):
            last = _Schedule(tuple(params), others=list(params))
        schedule, pending, amsgrad = _Schedule(last.params), last.others, bool(group.get("amsgrad"))
        for batch in last.batches:
            if batch.step_again(self.own_state, formula, amsgrad):
                schedule.batches.append(batch)
            else:
                pending += batch.params
        if members := members_of(pending, self.own_state, amsgrad):
            schedule.batches += step_in_batches(members, formula, self.is_state_shared)
            batched = {id(param) for batch in schedule.batches for param in batch.params}
            pending = [param for param in pending if id(param) not in batched]
        schedule.others = pending
        self._schedules[index] = schedule


class Adam(_Optimizer, torch.optim.Adam):
    """As `torch.optim.Adam`. A step is always fused and can be captured, whatever the arguments say."""


class AdamW(_Optimizer, torch.optim.AdamW):
    """As `torch.optim.AdamW`."""


class TransformersAdamW(_Optimizer):
    """As the `AdamW` of Transformers up to 4.49, which decays weights after the update."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
    ) -> None:
        for name, value in {"lr": lr, "eps": eps, "weight_decay": weight_decay}.items():
            if not value >= 0:
                raise ValueError(f"{name} must be at least 0, not {value}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {betas}")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "correct_bias": correct_bias}
        super().__init__(params, defaults)

    def _rule(self, group: Group) -> str:
        return "transformers" if group["correct_bias"] else "transformers_uncorrected"

    def _saved_step(self, step: Tensor, group: Group) -> int:
        return int(step)
