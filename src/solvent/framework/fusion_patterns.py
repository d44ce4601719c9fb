"""The table of fusable patterns, and its matcher. Fusion plans and the graph passes both fuse by this table alone.

Each of the two describes its operators by a `Kind` and by `Trait`s, and asks for the longest pattern at the front of a
sequence in which each operator's result is the next one's input. It then hands the matched operators to the pattern's
anchor, whose problem has a field for each of them: `ops/fusion_plan/solvers/parts.py` does that for plans, and
`pytorch/passes/patterns/` for graphs.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar


class Kind(enum.StrEnum):
    CONVOLUTION = enum.auto()
    BIAS = enum.auto()
    SCALE = enum.auto()
    """A constant factor."""
    RESIDUAL = enum.auto()
    ACTIVATION = enum.auto()
    BATCH_NORM = enum.auto()
    GROUP_NORM = enum.auto()
    """An instance norm is a group norm with a group for each channel."""
    LAYER_NORM = enum.auto()
    CHANNEL_NORM = enum.auto()
    """An RMS norm or a layer norm over each pixel's channels."""
    MODULATION = enum.auto()
    """A factor and an offset for each sample and channel."""
    GATE = enum.auto()
    """A factor for each sample and channel, as in squeeze-and-excite."""
    SQUEEZE = enum.auto()
    """Takes each image's mean on the side, and hands the image on to `EXCITE`."""
    EXCITE = enum.auto()
    """The `GATE` after a `SQUEEZE`, with which it shares its backward pass."""
    SMALL_LINEAR = enum.auto()
    """A linear layer, or a convolution of one pixel, whose launches would take longer than its work."""
    MAX_POOL = enum.auto()
    PADDING = enum.auto()
    EDGE_PADDING = enum.auto()
    """Padding that reflects or replicates the edges."""
    UPSAMPLING = enum.auto()
    CONCATENATION = enum.auto()


class Trait(enum.Flag):
    """What a kernel must support to run an operator. A slot refuses each trait that it does not list."""

    NONE = 0
    SCALED = enum.auto()
    """A convolution or a residual has a factor other than 1."""
    BROADCAST = enum.auto()
    """A residual has fewer elements than the result, as a time embedding has."""
    FROZEN = enum.auto()
    """A batch norm reads running statistics."""
    TRAINING = enum.auto()
    """A batch norm computes the batch's statistics."""
    PER_ACTIVATION = enum.auto()
    """A batch norm has statistics for each element of a sample, not for each channel."""
    SYNCHRONIZED = enum.auto()
    """A batch norm has a collective between its passes."""
    UNBOUNDED_SLOPE = enum.auto()
    """An activation's slope has no bound, so no check could bound the error of a kernel that fuses it."""
    NEEDS_INPUT = enum.auto()
    """An activation's backward pass cannot use its result, which hides the slope or may be overwritten by then."""
    RESIDUAL_MAY_CHANGE = enum.auto()
    """An activation's backward pass cannot recompute its input, as the residual may be overwritten by then."""
    SHARED = enum.auto()
    """An operator feeds several anchors, each of which would repeat it in its prologue."""


class Fusable(Protocol):
    """An operator, as the matcher sees it."""

    @property
    def kind(self) -> Kind: ...

    @property
    def traits(self) -> Trait: ...


class Slot(NamedTuple):
    """The place of one operator in a pattern."""

    kind: Kind
    accepts: Trait = Trait.NONE
    required: bool = False
    key: str | None = None
    """The operator's key in a match, if it is not the kind."""


@dataclass(frozen=True, kw_only=True)
class Pattern:
    """An anchor, whose primitive runs the pattern, with slots in order before and after it.

    Each side fills a key at most once, so two slots with one key let an operator come in either place.
    """

    name: str
    prologue: tuple[Slot, ...] = ()
    anchor: Slot
    epilogue: tuple[Slot, ...] = ()
    in_plans: bool = True
    """False if the pattern is more than one problem, which a part of a fusion plan cannot be."""
    before_inductor: bool = True
    """False if Inductor gains more by fusing the operators with their other neighbours."""

    @property
    def required_kinds(self) -> tuple[Kind, ...]:
        return self.anchor.kind, *(slot.kind for slot in self.epilogue if slot.required)

    def fill(self, operators: Sequence[Fusable], with_prologue: bool = False) -> tuple[list[str], bool] | None:
        """The operators' keys, and whether they fill all required slots. None if the pattern cannot begin with them."""
        slots = iter(
            [
                *((f"input_{slot.kind}", slot) for slot in self.prologue if with_prologue),
                (self.anchor.kind.value, self.anchor._replace(required=True)),
                *((slot.key or slot.kind.value, slot) for slot in self.epilogue),
            ]
        )
        keys: list[str] = []
        for operator in operators:
            for key, slot in slots:
                if operator.kind is slot.kind and operator.traits in slot.accepts and key not in keys:
                    keys.append(key)
                    break
                if slot.required:
                    return None
            else:
                return None
        return keys, not any(slot.required for _, slot in slots)


_BIAS = Slot(Kind.BIAS)
# A convolution's backward pass has only the result. A norm's recomputes the activation's input from its own inputs.
_ACTIVATION_FROM_RESULT = Slot(Kind.ACTIVATION, Trait.RESIDUAL_MAY_CHANGE)
_ACTIVATION_RECOMPUTED = Slot(Kind.ACTIVATION, Trait.NEEDS_INPUT)
_SQUEEZE = Slot(Kind.SQUEEZE, required=True)
_BEFORE_CONVOLUTION = (
    Slot(Kind.CONCATENATION, Trait.SHARED),
    Slot(Kind.BATCH_NORM, Trait.FROZEN | Trait.TRAINING),
    Slot(Kind.GROUP_NORM),
    Slot(Kind.ACTIVATION, Trait.NEEDS_INPUT),
    Slot(Kind.GATE),
    Slot(Kind.UPSAMPLING, Trait.SHARED),
    Slot(Kind.EDGE_PADDING),
    Slot(Kind.PADDING, Trait.SHARED),  # last, as edge padding behind it would have to repeat its zeros
)

PATTERNS = (
    Pattern(
        name="convolution",
        prologue=_BEFORE_CONVOLUTION,
        anchor=Slot(Kind.CONVOLUTION, Trait.SCALED),
        epilogue=(
            _BIAS,
            Slot(Kind.SCALE),
            Slot(Kind.RESIDUAL, Trait.SCALED | Trait.BROADCAST),
            _BIAS,
            Slot(Kind.SCALE, key="sum_scale"),
            _ACTIVATION_FROM_RESULT,
        ),
    ),
    Pattern(
        name="convolution and frozen batch norm",
        prologue=_BEFORE_CONVOLUTION,
        anchor=Slot(Kind.CONVOLUTION, Trait.SCALED),
        epilogue=(
            _BIAS,
            Slot(Kind.BATCH_NORM, Trait.FROZEN, required=True),
            Slot(Kind.RESIDUAL, Trait.SCALED),
            _ACTIVATION_RECOMPUTED,
        ),
    ),
    Pattern(
        name="convolution and training batch norm",
        prologue=_BEFORE_CONVOLUTION,
        anchor=Slot(Kind.CONVOLUTION),
        epilogue=(
            _BIAS,
            Slot(Kind.BATCH_NORM, Trait.TRAINING, required=True),
            Slot(Kind.RESIDUAL),
            _ACTIVATION_RECOMPUTED,
        ),
        in_plans=False,
    ),
    Pattern(
        name="convolution, training batch norm, activation and residual",
        prologue=_BEFORE_CONVOLUTION,
        anchor=Slot(Kind.CONVOLUTION),
        epilogue=(
            _BIAS,
            Slot(Kind.BATCH_NORM, Trait.TRAINING, required=True),
            _ACTIVATION_RECOMPUTED._replace(required=True),
            Slot(Kind.RESIDUAL, required=True),
        ),
        in_plans=False,
    ),
    Pattern(
        name="convolution, training batch norm and max pool",
        prologue=_BEFORE_CONVOLUTION,
        anchor=Slot(Kind.CONVOLUTION),
        epilogue=(
            _BIAS,
            Slot(Kind.BATCH_NORM, Trait.TRAINING, required=True),
            _ACTIVATION_RECOMPUTED,
            Slot(Kind.MAX_POOL, required=True),
        ),
        in_plans=False,
    ),
    Pattern(
        name="frozen batch norm",
        anchor=Slot(Kind.BATCH_NORM, Trait.FROZEN | Trait.PER_ACTIVATION),
        epilogue=(Slot(Kind.RESIDUAL), _ACTIVATION_RECOMPUTED),
        before_inductor=False,
    ),
    Pattern(
        name="training batch norm",
        anchor=Slot(Kind.BATCH_NORM, Trait.TRAINING | Trait.PER_ACTIVATION | Trait.SYNCHRONIZED),
        epilogue=(Slot(Kind.RESIDUAL), _ACTIVATION_RECOMPUTED),
    ),
    Pattern(
        name="convolution, batch norm and squeeze",
        prologue=(Slot(Kind.PADDING, Trait.SHARED),),
        anchor=Slot(Kind.CONVOLUTION),
        epilogue=(_BIAS, Slot(Kind.BATCH_NORM, Trait.TRAINING, required=True), _ACTIVATION_RECOMPUTED, _SQUEEZE),
        in_plans=False,
    ),
    Pattern(
        name="batch norm and squeeze",
        anchor=Slot(Kind.BATCH_NORM, Trait.TRAINING),
        epilogue=(_ACTIVATION_RECOMPUTED, _SQUEEZE),
        in_plans=False,
    ),
    Pattern(name="small linear", anchor=Slot(Kind.SMALL_LINEAR), epilogue=(_ACTIVATION_RECOMPUTED,), in_plans=False),
    Pattern(name="squeeze", anchor=_SQUEEZE, in_plans=False),
    Pattern(
        name="excite", anchor=Slot(Kind.EXCITE), epilogue=(Slot(Kind.RESIDUAL), _ACTIVATION_FROM_RESULT), in_plans=False
    ),
    Pattern(name="group norm", anchor=Slot(Kind.GROUP_NORM), epilogue=(Slot(Kind.MODULATION), _ACTIVATION_RECOMPUTED)),
    Pattern(
        name="group norm and residual",
        anchor=Slot(Kind.GROUP_NORM),
        epilogue=(Slot(Kind.MODULATION), Slot(Kind.RESIDUAL, required=True), _ACTIVATION_FROM_RESULT),
    ),
    Pattern(name="channel norm", anchor=Slot(Kind.CHANNEL_NORM), epilogue=(_ACTIVATION_RECOMPUTED,)),
    Pattern(
        name="channel norm and residual",
        anchor=Slot(Kind.CHANNEL_NORM),
        epilogue=(Slot(Kind.RESIDUAL, required=True), _ACTIVATION_FROM_RESULT),
        before_inductor=False,
    ),
    Pattern(name="layer norm", anchor=Slot(Kind.LAYER_NORM), before_inductor=False),
)

F = TypeVar("F", bound=Fusable)


@dataclass(frozen=True)
class Match(Generic[F]):
    pattern: Pattern
    operators: dict[str, F]
    """The matched operators in order. The key is the kind, with `input_` before it in the prologue."""

    @property
    def anchor(self) -> F:
        return self.operators[self.pattern.anchor.kind]

    @property
    def first(self) -> F:
        return next(iter(self.operators.values()))

    @property
    def last(self) -> F:
        return next(reversed(self.operators.values()))

    @property
    def prologue(self) -> dict[str, F]:
        return {key: operator for key, operator in self.operators.items() if key.startswith("input_")}

    def behind(self, operator: F) -> Match[F] | None:
        """The match with one more operator at its front, if the prologue has a slot for it."""
        operators = [operator, *self.operators.values()]
        found = self.pattern.fill(operators, with_prologue=True)
        return Match(self.pattern, dict(zip(found[0], operators, strict=True))) if found else None


def longest_match(operators: Iterable[F], patterns: Iterable[Pattern]) -> Match[F] | None:
    """The pattern that takes most operators from its anchor on; the earliest of equals. Reads no more than it must."""
    best, candidates, seen = None, list(patterns), list[F]()
    for operator in operators:
        seen.append(operator)
        filled = [(pattern, found) for pattern in candidates if (found := pattern.fill(seen))]
        if not (candidates := [pattern for pattern, _ in filled]):
            break
        for pattern, (keys, is_complete) in filled:
            if is_complete:
                best = Match(pattern, dict(zip(keys, seen, strict=True)))
                break
    return best
