"""The driver's `adam` commands. Each steps one parameter."""

from __future__ import annotations

import functools

import torch

from solvent.errors import UsageError
from solvent.miopen.driver import tensors
from solvent.miopen.driver.command import Base, Job, in_each_type
from solvent.miopen.driver.flags import Flag, Values, with_shared
from solvent.ops.adam.problem import STEP, AdamProblem

_COMMON = (
    Flag("F", "forw", "1", "0 or 1: there is only the step"),
    Flag("d", "dims", "64x32x128", "the parameter's shape"),
    Flag("l", "lr", "0.001", "the learning rate"),
    Flag("1", "beta1", "0.9", "the decay of the gradient's mean"),
    Flag("2", "beta2", "0.999", "the decay of its square's mean"),
    Flag("e", "eps", "0.00000001", "added to the denominator"),
    Flag("W", "weight_decay", "0", "the weight decay"),
)
_PYTORCH = (Flag("a", "amsgrad", "0", "1 for AMSGrad"), Flag("m", "maximize", "0", "1 ascends the gradient"))
_TRANSFORMERS = (Flag("c", "correct_bias", "1", "0 leaves out the bias corrections"),)
_AMP = (Flag("s", "scale", "65536", "what the gradient is divided by"), Flag("f", "found_inf", "0", "1 skips the step"))
_NAME = "Forward Adam"


def _jobs(rule: str, is_amp: bool, dtype: torch.dtype, values: Values) -> list[Job]:
    values.integer("forw", 0, 1)
    scalars = {name: values.bounded(name, 0) for name in ("lr", "beta1", "beta2", "eps", "weight_decay")}
    for name in ("beta1", "beta2"):
        if scalars[name] >= 1:
            raise UsageError(f"{values.name(name)} must be below 1, not {scalars[name]:g}")
    if is_amp:
        scalars |= {"grad_scale": values.integer("scale", 1, 2**31 - 1), "found_inf": values.switch("found_inf")}
    runs_in_pytorch = rule != "transformers"
    problem = AdamProblem(
        STEP,
        (tensors.from_lengths(values, "dims", dtype),),
        rule if runs_in_pytorch or values.switch("correct_bias") else "transformers_uncorrected",
        amsgrad=runs_in_pytorch and values.switch("amsgrad"),
        maximize=runs_in_pytorch and values.switch("maximize"),
        grad_dtype=torch.float16 if is_amp else None,
        scaled=is_amp,
    )

    def timing(seconds: float) -> list[str]:
        return [f"GPU Kernel Time {_NAME} Elapsed: {seconds * 1e3:f} ms"]

    return [Job(problem, _NAME, _NAME, timing, f"{_NAME} Verifies OK on CPU reference", scalars)]


BASES: dict[str, Base] = {}
for _rule, _plain, _amp, _own in (
    ("adam", "adam", "ampadam", _PYTORCH),
    ("adamw", "adamw", "ampadamw", _PYTORCH),
    ("transformers", "transformersadamw", "transformersampadamw", _TRANSFORMERS),
):
    BASES |= in_each_type(_plain, with_shared(*_COMMON, *_own), functools.partial(_jobs, _rule, False))
    BASES |= in_each_type(_amp, with_shared(*_COMMON, *_own, *_AMP), functools.partial(_jobs, _rule, True))
