"""Adam's step of one parameter in PyTorch's operators. It never synchronises, and autograd can follow it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvent.runtime.dtypes import acc_dtype

Number = Any
"""A float or a 0-d tensor."""


class Formula(NamedTuple):
    """The fields of an `AdamProblem` that choose the formula, and the scalars."""

    rule: str
    maximize: bool
    lr: Number
    beta1: Number
    beta2: Number
    eps: float
    weight_decay: float
    grad_scale: Number = None
    found_inf: Number = None

    def advance(self, step: Tensor) -> Number:
        """Counts a step. Returns the count as the bias corrections take it, which is never 0."""
        step += 1 if self.found_inf is None else self.found_inf == 0
        return max(float(step), 1.0) if step.is_cpu else step.double().clamp_(min=1)

    def update(self, tensors: Mapping[str, Tensor], count: Number, stores_grad: bool) -> None:
        """Changes the parameter and its moments, which `tensors` holds with the gradient under the problem's names."""
        is_skipped = self.found_inf is not None and self.found_inf != 0  # a tensor, if `found_inf` is one
        if is_skipped is True:
            return
        dtype = acc_dtype(tensors["param"].dtype)
        # Autograd may save what it reads, and must not see that overwritten.
        old = {name: tensor.to(dtype, copy=torch.is_grad_enabled()) for name, tensor in tensors.items()}
        new = self._new_values(old, count)
        if not stores_grad:
            del new["grad"]
        for name, value in new.items():
            tensors[name].copy_(value if is_skipped is False else torch.where(is_skipped, old[name], value))

    def _new_values(self, old: Mapping[str, Tensor], count: Number) -> dict[str, Tensor]:
        lr, beta1, beta2 = (x.double() if isinstance(x, Tensor) else x for x in (self.lr, self.beta1, self.beta2))
        param, grad = old["param"], old["grad"] if self.grad_scale is None else old["grad"] / self.grad_scale
        slope, shrinks = -grad if self.maximize else grad, self.weight_decay != 0 and self.rule != "adam"
        if self.weight_decay != 0 and self.rule == "adam":
            slope = slope + self.weight_decay * param
        mean = (beta1 * old["exp_avg"]).add_((1 - beta1) * slope)
        square = (beta2 * old["exp_avg_sq"]).addcmul_((1 - beta2) * slope, slope)
        new = {"grad": grad, "exp_avg": mean, "exp_avg_sq": square}
        if "max_exp_avg_sq" in old:
            new["max_exp_avg_sq"] = square = torch.maximum(old["max_exp_avg_sq"], square)
        step_size, eps, kept = lr, self.eps, 1 - lr * self.weight_decay
        if self.rule != "transformers_uncorrected":
            root = (1 - beta2**count) ** 0.5
            step_size = lr * root / (1 - beta1**count)
            eps = eps if self.rule == "transformers" else eps * root
        if shrinks and self.rule != "adamw":  # shrinking after the update shrinks the update too
            step_size = step_size * kept
        return new | {
            "param": torch.addcdiv(kept * param if shrinks else param, -step_size * mean, square.sqrt() + eps)
        }
