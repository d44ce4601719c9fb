"""Batch norm problems and their one-line form."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch

from solvent.activations.spec import Activation, check_fuses
from solvent.core.tensor_spec import Shape, TensorSpec, layout_strides
from solvent.errors import UsageError
from solvent.framework.named_problem import NamedProblem, Specs
from solvent.framework.problem_lines import Line, half_batch
from solvent.runtime.dtypes import acc_dtype

FORWARD, INFERENCE, BACKWARD = "fwd", "infer", "bwd"
GATHER, APPLY = "gather", "apply"
RELU = Activation("relu")
SAVED, RUNNING = ("saved_mean", "saved_invstd"), ("running_mean", "running_var")
MOMENTS = ("count", "mean", "squares")
"""The rows of a rank's `moments`. The squares are those of the deviations from its mean. If their sum is out
of range, it is that of the data times `standardizing.SMALL`, with a minus sign."""
TERMS = ("centre", "gain", "shift", "level", "tilt")
"""The rows of `terms`. With c = x - centre, the activation's input is c * gain + shift + residual, and from the
gradient dz there, dx = (dz - level - c * tilt) * gain. Level and tilt are sums over the ranks."""
RESIDUAL_NORM = tuple(f"residual_{name}" for name in ("scale", "bias", *SAVED))
FEATURES = frozenset({"mask", "residual_norm", "residual_last"})
TABLES = ("moments", "terms", "residual_terms")
"""The tensors that have a vector of channels in each row."""
MASK_WORD_BITS = 32
"""A mask is of use to the sm_90 dgrad kernel only if a pixel's bits are whole words."""
_MAX_RANKS = 2**20
_TENSORS, _PARAMETERS = ("dy", "y", "residual"), ("scale", "bias", "running")
_LAYOUTS = ("first", "last")
_WORDS = (
    "x",
    *_TENSORS,
    "out",
    *_PARAMETERS,
    "activation",
    "skip",
    "stage",
    "ranks",
    "saved",
    "per_activation",
    "mask",
    "residual_norm",
    "residual_last",
    "deterministic",
)
"""The order of a line."""


@dataclass(frozen=True)
class BatchNormProblem(NamedProblem):
    """y = activation(scale * (x - mean) * invstd + bias + residual), where invstd = 1 / sqrt(var + eps).

    `fwd` takes mean and var from x. It writes them out if `saved`, and updates `running` ones in place.
    `infer` reads one of the two pairs. `bwd` reads the saved pair, or computes it again; with `running`
    it is the gradient of `infer`. `scale`, `bias` and `running` are types, or None for absent tensors.

    Where ranks share a batch, a `stage` is one of the two passes, and a collective comes between them. `gather`
    writes this rank's `moments` in `fwd`, and its `terms` in `bwd`. `apply` reads those of all ranks.
    """

    primitive: ClassVar[str] = "batch_norm"
    directions: ClassVar = (FORWARD, INFERENCE, BACKWARD)
    choices: ClassVar = {"stage": (GATHER, APPLY), "skip": ("dx", "parameters", "y")}
    direction: str
    x: TensorSpec
    channels_last: bool
    """The layout of the outputs that have x's shape."""
    per_activation: bool = False
    scale: torch.dtype | None = None
    bias: torch.dtype | None = None
    running: torch.dtype | None = None
    saved: bool = False
    activation: Activation | None = None
    residual: TensorSpec | None = None
    dy: TensorSpec | None = None
    y: TensorSpec | None = None
    """In `bwd`, the output of a ReLU that had a residual. It stands in for the residual and the bias."""
    skip: str | None = None
    """What `bwd` need not compute: `dx` or `parameters`. Without `y`, `fwd` gives only the statistics."""
    deterministic: bool = False
    stage: str | None = None
    ranks: int = 1
    """How many ranks' moments `fwd` applies."""
    mask: bool = False
    """Whether `infer` also writes a bit for each element of y, in memory order, which is set where ReLU has a slope."""
    residual_norm: bool = False
    """Whether the residual has a norm of its own, with vectors like those of x.

    `infer` applies it first, and the `apply` stage of `bwd` gives its input's gradient as dresidual.
    """
    residual_last: bool = False
    """Whether `infer` adds the residual after the activation."""

    def canonicalize(self) -> None:
        if not 1 <= self.ranks <= _MAX_RANKS:
            raise UsageError(f"ranks must be from 1 to {_MAX_RANKS}, not {self.ranks}")
        if len(self.x.shape) < 2:
            raise UsageError(f"x={self.x} must have at least 2 dimensions")
        check_fuses(self.activation)
        for name, spec in self._given(_TENSORS).items():
            if (spec.shape, spec.dtype) != (self.x.shape, self.x.dtype):
                raise UsageError(f"{name}={spec} must have the shape and type of x={self.x}")
        for name, dtype in self._given(_PARAMETERS).items():
            if dtype not in (self.x.dtype, self.statistics_type):
                raise UsageError(f"{name} has type {dtype}, but must be {self.x.dtype} or {self.statistics_type}")
        if complaint := self._contradiction():
            raise UsageError(complaint)
        if self.channels_last and self.result.is_channels_first:
            self.set(channels_last=False)

    def _contradiction(self) -> str | None:
        is_backward, step = self.direction == BACKWARD, (self.direction, self.stage)
        has_vectors = self._given((*_PARAMETERS, "saved"))
        takes_second_norm = (
            self.saved if self.direction == INFERENCE else step == (BACKWARD, APPLY) and not self.activation
        )
        rules = (
            (is_backward != bool(self.dy), "bwd, and only bwd, takes dy"),
            (not is_backward and (self.y or self.skip not in (None, "y")), "only bwd takes y or skips a gradient"),
            (self.skip == "y" and not (self.direction == FORWARD and self.saved), "skip=y needs fwd and saved"),
            (self.skip == "y" and self._given(("scale", "bias", "residual", "activation")), "skip=y applies nothing"),
            (self.direction == INFERENCE and self.saved == bool(self.running), "infer takes either running or saved"),
            (is_backward and self.saved and self.running, "bwd takes running or saved, not both"),
            (self.y and (self.activation != RELU or self.residual), "y needs the activation relu, and no residual"),
            (
                is_backward
                and (self.bias or self.residual)
                and (self.y or not self.activation)
                and not self.residual_norm,
                "bwd takes a bias or a residual only to compute an activation's input",
            ),
            (self.stage and (self.is_frozen or self.per_activation), "a stage is for spatial statistics of the batch"),
            (self.stage and self.skip, "a stage takes no skip"),
            (self.mask and not self.can_mask, "mask needs infer with relu, and channels last in multiples of 8"),
            (
                self.residual_norm and not (self.residual and takes_second_norm),
                "residual_norm needs a residual, and infer with saved or bwd with stage=apply and no activation",
            ),
            (
                self.residual_last and (self.direction != INFERENCE or not self.residual or self.residual_norm),
                "residual_last needs infer and a residual without a norm",
            ),
            (self.ranks > 1 and step != (FORWARD, APPLY), "only fwd with stage=apply takes ranks"),
            (
                step == (FORWARD, GATHER) and (has_vectors or self.activation or self.residual),
                "fwd with stage=gather takes only x",
            ),
            (step == (BACKWARD, GATHER) and not self.saved, "bwd with stage=gather needs saved"),
            (step == (BACKWARD, APPLY) and has_vectors, "bwd with stage=apply takes no scale, bias or saved"),
        )
        return next((complaint for is_broken, complaint in rules if is_broken), None)

    def _given(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def line_values(self) -> dict[str, Any]:
        values = super().line_values()
        if self.channels_last != _follows_channels_last(self.x):
            values["out"] = _LAYOUTS[self.channels_last]
        return {name: values.get(name) for name in _WORDS}

    @classmethod
    def from_line(cls, line: Line) -> Self:
        """Without `out=`, the outputs follow x's layout. Without `dy=`, a gradient has that of the outputs."""
        values = cls.read(line, channels_last=None, out=functools.partial(Line.choice, choices=_LAYOUTS))
        x, out = values["x"], values.pop("out", None)
        channels_last = out == "last" if out else _follows_channels_last(x)
        if line.direction == BACKWARD:
            values.setdefault("dy", TensorSpec.dense(x.shape, x.dtype, channels_last))
        return cls(**values, channels_last=channels_last)

    def halved(self) -> BatchNormProblem | None:
        specs, (batch, channels, *sizes) = self._given(("x", *_TENSORS)), self.x.shape
        if batch >= 4:
            halves: dict[str, Any] = {name: half_batch(spec) for name, spec in specs.items()}
        elif sizes and sizes[0] >= 32 and not self.per_activation and all(spec.is_packed for spec in specs.values()):
            shape = batch, channels, sizes[0] // 16 * 8 + sizes[0] % 8, *sizes[1:]  # loads stay as wide as they were
            halves = {
                name: replace(spec, shape=shape, strides=layout_strides(shape, not spec.is_channels_first))
                for name, spec in specs.items()
            }
        else:
            return None
        return replace(self, **halves)

    @property
    def statistics_type(self) -> torch.dtype:
        return acc_dtype(self.x.dtype)

    @functools.cached_property
    def sample_dims(self) -> Shape:
        """The dimensions that statistics are taken over."""
        return (0,) if self.per_activation else (0, *range(2, len(self.x.shape)))

    @functools.cached_property
    def samples(self) -> int:
        return math.prod(self.x.shape[dim] for dim in self.sample_dims)

    @functools.cached_property
    def channels(self) -> int:
        return self.x.numel // self.samples

    @property
    def broadcast_shape(self) -> Shape:
        """A parameter's shape with as many dimensions as x has."""
        return tuple(1 if dim in self.sample_dims else size for dim, size in enumerate(self.x.shape))

    @functools.cached_property
    def result(self) -> TensorSpec:
        """The spec of each output that has x's shape."""
        return TensorSpec.dense(self.x.shape, self.x.dtype, self.channels_last)

    @property
    def has_adjacent_channels(self) -> bool:
        """Whether the outputs have a sample's channels side by side in memory."""
        return self.channels_last or self.samples == self.x.shape[0]

    @property
    def can_mask(self) -> bool:
        is_packable = (
            self.has_adjacent_channels and not (self.per_activation or self.residual_last) and self.channels % 8 == 0
        )
        return self.direction == INFERENCE and self.activation == RELU and bool(is_packable)

    @property
    def features(self) -> frozenset[str]:
        return frozenset(self._given(tuple(FEATURES)))

    @property
    def is_frozen(self) -> bool:
        """Whether the statistics do not depend on x."""
        return self.direction == INFERENCE or (self.direction == BACKWARD and bool(self.running))

    @property
    def only_streams(self) -> bool:
        """Whether the problem is one pass that sums nothing over the samples."""
        return self.direction == INFERENCE or self.stage == APPLY

    @property
    def mean_rounding(self) -> float:
        """How far `bwd` may move its mean towards x's own, as a share of it, to undo the rounding of a saved one.

        Only fp32 data can be fine enough for that rounding to matter, and a stage saves its mean in fp64.
        """
        return 2**-23 if self.x.dtype == torch.float32 and not self.is_frozen and not self.stage else 0.0

    def parameter(self, dtype: torch.dtype) -> TensorSpec:
        """The spec of a parameter or statistic: a vector, or with `per_activation` one sample laid out as y."""
        shape = self.broadcast_shape if self.per_activation else (self.channels,)
        return TensorSpec.dense(shape, dtype, self.channels_last)

    @property
    def _saved(self) -> dict[str, TensorSpec]:
        """The saved statistics. A stage adds the count and keeps the mean in fp64, as its own samples give neither."""
        specs = dict.fromkeys(SAVED, self.parameter(self.statistics_type))
        if self.stage:
            specs |= dict.fromkeys(("saved_mean", "saved_count"), self.parameter(torch.float64))
        return specs if self.saved else {}

    def _exchanged(self, stage: str) -> dict[str, TensorSpec]:
        """The tensor that passes between the stages, if the problem is this `stage`."""
        if self.stage != stage:
            return {}
        if self.direction == BACKWARD:
            return {"terms": TensorSpec.dense((len(TERMS), self.channels), self.statistics_type)}
        return {"moments": TensorSpec.dense((self.ranks * len(MOMENTS), self.channels), torch.float64)}

    def tensors(self) -> tuple[Specs, Specs]:
        return self._inputs(), self._outputs()

    def _inputs(self) -> dict[str, TensorSpec]:
        specs = self._given(("dy", "x", "y", "residual"))
        specs |= {name: self.parameter(dtype) for name, dtype in self._given(("scale", "bias")).items()}
        if self.running:
            specs |= dict.fromkeys(RUNNING, self.parameter(self.running))
        if self.direction != FORWARD:
            specs |= self._saved
        specs |= self._exchanged(APPLY)
        if self.residual_norm:
            specs |= {f"residual_{name}": spec for name, spec in specs.items() if name not in ("dy", "x", "residual")}
        return specs

    def _outputs(self) -> dict[str, TensorSpec]:
        if self.skip == "y":
            return self._saved
        if self.mask:
            return {"y": self.result, "mask": mask_of(self.x)}
        if self.direction != BACKWARD:
            return self._exchanged(GATHER) or {"y": self.result} | (self._saved if self.direction == FORWARD else {})
        if self.stage == APPLY:
            return dict.fromkeys(("dx", "dresidual")[: 1 + self.residual_norm], self.result)
        specs = self._exchanged(GATHER) or ({} if self.skip == "dx" else {"dx": self.result})
        if self.skip != "parameters":
            specs |= dict.fromkeys(("dscale", "dbias"), self.parameter(self.scale or self.statistics_type))
        return specs | ({"dresidual": self.result} if self.y or self.residual else {})

    @property
    def scalars(self) -> dict[str, float]:
        return {"eps": 1e-3, "momentum": 0.3} if self.updated else {"eps": 1e-3}

    @property
    def in_place(self) -> tuple[str, ...]:
        return RUNNING if self.direction == FORWARD else ()

    @property
    def flops(self) -> int:
        return self.x.numel * {INFERENCE: 2, FORWARD: 5, BACKWARD: 8}[self.direction]


def mask_of(y: TensorSpec) -> TensorSpec:
    return TensorSpec.dense(((y.numel + 7) // 8,), torch.uint8)


def _follows_channels_last(x: TensorSpec) -> bool:
    return x.is_channels_last and not x.is_channels_first
