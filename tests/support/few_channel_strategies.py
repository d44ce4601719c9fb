"""Hypothesis strategies for the Hopper solvers of layers with few channels."""

import torch
from hypothesis import strategies as st

from solvent.activations.spec import Activation
from solvent.core.tensor_spec import TensorSpec
from solvent.ops.conv.problem import ConvProblem, Norm, transposed_size
from support.strategies import ACTIVATIONS, results, views

CHANNELS = {
    "stem": ([1, 2, 3, 3, 4, 7], [1, 5, 24, 64]),
    "strip": ([3, 16, 40, 72], [1, 3, 16, 20, 48]),
    "phases": ([1, 8, 20, 72], [1, 3, 3, 8]),
}
"""By the start of a solver's name, the channels that it sums over and that it writes. In wgrad, those of x and y."""


@st.composite
def few_channel_problems(draw, kind, direction, fused):
    rank, batch = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 9] if kind == "strip" else [1, 2]))
    dtype = draw(st.sampled_from([torch.float16, torch.bfloat16] + [torch.float32] * (direction != "wrw")))
    axes = []
    for axis in range(rank):
        is_last = axis == rank - 1
        taps = draw(st.integers(2, (7, 4, 2)[rank - 1]) if is_last else st.integers(1, 5 - rank))
        stride = 1 if kind == "strip" else draw(st.integers(1 + (is_last and kind == "phases"), 2 + is_last))
        dilation = draw(st.integers(1, 3)) if kind == "strip" and axis != rank - 2 else 1
        count, padding = draw(st.integers(1, (150, 80, 9)[rank - 1] if is_last else 4)), draw(st.integers(0, 3))
        size = transposed_size(count, taps, stride, padding, dilation) + draw(st.integers(-1, stride - 1))
        axes.append((max(1, size), count, taps, stride, padding, dilation))
    sizes, counts, taps, *geometry = zip(*axes, strict=True)
    c, k = (draw(st.sampled_from(choices)) for choices in CHANNELS[kind][:: -1 if direction == "bwd" else 1])
    shapes = {"bwd": (batch, c, *sizes), "wrw": (k, c, *taps), "fwd": (batch, k, *counts)}

    def spec(name):
        if name == direction == "fwd" and kind == "stem":
            return TensorSpec.dense(shapes[name], dtype, draw(st.booleans()))
        return draw((results if name == direction else views)(shapes[name], dtype))

    fields = {"tf32": dtype == torch.float32}
    if direction != "wrw":
        fields["bias"] = draw(st.none() | views(shapes[direction][1:2], dtype))
    if direction != "wrw" and (draw(st.booleans()) if fused is None else fused):
        fields |= {"activation": Activation.parse(draw(st.sampled_from(ACTIVATIONS))), "scaled": draw(st.booleans())}
        fields["norm"] = Norm(dtype, None, torch.float32) if kind != "phases" and draw(st.booleans()) else None
    return ConvProblem(direction, *map(spec, shapes), *geometry, **fields)
