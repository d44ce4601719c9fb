"""Dropout's reference and test data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.framework.named_primitive import Reference
from solvent.framework.named_problem import Given
from solvent.framework.primitive import OpPrimitive, References
from solvent.framework.problem import FORWARD
from solvent.ops.dropout.problem import DropoutProblem


def _mulhilo(a: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    """The high and the low word of a 32-bit product, computed in halves that cannot overflow."""
    low = a % 2**16 * factor
    high = a // 2**16 * factor + low // 2**16
    return high // 2**16, high % 2**16 * 2**16 + low % 2**16


def philox(counter: Tensor, seed: int) -> Tensor:
    """The four words of Philox-4x32-10 (Salmon and others, 2011), along a new last dimension."""
    words = [counter % 2**32, counter // 2**32, 0 * counter, 0 * counter]
    for round_ in range(10):
        keys = (seed + round_ * 0x9E3779B9) % 2**32, (seed // 2**32 + round_ * 0xBB67AE85) % 2**32
        first, second = _mulhilo(words[0], 0xD2511F53), _mulhilo(words[2], 0xCD9E8D57)
        words = [second[0] ^ words[1] ^ keys[0], second[1], first[0] ^ words[3] ^ keys[1], first[1]]
    return torch.stack(words, -1)


class Dropout(OpPrimitive[DropoutProblem]):
    name = "dropout"
    problem_type = DropoutProblem
    self_test = ("dropout fwd fp16 x=8x256",)

    def adjust(self, problem: DropoutProblem, name: str, flat: Tensor, exact: bool, generator: torch.Generator) -> None:
        if name == "mask":
            flat %= 2

    def sampled_scalars(self, problem: DropoutProblem, sample: Mapping[int, Tensor]) -> Given:
        return problem.scalars | {"sample": sample}

    def reference(self, problem: DropoutProblem, given: Given) -> References:
        x = given["x" if problem.direction == FORWARD else "dy"]
        keeps = given.get("mask")
        if keeps is None:
            whole = [torch.arange(size, device=x.device) for size in x.shape]
            places = torch.meshgrid([given["sample"].get(dim, every) for dim, every in enumerate(whole)], indexing="ij")
            offset = torch.stack([place * stride for place, stride in zip(places, problem.y.strides, strict=True)]).sum(
                0
            )
            word = philox(offset // 4, int(given["seed"])).gather(-1, offset[..., None] % 4)[..., 0]
            keeps = word >= int(given["p"] * 2**32)
        y = x * keeps * given["scale"]
        return dict.fromkeys(("y", "dx"), Reference(y, 2 * y.abs()))

    def is_training(self, problem: DropoutProblem) -> bool:
        return True

    def in_pytorch(self, problem: DropoutProblem, given: Given) -> Sequence[Tensor]:
        return (given["x"] * given["mask"] * given["scale"] if problem.mask else F.dropout(given["x"], given["p"]),)


PRIMITIVE = Dropout()
