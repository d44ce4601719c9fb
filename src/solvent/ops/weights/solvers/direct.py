"""Prepares up to 16 weights in one launch, with a program for each filter.

A program writes its filter in order and gathers what it reads, which L1 serves after the first touch. The tensors are
kernel parameters: a table of them, as in `kernels.tensor_lists`, would take more launches than it saves.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from solvent.core.solver import Config
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Direct, Launches, View
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.ops.weights.problem import MAX_GROUP, NORM, WeightsProblem
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype, triton_type
from solvent.runtime.indexing import ceil_div, is_wide, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Pointer
from solvent.runtime.overlap import gdc_launch_dependents, is_pdl_worthwhile, supports_pdl, wait_for_earlier

_PER_THREAD = 8
_LONG_FILTER = 8192
"""From this length on, fewer and larger programs are faster, as L1 then holds the filters of all that are resident."""
_PLAIN_ROW = 4096
"""The elements of a program where filters do not matter, as in a mere cast."""


@dataclass(frozen=True)
class Warps(Config):
    warps: int


@jit
def _own(values: tl.tuple, firsts: tl.tuple, program: tl.tensor) -> tl.tensor:
    """The value of the last tensor whose first program is not after this one."""
    found = values[0]
    for i in tl.static_range(1, len(values)):
        found = tl.where(program >= firsts[i], values[i], found)
    return found


@jit
def _gather(row: tl.tensor, index: tl.tensor, inner: tl.tensor, outer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Reads a matrix of `inner` rows and `outer` columns in the order of its transpose."""
    column = index // inner
    return tl.load(row + (index - column * inner) * outer + column, mask, 0.0)


@jit
def prepare_weights(
    sources: tl.tuple,
    targets: tl.tuple,
    gs: tl.tuple,
    ws: tl.tuple,
    dgs: tl.tuple,
    firsts: tl.tuple,
    sizes: tl.tuple,
    inners: tl.tuple,
    outers: tl.tuple,
    NORMALIZES: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX_64: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`gs` is empty without a factor. Only weight norm's backward pass has `ws` and `dgs`."""
    program = program_index(INDEX_64)
    k, inner, outer = (
        program - _own(firsts, firsts, program),
        _own(inners, firsts, program),
        _own(outers, firsts, program),
    )
    start = k * inner * outer
    length = tl.minimum(inner * outer, _own(sizes, firsts, program) - start)
    source, target = _own(sources, firsts, program) + start, _own(targets, firsts, program) + start
    lanes = tl.arange(0, BLOCK)
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    if len(gs) > 0:
        gain = tl.load(_own(gs, firsts, program) + k).to(ACC_DTYPE)
    if NORMALIZES:
        w = _own(ws, firsts, program) + start if len(ws) > 0 else source
        squares, products = tl.zeros((BLOCK,), ACC_DTYPE), tl.zeros((BLOCK,), ACC_DTYPE)
        for first in range(0, length, BLOCK):
            index = first + lanes
            value = tl.load(w + index, index < length, 0.0).to(ACC_DTYPE)
            squares += value * value
            if len(ws) > 0:
                products += value * _gather(source, index, inner, outer, index < length).to(ACC_DTYPE)
        inverse = 1 / tl.sqrt(tl.sum(squares, 0))
        gain *= inverse
        if len(ws) > 0:
            dg = tl.sum(products, 0) * inverse
            tl.store(_own(dgs, firsts, program) + k, dg.to(target.dtype.element_ty))
    for first in range(0, length, BLOCK):
        index = first + lanes
        value = _gather(source, index, inner, outer, index < length).to(ACC_DTYPE)
        if len(ws) > 0:
            value -= tl.load(w + index, index < length, 0.0).to(ACC_DTYPE) * (dg * inverse)
        if len(gs) > 0:
            value *= gain
        tl.store(target + index, value.to(target.dtype.element_ty), index < length)


def _row(source: TensorSpec, target: TensorSpec, has_factor: bool) -> tuple[int, int]:
    """The inner and the outer size of what one program writes."""
    length = target.numel // target.shape[0]
    if source.strides == target.strides:
        return length if has_factor else _PLAIN_ROW, 1
    channels = target.shape[1]
    return (channels, length // channels) if target.is_channels_last else (length // channels, channels)


class DirectWeights(Direct[WeightsProblem]):
    def configs(self, problem: WeightsProblem, device: Device) -> list[Warps]:
        long = sum(spec.numel for spec in problem.w if spec.numel >= _LONG_FILTER * spec.shape[0])
        return [Warps(16), Warps(4)] if 2 * long > sum(spec.numel for spec in problem.w) else [Warps(4), Warps(16)]

    def launch(self, problem: WeightsProblem, config: Warps, launches: Launches) -> None:
        for start in range(0, len(problem.w), MAX_GROUP):
            _launch_some(problem, range(start, min(start + MAX_GROUP, len(problem.w))), config.warps, launches)


def _launch_some(problem: WeightsProblem, members: range, warps: int, launches: Launches) -> None:
    specs, device = problem.named_inputs | problem.named_outputs, launches.device
    source, target = ("w", "y") if problem.direction == FORWARD else ("dy", "dw")
    pairs = [(specs[f"{source}[{i}]"], specs[f"{target}[{i}]"]) for i in members]

    def filled(values: Any) -> tuple[Any, ...]:
        """One binary serves all counts: the last value is repeated."""
        return *values, *values[-1:] * (MAX_GROUP - len(values))

    def pointers(name: str) -> tuple[View, ...]:
        if not (spec := specs.get(f"{name}[0]")):
            return ()
        return filled([View(f"{name}[{i}]", Pointer(spec.dtype, spec.dtype.itemsize)) for i in members])

    inners, outers = zip(*(_row(*pair, bool(problem.factor)) for pair in pairs), strict=True)
    sizes = [spec.numel for spec, _ in pairs]
    rows = (ceil_div(size, inner * outer) for size, inner, outer in zip(sizes, inners, outers, strict=True))
    *firsts, programs = 0, *itertools.accumulate(rows)
    wide = is_wide(max(sizes) + _PLAIN_ROW)
    launches.launch(
        prepare_weights,
        programs,
        (*map(pointers, (source, target, "g")), pointers("w") if source != "w" else (), pointers("dg")),
        {
            "firsts": filled(firsts),
            "sizes": filled(sizes),
            "inners": filled(inners),
            "outers": filled(outers),
            "NORMALIZES": problem.factor == NORM,
            "ACC_DTYPE": triton_type(acc_dtype(problem.dtype)),
            "BLOCK": 32 * warps * _PER_THREAD,
            "INDEX_64": wide,
            "USE_PDL": supports_pdl(device),
        },
        wide=wide,
        warps=warps,
        overlaps=is_pdl_worthwhile(device, sum(sizes) * problem.dtype.itemsize),
    )


SOLVERS = (DirectWeights("weights.direct.fwd", FORWARD), DirectWeights("weights.direct.bwd", BACKWARD))
