"""The driver's `layernorm`, `addlayernorm`, `t5layernorm` and `groupnorm` commands."""

from __future__ import annotations

from dataclasses import replace

import torch

from solvent.framework.problem import FORWARD
from solvent.miopen.driver import tensors
from solvent.miopen.driver.activation_modes import fused_activation
from solvent.miopen.driver.command import Job, in_each_type
from solvent.miopen.driver.flags import Flag, Values, with_shared
from solvent.miopen.driver.passes import WITH_ERROR, Wording, direction_flag, directions
from solvent.ops.norm.problem import NormProblem

_INPUT = Flag("X", "input", "100x3x32x32", tensors.TENSOR), *tensors.size_flags(100, 3, 0, 32, 32, older=True)
_FIRST = Flag("o", "normalized_dim", "3", "the first of the normalised dimensions, which go on to the last")
_GROUPS = Flag("g", "num_groups", "4", "groups; as many as channels make an instance norm")


def _flags(direction: int, plain_mode: int, default_mode: int, *own: Flag) -> tuple[Flag, ...]:
    return with_shared(
        direction_flag(direction),
        *own,
        Flag("m", "mode", str(default_mode), f"{plain_mode} without parameters, {plain_mode + 1} with them"),
        Flag("e", "eps", "0.00001", "epsilon"),
        Flag("", "activ_mode", "0", "a fused activation, by MIOpen's number or Solvent's name"),
        Flag("", "activ_alpha", "1", "its alpha"),
        Flag("", "activ_beta", "1", "its beta"),
    )


def _jobs(values: Values, plain: NormProblem, plain_mode: int, wording: Wording) -> list[Job]:
    """A norm's jobs. MIOpen numbers all its norms' modes in one list, but describes each norm's as 0 and 1 too."""
    modes = dict.fromkeys(map(str, (0, 1, plain_mode, plain_mode + 1)))
    weight = plain.x.dtype if int(values.choice("mode", list(modes))) % 2 else None
    bias = None if plain.rms else weight
    problem = replace(plain, weight=weight, bias=bias, activation=fused_activation(values), saved=True)
    return directions(values, problem, wording, eps=values.bounded("eps", 0))


def _over_last(dtype: torch.dtype, values: Values) -> NormProblem:
    x = tensors.from_either(values, dtype)
    if values.logged and "normalized_dim" not in values.given:  # logs lack it, and the default suits only 4D
        values.notes.append("MIOpen does not log which dimensions a layer norm covers; the last one is taken")
        return NormProblem(FORWARD, x, last=1)
    return NormProblem(FORWARD, x, last=len(x.shape) - values.integer("normalized_dim", 0, len(x.shape) - 1))


def _layer(dtype: torch.dtype, values: Values) -> list[Job]:
    return _jobs(values, _over_last(dtype, values), 0, Wording("{} LayerNorm"))


def _add(dtype: torch.dtype, values: Values) -> list[Job]:
    plain = _over_last(dtype, values)
    return _jobs(values, replace(plain, residual=plain.x), 2, Wording("{} AddLayerNorm"))


def _t5(dtype: torch.dtype, values: Values) -> list[Job]:
    plain = NormProblem(FORWARD, tensors.from_either(values, dtype), last=1, rms=True)
    return _jobs(values, plain, 4, Wording("{} T5LayerNorm"))


def _group(dtype: torch.dtype, values: Values) -> list[Job]:
    plain = NormProblem(FORWARD, tensors.from_sizes(values, dtype), groups=values.integer("num_groups", 1))
    return _jobs(values, plain, 0, Wording("{} GroupNorm", WITH_ERROR))


_GROUP_FLAGS = _flags(1, 0, 0, *tensors.size_flags(32, 32, 14, 14, 14), _GROUPS, tensors.LAYOUT)
BASES = {
    **in_each_type("layernorm", _flags(1, 0, 0, *_INPUT, _FIRST), _layer),
    **in_each_type("addlayernorm", _flags(1, 2, 2, *_INPUT, _FIRST), _add),
    **in_each_type("t5layernorm", _flags(0, 4, 5, *_INPUT), _t5),
    **in_each_type("groupnorm", _GROUP_FLAGS, _group),
}
