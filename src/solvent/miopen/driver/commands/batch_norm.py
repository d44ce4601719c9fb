"""The driver's `bnorm` commands."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch

from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.miopen.driver.activation_modes import fused_activation
from solvent.miopen.driver.command import SUFFIXES, Base, Job
from solvent.miopen.driver.flags import ALWAYS_ON, NO_EFFECT, Flag, Values, with_shared
from solvent.ops.batch_norm.problem import BACKWARD, FORWARD, INFERENCE, RELU, BatchNormProblem
from solvent.runtime.dtypes import acc_dtype

FLAGS = with_shared(
    Flag("F", "forw", "0", "1 training, 2 inference; 0 is training unless -b 1"),
    Flag("b", "back", "0", "1 backward"),
    Flag("n", "batchsize", "32", "batch size"),
    Flag("c", "in_channels", "3", "channels"),
    Flag("D", "in_d", "0", "depth; 0 for a 4D tensor"),
    Flag("H", "in_h", "32", "height"),
    Flag("W", "in_w", "32", "width"),
    Flag("m", "mode", "0", "0 per activation, 1 spatial"),
    Flag("M", "logged_mode", "0", "the mode, as ROCm 6.0 to 6.2 log it"),
    Flag("s", "save", "0", "1: training writes the mean and inverse deviation, and backward reads them"),
    Flag("r", "run", "0", "1: training updates the running statistics, and inference reads them"),
    Flag("L", "layout", "", "NCHW, NHWC, NCDHW or NDHWC; channels first if not given"),
    Flag("f", "activ_mode", "0", "a fused activation, by MIOpen's number or Solvent's name"),
    Flag("x", "activ_alpha", "1.0", "its alpha"),
    Flag("y", "activ_beta", "1.0", "its beta"),
    Flag("z", "activ_gamma", "1.0", NO_EFFECT),
    Flag("I", "inverse_variance", "0", "1: inference reads an inverse deviation"),
    Flag("", "residual", "0", "1 adds a residual before the activation"),
    Flag("", "frozen", "0", "1: backward for the running statistics"),
    Flag("A", "alpha", "1", "must be 1"),
    Flag("B", "beta", "0", "must be 0"),
    Flag("P", "printconv", "1", NO_EFFECT),
    Flag("Q", "ping_pong_buffers", "0", "separate old and new running statistics", supported=False),
    *ALWAYS_ON,
)


def _input(values: Values, dtype: torch.dtype) -> tuple[TensorSpec, bool]:
    """The tensor, and whether it is channels last."""
    n, c, h, w = (values.integer(name, 1) for name in ("batchsize", "in_channels", "in_h", "in_w"))
    depth = values.integer("in_d", 0)
    layouts = ("NCDHW", "NDHWC") if depth else ("NCHW", "NHWC")
    channels_last = bool(values.text("layout")) and values.choice("layout", layouts) == layouts[1]
    return TensorSpec.dense((n, c, depth, h, w) if depth else (n, c, h, w), dtype, channels_last), channels_last


def _is_swapped(values: Values, forward: int, back: bool, save: bool) -> bool:
    """Whether -s and -r are swapped, as in logs up to MIOpen 3.3. That shows when a line has only one of them."""
    if "inverse_variance" in values.given:  # only later releases log it
        return False
    if forward == 2 or (back and not forward):
        is_useless = save == (forward == 2)  # inference saves nothing, and backward has no running statistics
        if is_useless and not values.logged and "frozen" not in values.given:
            had, meant = ("-s", "-r") if save else ("-r", "-s")
            values.notes.append(f"{had} 1 has no effect here; in a log of MIOpen 3.3 or older it stands for {meant} 1")
        return is_useless and values.logged
    if values.logged and "layout" in values.given:
        values.notes.append("-s and -r are taken as written; MIOpen 3.3 logs each in place of the other")
    return values.logged and "layout" not in values.given


def _problem(dtype: torch.dtype, scale: torch.dtype, values: Values) -> BatchNormProblem:
    if (values.number("alpha"), values.number("beta")) != (1, 0):
        raise UsageError(f"{values.name('alpha')} must be 1 and {values.name('beta')} must be 0")
    names = ("back", "mode", "save", "run", "inverse_variance", "residual", "frozen")
    back, spatial, save, run, inverse, adds, frozen = map(values.switch, names)
    spatial |= values.switch("logged_mode")
    forward, (x, channels_last) = values.integer("forw", 0, 2), _input(values, dtype)
    if save != run and _is_swapped(values, forward, back, save):
        save, run = run, save
    if values.logged and dtype.itemsize == 2 and "layout" in values.given and "inverse_variance" not in values.given:
        kinds = "fp32" if scale == torch.float32 else "of the data's type"
        values.notes.append(f"scale and bias are taken as {kinds}; MIOpen 3.3 means the opposite by this base")
    activation = fused_activation(values)
    wide, residual = acc_dtype(dtype), x if adds else None
    plain = BatchNormProblem(FORWARD, x, channels_last, not spatial, scale, scale, None, False, activation, residual)
    if forward and back:
        values.notes.append(f"one run does one direction, so -b 1 is ignored beside -F {forward}")
    if forward == 2:  # with no statistics to read, it takes the batch's
        return (
            replace(plain, direction=INFERENCE, saved=inverse, running=None if inverse else wide)
            if run or inverse
            else plain
        )
    if forward or not back:
        return replace(plain, saved=save, running=wide if run else None)
    y = residual if activation == RELU else None
    bias, residual = (None, None) if y or not activation else (scale, residual)
    statistics = {"running": wide} if frozen else {"saved": save}
    return replace(plain, direction=BACKWARD, dy=x, y=y, bias=bias, residual=residual, **statistics)


def _timing(problem: BatchNormProblem, seconds: float) -> list[str]:
    least, mean, name = ("Backwards", "Backward", "b") if problem.direction == BACKWARD else ("Forward", "Forward", "f")
    read, written = (
        sum(spec.numel * spec.dtype.itemsize for spec in specs) for specs in (problem.inputs, problem.outputs)
    )
    return [
        f"GPU Kernel Min Time {least} Batch Normalization Elapsed: {seconds * 1e3:f} ms",
        f"GPU Kernel Avg Time {mean} Batch Normalization Elapsed: {seconds * 1e3:f} ms",
        f"stats: bnorm{name}, 0, {read}, {written}, 0, {(read + written) / seconds / 1e9:f}, {seconds * 1e3:f}",
    ]


def _jobs(dtype: torch.dtype, scale: torch.dtype, values: Values) -> list[Job]:
    problem = _problem(dtype, scale, values)
    timing, verdict = ("Backwards", "Backwards Prop") if problem.direction == BACKWARD else ("Forward", "Forward")
    passed = f"{verdict} Batch Norm Verifies on CPU and GPU."
    return [
        Job(
            problem,
            f"{timing} Batch Normalization",
            f"{verdict} Batch Norm",
            functools.partial(_timing, problem),
            passed,
        )
    ]


_TYPES = {suffix: (dtype, acc_dtype(dtype)) for suffix, dtype in SUFFIXES.items()}
_TYPES |= {f"{suffix}fp32": (SUFFIXES[suffix], SUFFIXES[suffix]) for suffix in ("fp16", "bfp16")}
BASES = {f"bnorm{suffix}": Base(FLAGS, functools.partial(_jobs, *types)) for suffix, types in _TYPES.items()}
