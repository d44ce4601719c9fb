"""The persistent sm_90 kernel for unstrided fprop and dgrad with few output channels.

GEMM mapping. M = 64 pixels of one row of the source, from one image or several. N = the filter's rows times the output
channels. K = its other taps times the source's channels. So one WGMMA adds a source row's share to every output row
that it reaches, and 32 channels under a 3x3 filter run at the full rate. A work item walks down a strip of the image.
After each row, the accumulators of the last filter row are complete, and the others move up by one. Dgrad walks up.

Warp roles. Each consumer warpgroup takes items of its own, which a producer warp of its own loads. One stores while
the others multiply.

Shared memory. Triton's scratch for the epilogue comes first. Above it lie the mbarriers, each consumer's stages of the
source (see `pipeline`), and all weights, in swizzled rows of 32, 64 or 128 bytes.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.kernels import sm90, sm90_registers, sm90_wgmma
from solvent.ops.conv.solvers.epilogue import Epilogue, apply_epilogue, load_norm
from solvent.ops.conv.solvers.sm90 import pipeline, sources
from solvent.runtime.indexing import FastDivmod, divide
from solvent.runtime.language import gluon_jit, jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier


class Axis(NamedTuple):
    """Output position p and tap t read the source at `first` + p + t * `tap_step`."""

    tiles: FastDivmod
    extent: int  # of a tile
    size: int  # of the output
    first: int
    taps: int
    tap_step: int
    out_stride: Integer


class Work(NamedTuple):
    items: int
    columns: Axis
    rows: Axis
    slices: Axis
    images: Axis
    pitch: FastDivmod  # from one image to the next along M
    depth: int
    chunks: int
    source_starts: tuple[int, ...]  # see `sources`
    channels: Integer
    channel_stride: Integer
    bias_stride: int


class Shape(NamedTuple):
    """The constants that are compiled into the kernel."""

    dtype: Integer
    rank: Integer
    channels: Integer
    filter_rows: Integer
    depth: Integer
    piece: Integer
    warpgroups: Integer
    cat_coordinate: Integer
    pixels_fastest: Integer
    vector: Integer
    use_pdl: Integer
    activation: tuple[Integer, ...]


class Tensors(NamedTuple):
    sources: tl.tuple  # TMA descriptors
    weights: tl.tensor
    out: tl.tensor
    epilogue: Epilogue


class Item(NamedTuple):
    column: tl.tensor
    row: tl.tensor  # the first on the walk
    rows: tl.tensor
    slice: tl.tensor
    image: tl.tensor


@jit
def _item(number: tl.tensor, work: Work) -> Item:
    """Neighbouring slices run at the same time, so that they share their sources in L2."""
    rest, column = divide(number, work.columns.tiles, False)
    rest, slice_ = divide(rest, work.slices.tiles, False)
    image, row = divide(rest, work.rows.tiles, False)
    row *= work.rows.extent
    rows = tl.minimum(work.rows.extent, work.rows.size - row)
    row = tl.where(work.rows.tap_step > 0, row, row + rows - 1)
    return Item(column * work.columns.extent, row, rows, slice_, image * work.images.extent)


@jit
def _producer(
    WARPGROUP: tl.constexpr,
    tensors: Tensors,
    work: Work,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    base, state, pipe = (
        sm90.shared_memory(memory.size),
        pipeline.initial_state(),
        pipeline.share(memory.b, WARPGROUP, shape.warpgroups),
    )
    sources.prefetch(tensors.sources)
    wait_for_earlier(shape.use_pdl)
    if shape.warpgroups == WARPGROUP + 1:
        target, ready = pipeline.producer_acquire(base, memory.a, state, memory.a.load_bytes)
        for tap in range(work.slices.taps):
            for chunk in range(work.chunks):
                for column in range(work.columns.taps):
                    sm90.tma_load(tensors.weights, (chunk * shape.depth, 0, column, 0, tap), (), target, ready)
                    target += shape.filter_rows * shape.channels * matrices.b.row_bytes
    halo = tl.minimum(0, (work.columns.taps - 1) * work.columns.tap_step)
    for number in range(
        tl.program_id(0) + WARPGROUP * tl.num_programs(0), work.items, shape.warpgroups * tl.num_programs(0)
    ):
        item = _item(number, work)
        for step in range(item.rows + shape.filter_rows - 1):
            for tap in range(work.slices.taps):
                place: tl.tuple = (work.columns.first + item.column + halo,)
                if shape.rank > 1:
                    place += (work.rows.first + item.row + step * work.rows.tap_step,)
                if shape.rank > 2:
                    place += (work.slices.first + item.slice + tap * work.slices.tap_step,)
                place += (item.image,)
                for chunk in range(work.chunks):
                    buffer, loaded = pipeline.producer_acquire(base, pipe, state, pipe.load_bytes)
                    corner: tl.tuple = (chunk * shape.depth,)
                    sources.load(
                        tensors.sources, work.source_starts, shape.cat_coordinate, corner + place, (), buffer, loaded
                    )
                    state = pipeline.advance(pipe, state)


@jit
def _gain_and_bias(channel: tl.tensor, epilogue: Epilogue, work: Work) -> tl.tuple:
    gain, bias = tl.cast(channel * 0 + 1, tl.float32), tl.cast(channel * 0, tl.float32)
    if epilogue.bias is not None:
        bias = tl.load(epilogue.bias + channel * work.bias_stride, channel < work.channels, 0.0).to(tl.float32)
    if epilogue.var is not None:
        gain, bias = load_norm(bias, epilogue, channel, channel < work.channels)
    return gain, bias


@jit
def _consumer(
    WARPGROUP: tl.constexpr,
    tensors: Tensors,
    work: Work,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    PIECES: tl.constexpr = shape.channels // shape.piece
    KEPT: tl.constexpr = (shape.filter_rows - 1) * PIECES
    base, state, pipe = (
        sm90.shared_memory(memory.size),
        pipeline.initial_state(),
        pipeline.share(memory.b, WARPGROUP, shape.warpgroups),
    )
    acc = sm90_wgmma.zeros(KEPT + PIECES, shape.piece)
    pixels, channels = sm90_registers.indices(sm90_registers.for_memory(acc[0], shape.pixels_fastest, shape.vector))
    images, columns = divide(pixels, work.pitch, False)
    tap_bytes = work.columns.tap_step * matrices.a.row_bytes
    first_tap = -tl.minimum(0, (work.columns.taps - 1) * tap_bytes)
    wait_for_earlier(shape.use_pdl)
    terms: tl.tuple = ()
    for i in tl.static_range(PIECES):
        terms += (_gain_and_bias(sm90_registers.indices(acc[0])[1][None, :] + i * shape.piece, tensors.epilogue, work),)
    steps = work.slices.taps * work.chunks * work.columns.taps
    first_weights = pipeline.consumer_wait(base, memory.a, state, 0)[0]
    for number in range(
        tl.program_id(0) + WARPGROUP * tl.num_programs(0), work.items, shape.warpgroups * tl.num_programs(0)
    ):
        item = _item(number, work)
        exists = (images < tl.minimum(work.images.extent, work.images.size - item.image)) & (
            columns < tl.minimum(work.columns.extent, work.columns.size - item.column)
        )
        offsets = (item.image + images) * work.images.out_stride + (item.column + columns) * work.columns.out_stride
        offsets += item.slice * work.slices.out_stride
        for step in range(1 - shape.filter_rows, item.rows):
            weights, used, tap = first_weights, 0, 0
            for _ in range(steps):
                source, free = pipeline.consumer_wait(base, pipe, state, 0)
                source += first_tap + tap * tap_bytes
                acc = sm90_wgmma.wgmma(acc, source, matrices.a, weights, matrices.b, 1, shape.depth, shape.dtype)
                sm90.mbarrier_arrive(used)
                weights += shape.filter_rows * shape.channels * matrices.b.row_bytes
                tap, used = tap + 1, 0
                if tap == work.columns.taps:
                    tap, used, state = 0, free, pipeline.advance(pipe, state)
            acc = sm90_wgmma.wgmma_wait(acc)
            sm90.mbarrier_arrive(used)
            if step >= 0:
                out = tensors.out + (item.row + step * work.rows.tap_step) * work.rows.out_stride
                for i in tl.static_range(PIECES):
                    gain = terms[i][0] if tensors.epilogue.var is not None else None
                    bias = (
                        terms[i][1] if tensors.epilogue.var is not None or tensors.epilogue.bias is not None else None
                    )
                    result = apply_epilogue(acc[KEPT + i], gain, bias, None, tensors.epilogue, shape.activation)
                    result = sm90_registers.for_memory(result.to(shape.dtype), shape.pixels_fastest, shape.vector)
                    channel = (channels + i * shape.piece)[None, :]
                    places = offsets[:, None] + channel * work.channel_stride
                    tl.store(out + places, result, exists[:, None] & (channel < work.channels))
            # What the last item has left here only reaches rows that are not stored.
            moved = sm90_wgmma.zeros(PIECES, shape.piece)
            for i in tl.static_range(KEPT):
                moved += (acc[i] + 0.0,)  # after a plain copy, the assembler would wait for each WGMMA
            acc = moved


@gluon_jit
def sm90_strip(
    source_maps: tl.tuple,
    weights: tl.tensor,
    out: tl.tensor,
    epilogue: Epilogue,
    work: Work,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    gdc_launch_dependents(shape.use_pdl)
    pipeline.init_barriers(memory, 1, 0)
    sm90.specialize(
        _consumer,
        shape.warpgroups,
        _producer,
        (1, 1, 1) if shape.warpgroups == 3 else (1, 1),
        (Tensors(source_maps, weights, out, epilogue), work, memory, matrices, shape),
    )
