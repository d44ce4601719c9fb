"""Attention problems."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch

from solvent.core.tensor_spec import Shape, TensorSpec, dense_strides
from solvent.errors import UsageError
from solvent.framework.named_problem import NamedProblem, Specs, half_along
from solvent.runtime.dtypes import FLOAT_TYPES, acc_dtype, type_names

FORWARD, BACKWARD = "fwd", "bwd"


@dataclass(frozen=True)
class AttentionProblem(NamedProblem):
    """y = dropout(softmax(scale * q @ k.T + mask)) @ v, on tensors of batch, heads, positions and features.

    k and v may have fewer heads, each of which serves consecutive heads of q. The scale is positive. A row with nothing
    to attend to gives zeros.
    """

    primitive: ClassVar[str] = "attention"
    directions: ClassVar[tuple[str, ...]] = (FORWARD, BACKWARD)
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (*FLOAT_TYPES, torch.uint8)
    direction: str
    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    mask: TensorSpec | None = None
    """Broadcast to the scores. Bytes are 0 where a key is hidden, and other types are added."""
    causal: bool = False
    """Whether query i sees only the keys up to i."""
    dropout: bool = False
    """Probabilities are kept as the dropout primitive keeps a packed tensor, with rows padded to a multiple of 4."""
    statistics: bool = False
    """Whether `fwd` writes each row's largest score as `peak`, and 1 / sum(exp(score - peak)) as `z_inv`.

    They are kept apart because a log-sum-exp would lose the sum beside a huge additive mask. An empty row has zeros.
    """
    dy: TensorSpec | None = None
    """The layout of y's gradient, if it is not y's."""
    mask_gradient: bool = False
    deterministic: bool = False

    def canonicalize(self) -> None:
        q, k, v, mask = self.q, self.k, self.v, self.mask
        if any(len(spec.shape) != 4 for spec in self.given_specs.values()):
            raise UsageError("each tensor must have four dimensions: batch, heads, positions and features")
        if not q.dtype == k.dtype == v.dtype or q.dtype not in FLOAT_TYPES:
            raise UsageError(f"q, k and v must have the same type, one of {type_names()}")
        if (
            k.shape[:3] != v.shape[:3]
            or (k.shape[0], k.shape[3]) != (q.shape[0], q.shape[3])
            or self.heads % k.shape[1]
        ):
            raise UsageError(
                f"q={q}, k={k} and v={v} do not fit: all need the same batch, q and k the same features, and k and v "
                "the same positions and a number of heads that divides q's"
            )
        if mask and any(size != 1 and size != full for size, full in zip(mask.shape, self.scores, strict=True)):
            raise UsageError(f"mask={mask} does not broadcast to the scores, {'x'.join(map(str, self.scores))}")
        if mask and mask.dtype not in (torch.uint8, torch.float32, q.dtype):
            raise UsageError("the mask must be of bytes, of fp32, or of q's type")
        if self.mask_gradient and not (mask and mask.dtype.is_floating_point):
            raise UsageError("mask_gradient needs an additive mask")
        if self.direction == FORWARD:
            self.set(dy=None, mask_gradient=False)
            return
        if self.dy and (self.dy.shape, self.dy.dtype) != (self.y.shape, q.dtype):
            raise UsageError(f"dy={self.dy} must have the shape and type of y={self.y}")
        self.set(statistics=False, dy=None if self.dy == self.y else self.dy)

    @property
    def batch(self) -> int:
        return self.q.shape[0]

    @property
    def heads(self) -> int:
        return self.q.shape[1]

    @property
    def queries(self) -> int:
        return self.q.shape[2]

    @property
    def keys(self) -> int:
        return self.k.shape[2]

    @property
    def depth(self) -> int:
        """The head size of q and k."""
        return self.q.shape[3]

    @property
    def value_depth(self) -> int:
        return self.v.shape[3]

    @property
    def group(self) -> int:
        """How many heads of q share one of k and v."""
        return self.heads // self.k.shape[1]

    @property
    def scores(self) -> Shape:
        return *self.q.shape[:3], self.keys

    @property
    def y(self) -> TensorSpec:
        return _packed_like(self.q, self.value_depth)

    def tensors(self) -> tuple[Specs, Specs]:
        seed = TensorSpec.dense((1,), torch.int64) if self.dropout else None
        inputs = {"q": self.q, "k": self.k, "v": self.v, "mask": self.mask, "seed": seed}
        statistics = dict.fromkeys(("peak", "z_inv"), TensorSpec.dense(self.q.shape[:3], acc_dtype(self.dtype)))
        if self.direction == FORWARD:
            return inputs, {"y": self.y} | (statistics if self.statistics else {})
        gradients = {f"d{name}": _packed_like(spec, spec.shape[3]) for name, spec in self.given_specs.items()}
        dmask = TensorSpec.dense(self.mask.shape, self.mask.dtype) if self.mask and self.mask_gradient else None
        outputs = {name: gradients[name] for name in ("dq", "dk", "dv")}
        return inputs | {"y": self.y, **statistics, "dy": self.dy or self.y}, outputs | {"dmask": dmask}

    @property
    def scalars(self) -> dict[str, float]:
        """`gain` multiplies the probabilities that dropout keeps."""
        return {"scale": 0.125} | ({"p": 0.3, "gain": 1 / 0.7} if self.dropout else {})

    @property
    def flops(self) -> int:
        diagonal = min(self.queries, self.keys) if self.causal else 0
        pairs = diagonal * (diagonal + 1) // 2 + (self.queries - diagonal) * self.keys
        terms = self.depth + self.value_depth if self.direction == FORWARD else 3 * self.depth + 2 * self.value_depth
        return 2 * self.batch * self.heads * pairs * terms

    def halved(self) -> Self | None:
        """Half of the batch, or else of the heads."""
        dim = next((dim for dim in (0, 1) if self.k.shape[dim] % 2 == 0 and self.k.shape[dim] >= 4), None)
        if dim is None:
            return None
        specs = self.given_specs.items()
        return self._if_legal({name: half_along(spec, dim) for name, spec in specs if spec.shape[dim] > 1})

    def backward(self, dy: TensorSpec, mask_gradient: bool) -> Self:
        return replace(self, direction=BACKWARD, dy=dy, mask_gradient=mask_gradient)


def _packed_like(spec: TensorSpec, features: int) -> TensorSpec:
    """Heads lie inside positions if they do in `spec`, so that joining them again needs no copy."""
    shape = *spec.shape[:3], features
    is_interleaved = shape[1] > 1 and shape[2] > 1 and spec.strides[1] < spec.strides[2]
    return TensorSpec(shape, dense_strides(shape, (0, 2, 1, 3) if is_interleaved else range(4)), spec.dtype)
