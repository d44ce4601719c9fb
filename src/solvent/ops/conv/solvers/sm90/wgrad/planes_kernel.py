"""The sm_90 wgrad kernel for 1x1 layers in NCHW, which reads planes of any length in place.

GEMM mapping. M = a group's gradient channels, N = its channels of x, K = pixels, with split-K. Both operands are
K-major already, and a step takes 64 pixels of one image.

Alignment. TMA starts a row only at a multiple of 16 bytes, and is faster at one of 32. A plane of 49 or 196 pixels need
not start there, but planes start alike if their channels have the same residue, modulo a period of at most 16. So a
line of N takes channels of one residue, and its steps start up to 15 pixels before the plane. The gradient comes in
longer rows, a box for each residue. It goes through registers, where each row is shifted to match x, and is cleared
outside the plane.

Warp roles. One producer warp loads. Two or three consumer warpgroups run WGMMA and store; they share a tile by its
rows, or take a line each. The partial sums have their columns in the order of the residues.

Shared memory. Triton's scratch for the stores comes first. Above it lie the mbarriers and the stages (see `pipeline`),
each with the swizzled rows of x and then the plain ones of the gradient.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.kernels import sm90, sm90_registers, sm90_wgmma
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.ops.conv.solvers.sm90.wgrad.tiles import Item, item_of
from solvent.runtime.indexing import FastDivmod, divide
from solvent.runtime.language import gluon_jit, jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier


class Work(NamedTuple):
    """How the work is divided. Programs take items in turn; an item is a tile and a split of K."""

    items: int
    column_tiles: FastDivmod
    row_tiles: FastDivmod
    groups: FastDivmod
    steps: int
    steps_per_split: int
    plane_steps: FastDivmod
    pixels: int  # of a plane
    x_stride: int  # from one plane to the next
    gradient_stride: int
    x_alignment: int  # of a load, in pixels
    gradient_alignment: int
    period: FastDivmod  # of x
    boxes: FastDivmod  # the period of the gradient
    box_rows: FastDivmod
    rows: int  # of a group
    columns: int  # of one residue in a group
    line_columns: Integer  # that a line loads and stores
    padded_columns: Integer  # in a partial sum, which is stored in vectors


class Shape(NamedTuple):
    """The constants that are compiled into the kernel."""

    dtype: Integer
    rows: Integer
    lines: Integer
    columns: Integer  # in a line
    warpgroups: Integer
    gradient_pixels: Integer  # in a load
    use_pdl: Integer


class Tensors(NamedTuple):
    """The kernel's per-call parameters."""

    x: tl.tensor  # a TMA descriptor, whose rows are a period of planes long
    gradient: tl.tensor  # likewise
    out: tl.tensor


@jit
def _line(item: Item, LINE: tl.constexpr, work: Work, shape: Shape) -> tl.tuple:
    """A line's residue, its first column among that residue's, and the pixels that it loads before a plane."""
    chunk, residue = divide(item.column_tile * shape.lines + LINE, work.period, False)
    return residue, chunk * work.line_columns, residue * work.x_stride & (work.x_alignment - 1)


@jit
def _gradient_lead(item: Item, work: Work, shape: Shape) -> tl.tensor:
    """The most pixels that any line loads before a plane."""
    lead = 0
    for line in tl.static_range(shape.lines):
        lead = tl.maximum(lead, _line(item, line, work, shape)[2])
    return lead


@jit
def _producer(tensors: Tensors, work: Work, memory: pipeline.Memory, shape: Shape) -> None:
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    sm90.prefetch(tensors.x)
    sm90.prefetch(tensors.gradient)
    wait_for_earlier(shape.use_pdl)
    for number in range(tl.program_id(0), work.items, tl.num_programs(0)):
        item = item_of(number, work, shape)
        row, _rest = divide(item.group * work.rows + item.row, work.boxes, False)
        lead = _gradient_lead(item, work, shape)
        for step in range(item.first_step, item.last_step):
            image, part = divide(step, work.plane_steps, False)
            buffer, loaded = pipeline.producer_acquire(base, memory.b, state, memory.b.load_bytes)
            for line in tl.static_range(shape.lines):
                residue, column, _ = _line(item, line, work, shape)
                corner = (
                    (residue * work.x_stride & -work.x_alignment) + 64 * part,
                    item.group * work.columns + column,
                    image,
                )
                sm90.tma_load(tensors.x, corner, (), buffer + 128 * shape.columns * line, loaded)
            buffer += 128 * shape.columns * shape.lines
            for box in range(work.boxes.value):
                corner = (((box * work.gradient_stride - lead) & -work.gradient_alignment) + 64 * part, row, image)
                target = buffer + box * work.box_rows.value * 2 * shape.gradient_pixels
                sm90.tma_load(tensors.gradient, corner, (), target, loaded)
            state = pipeline.advance(memory.b, state)


@jit
def _gradient_offsets(piece: tl.tensor, FIRST_ROW: tl.constexpr, item: Item, work: Work, shape: Shape) -> tl.tensor:
    """Where in a stage a block of the gradient has its first terms, for a line that starts at its plane."""
    rows, terms = sm90_registers.indices(piece)
    rows, lead = FIRST_ROW + rows, _gradient_lead(item, work, shape)
    box, _ = divide(rows, work.box_rows, False)
    shift = ((box * work.gradient_stride - lead) & (work.gradient_alignment - 1)) + lead
    return 128 * shape.columns * shape.lines + 2 * ((rows * shape.gradient_pixels + shift)[:, None] + terms[None, :])


@jit
def _store(
    piece: tl.tensor,
    FIRST_ROW: tl.constexpr,
    LINE: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
    item: Item,
    out: tl.tensor,
    work: Work,
    shape: Shape,
) -> None:
    residue, column, _ = _line(item, LINE, work, shape)
    result = sm90_registers.for_memory(piece, False, 4)
    rows, columns = sm90_registers.indices(result)
    box, rows = divide(FIRST_ROW + rows, work.box_rows, False)
    rows, columns = item.row + rows * work.boxes.value + box, FIRST_COLUMN + columns
    exists = (columns < work.line_columns) & (column + columns < work.padded_columns)
    runs = ((item.split * work.groups.value + item.group) * work.rows + rows) * work.period.value + residue
    places = (runs * work.padded_columns)[:, None] + (column + columns)[None, :]
    tl.store(out + places, result, (rows < work.rows)[:, None] & exists[None, :])


@jit
def _consumer(WARPGROUP: tl.constexpr, tensors: Tensors, work: Work, memory: pipeline.Memory, shape: Shape) -> None:
    BLOCKS: tl.constexpr = shape.rows // 64 * shape.lines // shape.warpgroups
    PIECES: tl.constexpr = shape.columns // 32
    FIRST_ROW: tl.constexpr = WARPGROUP * BLOCKS * 64 if shape.lines == 1 else 0
    LINE: tl.constexpr = WARPGROUP % shape.lines
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    wait_for_earlier(shape.use_pdl)
    for number in range(tl.program_id(0), work.items, tl.num_programs(0)):
        item = item_of(number, work, shape)
        acc, lead = sm90_wgmma.zeros(BLOCKS * PIECES, 32), _line(item, LINE, work, shape)[2]
        offsets: tl.tuple = ()
        for block in tl.static_range(BLOCKS):
            offsets += (_gradient_offsets(acc[0], FIRST_ROW + 64 * block, item, work, shape) - 2 * lead,)
        for step in range(item.first_step, item.last_step):
            _, part = divide(step, work.plane_steps, False)
            first, end = lead - 64 * part, lead + work.pixels - 64 * part
            buffer, free = pipeline.consumer_wait(base, memory.b, state, 0)
            x = buffer + 128 * shape.columns * LINE
            if end > 16:
                acc = sm90_wgmma.wgmma_unaligned(acc, buffer, offsets, first, end, x, 64, shape.dtype)
            else:
                acc = sm90_wgmma.wgmma_unaligned(acc, buffer, offsets, first, end, x, 16, shape.dtype)
            sm90.mbarrier_arrive(free)
            state = pipeline.advance(memory.b, state)
        for i in tl.static_range(BLOCKS * PIECES):
            _store(acc[i], FIRST_ROW + i // PIECES * 64, LINE, i % PIECES * 32, item, tensors.out, work, shape)


@gluon_jit
def sm90_wgrad_planes(
    x: tl.tensor, gradient: tl.tensor, out: tl.tensor, work: Work, memory: pipeline.Memory, shape: Shape
) -> None:
    gdc_launch_dependents(shape.use_pdl)
    pipeline.init_barriers(memory, shape.warpgroups, 0)
    sm90.specialize(_consumer, shape.warpgroups, (_producer,), (1,), (Tensors(x, gradient, out), work, memory, shape))
