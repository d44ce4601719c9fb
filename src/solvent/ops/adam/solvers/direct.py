"""Adam as two kernels over lists of tensors. Neither uses shared memory.

`adam_coefficients` has one warp for each parameter. It counts the step, and turns the rule and the scalars into a row
of coefficients, in fp64. `adam_update` has one program for each block of a parameter's elements, and makes one pass
over them. So every rule runs the same binary there, and no program reads a count that another one changes.

Indices always have 64 bits. That costs little here, and a huge parameter's kernel can then be checked on a small one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from solvent.core.solver import Config
from solvent.framework.kernel_solver import Direct, Launches, View
from solvent.kernels.tensor_lists import as_tree, find_tensor, partition
from solvent.ops.adam.problem import STEP, AdamProblem, moment_names
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.indexing import program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Pointer
from solvent.runtime.overlap import gdc_launch_dependents, supports_pdl, wait_for_earlier

# A launch takes 2^depth tensors, whose addresses and sizes must fit in 4 KiB of kernel parameters.
_COEFFICIENTS_DEPTH, _UPDATE_DEPTH = 7, 6


class Scalars(NamedTuple):
    """Each is a number, a pointer to one, or None."""

    lr: Any
    beta1: Any
    beta2: Any
    eps: Any
    weight_decay: Any
    grad_scale: Any
    found_inf: Any


class Coefficients(NamedTuple):
    """slope = sign * unscale * grad + penalty * param, and param = kept * param - step_size * mean / (root + eps)."""

    is_skipped: Any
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
def _value(scalar: tl.tensor, ON_DEVICE: tl.constexpr, ABSENT: tl.constexpr) -> tl.tensor:
    if scalar is None:
        value = tl.full((), ABSENT, tl.float64)
    elif ON_DEVICE:
        value = tl.load(scalar).to(tl.float64)
    else:
        value = tl.full((), scalar, tl.float64)
    return value


@jit
def adam_coefficients(
    steps: tl.tuple,
    rows: tl.tensor,
    scalars: Scalars,
    extents: tl.tuple,
    ON_DEVICE: tl.constexpr,
    RULE: tl.constexpr,
    MAXIMIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Bit i of ON_DEVICE says that field i of `scalars` is a pointer."""
    gdc_launch_dependents(USE_PDL)
    program = program_index(True)
    step, _index, _size, _first = find_tensor(steps, extents, program, program * 0, DEPTH)
    lr, decay = _value(scalars.lr, ON_DEVICE & 1, 0), _value(scalars.weight_decay, False, 0)
    beta1, beta2 = _value(scalars.beta1, ON_DEVICE & 2, 0), _value(scalars.beta2, ON_DEVICE & 4, 0)
    unscale = 1 / _value(scalars.grad_scale, ON_DEVICE & 32, 1)
    is_skipped = _value(scalars.found_inf, ON_DEVICE & 64, 0) != 0
    count = tl.load(step) + 1
    tl.store(step, count, ~is_skipped)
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
    row = Coefficients(is_skipped, unscale, sign, decay, beta1, 1 - beta1, beta2, 1 - beta2, kept, step_size, eps)
    for i in tl.static_range(len(row)):
        tl.store(rows + program * len(row) + i, row[i].to(rows.dtype.element_ty))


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
    if row.is_skipped == 0:  # tested last, so that the loads need not wait for the coefficients
        for i in tl.static_range(len(tensors)):
            if i != 1 or STORES_GRAD:
                tl.store(tensors[i] + offsets, results[i].to(tensors[i].dtype.element_ty), mask)


@jit
def adam_update(
    lists: tl.tuple,
    rows: tl.tensor,
    extents: tl.tuple,
    STORES_GRAD: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A whole block of tensors that are all aligned takes 16-byte accesses, and any other block masked single ones."""
    gdc_launch_dependents(USE_PDL)
    program = program_index(True)
    tensors, index, size, first = find_tensor(lists, extents, program, program * 0, DEPTH)
    wait_for_earlier(USE_PDL)
    loaded: tl.tuple = ()
    for i in tl.static_range(COEFFICIENTS):
        loaded += (tl.load(rows + index * COEFFICIENTS + i),)
    row = Coefficients(*loaded)
    start, low_bits = (program - first) * BLOCK, tl.zeros((), tl.int64)
    aligned: tl.tuple = ()
    for i in tl.static_range(len(tensors)):
        address = tensors[i].to(tl.int64)
        low_bits |= address & 15
        aligned += (tl.multiple_of(address.to(tensors[i].dtype), 16),)
    offsets = start + tl.arange(0, BLOCK)
    if (low_bits == 0) & (size - start >= BLOCK):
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
        dtype, width, count = acc_dtype(problem.dtype), len(Coefficients._fields), len(problem.param)
        launches.scratch("rows", dtype, count * width)
        pdl = supports_pdl(launches.device)

        def unaligned(name: str) -> View | str:
            """Promising no alignment makes one binary serve wherever the tensors lie."""
            spec = problem.named_inputs.get(name)
            return View(name, Pointer(spec.dtype, spec.dtype.itemsize)) if spec else name

        def parts(depth: int) -> list[tuple[range, View]]:
            """The parameters of each launch, and their first row of coefficients."""
            return [
                (
                    range(i, min(i + 2**depth, count)),
                    View("rows", Pointer(dtype, dtype.itemsize, i * width * dtype.itemsize)),
                )
                for i in range(0, count, 2**depth)
            ]

        on_device = sum(1 << i for i, name in enumerate(Scalars._fields) if name in problem.named_inputs)
        flags = {"ON_DEVICE": on_device, "RULE": problem.rule, "MAXIMIZE": problem.maximize, "USE_PDL": pdl}
        for members, rows in parts(depth := _COEFFICIENTS_DEPTH):
            programs, extents = partition([1] * len(members), 1, depth)
            steps = as_tree([unaligned(f"{STEP}[{i}]") for i in members], depth)
            tensors = steps, rows, Scalars(*map(unaligned, Scalars._fields))
            launches.launch(
                adam_coefficients, programs, tensors, flags | {"extents": extents, "DEPTH": depth}, wide=True, warps=1
            )

        names = ("param", "grad", *moment_names(problem.amsgrad))
        flags = {"STORES_GRAD": bool(problem.grad_scale), "COEFFICIENTS": width, "USE_PDL": pdl}
        for members, rows in parts(depth := _UPDATE_DEPTH):
            programs, extents = partition([problem.param[i].numel for i in members], config.elements, depth)
            lists = as_tree([tuple(unaligned(f"{name}[{i}]") for name in names) for i in members], depth)
            arguments = flags | {"extents": extents, "DEPTH": depth, "BLOCK": config.elements}
            launches.launch(
                adam_update, programs, (lists, rows), arguments, wide=True, warps=config.warps, overlaps=pdl
            )


SOLVERS = (DirectAdam("adam.direct.step", STEP),)
