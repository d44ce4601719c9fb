"""Adam in PyTorch's operators, a piece of a parameter at a time. It runs on any device."""

from __future__ import annotations

from torch import Tensor

from solvent.core.calls import below_autograd
from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Config, Solver
from solvent.framework.pieces import piece_bytes
from solvent.ops.adam.formula import Formula
from solvent.ops.adam.problem import STEP, AdamProblem, moment_names
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype

_LIVE_TENSORS = 4
"""Pieces are this many times shorter than usual, as the formula holds more of them at once."""


class ComposedAdam(Solver[AdamProblem]):
    def preference(self, problem: AdamProblem, device: Device) -> float:
        return 0.2

    def plan(self, problem: AdamProblem, device: Device, config: Config) -> Plan:
        names = ("param", "grad", *moment_names(problem.amsgrad))
        length = piece_bytes(device) // acc_dtype(problem.dtype).itemsize // _LIVE_TENSORS

        def pieces(tensor: Tensor) -> Tensors:
            return tensor.as_strided((tensor.numel(),), (1,)).split(length)  # type: ignore[no-any-return]

        def run(inputs: Tensors, outputs: Tensors, workspace: None) -> None:
            given = problem.by_name(inputs)
            steps, lists = given.pop(STEP), [given.pop(name) for name in names]
            formula = Formula(problem.rule, problem.maximize, **given)
            with below_autograd():
                for step, *tensors in zip(steps, *lists, strict=True):
                    if not all(tensor.numel() for tensor in tensors):
                        continue
                    count = formula.advance(step)
                    for piece in zip(*map(pieces, tensors), strict=True):
                        formula.update(dict(zip(names, piece, strict=True)), count, bool(problem.grad_scale))

        return Plan(run)


SOLVERS = (ComposedAdam("adam.composed.step", STEP),)
