"""The persistent sm_90 kernel for wgrad of layers with a few input channels.

GEMM mapping. M = terms, which threads gather from a window (see `stem_windows`). N = filters, and K = pixels, with
split-K.

Warp roles. Each consumer warpgroup takes tiles of its own, so that some multiply while others copy. Each has a producer
warp that loads the gradient by TMA.

Shared memory. Triton's scratch for the epilogue comes first. Above it lie the mbarriers, the gradient's stages (see
`pipeline`) in swizzled rows, and each consumer's window.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.kernels import sm90, sm90_registers, sm90_wgmma
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.ops.conv.solvers.sm90.few_channels.stem_windows import (
    Shape,
    Tile,
    Work,
    copy_window,
    pixel_places,
    row_place,
    tile_of,
)
from solvent.runtime.indexing import FastDivmod, divide, within
from solvent.runtime.language import gluon_jit, jit, tl
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier


class Splits(NamedTuple):
    """An item is a tile of the weights, and every `total`-th tile of pixels."""

    items: int
    total: int
    term_tiles: FastDivmod
    filter_tiles: FastDivmod


@jit
def _item(number: tl.tensor, splits: Splits, shape: Shape) -> tl.tuple:
    """The item's first word of terms, its first filter and its split."""
    rest, term_tile = divide(number, splits.term_tiles, False)
    split, filter_tile = divide(rest, splits.filter_tiles, False)
    return term_tile * shape.blocks * 32, filter_tile * shape.filters, split


@jit
def _gradient_producer(
    WARPGROUP: tl.constexpr,
    gradient: tl.tensor,
    x: tl.tensor,
    partials: tl.tensor,
    work: Work,
    splits: Splits,
    memory: pipeline.Memory,
    matrix: sm90_wgmma.Matrix,
    shape: Shape,
) -> None:
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    pipe = pipeline.share(memory.b, WARPGROUP, shape.warpgroups)
    sm90.prefetch(gradient)
    wait_for_earlier(shape.use_pdl)
    for item in range(
        tl.program_id(0) * shape.warpgroups + WARPGROUP, splits.items, shape.warpgroups * tl.num_programs(0)
    ):
        _, filter_, split = _item(item, splits, shape)
        for number in range(split, work.tiles, splits.total):
            tile = tile_of(number, work)
            for pixel in range(tile.start, tile.start + tile.pixels, 64):
                buffer, loaded = pipeline.producer_acquire(base, pipe, state, pipe.load_bytes)
                if shape.pixels_fastest:
                    sm90.tma_load(gradient, (pixel, filter_, tile.line, tile.image), (), buffer, loaded)
                else:
                    sm90.tma_load(gradient, (filter_, pixel, tile.line, tile.image), (), buffer, loaded)
                state = pipeline.advance(pipe, state)


@jit
def _add_pixels(
    acc: tl.tuple,
    origin: tl.tensor,
    starts: tl.tuple,
    first: tl.tensor,
    gradient: tl.tensor,
    tile: Tile,
    work: Work,
    matrix: sm90_wgmma.Matrix,
    shape: Shape,
    IN_ROWS: tl.constexpr,
) -> tl.tuple:
    """Adds the products of 64 pixels. IN_ROWS says that all exist, and that each 8 lie in one row."""
    STEPS: tl.constexpr = 4 if shape.blocks * shape.filters <= 128 else 2  # whose operands fit in registers
    rows, columns = sm90_registers.indices(acc[0])
    is_later, columns = (rows & 8 != 0)[:, None], (columns % 8)[None, :]
    for part in tl.static_range(0, 4, STEPS):
        addresses: tl.tuple = ()
        masks: tl.tuple = ()
        for step in tl.static_range(part, part + STEPS):
            pixel = first + 16 * step
            if IN_ROWS:  # the threads share the divisions
                places = tl.where(
                    is_later, pixel_places(pixel + 8, tile, work, shape), pixel_places(pixel, tile, work, shape)
                )
                within_row, mask = columns * (work.columns.step * shape.padded * 2), columns | -1
            else:
                pixels = pixel + tl.where(is_later, 8, 0) + columns
                places, within_row = pixel_places(pixels, tile, work, shape), 0
                mask = tl.where(pixels < tile.pixels, -1, 0)
            for block in tl.static_range(shape.blocks):
                addresses += (starts[block] + (within_row + (origin + places)),)
                masks += (mask,)
        skipped = part * (32 if shape.pixels_fastest else 16 * matrix.row_bytes)
        acc = sm90_wgmma.wgmma_of_words(
            acc, addresses, masks, True, gradient + skipped, matrix, shape.blocks, shape.dtype
        )
    return acc


@jit
def _wgrad_consumer(
    WARPGROUP: tl.constexpr,
    gradient: tl.tensor,
    x: tl.tensor,
    partials: tl.tensor,
    work: Work,
    splits: Splits,
    memory: pipeline.Memory,
    matrix: sm90_wgmma.Matrix,
    shape: Shape,
) -> None:
    PIECES: tl.constexpr = shape.filters // shape.piece
    WORDS: tl.constexpr = shape.filter_slices * shape.filter_rows * shape.row_words
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    pipe = pipeline.share(memory.b, WARPGROUP, shape.warpgroups)
    window = base + work.window_start + WARPGROUP * work.window_bytes
    rows = sm90_registers.indices(sm90_wgmma.zeros(1, shape.piece)[0])[0]
    wait_for_earlier(shape.use_pdl)
    for item in range(
        tl.program_id(0) * shape.warpgroups + WARPGROUP, splits.items, shape.warpgroups * tl.num_programs(0)
    ):
        first_word, first_filter, split = _item(item, splits, shape)
        starts: tl.tuple = ()
        for block in tl.static_range(shape.blocks):
            word = tl.minimum(first_word + 32 * block + rows // 16 * 8 + rows % 8, WORDS - 1)
            starts += ((row_place(word // shape.row_words, work, shape) + word % shape.row_words * 4)[:, None],)
        acc = sm90_wgmma.zeros(shape.blocks * PIECES, shape.piece)
        for number in range(split, work.tiles, splits.total):
            tile = tile_of(number, work)
            origin = window + copy_window(x, window, tile, work, shape)
            for first in range(0, tile.pixels, 64):
                buffer, free = pipeline.consumer_wait(base, pipe, state, 0)
                if work.columns.positions.value % 8 == 0 and first + 64 <= tile.pixels:
                    acc = _add_pixels(acc, origin, starts, first, buffer, tile, work, matrix, shape, True)
                else:
                    acc = _add_pixels(acc, origin, starts, first, buffer, tile, work, matrix, shape, False)
                sm90.mbarrier_arrive(free)
                state = pipeline.advance(pipe, state)
        for i in tl.static_range(len(acc)):
            result = sm90_registers.for_memory(acc[i], True, 1)
            row, filter_ = sm90_registers.indices(result)
            term = 2 * first_word + i // PIECES * 64 + row // 16 * 16 + row % 8 * 2 + row % 16 // 8 - shape.lead
            filter_ += first_filter + i % PIECES * shape.piece
            offsets = term[:, None] + ((split * work.filters + filter_) * (2 * WORDS))[None, :]
            tl.store(
                partials + offsets,
                result,
                within(term, 2 * WORDS - shape.lead, False)[:, None] & (filter_ < work.filters)[None, :],
            )


@gluon_jit
def sm90_stem_wgrad(
    gradient: tl.tensor,
    x: tl.tensor,
    partials: tl.tensor,
    work: Work,
    splits: Splits,
    memory: pipeline.Memory,
    matrix: sm90_wgmma.Matrix,
    shape: Shape,
) -> None:
    gdc_launch_dependents(shape.use_pdl)
    pipeline.init_barriers(memory, 1, 0)
    sm90.specialize(
        _wgrad_consumer,
        shape.warpgroups,
        _gradient_producer,
        (1, 1, 1) if shape.warpgroups == 3 else (1, 1),
        (gradient, x, partials, work, splits, memory, matrix, shape),
    )
