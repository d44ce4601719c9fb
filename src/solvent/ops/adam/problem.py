"""Adam problems."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.memory_format import packed_like
from solvent.framework.named_problem import NamedProblem, Specs
from solvent.framework.problem_lines import TensorList, check_spec
from solvent.runtime.dtypes import FLOAT_TYPES, type_names

STEP = "step"
STEP_COUNT = TensorSpec.dense((), torch.float32)
RULES = ("adam", "adamw", "transformers", "transformers_uncorrected")
"""`adam` adds the weight decay to the gradient, and `adamw` shrinks the parameter before the update.

Transformers' rules shrink it afterwards, and leave the denominator without its bias correction.
"""
SCALARS = {"lr": 0.25, "beta1": 0.8, "beta2": 0.95, "eps": 0.125, "weight_decay": 0.5}
"""With these values, which checks use, a term that is missing or misplaced shows even in 16 bits."""
LOSS_SCALING = {"grad_scale": 4.0, "found_inf": 0.0}
DEVICE_SCALARS = ("lr", "beta1", "beta2", *LOSS_SCALING)
_MIN_CHECKED_ELEMENTS = 2**13
"""More than a kernel's block, so that a check covers whole blocks."""


@dataclass(frozen=True)
class AdamProblem(NamedProblem):
    """One step of a list of parameters, in place. Each has its own count of steps, which goes up by one.

    A parameter has no gaps, and its gradient and moments lie in memory as it does. The alignments only place the test
    data: gradients move between steps, so a solver must take any. A gradient that a call gives as an empty tensor
    leaves that parameter and its state alone, so that parameters which sit out a step make no new problem.
    """

    primitive: ClassVar[str] = "adam"
    directions: ClassVar = (STEP,)
    choices: ClassVar = {"rule": RULES}

    direction: str
    param: TensorList
    rule: str = "adam"
    amsgrad: bool = False
    maximize: bool = False
    grad_dtype: torch.dtype | None = None
    """The gradients' type, where it is not the parameters'."""
    scaled: bool = False
    """Whether a call gives the numbers `grad_scale`, which divides the gradients, and `found_inf`, which skips it."""
    lr: TensorSpec | None = None
    """This field and the next four give a scalar as a 0-d tensor on the device, in place of a number."""
    beta1: TensorSpec | None = None
    beta2: TensorSpec | None = None
    grad_scale: TensorSpec | None = None
    """With this tensor the divided gradients are also stored, as `GradScaler` expects."""
    found_inf: TensorSpec | None = None
    deterministic: bool = False

    def canonicalize(self) -> None:
        if not self.param:
            raise UsageError("param must hold at least one tensor")
        for spec in set(self.param):
            check_spec("every param", spec, (self.dtype,))
            if spec.strides != packed_like(spec).strides:
                raise UsageError(f"param={spec} has gaps or repeats in its memory")
        for name in DEVICE_SCALARS:
            if (spec := getattr(self, name)) and spec.shape:
                raise UsageError(f"{name} must be a scalar, not {spec}")
        if self.grad_dtype not in (None, *FLOAT_TYPES):
            raise UsageError(f"grad_dtype must be one of {type_names()}")
        self.set(grad_dtype=None if self.grad_dtype == self.dtype else self.grad_dtype)

    def tensors(self) -> tuple[Specs, Specs]:
        grad = self.param
        if self.grad_dtype:
            size = self.grad_dtype.itemsize
            grad = tuple(replace(spec, dtype=self.grad_dtype, alignment=max(spec.alignment, size)) for spec in grad)
        lists = {"param": self.param, STEP: (STEP_COUNT,) * len(self.param)}
        lists |= dict.fromkeys(moment_names(self.amsgrad), self.param)
        scalars = {name: spec for name in DEVICE_SCALARS if (spec := getattr(self, name))}
        return {**lists, "grad": grad, **scalars}, {}

    @property
    def in_place(self) -> Collection[str]:
        return "param", STEP, *moment_names(self.amsgrad), *["grad"] * bool(self.grad_scale)

    @property
    def scalars(self) -> dict[str, float]:
        usual = SCALARS | LOSS_SCALING if self.scaled else SCALARS
        return {name: value for name, value in usual.items() if not getattr(self, name, None)}

    @property
    def bytes(self) -> int:
        return self.data_bytes + self.updated_bytes

    def halved(self) -> AdamProblem | None:
        """The list keeps its length, which decides the launches, and its largest tensors are cut."""
        limit = max(spec.numel for spec in self.param) // 2
        param = tuple(
            spec if spec.numel <= limit else replace(spec, shape=(limit,), strides=(1,)) for spec in self.param
        )
        return replace(self, param=param) if limit >= _MIN_CHECKED_ELEMENTS else None

    @property
    def flops(self) -> int:
        return 14 * sum(spec.numel for spec in self.param)


def moment_names(amsgrad: bool) -> tuple[str, ...]:
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if amsgrad else ("exp_avg", "exp_avg_sq")
