"""Hypothesis strategies for views, and for convolution, batch norm and fold: small, but with every geometry."""

import itertools
import math
from contextlib import suppress
from dataclasses import replace

import torch
from hypothesis import assume
from hypothesis import strategies as st

from solvent.activations.spec import NAMES, Activation
from solvent.core.tensor_spec import TensorSpec, dense_strides, layout_strides
from solvent.errors import UsageError
from solvent.ops.batch_norm.problem import BatchNormProblem
from solvent.ops.conv.bias_problem import BiasProblem
from solvent.ops.conv.problem import ConvProblem, Norm, transposed_size
from solvent.ops.conv.prologue import Prologue
from solvent.ops.conv.statistics_problem import StatisticsProblem
from solvent.ops.conv.sums_problem import SumsProblem
from solvent.ops.fold.problem import FoldProblem, Windows

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64])
TRANSFORM_FAMILIES = ("winograd", "fft")
GROUPED_FAMILIES = ("depthwise", "grouped")
ACTIVATIONS = [
    *(name for name in NAMES if name != "power"),
    "leaky_relu:0.2",
    "tanh:0.7:1.7",
    "elu:0.5",
    "clamp:-0.3:0.8",
]
"""The activations that can be fused."""


@st.composite
def views(draw, shape, dtype):
    kind = draw(st.sampled_from(["first", "last", "first", "last", "permuted", "sliced", "expanded", "overlapping"]))
    dims = range(len(shape))
    if kind == "permuted":
        strides = dense_strides(shape, draw(st.permutations(dims)))
    elif kind == "sliced":
        steps = [draw(st.sampled_from([1, 1, 2])) for _ in dims]
        parent = [size * step + draw(st.sampled_from([0, 1, 8])) for size, step in zip(shape, steps, strict=True)]
        strides = tuple(a * b for a, b in zip(layout_strides(parent, draw(st.booleans())), steps, strict=True))
    elif kind == "expanded":
        kept = [size if draw(st.booleans()) else 1 for size in shape]
        strides = tuple(s * (k > 1) for s, k in zip(layout_strides(kept, draw(st.booleans())), kept, strict=True))
    elif kind == "overlapping":
        strides = tuple(draw(st.integers(1, 9)) for _ in dims)
    else:
        strides = layout_strides(shape, kind == "last")
    alignment = draw(st.sampled_from([16, 16, 16, 8, dtype.itemsize]))
    return TensorSpec(tuple(shape), strides, dtype, alignment)


@st.composite
def results(draw, shape, dtype):
    spatial = range(2, len(shape))
    order = draw(st.sampled_from([(0, 1, *spatial), (0, *spatial, 1)] * 3 + [(1, *spatial, 0)]))
    return TensorSpec(tuple(shape), dense_strides(shape, order), dtype)


@st.composite
def _axis(draw, form, longest):
    """x's size, y's size, taps, stride, padding and dilation."""
    count = draw(st.integers(1, longest))
    if form == "pointwise":
        return count, count, 1, 1, 0, 1
    stride = draw(st.integers(1, 3))
    if form == "patches":
        taps, padding, dilation = draw(st.integers(1, stride)), 0, 1
    else:
        taps, padding, dilation = draw(st.integers(1, 3)), draw(st.integers(0, 3)), draw(st.sampled_from([1, 1, 2, 3]))
    # Below 0 is uneven "same" padding; from the stride on, output padding that only dilation allows.
    slack = draw(st.integers(0 if form == "patches" else -1, max(stride, dilation) - 1))
    return (
        max(1, transposed_size(count, taps, stride, padding, dilation) + slack),
        count,
        taps,
        stride,
        padding,
        dilation,
    )


@st.composite
def _transform_axis(draw, family, rank):
    """As `_axis`, with a filter that suits the family, and often enough pixels for several tiles."""
    if family == "winograd":
        taps, stride, dilation, count = 3, 1, 1, draw(st.integers(1, 6))
    else:
        stride, dilation = (draw(st.sampled_from([1, 1, 1, 2, 3][: 6 - rank])) for _ in range(2))
        taps = (25, 5, 3)[rank - 1] * stride + draw(st.integers(0, 4))
        count = draw(st.integers(1, (400, 30, 6)[rank - 1]))
    padding, slack = draw(st.integers(0, taps + 1)), draw(st.integers(-1, max(stride, dilation) - 1))
    size = max(1, transposed_size(count, taps, stride, padding, dilation) + slack)
    return size, count, taps, stride, padding, dilation


@st.composite
def _staged_axis(draw, staging, direction):
    """A last axis like `_axis`'s: with neighbouring taps for few channels, and in aligned rows for NCHW."""
    is_strided = (direction == "bwd") == (staging == "planar")
    stride, padding = draw(st.integers(1, 3 if is_strided else 1)), draw(st.integers(0, 9))
    taps, dilation = draw(st.integers(stride + 1, 7)), 1 if staging == "thin" else draw(st.integers(1, 3))
    count = draw(st.integers(1, 12) if staging == "thin" else st.sampled_from([8, 24, 136]))
    size = max(1, transposed_size(count, taps, stride, padding, dilation))
    if staging == "planar" and direction != "bwd":  # what that adds to x is read as uneven padding
        size = max(8, size - size % 8)
    return size, count, taps, stride, padding, dilation


@st.composite
def _aligned_axis(draw):
    """A last axis like `_axis`'s whose rows can be accessed several columns at a time."""
    taps, stride, dilation = draw(st.integers(2, 5)), draw(st.integers(1, 2)), draw(st.sampled_from([1, 1, 2]))
    count = draw(st.sampled_from([2, 4, 6, 8, 12, 16]))
    return count * stride, count, taps, stride, dilation * (taps - 1) // 2, dilation


@st.composite
def _toeplitz_axis(draw):
    """As `_axis`, with no stride or dilation, and often with rows that are aligned for wide accesses."""
    taps, count = (
        draw(st.sampled_from([11, 7, 13, 4, 12, 5, 1])),
        draw(st.integers(1, 20) | st.sampled_from([4, 6, 12])),
    )
    padding = draw(st.just(taps // 2) | st.integers(0, taps - 1))
    after = draw(st.just(padding) | st.integers(0, taps - 1))
    return max(1, count + taps - 1 - padding - after), count, taps, 1, padding, 1


@st.composite
def _plane_axis(draw):
    """As `_axis`, with a large filter and no stride or dilation."""
    taps, count = draw(st.integers(10, 15)), draw(st.integers(1, 24))
    padding, slack = draw(st.integers(0, taps + 2)), draw(st.integers(-1, 0))
    return max(1, transposed_size(count, taps, 1, padding, 1) + slack), count, taps, 1, padding, 1


@st.composite
def conv_problems(draw, direction, form=None, fused=False, family=None, staging=None, dtype=None):
    """Convolutions. `form` narrows the geometry to "pointwise" or "patches", on packed tensors in one group.

    A `family` that transforms gets filters and channel counts that it takes, and so does a `staging` of Hopper's:
    the start of a solver's name, or "planes" for a weight gradient that reads unaligned channels first.
    """
    given, dtype, rank, batch = dtype, draw(DTYPES), draw(st.integers(1, 3)), draw(st.integers(1, 3))
    counts = st.sampled_from([1, 2, 3, 4, 8, 12, 16, 24, 40, 72][: 13 - 2 * rank])
    geometry = form or draw(st.sampled_from(["any", "any", "any", "pointwise", "patches"]))
    axis = _axis(geometry, (24, 8, 3)[rank - 1])
    if family in TRANSFORM_FAMILIES:
        rank, choices = (2, [16, 17, 24]) if family == "winograd" else (rank, [1, 1, 2, 3, 8])
        counts, axis = st.sampled_from(choices), _transform_axis(family, rank)
    if family == "planes":
        rank, counts, axis = 2, st.just(1), _plane_axis()
    if family == "toeplitz":
        rank, axis = min(rank, 2), _toeplitz_axis()
    if staging == "planes" or (staging, direction) == ("gather", "bwd"):  # these take few strides
        axis = axis.filter(lambda each: each[3] == 1)
    *outer, last = (draw(axis) for _ in range(rank))
    groups = 1 if form else draw(st.sampled_from([1, 1, 2, 3]))
    if family == "hopper":
        dtype = draw(st.sampled_from([torch.float16, torch.bfloat16] * 2 + [torch.float32] * (staging != "planar")))
        groups = 1 if staging == "thin" else groups
        counts = st.sampled_from([16, 32][: 4 - rank] if groups > 1 else [1, 3, 8, 12, 24, 40, 72][: 9 - 2 * rank])
        counts = st.sampled_from([8, 16, 24, 72][: 5 - rank]) if staging == "planes" else counts
        last = draw(_staged_axis(staging, direction)) if staging in ("thin", "planar") else last
    dtype, layout = given or dtype, False if staging in ("gather", "planes") else None
    if family in GROUPED_FAMILIES:
        dtype = draw(st.sampled_from([torch.float16, torch.bfloat16, torch.float32]))
        groups = draw(st.sampled_from([2, 3, 4, 8, 9, 16, 24] if family == "depthwise" else [2, 3, 4, 8]))
        counts = st.sampled_from([1, 1, 1, 2, 3] if family == "depthwise" else [2, 3, 4, 8, 16, 24, 40][: 9 - 2 * rank])
        layout, last = draw(st.sampled_from([None, False, True])), draw(st.just(last) | _aligned_axis())
    if family == "toeplitz":
        dtype, layout = draw(st.sampled_from([torch.float16, torch.bfloat16])), draw(st.booleans())
        groups, counts = draw(st.sampled_from([8, 24, 40] if layout else [2, 5, 9])), st.just(1)
    sizes, counts_out, taps, *axes = zip(*outer, last, strict=True)
    c, k = 1 if family == "depthwise" else draw(counts), draw(counts) * groups
    if staging == "thin":
        few = draw(st.integers(1, 9))
        c, k = (c, few) if direction == "bwd" else (few, k)
    shapes = {"bwd": (batch, c * groups, *sizes), "wrw": (k, c, *taps), "fwd": (batch, k, *counts_out)}
    deterministic = draw(st.booleans())
    if direction == "bias":
        return BiasProblem(draw(views(shapes["fwd"], dtype)), deterministic)

    def spec(name):
        if staging == "planar" and name not in (direction, "wrw"):
            return TensorSpec.dense(shapes[name], dtype)
        if layout is not None and name != "wrw":
            return TensorSpec.dense(shapes[name], dtype, layout)
        if form and (name != "bwd" or form == "pointwise"):
            return TensorSpec.dense(shapes[name], dtype, draw(st.booleans()))
        return draw((results if name == direction else views)(shapes[name], dtype))

    bias = draw(st.none() | views(shapes[direction][1:2], dtype)) if direction != "wrw" else None
    tf32 = dtype == torch.float32 and (family == "hopper" or draw(st.booleans()))
    plain = ConvProblem(direction, *map(spec, shapes), *axes, groups, bias, tf32, deterministic)
    if (
        (fused or direction == "wrw") and staging == "" and draw(st.booleans())
    ):  # these kernels apply a prologue to what they read in place
        (name, source), *_ = plain.named_inputs.items()
        source = TensorSpec.dense(source.shape, dtype, channels_last=True)
        plain = replace(plain, **{name: source}, prologue=draw(prologues(source)))
        if direction == "fwd":
            with suppress(UsageError):  # reflection needs a long enough axis
                plain = replace(plain, padding_mode=draw(st.sampled_from(["zeros", "reflect", "replicate"])))
    if direction == "wrw" or not (draw(st.booleans()) if fused is None else fused):
        return plain
    out = plain.outputs[0]
    residual = draw(
        st.none()
        | st.just(out)
        | (st.just(out) if form or family in ("hopper", "toeplitz") else views(out.shape, dtype))
    )
    name = draw(st.sampled_from([None, "relu"]) | st.sampled_from(ACTIVATIONS))
    types = st.sampled_from([torch.promote_types(dtype, torch.float32), dtype])
    norm = draw(st.builds(Norm, types | st.none(), types | st.none(), types) | st.none())
    scaled = draw(st.booleans()) or not (residual or name or norm)
    return replace(plain, residual=residual, activation=name and Activation.parse(name), scaled=scaled, norm=norm)


@st.composite
def prologues(draw, source):
    (samples, channels), types = source.shape[:2], [source.dtype, torch.promote_types(source.dtype, torch.float32)]

    def vector():
        columns = draw(st.sampled_from([n for n in (channels, channels, 1, 2, 4) if channels % n == 0]))
        return draw(views((draw(st.sampled_from([1, samples])), columns), draw(st.sampled_from(types))))

    norms = [(), ("scale",), ("mean", "invstd"), ("mean", "invstd", "scale", "shift"), ("mean", "var", "shift")]
    vectors = {name: vector() for name in draw(st.sampled_from(norms))}
    name = draw(st.sampled_from(["relu", "silu", *[None] * bool(vectors)]) | st.sampled_from(ACTIVATIONS))
    return Prologue(**vectors, eps=0.25 if "var" in vectors else None, activation=name and Activation.parse(name))


@st.composite
def concatenations(draw, problem):
    """The problem with its x in several parts, each laid out in its own way."""
    shape = problem.x.shape
    assume(dims := [dim for dim in range(1, len(shape)) if shape[dim] > 1])
    dim = draw(st.sampled_from(dims))
    cuts = sorted(draw(st.sets(st.integers(1, shape[dim] - 1), min_size=1, max_size=3)))
    sizes = [end - start for start, end in itertools.pairwise([0, *cuts, shape[dim]])]
    sources = tuple(draw(views((*shape[:dim], size, *shape[dim + 1 :]), problem.dtype)) for size in sizes)
    return replace(problem, x=TensorSpec.dense(shape, problem.dtype, draw(st.booleans())), sources=sources, cat_dim=dim)


@st.composite
def changed_sources(draw, direction, fused):
    """Convolutions with a prologue, a padding mode or both, or with several sources."""
    if direction == "fwd" and draw(st.integers(0, 2)) == 0:
        return draw(concatenations(draw(conv_problems(direction, fused=fused))))
    if direction == "stats":
        problem = draw(statistics_problems(None).filter(lambda problem: problem.conv.direction == "fwd"))
        return replace(problem, conv=replace(problem.conv, padding_mode="replicate"))
    problem = draw(conv_problems(direction, fused=fused))
    if direction != "bwd" and draw(st.booleans()):
        with suppress(UsageError):  # reflection needs a long enough axis
            problem = replace(problem, padding_mode=draw(st.sampled_from(["reflect", "replicate"])))
    if problem.features and draw(st.booleans()):
        return problem
    return replace(problem, prologue=draw(prologues(problem.inputs[0])))


@st.composite
def statistics_problems(draw, family):
    staging = draw(st.sampled_from(["", "", "thin", "planar"])) if family == "hopper" else None
    if draw(st.booleans()):
        conv = replace(draw(conv_problems(draw(st.sampled_from(["fwd", "bwd"])), family=family)), norm=None)
        channels = conv.outputs[0].shape[1]
        return StatisticsProblem(
            conv, None, draw(st.sampled_from([n for n in (channels, 4, 3, 1) if channels % n == 0]))
        )
    conv = draw(conv_problems("fwd", fused=False, family=family, staging=staging))
    running = draw(st.sampled_from([torch.promote_types(conv.dtype, torch.float32), None, conv.dtype]))
    return StatisticsProblem(conv, running)


@st.composite
def sums_problems(draw, family):
    is_hopper = family == "hopper"
    conv = draw(conv_problems("bwd", family=family, staging="" if is_hopper else None))
    each = conv.w.shape[1] + -conv.w.shape[1] % 8 * is_hopper
    shape = conv.x.shape[0], each * conv.groups, *conv.x.shape[2:]
    x = TensorSpec.dense(shape, conv.dtype, is_hopper or draw(st.booleans()))
    w = draw(views((conv.w.shape[0], each, *conv.filter), conv.dtype))
    conv = replace(conv, x=x, w=w, bias=None, residual=draw(st.none() | st.just(x)))
    types = st.sampled_from([torch.promote_types(conv.dtype, torch.float32), conv.dtype, None])
    if draw(st.booleans()):
        return SumsProblem(conv, Activation("relu"), draw(types), None, True, draw(st.booleans()), draw(st.booleans()))
    name = draw(st.sampled_from([None, "relu"]) | st.sampled_from(ACTIVATIONS))
    groups = draw(st.none() | st.sampled_from([n for n in (1, 2, 3, x.shape[1]) if x.shape[1] % n == 0]))
    return SumsProblem(conv, name and Activation.parse(name), draw(types), name and draw(types), norm_groups=groups)


@st.composite
def fold_problems(draw, direction):
    dtype, rank = draw(DTYPES), draw(st.integers(1, 3))
    axes = []
    for axis in range(rank):
        numbers = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 16, 19][: 9 if axis == rank - 1 else 9 - 2 * rank])
        taps, stride, padding, dilation = draw(numbers), draw(numbers), draw(st.integers(0, 3)), 1
        if draw(st.booleans()):
            padding, dilation = draw(st.sampled_from([0, padding])), draw(st.sampled_from([1, 1, 2, 3, 4, 6]))
        count = draw(st.integers(1, (24, 6, 2)[rank - 1]))
        size = transposed_size(count, taps, stride, padding, dilation) + draw(st.integers(0, stride - 1))
        axes.append((max(1, size), taps, stride, padding, dilation))
    windows = Windows(*zip(*axes, strict=True))
    room = 4000 // max(math.prod(windows.sizes), math.prod(windows.columns_shape(1, 1)))
    batch = draw(st.integers(1, 3 if room > 2 else 1))
    channels = draw(st.sampled_from([c for c in (1, 2, 3, 8, 12, 40) if c == 1 or c * batch <= room]))
    shapes = {"fold": (batch, channels, *windows.sizes), "unfold": windows.columns_shape(batch, channels)}
    specs = (TensorSpec.dense(s, dtype) if name == direction else draw(views(s, dtype)) for name, s in shapes.items())
    return FoldProblem(direction, *specs, windows, draw(st.booleans()))


@st.composite
def batch_norm_problems(draw, direction, one_wave):
    """Batch norms. With `one_wave` they have few channels, as each is a program that the interpreter runs in turn."""
    most_channels = 3 if one_wave else None
    dtype, rank = draw(DTYPES), draw(st.integers(2, 5))
    shape = (draw(st.integers(1, 300 if rank == 2 else 5)), draw(st.sampled_from([1, 2, 3, 8, 12][:most_channels])))
    for _ in range(rank - 2):
        shape += (
            draw(st.sampled_from([n for n in (1, 2, 3, 4, 7, 8, 12, 33, 64, 150) if n * math.prod(shape) < 2000])),
        )
    types = st.sampled_from([None, dtype, *[torch.promote_types(dtype, torch.float32)] * 2])
    fields = {name: draw(types) for name in ("scale", "bias", "running")}
    fields |= {name: draw(st.booleans()) for name in ("saved", "channels_last", "deterministic")}
    fields["per_activation"] = math.prod(shape[1:]) < (7 if one_wave else 200) and draw(
        st.sampled_from([False, False, True])
    )
    name = draw(st.sampled_from([None, "relu"]) | st.sampled_from(ACTIVATIONS))
    fields |= {"activation": name and Activation.parse(name), "residual": draw(st.none() | views(shape, dtype))}
    if direction != "fwd":
        fields["saved"] = not fields["running"] and (fields["saved"] or direction == "infer")
    if direction == "bwd":
        fields |= {"dy": draw(views(shape, dtype)), "skip": draw(st.sampled_from([None, None, "dx", "parameters"]))}
        if name is None or (name == "relu" and draw(st.booleans())):
            fields |= {"bias": None, "residual": None, "y": name and draw(views(shape, dtype))}
    if direction != "infer" and (stage := draw(st.sampled_from([None, None, "gather", "apply"]))):
        fields |= {"stage": stage, "per_activation": False, "skip": None}
        if (direction, stage) == ("fwd", "apply"):
            fields["ranks"] = draw(st.sampled_from([1, 2, 3, 70]))
        elif (direction, stage) == ("bwd", "gather"):
            fields |= {"running": None, "saved": True}
        else:
            fused = ("activation", "residual") * (direction == "fwd")
            fields |= dict.fromkeys(("scale", "bias", "running", *fused)) | {"saved": False}
    problem = BatchNormProblem(direction, draw(views(shape, dtype)), **fields)
    if direction != "infer" or not (problem.residual and draw(st.booleans())):
        return problem
    problem = replace(problem, **{"residual_norm" if problem.saved and draw(st.booleans()) else "residual_last": True})
    return replace(problem, mask=problem.can_mask)
