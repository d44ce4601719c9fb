"""PyTorch's fused Adam."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.adam import adam

from solvent.core.invoker import Tensors
from solvent.framework.vendor_solver import Vendor, vendor_preference
from solvent.ops.adam.problem import STEP, AdamProblem, moment_names
from solvent.runtime.device import Device

_KEYWORDS = {name: f"{name}s" for name in ("param", "grad", *moment_names(amsgrad=True))} | {STEP: "state_steps"}


class VendorAdam(Vendor[AdamProblem]):
    def refusal(self, problem: AdamProblem, device: Device) -> str | None:
        if problem.rule not in ("adam", "adamw"):
            return "has only PyTorch's rules"
        if problem.grad_dtype:
            return "needs gradients of the parameters' type"
        if problem.beta1 or problem.beta2:
            return "needs the betas as numbers"
        if problem.scaled:
            return "cannot scale gradients by a number"
        if any(spec and spec.dtype != torch.float32 for spec in (problem.lr, problem.grad_scale, problem.found_inf)):
            return "needs its scalar tensors in fp32"
        return None

    def preference(self, problem: AdamProblem, device: Device) -> float:
        # On a GPU it subtracts the decay, which turns an infinite parameter into NaN. PyTorch's default does not.
        return 0.4 if device.is_gpu and problem.rule == "adamw" else vendor_preference(device)

    def function(self, problem: AdamProblem, device: Device) -> Callable[..., Tensors]:
        flags: dict[str, Any] = {"amsgrad": problem.amsgrad, "maximize": problem.maximize}
        flags |= {"fused": True, "decoupled_weight_decay": problem.rule == "adamw"}

        def step(*inputs: Any) -> Tensors:
            given = problem.by_name(inputs)
            has_grad = [grad.numel() for grad in given["grad"]]
            lists: dict[str, Any] = {
                keyword: [*itertools.compress(given.pop(name, ()), has_grad)] for name, keyword in _KEYWORDS.items()
            }
            if problem.found_inf:  # it skips only at exactly 1, but `GradScaler` adds up the findings of all GPUs
                given["found_inf"] = (given["found_inf"] != 0).float()
            adam(**(given | flags | lists))
            return ()

        return step


SOLVERS = (VendorAdam("adam.vendor.step", STEP),)
