"""Squeeze-and-excite's reference."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from solvent.activations.reference import activate, slope, with_error
from solvent.core.primitive import TorchBaseline
from solvent.framework.named_primitive import Reference, unit_of
from solvent.framework.named_problem import Given
from solvent.framework.primitive import OpPrimitive, References, summing, vary
from solvent.framework.problem import FORWARD
from solvent.ops.squeeze_excite.problem import EXCITE, SQUEEZE, SqueezeExciteProblem


def _times(first: Reference, second: Reference) -> Reference:
    value = first.value * second.value
    return Reference(value, first.roundings * second.value.abs() + second.roundings * first.value.abs() + value.abs())


def _plus(*terms: Reference) -> Reference:
    roundings = sum(term.roundings + len(terms) * term.value.abs() for term in terms)
    return Reference(sum((term.value for term in terms[1:]), terms[0].value), roundings)


def _sum(terms: Reference, dims: Sequence[int], divisor: int = 1) -> Reference:
    total = terms.value.sum(tuple(dims), keepdim=True)
    roundings = terms.roundings + (2 + summing(terms.value.numel() // total.numel())) * terms.value.abs()
    return Reference(total / divisor, roundings.sum(tuple(dims), keepdim=True) / abs(divisor))


class _Source:
    """The standardised x, and the activation's value and slope, each with its error."""

    def __init__(self, problem: SqueezeExciteProblem, given: Given) -> None:
        self.standard = self.value = Reference(x := given["x"])
        if problem.normalizes:
            standard = (x - given["mean"]) * given["invstd"]
            self.standard = Reference(standard, 2 * standard.abs())
            scaled = standard * given.get("scale", 1)
            z = _plus(Reference(scaled, 3 * scaled.abs()), Reference(given.get("bias", x.new_zeros(()))))
            self.value, self.slope = (
                Reference(*with_error(function, problem.activation, *z, unit_of(problem)))
                for function in (activate, slope)
            )


def _forward(problem: SqueezeExciteProblem, given: Given) -> References:
    a = _Source(problem, given).value
    if problem.stage == SQUEEZE:
        return {"pooled": _sum(a, problem.image_dims, problem.pixels)}
    z = _plus(_times(a, Reference(given["gate"])), Reference(given.get("residual", a.value.new_zeros(()))))
    return {"y": Reference(*with_error(activate, problem.output_activation, *z, unit_of(problem)))}


def _excite_gradients(problem: SqueezeExciteProblem, given: Given) -> References:
    source, dims, dy, found = _Source(problem, given), problem.image_dims, Reference(given["dy"]), {}
    if problem.output_activation:  # the sums are of dresidual as it is stored
        value = dy.value * slope(problem.output_activation, given["y"])
        is_rounded = value.to(problem.dtype) != value
        found["dresidual"] = Reference(value, 2 * value.abs())
        dy = Reference(value, is_rounded * value.abs() * (2 + torch.finfo(problem.dtype).eps / unit_of(problem)))
    blocks = [gate := Reference(given["gate"], torch.zeros_like(given["gate"]))]
    if problem.normalizes:
        dz = _times(_times(dy, gate), source.slope)
        blocks += [_sum(each, dims) for part in (dz, source.slope) for each in (part, _times(part, source.standard))]
    sums = Reference(*map(torch.cat, zip(*blocks, strict=True)))
    return found | {"dgate": _sum(_times(dy, source.value), dims), "sums": sums}


def _squeeze_gradients(problem: SqueezeExciteProblem, given: Given) -> References:
    gate, *sums = map(Reference, given["sums"].chunk(problem.blocks))
    share = Reference(given["dpooled"] / problem.pixels, 2 * given["dpooled"].abs() / problem.pixels)
    da = _plus(_times(Reference(given["dy"]), gate), share)
    if not problem.normalizes:
        return {"dx": da}
    source, count = _Source(problem, given), problem.x.shape[0] * problem.pixels
    plain, weighted = (_plus(sums[i], _times(share, sums[i + 2])) for i in (0, 1))
    level, tilt = _sum(plain, [0], -count), _sum(weighted, [0], -count)
    gain = given["invstd"] * given.get("scale", 1)
    dx = _times(_plus(_times(da, source.slope), level, _times(tilt, source.standard)), Reference(gain, gain.abs()))
    return {"dx": dx, "dscale": _sum(weighted, [0]), "dbias": _sum(plain, [0])}


class SqueezeExcite(OpPrimitive[SqueezeExciteProblem]):
    name = "squeeze_excite"
    problem_type = SqueezeExciteProblem
    self_test = ("squeeze_excite bwd bf16 x=2x32x7x7:cl stage=excite normalizes scale=fp32 bias=fp32 activation=silu",)

    def adjust(
        self, problem: SqueezeExciteProblem, name: str, flat: Tensor, exact: bool, generator: torch.Generator
    ) -> None:
        if name in ("x", "dy"):
            vary(flat, 1)
        elif name == "invstd":
            flat += 1.5

    def reference(self, problem: SqueezeExciteProblem, given: Given) -> References:
        if problem.direction == FORWARD:
            return _forward(problem, given)
        return (_excite_gradients if problem.stage == EXCITE else _squeeze_gradients)(problem, given)

    def baseline(self, problem: SqueezeExciteProblem) -> TorchBaseline | None:
        """A backward stage has none, as it is only a part of what autograd would run."""
        return super().baseline(problem) if problem.direction == FORWARD else None

    def in_pytorch(self, problem: SqueezeExciteProblem, given: Given) -> Sequence[Tensor]:
        a, shape = given["x"], (-1, *(1 for _ in problem.image_dims))
        if problem.normalizes:
            gain = given["invstd"] * given.get("scale", 1)
            a = (a * gain.view(shape) + (given.get("bias", 0) - given["mean"] * gain).view(shape)).to(a.dtype)
            a = problem.activation.value(a) if problem.activation else a
        if problem.stage == SQUEEZE:
            return (a.mean(problem.image_dims, keepdim=True),)
        y = a * given["gate"] + given["residual"] if problem.residual else a * given["gate"]
        return (problem.output_activation.value(y) if problem.output_activation else y,)


PRIMITIVE = SqueezeExcite()
