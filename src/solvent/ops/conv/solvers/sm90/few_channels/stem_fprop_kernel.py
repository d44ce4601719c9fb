"""The persistent sm_90 kernel for fprop of layers with a few input channels.

GEMM mapping. M = pixels, N = filters, and K = terms, which threads gather from a window (see `stem_windows`).

Warp roles. Each warpgroup takes tiles of its own, so that some multiply while others copy or store.

Shared memory. Triton's scratch for the epilogue comes first. Above it lie the mbarriers, all weights in swizzled rows,
1 KiB for the bias and gain, and each warpgroup's window.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.kernels import sm90, sm90_registers, sm90_shared, sm90_wgmma
from solvent.ops.conv.solvers.epilogue import Epilogue, apply_epilogue, load_norm
from solvent.ops.conv.solvers.operands import add_vectorized
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.ops.conv.solvers.sm90.few_channels.stem_windows import (
    Shape,
    Work,
    copy_window,
    pixel_places,
    row_place,
    store_terms,
    tile_of,
)
from solvent.runtime.language import gluon_jit, jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier


class Output(NamedTuple):
    batch_stride: Integer
    channel_stride: Integer
    pixel_stride: Integer
    filter_stride: int  # of the weights, as the next
    weight_channel_stride: int
    bias_stride: int
    interleaves: Integer  # whether M's rows i and i + 8 are neighbouring pixels, which can spare bank conflicts
    activation: tuple[Integer, ...]


@jit
def _copy_weights(
    w: tl.tensor, target: tl.tensor, work: Work, output: Output, shape: Shape, WARPGROUP: tl.constexpr
) -> None:
    """Copies the warpgroup's share of the weights, in blocks of 128 bytes of each filter."""
    TERMS: tl.constexpr = 128 // shape.itemsize
    ROW_TERMS: tl.constexpr = shape.row_words * 4 // shape.itemsize
    ROWS: tl.constexpr = shape.filter_slices * shape.filter_rows
    filters, terms = sm90_shared.stage_indices(32, TERMS, 1, 32, 4)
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
        places = sm90_shared.swizzled(filter_[:, None] * 128 + terms[None, :] * shape.itemsize, 128)
        store_terms(target + part // (shape.filters // 32) * shape.filters * 128 + places, values, places >= 0, shape)


@jit
def _copy_bias_and_gain(epilogue: Epilogue, target: tl.tensor, work: Work, output: Output) -> None:
    """Writes the fp32 biases of 128 filters, and then their gains, as far as the epilogue has them."""
    filter_, bias = sm90_registers.thread_numbers(), None
    if epilogue.bias is not None:
        bias = tl.load(epilogue.bias + filter_ * output.bias_stride, filter_ < work.filters, 0.0).to(tl.float32)
    if epilogue.var is not None:
        gain, bias = load_norm(bias, epilogue, filter_, filter_ < work.filters)
        sm90_shared.store_vectors(target + 512 + 4 * filter_, gain, 1)
    if bias is not None:
        sm90_shared.store_vectors(target + 4 * filter_, bias, 1)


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
    matrix: sm90_wgmma.Matrix,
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
    pixels, words = sm90_registers.indices(sm90_wgmma.zeros(1, shape.piece)[0])
    if output.interleaves:
        pixels = pixels // 16 * 16 + pixels % 8 * 2 + pixels % 16 // 8
    is_second, words = words % 2 == 1, words % 8 // 2
    left = (shape.lead + shape.filter_columns * shape.padded) * shape.itemsize - 4 * (shape.row_words - 4 + words)
    last_mask = tl.where(left >= 4, -1, tl.where(left > 0, 0xFFFF, 0))
    ends = tl.where(words == 0, -1 - 0xFFFF * shape.lead, -1), last_mask
    for number in range(
        tl.program_id(0) + WARPGROUP * tl.num_programs(0), work.tiles, shape.warpgroups * tl.num_programs(0)
    ):
        tile = tile_of(number, work)
        origin = window + copy_window(x, window, tile, work, shape)
        sm90.mbarrier_wait(pipeline.ordering_barrier(base, memory, 0), 0)
        for first in range(0, tile.pixels, 64):
            starts = (origin + pixel_places(first + pixels, tile, work, shape))[:, None] + 4 * words[None, :]
            acc = sm90_wgmma.zeros(PIECES, shape.piece)
            for part in tl.static_range((QUADS + 7) // 8):
                addresses: tl.tuple = ()
                masks: tl.tuple = ()
                for quad in tl.static_range(8 * part, min(QUADS, 8 * part + 8), 2):
                    one, one_mask = _quad(quad, ends, work, shape)
                    two, two_mask = _quad(quad + 1, ends, work, shape)
                    addresses += (starts + tl.where(is_second, two, one)[None, :],)
                    masks += (tl.where(is_second, two_mask, one_mask)[None, :],)
                acc = sm90_wgmma.wgmma_of_words(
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
                places, gain, bias = vectors + 4 * (i * shape.piece + sm90_registers.indices(acc[i])[1]), None, None
                if epilogue.bias is not None or epilogue.var is not None:
                    bias = sm90_shared.load_shared(places, tl.float32, 2)[None, :]
                if epilogue.var is not None:
                    gain = sm90_shared.load_shared(places + 512, tl.float32, 2)[None, :]
                result = apply_epilogue(acc[i], gain, bias, None, epilogue, output.activation).to(shape.dtype)
                if output.interleaves:
                    result = tl.reshape(
                        tl.permute(tl.reshape(result, (4, 2, 8, shape.piece)), (0, 2, 1, 3)), (64, shape.piece)
                    )
                result = sm90_registers.for_memory(result, shape.pixels_fastest, shape.vector)
                pixel, channel = sm90_registers.indices(result)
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
        place = row_place(QUAD // ROW_QUADS, work, shape) + QUAD % ROW_QUADS * 16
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
    matrix: sm90_wgmma.Matrix,
    shape: Shape,
) -> None:
    gdc_launch_dependents(shape.use_pdl)
    pipeline.init_barriers(memory, shape.warpgroups, 0)
    sm90.specialize(_fprop_consumer, shape.warpgroups, (), (), (x, w, y, epilogue, work, output, memory, matrix, shape))
