"""CTC in PyTorch's operators, a frame at a time, in log space and fp64. It serves every device."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.core.calls import below_autograd
from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Config, Solver
from solvent.framework.named_problem import Given
from solvent.ops.ctc.problem import FORWARD, CtcProblem
from solvent.runtime.device import Device

_FIXED_POINT = 2.0**60


class _Lattice:
    """The states of all samples: their labels with blanks around them. Nothing is read back from the device."""

    def __init__(self, problem: CtcProblem, given: Given) -> None:
        self._problem = problem
        self._x: Tensor = given["x"]
        frames, lengths, targets = (given[name].long() for name in ("input_lengths", "target_lengths", "targets"))
        fits = (frames >= 0) & (frames <= problem.frames) & (lengths >= 0) & (lengths <= problem.length_limit)
        counts, place = lengths.clamp(0, targets.numel() + 1), torch.arange(problem.width, device=frames.device)
        if problem.is_padded:
            starts = torch.arange(problem.batch, device=frames.device) * problem.targets[1]
        else:
            starts = counts.cumsum(0) - counts
        fits &= starts + counts <= targets.numel()
        labels = targets.flatten()[(starts[:, None] + place).clamp(max=targets.numel() - 1)]
        is_label, is_class = place < counts[:, None], (labels >= 0) & (labels < problem.classes)
        fits &= (is_class | ~is_label).all(1)
        self.classes = labels.new_full((problem.batch, 2 * problem.width + 1), problem.blank)
        self.classes[:, 1::2] = labels.where(is_label & is_class, problem.blank)
        state = torch.arange(2 * problem.width + 1, device=frames.device) - 2 * counts[:, None]
        self.is_beyond, self.frames = state > 0, frames.where(fits, problem.frames)[:, None]
        self.ends: Tensor = ((state >= -1) & ~self.is_beyond).double().log().where(fits[:, None], math.nan)
        self.skips = (self.classes[:, 2:] != self.classes[:, :-2]).double().log()

    def log_probs(self, t: int) -> Tensor:
        return self._x[t].log_softmax(1, torch.float64) if self._problem.logits else self._x[t].double()

    def emitted(self, log_probs: Tensor) -> Tensor:
        return log_probs.gather(1, self.classes).masked_fill_(self.is_beyond, -math.inf)

    def losses(self, alphas: Tensor | None) -> Tensor:
        """Runs forward in time, and keeps each frame's states in `alphas` if given."""
        alpha = F.pad(self.ends.new_zeros(self._problem.batch, 1), (0, 2 * self._problem.width), value=-math.inf)
        for t in range(self._problem.frames):
            arriving = alpha.clone()
            arriving[:, 1:] = alpha[:, 1:].logaddexp(alpha[:, :-1])
            arriving[:, 2:] = arriving[:, 2:].logaddexp(alpha[:, :-2] + self.skips)
            alpha = torch.where(t < self.frames, arriving + self.emitted(self.log_probs(t)), alpha)
            if alphas is not None:
                alphas[t] = alpha
        return -(alpha + self.ends).logsumexp(1)

    def write_gradient(self, alphas: Tensor, losses: Tensor, scale: Tensor, dx: Tensor) -> None:
        """Runs backward in time. Posteriors are summed as integers, whose sum is the same in any order."""
        beta, losses = self.ends, losses[:, None]
        scale = scale[:, None].where(losses.isfinite(), math.nan)
        live_frames = self.frames.masked_fill(losses.isposinf() & self._problem.zero_infinity, 0)
        for t in reversed(range(self._problem.frames)):
            log_probs = self.log_probs(t)
            shares = ((alphas[t] + beta + losses).exp().nan_to_num_().clamp_(max=1) * _FIXED_POINT).long()
            posteriors = torch.zeros_like(log_probs, dtype=torch.int64).scatter_add_(1, self.classes, shares)
            dx[t] = ((log_probs.exp() - posteriors.double() / _FIXED_POINT) * scale).where(t < live_frames, 0)
            later = beta + self.emitted(log_probs)
            leaving = later.clone()
            leaving[:, :-1] = later[:, :-1].logaddexp(later[:, 1:])
            leaving[:, :-2] = leaving[:, :-2].logaddexp(later[:, 2:] + self.skips)
            beta = torch.where(t < self.frames, leaving, beta)


class Composed(Solver[CtcProblem]):
    def preference(self, problem: CtcProblem, device: Device) -> float:
        return 0.2

    def plan(self, problem: CtcProblem, device: Device, config: Config) -> Plan:
        shape = problem.frames, problem.batch, 2 * problem.width + 1

        def run(inputs: Tensors, outputs: Tensors, workspace: Any) -> None:
            given, results = problem.by_name(inputs), dict(zip(problem.named_outputs, outputs, strict=True))
            with below_autograd():
                lattice, weights = _Lattice(problem, given), inputs[0].new_ones(problem.batch, dtype=torch.float64)
                if problem.reduction == "mean":
                    weights /= given["target_lengths"].clamp(min=1).double() * problem.batch
                alphas = workspace.view(torch.float64).view(shape) if "dx" in results else None
                losses = lattice.losses(alphas)
                if alphas is not None:
                    lattice.write_gradient(alphas, losses, weights * given.get("dloss", 1), results["dx"])
                if "loss" in results:
                    terms = losses.masked_fill(losses.isposinf() & problem.zero_infinity, 0) * weights
                    results["loss"].copy_(terms if problem.reduction == "none" else terms.sum())

        return Plan(run, math.prod(shape) * torch.float64.itemsize * (problem.direction != FORWARD))


SOLVERS = tuple(Composed(f"ctc.composed.{each}", each) for each in CtcProblem.directions)
