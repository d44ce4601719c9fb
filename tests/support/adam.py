"""A Hypothesis strategy for Adam problems."""

from dataclasses import replace

import torch
from hypothesis import strategies as st

from solvent.core.tensor_spec import TensorSpec
from solvent.ops.adam.problem import DEVICE_SCALARS, RULES, STEP, AdamProblem
from support.strategies import DTYPES

_SHAPES = st.sampled_from([(), (1,), (7,), (1024,), (3, 1025), (4, 3, 2, 2), (8, 32, 4, 4)])


@st.composite
def adam_problems(draw, is_for_vendor=False):
    dtype, params = draw(DTYPES), []
    for shape in draw(st.lists(_SHAPES, min_size=1, max_size=4)):
        spec = TensorSpec.dense(shape, dtype, channels_last=draw(st.booleans()))
        params.append(replace(spec, alignment=draw(st.sampled_from([16, 16, dtype.itemsize]))))
    flags = {"amsgrad": draw(st.booleans()), "maximize": draw(st.booleans())}
    if is_for_vendor:
        on_device = draw(st.sampled_from([(), ("lr",), ("found_inf",), ("grad_scale", "found_inf")]))
        scalars = dict.fromkeys(on_device, TensorSpec.dense((), torch.float32))
        return AdamProblem(STEP, tuple(params), draw(st.sampled_from(RULES[:2])), **flags, **scalars)
    kinds = st.sampled_from([torch.float32, torch.float64])
    scalars = {name: TensorSpec.dense((), draw(kinds)) for name in draw(st.sets(st.sampled_from(DEVICE_SCALARS)))}
    flags |= {"grad_dtype": draw(st.none() | DTYPES), "scaled": draw(st.booleans())}
    return AdamProblem(STEP, tuple(params), draw(st.sampled_from(RULES)), **flags, **scalars)
