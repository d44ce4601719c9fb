"""The driver's `activ` and `prelu` commands."""

from __future__ import annotations

import torch

from solvent.framework.problem import FORWARD
from solvent.miopen.driver import tensors
from solvent.miopen.driver.activation_modes import read_activation
from solvent.miopen.driver.command import Job, in_each_type
from solvent.miopen.driver.flags import Flag, Values, with_shared
from solvent.miopen.driver.passes import Wording, direction_flag, directions
from solvent.ops.activation.problem import ActivationProblem

_ACTIV = with_shared(
    direction_flag(0),
    *tensors.size_flags(100, 3, 0, 32, 32),
    Flag("m", "mode", "3", "MIOpen's number, 0 to 10, or Solvent's name, such as gelu or elu:0.5"),
    Flag("A", "alpha", "1", "the numbered function's alpha"),
    Flag("B", "beta", "1", "its beta"),
    Flag("G", "gamma", "1", "its gamma"),
    tensors.LAYOUT,
)
_PRELU = with_shared(
    direction_flag(2),
    Flag("D", "input", "256x4x1x1x8723", "the shape"),
    Flag("", "DimLengths", "", "the shape, as older drivers name it"),
    Flag("", "weight", "", "the slopes, as MIOpen's log names them"),
    Flag("P", "NumParameters", "1", "the slopes: 1, or one for each channel"),
    tensors.LAYOUT,
)


def _activ(dtype: torch.dtype, values: Values) -> list[Job]:
    function = read_activation(values, "mode", ("alpha", "beta", "gamma"))
    problem = ActivationProblem(FORWARD, tensors.from_sizes(values, dtype), function)
    return directions(values, problem, Wording("{} Activation", "Verifies on CPU and GPU", stats="{}-activ"))


def _prelu(dtype: torch.dtype, values: Values) -> list[Job]:
    shape = tensors.from_lengths(values, "DimLengths" if "DimLengths" in values.given else "input", dtype).shape
    x = tensors.dense(shape, dtype, values.name("layout"), values.text("layout"))
    slopes = values.integer("weight" if "weight" in values.given else "NumParameters", 1)
    problem = ActivationProblem(FORWARD, x, slopes=slopes)
    return directions(values, problem, Wording("{} PReLU"))


BASES = in_each_type("activ", _ACTIV, _activ) | in_each_type("prelu", _PRELU, _prelu)
