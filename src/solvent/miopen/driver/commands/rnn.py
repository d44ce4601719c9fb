"""The driver's `rnn` and `rnn_seq` commands."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.miopen.driver.command import Job, in_each_type
from solvent.miopen.driver.flags import NO_EFFECT, Flag, Values, with_shared
from solvent.ops.rnn.problem import BACKWARD, FORWARD, GATES, MAX_LAYERS, WEIGHTS, RnnProblem

_COMMON = (
    Flag("F", "forw", "0", "the sum of 1 for forward, 2 for backward data and 4 for backward weights; 0 for all"),
    Flag("m", "mode", "tanh", ", ".join(GATES)),
    Flag("H", "hid_h", "32", "the hidden size"),
    Flag("l", "num_layer", "1", "layers"),
    Flag("r", "bidirection", "0", "1 for both directions"),
    Flag("b", "bias", "0", "1 adds biases"),
    Flag("p", "inputmode", "0", "1 adds the input to every gate of the first layer as it is; -W must equal -H"),
    Flag("c", "fwdtype", "0", "1 for inference, which has only the forward pass"),
    Flag("U", "use_dropout", "0", "1 is accepted, but dropout is a problem of its own"),
    Flag("P", "dropout", "0.0", "see -U"),
    Flag("L", "seed_low", "0", NO_EFFECT),
    Flag("M", "seed_high", "0", NO_EFFECT),
    Flag("a", "rnnalgo", "0", NO_EFFECT),
    Flag("f", "datatype", "1", NO_EFFECT),
    Flag("o", "dump_output", "0", "writing tensors to files", supported=False),
    Flag("", "math_type", "1", "0 allows TF32, 1 is strict fp32"),
)
_BY_STEP = (
    Flag("n", "batchsize", "4", "the batch at each step, which must not grow; a short list repeats its last entry"),
    Flag("k", "seq_len", "1", "time steps"),
    Flag("W", "in_h", "32", "the input size"),
    Flag("q", "use_padding", "0", "1 is accepted, but sequences of different lengths are always packed"),
)
_BY_SAMPLE = (
    Flag("n", "batch_size", "4", "the batch"),
    Flag("k", "seq_len", "10", "the most time steps"),
    Flag("W", "in_vec", "32", "the input size"),
    Flag("K", "seq_len_array", "", "each sample's length; a short list repeats its last entry"),
    Flag("I", "io_layout", "1", "1 packed, 2 or 3 padded; the padded ones take lengths in any order, and run packed"),
)
_PASSES = {
    FORWARD: ("Forward RNN", "Forward RNN", "final hidden", "final cell"),
    BACKWARD: ("Backward Data RNN", "Backward RNN Data", "initial hidden state", "inital cell state"),
    WEIGHTS: ("Backward Weights RNN", "Backward RNN Weights"),
}
"""MIOpen's names, as it spells them: for the timing, and then for each result. Only an LSTM has a cell state."""
_Sizes = tuple[int, int, int]
"""The steps, the batch and the rows."""


def _sizes_by_step(values: Values) -> _Sizes:
    values.switch("use_padding")
    steps = values.integer("seq_len", 1)
    batches = values.numbers("batchsize")[:steps]
    if not batches[-1] or list(batches) != sorted(batches, reverse=True):
        raise UsageError(f"{values.name('batchsize')} must be positive, and must not grow from one step to the next")
    return steps, batches[0], sum(batches) + batches[-1] * (steps - len(batches))


def _sizes_by_sample(values: Values) -> _Sizes:
    batch, most, name = values.integer("batch_size", 1), values.integer("seq_len", 1), values.name("seq_len_array")
    lengths = values.numbers("seq_len_array") if values.text("seq_len_array") else (most,)
    if len(lengths) > batch:
        raise UsageError(f"{name} has {len(lengths)} lengths, but {values.name('batch_size')} is {batch}")
    if not 1 <= min(lengths) <= max(lengths) <= most:
        raise UsageError(f"{name} must hold lengths from 1 to {values.name('seq_len')}, which is {most}")
    if values.integer("io_layout", 1, 3) == 1 and list(lengths) != sorted(lengths, reverse=True):
        raise UsageError(f"{name} must not grow from one sample to the next, unless -I is 2 or 3")
    return max(lengths), batch, sum(lengths) + lengths[-1] * (batch - len(lengths))


def _job(problem: RnnProblem) -> Job:
    timing_name, *results = _PASSES[problem.direction][: 4 if problem.cell == "lstm" else 3]

    def timing(seconds: float) -> list[str]:
        return [f"{timing_name} time results:", f"GPU Kernel Time Elapsed: {seconds * 1e3:f} ms"]

    passed = "\n".join(f"{result} Verifies on CPU and GPU" for result in results)
    return Job(problem, timing_name, results[0], timing, passed, wall_timing="Wall-clock Time Elapsed: {elapsed}")


def _jobs(sizes: Callable[[Values], _Sizes], input_flag: str, dtype: torch.dtype, values: Values) -> list[Job]:
    (steps, batch, rows), inputs, hidden = sizes(values), values.integer(input_flag, 1), values.integer("hid_h", 1)
    if (skips_input := values.switch("inputmode")) and inputs != hidden:
        raise UsageError(f"{values.name('inputmode')} 1 needs -W equal to -H, not {inputs} and {hidden}")
    is_packed, layers = rows < steps * batch, values.integer("num_layer", 1, MAX_LAYERS)
    if values.bounded("dropout", 0, 1) and values.switch("use_dropout") and layers > 1:
        values.notes.append("the dropout between layers is left out; the base dropout times it")
    problem = RnnProblem(
        FORWARD,
        TensorSpec.dense((rows, inputs) if is_packed else (steps, batch, inputs), dtype),
        values.choice("mode", list(GATES)),
        hidden,
        layers=layers,
        packed_steps=steps * is_packed,
        packed_batch=batch * is_packed,
        bidirectional=values.switch("bidirection"),
        bias=values.switch("bias"),
        skips_input=skips_input,
        miopen_order=True,
        tf32=not values.switch("math_type") and dtype == torch.float32,
    )
    mask = values.integer("forw", 0, 7) or 7
    if values.switch("fwdtype") and not (mask := mask & 1):
        raise UsageError(f"{values.name('fwdtype')} 1 is inference, which has no backward pass")
    return [_job(replace(problem, direction=direction)) for bit, direction in enumerate(_PASSES) if mask >> bit & 1]


BASES = {
    **in_each_type("rnn", with_shared(*_BY_STEP, *_COMMON), functools.partial(_jobs, _sizes_by_step, "in_h")),
    **in_each_type("rnn_seq", with_shared(*_BY_SAMPLE, *_COMMON), functools.partial(_jobs, _sizes_by_sample, "in_vec")),
}
