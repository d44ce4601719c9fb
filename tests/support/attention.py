"""Random attention problems."""

import torch
from hypothesis import strategies as st

from solvent.core.tensor_spec import TensorSpec, dense_strides
from solvent.ops.attention.problem import AttentionProblem
from support.helpers import DEVICE
from support.strategies import DTYPES, views


@st.composite
def _tma_views(draw, shape, dtype):
    parent = *shape[:3], shape[3] * draw(st.sampled_from([1, 3]))
    return TensorSpec(shape, dense_strides(parent, (*draw(st.permutations(range(3))), 3)), dtype)


@st.composite
def attention_problems(draw, direction, family):
    is_hopper = family == "hopper" or (family == "vendor" and DEVICE.is_gpu)  # which takes the same there
    dtype = draw(st.sampled_from([torch.float16, torch.bfloat16]) if is_hopper else DTYPES)
    batch, key_heads, group = (draw(st.integers(1, 2)) for _ in range(3))
    queries, keys = (draw(st.sampled_from([1, 5, 37, 64, 70, 140])) for _ in range(2))
    depths = st.sampled_from([8, 40, 64, 128, 136] if is_hopper else [1, 7, 16, 40, 136])
    depth = draw(depths)
    value_depth, layouts = draw(st.just(depth) | depths), _tma_views if is_hopper else views
    q = draw(layouts((batch, key_heads * group, queries, depth), dtype))
    k, v = (draw(layouts((batch, key_heads, keys, size), dtype)) for size in (depth, value_depth))
    fields = {"causal": draw(st.booleans()), "dy": draw(st.none() | layouts((*q.shape[:3], value_depth), dtype))}
    if family != "vendor":
        fields |= {"statistics": draw(st.booleans()), "dropout": not is_hopper and draw(st.booleans())}
    if not is_hopper and draw(st.booleans()):
        shape = tuple(draw(st.sampled_from([size, 1])) for size in (*q.shape[:3], keys))
        mask = draw(views(shape, draw(st.sampled_from([dtype, torch.float32, torch.uint8]))))
        fields |= {"mask": mask, "mask_gradient": mask.dtype.is_floating_point and draw(st.booleans())}
    return AttentionProblem(direction, q, k, v, **fields)
