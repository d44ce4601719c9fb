"""Adam's reference and test data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from solvent.framework.named_primitive import NamedPrimitive, Reference
from solvent.framework.named_problem import Given
from solvent.ops.adam.problem import LOSS_SCALING, SCALARS, STEP, AdamProblem

_USUAL = SCALARS | LOSS_SCALING


class Adam(NamedPrimitive[AdamProblem]):
    name = "adam"
    problem_type = AdamProblem
    elementwise = True
    self_test = ("adam step fp32 param=64x64,5 rule=adamw",)

    def adjust(self, problem: AdamProblem, name: str, flat: Tensor, exact: bool, generator: torch.Generator) -> None:
        if name == STEP:
            flat.random_(0, 12, generator=generator)
        elif name.endswith("exp_avg_sq"):
            flat.abs_()
        elif name in _USUAL:
            flat.fill_(_USUAL[name])

    def reference(self, problem: AdamProblem, given: Given) -> Mapping[str, Sequence[Reference]]:
        lists = {name: value for name, value in given.items() if isinstance(value, list)}
        numbers = {name: float(value) for name, value in given.items() if name not in lists}
        steps = [
            _step(problem, dict(zip(lists, tensors, strict=True)), **numbers)
            for tensors in zip(*lists.values(), strict=True)
        ]
        return {name: [step[name] for step in steps] for name in problem.in_place}


def _step(
    problem: AdamProblem,
    old: Mapping[str, Tensor],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    grad_scale: float = 1.0,
    found_inf: float = 0.0,
) -> dict[str, Reference]:
    """One parameter's step. Beside each value goes the sum of its terms' sizes, which bounds its rounding errors."""
    if found_inf:
        return {name: Reference(tensor) for name, tensor in old.items()}
    param, count, grad = old["param"], float(old[STEP]) + 1, old["grad"] / grad_scale
    new = {STEP: Reference(old[STEP] + 1), "grad": Reference(grad, 2 * grad.abs())}
    penalty = weight_decay * param * (problem.rule == "adam")
    slope, slope_size = (-grad if problem.maximize else grad) + penalty, grad.abs() + penalty.abs()
    mean, mean_size = (
        beta1 * a + (1 - beta1) * b for a, b in ((old["exp_avg"], slope), (old["exp_avg"].abs(), slope_size))
    )
    square, square_size = (beta2 * old["exp_avg_sq"] + (1 - beta2) * each**2 for each in (slope, slope_size))
    new |= {"exp_avg": Reference(mean, 4 * mean_size), "exp_avg_sq": Reference(square, 6 * square_size)}
    if problem.amsgrad:
        square, square_size = (each.maximum(old["max_exp_avg_sq"]) for each in (square, square_size))
        new["max_exp_avg_sq"] = Reference(square, 6 * square_size)
    first, second = (1 - beta**count * (problem.rule != "transformers_uncorrected") for beta in (beta1, beta2))
    kept = 1 - lr * weight_decay * (problem.rule != "adam")
    if problem.rule.startswith("transformers"):
        rate = kept * lr * second**0.5 / first / (square.sqrt() + eps)
    else:
        rate = lr / first / ((square / second).sqrt() + eps)
    move_size = rate.abs() * mean_size * (square_size / square).nan_to_num(1.0, 1.0)
    return new | {"param": Reference(kept * param - rate * mean, 2 * param.abs() + 16 * move_size)}


PRIMITIVE = Adam()
