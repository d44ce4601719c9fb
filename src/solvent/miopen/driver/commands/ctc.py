"""The driver's `ctc` command."""

from __future__ import annotations

from dataclasses import replace

import torch

from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.errors import UsageError
from solvent.miopen.driver.command import Job, in_each_type
from solvent.miopen.driver.flags import NO_EFFECT, Flag, Values, with_shared
from solvent.ops.ctc.problem import BOTH, CtcProblem

_FLAGS = with_shared(
    Flag("F", "forw", "1", "0 or 1; either runs the loss and its gradient"),
    Flag("n", "batchsize", "4", "the batch"),
    Flag("k", "input_len", "20", "each sample's frames; a short list repeats its last entry"),
    Flag("l", "label_len", "5", "each sample's labels; a short list repeats its last entry"),
    Flag("c", "num_class", "9", "classes, not counting the blank"),
    Flag("b", "blank_label_id", "0", "the blank's class; one out of range stands for the nearest"),
    Flag("m", "apply_softmax_layer", "1", "1 takes logits, 0 log-probabilities"),
    Flag("a", "ctcalgo", "0", "0, the deterministic algorithm"),
    Flag("v", "verify_path", "1", NO_EFFECT),
    Flag("o", "dump_output", "0", "writing tensors to files", supported=False),
)


def _lengths(values: Values, long: str, batch: int, count: int) -> Shape:
    """The lengths of the first `count` samples."""
    if len(lengths := values.numbers(long)) > batch:
        raise UsageError(f"{values.name(long)} has {len(lengths)} lengths, but {values.name('batchsize')} is {batch}")
    return lengths + lengths[-1:] * (count - len(lengths))


def _jobs(dtype: torch.dtype, values: Values) -> list[Job]:
    values.switch("forw")
    values.integer("ctcalgo", 0, 0)
    batch, classes = values.integer("batchsize", 1), values.integer("num_class", 1) + 1
    listed = max(len(values.numbers(long)) for long in ("input_len", "label_len"))
    frames, labels = (_lengths(values, long, batch, listed) for long in ("input_len", "label_len"))
    if min(frames) < 1:
        raise UsageError(f"{values.name('input_len')} must be positive")
    for count, length in zip(frames, labels, strict=True):
        if length > count:
            raise UsageError(f"{values.name('label_len')} has {length} labels for a sample of only {count} frames")
    problem = CtcProblem(
        BOTH,
        TensorSpec.dense((max(frames), batch, classes), dtype),
        (max(1, sum(labels) + labels[-1] * (batch - listed)),),
        longest=max(labels),
        blank=min(max(values.integer("blank_label_id"), 0), classes - 1),
        logits=values.switch("apply_softmax_layer"),
        label_type=torch.int32,
        length_type=torch.int32,
    )
    passed = "\n".join(f"CTC {result} Verifies on CPU and GPU" for result in ("loss", "gradient"))
    return [replace(Job.plain(problem, "Forward Conv.", "CTC loss"), passed=passed)]  # MIOpen's name for its time


BASES = in_each_type("ctc", _FLAGS, _jobs)
