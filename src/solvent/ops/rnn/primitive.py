"""The test data and tolerances of recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from solvent.framework.named_primitive import NamedPrimitive, Reference, unit_of
from solvent.framework.named_problem import Given
from solvent.ops.rnn import reference
from solvent.ops.rnn.problem import BACKWARD, FORWARD, WEIGHTS, RnnProblem

_TF32_EPSILON = 2**-10
_ROUNDINGS = {FORWARD: 3, BACKWARD: 2, WEIGHTS: 0.5}
"""The error from rounded operands, in epsilons. In `fwd` the input's products are stored, and are larger than y."""


def _offsets(problem: RnnProblem) -> Tensor:
    """The offsets of sequences whose lengths fall evenly, as far as the number of rows allows."""
    steps, batch = problem.steps, problem.batch
    spare, sizes = problem.rows - batch - (steps - 1), [batch]
    for left in range(steps - 1, 0, -1):
        extra = min(sizes[-1] - 1, spare, -(-2 * spare // (left + 1)))
        sizes.append(1 + extra)
        spare -= extra
    return torch.tensor([0, *sizes]).cumsum(0)


class Rnn(NamedPrimitive[RnnProblem]):
    name = "rnn"
    problem_type = RnnProblem
    self_test = (
        "rnn fwd bf16 x=6x5x24 cell=lstm hidden=48 bidirectional bias",
        "rnn bwd bf16 x=6x5x24 cell=lstm hidden=48 bidirectional bias",
    )

    def adjust(self, problem: RnnProblem, name: str, flat: Tensor, exact: bool, generator: torch.Generator) -> None:
        """The gates' inputs reach about 4, far out of their linear range. Yet errors fade from step to step."""
        name, _, number = name.partition("_l")
        if name == "offsets":
            flat.copy_(_offsets(problem))
        elif name in ("w_ih", "w_hh", "w_hr"):
            terms = problem.named_inputs[problem.name_in_stack(f"{name}[0]", int(number or 0))].shape[1]
            flat *= (3 if name == "w_ih" and not int(number or 0) else 1.2) / math.sqrt(terms + 1)
        elif name == "saved":
            blocks = flat.view(-1, len(problem.saved_blocks), problem.hidden).unbind(1)
            for block, values in zip(problem.saved_blocks, blocks, strict=True):
                if block in ("i", "f", "o", "r", "z"):
                    values.abs_()

    def reference(self, problem: RnnProblem, given: Given) -> Mapping[str, Reference | Sequence[Reference]]:
        """No bound follows each element through a recurrence, so errors are measured by a result's largest element.

        Operands are rounded to the problem's type at each step, and sums are in the accumulator's.
        """
        is_weights = problem.direction == WEIGHTS
        terms = problem.rows if is_weights else problem.gate_size + problem.x.shape[-1]
        operands = 3 * _TF32_EPSILON if problem.tf32 else _ROUNDINGS[problem.direction] * torch.finfo(problem.dtype).eps
        roundings = (operands / unit_of(problem) + 8 + math.sqrt(terms)) * math.sqrt(min(problem.layers, 2))

        def bounded(name: str, value: Tensor) -> Reference:
            # A small result may be the difference of larger terms.
            is_dx = name in ("dx", "dx_l0") and not problem.skips_input
            typical = math.sqrt(terms if is_weights else problem.gate_size / problem.x.shape[-1] if is_dx else 1) / 2
            return Reference(value, roundings * max(typical, float(value.abs().max())))

        return {
            name: bounded(name, found) if isinstance(found, Tensor) else [bounded(name, each) for each in found]
            for name, found in reference.of_stack(problem, given).items()
        }


PRIMITIVE = Rnn()
