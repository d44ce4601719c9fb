"""The kernels of CTC that run over the classes: `log_softmax`'s normalizers, and the gradient.

A program takes some frames of one sample. A class's posterior is the sum over the labels of that class, which is a GEMM
of [frames, labels] posteriors by a [labels, classes] matrix of zeros and ones. So the sum has a fixed order, and needs
no atomics. All warps do the same work, and the only shared memory is the compiler's, for that GEMM's operands.
"""

from __future__ import annotations

from solvent.ops.ctc.solvers import extended
from solvent.ops.ctc.solvers.recurrence import Sizes, Strides, mean_divisor, sample_of
from solvent.runtime.indexing import program_index
from solvent.runtime.language import jit, tl


@jit
def _offsets(t: tl.tensor, n: tl.tensor, classes: tl.tensor, strides: Strides) -> tl.tensor:
    return n * strides.sample + t[:, None] * strides.frame + classes[None, :] * strides.label


@jit
def ctc_normalizers(
    x: tl.tensor,
    input_lengths: tl.tensor,
    normalizers: tl.tensor,
    sizes: Sizes,
    strides: Strides,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> None:
    """Each frame's largest logit, and the logarithm of the sum of exp(logit - largest). Their sum would lose digits."""
    ACC: tl.constexpr = normalizers.dtype.element_ty
    n, first = program_index(INDEX_64) % sizes.batch, program_index(INDEX_64) // sizes.batch * ROWS
    t, frames = first + tl.arange(0, ROWS), tl.minimum(tl.load(input_lengths + n), sizes.frames)
    peaks, sums = tl.full((ROWS, COLUMNS), float("-inf"), ACC), tl.zeros((ROWS, COLUMNS), ACC)
    for lowest in range(0, tl.where(first < frames, sizes.classes, 0), COLUMNS):
        classes = lowest + tl.arange(0, COLUMNS)
        mask = (t < frames)[:, None] & (classes < sizes.classes)[None, :]
        logits = tl.load(x + _offsets(t, n, classes, strides), mask, float("-inf")).to(ACC)
        smaller = tl.where(logits == float("-inf"), 0, tl.exp(-tl.abs(logits - peaks)))
        sums = tl.where(logits > peaks, sums * smaller + 1, sums + smaller)
        peaks = tl.where(logits > peaks, logits, peaks)
    peak = tl.max(peaks, 1)
    log_sum = tl.log(tl.sum(sums * tl.exp(peaks - peak[:, None]), 1))
    extended.store(normalizers, n * sizes.frames + t, (peak, log_sum), t < sizes.frames)


@jit
def _write(
    x: tl.tensor,
    dx: tl.tensor,
    rows: tl.tuple,
    classes: tl.tensor,
    is_wanted: tl.tensor,
    posterior: tl.tensor,
    strides: Strides,
    dx_strides: Strides,
) -> None:
    """Stores the gradient of some classes."""
    t, n, is_live, exists, peak, log_sum, scale = rows
    scores = tl.load(x + _offsets(t, n, classes, strides), is_live[:, None] & is_wanted[None, :], 0).to(scale.dtype)
    probability = tl.exp(scores - peak[:, None] - log_sum[:, None])
    gradient = (probability - tl.where(scores == float("-inf"), 0, posterior)) * scale
    gradient = tl.where(is_live[:, None], gradient, 0).to(dx.dtype.element_ty)
    tl.store(dx + _offsets(t, n, classes, dx_strides), gradient, exists[:, None] & is_wanted[None, :])


@jit
def ctc_gradient(
    x: tl.tensor,
    normalizers: tl.tensor,
    targets: tl.tensor,
    target_lengths: tl.tensor,
    samples: tl.tensor,
    posteriors: tl.tensor,
    likelihoods: tl.tensor,
    dloss: tl.tensor,
    dx: tl.tensor,
    sizes: Sizes,
    strides: Strides,
    dx_strides: Strides,
    span: tl.tensor,
    REDUCTION: tl.constexpr,
    ZERO_INFINITY: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LABELS: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> None:
    """A program writes `span` classes as if no label had them, and then those that a label or the blank has again."""
    ACC: tl.constexpr = posteriors.dtype.element_ty
    index, spans = program_index(INDEX_64), tl.cdiv(sizes.classes, span)
    low, n, first = index % spans * span, index // spans % sizes.batch, index // spans // sizes.batch * ROWS
    high, t = tl.minimum(low + span, sizes.classes), first + tl.arange(0, ROWS)
    frames, length, start, column = sample_of(samples, n, sizes)
    exponent = extended.load(likelihoods, n)[1]
    scale = tl.full((), 1, ACC) if dloss is None else tl.load(dloss + n if REDUCTION == "none" else dloss).to(ACC)
    if REDUCTION == "mean":
        scale /= mean_divisor(target_lengths, n, sizes.batch, ACC)
    scale = tl.where(tl.abs(exponent) < float("inf"), scale, float("nan"))
    if ZERO_INFINITY:
        frames = tl.where(exponent == float("-inf"), 0, frames)
    is_live = t < frames
    if normalizers is None:
        peak, log_sum = tl.zeros((ROWS,), ACC), tl.zeros((ROWS,), ACC)
    else:
        peak, log_sum = extended.load(normalizers, n * sizes.frames + t, is_live)
    rows = t, n, is_live, t < sizes.frames, peak, log_sum, scale
    for lowest in range(low, high, COLUMNS):
        classes = lowest + tl.arange(0, COLUMNS)
        _write(x, dx, rows, classes, classes < high, 0.0, strides, dx_strides)
    if first < frames:
        tl.debug_barrier()
        # The GEMM's columns are the program's classes, or the sample's labels if those are fewer.
        by_class, lane = high - low <= length, tl.arange(0, LABELS)
        in_labels = tl.zeros((ROWS, LABELS), ACC)
        for lowest in range(0, tl.minimum(high - low, length), LABELS):
            own = tl.load(targets + start + lowest + lane, lowest + lane < length, -1).to(n.dtype)
            keys, sums = tl.where(by_class, low + lowest + lane, own), tl.zeros((ROWS, LABELS), ACC)
            in_labels = tl.zeros((ROWS, LABELS), ACC)
            for j in range(0, length, LABELS):
                labels = tl.load(targets + start + j + lane, j + lane < length, sizes.blank).to(n.dtype)
                cells = t[:, None] * sizes.columns + column + j + lane[None, :]
                shares = tl.load(posteriors + 2 * cells, is_live[:, None] & (labels != sizes.blank)[None, :], 0)
                matches = (labels[:, None] == keys[None, :]).to(ACC)
                sums = tl.dot(shares, matches, sums, input_precision="ieee", out_dtype=ACC)
                in_labels += shares
            _write(x, dx, rows, keys, (keys >= low) & (keys < high) & (keys != sizes.blank), sums, strides, dx_strides)
        blank = sizes.blank + tl.arange(0, 1)
        rest = tl.maximum(1 - tl.sum(in_labels, 1), 0)[:, None]
        _write(x, dx, rows, blank, (blank >= low) & (blank < high), rest, strides, dx_strides)
