"""The solvers of the parameters' gradients: GEMMs over all rows, and sums of rows for the biases.

`w_hh` multiplied the hidden state before each step. That is y, shifted by a step, and `h_0` where a sequence starts.
"""

from __future__ import annotations

from typing import Any

import torch

from solvent.core.solver import Config
from solvent.core.workspace import Workspace
from solvent.framework.kernel_solver import Launches, View
from solvent.framework.named_problem import Given
from solvent.kernels.coordinates import promised
from solvent.kernels.rounding import rounded_for
from solvent.ops.rnn.formula import step_rows
from solvent.ops.rnn.problem import WEIGHTS, RnnProblem, padded
from solvent.ops.rnn.solvers import cells
from solvent.ops.rnn.solvers.cells import Sizes
from solvent.ops.rnn.solvers.layer import ByLayer, Steps, Work, in_pytorch, is_wide, product, rows_of
from solvent.runtime.blas import Gemm, Matrix
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.indexing import ceil_div
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Multiple, Pointer

_ROWS, _COLUMNS = 32, 128
_PROGRAMS_PER_SM = 4


@jit
def rnn_previous_states(
    offsets: tl.tensor,
    y: tl.tensor,
    h_0: tl.tensor,
    previous: tl.tensor,
    sizes: Sizes,
    size: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Gathers the hidden state that each row started from. A program takes some samples of one step."""
    side, index = tl.program_id(0) % sizes.sides, tl.program_id(0) // sizes.sides % sizes.steps
    sample = (tl.program_id(0) // sizes.sides // sizes.steps * ROWS + tl.arange(0, ROWS))[:, None]
    before, now = cells.span(offsets, sizes, side, index - 1, False), cells.span(offsets, sizes, side, index, False)
    for first in range(0, size, COLUMNS):
        unit = first + tl.arange(0, COLUMNS)[None, :]
        is_active, was_active = (sample < now[1]) & (unit < size), sample < before[1]
        later = tl.load(
            y + ((before[0] - side * sizes.rows + sample) * sizes.sides + side) * size + unit, is_active & was_active
        )
        initial = tl.load(h_0 + (side * sizes.batch + sample) * size + unit, is_active & ~was_active)
        tl.store(previous + (now[0] + sample) * size + unit, tl.where(was_active, later, initial), is_active)


@jit
def rnn_sum_rows(
    source: tl.tensor,
    targets: tl.tuple,
    rows: tl.tensor,
    pitch: tl.tensor,
    columns: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums each side's rows in `splits` parts. A target is a pointer for each side, to rows with the same pitch."""
    blocks = tl.cdiv(columns, COLUMNS)
    split, side = tl.program_id(0) // blocks % splits, tl.program_id(0) // blocks // splits
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float64 if source.dtype.element_ty == tl.float64 else tl.float32)
    for first in range(split * ROWS, rows, splits * ROWS):
        row = (first + tl.arange(0, ROWS))[:, None]
        total += tl.load(
            source + (side * rows + row) * pitch + column[None, :], (row < rows) & (column < pitch)[None, :], 0.0
        )
    for i in tl.static_range(len(targets)):
        target = (targets[i][0] if side == 0 else targets[i][1]) + split * pitch
        tl.store(target + column, rounded_for(target, tl.sum(total, 0)), column < columns)


def _other_products(problem: RnnProblem, device: Device) -> list[Work]:
    """The gradients of `w_ih` and `w_hr`."""
    works = []
    for side in range(problem.sides):
        if not problem.skips_input:
            dgates, dw = rows_of(problem, "dgates", side, problem.gate_size).transposed(), f"dw_ih[{side}]"
            works.append(
                product(problem, device, ("dgates", "x", dw), dgates, rows_of(problem, "x"), rows_of(problem, dw))
            )
        if problem.projection:
            dprojected, dw = rows_of(problem, "dprojected", side, problem.projection).transposed(), f"dw_hr[{side}]"
            m = rows_of(problem, "saved", side, problem.hidden)
            m = m._replace(offset=m.offset + problem.saved_size - problem.hidden)
            works.append(product(problem, device, ("dprojected", "saved", dw), dprojected, m, rows_of(problem, dw)))
    return works


def _from_gathered(problem: RnnProblem, device: Device, side: int) -> Work:
    """The gradient of `w_hh`, from the previous states at the start of the workspace."""
    name, dw, size = problem.recurrent_gradient, f"dw_hh[{side}]", problem.state_size
    changes = rows_of(problem, name, side, problem.gate_size).transposed()
    previous = Matrix(problem.rows, size, size, side * problem.rows * size)
    gemm = Gemm(device, problem.dtype, problem.tf32, changes, previous, rows_of(problem, dw))
    return lambda given, workspace: gemm(given[name], workspace.view(problem.dtype), given[dw])


def _from_y(problem: RnnProblem, device: Device, side: int) -> list[Work]:
    """The gradient of `w_hh` for padded input, with no copy: the first step's part, and then the others'."""
    name, dw, size, batch = problem.recurrent_gradient, f"dw_hh[{side}]", problem.state_size, problem.batch
    changes, others = rows_of(problem, name, side, problem.gate_size), problem.rows - batch
    y = Matrix(problem.rows, size, problem.sides * size, side * size).part(side * batch, others)
    first, rest = changes.part(side * others, batch).transposed(), changes.part((1 - side) * batch, others).transposed()
    return [
        product(problem, device, (name, "h_0", dw), first, rows_of(problem, "h_0", side), rows_of(problem, dw)),
        product(problem, device, (name, "y", dw), rest, y, rows_of(problem, dw), adds=True),
    ]


def _bias_targets(problem: RnnProblem) -> dict[str, list[str]]:
    """The biases' gradients, by the tensor whose rows they sum."""
    if problem.cell == "gru":
        return {"dgates": ["db_ih"], "drecurrent": ["db_hh"]} if problem.bias else {}
    return {"dgates": ["db_ih", "db_hh"]} if problem.bias else {}


class DirectWeights(ByLayer):
    def refusal(self, problem: RnnProblem, device: Device) -> str | None:
        return device.why_no_kernels()

    def preference(self, problem: RnnProblem, device: Device) -> float:
        return 0.6

    def plan_layer(self, problem: RnnProblem, device: Device, config: Config) -> Steps:
        launches, sides, tile = Launches(problem, device), range(problem.sides), {"ROWS": _ROWS, "COLUMNS": _COLUMNS}
        options: dict[str, Any] = {"wide": is_wide(problem)}
        # A second GEMM reads and writes the gradient once more, so a copy of y that is smaller than that is quicker.
        if problem.is_packed or problem.steps == 1 or problem.rows <= problem.gate_size:
            launches.scratch("previous", problem.dtype, problem.sides * problem.rows * problem.state_size)
            arguments = {"sizes": Sizes.of(problem), "size": promised(problem.state_size, 8), **tile}
            programs = problem.sides * problem.steps * ceil_div(problem.batch, _ROWS)
            launches.launch(rnn_previous_states, programs, ["offsets", "y", "h_0", "previous"], arguments, **options)
            recurrent = [_from_gathered(problem, device, side) for side in sides]
        else:
            recurrent = [work for side in sides for work in _from_y(problem, device, side)]
        pitch, blocks = padded(problem.gate_size), problem.sides * ceil_div(problem.gate_size, _COLUMNS)
        splits = min(ceil_div(_PROGRAMS_PER_SM * device.num_sms, blocks), ceil_div(problem.rows, _ROWS))
        wider, arguments = acc_dtype(problem.dtype), {"pitch": Multiple(pitch, 8), **tile}
        launches.scratch("partials", wider, problem.bias * problem.sides * splits * pitch)
        partials = (
            "partials",
            View("partials", Pointer(wider, 16, (problem.sides - 1) * splits * pitch * wider.itemsize)),
        )
        for source, names in _bias_targets(problem).items():
            first = {"rows": problem.rows, "columns": pitch, "splits": splits}
            launches.launch(rnn_sum_rows, blocks * splits, [source, (partials,)], arguments | first, **options)
            last = {"rows": splits, "columns": problem.gate_size, "splits": 1}
            targets = tuple(cells.of_both_sides(problem, name) for name in names)
            launches.launch(rnn_sum_rows, blocks, ["partials", targets], arguments | last, **options)
        return Steps.of(problem, launches).between([], recurrent + _other_products(problem, device))


class ComposedWeights(ByLayer):
    def preference(self, problem: RnnProblem, device: Device) -> float:
        return 0.2

    def plan_layer(self, problem: RnnProblem, device: Device, config: Config) -> Steps:
        workspace, sides = Workspace(), range(problem.sides)
        region = workspace.reserve(problem.dtype, problem.sides * problem.rows * problem.state_size)

        @in_pytorch
        def gather_and_sum(given: Given, memory: torch.Tensor) -> None:
            steps, y = step_rows(problem, given), given["y"].view(problem.rows, problem.sides, -1)
            for side, previous in enumerate(region.of(memory).view(problem.sides, problem.rows, -1)):
                h = given["h_0"][side].clone()
                for rows in reversed(steps) if side else steps:
                    previous[rows] = h[: rows.stop - rows.start]
                    h[: rows.stop - rows.start] = y[rows, side]
                for source, names in _bias_targets(problem).items():
                    total = given[source][side, :, : problem.gate_size].sum(0)
                    for name in names:
                        given[f"{name}[{side}]"].copy_(total)

        recurrent = [_from_gathered(problem, device, side) for side in sides]
        return Steps([gather_and_sum, *recurrent, *_other_products(problem, device)], workspace.size)


SOLVERS = (DirectWeights("rnn.direct.wrw", WEIGHTS), ComposedWeights("rnn.composed.wrw", WEIGHTS))
