"""The float64 reference of a recurrent layer."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from solvent.framework.named_problem import Given
from solvent.ops.rnn.problem import BACKWARD, FORWARD, WEIGHTS, RnnProblem

Results = Mapping[str, Tensor | Sequence[Tensor]]


def _steps(problem: RnnProblem, given: Given, descending: bool) -> list[tuple[slice, slice]]:
    """Each step's rows and samples."""
    offsets = given["offsets"].tolist() if problem.is_packed else range(0, problem.rows + 1, problem.batch)
    steps = [(slice(start, end), slice(end - start)) for start, end in itertools.pairwise(offsets)]
    return steps[::-1] if descending else steps


def _zeros(problem: RnnProblem, like: Tensor) -> dict[str, Tensor]:
    return {name: like.new_zeros(spec.shape) for name, spec in problem.named_outputs.items()}


def _blocks(names: Sequence[str], rows: Tensor) -> dict[str, Tensor]:
    return dict(zip(names, rows.chunk(len(names), 1), strict=True))


def _joined(names: Sequence[str], blocks: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([blocks[name] for name in names], 1)


def _forward(problem: RnnProblem, given: Given) -> Results:
    x, size = given["x"].flatten(0, -2), problem.state_size
    found = _zeros(problem, x) | {f"{name}_n": given[f"{name}_0"].clone() for name in "hc" if f"{name}_0" in given}
    y = found["y"].view(problem.rows, problem.sides, size)
    for side in range(problem.sides):
        inputs = x.repeat(1, problem.gate_size // problem.hidden) if problem.skips_input else x @ given["w_ih"][side].T
        b_ih, b_hh = (given[name][side] if problem.bias else 0 for name in ("b_ih", "b_hh"))
        for rows, samples in _steps(problem, given, descending=bool(side)):
            h = found["h_n"][side, samples].clone()
            new, old = (_blocks(problem.gates, z) for z in (inputs[rows] + b_ih, h @ given["w_hh"][side].T + b_hh))
            saved = {gate: (new[gate] + old[gate]).sigmoid() for gate in problem.gates}
            if problem.cell == "lstm":
                saved |= {"g": (new["g"] + old["g"]).tanh(), "c": found["c_n"][side, samples].clone()}
                c = found["c_n"][side, samples] = saved["f"] * saved["c"] + saved["i"] * saved["g"]
                saved["m"] = saved["o"] * c.tanh()
                h = saved["m"] @ given["w_hr"][side].T if problem.projection else saved["m"]
            elif problem.cell == "gru":
                saved |= {"n": (new["n"] + saved["r"] * old["n"]).tanh(), "hn": old["n"], "h": h}
                h = (1 - saved["z"]) * saved["n"] + saved["z"] * h
            else:
                h = saved["h"] = getattr(new["h"] + old["h"], problem.cell)()
            found["saved"][side, rows] = _joined(problem.saved_blocks, saved)
            y[rows, side] = found["h_n"][side, samples] = h
    return found


def _backward(problem: RnnProblem, given: Given) -> Results:
    dy, size = given["dy"].view(problem.rows, problem.sides, -1), problem.gate_size
    found = _zeros(problem, dy) | {f"d{name}_0": given[f"d{name}_n"].clone() for name in "hc" if f"d{name}_n" in given}
    for side in range(problem.sides):
        for rows, samples in _steps(problem, given, descending=not side):
            dh = found["dh_0"][side, samples] + dy[rows, side]
            saved = _blocks(problem.saved_blocks, given["saved"][side, rows])
            bypass: Tensor | int = 0
            if problem.cell == "lstm":
                if problem.projection:
                    found["dprojected"][side, rows, : problem.projection], dh = dh, dh @ given["w_hr"][side]
                i, f, g, o, c = (saved[name] for name in "ifgoc")
                squashed = (f * c + i * g).tanh()
                dc = found["dc_0"][side, samples] + dh * o * (1 - squashed**2)
                found["dc_0"][side, samples] = dc * f
                changes = {"i": dc * g * i * (1 - i), "f": dc * c * f * (1 - f), "g": dc * i * (1 - g**2)}
                changes["o"] = dh * squashed * o * (1 - o)
            elif problem.cell == "gru":
                r, z, n, h = (saved[name] for name in "rznh")
                dn, bypass = dh * (1 - z) * (1 - n**2), dh * z
                changes = {"r": dn * saved["hn"] * r * (1 - r), "z": dh * (h - n) * z * (1 - z), "n": dn * r}
                found["dgates"][side, rows, :size] = _joined(problem.gates, changes | {"n": dn})
            else:
                changes = {"h": dh * (1 - saved["h"] ** 2 if problem.cell == "tanh" else saved["h"] > 0)}
            found[problem.recurrent_gradient][side, rows, :size] = change = _joined(problem.gates, changes)
            found["dh_0"][side, samples] = change @ given["w_hh"][side] + bypass
        if not problem.constant_input:
            dgates = found["dgates"][side, :, :size]
            dx = sum(dgates.split(problem.hidden, 1)) if problem.skips_input else dgates @ given["w_ih"][side]
            found["dx"].view(problem.rows, -1).add_(dx)
    return found


def _weight_gradients(problem: RnnProblem, given: Given) -> Results:
    dgates, drecurrent = (given[name][..., : problem.gate_size] for name in ("dgates", problem.recurrent_gradient))
    y = given["y"].view(problem.rows, problem.sides, -1).transpose(0, 1)
    previous, h = torch.empty_like(y), given["h_0"].clone()
    for side in range(problem.sides):
        for rows, samples in _steps(problem, given, descending=bool(side)):
            previous[side, rows] = h[side, samples]
            h[side, samples] = y[side, rows]
    found = {
        "dw_hh": drecurrent.mT @ previous,
        "db_ih": dgates.sum(1),
        "db_hh": drecurrent.sum(1),
    }
    if not problem.skips_input:
        found["dw_ih"] = dgates.mT @ given["x"].flatten(0, -2)
    if problem.projection:
        found["dw_hr"] = given["dprojected"][..., : problem.projection].mT @ given["saved"][..., -problem.hidden :]
    return {name: stacked.unbind() for name, stacked in found.items()}


def of_stack(problem: RnnProblem, given: Given) -> Results:
    of_layer = {FORWARD: _forward, BACKWARD: _backward, WEIGHTS: _weight_gradients}[problem.direction]
    found: dict[str, Tensor | Sequence[Tensor]] = {}
    for number in problem.layer_order:
        layer, known = problem.each_layer[number], {**given, **found}
        own = {name: known[problem.name_in_stack(name, number)] for name in layer.input_positions}
        found |= {problem.name_in_stack(name, number): value for name, value in of_layer(layer, own).items()}
    return found
