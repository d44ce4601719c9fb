"""The driver's `CBAInfer` and `CAInfer` commands."""

from __future__ import annotations

import torch

from solvent.activations.spec import Activation
from solvent.miopen.driver.activation_modes import read_activation
from solvent.miopen.driver.command import Base, Job, in_each_type
from solvent.miopen.driver.commands import conv
from solvent.miopen.driver.flags import NO_EFFECT, Flag, Values, with_shared
from solvent.ops.fusion_plan.operators import Activate, BatchNorm, Bias, Convolution, Operator
from solvent.ops.fusion_plan.problem import FusionProblem
from solvent.runtime.dtypes import acc_dtype

_MODES = (
    "conv+bias+bn+activ",
    "conv+bn+activ",
    "bn+activ",
    "conv+bn",
    "conv+bias+activ",
    "conv+activ",
    "conv+bias",
)
_FROM_CONV = "_ck!HW@yx$pq#uv^ljgzIfOrP"
_DEFAULTS = {"in_d": "1"}


def _flags(mode: int) -> tuple[Flag, ...]:
    layer = (flag for flag in conv.FLAGS if flag.short in set(_FROM_CONV))
    return with_shared(
        Flag("F", "fusion_mode", str(mode), ", ".join(f"{number} {name}" for number, name in enumerate(_MODES))),
        Flag("J", "later_fusion_mode", "", "the same, as later drivers spell it"),
        Flag("n", "batchsize", "32", "batch size"),
        *(flag._replace(default=_DEFAULTS.get(flag.long, flag.default)) for flag in layer),
        Flag("m", "activMode", "3", "MIOpen's number, 0 to 10, or Solvent's name, such as gelu or elu:0.5"),
        Flag("A", "alpha", "1", "the numbered activation's alpha"),
        Flag("B", "beta", "0", "its beta"),
        Flag("G", "gamma", "1", "its gamma"),
        Flag("M", "bnMode", "0", "0 per activation, 1 spatial"),
        Flag("D", "dot_graph", "", NO_EFFECT),
    )


def _problem(dtype: torch.dtype, values: Values) -> FusionProblem:
    mode = values.integer("later_fusion_mode" if "later_fusion_mode" in values.given else "fusion_mode", 0, 6)
    names, operators = _MODES[mode].split("+"), list[Operator]()
    if "conv" in names:
        layer = conv.read_geometry(values, transposed=False)
        tensors = ("in_layout", layer.x), ("fil_layout", layer.w), ("out_layout", layer.y)
        x, w, y = (conv.read_tensor(values, flag, shape, dtype) for flag, shape in tensors)
        operators.append(Convolution(w, y, layer.stride, layer.padding, layer.dilation, layer.groups))
    else:
        sizes = ("batchsize", "in_channels", *("in_d", "in_h", "in_w")[3 - values.integer("spatial_dim", 2, 3) :])
        x = conv.read_tensor(values, "in_layout", tuple(values.integer(name, 1) for name in sizes), dtype)
    is_misnamed = values.logged and "conv" not in names and "activMode" in values.given  # it logs bnMode as -m
    is_spatial = values.switch("activMode" if is_misnamed else "bnMode")
    function = Activation("relu") if is_misnamed else read_activation(values, "activMode", ("alpha", "beta", "gamma"))
    if values.logged:
        values.notes.append("MIOpen does not log all of a fusion; ReLU and per-activation batch norm are the defaults")
        if dtype != torch.bfloat16:
            values.notes.append("the type is taken as written; MIOpen 3.3 logs fp16 as CBAInfer, bf16 as CBAInferfp16")
    wide = acc_dtype(dtype)
    others = {"bias": Bias(), "bn": BatchNorm(not is_spatial, scale=wide, running=wide), "activ": Activate(function)}
    return FusionProblem(x, (*operators, *(others[name] for name in names if name in others)))


def _timing(seconds: float) -> list[str]:
    return [f"GPU Fused Kernel {kind} Time Elapsed: {seconds * 1e3:f} ms" for kind in ("Min", "Avg")]


def _jobs(dtype: torch.dtype, values: Values) -> list[Job]:
    name = "Forward Activation"
    return [Job(_problem(dtype, values), "Fused Kernel", name, _timing, f"{name} Verifies on CPU and GPU")]


BASES: dict[str, Base] = in_each_type("CBAInfer", _flags(0), _jobs) | in_each_type("CAInfer", _flags(5), _jobs)
