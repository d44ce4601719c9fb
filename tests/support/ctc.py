"""Random CTC problems."""

import torch
from hypothesis import strategies as st

from solvent.ops.ctc.problem import REDUCTIONS, CtcProblem
from support.helpers import INTERPRETED
from support.strategies import DTYPES, views

_INDEX_TYPES = st.sampled_from([torch.int32, torch.int64])


@st.composite
def ctc_problems(draw, direction):
    frames = draw(st.integers(1, 10) if INTERPRETED else st.sampled_from([1, 2, 9, 50, 150]))
    batch = draw(st.sampled_from([1, 2, 3] if INTERPRETED else [1, 3, 8, 300]))
    classes, width = draw(st.sampled_from([2, 3, 8, 40, 130])), draw(st.integers(1, frames + 2))
    return CtcProblem(
        direction,
        draw(views((frames, batch, classes), draw(DTYPES))),
        (batch, width) if draw(st.booleans()) else (draw(st.integers(1, batch * width)),),
        longest=draw(st.sampled_from([0, 0, (width + 1) // 2])),
        blank=draw(st.sampled_from([0, classes // 2, classes - 1])),
        reduction=draw(st.sampled_from(REDUCTIONS)),
        logits=draw(st.booleans()),
        zero_infinity=draw(st.booleans()),
        fp32_loss=draw(st.booleans()),
        label_type=draw(_INDEX_TYPES),
        length_type=draw(_INDEX_TYPES),
    )
