"""The driver's `reduce`, `reducecalculation` and `reduceextreme` commands."""

from __future__ import annotations

import torch

from solvent.errors import UsageError
from solvent.framework.problem import FORWARD
from solvent.miopen.driver import tensors
from solvent.miopen.driver.command import Job, in_each_type
from solvent.miopen.driver.flags import Flag, Values, with_shared
from solvent.miopen.driver.passes import BLEND_FLAGS, WITH_ERROR, Wording, blend, direction_flag, directions
from solvent.ops.reduce.problem import EXTREMES, OPERATIONS, ReduceProblem
from solvent.runtime.dtypes import acc_dtype, type_name

_REDUCE = with_shared(
    direction_flag(1),
    Flag("D", "DimLengths", "100,60,16,240", "the shape"),
    Flag("R", "DimsToReduce", "0,2", "the reduced dimensions"),
    Flag("O", "ReduceOp", "0", ", ".join(f"{number} {op}" for number, op in enumerate(OPERATIONS))),
    Flag("I", "IndicesUsed", "0", "1 also gives the indices of min, max or absmax"),
    *BLEND_FLAGS,
    Flag("C", "CompType", "1", "the accumulator's type: 1 fp32, or for fp64 data also 6"),
    Flag("N", "NanPropagation", "0", "accepted: NaN always propagates"),
    Flag("o", "dump_output", "0", "writing buffers to files", supported=False),
    Flag("d", "in_data", "", "the input from a file", supported=False),
)
_CALCULATION = with_shared(
    direction_flag(1),
    Flag("X", "input", "256x4x8732", tensors.TENSOR),
    Flag("R", "DimToReduce", "1", "the reduced dimension"),
    Flag("O", "ReduceCalculationOp", "2", "1 product, 2 sum"),
    Flag("N", "NanPropagation", "0", "counting NaN as 0", supported=False),
)
_EXTREME = with_shared(
    direction_flag(1),
    Flag("X", "input", "21x500x375", tensors.TENSOR),
    *tensors.size_flags(21, 500, 0, 0, 375, older=True),
    Flag("R", "DimToReduce", "0", "the reduced dimension"),
    Flag("O", "ReduceExtremeOp", "1", "1 argmin, 2 argmax, 3 min, 4 max; each gives values and indices"),
)
_TYPES = {"0": torch.float16, "1": torch.float32, "5": torch.bfloat16, "6": torch.float64}


def _check_type(values: Values, dtype: torch.dtype, op: str) -> None:
    """Refuses an accumulator that would change the result. fp32 is also the default beside fp64 data."""
    asked = _TYPES[values.choice("CompType", list(_TYPES))]
    if asked not in (torch.float32, acc_dtype(dtype)) and not (op in EXTREMES and asked in (dtype, torch.float64)):
        data, accumulator, other = (type_name(each) for each in (dtype, acc_dtype(dtype), asked))
        raise UsageError(
            f"{values.name('CompType')} asks for {other}, but {data} data is always reduced in {accumulator}"
        )


def _reduce(dtype: torch.dtype, values: Values) -> list[Job]:
    x, factors = tensors.from_lengths(values, "DimLengths", dtype), blend(values)
    op = OPERATIONS[values.integer("ReduceOp", 0, len(OPERATIONS) - 1)]
    _check_type(values, dtype, op)
    values.switch("NanPropagation")
    problem = ReduceProblem(FORWARD, x, op, values.numbers("DimsToReduce"), values.switch("IndicesUsed"), bool(factors))
    backward = Wording("Backward Reduction", WITH_ERROR)  # MIOpen has none, so its words name no direction
    forward = Wording("ReduceTensor()", WITH_ERROR, "Reduction")
    return directions(values, problem, forward, backward, **factors)


def _calculation(dtype: torch.dtype, values: Values) -> list[Job]:
    x, op = tensors.from_text(values, "input", dtype), ("prod", "sum")[values.integer("ReduceCalculationOp", 1, 2) - 1]
    problem = ReduceProblem(FORWARD, x, op, (values.integer("DimToReduce", 0, len(x.shape) - 1),))
    return directions(values, problem, Wording("{} Reduce Calculation"))


def _extreme(dtype: torch.dtype, values: Values) -> list[Job]:
    x, op = tensors.from_either(values, dtype), "min" if values.integer("ReduceExtremeOp", 1, 4) % 2 else "max"
    problem = ReduceProblem(FORWARD, x, op, (values.integer("DimToReduce", 0, len(x.shape) - 1),), indices=True)
    return directions(values, problem, Wording("{} ReduceExtreme", WITH_ERROR))


BASES = {
    **in_each_type("reduce", _REDUCE, _reduce),
    **in_each_type("reducecalculation", _CALCULATION, _calculation),
    **in_each_type("reduceextreme", _EXTREME, _extreme),
}
