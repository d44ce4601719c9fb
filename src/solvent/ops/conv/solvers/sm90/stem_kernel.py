"""The persistent sm_90 kernels for fprop and wgrad of layers with a few input channels, in any layout.

A tile is a run of output pixels. A warpgroup copies the window of x that it reads to shared memory, in channels last
and with its padding. There the terms under one row of the filter lie side by side, and threads gather them as WGMMA's
register operand, 32 bits at a time. So x needs no alignment, and nothing is copied in global memory.

GEMM mapping. In fprop, M = pixels, N = filters, and K = terms. In wgrad, M = terms, N = filters, and K = pixels, with
split-K.

Warp roles. Each consumer warpgroup takes tiles of its own, so that some multiply while others copy or store. In wgrad,
each has a producer warp that loads the gradient by TMA.

Shared memory. Triton's scratch for the epilogue comes first. Above it lie the mbarriers, all weights or the gradient's
stages (see `pipeline`) in swizzled rows, 1 KiB for fprop's bias and gain, and each consumer's window.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.kernels import sm90
from solvent.ops.conv.solvers.epilogue import Epilogue, apply_epilogue, load_norm
from solvent.ops.conv.solvers.operands import add_vectorized
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.ops.conv.solvers.tiles import nearest_tf32
from solvent.runtime.indexing import FastDivmod, divide, within
from solvent.runtime.language import gluon_jit, jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier


class Axis(NamedTuple):
    positions: FastDivmod  # of the output
    size: int  # of x
    step: int
    padding: int
    x_stride: int
    weight_stride: int


class Work(NamedTuple):
    columns: Axis
    rows: Axis
    slices: Axis
    tiles: int
    tile_pixels: int
    line_tiles: FastDivmod
    line_pixels: Integer
    plane_lines: FastDivmod
    batch_stride: int  # of x
    channel_stride: int
    in_vectors: Integer  # whether x is copied 16 bytes at a time
    filters: Integer
    window_start: int  # in shared memory, as the next three
    window_bytes: int
    slice_bytes: int
    row_bytes: int


class Shape(NamedTuple):
    """The constants that are compiled into the kernels."""

    dtype: Integer
    itemsize: Integer
    channels: Integer
    padded: Integer  # the channels of a window
    filter_columns: Integer
    filter_rows: Integer
    filter_slices: Integer
    lead: Integer  # 1 if the terms under a row of the filter start in the middle of a word
    row_words: Integer  # under a row of the filter, with any that fill it up
    filters: Integer  # in a tile
    piece: Integer
    blocks: Integer  # of 64 terms, in wgrad
    warpgroups: Integer
    copied_rows: Integer  # of a window, at once
    copied_elements: Integer
    pixels_fastest: Integer  # in y
    vector: Integer
    use_pdl: Integer


class Output(NamedTuple):
    """What only fprop needs."""

    batch_stride: Integer
    channel_stride: Integer
    pixel_stride: Integer
    filter_stride: int  # of the weights, as the next
    weight_channel_stride: int
    bias_stride: int
    interleaves: Integer  # whether M's rows i and i + 8 are neighbouring pixels, which can spare bank conflicts
    activation: tuple[Integer, ...]


class Splits(NamedTuple):
    """What only wgrad needs. An item is a tile of the weights, and every `total`-th tile of pixels."""

    items: int
    total: int
    term_tiles: FastDivmod
    filter_tiles: FastDivmod


class Tile(NamedTuple):
    image: tl.tensor
    slice: tl.tensor
    line: tl.tensor  # in its image
    start: tl.tensor  # in its line
    pixels: tl.tensor
    row: tl.tensor  # of the output, where the window starts
    column: tl.tensor
    skipped: tl.tensor  # the pixels of the window's first row before the tile


@jit
def _tile(number: tl.tensor, work: Work) -> Tile:
    line, start = divide(number, work.line_tiles, False)
    plane, line = divide(line, work.plane_lines, False)
    image, slice_ = divide(plane, work.slices.positions, False)
    start *= work.tile_pixels
    row, column = divide(start, work.columns.positions, False)
    skipped = tl.where(work.line_pixels > work.columns.positions.value, column, 0)
    pixels = tl.minimum(work.tile_pixels, work.line_pixels - start)
    return Tile(
        image, slice_, slice_ * work.plane_lines.value + line, start, pixels, line + row, column - skipped, skipped
    )


@jit
def _put(addresses: tl.tensor, values: tl.tensor, mask: tl.tensor, shape: Shape) -> None:
    if shape.itemsize == 4:
        values = nearest_tf32(values)
    sm90.store_pairs(addresses, values, mask, False)


@jit
def _rows_of_x(row: tl.tensor, tap: tl.tensor, tile: Tile, work: Work) -> tl.tuple:
    """The offsets in x of these rows of a window's slice, and which of them are not padding."""
    row += tile.row * work.rows.step - work.rows.padding
    slice_ = tile.slice * work.slices.step - work.slices.padding + tap
    offsets = row * work.rows.x_stride + (slice_ * work.slices.x_stride + tile.image * work.batch_stride)
    return offsets, within(row, work.rows.size, False) & within(slice_, work.slices.size, False)


@jit
def _copy_elements(
    x: tl.tensor, window: tl.tensor, rows: tl.tensor, length: tl.tensor, tile: Tile, work: Work, shape: Shape
) -> None:
    elements, some_rows = sm90.stage_indices(shape.copied_elements, shape.copied_rows, 1, 1, 4)
    for first in range(0, length, shape.copied_elements):
        element = first + elements
        column = tile.column * work.columns.step - work.columns.padding + element // shape.padded
        channel = element % shape.padded
        is_inside = (element < length) & within(column, work.columns.size, False) & (channel < shape.channels)
        offsets = column * work.columns.x_stride + channel * work.channel_stride
        for tap in range(shape.filter_slices):
            for first_row in range(0, rows, shape.copied_rows):
                row = first_row + some_rows
                starts, exists = _rows_of_x(row, tap, tile, work)
                mask = is_inside[:, None] & (exists & (row < rows))[None, :]
                values = tl.load(x + (offsets[:, None] + starts[None, :]), mask, 0.0)
                targets = window + tap * work.slice_bytes + row * work.row_bytes
                mask = (element < length)[:, None] & (row < rows)[None, :]
                _put((element * shape.itemsize)[:, None] + targets[None, :], values, mask, shape)


@jit
def _copy_vectors(
    x: tl.tensor,
    window: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    tile: Tile,
    work: Work,
    shape: Shape,
) -> None:
    """Copies the elements from `start` to `end` of aligned rows in channels last. Idle threads repeat the last ones."""
    VECTOR: tl.constexpr = 16 // shape.itemsize
    some_rows, elements = sm90.stage_indices(shape.copied_rows, 128 * VECTOR, VECTOR, 32, 4)
    for first in range(start, end, 128 * VECTOR):
        vector = tl.minimum(first + elements // VECTOR * VECTOR, end - 1) & -VECTOR
        element = add_vectorized(vector, elements % VECTOR, VECTOR)
        is_inside = tl.max_constancy((vector >= 0) & (vector < work.columns.size * shape.channels), VECTOR)
        for tap in range(shape.filter_slices):
            for first_row in range(0, rows, shape.copied_rows):
                row = tl.minimum(first_row + some_rows, rows - 1)
                starts, exists = _rows_of_x(row, tap, tile, work)
                offsets = (starts // VECTOR * VECTOR)[:, None] + element[None, :]
                values = tl.load(x + offsets, exists[:, None] & is_inside[None, :], 0.0)
                if shape.itemsize == 4:
                    values = nearest_tf32(values)
                targets = window + tap * work.slice_bytes + row * work.row_bytes
                sm90.store_vectors(targets[:, None] + ((element - start) * shape.itemsize)[None, :], values, VECTOR)


@jit
def _copy_window(x: tl.tensor, window: tl.tensor, tile: Tile, work: Work, shape: Shape) -> tl.tensor:
    """Copies the tile's window, whose elements keep their places within 16 bytes. Returns its first word's offset."""
    rows = divide(tile.skipped + tile.pixels - 1, work.columns.positions, False)[0] * work.rows.step + shape.filter_rows
    width = tl.minimum(work.columns.positions.value, tile.skipped + tile.pixels)
    length = ((width - 1) * work.columns.step + shape.filter_columns) * shape.padded
    start = (tile.column * work.columns.step - work.columns.padding) * shape.padded
    before = start & (16 // shape.itemsize - 1)
    tl.debug_barrier()  # the last window has been read
    if work.in_vectors:
        _copy_vectors(x, window, rows, start - before, start + length, tile, work, shape)
    else:
        _copy_elements(x, window + before * shape.itemsize, rows, length, tile, work, shape)
    tl.debug_barrier()
    return before * shape.itemsize & -4


@jit
def _pixel_places(pixel: tl.tensor, tile: Tile, work: Work, shape: Shape) -> tl.tensor:
    """Where these pixels of a tile have their first term in the window. Those beyond it repeat its last."""
    row, column = divide(tile.skipped + tl.minimum(pixel, tile.pixels - 1), work.columns.positions, False)
    return row * (work.rows.step * work.row_bytes) + column * (work.columns.step * shape.padded * shape.itemsize)


@jit
def _row_place(row: tl.tensor, work: Work, shape: Shape) -> tl.tensor:
    """Where a row of the filter starts in the window, counted from the first."""
    return row // shape.filter_rows * work.slice_bytes + row % shape.filter_rows * work.row_bytes


@jit
def _copy_weights(
    w: tl.tensor, target: tl.tensor, work: Work, output: Output, shape: Shape, WARPGROUP: tl.constexpr
) -> None:
    """Copies the warpgroup's share of the weights, in blocks of 128 bytes of each filter."""
    TERMS: tl.constexpr = 128 // shape.itemsize
    ROW_TERMS: tl.constexpr = shape.row_words * 4 // shape.itemsize
    ROWS: tl.constexpr = shape.filter_slices * shape.filter_rows
    filters, terms = sm90.stage_indices(32, TERMS, 1, 32, 4)
    for part in tl.static_range(
        WARPGROUP, (ROWS * shape.row_words + 31) // 32 * (shape.filters // 32), shape.warpgroups
    ):
        filter_, term = part % (shape.filters // 32) * 32 + filters, part // (shape.filters // 32) * TERMS + terms
        row, term = term // ROW_TERMS, term % ROW_TERMS - shape.lead
        column, channel = term // shape.padded, term % shape.padded
        offsets = (
            row // shape.filter_rows * work.slices.weight_stride + row % shape.filter_rows * work.rows.weight_stride
        )
        offsets += column * work.columns.weight_stride + channel * output.weight_channel_stride
        exists = (row < ROWS) & (term >= 0) & (column < shape.filter_columns) & (channel < shape.channels)
        mask = (filter_ < work.filters)[:, None] & exists[None, :]
        values = tl.load(w + ((filter_ * output.filter_stride)[:, None] + offsets[None, :]), mask, 0.0)
        places = sm90.swizzled(filter_[:, None] * 128 + terms[None, :] * shape.itemsize, 128)
        _put(target + part // (shape.filters // 32) * shape.filters * 128 + places, values, places >= 0, shape)


@jit
def _copy_bias_and_gain(epilogue: Epilogue, target: tl.tensor, work: Work, output: Output) -> None:
    """Writes the fp32 biases of 128 filters, and then their gains, as far as the epilogue has them."""
    filter_, bias = sm90.thread_numbers(), None
    if epilogue.bias is not None:
        bias = tl.load(epilogue.bias + filter_ * output.bias_stride, filter_ < work.filters, 0.0).to(tl.float32)
    if epilogue.var is not None:
        gain, bias = load_norm(bias, epilogue, filter_, filter_ < work.filters)
        sm90.store_vectors(target + 512 + 4 * filter_, gain, 1)
    if bias is not None:
        sm90.store_vectors(target + 4 * filter_, bias, 1)


@jit
def _fprop_consumer(
    WARPGROUP: tl.constexpr,
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    epilogue: Epilogue,
    work: Work,
    output: Output,
    memory: pipeline.Memory,
    matrix: sm90.Matrix,
    shape: Shape,
) -> None:
    PIECES: tl.constexpr = shape.filters // shape.piece
    QUADS: tl.constexpr = shape.filter_slices * shape.filter_rows * shape.row_words // 4
    PIXEL_VECTOR: tl.constexpr = shape.vector if shape.pixels_fastest else 1
    base = sm90.shared_memory(memory.size)
    window, weights = base + work.window_start + WARPGROUP * work.window_bytes, base + memory.b.start
    wait_for_earlier(shape.use_pdl)
    vectors = base + work.window_start - 1024
    _copy_weights(w, weights, work, output, shape, WARPGROUP)
    if shape.warpgroups == WARPGROUP + 1:
        _copy_bias_and_gain(epilogue, vectors, work, output)
    sm90.fence_proxy_async()
    sm90.mbarrier_arrive(pipeline.ordering_barrier(base, memory, 0))
    # A step of K takes two quads of words. Even columns are the first quad's, and odd ones the second's.
    pixels, words = sm90.indices(sm90.zeros(1, shape.piece)[0])
    if output.interleaves:
        pixels = pixels // 16 * 16 + pixels % 8 * 2 + pixels % 16 // 8
    is_second, words = words % 2 == 1, words % 8 // 2
    left = (shape.lead + shape.filter_columns * shape.padded) * shape.itemsize - 4 * (shape.row_words - 4 + words)
    last_mask = tl.where(left >= 4, -1, tl.where(left > 0, 0xFFFF, 0))
    ends = tl.where(words == 0, -1 - 0xFFFF * shape.lead, -1), last_mask
    for number in range(
        tl.program_id(0) + WARPGROUP * tl.num_programs(0), work.tiles, shape.warpgroups * tl.num_programs(0)
    ):
        tile = _tile(number, work)
        origin = window + _copy_window(x, window, tile, work, shape)
        sm90.mbarrier_wait(pipeline.ordering_barrier(base, memory, 0), 0)
        for first in range(0, tile.pixels, 64):
            starts = (origin + _pixel_places(first + pixels, tile, work, shape))[:, None] + 4 * words[None, :]
            acc = sm90.zeros(PIECES, shape.piece)
            for part in tl.static_range((QUADS + 7) // 8):
                addresses: tl.tuple = ()
                masks: tl.tuple = ()
                for quad in tl.static_range(8 * part, min(QUADS, 8 * part + 8), 2):
                    one, one_mask = _quad(quad, ends, work, shape)
                    two, two_mask = _quad(quad + 1, ends, work, shape)
                    addresses += (starts + tl.where(is_second, two, one)[None, :],)
                    masks += (tl.where(is_second, two_mask, one_mask)[None, :],)
                acc = sm90.wgmma_of_words(
                    acc,
                    addresses,
                    masks,
                    False,
                    weights + part * shape.filters * 128,
                    matrix,
                    1,
                    shape.dtype,
                )
            for i in tl.static_range(PIECES):
                places, gain, bias = vectors + 4 * (i * shape.piece + sm90.indices(acc[i])[1]), None, None
                if epilogue.bias is not None or epilogue.var is not None:
                    bias = sm90.load_shared(places, tl.float32, 2)[None, :]
                if epilogue.var is not None:
                    gain = sm90.load_shared(places + 512, tl.float32, 2)[None, :]
                result = apply_epilogue(acc[i], gain, bias, None, epilogue, output.activation).to(shape.dtype)
                if output.interleaves:
                    result = tl.reshape(
                        tl.permute(tl.reshape(result, (4, 2, 8, shape.piece)), (0, 2, 1, 3)), (64, shape.piece)
                    )
                result = sm90.for_memory(result, shape.pixels_fastest, shape.vector)
                pixel, channel = sm90.indices(result)
                pixel, channel = tl.multiple_of(tile.start + first, 64) + pixel, i * shape.piece + channel
                offsets = (tile.line * work.line_pixels + pixel) * output.pixel_stride
                offsets = add_vectorized(offsets, tile.image * output.batch_stride, PIXEL_VECTOR)
                mask = (pixel < work.line_pixels)[:, None] & (channel < work.filters)[None, :]
                tl.store(y + (offsets[:, None] + (channel * output.channel_stride)[None, :]), result, mask)


@jit
def _quad(QUAD: tl.constexpr, ends: tl.tuple, work: Work, shape: Shape) -> tl.tuple:
    """Where four words of K start in the window, and which of their bits are terms. `ends` has a row's masks."""
    ROW_QUADS: tl.constexpr = shape.row_words // 4
    if shape.filter_slices * shape.filter_rows * ROW_QUADS == QUAD:
        place, mask = 0, ends[1] * 0
    else:
        place = _row_place(QUAD // ROW_QUADS, work, shape) + QUAD % ROW_QUADS * 16
        mask = ends[1] if QUAD % ROW_QUADS == ROW_QUADS - 1 else ends[1] | -1
        if QUAD % ROW_QUADS == 0:
            mask &= ends[0]
    return place, mask


@gluon_jit
def sm90_stem_fprop(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    epilogue: Epilogue,
    work: Work,
    output: Output,
    memory: pipeline.Memory,
    matrix: sm90.Matrix,
    shape: Shape,
) -> None:
    gdc_launch_dependents(shape.use_pdl)
    pipeline.init_barriers(memory, shape.warpgroups, 0)
    sm90.specialize(_fprop_consumer, shape.warpgroups, (), (), (x, w, y, epilogue, work, output, memory, matrix, shape))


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
    matrix: sm90.Matrix,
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
            tile = _tile(number, work)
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
    matrix: sm90.Matrix,
    shape: Shape,
    IN_ROWS: tl.constexpr,
) -> tl.tuple:
    """Adds the products of 64 pixels. IN_ROWS says that all exist, and that each 8 lie in one row."""
    STEPS: tl.constexpr = 4 if shape.blocks * shape.filters <= 128 else 2  # whose operands fit in registers
    rows, columns = sm90.indices(acc[0])
    is_later, columns = (rows & 8 != 0)[:, None], (columns % 8)[None, :]
    for part in tl.static_range(0, 4, STEPS):
        addresses: tl.tuple = ()
        masks: tl.tuple = ()
        for step in tl.static_range(part, part + STEPS):
            pixel = first + 16 * step
            if IN_ROWS:  # the threads share the divisions
                places = tl.where(
                    is_later, _pixel_places(pixel + 8, tile, work, shape), _pixel_places(pixel, tile, work, shape)
                )
                within_row, mask = columns * (work.columns.step * shape.padded * 2), columns | -1
            else:
                pixels = pixel + tl.where(is_later, 8, 0) + columns
                places, within_row = _pixel_places(pixels, tile, work, shape), 0
                mask = tl.where(pixels < tile.pixels, -1, 0)
            for block in tl.static_range(shape.blocks):
                addresses += (starts[block] + (within_row + (origin + places)),)
                masks += (mask,)
        skipped = part * (32 if shape.pixels_fastest else 16 * matrix.row_bytes)
        acc = sm90.wgmma_of_words(acc, addresses, masks, True, gradient + skipped, matrix, shape.blocks, shape.dtype)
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
    matrix: sm90.Matrix,
    shape: Shape,
) -> None:
    PIECES: tl.constexpr = shape.filters // shape.piece
    WORDS: tl.constexpr = shape.filter_slices * shape.filter_rows * shape.row_words
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    pipe = pipeline.share(memory.b, WARPGROUP, shape.warpgroups)
    window = base + work.window_start + WARPGROUP * work.window_bytes
    rows = sm90.indices(sm90.zeros(1, shape.piece)[0])[0]
    wait_for_earlier(shape.use_pdl)
    for item in range(
        tl.program_id(0) * shape.warpgroups + WARPGROUP, splits.items, shape.warpgroups * tl.num_programs(0)
    ):
        first_word, first_filter, split = _item(item, splits, shape)
        starts: tl.tuple = ()
        for block in tl.static_range(shape.blocks):
            word = tl.minimum(first_word + 32 * block + rows // 16 * 8 + rows % 8, WORDS - 1)
            starts += ((_row_place(word // shape.row_words, work, shape) + word % shape.row_words * 4)[:, None],)
        acc = sm90.zeros(shape.blocks * PIECES, shape.piece)
        for number in range(split, work.tiles, splits.total):
            tile = _tile(number, work)
            origin = window + _copy_window(x, window, tile, work, shape)
            for first in range(0, tile.pixels, 64):
                buffer, free = pipeline.consumer_wait(base, pipe, state, 0)
                if work.columns.positions.value % 8 == 0 and first + 64 <= tile.pixels:
                    acc = _add_pixels(acc, origin, starts, first, buffer, tile, work, matrix, shape, True)
                else:
                    acc = _add_pixels(acc, origin, starts, first, buffer, tile, work, matrix, shape, False)
                sm90.mbarrier_arrive(free)
                state = pipeline.advance(pipe, state)
        for i in tl.static_range(len(acc)):
            result = sm90.for_memory(acc[i], True, 1)
            row, filter_ = sm90.indices(result)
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
    matrix: sm90.Matrix,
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
