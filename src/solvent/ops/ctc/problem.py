"""CTC problems."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch

from solvent.core.tensor_spec import Shape, TensorSpec, dense_strides
from solvent.errors import UsageError
from solvent.framework.named_problem import NamedProblem, Specs, half_along
from solvent.framework.problem_lines import check_spec
from solvent.runtime.dtypes import acc_dtype

FORWARD, BACKWARD, BOTH = "fwd", "bwd", "both"
REDUCTIONS = ("none", "mean", "sum")
INDEX_TYPES = (torch.int32, torch.int64)
_CHECKED_FRAMES = 128


@dataclass(frozen=True)
class CtcProblem(NamedProblem):
    """x is [frames, batch, classes]. `fwd` gives the loss, and `bwd` the gradient, with nothing saved in between.

    `both` gives the loss and the gradient for a `dloss` of 1, which is in fp32 or better as it will yet be scaled.

    The gradient is PyTorch's: each class's probability less its posterior. A sample whose lengths or labels do not fit
    their tensors gets NaN.
    """

    primitive: ClassVar[str] = "ctc"
    directions: ClassVar = (FORWARD, BACKWARD, BOTH)
    choices: ClassVar = {"reduction": REDUCTIONS}

    direction: str
    x: TensorSpec
    targets: Shape
    """The shape of the labels: [batch, width] if they are padded, or one size if they are concatenated."""
    longest: int = 0
    """A bound on the target lengths, if one is known that is tighter than the shape's."""
    blank: int = 0
    reduction: str = "none"
    logits: bool = False
    """Whether x holds logits, whose `log_softmax` over the classes is part of the problem."""
    zero_infinity: bool = False
    fp32_loss: bool = False
    """Whether the loss of 16-bit input is fp32, as under autocast."""
    label_type: torch.dtype = torch.int64
    length_type: torch.dtype = torch.int64
    deterministic: bool = False

    def canonicalize(self) -> None:
        if len(self.x.shape) != 3:
            raise UsageError(f"x={self.x} must be frames x batch x classes")
        if len(self.targets) not in (1, 2) or (self.is_padded and self.targets[0] != self.batch):
            raise UsageError("targets must be batch x width, or the number of concatenated labels")
        if not 0 <= self.blank < self.classes:
            raise UsageError(f"blank must be in label range, from 0 to {self.classes - 1}, not {self.blank}")
        if self.label_type not in INDEX_TYPES or self.length_type not in INDEX_TYPES:
            raise UsageError("label_type and length_type must be int32 or int64")
        if self.longest < 0:
            raise UsageError(f"longest must not be negative, but is {self.longest}")
        check_spec("targets", TensorSpec.dense(self.targets, self.label_type), INDEX_TYPES)
        self.set(fp32_loss=self.fp32_loss and self.x.dtype.itemsize == 2)
        if self.longest and self.longest >= self.targets[-1]:
            self.set(longest=0)

    @property
    def frames(self) -> int:
        return self.x.shape[0]

    @property
    def batch(self) -> int:
        return self.x.shape[1]

    @property
    def classes(self) -> int:
        return self.x.shape[2]

    @property
    def is_padded(self) -> bool:
        return len(self.targets) == 2

    @property
    def length_limit(self) -> int:
        """The most labels that a sample may have."""
        return self.longest or self.targets[-1]

    @property
    def width(self) -> int:
        """The most labels that a sample can have and still be aligned, as each label takes a frame."""
        return min(self.length_limit, self.frames)

    @property
    def dx(self) -> TensorSpec:
        """The dimensions lie in the order of x's, so a permutation before the loss costs no copy."""
        order = [0, 1, 2]
        for end in (2, 1, 2):  # `sorted` would fix symbolic strides
            if self.x.strides[order[end - 1]] < self.x.strides[order[end]]:
                order[end - 1], order[end] = order[end], order[end - 1]
        dtype = acc_dtype(self.x.dtype) if self.direction == BOTH else self.x.dtype
        return TensorSpec(self.x.shape, dense_strides(self.x.shape, order), dtype)

    def tensors(self) -> tuple[Specs, Specs]:
        lengths = TensorSpec.dense((self.batch,), self.length_type)
        loss_type = torch.float32 if self.fp32_loss else self.x.dtype
        loss = TensorSpec.dense((self.batch,) if self.reduction == "none" else (), loss_type)
        inputs = {"x": self.x, "targets": TensorSpec.dense(self.targets, self.label_type)}
        inputs |= {"input_lengths": lengths, "target_lengths": lengths}
        if self.direction == BACKWARD:
            return inputs | {"dloss": loss}, {"dx": self.dx}
        return inputs, {"loss": loss, "dx": self.dx if self.direction == BOTH else None}

    @property
    def flops(self) -> int:
        """A label and its blank take two sums and two products at each frame. The gradient needs both recurrences."""
        labels = self.batch * self.width if self.is_padded else self.targets[0]
        return 4 * self.frames * (labels + self.batch) * (1 if self.direction == FORWARD else 2)

    @property
    def is_slow_to_check(self) -> bool:
        return self.frames > _CHECKED_FRAMES

    def halved(self) -> Self | None:
        if self.frames < 8:
            return None
        x = half_along(self.x, 0)
        return replace(
            self, x=replace(x, strides=replace(self, x=x).dx.strides) if self.x.strides == self.dx.strides else x
        )
