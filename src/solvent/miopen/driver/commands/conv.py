"""The driver's `conv` commands."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import torch

from solvent.core.tensor_spec import Shape, TensorSpec, dense_strides, join
from solvent.errors import UsageError
from solvent.miopen.driver.command import Job, in_each_type, time_line
from solvent.miopen.driver.flags import ALWAYS_ON, NO_EFFECT, SHARED, Flag, Values, per_axis
from solvent.ops.conv.arguments import Geometry, geometry
from solvent.ops.conv.bias_problem import BiasProblem
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem

FLAGS = (
    Flag("F", "forw", "0", "1 forward, 2 backward data, 4 backward weights, or a sum; 0 is all"),
    Flag("_", "spatial_dim", "2", "2 or 3"),
    Flag("n", "batchsize", "100", "batch size"),
    Flag("c", "in_channels", "3", "input channels"),
    Flag("k", "out_channels", "32", "output channels"),
    *per_axis("!HW", "in", "32", "input size"),
    *per_axis("@yx", "fil", "3", "filter size"),
    *per_axis("$pq", "pad", "0", "padding"),
    *per_axis("#uv", "conv_stride", "1", "stride"),
    *per_axis("^lj", "dilation", "1", "dilation"),
    *per_axis("%YX", "trans_output_pad", "0", "output padding"),
    Flag("g", "group_count", "1", "groups"),
    Flag("m", "mode", "conv", "conv or trans"),
    Flag("z", "pad_mode", "default", "default, same or valid"),
    Flag("I", "in_layout", "", "NCHW, NHWC, CHWN, NCDHW or NDHWC; channels first if not given"),
    Flag("f", "fil_layout", "", "the same, for the weights"),
    Flag("O", "out_layout", "", "the same, for the output"),
    Flag("b", "bias", "0", "1 adds a bias and computes its gradient"),
    Flag("M", "math_type", "1", "0 allows TF32, 1 is strict fp32"),
    *SHARED,
    Flag("N", "init_output_nan", "0", "accepted: checked outputs always start as NaN"),
    *ALWAYS_ON,
    Flag("G", "gpualloc", "0", "accepted: data is always made on the device"),
    Flag("r", "pad_val", "0", NO_EFFECT),
    Flag("P", "printconv", "1", NO_EFFECT),
    Flag("C", "verification_cache", "", NO_EFFECT),
    Flag("Z", "tensor_vect", "0", "vectorised channels", supported=False),
    Flag("L", "vector_length", "1", "vectorised channels", supported=False),
    Flag("U", "in_cast_type", "-1", "a cast of the input", supported=False),
    Flag("R", "wei_cast_type", "-1", "a cast of the weights", supported=False),
    Flag("T", "out_cast_type", "-1", "a cast of the output", supported=False),
    Flag("o", "dump_output", "0", "writing buffers to files", supported=False),
    Flag("d", "in_data", "", "the input from a file", supported=False),
    Flag("e", "weights", "", "the weights from a file", supported=False),
    Flag("a", "in_bias", "", "the bias from a file", supported=False),
    Flag("D", "dout_data", "", "the gradient from a file", supported=False),
)


def read_geometry(values: Values, transposed: bool) -> Geometry:
    letters = "dhw"[3 - values.integer("spatial_dim", 2, 3) :]

    def axes(name: str, least: int) -> Shape:
        return tuple(values.integer(f"{name}_{letter}", least) for letter in letters)

    n, c, k = (values.integer(name, 1) for name in ("batchsize", "in_channels", "out_channels"))
    groups = max(1, values.integer("group_count"))
    if transposed and values.logged:  # the log has the weights' second dimension
        k *= groups
    if c % groups or k % groups:
        hint = "; if the line is from a log, multiply -k by -g" if transposed and not c % groups else ""
        raise UsageError(f"{values.name('group_count')} {groups} must divide both -c {c} and -k {k}{hint}")
    sizes, taps, padding = axes("in", 1), axes("fil", 1), axes("pad", 0)
    stride, dilation = axes("conv_stride", 1), axes("dilation", 1)
    if not transposed and (max(dilation) == 1 or max(taps) == 1):
        if values.text("pad_mode") == "valid":
            padding = (0,) * len(letters)
        elif values.text("pad_mode") == "same":  # MIOpen's rule, which drops an odd element
            padding = tuple(max(r - (h % s or s), 0) // 2 for r, h, s in zip(taps, sizes, stride, strict=True))
    weight = (c, k // groups, *taps) if transposed else (k, c // groups, *taps)
    output_padding = axes("trans_output_pad", 0) if transposed else 0
    if transposed and values.logged and max(stride) > 1 and "trans_output_pad_h" not in values.given:
        values.notes.append("MIOpen does not log a transposed convolution's output padding; it is taken as 0")
    return geometry((n, c, *sizes), weight, None, stride, padding, dilation, transposed, output_padding, groups)


def read_tensor(values: Values, flag: str, shape: Shape, dtype: torch.dtype) -> TensorSpec:
    dims = "NCHW" if len(shape) == 4 else "NCDHW"
    layouts = ("NCHW", "NHWC", "CHWN") if len(shape) == 4 else ("NCDHW", "NDHWC")
    layout = values.choice(flag, layouts) if values.text(flag) else dims
    return TensorSpec(shape, dense_strides(shape, [dims.index(letter) for letter in layout]), dtype)


def _timing(title: str, name: str, layer: Geometry, problem: ConvProblem, seconds: float) -> list[str]:
    """The timing lines. The columns are in MIOpen's order, even where that contradicts its header."""
    n, c = (layer.y if layer.transposed else layer.x)[:2]
    k, sizes, taps = layer.output[1], layer.output[2:], layer.w[2:]
    shape = (n, c, *taps, k, *sizes) if name == "bwdd" else (n, c, *sizes, *taps, k)
    read = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in problem.inputs)
    written = problem.outputs[0].numel * problem.dtype.itemsize
    rates = f"{problem.flops / seconds / 1e9:.0f}, {(read + written) / seconds / 1e9:.0f}, {seconds * 1e3:f}"
    columns = "ho, wo, x, y" if len(taps) == 2 else "do, ho, wo, z, y, x"
    numbers = ", ".join(map(str, (*shape, problem.flops, read, written)))
    fused_bias = ["GPU Kernel Time Forward Conv. Bias Elapsed: 0.000000 ms (fused)"] if problem.bias else []
    return [
        time_line(title, seconds),
        f"stats: name, n, c, {columns}, k, flopCnt, bytesRead, bytesWritten, GFLOPs, GB/s, timeMs",
        f"stats: {name}-conv{join(taps)}u{layer.stride[-2]}, {numbers}, {rates}",
        *fused_bias,
    ]


def _jobs(dtype: torch.dtype, values: Values) -> list[Job]:
    layer = read_geometry(values, transposed=values.choice("mode", ("conv", "trans")) == "trans")
    mask = values.integer("forw", 0, 7) or 7
    x_flag, y_flag = ("out_layout", "in_layout") if layer.transposed else ("in_layout", "out_layout")
    tensors = ((x_flag, layer.x), ("fil_layout", layer.w), (y_flag, layer.y))
    x, w, y = (read_tensor(values, flag, shape, dtype) for flag, shape in tensors)
    tf32 = values.integer("math_type", 0, 1) == 0 and dtype == torch.float32
    forward, backward = (BACKWARD_DATA, FORWARD) if layer.transposed else (FORWARD, BACKWARD_DATA)
    windows = layer.stride, layer.padding, layer.dilation
    has_bias = bool(values.text("bias") and values.integer("bias"))
    bias = TensorSpec.dense(layer.output[1:2], dtype) if has_bias else None
    directions = (
        (1, forward, bias, "Forward Conv.", "Forward Convolution", "fwd"),
        (2, backward, None, "Backward Data Conv.", "Backward Convolution Data", "bwdd"),
        (4, BACKWARD_WEIGHTS, None, "Backward Weights Conv.", "Backward Convolution Weights", "bwdw"),
    )
    jobs = []
    for bit, direction, added, timing, verdict, name in directions:
        if mask & bit:
            problem = ConvProblem(direction, x, w, y, *windows, layer.groups, added, tf32)
            jobs.append(Job(problem, timing, verdict, functools.partial(_timing, timing, name, layer, problem)))
    if has_bias and mask & 6:
        output = x if layer.transposed else y
        job = Job.plain(BiasProblem(output), "Backward Bias Conv.", "Backward Convolution Bias")
        jobs.append(replace(job, is_auxiliary=True))
    return jobs


BASES = in_each_type("conv", FLAGS, _jobs)
