"""`Adam`, `AdamW` and Transformers' `AdamW`, as optimizers of PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from solvent.core.calls import eager, is_traced
from solvent.ops.adam.formula import Formula
from solvent.ops.adam.loss_scaling import StepSupportsAmpScaling
from solvent.ops.adam.members import as_scalar, members_of, step_singly
from solvent.ops.adam.problem import LOSS_SCALING, STEP
from solvent.ops.adam.stepper import Stepper

Group = dict[str, Any]


class _Optimizer(torch.optim.Optimizer):
    """The step that all of the family share. Counts of steps live on the parameter's GPU, so nothing synchronises."""

    _stepper: Stepper
    """All of Solvent's own data is in one attribute, which wrappers such as Lightning's forward."""

    @property
    def state(self) -> Any:
        return self._stepper.share()

    @state.setter
    def state(self, state: Any) -> None:
        self._stepper = Stepper(state)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if "state" in attributes:
            self.state = attributes["state"]
        super().__setstate__({name: value for name, value in attributes.items() if name != "state"})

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

    _step_supports_amp_scaling = StepSupportsAmpScaling(step)

    def _step_groups(self) -> None:
        # `GradScaler` gives no scale for gradients that it has already divided, and the number 0 if there are none.
        scaling = [getattr(self, name, None) for name in LOSS_SCALING]
        scaling = [torch.tensor(float(x), device="cpu") if isinstance(x, int | float) else x for x in scaling]
        stepper, is_recorded = self._stepper, bool(self.defaults.get("differentiable"))
        stepper.begin_step()
        with torch.set_grad_enabled(is_recorded):
            for index, group in enumerate(self.param_groups):
                (beta1, beta2), amsgrad = group["betas"], bool(group.get("amsgrad"))
                numbers = group["lr"], beta1, beta2, group["eps"], group["weight_decay"], *scaling
                formula = Formula(self._rule(group), bool(group.get("maximize")), *map(as_scalar, numbers))
                if is_recorded or is_traced():
                    step_singly(members_of(group["params"], stepper.share(), amsgrad), formula)
                else:
                    stepper.step_group(index, group["params"], formula, amsgrad)


class Adam(_Optimizer, torch.optim.Adam):
    """As `torch.optim.Adam`. A step is always fused and can be captured, whatever the arguments say."""


class AdamW(_Optimizer, torch.optim.AdamW):
    """As `torch.optim.AdamW`."""


class TransformersAdamW(_Optimizer):
    """As the `AdamW` of Transformers up to 4.49, which decays weights after the update. It never warns."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
    ) -> None:
        for name, value in {"lr": lr, "eps": eps, "weight_decay": weight_decay}.items():
            if not value >= 0:
                raise ValueError(f"{name} must be at least 0, not {value}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {betas}")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "correct_bias": correct_bias}
        super().__init__(params, defaults)

    def _rule(self, group: Group) -> str:
        return (
            "transformers" if group.get("correct_bias", self.defaults["correct_bias"]) else "transformers_uncorrected"
        )

    def _saved_step(self, step: Tensor, group: Group) -> int:
        return int(step)
