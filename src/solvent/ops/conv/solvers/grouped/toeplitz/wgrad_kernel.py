"""The depthwise weight gradient on tensor cores.

GEMM mapping, for one channel and a block of 8 gradient columns by 16 rows. K is those rows, and N is the columns. M is
two filter rows by 8 columns of x. So the accumulators hold the product of every column of x in reach with every column
of the gradient, and a tap is the sum of one diagonal, which is taken once, at the end. That is 8 accumulators for a
tap, so a tall filter is cut into bands of rows, each with its own programs. Segments and tiles of columns are split-K.
The row after a band's last takes ones in place of x, which gives the bias gradient.

Warp roles. All warps load the program's channels together, and each multiplies its own one or two. During a step's
products, the next step's rows are on their way into registers, or with `prefetch_rows` into L2.

Shared memory holds the gradient's planes and then those of x (see `planes`), and at the end the accumulators.
"""

# Kernels grow tuples from (), and Triton takes an annotation on a local to mean a constant.
# mypy: disable-error-code="assignment, misc"

from __future__ import annotations

from solvent.kernels import warp
from solvent.ops.conv.solvers.grouped.toeplitz.fprop_dgrad_kernel import Window, zeros
from solvent.ops.conv.solvers.grouped.toeplitz.planes import (
    Grid,
    Image,
    Planes,
    Tile,
    clear,
    load_rows,
    matrices_address,
    prefetch_rows,
    write_planes,
)
from solvent.runtime.indexing import FastDivmod, divide
from solvent.runtime.language import gluon_jit, jit, tl
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier


@jit
def _accumulated(
    acc: tl.tuple,
    x_matrices: tl.tensor,
    gradient_matrices: tl.tensor,
    x_planes: Planes,
    gradient_planes: Planes,
    window: Window,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Adds a step to one channel's accumulators, which go by pairs of filter rows and then by the blocks in reach."""
    gradient, ones = (), tl.cast(0x3C003C00 if tl.float16 == DTYPE else 0x3F803F80, tl.int32)
    for block in tl.static_range(x_planes.blocks):
        if block < gradient_planes.blocks:
            gradient += (warp.ldmatrix(gradient_matrices + block * gradient_planes.block_stride, 2, True),)
        rows, updated = (), ()
        for pair in tl.static_range(x_planes.halo // 2 + 1):
            rows += warp.ldmatrix(x_matrices + 16 * pair + block * x_planes.block_stride, 2, True)
        for pair in tl.static_range(window.pairs):
            shifted = ()
            for n in tl.static_range(4):
                shifted += (rows[2 * pair + n % 2 + n // 2] if 2 * pair + n % 2 < window.height else ones,)
            for i in tl.static_range(window.reach):
                total = acc[pair * window.reach + i]
                if block - i >= 0 and block - i < gradient_planes.blocks:
                    total = warp.mma(total, shifted, gradient[block - i], DTYPE)
                updated += (total,)
        acc = updated
    return acc


@jit
def _write_accumulators(acc: tl.tuple, address: tl.tensor, window: Window, thread: tl.tensor) -> None:
    """Writes them as filter rows by columns of x by 8 columns of the gradient."""
    for n in tl.static_range(len(acc)):
        for half in tl.static_range(2):
            at = address + 256 * ((n // window.reach * 2 + half) * window.reach + n % window.reach) + 8 * (thread & 31)
            warp.store_shared(at, (acc[n][2 * half], acc[n][2 * half + 1]), tl.cast(1, tl.int32), 8)


@jit
def _sum_of_eight(address: tl.tensor, STRIDE: tl.constexpr) -> tl.tuple:
    total = warp.load_shared(address, 4, tl.float32)[0]
    for i in tl.static_range(1, 8):
        total += warp.load_shared(address + STRIDE * i, 4, tl.float32)[0]
    return (total,)


@gluon_jit
def toeplitz_wgrad(
    x: tl.tensor,
    gradient: tl.tensor,
    partials: tl.tensor,
    bias_partials: tl.tensor,
    x_image: Image,
    gradient_image: Image,
    grid: Grid,
    bands: FastDivmod,
    filter_height: tl.tensor,
    x_planes: Planes,
    gradient_planes: Planes,
    window: Window,
    CHANNELS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x.dtype.element_ty
    TAPS: tl.constexpr = window.height * window.width
    ROW_BYTES: tl.constexpr = 256 * window.reach
    thread, base = warp.start(WARPS)
    rest, channel_tile = divide(tl.program_id(0), grid.channel_tiles, False)
    split, band = divide(rest, bands, False)
    segment, column_tile = divide(split, grid.column_tiles, False)
    column, first_row = column_tile * 8 * gradient_planes.blocks, band * window.height
    tile = Tile(channel_tile * CHANNELS, column, segment * grid.rows, (segment + 1) * grid.rows)
    top, lead = tile.end_row - 16 * grid.steps, first_row + x_planes.halo
    x_tile = Tile(tile.channel, column, tile.first_row + first_row, tile.end_row + lead)
    wait_for_earlier(True)

    loaded_x = load_rows(x, x_image, x_planes, grid, x_tile, top + lead, thread)
    loaded_gradient = load_rows(gradient, gradient_image, gradient_planes, grid, tile, top, thread)
    prefetch_rows(x, x_image, x_planes, grid, x_tile, top + 16 + lead, thread)
    prefetch_rows(gradient, gradient_image, gradient_planes, grid, tile, top + 16, thread)
    clear(base, x_planes, thread, CHANNELS, WARPS)
    acc = ()
    for _ in tl.static_range(CHANNELS // WARPS):
        acc += (zeros(window.pairs * window.reach),)

    for step in range(grid.steps):
        moved = base + 128 * step
        top += 16
        write_planes(moved, x_planes, loaded_x, thread)
        loaded_x = load_rows(x, x_image, x_planes, grid, x_tile, top + lead, thread)
        write_planes(base, gradient_planes, loaded_gradient, thread)
        if not gradient_planes.is_late:
            loaded_gradient = load_rows(gradient, gradient_image, gradient_planes, grid, tile, top, thread)
        prefetch_rows(x, x_image, x_planes, grid, x_tile, top + 16 + lead, thread)
        prefetch_rows(gradient, gradient_image, gradient_planes, grid, tile, top + 16, thread)
        warp.barrier()
        if step >= grid.idle_steps:
            updated = ()
            for i in tl.static_range(CHANNELS // WARPS):
                channel = i * WARPS + (thread >> 5)
                left = matrices_address(moved, x_planes, channel, thread)
                right = matrices_address(base, gradient_planes, channel, thread)
                updated += (_accumulated(acc[i], left, right, x_planes, gradient_planes, window, DTYPE),)
            acc = updated
        if gradient_planes.is_late:
            loaded_gradient = load_rows(gradient, gradient_image, gradient_planes, grid, tile, top, thread)
        warp.barrier()

    gdc_launch_dependents(True)
    sums = base + (thread >> 5) * 2 * window.pairs * ROW_BYTES
    for i in tl.static_range(CHANNELS // WARPS):
        _write_accumulators(acc[i], sums, window, thread)
        warp.barrier()
        mine = tile.channel + i * WARPS + (thread >> 5)
        place = split * grid.channels + mine
        for first in range(0, TAPS, 32):
            tap = tl.minimum(first + (thread & 31), TAPS - 1)
            row = tap // window.width
            total = _sum_of_eight(sums + ROW_BYTES * row + 32 * (tap % window.width + window.shift), 36)
            exists = (mine < grid.channels) & (first + (thread & 31) < TAPS) & (first_row + row < filter_height)
            warp.store_global(partials + (place * filter_height + first_row) * window.width + tap, total, exists, 4)
        if bias_partials is not None:
            is_first = (mine < grid.channels) & (band == 0) & (thread & 31 == 0)
            warp.store_global(bias_partials + place, _sum_of_eight(sums + ROW_BYTES * window.height, 4), is_first, 4)
        warp.barrier()
