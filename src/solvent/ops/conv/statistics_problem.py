"""A convolution together with the statistics of the norm after it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch

from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.errors import UsageError
from solvent.framework.named_problem import NamedProblem, Specs
from solvent.framework.problem_lines import Line
from solvent.ops.conv.problem import (
    BACKWARD_DATA,
    BACKWARD_WEIGHTS,
    FORWARD,
    LAYER_READERS,
    STATISTICS,
    ConvProblem,
    check_vector_type,
    completed,
)
from solvent.runtime.dtypes import acc_dtype

RUNNING = ("running_mean", "running_var")


@dataclass(frozen=True)
class StatisticsProblem(NamedProblem):
    """A convolution, and the statistics that a norm takes of its rounded result.

    The outputs are that result, the mean and 1 / sqrt(var + eps). For batch norm they go by channel, and running
    statistics are updated in place. With `norm_groups` they go by sample and group, as in group and instance norm. The
    convolution may then have an epilogue, and may be a `bwd` problem, which a line marks as `transposed`.
    """

    primitive: ClassVar[str] = "conv"
    directions: ClassVar = (STATISTICS,)
    math_modes: ClassVar = ConvProblem.math_modes
    in_place: ClassVar = RUNNING
    conv: ConvProblem
    running: torch.dtype | None = None
    norm_groups: int | None = None
    direction: str = field(default=STATISTICS, init=False)
    deterministic: bool = field(init=False)

    def canonicalize(self) -> None:
        if self.norm_groups is None:
            if self.conv.direction != FORWARD or self.conv.is_fused:
                raise UsageError("without norm_groups=, a stats problem is a forward convolution with at most a bias")
        elif self.conv.direction == BACKWARD_WEIGHTS or self.conv.norm or self.running:
            raise UsageError("norm_groups= needs a convolution or a transposed one, without running statistics")
        elif self.norm_groups < 1 or self.result.shape[1] % self.norm_groups:
            raise UsageError(f"norm_groups={self.norm_groups} must divide the channels of {self.result}")
        check_vector_type("running", self.running, self.dtype)
        self.set(deterministic=self.conv.deterministic)

    @property
    def dtype(self) -> torch.dtype:
        return self.conv.dtype

    @property
    def type_word(self) -> str:
        return self.conv.type_word

    def line_values(self) -> dict[str, Any]:
        own = {"running": self.running, "norm_groups": self.norm_groups, "transposed": self.conv.direction != FORWARD}
        return self.conv.line_values() | own

    @classmethod
    def from_line(cls, line: Line) -> Self:
        own = {"running": Line.data_type, "norm_groups": Line.integer, "transposed": Line.flag}
        values = ConvProblem.read(line, **LAYER_READERS, **own)
        running, norm_groups, transposed = (values.pop(name, None) for name in own)
        values["direction"] = BACKWARD_DATA if transposed else FORWARD
        return cls(ConvProblem(**completed(line, values)), running, norm_groups)

    def halved(self) -> StatisticsProblem | None:
        return replace(self, conv=half) if (half := self.conv.halved()) else None

    @property
    def features(self) -> frozenset[str]:
        return self.conv.features

    @property
    def unfused(self) -> StatisticsProblem:
        return replace(self, conv=self.conv.unfused)

    @property
    def result(self) -> TensorSpec:
        return self.conv.outputs[0]

    @property
    def statistics_shape(self) -> Shape:
        return (self.result.shape[0], self.norm_groups) if self.norm_groups else self.result.shape[1:2]

    @property
    def samples(self) -> int:
        """The number of elements that share their statistics."""
        return self.result.numel // math.prod(self.statistics_shape)

    def tensors(self) -> tuple[Specs, Specs]:
        running = TensorSpec.dense(self.statistics_shape, self.running) if self.running else None
        statistic = TensorSpec.dense(self.statistics_shape, acc_dtype(self.dtype))
        inputs = {**self.conv.named_inputs, **dict.fromkeys(RUNNING, running)}
        return inputs, {**self.conv.named_outputs, "saved_mean": statistic, "saved_invstd": statistic}

    @property
    def scalars(self) -> dict[str, float]:
        return self.conv.scalars | ({"eps": 0.25, "momentum": 0.3} if self.running else {"eps": 0.25})

    @property
    def flops(self) -> int:
        return self.conv.flops

    @property
    def bytes(self) -> int:
        return self.conv.bytes
