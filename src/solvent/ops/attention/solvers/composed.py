"""Attention in PyTorch's operators, a piece of the queries at a time, so that memory is linear in the lengths."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from solvent.core.calls import below_autograd
from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Config, Solver
from solvent.framework.named_problem import Given
from solvent.framework.pieces import Piece, piece_bytes, piece_shape, pieces
from solvent.ops.attention import formula
from solvent.ops.attention.formula import grouped, of_keys, widened
from solvent.ops.attention.problem import BACKWARD, FORWARD, AttentionProblem
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.precision import library_precision
from solvent.runtime.torch_internals import no_autocast

_LEAST_ROWS = 64


def _pieces(problem: AttentionProblem, device: Device) -> Iterator[Piece]:
    shape = problem.batch, problem.k.shape[1], problem.group, problem.queries
    row = max(problem.keys, problem.depth, problem.value_depth) * acc_dtype(problem.dtype).itemsize
    return pieces(shape, piece_shape(shape, range(4), max(_LEAST_ROWS, piece_bytes(device) // row)))


def _forward(problem: AttentionProblem, device: Device, given: Given) -> None:
    for piece in _pieces(problem, device):
        found = formula.forward(problem, given, piece)
        for name in problem.named_outputs:
            grouped(problem, given[name], piece).copy_(found[name])


def _backward(problem: AttentionProblem, device: Device, given: Given) -> None:
    summed = [name for name in problem.named_outputs if name != "dq"]
    sums = {name: torch.zeros_like(given[name], dtype=acc_dtype(problem.dtype)) for name in summed}
    for piece in _pieces(problem, device):
        q, y, dy, peak, z_inv = (widened(grouped(problem, given[n], piece)) for n in ("q", "y", "dy", "peak", "z_inv"))
        k, v = (widened(of_keys(given[name], piece)) for name in "kv")
        kept = weights = formula.scores(problem, given, piece).sub_(peak).exp_().mul_(z_inv)
        dp = dy @ v.mT
        if problem.dropout:
            gains = formula.gains(problem, given, piece, weights)
            kept, dp = weights * gains, dp.mul_(gains)
        ds = dp.sub_((y * dy).sum(-1, keepdim=True)).mul_(weights)
        grouped(problem, given["dq"], piece).copy_(ds @ k * given["scale"])
        of_keys(sums["dk"], piece).add_((ds.mT @ q).sum(2, keepdim=True), alpha=given["scale"])
        of_keys(sums["dv"], piece).add_((kept.mT @ dy).sum(2, keepdim=True))
        if problem.mask_gradient:
            part = grouped(problem, sums["dmask"], piece)
            part += ds.sum_to_size(part.shape)
    for name, total in sums.items():
        given[name].copy_(total)


class Composed(Solver[AttentionProblem]):
    def preference(self, problem: AttentionProblem, device: Device) -> float:
        return 0.2

    def plan(self, problem: AttentionProblem, device: Device, config: Config) -> Plan:
        precision = library_precision("matmul", device, acc_dtype(problem.dtype), False)
        compute = _forward if problem.direction == FORWARD else _backward

        def run(inputs: Tensors, outputs: Tensors, workspace: None) -> None:
            with below_autograd(), no_autocast(), precision:
                compute(
                    problem, device, problem.by_name(inputs) | dict(zip(problem.named_outputs, outputs, strict=True))
                )

        return Plan(run)


SOLVERS = (Composed("attention.composed.fwd", FORWARD), Composed("attention.composed.bwd", BACKWARD))
