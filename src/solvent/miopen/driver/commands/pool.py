"""The driver's `pool` commands."""

from __future__ import annotations

from dataclasses import replace

import torch

from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.errors import UsageError
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.miopen.driver import tensors
from solvent.miopen.driver.command import Job, in_each_type
from solvent.miopen.driver.flags import NO_EFFECT, Flag, Values, per_axis, with_shared
from solvent.miopen.driver.passes import Wording, direction_flag
from solvent.ops.pool.problem import MAX_NUMBERED, PoolProblem

_INDEX_TYPES = [f"miopenIndexUint{bits}" for bits in (8, 16, 32, 64)]
_WINDOWS = (
    *per_axis("Zyx", "win", "3", "window"),
    *per_axis("svu", "pool_stride", "1", "stride"),
    *per_axis("opq", "pad", "0", "padding"),
    Flag("z", "pad_mode", "default", "default, same or valid"),
    Flag("", "ceil", "0", "1 rounds the output's size up"),
    Flag("", "dilation", "1", "of a maximum's window: one number, or one for each axis joined by x"),
)
_FLAGS = with_shared(
    direction_flag(0),
    Flag("W", "input", "100x3x32x32,NCHW", f"x: 3 to 5 {tensors.TENSOR}", older="in_w"),
    Flag("O", "output", "", "y, which must be packed in x's layout"),
    Flag("D", "dinput", "", "dx, likewise", older="in_d"),
    Flag("H", "doutput", "", "dy, if it is not laid out as y", older="in_h"),
    Flag("m", "mode", "max", "max, avg, or avg_in, which counts the padding"),
    *_WINDOWS,
    Flag("", "adaptive", "", "the output's sizes, to which the windows adapt"),
    Flag("M", "index_position", "0", "a maximum's index counts through 0 the window, 1 the image; always 1 in 3D"),
    Flag("", "indices", "0", "1 writes a maximum's indices with -F 1 too"),
    Flag("I", "index_type", _INDEX_TYPES[0], "accepted: an index has 8 bits with -M 0, and 64 with -M 1"),
    Flag("d", "spatial_dim", "2", "older drivers' 2 or 3"),
    Flag("n", "batchsize", "100", "older drivers' batch size"),
    Flag("c", "in_channels", "3", "older drivers' channels"),
    *(flag._replace(short="") for flag in per_axis("DHW", "in", "32", "older drivers' size")),
    Flag("r", "pad_val", "0", NO_EFFECT),
    Flag("P", "print", "1", NO_EFFECT),
    Flag("j", "in_data", "", "the input from a file", supported=False),
    Flag("k", "out_data", "", "the gradient from a file", supported=False),
    Flag("l", "dump_root", "", "writing buffers to files", supported=False),
)
_WORDING = Wording("{} Pooling", "Verifies on CPU and GPU ({error})")


def _input(values: Values, dtype: torch.dtype) -> TensorSpec:
    rank = values.integer("spatial_dim", 2, 3)
    if tensors.has_older_sizes(values) or ("spatial_dim" in values.given and "input" not in values.given):
        names = ("batchsize", "in_channels", *("in_d", "in_h", "in_w")[-rank:])
        return TensorSpec.dense([values.integer(name, 1) for name in names], dtype)
    x = tensors.from_text(values, "input", dtype)
    if not 3 <= len(x.shape) <= 5:
        raise UsageError(f"{values.name('input')} must have 3 to 5 lengths, not {len(x.shape)}")
    if "spatial_dim" in values.given and len(x.shape) != rank + 2:
        raise UsageError(f"{values.name('spatial_dim')} {rank} contradicts the {len(x.shape)} lengths of --input")
    return x


def _windowed(values: Values, x: TensorSpec, mode: str) -> PoolProblem:
    sizes = x.shape[2:]

    def axes(name: str, least: int) -> Shape:
        return tuple(values.integer(f"{name}_{letter}", least) for letter in "dhw"[-len(sizes) :])

    kernel, stride, padding = axes("win", 1), axes("pool_stride", 1), axes("pad", 0)
    pad_mode, ceil = values.choice("pad_mode", ("default", "same", "valid")), values.switch("ceil")
    if ceil and pad_mode != "default":
        raise UsageError(f"--ceil and {values.name('pad_mode')} {pad_mode} both set the output's size; use one")
    if pad_mode == "valid":
        padding = (0,) * len(sizes)
    elif pad_mode == "same":  # an odd element of padding goes at the end, where only the ceiling mode can put it
        totals = [max(r - (h % s or s), 0) for r, h, s in zip(kernel, sizes, stride, strict=True)]
        padding, ceil = tuple(total // 2 for total in totals), any(total % 2 for total in totals)
    problem = PoolProblem(FORWARD, x, mode[:3], kernel, stride, padding, values.numbers("dilation"), ceil=ceil)
    if pad_mode == "same" and problem.y.shape[2:] != tuple(-(-h // s) for h, s in zip(sizes, stride, strict=True)):
        raise UsageError(f"{values.name('pad_mode')} same supports no dilation, and no even window with a stride of 1")
    if mode != "avg_in":
        return problem
    # The ceiling mode does not count what hangs over the end, but here that is padding.
    return (
        replace(problem, divisor=problem.taps) if ceil and pad_mode == "same" else replace(problem, count_padding=True)
    )


def _plain(values: Values, x: TensorSpec) -> PoolProblem:
    mode = values.choice("mode", ("max", "avg", "avg_in"))
    if not values.text("adaptive"):
        return _windowed(values, x, mode)
    for flag in _WINDOWS:
        if flag.long in values.given:
            raise UsageError(f"--adaptive chooses the windows, so it takes no {values.name(flag.long)}")
    return PoolProblem(FORWARD, x, mode[:3], output=values.numbers("adaptive"))


def _with_indices(values: Values, plain: PoolProblem) -> PoolProblem:
    if plain.mode != "max":
        return plain
    by_window = not values.switch("index_position") and len(plain.x.shape) < 5 and not plain.output
    if by_window and plain.taps > MAX_NUMBERED:
        raise UsageError(f"{values.name('index_position')} 0 numbers at most {MAX_NUMBERED} places; use -M 1")
    return replace(plain, indices="window" if by_window else "image")


def _check_output(values: Values, long: str, spec: TensorSpec) -> None:
    if values.text(long) and tensors.from_text(values, long, spec.dtype) != spec:
        raise UsageError(f"{values.name(long)} must be {spec}: a result is packed, and has the layout of x")


def _jobs(dtype: torch.dtype, values: Values) -> list[Job]:
    problem, which = _plain(values, _input(values, dtype)), values.integer("forw", 0, 2)
    values.choice("index_type", _INDEX_TYPES)
    values.switch("index_position")
    if values.switch("indices") or which != 1:  # as in MIOpen, only for the backward pass
        problem = _with_indices(values, problem)
    _check_output(values, "output", problem.y)
    problems = [problem] if which != 2 else []
    if which != 1:
        dy = tensors.from_text(values, "doutput", dtype) if values.text("doutput") else None
        problems.append(replace(problem, direction=BACKWARD, dy=dy))
        _check_output(values, "dinput", problems[-1].x)
    return [_WORDING.job(each, {}) for each in problems]


BASES = in_each_type("pool", _FLAGS, _jobs)
