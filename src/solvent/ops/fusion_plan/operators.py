"""The operators of a fusion plan: their tensors, their results and their words in a problem's line.

Their methods take `x`, the operator's input. For a backward operator that is its forward operator's input.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch

from solvent.activations.spec import Activation
from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.errors import UsageError
from solvent.framework.fusion_patterns import Kind, Trait
from solvent.framework.memory_format import packed_like
from solvent.framework.problem_lines import Line, check_spec, window_values, words_of
from solvent.ops.batch_norm.problem import FORWARD as TRAINING
from solvent.ops.batch_norm.problem import RUNNING, SAVED, BatchNormProblem
from solvent.ops.conv import problem as conv
from solvent.runtime.dtypes import BY_NAME, FLOAT_NAMES, acc_dtype

Specs = dict[str, TensorSpec]


@dataclass(frozen=True)
class Operator:
    """An operator's part of a problem line starts with `word`, which may have a value, and ends at the next one's."""

    word: ClassVar[str]
    kind: ClassVar[Kind]
    """The operator's kind in the table of fusable patterns. A backward operator fuses as its forward operator does."""

    def __str__(self) -> str:
        return self.word

    @property
    def traits(self) -> Trait:
        return Trait.NONE

    @classmethod
    def read(cls, line: Line, x: TensorSpec) -> Operator:
        line.expect([], [], [cls.word])
        return cls()

    def check(self, x: TensorSpec) -> None:
        """Raises `UsageError` if the operator cannot take x."""

    def result(self, x: TensorSpec) -> TensorSpec:
        return packed_like(x)

    def inputs(self, x: TensorSpec) -> Specs:
        """The operator's input tensors other than x."""
        return {}

    def outputs(self, x: TensorSpec) -> Specs:
        """The operator's output tensors other than its result."""
        return {}

    @property
    def scalars(self) -> dict[str, float]:
        return {}


@dataclass(frozen=True)
class Convolution(Operator):
    """A forward convolution, times alpha if it is `scaled`."""

    word: ClassVar[str] = "conv"
    kind: ClassVar[Kind] = Kind.CONVOLUTION
    w: TensorSpec
    y: TensorSpec
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int = 1
    tf32: bool = False
    scaled: bool = False

    @property
    def traits(self) -> Trait:
        return Trait.SCALED if self.scaled else Trait.NONE

    def __str__(self) -> str:
        fields = {"w": self.w, "y": self.y, **window_values(self.stride, self.padding, self.dilation)}
        options = {"groups": None if self.groups == 1 else self.groups, "tf32": self.tf32, "scaled": self.scaled}
        return " ".join([self.word, *words_of(fields | options, self.w.dtype)])

    @classmethod
    def read(cls, line: Line, x: TensorSpec) -> Operator:
        fields = ["y", "stride", "padding", "dilation", "groups"]
        line.expect(["w"], fields, [cls.word, "tf32", "scaled"])
        words = [f"{name}={line[name]}" for name in ("w", *fields) if name in line]
        layer = conv.ConvProblem.parse([conv.FORWARD, line.kind, f"x={x}", *words])
        geometry = layer.stride, layer.padding, layer.dilation, layer.groups
        return cls(layer.w, layer.y, *geometry, "tf32" in line, "scaled" in line)

    def unfused(self, x: TensorSpec) -> conv.ConvProblem:
        geometry = self.stride, self.padding, self.dilation, self.groups
        return conv.ConvProblem(conv.FORWARD, x, self.w, self.y, *geometry, tf32=self.tf32, scaled=self.scaled)

    def check(self, x: TensorSpec) -> None:
        self.unfused(x)

    def result(self, x: TensorSpec) -> TensorSpec:
        return self.y

    def inputs(self, x: TensorSpec) -> Specs:
        return {"weight": self.w}

    @property
    def scalars(self) -> dict[str, float]:
        return {"alpha": 0.75} if self.scaled else {}


@dataclass(frozen=True)
class Bias(Operator):
    word: ClassVar[str] = "bias"
    kind: ClassVar[Kind] = Kind.BIAS

    def inputs(self, x: TensorSpec) -> Specs:
        return {"bias": TensorSpec.dense(x.shape[1:2], x.dtype)}


@dataclass(frozen=True)
class Residual(Operator):
    """Adds a tensor, times beta if it is `scaled`."""

    word: ClassVar[str] = "residual"
    kind: ClassVar[Kind] = Kind.RESIDUAL
    residual: TensorSpec
    scaled: bool = False

    @property
    def traits(self) -> Trait:
        return Trait.SCALED if self.scaled else Trait.NONE

    def __str__(self) -> str:
        return f"{self.word}={self.residual}" + " scaled" * self.scaled

    @classmethod
    def read(cls, line: Line, x: TensorSpec) -> Operator:
        line.expect([cls.word], [], ["scaled"])
        return cls(line.tensor(cls.word) if line[cls.word] else packed_like(x), "scaled" in line)

    def check(self, x: TensorSpec) -> None:
        _check_like("residual", self.residual, x)

    def inputs(self, x: TensorSpec) -> Specs:
        return {"residual": self.residual}

    @property
    def scalars(self) -> dict[str, float]:
        return {"beta": -1.5} if self.scaled else {}


@dataclass(frozen=True)
class Activate(Operator):
    word: ClassVar[str] = "activation"
    kind: ClassVar[Kind] = Kind.ACTIVATION
    function: Activation

    @property
    def traits(self) -> Trait:
        return Trait.NONE if self.function.can_fuse else Trait.UNBOUNDED_SLOPE

    def __str__(self) -> str:
        return f"{self.word}={self.function}"

    @classmethod
    def read(cls, line: Line, x: TensorSpec) -> Operator:
        line.expect([cls.word], [])
        return cls(Activation.parse(line[cls.word]))


@dataclass(frozen=True)
class BatchNormOperator(Operator):
    """The base of the forward and backward batch norm operators."""

    kind: ClassVar[Kind] = Kind.BATCH_NORM
    per_activation: bool = False

    @property
    def is_frozen(self) -> bool:
        return False

    @property
    def traits(self) -> Trait:
        mode = Trait.FROZEN if self.is_frozen else Trait.TRAINING
        return mode | Trait.PER_ACTIVATION if self.per_activation else mode

    def unfused(self, x: TensorSpec) -> BatchNormProblem:
        """The operator's own problem, in training and without parameters."""
        return BatchNormProblem(TRAINING, x, not x.is_channels_first and x.is_channels_last, self.per_activation)

    def result(self, x: TensorSpec) -> TensorSpec:
        return self.unfused(x).result

    def parameters(self, x: TensorSpec, names: tuple[str, ...], dtype: torch.dtype | None = None) -> Specs:
        """The specs of the named parameters, by default in the type of the statistics."""
        return dict.fromkeys(names, self.unfused(x).parameter(dtype or acc_dtype(x.dtype)))


@dataclass(frozen=True, kw_only=True)
class BatchNorm(BatchNormOperator):
    """Batch norm. Inference reads the `running` statistics; training updates any, and outputs the batch's."""

    word: ClassVar[str] = "batch_norm"
    scale: torch.dtype
    """The type of the scale and the shift."""
    running: torch.dtype | None
    training: bool = False

    def __str__(self) -> str:
        fields = {name: getattr(self, name) for name in ("scale", "running", "training", "per_activation")}
        return " ".join([self.word, *words_of(fields, self.scale)])

    @classmethod
    def read(cls, line: Line, x: TensorSpec) -> Operator:
        line.expect([], ["scale", "running"], [cls.word, "training", "per_activation"])
        scale, running = (BY_NAME.get(line.choice(name, FLOAT_NAMES) or "") for name in ("scale", "running"))
        wide, training = acc_dtype(x.dtype), "training" in line
        running = running if training else running or wide
        return cls("per_activation" in line, scale=scale or wide, running=running, training=training)

    def check(self, x: TensorSpec) -> None:
        if not (self.training or self.running):
            raise UsageError("inference needs running_mean and running_var")
        for name, dtype in (("scale", self.scale), ("running_mean", self.running)):
            if dtype not in (None, x.dtype, acc_dtype(x.dtype)):
                allowed = " or ".join(map(str, dict.fromkeys((x.dtype, acc_dtype(x.dtype)))))
                raise UsageError(f"{name} has type {dtype}, but must be {allowed}")

    def inputs(self, x: TensorSpec) -> Specs:
        running = self.parameters(x, RUNNING, self.running) if self.running else {}
        return self.parameters(x, ("scale", "shift"), self.scale) | running

    def outputs(self, x: TensorSpec) -> Specs:
        return self.parameters(x, SAVED) if self.training else {}

    @property
    def is_frozen(self) -> bool:
        return not self.training

    @property
    def is_updating(self) -> bool:
        return self.training and bool(self.running)

    @property
    def scalars(self) -> dict[str, float]:
        return {"eps": 1e-3, "momentum": 0.3} if self.is_updating else {"eps": 1e-3}


@dataclass(frozen=True, kw_only=True)
class Backward(Operator):
    """Neighbouring backward operators are the gradient of their forward operators, in that order, as in MIOpen."""

    forward_input: TensorSpec | None = None
    """The forward pass's input, on the first of neighbouring backward operators. The others' are recomputed."""

    def __str__(self) -> str:
        return self._words() + (f" forward_input={self.forward_input}" if self.forward_input else "")

    def _words(self) -> str:
        return self.word

    def check_gradient(self, gradient: TensorSpec, is_first: bool) -> None:
        if is_first != bool(self.forward_input):
            raise UsageError("the first of neighbouring backward operators, and only that, takes forward_input")
        if self.forward_input:
            _check_like("forward_input", self.forward_input, gradient)

    def inputs(self, x: TensorSpec) -> Specs:
        return {"forward_input": self.forward_input} if self.forward_input else {}


@dataclass(frozen=True)
class ActivateBackward(Backward):
    word: ClassVar[str] = "activation_bwd"
    kind: ClassVar[Kind] = Kind.ACTIVATION
    function: Activation

    @property
    def traits(self) -> Trait:
        return Trait.NONE if self.function.can_fuse else Trait.UNBOUNDED_SLOPE

    def _words(self) -> str:
        return f"{self.word}={self.function}"

    @classmethod
    def read(cls, line: Line, x: TensorSpec) -> Operator:
        line.expect([cls.word], ["forward_input"])
        return cls(Activation.parse(line[cls.word]), forward_input=_forward_input(line))


@dataclass(frozen=True)
class BatchNormBackward(Backward, BatchNormOperator):
    """Batch norm's gradient in training. Parameters have the statistics' type, as 16 bits may not hold a gradient."""

    word: ClassVar[str] = "batch_norm_bwd"

    def _words(self) -> str:
        return self.word + " per_activation" * self.per_activation

    @classmethod
    def read(cls, line: Line, x: TensorSpec) -> Operator:
        line.expect([], ["forward_input"], [cls.word, "per_activation"])
        return cls(per_activation="per_activation" in line, forward_input=_forward_input(line))

    def inputs(self, x: TensorSpec) -> Specs:
        return super().inputs(x) | self.parameters(x, ("scale", "shift", *SAVED))

    def outputs(self, x: TensorSpec) -> Specs:
        return self.parameters(x, ("dscale", "dshift"))


KINDS: dict[str, type[Operator]] = {
    kind.word: kind for kind in (Convolution, Bias, Residual, BatchNorm, Activate, BatchNormBackward, ActivateBackward)
}


def _forward_input(line: Line) -> TensorSpec | None:
    return line.tensor("forward_input") if "forward_input" in line else None


def _check_like(name: str, spec: TensorSpec, x: TensorSpec) -> None:
    if spec.shape != x.shape:
        raise UsageError(f"{name} must have the shape {list(x.shape)}, not {list(spec.shape)}")
    if spec.dtype != x.dtype:
        raise UsageError(f"{name} has type {spec.dtype}, but must be {x.dtype}")
    check_spec(name, spec)
