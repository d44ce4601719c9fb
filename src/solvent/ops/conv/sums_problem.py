"""Dgrad together with the first backward pass of the norm that gave the convolution its input."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, TypeVar

import torch

from solvent.activations.spec import Activation
from solvent.errors import UsageError
from solvent.framework.named_problem import NamedProblem, Specs
from solvent.framework.problem_lines import Line
from solvent.ops.batch_norm.problem import BACKWARD, GATHER, SAVED, BatchNormProblem, mask_of
from solvent.ops.conv.problem import BACKWARD_DATA, ConvProblem
from solvent.ops.norm.problem import SUMS as GROUP_SUMS
from solvent.ops.norm.problem import NormProblem

T = TypeVar("T")
SUMS = "sums"
_SUMS = ("terms", "dscale", "dbias")
_NORM = {"x": "norm_input", "y": "norm_output", "bias": "shift"} | {n: n for n in ("scale", *SAVED, *_SUMS)}
_SHORTCUT = {"x": "shortcut_input", "y": "norm_output"} | {n: f"shortcut_{n}" for n in ("scale", *SAVED, *_SUMS)}
_GROUP = {"x": "norm_input", "weight": "scale", "bias": "shift", "mean": "saved_mean", "invstd": "saved_invstd"}
_GROUP |= {name: name for name in GROUP_SUMS}
_OWN_WORDS = ("activation", "scale", "shift", "after_residual", "mask", "shortcut", "norm_groups")


@dataclass(frozen=True)
class SumsProblem(NamedProblem):
    """The gradient x of activation(batch_norm(norm_input)), and the sums that the norm's own gradients need.

    The outputs are x, and the `terms`, `dscale` and `dbias` of batch norm's `gather` stage, so that its `apply` stage
    is all that is left. The norm's large tensors are laid out like x.
    """

    primitive: ClassVar[str] = "conv"
    directions: ClassVar = (SUMS,)
    math_modes: ClassVar = ConvProblem.math_modes
    conv: ConvProblem
    activation: Activation | None = None
    scale: torch.dtype | None = None
    shift: torch.dtype | None = None
    after_residual: bool = False
    """Whether the activation is a ReLU after a residual. Then `norm_output` gives its slope, which x includes."""
    mask: bool = False
    """Whether that slope is also given as batch norm's `mask`, which is quicker to read."""
    shortcut: bool = False
    """Whether that residual had a norm too, with vectors of the same types, whose sums are further outputs."""
    norm_groups: int | None = None
    """Makes it a group norm with so many groups. The outputs after x are then that norm's `SUMS`."""
    direction: str = field(default=SUMS, init=False)
    deterministic: bool = field(init=False)

    def canonicalize(self) -> None:
        conv = self.conv
        if conv.direction != BACKWARD_DATA or conv.features or set(conv.terms) - {"residual"}:
            raise UsageError("a sums problem is a bwd problem whose epilogue is at most a residual")
        if conv.activation or conv.scaled or not (conv.x.is_channels_first or conv.x.is_channels_last):
            raise UsageError("a sums problem is not scaled, and its x is in channels first or last")
        if (self.mask or self.shortcut) and not self.after_residual:
            raise UsageError("mask and shortcut need after_residual")
        if self.norm_groups is not None and self.after_residual:
            raise UsageError("after_residual needs a batch norm")
        self.set(deterministic=conv.deterministic)
        self.tensors()  # the norm's problem checks the other fields

    @functools.cached_property
    def norm(self) -> BatchNormProblem | NormProblem:
        """The norm's pass as a problem of its own."""
        x = self.conv.x
        if self.norm_groups is not None:
            fields: dict[str, Any] = {"weight": self.scale, "bias": self.shift, "activation": self.activation}
            fields |= {"dy": x, "deterministic": self.conv.deterministic}
            return NormProblem(BACKWARD, x, groups=self.norm_groups, statistics_only=True, **fields)
        return BatchNormProblem(
            BACKWARD,
            x,
            not x.is_channels_first,
            scale=self.scale,
            bias=self.shift,
            saved=True,
            activation=self.activation,
            dy=x,
            y=x if self.after_residual else None,
            deterministic=self.conv.deterministic,
            stage=GATHER,
        )

    @property
    def dtype(self) -> torch.dtype:
        return self.conv.dtype

    @property
    def type_word(self) -> str:
        return self.conv.type_word

    def line_values(self) -> dict[str, Any]:
        return self.conv.line_values() | {name: getattr(self, name) for name in _OWN_WORDS}

    @classmethod
    def from_line(cls, line: Line) -> Self:
        own, layer = Line(cls.primitive, [SUMS, line.kind], [line.kind]), line
        own.update({name: layer.pop(name) for name in _OWN_WORDS if name in line})
        layer.direction, values = BACKWARD_DATA, cls.read(own, conv=None, deterministic=None)
        del values["direction"]
        return cls(ConvProblem.from_line(layer), **values)

    def halved(self) -> SumsProblem | None:
        return replace(self, conv=half) if (half := self.conv.halved()) else None

    @property
    def norm_names(self) -> list[dict[str, str]]:
        """For the norm and for any shortcut's, what this problem calls each tensor of `norm`."""
        return [_GROUP] if self.norm_groups else [_NORM, _SHORTCUT][: 1 + self.shortcut]

    def tensors(self) -> tuple[Specs, Specs]:
        norm, inputs, outputs = self.norm, dict(self.conv.named_inputs), {"x": self.conv.x}
        specs = dict(norm.named_inputs)
        if isinstance(norm, BatchNormProblem):
            specs |= dict.fromkeys(SAVED, norm.parameter(norm.statistics_type))
        for names in self.norm_names:
            inputs |= {ours: specs[name] for name, ours in names.items() if name in specs}
            outputs |= {names[name]: spec for name, spec in norm.named_outputs.items() if name in names}
        return inputs | ({"mask": mask_of(self.conv.x)} if self.mask else {}), outputs

    @property
    def flops(self) -> int:
        return self.conv.flops

    @property
    def bytes(self) -> int:
        return super().bytes - self.mask * self.conv.x.numel * self.dtype.itemsize


def of_norm(names: Mapping[str, str], values: Mapping[str, T]) -> dict[str, T]:
    """The values that belong to one of `norm_names`, by the norm's own names."""
    return {name: values[ours] for name, ours in names.items() if ours in values}
