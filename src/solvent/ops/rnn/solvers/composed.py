"""The solvers that step through time with PyTorch's operators. They serve every device."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from solvent.core.solver import Config
from solvent.framework.named_problem import Given
from solvent.ops.rnn.formula import recur, reordered, step_rows, widened
from solvent.ops.rnn.problem import BACKWARD, FORWARD, RnnProblem
from solvent.ops.rnn.solvers.layer import Recurrence, Steps, in_pytorch
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.precision import library_precision


def _forward(problem: RnnProblem, given: Given, side: int, steps: Sequence[slice]) -> tuple[Tensor, Tensor]:
    y, saved = given["y"].view(problem.rows, problem.sides, -1)[:, side], given["saved"][side]

    def store(rows: slice, after: Tensor, blocks: Sequence[Tensor]) -> None:
        y[rows], saved[rows] = after, torch.cat(list(blocks), 1)

    return recur(problem, given, side, saved[:, : problem.gate_size], steps, store)


def _backward(problem: RnnProblem, given: Given, side: int, steps: Sequence[slice]) -> tuple[Tensor, Tensor]:
    dy, size = given["dy"].view(problem.rows, problem.sides, -1)[:, side], problem.gate_size
    w_hh, w_hr = widened(given, f"w_hh[{side}]"), widened(given, f"w_hr[{side}]")
    assert w_hh is not None
    all_dh, all_dc = (given.get(name, given["dh_n"])[side].to(w_hh.dtype, copy=True) for name in ("dh_n", "dc_n"))
    for rows in steps if side else reversed(steps):
        count = rows.stop - rows.start
        saved = reordered(problem, given["saved"][side, rows].to(w_hh.dtype).split(problem.hidden, 1))
        dh = all_dh[:count] + dy[rows]
        if w_hr is not None:
            given["dprojected"][side, rows, : problem.projection] = dh
            dh = torch.mm(dh, w_hr)
        if problem.cell == "lstm":
            i, f, g, o, c = saved[:5]
            squashed = (f * c + i * g).tanh()
            dc = all_dc[:count] + dh * o * (1 - squashed * squashed)
            all_dc[:count] = dc * f
            blocks = [dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g * g), dh * squashed * o * (1 - o)]
        elif problem.cell == "gru":
            r, z, n, hn, h = saved
            dn = dh * (1 - z) * (1 - n * n)
            blocks = [dn * hn * r * (1 - r), dh * (h - n) * z * (1 - z), dn * r]
            given["dgates"][side, rows, :size] = torch.cat(reordered(problem, [*blocks[:2], dn]), 1)
        else:
            blocks = [dh * (1 - saved[0] ** 2) if problem.cell == "tanh" else dh.masked_fill(saved[0] <= 0, 0)]
        given[problem.recurrent_gradient][side, rows, :size] = change = torch.cat(reordered(problem, blocks), 1)
        all_dh[:count] = torch.mm(change, w_hh) + (dh * saved[1] if problem.cell == "gru" else 0)
    return all_dh, all_dc


class Composed(Recurrence):
    def preference(self, problem: RnnProblem, device: Device) -> float:
        return 0.2

    def loop(self, problem: RnnProblem, device: Device, config: Config) -> Steps:
        precision = library_precision("matmul", device, acc_dtype(problem.dtype), problem.tf32)
        is_forward = problem.direction == FORWARD
        of_side = functools.partial(_forward if is_forward else _backward, problem)
        names = [name for name in (("h_n", "c_n") if is_forward else ("dh_0", "dc_0")) if name in problem.named_outputs]

        @in_pytorch
        def run(given: Given, workspace: None) -> None:
            steps = step_rows(problem, given)
            with precision:
                for side in range(problem.sides):
                    for name, state in zip(names, of_side(given, side, steps), strict=False):
                        given[name][side] = state

        return Steps([run])


SOLVERS = (Composed("rnn.composed.fwd", FORWARD), Composed("rnn.composed.bwd", BACKWARD))
