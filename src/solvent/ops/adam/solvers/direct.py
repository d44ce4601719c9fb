"""Adam as two kernels over a table of tensors (see `tensor_lists`). Neither uses shared memory.

`adam_coefficients` has a thread for each parameter. It counts the step, and turns the rule and the scalars into that
parameter's coefficients, in fp64. It also enters the gradients' addresses, which change from step to step.
`adam_update` has one program for each block of a parameter's elements, and makes one pass over them. So every rule
runs the same binary there, and no program reads a count that another one changes.

Indices always have 64 bits. That costs little here, and a huge parameter's kernel can then be checked on a small one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from solvent.core.solver import Config
from solvent.framework.kernel_solver import Direct, Launches, View
from solvent.kernels.tensor_lists import MAX_TENSORS, ROWS_PER_PROGRAM, Table, find_tensor, own_rows
from solvent.ops.adam.problem import STEP, AdamProblem, moment_names
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype, triton_type
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Pointer
from solvent.runtime.overlap import gdc_launch_dependents, supports_pdl, wait_for_earlier


class Scalars(NamedTuple):
    """The problem's scalars. Each is a number, a pointer to one, or None."""

    lr: Any
    beta1: Any
    beta2: Any
    eps: Any
    weight_decay: Any
    grad_scale: Any
    found_inf: Any


class Coefficients(NamedTuple):
    """One parameter's numbers for a step, whatever the rule. `rest1` and `rest2` are 1 less the betas.

    The moments follow sign * unscale * grad + penalty * param, and the parameter then becomes
    kept * param - step_size * mean / (sqrt(square) + eps).
    """

    unscale: Any
    sign: Any
    penalty: Any
    beta1: Any
    rest1: Any
    beta2: Any
    rest2: Any
    kept: Any
    step_size: Any
    eps: Any


@jit
def _value(scalar: tl.tensor, IS_POINTER: tl.constexpr, ABSENT: tl.constexpr) -> tl.tensor:
    if scalar is None:
        value = tl.full((), ABSENT, tl.float64)
    elif IS_POINTER:
        value = tl.load(scalar).to(tl.float64)
    else:
        value = tl.full((), scalar, tl.float64)
    return value


@jit
def adam_coefficients(
    steps: tl.tensor,
    coefficients: tl.tensor,
    grad_column: tl.tensor,
    grads: tl.tuple,
    scalars: Scalars,
    parameters: tl.tensor,
    is_pointer: Scalars,
    SHARE: tl.constexpr,
    RULE: tl.constexpr,
    MAXIMIZE: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`is_pointer` says which of `scalars` are on the device. A parameter that is skipped gets 0 as `grad_column`."""
    gdc_launch_dependents(USE_PDL)
    wait_for_earlier(USE_PDL)
    rows, grad = own_rows(grads, SHARE)
    grad *= (_value(scalars.found_inf, is_pointer.found_inf, 0) == 0).to(tl.int64)
    tl.store(grad_column + rows, grad)
    step, is_stepped = tl.load(steps + rows).to(tl.pointer_type(tl.float32)), (rows < parameters) & (grad != 0)
    count = tl.load(step, is_stepped, 0.0) + 1
    tl.store(step, count, is_stepped)

    lr, decay = _value(scalars.lr, is_pointer.lr, 0), _value(scalars.weight_decay, False, 0)
    beta1, beta2 = _value(scalars.beta1, is_pointer.beta1, 0), _value(scalars.beta2, is_pointer.beta2, 0)
    unscale = 1 / _value(scalars.grad_scale, is_pointer.grad_scale, 1)
    step_size, eps, kept, zero = lr, _value(scalars.eps, False, 0), 1 - lr * decay, tl.zeros((), tl.float64)
    if RULE != "transformers_uncorrected":
        root = tl.sqrt(1 - tl.exp(count.to(tl.float64) * tl.log(beta2)))
        step_size = lr * root / (1 - tl.exp(count.to(tl.float64) * tl.log(beta1)))
        if RULE != "transformers":
            eps *= root
    if RULE == "adam":
        kept = zero + 1
    else:
        decay = zero
        if RULE != "adamw":  # shrinking after the update shrinks the update too
            step_size *= kept
    sign = zero + (-1 if MAXIMIZE else 1)
    row = Coefficients(unscale, sign, decay, beta1, 1 - beta1, beta2, 1 - beta2, kept, step_size, eps)
    for i in tl.static_range(len(row)):
        tl.store(coefficients + i * ROWS + rows, row[i].to(coefficients.dtype.element_ty))


@jit
def _update_block(
    tensors: tl.tuple, offsets: tl.tensor, mask: tl.tensor, row: Coefficients, STORES_GRAD: tl.constexpr
) -> None:
    """`tensors` are the parameter, its gradient and its moments."""
    ACC_DTYPE: tl.constexpr = row.eps.dtype
    values: tl.tuple = ()
    for i in tl.static_range(len(tensors)):
        values += (tl.load(tensors[i] + offsets, mask).to(ACC_DTYPE),)
    param, grad, mean, square = values[:4]
    grad *= row.unscale
    # Without a penalty, an infinite parameter must not reach the moments.
    slope = tl.where(row.penalty != 0, row.sign * grad + row.penalty * param, row.sign * grad)
    mean = row.beta1 * mean + row.rest1 * slope
    square = row.beta2 * square + row.rest2 * slope * slope
    moments: tl.tuple = (mean, square)
    if len(tensors) > 4:
        square = tl.maximum(values[-1], square, tl.PropagateNan.ALL)
        moments += (square,)
    # The approximate root flushes subnormal numbers, which matters beside a tiny eps.
    root = tl.sqrt(square) if tl.float64 == ACC_DTYPE else tl.sqrt_rn(square)
    results = (row.kept * param - row.step_size * (mean / (root + row.eps)), grad) + moments  # noqa: RUF005
    for i in tl.static_range(len(tensors)):
        if i != 1 or STORES_GRAD:
            tl.store(tensors[i] + offsets, results[i].to(tensors[i].dtype.element_ty), mask)


@jit
def adam_update(
    firsts: tl.tensor,
    sizes: tl.tensor,
    coefficients: tl.tensor,
    columns: tl.tuple,
    DTYPE: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
    STORES_GRAD: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A whole block of tensors that are all aligned takes 16-byte accesses, and any other block masked single ones."""
    gdc_launch_dependents(USE_PDL)
    wait_for_earlier(USE_PDL)
    index, start, size = find_tensor(firsts, sizes, BLOCK, ROWS)
    loaded: tl.tuple = ()
    for i in tl.static_range(COEFFICIENTS):
        loaded += (tl.load(coefficients + i * ROWS + index),)
    row, low_bits = Coefficients(*loaded), tl.zeros((), tl.int64)
    addresses: tl.tuple = ()
    tensors: tl.tuple = ()
    for i in tl.static_range(len(columns)):
        address = tl.load(columns[i] + index)
        addresses += (address,)
        low_bits |= address & 15
        tensors += (address.to(tl.pointer_type(GRAD_DTYPE if i == 1 else DTYPE)),)
    if addresses[1] == 0:
        return
    offsets = start + tl.arange(0, BLOCK)
    if (low_bits == 0) & (size - start >= BLOCK):
        aligned: tl.tuple = ()
        for i in tl.static_range(len(columns)):  # masking makes a new value, so the promise holds in this branch alone
            aligned += (tl.multiple_of((addresses[i] & -16).to(tensors[i].dtype), 16),)
        _update_block(aligned, offsets, None, row, STORES_GRAD)
    else:
        _update_block(tensors, offsets, offsets < size, row, STORES_GRAD)


@dataclass(frozen=True)
class Block(Config):
    elements: int
    warps: int


class DirectAdam(Direct[AdamProblem]):
    def configs(self, problem: AdamProblem, device: Device) -> Sequence[Block]:
        return [Block(1024, 4), Block(512, 4), Block(2048, 4), Block(2048, 8), Block(4096, 8)]

    def launch(self, problem: AdamProblem, config: Block, launches: Launches) -> None:
        count = len(problem.param)
        for start in range(0, count, MAX_TENSORS):
            _launch_some(problem, range(start, min(start + MAX_TENSORS, count)), config, launches)


def _launch_some(problem: AdamProblem, members: range, config: Block, launches: Launches) -> None:
    """Adds the launches for the parameters that one table holds."""

    def listed(name: str) -> list[str]:
        return [f"{name}[{i}]" for i in members]

    def scalar(name: str) -> View | str:
        """Promising no alignment makes one binary serve wherever the tensor lies."""
        spec = problem.named_inputs.get(name)
        return View(name, Pointer(spec.dtype, spec.dtype.itemsize)) if spec else name

    table = Table(launches, [problem.param[i].numel for i in members], config.elements, f"table{members.start}")
    names = (STEP, "param", *moment_names(problem.amsgrad))
    steps, params, *moments = (table.address_column(name, listed(name)) for name in names)
    width, pdl = len(Coefficients._fields), supports_pdl(launches.device)
    grads, coefficients = table.column("grad"), table.column("coefficients", acc_dtype(problem.dtype), width)
    launches.launch(
        adam_coefficients,
        table.row_programs,
        (steps, coefficients, grads, table.addresses(listed("grad")), Scalars(*map(scalar, Scalars._fields))),
        {
            "parameters": len(members),
            "is_pointer": Scalars(*(Fixed(name in problem.named_inputs) for name in Scalars._fields)),
            "SHARE": ROWS_PER_PROGRAM,
            "RULE": problem.rule,
            "MAXIMIZE": problem.maximize,
            "ROWS": table.rows,
            "USE_PDL": pdl,
        },
        wide=True,
        warps=1,
        overlaps=pdl,
    )
    launches.launch(
        adam_update,
        table.programs,
        (table.firsts, table.sizes, coefficients, (params, grads, *moments)),
        {
            "DTYPE": triton_type(problem.dtype),
            "GRAD_DTYPE": triton_type(problem.grad_dtype or problem.dtype),
            "STORES_GRAD": bool(problem.grad_scale),
            "COEFFICIENTS": width,
            "BLOCK": config.elements,
            "ROWS": table.rows,
            "USE_PDL": pdl,
        },
        warps=config.warps,
        overlaps=pdl,
    )


SOLVERS = (DirectAdam("adam.direct.step", STEP),)
