"""Random problems of preparing weights."""

import torch
from hypothesis import strategies as st

from solvent.core.tensor_spec import TensorSpec
from solvent.ops.weights.problem import GAIN, NORM, WeightsProblem

_TYPES = [(torch.float32, to) for to in (torch.float32, torch.float16, torch.bfloat16)]
_TYPES += [(each, each) for each in (torch.float16, torch.bfloat16, torch.float64)]


@st.composite
def weights_problems(draw, direction):
    shapes = draw(st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=5), min_size=1, max_size=3))
    w, y = (
        tuple(TensorSpec.dense(shape, dtype, draw(st.booleans())) for shape in shapes)
        for dtype in draw(st.sampled_from(_TYPES))
    )
    return WeightsProblem(direction, w, y, draw(st.sampled_from([None, GAIN, NORM])))
