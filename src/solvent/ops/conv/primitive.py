"""Convolution's test data, samples and tolerance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import torch

from solvent.activations.reference import activate, steepness
from solvent.activations.spec import Activation
from solvent.core.primitive import Expected, Primitive
from solvent.core.sampling import fill_uniform, sample_positions, shrink
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.ops.conv import reference, statistics_checks, sums_checks
from solvent.ops.conv.bias_problem import BiasProblem
from solvent.ops.conv.problem import BACKWARD_WEIGHTS, FORWARD, SOURCES, ConvProblem
from solvent.ops.conv.prologue import VECTORS
from solvent.ops.conv.statistics_problem import StatisticsProblem
from solvent.ops.conv.sums_problem import SumsProblem
from solvent.runtime.dtypes import acc_dtype

AnyProblem = ConvProblem | BiasProblem | StatisticsProblem | SumsProblem
_CLASSES: dict[str, type[AnyProblem]] = {name: each for each in get_args(AnyProblem) for name in each.directions}
_LinearProblem = ConvProblem | BiasProblem

_INTEGER_SUM = 24  # the deviation aimed at: bf16 holds every integer up to 256
_MAX_OUTPUTS = 2**23
_SELECTING = ("relu", "abs", "clamp", "identity")
"""Activations that round nothing and magnify no error."""
_VECTOR_BOUNDS = dict(zip(VECTORS, [(-0.5, 0.5), (0.5, 1.0), (0.5, 2.0), (-1.0, 1.0), (-0.5, 0.5)], strict=True))
"""The random values of a prologue's tensors, which leave the source about as large as it was."""


class ConvPrimitive(Primitive[AnyProblem]):
    name = "conv"
    linear = True
    self_test = (
        "conv fwd fp32 x=2x16x14x14 w=32x16x3x3 padding=1 bias=32",
        "conv bwd fp16 x=2x32x14x14:cl w=32x32x3x3:cl stride=2 padding=1",
        "conv wrw bf16 x=2x32x14x14:cl w=32x32x1x1",
        "conv bias fp32 y=2x32x14x14",
    )

    def parse(self, words: list[str]) -> AnyProblem:
        if words and words[0] not in _CLASSES:
            raise UsageError(f"the direction must be one of {', '.join(_CLASSES)}, not {words[0]!r}")
        return _CLASSES[words[0] if words else FORWARD].parse(words)

    def is_exact(self, problem: AnyProblem) -> bool:
        if isinstance(problem, StatisticsProblem | SumsProblem) or (isinstance(problem, ConvProblem) and problem.norm):
            return False
        if isinstance(problem, BiasProblem):
            return True
        return _has_exact_source(problem) and _rounds_nothing(problem.activation)

    def fill(
        self, problem: AnyProblem, inputs: Sequence[torch.Tensor], exact: bool, generator: torch.Generator
    ) -> None:
        if SOURCES in problem.features:
            plain, _, sources, others = _sources(problem, inputs)
            for source in sources:
                self.fill(plain, [source, *others], exact, generator)
            return
        if isinstance(problem, StatisticsProblem):
            statistics_checks.fill(problem, inputs, _amplitude(problem.conv), generator)
            exact = _has_exact_source(problem.conv)
        elif isinstance(problem, SumsProblem):
            self._fill_integers(problem.conv, inputs[: len(problem.conv.inputs)], generator)
            sums_checks.fill(problem, inputs, generator)
        elif exact:
            self._fill_integers(problem, inputs, generator)
        else:
            for name, tensor in zip(problem.named_inputs, inputs, strict=True):
                bounds = (0.25, 1.5) if name == "var" else (-_amplitude(problem), _amplitude(problem))
                fill_uniform(tensor, *bounds, generator)
        for name, tensor in zip(problem.named_inputs, inputs, strict=True):
            if name in VECTORS and exact:
                tensor.random_(-1, 2, generator=generator)
            elif name in VECTORS:
                fill_uniform(tensor, *_VECTOR_BOUNDS[name], generator)

    def _fill_integers(
        self, problem: _LinearProblem, inputs: Sequence[torch.Tensor], generator: torch.Generator
    ) -> None:
        factors, addends = sorted(inputs[:2], key=len), inputs[2:]
        is_shifted = not {"source_mean", "source_shift"}.isdisjoint(problem.named_inputs)
        if is_shifted:  # the source's zeros do not last, so the other factor must have them all
            factors = [*inputs[:2]]
        # Elements are -2, -1, 1 or 2, whose mean square is 2.5, or else 0. This is the chance that
        # a product is not 0. A tiny factor, such as an expanded scalar, leaves the zeros to the other.
        chance = _INTEGER_SUM**2 / (_terms(problem) * _repeats(problem)) / 2.5 ** len(factors)
        for left, tensor in zip(range(len(factors), 0, -1), factors, strict=True):
            density = min(1.0, max(chance ** (1 / left), 32 / len(tensor) * (left > 1)))
            density = 1.0 if is_shifted and left > 1 else density
            chance /= density
            tensor.random_(0, 4, generator=generator).sub_(1.5).mul_(1.25).round_()
            tensor.mul_(torch.empty_like(tensor, dtype=torch.bool).bernoulli_(density, generator=generator))
        for addend in addends:
            addend.random_(-4, 5, generator=generator)

    def expect(self, problem: AnyProblem, inputs: Sequence[torch.Tensor], generator: torch.Generator) -> list[Expected]:
        if SOURCES in problem.features:
            plain, dim, sources, others = _sources(problem, inputs)
            return self.expect(plain, [torch.cat(sources, dim), *others], generator)
        out = problem.outputs[0]
        budget = 2**28 if inputs[0].is_cuda else 2**23  # elements that the reference may gather
        if isinstance(problem, StatisticsProblem):
            found = statistics_checks.expect(problem, inputs, _data_sample(problem.conv, budget, generator))
            is_exact = _has_exact_source(problem.conv) and _rounds_nothing(problem.conv.activation)
            return found if is_exact else _with_rounded_source(problem.conv, found)
        if isinstance(problem, SumsProblem):
            return sums_checks.expect(problem, inputs, generator)
        if isinstance(problem, BiasProblem):
            index = [sample_positions(out.numel, out.numel, generator)]
            value = reference.bias(inputs[0])
        elif problem.direction == BACKWARD_WEIGHTS:
            index = _weight_sample(problem, budget, generator)
            value = reference.weights(problem, inputs, index)
            if problem.bias:
                of_bias = self.expect(BiasProblem(problem.y), inputs[1:], generator)
                return [Expected(index, value, *_tolerance(problem), "w"), replace(of_bias[0], name="bias")]
        else:
            index = _data_sample(problem, budget, generator)
            addends = reference.addends(problem, inputs, index)
            value = sum(addends[1:], addends[0])
            if problem.is_fused:
                tolerance = _fused_tolerance(problem, addends, reference.gain(problem, inputs).abs())
                return [Expected(index, activate(problem.activation, value), *tolerance)]
        return [Expected(index, value, *_tolerance(problem))]


def _sources(
    problem: Any, inputs: Sequence[torch.Tensor]
) -> tuple[AnyProblem, int, list[torch.Tensor], Sequence[torch.Tensor]]:
    """The problem on the concatenation, its dimension, the sources and the other inputs."""
    conv = problem if isinstance(problem, ConvProblem) else problem.conv
    return problem.unfused, conv.cat_dim, list(inputs[: len(conv.sources)]), inputs[len(conv.sources) :]


def _rounds_nothing(activation: Activation | None) -> bool:
    if activation and activation.name == "leaky_relu":
        return abs(math.frexp(activation.alpha)[0]) in (0, 0.5)  # a power of two
    return activation is None or activation.name in _SELECTING


def _keeps_integers(activation: Activation | None) -> bool:
    """Whether small integers become small multiples of 1/8, whose sums are as exact."""
    numbers = activation.numbers if activation else ()
    return _rounds_nothing(activation) and all(abs(number) <= 8 and (8 * number).is_integer() for number in numbers)


def _has_exact_source(problem: ConvProblem) -> bool:
    prologue = problem.prologue
    return not prologue or (not prologue.var and _keeps_integers(prologue.activation))


def _with_rounded_source(problem: ConvProblem, exact: Sequence[Expected]) -> list[Expected]:
    """Widens the bounds of y and its statistics, which take y to be exact, for a prologue that rounds."""
    named = {each.name: each for each in exact}
    typical, summing = _summing(problem)
    error = 2 * typical * summing + torch.finfo(problem.dtype).eps * float(named["y"].value.abs().max())
    invstd = named["invstd"].value
    slopes = {"invstd": invstd**2, "running_var": 4 / invstd + 2 * error}  # how an error of y reaches each
    return [replace(each, absolute=each.absolute + error * slopes.get(each.name, 1)) for each in exact]


def _terms(problem: _LinearProblem) -> int:
    """The length of the longest sum."""
    if isinstance(problem, BiasProblem) or problem.direction == BACKWARD_WEIGHTS:
        return problem.y.numel // problem.y.shape[1]
    return problem.inputs[0].shape[1] // problem.groups * problem.taps


def _repeats(problem: _LinearProblem) -> int:
    """How often one product can recur in a sum, where views are expanded or overlap themselves."""

    def repeats(spec: TensorSpec) -> int:
        distinct = math.prod(size for size, stride in zip(spec.shape, spec.strides, strict=True) if stride)
        return spec.numel // min(distinct, spec.span)

    return min(_terms(problem), *map(repeats, problem.inputs[:2]))


def _amplitude(problem: _LinearProblem) -> float:
    """The bound on random inputs: 1, or less where a typical sum would come near the largest fp16."""
    typical = math.sqrt(_terms(problem) * _repeats(problem))
    return min(1.0, (4096 / typical) ** (1 / min(2, len(problem.inputs))))


def _summing(problem: _LinearProblem) -> tuple[float, float]:
    """A typical sum of random data, and its error as a share of that.

    Each addition rounds in fp32 (or fp64): those errors add like a random walk, except on tensor
    cores, which truncate once for every 8 or 16 terms.
    """
    dtype, terms = problem.outputs[0].dtype, _terms(problem)
    factor = _amplitude(problem) / math.sqrt(3)
    typical = math.sqrt(terms * _repeats(problem)) * factor ** min(2, len(problem.inputs))
    unit = torch.finfo(acc_dtype(dtype)).eps / 2
    summing = unit * (16 + 8 * math.sqrt(terms) + min(terms, 2**16) / 4)
    if isinstance(problem, ConvProblem) and problem.tf32:
        summing += 8 * 2**-11  # both factors are first rounded to 11 bits
    if isinstance(problem, ConvProblem) and problem.prologue:  # its result is rounded, and the reference's is not
        own = 4 * torch.finfo(dtype).eps + 64 * unit
        summing += own * steepness(problem.prologue.activation) / _amplitude(problem)
    return typical, summing


def _tolerance(problem: _LinearProblem) -> tuple[float, float, float]:
    """A typical output, and the relative and absolute error allowed on random data. The result is rounded once."""
    (typical, summing), limits = _summing(problem), torch.finfo(problem.outputs[0].dtype)
    return typical, limits.eps / 2 + summing / 4, summing * typical + limits.smallest_normal * limits.eps


def _fused_tolerance(
    problem: ConvProblem, addends: Sequence[torch.Tensor], gain: torch.Tensor
) -> tuple[float, float, torch.Tensor]:
    """`_tolerance` for a fused epilogue. Addends can cancel and activations flatten, so errors follow the addends."""
    (typical, summing), limits = _summing(problem), torch.finfo(problem.dtype)
    typical *= abs(problem.scalars.get("alpha", 1.0))
    sums = addends[0].abs()
    size = sum((addend.abs() for addend in addends[1:]), sums)
    slope, rounded = 1.0, size
    if (activation := problem.activation) and activation.name not in _SELECTING:
        slope = steepness(activation)
        rounded = size + 2  # its own steps pass through values near 1
    roundings = 8 if problem.norm else 4  # its gain takes an approximate root
    error = summing * (typical * gain + sums / 4) + roundings * torch.finfo(acc_dtype(problem.dtype)).eps * rounded
    typical = slope * max(typical * float(gain.max()), float(size.square().mean().sqrt()))
    return typical, limits.eps / 2, slope * error + limits.smallest_normal * limits.eps


def _data_sample(problem: ConvProblem, budget: int, generator: torch.Generator) -> list[torch.Tensor]:
    """The positions to check in fprop and dgrad: some pixels, with all their channels."""
    shape = problem.outputs[0].shape
    pixels = min(budget // (problem.inputs[0].shape[1] * problem.taps), _MAX_OUTPUTS // shape[1])
    counts = shrink((shape[0], *shape[2:]), pixels)
    counts.insert(1, shape[1])
    return [sample_positions(size, count, generator) for size, count in zip(shape, counts, strict=True)]


def _weight_sample(problem: ConvProblem, budget: int, generator: torch.Generator) -> list[torch.Tensor]:
    """The positions to check in wgrad. Each is a sum over all pixels, so a large problem can afford only a few."""
    rows = problem.w.shape[0] // problem.groups
    width = max(2, budget // _terms(problem))
    sizes = (problem.groups, *problem.w.shape[1:])
    counts = shrink(sizes, min(width, _MAX_OUTPUTS // rows))
    groups, *others = (sample_positions(size, count, generator) for size, count in zip(sizes, counts, strict=True))
    within = sample_positions(rows, max(2, width // len(groups)), generator)
    return [(groups[:, None] * rows + within).flatten(), *others]


PRIMITIVE = ConvPrimitive()
