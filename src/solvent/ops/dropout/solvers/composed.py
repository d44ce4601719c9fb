"""Dropout in PyTorch's integer operators, with the same mask as the kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from solvent.framework.composite_solver import Composition, Results
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.ops.dropout.problem import DropoutProblem

_WORD = 2**32 - 1


def philox_words(first: int, count: int, seed: Tensor) -> Tensor:
    """The Philox words of the offsets from `first` on. Products wrap in 64 bits, which leaves both halves right."""
    counter = torch.arange(first // 4, (first + count + 3) // 4, device=seed.device)
    a, b, c, d = counter & _WORD, counter >> 32, torch.zeros_like(counter), torch.zeros_like(counter)
    low, high = seed & _WORD, seed >> 32
    for _ in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (q >> 32).bitwise_xor_(b).bitwise_xor_(low), q, (p >> 32).bitwise_xor_(d).bitwise_xor_(high), p
        a, c, low, high = a.bitwise_and_(_WORD), c.bitwise_and_(_WORD), low + 0x9E3779B9, high + 0xBB67AE85
    return torch.stack((a, b, c, d), 1).bitwise_and_(_WORD).flatten()[first % 4 :]


class Composed(Composition[DropoutProblem]):
    def formula(self, problem: DropoutProblem, given: Given) -> Results:
        source, result = ("x", "y") if problem.direction == FORWARD else ("dy", "dx")
        x, keeps = given[source], given.get("mask")
        if keeps is None:  # a piece is contiguous in the result
            strides = problem.y.strides
            first = sum(cut.start * stride for cut, stride in zip(given["piece"], strides, strict=True))
            words = philox_words(first, x.numel(), given["seed"].view(1))
            keeps = words.as_strided(x.shape, strides) >= int(given["p"] * 2**32)
        return {result: x * keeps * given["scale"]}


SOLVERS = (Composed("dropout.composed.fwd", FORWARD), Composed("dropout.composed.bwd", BACKWARD))
