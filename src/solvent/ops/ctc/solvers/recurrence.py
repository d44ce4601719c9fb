"""The kernels of CTC's two recurrences, which run at once and meet in the middle of a sample's frames.

A program runs one side of one sample. Side 0 starts at the first frame. Side 1 starts at the last, with the labels
reversed, which makes it the same recurrence. After half of the frames each, `ctc_meet` joins them to the likelihood.
For the gradient both then go on through the other half, and multiply their states by those that the other side has left
there. That gives the labels' posteriors.

Lane j keeps label j and the blank before it in registers, and needs only the label of lane j - 1. All warps do the same
work, and the only shared memory is the compiler's, for that exchange. Scores are gathered some frames ahead. A target
with more labels than lanes runs in several passes, each of which leaves its last lane's states to the next.

A program runs its passes in turn, or each pass has its own program. A half is then cut into segments of time, and
takes several launches: launch w runs segment w - p of pass p. So no program waits for another.

Only the first launch reads the caller's lengths as bounds. It checks them and the labels, and writes the table
`samples` for the later ones.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.ops.ctc.solvers import extended
from solvent.runtime.indexing import program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer


class Sizes(NamedTuple):
    frames: Integer
    batch: Integer
    classes: Integer
    blank: Integer
    length_limit: Integer
    width: Integer
    """The most labels that a sample can have and still be aligned."""
    row: Integer
    """The width of padded targets, or 0 for concatenated ones."""
    columns: Integer
    """The room for all samples' labels in one frame of `posteriors`."""


class Wave(NamedTuple):
    """What one launch runs of a half."""

    number: Integer
    segments: Integer
    steps: Integer
    """The length of a segment."""
    edge_rows: Integer
    """A side's rows in `edges`. Passes that run in turn reuse two."""
    passes_in_turn: Integer
    """The passes of one program: all, or one."""


class Strides(NamedTuple):
    frame: Integer
    sample: Integer
    label: Integer


@jit
def _place(n: tl.tensor, first: tl.tensor, sizes: Sizes) -> tl.tuple:
    """Where a sample's labels start in the targets, and in a frame of `posteriors`."""
    return first + n * sizes.row, tl.where(sizes.row > 0, n * sizes.width, first)


@jit
def sample_of(samples: tl.tensor, n: tl.tensor, sizes: Sizes) -> tl.tuple:
    """A checked sample's numbers of frames and labels, and the two results of `_place`."""
    start, column = _place(n, tl.load(samples + 3 * n + 2), sizes)
    return tl.load(samples + 3 * n), tl.load(samples + 3 * n + 1), start, column


@jit
def _checked(
    targets: tl.tensor,
    input_lengths: tl.tensor,
    target_lengths: tl.tensor,
    n: tl.tensor,
    sizes: Sizes,
    LANES: tl.constexpr,
) -> tl.tuple:
    """A sample's entries in `samples`, and the exponent of its first state.

    A sample that does not fit its tensors becomes an empty target that starts from NaN. One with more labels than
    frames becomes an empty target that starts from zero.
    """
    lane = tl.arange(0, LANES)
    frames, length = tl.load(input_lengths + n).to(tl.int64), tl.load(target_lengths + n).to(tl.int64)
    earlier = tl.zeros((LANES,), tl.int64)
    for other in range(0, tl.where(sizes.row > 0, 0, n), LANES):
        lengths = tl.load(target_lengths + other + lane, other + lane < n, 0).to(tl.int64)
        earlier += tl.minimum(tl.maximum(lengths, 0), sizes.columns + 1)
    first = tl.sum(earlier, 0)
    fits = (frames >= 0) & (frames <= sizes.frames) & (length >= 0) & (length <= sizes.length_limit)
    fits &= (sizes.row > 0) | (length <= sizes.columns - first)
    length, first = tl.where(fits, length, 0).to(n.dtype), tl.minimum(first, sizes.columns).to(n.dtype)
    strays = tl.zeros((LANES,), tl.int32)
    for j in range(0, length, LANES):
        labels = tl.load(targets + _place(n, first, sizes)[0] + j + lane, j + lane < length, 0)
        strays |= ((labels < 0) | (labels >= sizes.classes)).to(tl.int32)
    fits &= tl.max(strays, 0) == 0
    exponent = tl.where(fits, tl.where(length > frames, float("-inf"), 0.0), float("nan"))
    return tl.where(fits, frames, sizes.frames).to(n.dtype), tl.where(exponent == 0, length, 0), first, exponent


@jit
def _arriving(blank: tl.tuple, label: tl.tuple, before: tl.tuple, skips: tl.tensor) -> tl.tuple:
    """What reaches a lane's blank and label from the frame before. A label `skips` the blank unless it is a repeat."""
    to_blank = extended.plus(blank, before)
    return to_blank, extended.plus(label, extended.either(skips, to_blank, blank))


@jit
def _middle(n: tl.tensor, side: tl.tensor, column: tl.tensor, sizes: Sizes) -> tl.tensor:
    """Where a side's blanks start in `middles`. Each is followed by its label."""
    return 2 * (side * (sizes.columns + sizes.batch) + column + n)


@jit
def _fetch(
    x: tl.tensor,
    normalizers: tl.tensor,
    others: tl.tensor,
    edges: tl.tensor,
    offsets: tl.tuple,
    walk: tl.tuple,
    step: tl.tensor,
    AHEAD: tl.constexpr,
) -> tl.tuple:
    """All that the next steps read from memory, flat: eight values for each step, of which absent ones are dummies.

    Masks would cost more than the loads. So steps past the end read the last step's values, and idle lanes another's.
    """
    label_at, blank_at, frame_stride, normalizer_at, cell, columns, edge_at = offsets
    origin, direction, steps = walk
    found: tl.tuple = ()
    for ahead in tl.static_range(AHEAD):
        nearest = tl.minimum(step + ahead, steps - 1)
        t = origin + direction * nearest
        label, blank = tl.load(x + (t * frame_stride + label_at)), tl.load(x + (t * frame_stride + blank_at))
        normalizer = (blank, blank) if normalizers is None else extended.load(normalizers, normalizer_at + t)
        other = (blank, blank) if others is None else extended.load(others, t * columns + cell)
        edge = (blank, blank) if edges is None else extended.load(edges, edge_at + nearest)
        found += (label, blank, normalizer[0], normalizer[1], other[0], other[1], edge[0], edge[1])
    return found


@jit
def _advance(
    x: tl.tensor,
    normalizers: tl.tensor,
    posteriors: tl.tensor,
    edges: tl.tensor,
    states: tl.tuple,
    labels: tl.tuple,
    offsets: tl.tuple,
    walk: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    inverse: tl.tuple,
    AHEAD: tl.constexpr,
) -> tl.tuple:
    """Runs the steps from `first` to `last`, a multiple of `AHEAD`. The second half has the likelihood's `inverse`."""
    blank, label = states
    is_label, skips, has_edge, next_edge_at = labels
    _, _, _, _, cell, columns, _ = offsets
    origin, direction, _ = walk
    ACC: tl.constexpr = blank[0].dtype
    LANES: tl.constexpr = is_label.shape[0]
    lane = tl.arange(0, LANES)
    if first < last:
        coming = _fetch(x, normalizers, None if inverse is None else posteriors, edges, offsets, walk, first, AHEAD)
        for step in range(first, last, AHEAD):
            read = coming
            coming = _fetch(
                x, normalizers, None if inverse is None else posteriors, edges, offsets, walk, step + AHEAD, AHEAD
            )
            for u in tl.static_range(AHEAD):
                label_score, blank_score = read[8 * u].to(ACC), read[8 * u + 1].to(ACC)
                if normalizers is not None:
                    label_score = label_score - read[8 * u + 2] - read[8 * u + 3]
                    blank_score = blank_score - read[8 * u + 2] - read[8 * u + 3]
                before = extended.gathered(label, tl.maximum(lane - 1, 0))
                before = before[0], tl.where(lane == 0, float("-inf"), before[1])
                if edges is not None:
                    before = extended.either(has_edge & (lane == 0), (read[8 * u + 6], read[8 * u + 7]), before)
                    extended.store(edges, next_edge_at + step + u + 0 * lane, label, lane == LANES - 1)
                to_blank, to_label = _arriving(blank, label, before, skips)
                blank = extended.times(to_blank, extended.from_log(blank_score))
                label = extended.times(to_label, extended.from_log(label_score))
                at = (origin + direction * (step + u)) * columns + cell
                if inverse is not None:
                    share = extended.times(extended.times(to_label, (read[8 * u + 4], read[8 * u + 5])), inverse)
                    tl.store(posteriors + 2 * at, tl.minimum(share[0] * tl.exp2(share[1]), 1), is_label)
                elif posteriors is not None:
                    extended.store(posteriors, at, label, is_label)
            blank, label = extended.normalized(blank), extended.normalized(label)
    return blank, label


@jit
def ctc_recur(
    x: tl.tensor,
    normalizers: tl.tensor,
    targets: tl.tensor,
    input_lengths: tl.tensor,
    target_lengths: tl.tensor,
    samples: tl.tensor,
    middles: tl.tensor,
    edges: tl.tensor,
    posteriors: tl.tensor,
    likelihoods: tl.tensor,
    sizes: Sizes,
    strides: Strides,
    wave: Wave,
    LANES: tl.constexpr,
    AHEAD: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> None:
    """Runs a wave of the first half, or with `likelihoods` of the second.

    The first half leaves its labels' states in `posteriors`, if given. The second puts the posteriors in their place.
    """
    IS_SECOND: tl.constexpr = likelihoods is not None
    index, lane = program_index(INDEX_64), tl.arange(0, LANES)
    side, n, first_pass = index % 2, index // 2 % sizes.batch, index // 2 // sizes.batch
    segment, exponent = wave.number - first_pass, 0.0
    if IS_SECOND:
        likelihood = extended.load(likelihoods, n)
        inverse = 1 / likelihood[0], -likelihood[1]
        frames, length, start, column = sample_of(samples, n, sizes)
    elif wave.number > 0:
        frames, length, start, column = sample_of(samples, n, sizes)
    else:
        frames, length, first, exponent = _checked(targets, input_lengths, target_lengths, n, sizes, LANES)
        start, column = _place(n, first, sizes)
        tl.store(samples + 3 * n, frames, side == 0)
        tl.store(samples + 3 * n + 1, length, side == 0)
        tl.store(samples + 3 * n + 2, first, side == 0)
    direction, half = 1 - 2 * side, (frames + side) // 2
    origin, steps = side * (frames - 1), half
    if IS_SECOND:
        origin, steps = origin + direction * half, frames - half
    begin, end = tl.minimum(segment * wave.steps, steps), tl.minimum((segment + 1) * wave.steps, steps)
    middle, room, grouped = _middle(n, side, column, sizes), sizes.frames // 2 + 1, end - (end - begin) % AHEAD
    passes = tl.minimum(first_pass + wave.passes_in_turn, length // LANES + 1)
    for each in range(first_pass, tl.where(segment < wave.segments, passes, 0)):
        j = each * LANES + lane
        is_label, place = j < length, side * (length - 1) + direction * j
        classes = tl.load(targets + start + place, is_label, 0).to(n.dtype)
        skips = classes != tl.load(targets + start + place - direction, is_label & (j > 0), -1)
        resumes = segment >= (0 if IS_SECOND else 1)
        blank = extended.load(middles, middle + 2 * j, resumes & (j <= length))
        label = extended.load(middles, middle + 2 * j + 1, resumes & is_label)
        blank = blank[0], tl.where(~resumes & (j == 0), exponent, blank[1])
        rows, sample_at = (2 * n + side) * wave.edge_rows, n * strides.sample
        edge_at, next_edge_at = (rows + each % wave.edge_rows) * room, (rows + (each + 1) % wave.edge_rows) * room
        label_at, blank_at = sample_at + classes * strides.label, sample_at + sizes.blank * strides.label
        cell = tl.where(is_label, column + place, 0)
        offsets = label_at, blank_at, strides.frame, n * sizes.frames, cell, sizes.columns, edge_at
        states, labels, walk = (blank, label), (is_label, skips, each > 0, next_edge_at), (origin, direction, steps)
        for part in tl.static_range(2):  # whole groups of steps, and then the rest one by one
            states = _advance(
                x,
                normalizers,
                posteriors,
                edges,
                states,
                labels,
                offsets,
                walk,
                grouped if part else begin,
                end if part else grouped,
                inverse if IS_SECOND else None,
                1 if part else AHEAD,
            )
        extended.store(middles, middle + 2 * j, states[0], j <= length)
        extended.store(middles, middle + 2 * j + 1, states[1], is_label)
        tl.debug_barrier()


@jit
def ctc_meet(
    targets: tl.tensor,
    samples: tl.tensor,
    middles: tl.tensor,
    likelihoods: tl.tensor,
    losses: tl.tensor,
    sizes: Sizes,
    ZERO_INFINITY: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> None:
    """A sample's likelihood: the sum over the states of what arrives from side 0, times what side 1 has there."""
    ACC: tl.constexpr = middles.dtype.element_ty
    n = program_index(INDEX_64)
    _, length, start, column = sample_of(samples, n, sizes)
    ours, theirs = _middle(n, 0, column, sizes), _middle(n, 1, column, sizes) + 2 * length
    paths = tl.full((BLOCK,), 1, ACC), tl.full((BLOCK,), float("-inf"), ACC)
    for lowest in range(0, length + 1, BLOCK):
        j = lowest + tl.arange(0, BLOCK)
        is_blank, is_label = j <= length, j < length
        skips = tl.load(targets + start + j, is_label, 0) != tl.load(targets + start + j - 1, is_label & (j > 0), -1)
        blank, label = (
            extended.load(middles, ours + 2 * j, is_blank),
            extended.load(middles, ours + 2 * j + 1, is_label),
        )
        before = extended.load(middles, ours + 2 * j - 1, is_blank & (j > 0))
        to_blank, to_label = _arriving(blank, label, before, skips)
        paths = extended.plus(paths, extended.times(to_blank, extended.load(middles, theirs - 2 * j, is_blank)))
        paths = extended.plus(paths, extended.times(to_label, extended.load(middles, theirs - 2 * j - 1, is_label)))
    likelihood = extended.normalized(extended.total(paths))
    if likelihoods is not None:
        extended.store(likelihoods, n, likelihood)
    if losses is not None:
        loss = 0 - extended.to_log(likelihood)
        if ZERO_INFINITY:
            loss = tl.where(loss == float("inf"), 0, loss)
        tl.store(losses + n, loss.to(losses.dtype.element_ty))


@jit
def mean_divisor(target_lengths: tl.tensor, n: tl.tensor, batch: tl.tensor, ACC: tl.constexpr) -> tl.tensor:
    """What the reduction `mean` divides a sample's loss by."""
    return tl.maximum(tl.load(target_lengths + n, n < batch, 1), 1).to(ACC) * batch


@jit
def ctc_reduce(
    losses: tl.tensor,
    target_lengths: tl.tensor,
    loss: tl.tensor,
    batch: tl.tensor,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sums = tl.zeros((BLOCK,), losses.dtype.element_ty)
    for first in range(0, batch, BLOCK):
        n = first + tl.arange(0, BLOCK)
        terms = tl.load(losses + n, n < batch, 0)
        sums += terms / mean_divisor(target_lengths, n, batch, sums.dtype) if MEAN else terms
    tl.store(loss, tl.sum(sums, 0).to(loss.dtype.element_ty))
