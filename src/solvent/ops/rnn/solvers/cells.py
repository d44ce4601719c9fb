"""The cells' element-wise work, as device functions. An element is one hidden unit of one sample.

Either pass has steps + 1 iterations. Each multiplies the rows of one step, `before`, by `w_hh`, and then writes the
rows that the next iteration multiplies, `after`. These exchanged rows are the hidden states in `fwd`, and the gradients
of the gates in `bwd`. The first `before` and the last `after` are empty. So a sample takes its initial state, and gives
its final one, in the same way as when it joins or leaves a packed sequence.

Between iterations, `state` holds an LSTM's cell state or a GRU's hidden state, or their gradient, without rounding.

A projection is a second cell, `linear`, whose one gate is its result. It takes over all that concerns h and y.
"""

# Triton's tuples are built up item by item.
# mypy: disable-error-code="assignment"

from __future__ import annotations

from typing import Any, NamedTuple

from solvent.activations.kernels import exact_tanh
from solvent.activations.kernels import fast_sigmoid as sigmoid
from solvent.kernels.rounding import rounded_for
from solvent.ops.rnn.problem import FORWARD, RnnProblem
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed


class Tensors(NamedTuple):
    """A kernel's tensors. In `bwd`, y and the states stand for their gradients, and the first states are the final."""

    offsets: Any
    saved: Any
    y: Any
    first_h: Any
    first_c: Any
    last_h: Any
    last_c: Any
    state: Any
    exchanged: Any
    dgates: Any
    """In a GRU, whose exchanged rows are `drecurrent`."""

    @classmethod
    def names(cls, problem: RnnProblem) -> Tensors:
        if problem.direction == FORWARD:
            return cls("offsets", "saved", "y", "h_0", "c_0", "h_n", "c_n", "state", "previous", None)
        states, dgates = ("dh_n", "dc_n", "dh_0", "dc_0", "state"), "dgates" if problem.cell == "gru" else None
        return cls("offsets", "saved", "dy", *states, problem.recurrent_gradient, dgates)


class Sizes(NamedTuple):
    steps: Any
    batch: Any
    rows: Any
    sides: Any

    @classmethod
    def of(cls, problem: RnnProblem) -> Sizes:
        return cls(problem.steps, problem.batch, problem.rows, problem.sides)


class Cell(NamedTuple):
    NAME: Any
    BACKWARD: Any
    GATES: Any
    BLOCKS: Any
    """The number of blocks in a row of `saved`."""
    MIOPEN_ORDER: Any

    @classmethod
    def of(cls, problem: RnnProblem) -> Cell:
        gates, blocks = len(problem.gates), len(problem.saved_blocks)
        return cls(*map(Fixed, (problem.cell, problem.direction != FORWARD, gates, blocks, problem.miopen_order)))


def of_both_sides(problem: RnnProblem, name: str) -> tuple[str, str]:
    """The names of a parameter's two tensors. A layer with one side gives that twice."""
    return f"{name}[0]", f"{name}[{problem.sides - 1}]"


def state_elements(problem: RnnProblem) -> int:
    return problem.sides * problem.batch * problem.hidden * (problem.cell in ("lstm", "gru"))


@jit
def span(offsets: tl.tensor, sizes: Sizes, side: tl.tensor, index: tl.tensor, BACKWARD: tl.constexpr) -> tl.tuple:
    """The first row and the number of rows of the step that comes `index`-th. Outside the sequence there are none."""
    is_inside = (index >= 0) & (index < sizes.steps)
    step = tl.where(side == (1 if BACKWARD else 0), index, sizes.steps - 1 - index)
    if offsets is None:
        count = tl.where(is_inside, sizes.batch, 0)
        start = step * count
    else:
        start = tl.load(offsets + step, is_inside, 0).to(sizes.rows.dtype)
        count = tl.load(offsets + step + 1, is_inside, 0).to(sizes.rows.dtype) - start
    return side * sizes.rows + start, count


@jit
def pitch(size: tl.tensor) -> tl.tensor:
    """`problem.padded`, on the device."""
    return (size + 31) // 32 * 32


@jit
def tanh(z: tl.tensor) -> tl.tensor:
    """In fp32 it is within 1e-6 of the result, in half the instructions of `exact_tanh`. Every step waits for it."""
    if z.dtype == tl.float64:
        value = exact_tanh(z)
    else:
        square = z * z
        series = z + z * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
        value = tl.where(square < 1 / 16, series, 2 * sigmoid(2 * z) - 1)
    return value


@jit
def _load(pointer: tl.tensor, at: tl.tensor, mask: tl.tensor, shift: tl.tensor = 0) -> tl.tensor:
    """Zeros if there is no such tensor. A constant `shift` becomes part of the instruction."""
    if pointer is None:
        values = tl.zeros(at.shape, tl.float32)
    else:
        values = tl.load(pointer + at + shift, mask, 0.0)
    return values


@jit
def _store(pointer: tl.tensor, at: tl.tensor, values: tl.tensor, mask: tl.tensor, shift: tl.tensor = 0) -> None:
    if pointer is not None:
        tl.store(pointer + at + shift, rounded_for(pointer, values), mask)


@jit
def load_blocks(pointer: tl.tensor, at: tl.tensor, hidden: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    blocks = ()
    for block in tl.static_range(COUNT):
        blocks += (_load(pointer, at, mask, block * hidden),)
    return blocks


@jit
def store_blocks(pointer: tl.tensor, at: tl.tensor, hidden: tl.tensor, blocks: tl.tuple, mask: tl.tensor) -> None:
    for block in tl.static_range(len(blocks)):
        _store(pointer, at, blocks[block], mask, block * hidden)


@jit
def load_bias(biases: tl.tuple, cell: Cell, side: tl.tensor, unit: tl.tensor, hidden: tl.tensor) -> tl.tuple:
    """Each gate's `b_ih` or `b_hh`, given a pointer for each side."""
    if biases[0] is None:
        blocks = load_blocks(None, unit, hidden, unit < hidden, cell.GATES)
    else:
        blocks = load_blocks(biases[0] if side == 0 else biases[1], unit, hidden, unit < hidden, cell.GATES)
    return blocks


class Element(NamedTuple):
    """Where an element lies, and whether its sample has a row in `before` and in `after`."""

    state: Any
    saved: Any
    y: Any
    exchanged: Any
    was_active: Any
    is_active: Any
    batch_changes: Any
    """A scalar: whether any sample joins or leaves."""


@jit
def locate(
    sizes: Sizes,
    cell: Cell,
    hidden: tl.tensor,
    side: tl.tensor,
    sample: tl.tensor,
    unit: tl.tensor,
    before: tl.tuple,
    after: tl.tuple,
) -> Element:
    """`before` and `after` come from `span`. A unit past the last is never active."""
    row = (after[0] if cell.BACKWARD else before[0]) + sample
    return Element(
        (side * sizes.batch + sample) * hidden + unit,
        row * (cell.BLOCKS * hidden) + unit,
        ((row - side * sizes.rows) * sizes.sides + side) * hidden + unit,
        (after[0] + sample) * pitch(cell.GATES * hidden if cell.BACKWARD else hidden) + unit,
        (sample < before[1]) & (unit < hidden),
        (sample < after[1]) & (unit < hidden),
        before[1] != after[1],
    )


@jit
def load_first(tensors: Tensors, at: Element, dtype: tl.constexpr) -> tl.tuple:
    """The first states of the samples that join. `compute` takes these, followed by what `load` gives."""
    first_h, first_c = tl.zeros(at.state.shape, dtype), tl.zeros(at.state.shape, dtype)
    if at.batch_changes:
        joins = at.is_active & ~at.was_active
        first_h = _load(tensors.first_h, at.state, joins).to(dtype)
        first_c = _load(tensors.first_c, at.state, joins).to(dtype)
    return first_h, first_c


@jit
def load(tensors: Tensors, cell: Cell, hidden: tl.tensor, at: Element) -> tl.tuple:
    """Loads what `compute` needs at every step besides the sums, so that a kernel can do this ahead of time."""
    states = (_load(tensors.state, at.state, at.was_active),)
    if cell.BACKWARD:
        blocks = load_blocks(tensors.saved, at.saved, hidden, at.is_active, cell.BLOCKS)
        blocks += (_load(tensors.y, at.y, at.is_active),)
    else:
        blocks = load_blocks(tensors.saved, at.saved, hidden, at.was_active, cell.GATES)
    return states + blocks


@jit
def _reordered(cell: Cell, blocks: tl.tuple) -> tl.tuple:
    """Takes blocks that start with the gates from the problem's order to PyTorch's, or back."""
    FIRST: tl.constexpr = 2 if cell.NAME == "lstm" else 0
    if cell.MIOPEN_ORDER:
        blocks = blocks[:FIRST] + (blocks[FIRST + 1], blocks[FIRST]) + blocks[FIRST + 2 :]  # noqa: RUF005
    return blocks


@jit
def _forward(
    cell: Cell, loaded: tl.tuple, sums: tl.tuple, b_ih: tl.tuple, b_hh: tl.tuple, was_active: tl.tensor
) -> tl.tuple:
    first_h, first_c, state = loaded[:3]
    new, old = (), ()
    for gate in tl.static_range(cell.GATES):
        new += (loaded[3 + gate] + b_ih[gate].to(state.dtype),)
        old += (sums[gate] + b_hh[gate].to(state.dtype),)
    new, old = _reordered(cell, new), _reordered(cell, old)
    if cell.NAME == "lstm":
        i, f, o = sigmoid(new[0] + old[0]), sigmoid(new[1] + old[1]), sigmoid(new[3] + old[3])
        g = tanh(new[2] + old[2])
        c = f * state + i * g
        h = o * tanh(c)
        saved, state = (i, f, g, o, state, h)[: cell.BLOCKS], tl.where(was_active, c, first_c)
    elif cell.NAME == "gru":
        r, z = sigmoid(new[0] + old[0]), sigmoid(new[1] + old[1])
        n = tanh(new[2] + r * old[2])
        h = n + z * (state - n)
        saved, state = (r, z, n, old[2], state), tl.where(was_active, h, first_h)
    else:
        h = new[0] + old[0]
        if cell.NAME == "tanh":
            h = tanh(h)
        elif cell.NAME == "relu":
            h = tl.where(h < 0, 0.0, h)
        saved = (h,)
    return (tl.where(was_active, h, first_h),), (_reordered(cell, saved), state, h, state)


@jit
def _backward(tensors: Tensors, cell: Cell, loaded: tl.tuple, sums: tl.tuple, was_active: tl.tensor) -> tl.tuple:
    first_h, first_c, state = loaded[:3]
    last_h, last_c = sums[0] + state if cell.NAME == "gru" else sums[0], state
    dh = last_h
    if tensors.y is not None:
        dh = tl.where(was_active, last_h, first_h) + loaded[3 + cell.BLOCKS]
    if cell.NAME == "lstm":
        i, f, g, o, c = _reordered(cell, loaded[3:8])
        squashed = tanh(f * c + i * g)
        dc = tl.where(was_active, state, first_c) + dh * (o * (1 - squashed * squashed))
        di, df, do = dc * (g * i * (1 - i)), dc * (c * f * (1 - f)), dh * (squashed * o * (1 - o))
        exchanged, state = (di, df, dc * (i * (1 - g * g)), do), dc * f
        dgates = exchanged
    elif cell.NAME == "gru":
        r, z, n, hn, h = _reordered(cell, loaded[3:8])
        dn = dh * ((1 - z) * (1 - n * n))
        dr, dz = dn * (hn * r * (1 - r)), dh * ((h - n) * z * (1 - z))
        exchanged, dgates, state = (dr, dz, dn * r), (dr, dz, dn), dh * z
    else:
        if cell.NAME == "tanh":
            dh *= 1 - loaded[3] * loaded[3]
        elif cell.NAME == "relu":
            dh = tl.where(loaded[3] <= 0, 0.0, dh)
        exchanged, dgates = (dh,), (dh,)
    return _reordered(cell, exchanged), (_reordered(cell, dgates), state, last_h, last_c)


@jit
def compute(
    tensors: Tensors, cell: Cell, at: Element, loaded: tl.tuple, sums: tl.tuple, b_ih: tl.tuple, b_hh: tl.tuple
) -> tl.tuple:
    """The blocks of the exchanged row, which the caller stores if the element `is_active`, and the rest for `store`."""
    widened = ()
    for index in tl.static_range(len(loaded)):
        widened += (loaded[index].to(sums[0].dtype),)
    if cell.BACKWARD:
        exchanged, rest = _backward(tensors, cell, widened, sums, at.was_active)
    else:
        exchanged, rest = _forward(cell, widened, sums, b_ih, b_hh, at.was_active)
    return exchanged, rest


@jit
def store(tensors: Tensors, cell: Cell, hidden: tl.tensor, at: Element, rest: tl.tuple) -> None:
    blocks, state, last_h, last_c = rest
    _store(tensors.state, at.state, state, at.is_active)
    if cell.BACKWARD:
        store_blocks(tensors.dgates, at.exchanged, hidden, blocks, at.is_active)
    else:
        store_blocks(tensors.saved, at.saved, hidden, blocks, at.was_active)
        _store(tensors.y, at.y, last_h, at.was_active)
    if at.batch_changes:
        leaves = at.was_active & ~at.is_active
        _store(tensors.last_h, at.state, last_h, leaves)
        _store(tensors.last_c, at.state, last_c, leaves)
