"""CTC in float64, by the textbook's two recurrences in log space. It shares no code with the solvers."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.framework.named_problem import Given
from solvent.ops.ctc.problem import CtcProblem


def _states(problem: CtcProblem, given: Given) -> Tensor:
    """The class of each sample's states: its labels, with a blank before, between and after them."""
    lengths = given["target_lengths"].tolist()
    rows = given["targets"] if problem.is_padded else given["targets"][: sum(lengths)].split(lengths)
    states: Tensor = given["targets"].new_full((problem.batch, 2 * max(lengths) + 1), problem.blank, dtype=torch.int64)
    for sample, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        states[sample, 1 : 2 * length : 2] = row[:length]
    return states


def _moved(scores: Tensor, by: int) -> Tensor:
    """The scores, moved to later states if `by` is positive and to earlier ones if not."""
    return F.pad(scores, (2, 2), value=-math.inf)[:, 2 - by : 2 - by + scores.shape[1]]


def losses_and_posteriors(problem: CtcProblem, given: Given, log_probs: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's negative log-likelihood, and the probability that its alignment has each class at each frame."""
    states, frames, last = (
        _states(problem, given),
        given["input_lengths"][:, None],
        2 * given["target_lengths"][:, None],
    )
    place = torch.arange(states.shape[1], device=states.device)
    classes = states.expand(problem.frames, -1, -1)
    emitted = log_probs.gather(2, classes).masked_fill(place > last, -math.inf)
    skip = (states != states.roll(2, 1)).double().log()
    ends = ((place == last) | (place == last - 1)).double().log()

    alpha, alphas = (place == 0).double().log().expand_as(ends), []
    for t in range(problem.frames):
        arriving = torch.stack([alpha, _moved(alpha, 1), _moved(alpha, 2) + skip]).logsumexp(0)
        alpha = torch.where(t < frames, arriving + emitted[t], alpha)
        alphas.append(alpha)
    log_likelihood = (alpha + ends).logsumexp(1, keepdim=True)

    beta, shares = ends, torch.empty_like(emitted)
    for t in reversed(range(problem.frames)):
        shares[t] = (alphas[t] + beta - log_likelihood).exp()
        later = beta + emitted[t]
        leaving = torch.stack([later, _moved(later, -1), _moved(later + skip, -2)]).logsumexp(0)
        beta = torch.where(t < frames, leaving, beta)
    return -log_likelihood[:, 0], torch.zeros_like(log_probs).scatter_add_(2, classes, shares)
