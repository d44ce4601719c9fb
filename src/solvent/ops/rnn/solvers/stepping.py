"""The solvers that take each time step as a BLAS GEMM and one element-wise kernel, and with a projection as two such.

They serve layers that are too large to stay on the chip, every type, and every GPU. The GEMM takes the whole batch from
a buffer of its own, so only the kernel needs to know the lengths of a packed sequence.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from solvent.core.solver import Config
from solvent.core.workspace import Region, Workspace
from solvent.framework.named_problem import Given
from solvent.ops.rnn.problem import BACKWARD, FORWARD, RnnProblem, padded
from solvent.ops.rnn.solvers import cells
from solvent.ops.rnn.solvers.cells import Cell, Sizes, Tensors
from solvent.ops.rnn.solvers.layer import Recurrence, Steps, is_wide, rows_of
from solvent.runtime.blas import Gemm, Matrix
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.indexing import ceil_div
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Launch, leaves, map_leaves
from solvent.runtime.overlap import supports_pdl, wait_for_earlier

_BLOCK = 256


@jit
def rnn_step(
    tensors: Tensors,
    b_ih: tl.tuple,
    b_hh: tl.tuple,
    sums: tl.tensor,
    operand: tl.tensor,
    iteration: tl.tensor,
    sizes: Sizes,
    hidden: tl.tensor,
    cell: Cell,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Applies the cell to the last GEMM's `sums`, and writes the next one's `operand`."""
    wait_for_earlier(USE_PDL)
    side, index = tl.program_id(0) % sizes.sides, tl.cast(iteration, tl.int32)
    element = tl.program_id(0) // sizes.sides * BLOCK + tl.arange(0, BLOCK)
    sample, unit = element // hidden, element % hidden
    before = cells.span(tensors.offsets, sizes, side, index - 1, cell.BACKWARD)
    after = cells.span(tensors.offsets, sizes, side, index, cell.BACKWARD)
    at = cells.locate(sizes, cell, hidden, side, sample, unit, before, after)
    row, is_sample = side * sizes.batch + sample, sample < sizes.batch
    SUMS: tl.constexpr = 1 if cell.BACKWARD else cell.GATES
    products = cells.load_blocks(sums, row * (SUMS * hidden) + unit, hidden, is_sample, SUMS)
    own_b_ih, own_b_hh = (
        cells.load_bias(b_ih, cell, side, unit, hidden),
        cells.load_bias(b_hh, cell, side, unit, hidden),
    )
    loaded = cells.load_first(tensors, at, products[0].dtype) + cells.load(tensors, cell, hidden, at)
    exchanged, rest = cells.compute(tensors, cell, at, loaded, products, own_b_ih, own_b_hh)
    cells.store_blocks(operand, row * cells.pitch(len(exchanged) * hidden) + unit, hidden, exchanged, is_sample)
    cells.store_blocks(tensors.exchanged, at.exchanged, hidden, exchanged, at.is_active)
    cells.store(tensors, cell, hidden, at, rest)


class _Stage(NamedTuple):
    """A product with one of the weights, and the cell that follows it."""

    weight: str
    cell: Cell
    tensors: Tensors
    units: int
    has_bias: bool


def _stages(problem: RnnProblem) -> list[_Stage]:
    cell, names = Cell.of(problem), Tensors.names(problem)
    if not problem.projection:
        return [_Stage("w_hh", cell, names, problem.hidden, True)]
    linear = cell._replace(NAME=Fixed("linear"), GATES=Fixed(1), BLOCKS=Fixed(1), MIOPEN_ORDER=Fixed(False))
    of_lstm = names._replace(y=None, first_h=None, last_h=None)
    of_linear = names._replace(saved=None, first_c=None, last_c=None, state=None)
    if problem.direction == FORWARD:
        first = _Stage("w_hh", cell, of_lstm._replace(exchanged=None), problem.hidden, True)
        return [first, _Stage("w_hr", linear, of_linear, problem.projection, False)]
    first = _Stage("w_hh", linear, of_linear._replace(exchanged="dprojected"), problem.projection, False)
    return [first, _Stage("w_hr", cell, of_lstm, problem.hidden, False)]


def _gemm(problem: RnnProblem, device: Device, weight: str, side: int) -> Gemm:
    """One side's product of `operand` with a weight, into `sums`."""
    matrix, batch = rows_of(problem, f"{weight}[{side}]"), problem.batch
    width, depth = matrix[:2] if problem.direction == FORWARD else matrix[1::-1]
    operand, sums = (
        Matrix(batch, *sizes).part(side * batch, batch) for sizes in ((depth, padded(depth)), (width, width))
    )
    matrix = matrix.transposed() if problem.direction == FORWARD else matrix
    return Gemm(device, problem.dtype, problem.tf32, operand, matrix, sums)


def step_microseconds(problem: RnnProblem) -> float:
    """The time of a step on an H100, or of its launches on the host if that is longer."""
    weights, size = problem.gate_size * problem.hidden, problem.dtype.itemsize
    gemm = 3 + weights * size / 2.7e6 + weights * problem.batch * size / 6e8
    cell = problem.batch * problem.saved_size * (size + 4) / (2e6 if problem.direction == FORWARD else 3e6)
    return max(3 + problem.sides * (gemm + cell), 6 + 6 * problem.sides)


class Stepping(Recurrence):
    def refusal(self, problem: RnnProblem, device: Device) -> str | None:
        return device.why_no_kernels()

    def preference(self, problem: RnnProblem, device: Device) -> float:
        return 0.6

    def loop(self, problem: RnnProblem, device: Device, config: Config) -> Steps:
        workspace, samples, wider = Workspace(), problem.sides * problem.batch, acc_dtype(problem.dtype)
        widest = max(problem.gate_size, problem.projection)
        regions: dict[str, Region] = {
            "sums": workspace.reserve(wider, samples * widest),
            "operand": workspace.reserve(problem.dtype, samples * padded(widest)),
        }
        if count := cells.state_elements(problem):
            regions["state"] = workspace.reserve(wider, count)
        known = problem.named_inputs | problem.named_outputs | regions
        stages, launches, names = _stages(problem), list[Launch](), list[list[str | None]]()
        for stage in stages:
            biases = [cells.of_both_sides(problem, b) if stage.has_bias else (None, None) for b in ("b_ih", "b_hh")]
            tensors = stage.tensors, *biases, "sums", "operand"
            pointers = map_leaves(lambda name: known[name].pointer if name in known else None, tensors)
            arguments = {"sizes": Sizes.of(problem), "hidden": stage.units, "cell": stage.cell, "BLOCK": _BLOCK}
            arguments["USE_PDL"] = overlaps = supports_pdl(device)
            programs = problem.sides * ceil_div(problem.batch * stage.units, _BLOCK)
            launches.append(
                Launch(
                    rnn_step, device, programs, pointers, arguments, scalars=1, wide=is_wide(problem), overlaps=overlaps
                )
            )
            names.append(leaves(tensors))

        gemms = [[_gemm(problem, device, stage.weight, side) for side in range(problem.sides)] for stage in stages]

        def run(given: Given, memory: torch.Tensor) -> None:
            named: dict[Any, Any] = {**given, **dict.fromkeys(regions, memory)}
            operand, sums, bound = regions["operand"].of(memory), regions["sums"].of(memory), []
            for stage, own_gemms, launch, own_names in zip(stages, gemms, launches, names, strict=True):
                products = [g.bound(operand, given[f"{stage.weight}[{i}]"], sums) for i, g in enumerate(own_gemms)]
                bound.append((products, launch.run, list(map(named.get, own_names))))
            for iteration in range(problem.steps + 1):
                for number, (products, start, values) in enumerate(bound):
                    for multiply in products if iteration or number else ():  # at first there are no rows
                        multiply()
                    start([*values, iteration])

        return Steps([run], workspace.size, launches)


SOLVERS = (Stepping("rnn.direct.fwd", FORWARD), Stepping("rnn.direct.bwd", BACKWARD))
