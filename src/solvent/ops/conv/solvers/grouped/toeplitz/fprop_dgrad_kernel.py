"""Depthwise forward and backward data on tensor cores. Backward data is forward with the filter turned round.

GEMM mapping, for one channel and a block of 8 output columns by 16 rows. N is the 8 pairs of rows. M is a pair's two
rows by the 8 columns, and K is two rows by 8 columns of the source. So A is made of four Toeplitz matrices, each from
one row of the filter, and an MMA is needed for each pair of filter rows and each source block that the filter reaches.

Warp roles. All warps load and store the program's channels together, and each multiplies its own one or two. During a
step's products, the next step's rows are on their way into registers, or with `prefetch_rows` into L2.

Shared memory holds the weights, the output's planes and then the source's (see `planes`). The residual passes through
the output's. A word of the weights has one tap of a pair of filter rows, and zeros surround the taps of each pair.
"""

# Kernels grow tuples from (), and Triton takes an annotation on a local to mean a constant.
# mypy: disable-error-code="assignment, misc"

from __future__ import annotations

from typing import NamedTuple

from solvent.activations.kernels import ActivationKind
from solvent.kernels import warp
from solvent.ops.conv.solvers.epilogue import Epilogue, apply_epilogue, load_norm
from solvent.ops.conv.solvers.grouped.toeplitz.planes import (
    Grid,
    Image,
    Planes,
    Tile,
    clear,
    load_rows,
    matrices_address,
    plane_address,
    prefetch_rows,
    store_rows,
    write_planes,
)
from solvent.runtime.indexing import divide
from solvent.runtime.language import gluon_jit, jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier


class Window(NamedTuple):
    """The filter as the products see it. All is compiled in."""

    height: Integer
    width: Integer
    pairs: Integer  # of filter rows
    reach: Integer  # source blocks that a block of outputs needs
    shift: Integer  # the first tap's column in the first of them, for the first output


class Weights(NamedTuple):
    origin: int  # the offset of the tap that meets the top left source
    channel_stride: int
    row_stride: int
    column_stride: int


@jit
def _write_weights(
    w: tl.tensor,
    weights: Weights,
    window: Window,
    base: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    thread: tl.tensor,
    CHANNELS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    PITCH: tl.constexpr = 8 * window.reach + 8
    WORDS: tl.constexpr = CHANNELS * window.pairs * PITCH
    BATCH: tl.constexpr = 6
    for first in range(0, WORDS, 32 * WARPS * BATCH):
        loaded = ()
        for i in tl.static_range(BATCH):
            word = (first + 32 * WARPS * i + thread).to(tl.uint32)
            mine = channel + (word // (PITCH * window.pairs)).to(tl.int32)
            row, column = (
                2 * (word // PITCH % window.pairs).to(tl.int32),
                (word % PITCH).to(tl.int32) - 7 - window.shift,
            )
            pointer = w + (mine * weights.channel_stride + row * weights.row_stride + column * weights.column_stride)
            pointer += weights.origin
            exists = (word < WORDS) & (mine < channels) & (column >= 0) & (column < window.width)
            upper = warp.load_global(pointer, exists & (row < window.height), 2)
            lower = warp.load_global(pointer + weights.row_stride, exists & (row + 1 < window.height), 2)
            loaded += ((upper[0], lower[0]),)
        for i in tl.static_range(BATCH):
            word = first + 32 * WARPS * i + thread
            warp.store_shared(base + 4 * word, (loaded[i][0] | loaded[i][1] << 16,), word < WORDS, 4)


@jit
def zeros(BLOCKS: tl.constexpr) -> tl.tuple:
    zero, acc = tl.cast(0, tl.float32), ()
    for _ in tl.static_range(BLOCKS):
        acc += ((zero, zero, zero, zero),)
    return acc


@jit
def _toeplitz_matrices(table: tl.tensor, pair: tl.tensor, window: Window, thread: tl.tensor) -> tl.tuple:
    """For each source block in reach, the Toeplitz matrices of a pair's two filter rows."""
    address, matrices = table + 4 * (7 + 2 * (thread & 3) - (thread >> 2 & 7)) + 32 * pair * (window.reach + 1), ()
    for i in tl.static_range(window.reach):
        first, second = (
            warp.load_shared(address + 32 * i, 4, tl.int32),
            warp.load_shared(address + 32 * i + 4, 4, tl.int32),
        )
        matrices += (warp.zipped(first[0], second[0]),)
    return matrices


@jit
def _add_pair(
    acc: tl.tuple, toeplitz: tl.tuple, above: tl.tuple, matrices: tl.tensor, planes: Planes, DTYPE: tl.constexpr
) -> tl.tuple:
    """Adds two rows of the source. The lower row of outputs meets them one filter row earlier, so it needs `above`."""
    source, updated = (), ()
    for block in tl.static_range(planes.blocks):
        source += (warp.ldmatrix(matrices + block * planes.block_stride, 2, False),)
    for block in tl.static_range(len(acc)):
        total = acc[block]
        for i in tl.static_range(len(toeplitz)):
            even, odd = toeplitz[i]
            total = warp.mma(total, (even, above[i][1], odd, even), source[block + i], DTYPE)
        updated += (total,)
    return updated


@jit
def _products(
    table: tl.tensor,
    resident: tl.tuple,
    matrices: tl.tensor,
    planes: Planes,
    window: Window,
    thread: tl.tensor,
    BLOCKS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """A channel's accumulators for each block. The Toeplitz matrices come from `table` unless `resident` has them."""
    acc, above = zeros(BLOCKS), ()
    for _ in tl.static_range(window.reach):
        above += ((tl.cast(0, tl.int32), tl.cast(0, tl.int32)),)
    if len(resident) > 0:
        for pair in tl.static_range(window.pairs):
            acc, above = _add_pair(acc, resident[pair], above, matrices + 16 * pair, planes, DTYPE), resident[pair]
    else:
        for pair in range(window.pairs):
            toeplitz = _toeplitz_matrices(table, pair, window, thread)
            acc, above = _add_pair(acc, toeplitz, above, matrices + 16 * pair, planes, DTYPE), toeplitz
    return acc


@jit
def _any_non_finite(acc: tl.tuple) -> tl.tensor:
    """A source that is not finite reaches a whole column of an MMA, so the upper half of the rows shows it."""
    total = acc[0][0] + acc[0][1]
    for block in tl.static_range(1, len(acc)):
        total += acc[block][0] + acc[block][1]
    return warp.any_lane(total - total != 0)


@jit
def _term_by_term(
    table: tl.tensor,
    base: tl.tensor,
    channel: tl.tensor,
    planes: Planes,
    window: Window,
    thread: tl.tensor,
    BLOCKS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """The same as `_products`, without the zeros that would turn an infinity nearby into NaN."""
    acc = zeros(BLOCKS)
    for tap in range(window.height * window.width):
        row, column = tap // window.width, tap % window.width + window.shift
        address = table + 4 * (row // 2 * (8 * window.reach + 8) + column + 7) + row % 2 * 2
        weight = warp.widened(warp.load_shared(address, 2, tl.int32)[0], DTYPE)[0]
        source_column, updated = column + (thread >> 2 & 7), ()
        for block in tl.static_range(BLOCKS):
            totals = ()
            for i in tl.static_range(4):
                at = plane_address(base, planes, channel, row + 4 * (thread & 3) + i % 2 * 2 + i // 2)
                at += ((source_column >> 3) + block) * planes.block_stride + (source_column & 7) * 2
                totals += (acc[block][i] + weight * warp.widened(warp.load_shared(at, 2, tl.int32)[0], DTYPE)[0],)
            updated += (totals,)
        acc = updated
    return acc


@jit
def _channel_terms(epilogue: Epilogue, bias_stride: tl.tensor, channel: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """The channel's gain and bias. The compiler drops a gain of 1 and a bias of -0."""
    gain, bias = tl.cast(1, tl.float32), tl.cast(-0x80000000, tl.int32).to(tl.float32, bitcast=True)
    if epilogue.bias is not None:
        bias = tl.load(epilogue.bias + channel * bias_stride, exists, 0.0).to(tl.float32)
    if epilogue.var is not None:
        gain, bias = load_norm(bias, epilogue, channel, exists)
    return gain, bias


@jit
def _write_outputs(
    acc: tl.tuple,
    matrices: tl.tensor,
    planes: Planes,
    terms: tl.tuple,
    epilogue: Epilogue,
    activation: ActivationKind,
    DTYPE: tl.constexpr,
) -> None:
    for block in tl.static_range(planes.blocks):
        address, results = matrices + block * planes.block_stride, ()
        if epilogue.residual is not None:
            residual = warp.ldmatrix(address, 2, True)
        for parity in tl.static_range(2):
            pair = ()
            for i in tl.static_range(2):
                added = None
                if epilogue.residual is not None:
                    added = warp.widened(residual[parity], DTYPE)[i]
                pair += (apply_epilogue(acc[block][2 * parity + i], terms[0], terms[1], added, epilogue, activation),)
            results += (warp.narrowed(pair[0], pair[1], DTYPE),)
        warp.stmatrix(address, results, tl.cast(1, tl.int32))


@gluon_jit
def toeplitz_fprop_dgrad(
    source: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    epilogue: Epilogue,
    source_image: Image,
    out_image: Image,
    residual_image: Image,
    weights: Weights,
    grid: Grid,
    source_planes: Planes,
    out_planes: Planes,
    window: Window,
    bias_stride: tl.tensor,
    activation: ActivationKind,
    RESIDENT: tl.constexpr,
    CHANNELS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = source.dtype.element_ty
    BLOCKS: tl.constexpr = out_planes.blocks
    TABLE_BYTES: tl.constexpr = 32 * window.pairs * (window.reach + 1)
    thread, base = warp.start(WARPS)
    rest, channel_tile = divide(tl.program_id(0), grid.channel_tiles, False)
    segment, column_tile = divide(rest, grid.column_tiles, False)
    tile = Tile(channel_tile * CHANNELS, column_tile * 8 * BLOCKS, segment * grid.rows, (segment + 1) * grid.rows)
    source_tile = Tile(tile.channel, tile.column, tile.first_row, tile.end_row + source_planes.halo)
    top = tile.end_row - 16 * grid.steps
    wait_for_earlier(True)

    loaded = load_rows(source, source_image, source_planes, grid, source_tile, top + source_planes.halo, thread)
    if not source_planes.is_late:
        prefetch_rows(source, source_image, source_planes, grid, source_tile, top + 16 + source_planes.halo, thread)
    if epilogue.residual is not None:
        residual = load_rows(epilogue.residual, residual_image, out_planes, grid, tile, top, thread)
    terms, resident = (), ()
    for i in tl.static_range(CHANNELS // WARPS):
        mine = tile.channel + i * WARPS + (thread >> 5)
        terms += (_channel_terms(epilogue, bias_stride, mine, mine < grid.channels),)
    _write_weights(w, weights, window, base, tile.channel, grid.channels, thread, CHANNELS, WARPS)
    clear(base, source_planes, thread, CHANNELS, WARPS)
    for i in tl.static_range(CHANNELS // WARPS):
        pairs = ()
        for pair in tl.static_range(window.pairs * RESIDENT):
            pairs += (_toeplitz_matrices(base + (i * WARPS + (thread >> 5)) * TABLE_BYTES, pair, window, thread),)
        resident += (pairs,)

    for step in range(grid.steps):
        moved, following = base + 128 * step, top + 16 + source_planes.halo
        if source_planes.is_late:
            prefetch_rows(source, source_image, source_planes, grid, source_tile, following, thread)
        write_planes(moved, source_planes, loaded, thread)
        if not source_planes.is_late:
            loaded = load_rows(source, source_image, source_planes, grid, source_tile, following, thread)
            prefetch_rows(source, source_image, source_planes, grid, source_tile, following + 16, thread)
        if epilogue.residual is not None:
            write_planes(base, out_planes, residual, thread)
            if out_planes.is_late:
                prefetch_rows(epilogue.residual, residual_image, out_planes, grid, tile, top + 16, thread)
            else:
                residual = load_rows(epilogue.residual, residual_image, out_planes, grid, tile, top + 16, thread)
        warp.barrier()
        if step >= grid.idle_steps:
            for i in tl.static_range(CHANNELS // WARPS):
                channel = i * WARPS + (thread >> 5)
                table, matrices = base + channel * TABLE_BYTES, matrices_address(moved, source_planes, channel, thread)
                acc = _products(table, resident[i], matrices, source_planes, window, thread, BLOCKS, DTYPE)
                if _any_non_finite(acc) != 0:
                    acc = _term_by_term(table, moved, channel, source_planes, window, thread, BLOCKS, DTYPE)
                matrices = matrices_address(base, out_planes, channel, thread)
                _write_outputs(acc, matrices, out_planes, terms[i], epilogue, activation, DTYPE)
        if source_planes.is_late:
            loaded = load_rows(source, source_image, source_planes, grid, source_tile, following, thread)
            if epilogue.residual is not None:
                residual = load_rows(epilogue.residual, residual_image, out_planes, grid, tile, top + 16, thread)
        warp.barrier()
        if step >= grid.idle_steps:
            store_rows(out, out_image, base, out_planes, grid, tile, top, thread)
        top += 16
    gdc_launch_dependents(True)  # any earlier, and waiting programs of the next kernel would crowd out this one's
