"""Hypothesis strategies for each solver's problems. A primitive with an `OpProblem` has a function of its name."""

import math
from dataclasses import replace

import torch
from hypothesis import assume
from hypothesis import strategies as st

from solvent.activations.spec import Activation
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.memory_format import packed_like
from solvent.framework.windows import output_size
from solvent.ops.activation.problem import ActivationProblem
from solvent.ops.conv.problem import BIAS_GRADIENT
from solvent.ops.dropout.problem import DropoutProblem
from solvent.ops.fusion_plan import operators as fusion
from solvent.ops.fusion_plan.problem import FusionProblem, bind, is_backward, result_of
from solvent.ops.lrn.problem import LrnProblem
from solvent.ops.norm.problem import NormProblem
from solvent.ops.pool.problem import PoolProblem
from solvent.ops.reduce.problem import EXTREMES, OPERATIONS, ReduceProblem
from solvent.ops.resample.problem import TAPS, ResampleProblem
from solvent.ops.small_linear.problem import SmallLinearProblem
from solvent.ops.softmax.problem import SoftmaxProblem
from solvent.ops.squeeze_excite.problem import SqueezeExciteProblem
from solvent.ops.tap_sum.problem import TapSumProblem
from solvent.ops.tensor_op.problem import BINARY, TensorOpProblem
from support import few_channel_strategies
from support.adam import adam_problems
from support.attention import attention_problems
from support.ctc import ctc_problems
from support.rnn import rnn_problems
from support.strategies import (
    ACTIVATIONS,
    DTYPES,
    batch_norm_problems,
    changed_sources,
    conv_problems,
    fold_problems,
    results,
    statistics_problems,
    sums_problems,
    views,
)
from support.weights import weights_problems

_SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 24, 33, 64, 150, 700, 2100, 20000)
_FUSED_PLANS = (
    "conv bias batch_norm activation",
    "conv residual bias activation",
    "conv batch_norm residual activation",
    "batch_norm residual activation",
    "batch_norm_bwd activation_bwd",
)
RARELY = st.sampled_from([False, False, True])


@st.composite
def tensors(draw, least=1, most=5, limit=3000):
    """Now and then one long dimension, which no program holds whole."""
    shape, limit = [], draw(st.sampled_from([limit] * 4 + [limit * 15]))
    for _ in range(draw(st.integers(least, most))):
        shape.append(draw(st.sampled_from([size for size in _SIZES if size * math.prod(shape) <= limit])))
    return draw(views(draw(st.permutations(shape)), draw(DTYPES)))


def some_dims(x):
    return st.lists(st.integers(0, len(x.shape) - 1), min_size=1, unique=True).map(tuple)


def activation(draw, direction):
    x = draw(tensors())
    if draw(RARELY):
        return ActivationProblem(direction, x, slopes=draw(st.sampled_from([1, *x.shape[1:2] * 2])))
    names = [*ACTIVATIONS, "power", "power:0.5:-2:2", "power:1:0.3:-1.5", "softplus:2:3", "softplus:-0.5"]
    problem = ActivationProblem("fwd", x, Activation.parse(draw(st.sampled_from(names))))
    if direction == "bwd":
        return problem.backward(()) if draw(st.booleans()) else replace(problem, direction="bwd")
    return replace(problem, x=packed_like(x), inplace=True) if draw(RARELY) else problem


def softmax(draw, direction):
    x = draw(tensors())
    dims = draw(some_dims(x))[: draw(st.sampled_from([1, 1, None]))]
    return SoftmaxProblem(direction, x, dims, draw(st.booleans()), draw(RARELY))


def reduce(draw, direction):
    x, op = draw(tensors()), draw(st.sampled_from(OPERATIONS))
    indices, blended = op in EXTREMES and draw(st.booleans()), direction == "fwd" and draw(RARELY)
    return ReduceProblem(direction, x, op, draw(some_dims(x)), indices, blended)


def tensor_op(draw, direction):
    full, is_forward = draw(tensors()), direction == "fwd"
    op = draw(st.sampled_from([*BINARY, "copy", "copy", "set"] if is_forward else ["min", "max"]))

    def operand():
        return draw(st.just(full) | views([draw(st.sampled_from([size, 1])) for size in full.shape], full.dtype))

    other = operand() if op in BINARY and not draw(RARELY) else None
    old, to = (operand() if draw(RARELY) else None, draw(st.none() | DTYPES)) if is_forward else (None, None)
    order = draw(st.none() | st.permutations(range(len(full.shape))).map(tuple))
    return TensorOpProblem(direction, operand(), op, other, old, draw(st.booleans()), to, order)


def dropout(draw, direction):
    return DropoutProblem(direction, draw(tensors()), draw(RARELY))


def lrn(draw, direction):
    x, within = draw(tensors(3, limit=600)), draw(RARELY)
    return LrnProblem(direction, x, draw(st.integers(1, 11 - 2 * len(x.shape) + 2 if within else 9)), within)


def small_linear(draw, direction):
    dtype, sizes = draw(st.sampled_from([torch.float16, torch.bfloat16] * 2 + [torch.float32])), [1, 3, 24, 40, 300]
    shape = draw(st.sampled_from([1, 5, 70])), draw(st.sampled_from(sizes)), *[1] * draw(st.integers(0, 2))
    types, name = st.sampled_from([torch.float32, dtype]), draw(st.none() | st.sampled_from(ACTIVATIONS))
    fields = draw(st.sampled_from(sizes)), draw(types), draw(types | st.none()), name and Activation.parse(name)
    return SmallLinearProblem(direction, draw(views(shape, dtype)), *fields)


def squeeze_excite(draw, direction):
    x, fields = draw(tensors(3, limit=600)), {"stage": draw(st.sampled_from(["squeeze", "excite"]))}
    activations = st.none() | st.sampled_from(["relu", "silu", "hardswish", "gelu"]).map(Activation.parse)
    if not draw(RARELY):
        types = st.sampled_from([torch.promote_types(x.dtype, torch.float32), x.dtype, None])
        fields |= {"normalizes": True, "scale": draw(types), "bias": draw(types), "activation": draw(activations)}
    if fields["stage"] == "excite" and direction == "fwd":
        fields |= {"residual": draw(st.none() | views(x.shape, x.dtype)), "output_activation": draw(activations)}
    elif fields["stage"] == "excite":
        fields["output_activation"] = draw(st.none() | st.sampled_from(["relu", "leaky_relu"]).map(Activation.parse))
    return SqueezeExciteProblem(direction, x, **fields)


def resample(draw, direction):
    mode = draw(st.sampled_from(list(TAPS)))
    rank = 2 if mode == "cubic" else draw(st.integers(1, 3))
    lengths = st.tuples(*[st.integers(1, (150, 16, 6)[rank - 1])] * rank)
    sizes = draw(lengths)
    x = draw(views((draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 3, 8, 12])), *sizes), draw(DTYPES)))
    fields = {"corners": TAPS[mode] > 1 and draw(RARELY), "layout": draw(st.sampled_from([None, None, "last"]))}
    if draw(RARELY):
        scales = [st.sampled_from([s for s in (0.3, 0.5, 1.0, 1.1, 1.7, 2.0, 2.5) if s * n >= 1]) for n in sizes]
        return ResampleProblem(direction, x, mode, scales=draw(st.tuples(*scales)), **fields)
    return ResampleProblem(direction, x, mode, draw(lengths), **fields)


def tap_sum(draw, direction):
    rank, channels = draw(st.integers(1, 3)), st.sampled_from([1, 3, 8, 16])
    taps, factors = (draw(st.tuples(*[st.integers(1, 5 - rank + more)] * rank)) for more in (1, 0))
    x = draw(views((draw(channels | st.just(72)), draw(channels), *taps), draw(DTYPES)))
    to = draw(st.sampled_from([None, torch.float16, torch.bfloat16])) if x.dtype == torch.float32 else None
    return TapSumProblem(direction, x, factors, to, draw(st.booleans()), draw(st.sampled_from([1, 4])))


def norm(draw, direction):
    x = draw(tensors())
    types = st.sampled_from([None, x.dtype, x.dtype, torch.promote_types(x.dtype, torch.float32)])
    fields = {name: draw(types) for name in ("weight", "bias")}
    fields |= {name: draw(RARELY) for name in ("rms", "contiguous", "frozen")} | {"saved": draw(st.booleans())}
    if len(x.shape) > 1 and draw(st.booleans()):
        fields["groups"] = draw(st.sampled_from([n for n in (x.shape[1], *range(1, 9)) if x.shape[1] % n == 0]))
    else:
        fields |= {"last": draw(st.integers(1, len(x.shape))), "residual": draw(st.none() | views(x.shape, x.dtype))}
    if "last" in fields:
        order = draw(st.none() | st.permutations(range(len(x.shape))).map(tuple))
        fields |= {"clamped": fields["rms"] and draw(st.booleans()), "order": order}
    elif not fields["rms"]:
        fields |= {"given": draw(RARELY), "per_sample": draw(RARELY)}
        fields["statistics_only"] = direction == "bwd" and not fields["given"] and draw(RARELY)
    if not fields.get("residual") and draw(RARELY):
        fields["shortcut"] = draw(views(x.shape, x.dtype))
    name = draw(st.sampled_from([None, None, None, "silu", draw(st.sampled_from(ACTIVATIONS))]))
    return NormProblem(direction, x, activation=name and Activation.parse(name), **fields)


def pool(draw, direction):
    rank, is_max = draw(st.integers(1, 3)), draw(st.booleans())

    def each(values):
        return draw(st.tuples(*[values] * rank))

    sizes = each(st.integers(1, (150, 20, 7)[rank - 1]))
    x = draw(views((draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 8, 12])), *sizes), draw(DTYPES)))
    indices = draw(st.sampled_from([None, "image", "window"])) if is_max else None
    if draw(RARELY):
        output = each(st.integers(1, (40, 9, 4)[rank - 1]))
        return PoolProblem(direction, x, "max" if is_max else "avg", output=output, indices=indices and "image")
    kernel = each(st.integers(1, (12, 5, 3)[rank - 1]))
    fields = {"stride": each(st.sampled_from([1, 2, 2, 3, 5])), "ceil": draw(st.booleans()), "indices": indices}
    fields["padding"] = tuple(draw(st.integers(0, taps // 2)) for taps in kernel)
    if is_max:
        fields["dilation"] = each(st.sampled_from([1, 1, 1, 2, 3]))
        if indices == "window" and draw(st.booleans()):
            backward = {"normalized": True, "activation": draw(st.sampled_from([None, Activation("relu")]))}
            fields |= {"signs": x.dtype} if direction == "fwd" else backward
    else:
        fields |= {"count_padding": draw(st.booleans()), "divisor": draw(st.sampled_from([None, None, 3, -2]))}
    try:
        return PoolProblem(direction, x, "max" if is_max else "avg", kernel, **fields)
    except UsageError:  # the window does not fit
        return assume(False)


@st.composite
def field_problems(draw, primitive, direction):
    problem = globals()[primitive](draw, direction)
    dy = draw(st.none() | views(problem.y.shape, problem.y.dtype)) if direction == "bwd" else None
    return replace(problem, dy=dy, deterministic=draw(st.booleans()))


def _operator(draw, word, x, follows_backward):
    function = Activation.parse(draw(st.sampled_from(["relu", "power:1:0.3:2"]) | st.sampled_from(ACTIVATIONS)))
    like_x, per_activation = st.just(packed_like(x)) | views(x.shape, x.dtype), draw(RARELY)
    if word == "conv":
        return _convolution(draw, x)
    if word == "batch_norm":
        types, training = st.sampled_from([x.dtype, torch.promote_types(x.dtype, torch.float32)]), draw(RARELY)
        running = draw(st.none() | types if training else types)
        return fusion.BatchNorm(per_activation, scale=draw(types), running=running, training=training)
    first = None if follows_backward else draw(like_x)
    return {
        "bias": fusion.Bias(),
        "residual": fusion.Residual(draw(like_x), draw(RARELY)),
        "activation": fusion.Activate(function),
        "activation_bwd": fusion.ActivateBackward(function, forward_input=first),
        "batch_norm_bwd": fusion.BatchNormBackward(per_activation, forward_input=first),
    }[word]


def _convolution(draw, x):
    sizes, groups = x.shape[2:], draw(st.sampled_from([n for n in (1, 1, 2, x.shape[1]) if x.shape[1] % n == 0]))
    taps = [draw(st.integers(1, min(3, size))) for size in sizes]
    stride, padding, dilation = (tuple(draw(st.integers(*r)) for _ in sizes) for r in ((1, 2), (0, 1), (1, 1)))
    w = draw(views((groups * draw(st.sampled_from([1, 3, 8])), x.shape[1] // groups, *taps), x.dtype))
    shape = x.shape[0], w.shape[0], *map(output_size, sizes, taps, stride, padding, dilation)
    tf32 = x.dtype == torch.float32 and draw(RARELY)
    return fusion.Convolution(w, draw(results(shape, x.dtype)), stride, padding, dilation, groups, tf32, draw(RARELY))


@st.composite
def fusion_problems(draw):
    """Half have an order that fuses, and the others any."""
    any_order = st.lists(st.sampled_from(list(fusion.KINDS)), min_size=1, max_size=4)
    words = draw(st.sampled_from(_FUSED_PLANS).map(str.split) | any_order)
    sizes = draw(st.lists(st.integers(1, 6), min_size=int("conv" in words), max_size=3))
    x = draw(views((draw(st.integers(1, 5)), draw(st.sampled_from([1, 3, 4, 16])), *sizes), draw(DTYPES)))
    nodes = []
    for word in words:
        operator = _operator(draw, word, result_of(x, nodes), bool(nodes) and is_backward(nodes[-1]))
        nodes.append(bind(x, nodes, operator))
    return FusionProblem(x, tuple(node.operator for node in nodes), draw(st.booleans()))


def _with_bias_gradient(problem):
    return replace(problem, bias=TensorSpec.dense(problem.w.shape[:1], problem.dtype))


def problems_for(solver, fused=None):
    """Problems of the solver's direction, of which it takes a good share. By default, some convolutions are fused."""
    primitive, _, name = solver.id.split(".")
    if primitive == "chain":
        return fusion_problems()
    if primitive == "weights":
        return weights_problems(solver.direction)
    if primitive == "attention":
        return attention_problems(solver.direction, solver.family)
    if primitive == "adam":
        return adam_problems(solver.family == "vendor")
    if primitive == "ctc":
        return ctc_problems(solver.direction)
    if primitive == "rnn":
        return rnn_problems(solver)
    if primitive == "fold":
        return fold_problems(solver.direction)
    if primitive == "batch_norm":
        return batch_norm_problems(solver.direction, solver.family == "wave")
    if primitive != "conv":
        return field_problems(primitive, solver.direction)
    if solver.direction == "sums":
        return sums_problems(solver.family)
    if name == "wrw_bias":
        return conv_problems("wrw").map(_with_bias_gradient)
    if solver.family == "unfused" and name != "group_stats":
        return changed_sources(solver.direction, fused)
    if solver.direction == "stats":
        return statistics_problems(solver.family)
    if name.endswith("tf32_wrw"):
        staging = name.rpartition("_tf32")[0] or None
        return conv_problems("wrw", family="hopper", staging=staging, dtype=torch.float32)
    form = "pointwise" if name.startswith("1x1") else "patches" if name.startswith("patch") else None
    staging = name.rpartition("_")[0] if solver.family == "hopper" else None
    if staging in few_channel_strategies.CHANNELS:
        return few_channel_strategies.few_channel_problems(staging, solver.direction, fused)
    family = next((kind for kind in ("planes", "toeplitz") if name.startswith(kind)), solver.family)
    problems = conv_problems(solver.direction, form, fused, family, staging)
    if solver.direction == "wrw" and BIAS_GRADIENT in solver.features and family != "grouped":
        problems |= problems.map(_with_bias_gradient)
    if name == "planar_wrw":
        problems |= st.one_of(conv_problems("wrw", each, False, family, "planes") for each in (None, "pointwise"))
    return problems
