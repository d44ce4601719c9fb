"""Random problems of recurrent layers, and a count of the layers that ran on Solvent."""

import torch
from hypothesis import strategies as st

from solvent.core.tensor_spec import TensorSpec
from solvent.ops.rnn.problem import GATES, RnnProblem
from support.helpers import INTERPRETED
from support.strategies import DTYPES

_HIDDEN = [1, 2, 7, 8, 20, 33] if INTERPRETED else [1, 2, 7, 8, 33, 64, 100, 200, 257, 650]
_CLUSTERED = [40] if INTERPRETED else [40, 64, 104, 128, 200, 256]


@st.composite
def rnn_problems(draw, solver):
    is_persistent, sizes = solver.family == "persistent", _CLUSTERED if "cluster" in solver.id else _HIDDEN
    cell, hidden, dtype = draw(st.sampled_from(list(GATES))), draw(st.sampled_from(sizes)), draw(DTYPES)
    steps = draw(st.integers(1, 3 if INTERPRETED else 40))
    batch = draw(st.integers(1, 10) if INTERPRETED else st.sampled_from([1, 3, 8, 9, 40, 300]))
    skips_input, is_packed = draw(st.integers(0, 4)) == 4, draw(st.booleans())
    rows = [draw(st.integers(steps + batch - 1, steps * batch))] if is_packed else [steps, batch]
    return RnnProblem(
        solver.direction,
        TensorSpec.dense((*rows, hidden if skips_input else draw(st.sampled_from(_HIDDEN))), dtype),
        cell,
        hidden,
        layers=draw(st.sampled_from([1, 1, 1, 2] if INTERPRETED else [1, 1, 2, 4])),
        projection=draw(st.sampled_from([0, 0, 1, 5, 16])) if cell == "lstm" and not is_persistent else 0,
        packed_steps=steps * is_packed,
        packed_batch=batch * is_packed,
        bidirectional=draw(st.booleans()),
        bias=draw(st.booleans()),
        skips_input=skips_input,
        miopen_order=draw(st.booleans()),
        constant_input=draw(st.booleans()),
        tf32=dtype == torch.float32 and (is_persistent or draw(st.booleans())),
    )


def layers_on_solvent(y):
    """The number of Solvent's recurrent layers in y's autograd graph."""
    seen, pending = set(), [y.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return sum("SolventRecurrentLayer" in node.name() for node in seen)
