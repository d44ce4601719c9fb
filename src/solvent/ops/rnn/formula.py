"""A recurrent layer in PyTorch's operators, which autograd can follow to any order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from solvent.framework.named_problem import Given
from solvent.ops.rnn.problem import GATES, RnnProblem
from solvent.runtime.dtypes import acc_dtype

OnStep = Callable[[slice, Tensor, Sequence[Tensor]], None]
"""Is given a step's rows, the hidden state after it, and the blocks of `saved`."""


def step_rows(problem: RnnProblem, given: Given) -> list[slice]:
    """The rows of each step. For a packed sequence on a GPU, this waits for the offsets."""
    offsets = given["offsets"].tolist() if problem.is_packed else range(0, problem.rows + 1, problem.batch)
    return list(itertools.starmap(slice, itertools.pairwise(offsets)))


def widened(given: Given, name: str) -> Tensor | None:
    """The tensor of this name in the accumulator's type, if there is one."""
    tensor = given.get(name)
    return None if tensor is None else tensor.to(acc_dtype(tensor.dtype))


def reordered(problem: RnnProblem, blocks: Sequence[Tensor]) -> list[Tensor]:
    """Takes blocks that start with the gates from the problem's order to PyTorch's, or back."""
    places = [problem.gates.index(gate) for gate in GATES[problem.cell]]
    return [*(blocks[place] for place in places), *blocks[len(places) :]]


def _cell(name: str, new: list[Tensor], old: list[Tensor], h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The next states and the blocks of `saved`, from the input's and the hidden state's parts of the gates."""
    if name == "lstm":
        i, f, g, o = map(torch.add, new, old)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        following = f * c + i * g
        return o * following.tanh(), following, [i, f, g, o, c]
    if name == "gru":
        (new_r, new_z, new_n), (old_r, old_z, old_n) = new, old
        r, z = (new_r + old_r).sigmoid(), (new_z + old_z).sigmoid()
        n = (new_n + r * old_n).tanh()
        return n + z * (h - n), c, [r, z, n, old_n, h]
    h = (new[0] + old[0]).tanh() if name == "tanh" else (new[0] + old[0]).relu()
    return h, c, [h]


def _with_first_rows(state: Tensor, rows: Tensor) -> Tensor:
    """The state after a step that only its first samples take."""
    return rows if len(rows) == len(state) else torch.cat([rows, state[len(rows) :]])


def recur(
    problem: RnnProblem, given: Given, side: int, gates: Tensor, steps: Sequence[slice], on_step: OnStep
) -> tuple[Tensor, Tensor]:
    """Runs one side over `gates`, the input's products with `w_ih`, and returns its final h and c."""
    w_hh, w_hr, b_ih, b_hh = (widened(given, f"{name}[{side}]") for name in ("w_hh", "w_hr", "b_ih", "b_hh"))
    assert w_hh is not None
    h, c = (given.get(name, given["h_0"])[side].to(w_hh.dtype) for name in ("h_0", "c_0"))
    by_step = list(zip(steps, gates.split([rows.stop - rows.start for rows in steps]), strict=True))
    for rows, new in reversed(by_step) if side else by_step:
        before, new = h[: len(new)], new.to(w_hh.dtype)
        old = torch.mm(before, w_hh.T)
        if b_ih is not None and b_hh is not None:
            new, old = new + b_ih, old + b_hh
        new_parts, old_parts = (reordered(problem, each.split(problem.hidden, 1)) for each in (new, old))
        after, cell_state, saved = _cell(problem.cell, new_parts, old_parts, before, c[: len(new)])
        if w_hr is not None:
            after, saved = torch.mm(after, w_hr.T), [*saved, after]
        on_step(rows, after, reordered(problem, saved))
        h, c = _with_first_rows(h, after), _with_first_rows(c, cell_state) if problem.cell == "lstm" else c
    return h, c


def layer(problem: RnnProblem, given: Given) -> dict[str, Tensor]:
    """y and the final states, from the forward problem's inputs."""
    x, steps = given["x"].flatten(0, -2).to(acc_dtype(problem.dtype)), step_rows(problem, given)

    def of_side(side: int) -> tuple[Tensor, ...]:
        w_ih, ys = widened(given, f"w_ih[{side}]"), list[Tensor]()
        gates = x.repeat(1, problem.gate_size // problem.hidden) if w_ih is None else torch.mm(x, w_ih.T)
        states = recur(problem, given, side, gates, steps, lambda rows, after, saved: ys.append(after))
        return torch.cat(ys[::-1] if side else ys), *states

    ys, hs, cs = zip(*map(of_side, range(problem.sides)), strict=True)
    y = torch.cat(ys, 1).unflatten(0, problem.x.shape[:-1])
    found = {"y": y, "h_n": torch.stack(hs), "c_n": torch.stack(cs)}
    return {name: tensor.to(problem.dtype) for name, tensor in found.items() if name in problem.named_outputs}
