"""Problems of the norms that take their statistics from each sample alone."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch

from solvent.activations.spec import Activation, check_fuses
from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.errors import UsageError
from solvent.framework.memory_format import in_order, suggests_channels_last
from solvent.framework.named_problem import Specs
from solvent.framework.problem import BACKWARD, FORWARD, OpProblem
from solvent.runtime.dtypes import acc_dtype

SUMS = ("plain", "weighted")
"""For each sample and channel, the sums of the gradient before the activation, and of that times the standardised x."""
_PARAMETERS = ("weight", "bias", "dweight", "dbias")


@dataclass(frozen=True)
class NormProblem(OpProblem):
    """y = activation((x - mean) * invstd * weight + bias), over the `last` dimensions or within `groups` of channels.

    With a residual, x + residual is rounded, returned as `sum` and normalised. The backward problem is given that sum
    as x and its gradient as the residual, which it adds to dx.
    """

    primitive: ClassVar[str] = "norm"
    last: int | None = None
    groups: int | None = None
    rms: bool = False
    """The mean is taken to be 0."""
    weight: torch.dtype | None = None
    bias: torch.dtype | None = None
    residual: TensorSpec | None = None
    activation: Activation | None = None
    contiguous: bool = False
    """Whether y is contiguous even for a group norm of a channels-last x."""
    saved: bool = False
    """The forward problem also gives the mean and invstd."""
    frozen: bool = False
    """The backward problem gives no gradients of the weight and the bias."""
    order: Shape | None = None
    """With `last`, y's dimensions in memory, outermost first, if y is not contiguous."""
    clamped: bool = False
    """In an RMS norm, invstd is 1 / max(root mean square, eps), as in `F.normalize`."""
    given: bool = False
    """A group norm takes the results of its first pass as inputs: the mean and invstd, or backward the `SUMS`."""
    statistics_only: bool = False
    """A group norm gives only those results."""
    shortcut: TensorSpec | None = None
    """Added before the activation. The backward problem is then that of the plain norm, given the sum's gradient."""
    per_sample: bool = False
    """A group norm's weight and bias have a row for each sample, as when a time embedding modulates it."""

    def canonicalize(self) -> None:
        shape, is_forward = self.x.shape, self.direction == FORWARD
        if (self.last is None) == (self.groups is None):
            raise UsageError("a norm needs either last= or groups=")
        if self.last is not None and not 1 <= self.last <= len(shape):
            raise UsageError(f"last={self.last} must be from 1 to the {len(shape)} dimensions of x={self.x}")
        if self.groups is not None and (len(shape) < 2 or self.groups < 1 or shape[1] % self.groups):
            raise UsageError(f"groups={self.groups} must divide the channels of x={self.x}")
        if self.residual and (self.groups or self.residual.shape != shape):
            raise UsageError(f"residual={self.residual} needs last= and the shape of x={self.x}")
        if not {self.weight, self.bias} <= {None, self.x.dtype, acc_dtype(self.x.dtype)}:
            raise UsageError("weight and bias must have x's type, or its accumulator's")
        if (self.order or self.clamped) and self.groups:
            raise UsageError("order= and clamped need last=")
        if self.clamped and not self.rms:
            raise UsageError("clamped needs rms")
        if (self.given or self.statistics_only) and (not self.groups or self.rms):
            raise UsageError("given and statistics_only need groups=, without rms")
        if self.given and self.statistics_only:
            raise UsageError("given and statistics_only exclude each other")
        if self.statistics_only and is_forward and (self.weight or self.bias or self.shortcut or self.activation):
            raise UsageError("statistics_only applies nothing, so it takes x alone")
        if self.shortcut and (self.residual or self.shortcut.shape != shape):
            raise UsageError(f"shortcut={self.shortcut} needs the shape of x={self.x}, and no residual")
        check_fuses(self.activation)
        self.set(
            order=None if self.order == tuple(range(len(shape))) else self.order,
            shortcut=self.shortcut if is_forward else None,
            per_sample=self.per_sample and bool(self.groups and (self.weight or self.bias)),
            saved=self.saved and is_forward and not (self.given or self.statistics_only),
            frozen=self.frozen and not (is_forward or self.statistics_only) and bool(self.weight or self.bias),
            contiguous=self.contiguous and bool(self.groups) and suggests_channels_last(self.x),
        )

    @property
    def y(self) -> TensorSpec:
        if self.order:
            return in_order(self.x.shape, self.order, self.x.dtype)
        is_last = bool(self.groups) and not self.contiguous and suggests_channels_last(self.x)
        return TensorSpec.dense(self.x.shape, self.x.dtype, is_last)

    def tensors(self) -> tuple[Specs, Specs]:
        shape = self.x.shape[not self.per_sample : 2] if self.groups else self.x.shape[len(self.batch_dims) :]
        weight, bias = (TensorSpec.dense(shape, dtype) if dtype else None for dtype in (self.weight, self.bias))
        each = [size if dim in self.batch_dims else 1 for dim, size in enumerate(self.logical_shape)]
        invstd = TensorSpec.dense(each, acc_dtype(self.x.dtype))
        statistics = {"mean": None if self.rms else invstd, "invstd": invstd}
        if self.direction == FORWARD:
            if self.statistics_only:
                return {"x": self.x}, statistics
            outputs = {"y": self.y, "sum": self.residual and self.y, **(statistics if self.saved else {})}
            terms = {"residual": self.residual, "weight": weight, "bias": bias, **(statistics if self.given else {})}
            return {"x": self.x, **terms, "shortcut": self.shortcut}, outputs
        inputs = {"x": self.x, "dy": self.gradient, "residual": self.residual, "weight": weight}
        inputs |= {"bias": bias if self.activation else None, **statistics}
        sums = dict.fromkeys(SUMS, TensorSpec.dense(self.x.shape[:2], invstd.dtype))
        if self.statistics_only:
            return inputs, {**sums}
        return inputs | (sums if self.given else {}), {
            "dx": self.y,
            **({} if self.frozen else {"dweight": weight, "dbias": bias}),
        }

    def logical_spec(self, name: str, spec: TensorSpec) -> TensorSpec:
        """A tensor's view in which the channels are split into groups and their members."""
        if name in (*_PARAMETERS, *SUMS):
            spans = range(not (self.per_sample or name in SUMS), 3) if self.groups else self.dims
            return TensorSpec.dense(
                [size if dim in spans else 1 for dim, size in enumerate(self.logical_shape)], spec.dtype
            )
        if not self.groups or name in ("mean", "invstd"):
            return spec
        (batch, channels, *sizes), (outer, step, *strides) = spec.shape, spec.strides
        members = channels // self.groups
        return replace(
            spec, shape=(batch, self.groups, members, *sizes), strides=(outer, members * step, step, *strides)
        )

    @property
    def batch_dims(self) -> Shape:
        return tuple(range(2 if self.last is None else len(self.x.shape) - self.last))

    @property
    def dims(self) -> Shape:
        """The dimensions of `logical_shape` that the statistics span."""
        return tuple(range(len(self.batch_dims), len(self.logical_shape)))

    @property
    def length(self) -> int:
        return math.prod(self.logical_shape[len(self.batch_dims) :])

    @property
    def scalars(self) -> dict[str, float]:
        return {"eps": 0.7 if self.clamped else 1e-3}  # some rows of the test data lie on each side of that bound

    @property
    def saved_for_backward(self) -> Mapping[str, str]:
        kept = {name: source for name, source in super().saved_for_backward.items() if name != "residual"}
        if self.shortcut and self.activation:
            return kept | {"y": "y"}
        return kept | ({"x": "sum"} if self.residual else {})

    def backward(self, wanted: Collection[str]) -> Self:
        is_contiguous = bool(self.groups) and self.y.is_channels_first
        frozen = "weight" not in wanted and "bias" not in wanted
        activation = None if self.shortcut else self.activation
        changes: dict[str, Any] = {"frozen": frozen, "contiguous": is_contiguous, "activation": activation}
        return replace(self, direction=BACKWARD, given=False, **changes)

    def forward(self) -> Self:
        if self.direction == FORWARD:
            return self
        return replace(self, direction=FORWARD, dy=None, saved=True, given=False, statistics_only=False)
