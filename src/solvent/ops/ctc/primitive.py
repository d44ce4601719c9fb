"""The test data and tolerances of CTC loss."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from solvent.framework.named_primitive import NamedPrimitive, Reference, unit_of
from solvent.framework.named_problem import Given
from solvent.ops.ctc.problem import CtcProblem
from solvent.ops.ctc.reference import losses_and_posteriors


def _falling(most: int, count: int) -> Tensor:
    """Lengths that fall evenly from `most` to half of it."""
    return torch.linspace(most, (most + 1) // 2, count, dtype=torch.float64).long()


def _target_lengths(problem: CtcProblem) -> Tensor:
    """Without `zero_infinity` every target can be aligned, or the one infinity would hide all else in a sum."""
    lengths = _falling(problem.length_limit, problem.batch)
    if not problem.is_padded:
        lengths = lengths * problem.targets[0] // max(int(lengths.sum()), problem.targets[0])
    if problem.batch > 2:
        lengths[1] = 0
    if problem.zero_infinity:
        return lengths
    frames = _falling(problem.frames, problem.batch)
    return lengths.minimum((frames + 1) // 2)


class Ctc(NamedPrimitive[CtcProblem]):
    name = "ctc"
    problem_type = CtcProblem
    self_test = ("ctc fwd fp32 x=12x3x7 targets=3x4 logits", "ctc both fp32 x=12x3x7 targets=3x4 logits")

    def adjust(self, problem: CtcProblem, name: str, flat: Tensor, exact: bool, generator: torch.Generator) -> None:
        if name == "x":  # logits are so large that exp overflows unless the maximum comes off first
            flat.mul_(4).add_(100 if problem.logits else -2 - math.log(problem.classes))
        elif name == "targets":  # half of them come from three classes, so that labels repeat in any alphabet
            few = torch.rand(flat.shape, device=flat.device, generator=generator) < 0.5
            flat.random_(0, max(1, problem.classes - 1), generator=generator).copy_(flat.where(few, flat % 3))
            flat.add_(problem.blank + 1).remainder_(problem.classes)
        elif name == "input_lengths":
            flat.copy_(_falling(problem.frames, problem.batch))
        elif name == "target_lengths":
            flat.copy_(_target_lengths(problem))

    def reference(self, problem: CtcProblem, given: Given) -> Mapping[str, Reference]:
        """Each frame adds a few roundings to a probability. Their signs vary, so a posterior's error grows slowly."""
        log_probs = given["x"].log_softmax(2) if problem.logits else given["x"]
        losses, posteriors = losses_and_posteriors(problem, given, log_probs)
        frames, is_zeroed = given["input_lengths"], losses.isposinf() & problem.zero_infinity
        weights = torch.ones_like(losses)
        if problem.reduction == "mean":
            weights /= problem.batch * given["target_lengths"].clamp(min=1)
        terms = losses.masked_fill(is_zeroed, 0) * weights
        errors = (4 + math.log2(problem.batch)) * terms.abs() + 16 * (frames + 1) * weights
        loss = Reference(terms, errors) if problem.reduction == "none" else Reference(terms.sum(), errors.sum())
        is_live = (torch.arange(problem.frames, device=frames.device)[:, None] < frames) & ~is_zeroed
        scale, probabilities = (weights * given.get("dloss", 1))[:, None], log_probs.exp()
        dx = ((probabilities - posteriors) * scale).masked_fill(losses.isposinf()[:, None], math.nan)
        shares = posteriors.nan_to_num()
        shares[..., problem.blank] = 1  # the blank's posterior may be computed as what the labels leave
        # The reference's own logarithms are as large as the loss. Their roundings matter only to fp64.
        own = losses.nan_to_num(0, 0, 0).abs()[:, None] * torch.finfo(torch.float64).eps / unit_of(problem)
        errors = probabilities * (16 + 4 * log_probs.abs())
        errors += (shares + 2**-20) * (16 + 4 * own) * math.sqrt(problem.frames + 16)
        return {
            "loss": loss,
            "dx": Reference(dx.where(is_live[..., None], 0), (errors * scale.abs()).where(is_live[..., None], 0)),
        }


PRIMITIVE = Ctc()
