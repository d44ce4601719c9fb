"""The driver's `dropout` commands."""

from __future__ import annotations

import torch

from solvent.errors import UsageError
from solvent.framework.problem import FORWARD
from solvent.miopen.driver import tensors
from solvent.miopen.driver.command import Job, in_each_type
from solvent.miopen.driver.flags import Flag, Values, with_shared
from solvent.miopen.driver.passes import Wording, direction_flag, directions
from solvent.ops.dropout.problem import DropoutProblem

_FLAGS = with_shared(
    direction_flag(0),
    Flag("d", "input_dim", "4", "the shape"),
    Flag("p", "dropout", "0.5", "the probability of dropping an element"),
    Flag("e", "use_mask", "0", "1 reads a mask instead of drawing one"),
    Flag("l", "seed_low", "0", "a seed for MIOpen's XORWOW generator", supported=False),
    Flag("m", "seed_high", "0", "a seed for MIOpen's XORWOW generator", supported=False),
    Flag("f", "gen_file", "0", "writing XORWOW's tables", supported=False),
    Flag("o", "dump_output", "0", "writing buffers to files", supported=False),
)
_WORDING = Wording("{} Dropout", "Verifies on CPU and GPU ({error})", "{} Dropout.")


def _jobs(dtype: torch.dtype, values: Values) -> list[Job]:
    if values.logged:
        raise UsageError("MIOpen logs dropout's rank after -d, so the line does not tell the shape")
    problem = DropoutProblem(FORWARD, tensors.from_lengths(values, "input_dim", dtype), values.switch("use_mask"))
    p = values.bounded("dropout", 0, 1)
    # A p of 1 has no threshold in 32 bits, so its factor of 0 drops everything.
    return directions(values, problem, _WORDING, p=p % 1, scale=1 / (1 - p) if p < 1 else 0.0)


BASES = in_each_type("dropout", _FLAGS, _jobs)
