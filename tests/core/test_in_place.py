"""Problems that update their inputs in place, or hold lists of tensors of several types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from support.helpers import DEVICE, H100

import solvent
from solvent.cli import layers
from solvent.cli.bench.baseline import peaks
from solvent.core.dispatch.selection import select
from solvent.core.measure.verification import random_inputs
from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.named_problem import NamedProblem
from solvent.framework.problem_lines import TensorList
from solvent.runtime.dtypes import DATA_TYPES


@dataclass(frozen=True)
class Update(NamedProblem):
    primitive: ClassVar = "update"
    directions: ClassVar = ("step",)
    dtypes: ClassVar = tuple(DATA_TYPES)
    in_place: ClassVar = ("values",)
    flops: ClassVar = 0
    direction: str
    values: TensorList
    scale: TensorSpec
    deterministic: bool = False

    def tensors(self):
        return {"values": self.values, "scale": self.scale}, {}


def update(*dtypes):
    values = tuple(TensorSpec((8, 4, 3, 3), (36, 9, 3, 1), dtype) for dtype in dtypes)
    return Update("step", values, TensorSpec((), (), torch.float32))


def test_a_list_keeps_its_shapes_and_only_its_main_type_varies():
    mixed = update(torch.float16, torch.float32, torch.int32)
    assert layers.varied(mixed, 2, layout="channels_last") == mixed
    assert not layers.has_layout(mixed, "channels_last")
    assert layers.varied(mixed, dtype="bf16") == update(torch.bfloat16, torch.float32, torch.int32)
    assert layers.varied(update(torch.float32), dtype="fp16") == update(torch.float16)


def test_the_peak_of_8_bits_is_twice_that_of_16():
    assert peaks(update(torch.int8), H100).flops == 2 * peaks(update(torch.float16), H100).flops


def test_the_numerics_check_sees_an_input_that_overflows_in_place():
    x = torch.tensor([[6e4], [-6e4]], dtype=torch.float16, device=DEVICE.torch_device)
    mean, variance = x.new_zeros(1), x.new_ones(1)
    with solvent.options(check_numerics="raise"):
        for finding in ("produced infinity from finite inputs", "was given infinity"):
            with pytest.raises(solvent.SolventError, match=finding):
                solvent.functional.batch_norm(x, mean, variance, training=True)


def test_operators_that_may_have_updated_an_input_are_not_retried(monkeypatch):
    problem = parse_problem("batch_norm fwd fp32 x=4x3x5x5 running=fp32")
    choice = select(problem, DEVICE, Options(switches=(("batch_norm", False), ("batch_norm.passes", True))))

    def runs_out(inputs):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(choice.invoker, "unchecked", runs_out)
    monkeypatch.setattr(choice, "_rank", lambda: pytest.fail("it looked for a leaner solution"))
    with pytest.raises(torch.OutOfMemoryError):
        choice.run(random_inputs(problem, DEVICE))
