"""The epilogue in which the sm_90 dgrad kernel gathers the backward sums of the batch norm before its layer.

It reads up to four tensors of the output's size, so most of such a kernel's time is spent here, waiting for memory.
They are prefetched to L2 before the tile's GEMM, and loaded a few pieces before they are used. All work is done in the
layout of those loads, where a thread has 16 bytes of a pixel's channels.

A partial result is each channel's sum of dz and of dz * (x - mean). As in `moments`, tiles of pixels go round the
partial results so that one warpgroup makes all updates of each, in a fixed order. Each dgrad phase has its own.
"""

from __future__ import annotations

from solvent.activations.kernels import activation_gradient
from solvent.kernels import sm90
from solvent.kernels.scaling import gradient_factors
from solvent.ops.conv.solvers.sm90.epilogue import pixel_places, places
from solvent.ops.conv.solvers.sm90.fprop_dgrad_arguments import Item, MomentsLayout, Output, Shape, SumsInputs, Tensors
from solvent.runtime.indexing import divide
from solvent.runtime.language import jit, tl

PARTIAL_VALUES = 2


@jit
def prefetch_tile(
    item: Item,
    tensors: Tensors,
    axes: tl.tuple,
    output: Output,
    shape: Shape,
    FIRST_ROW: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Starts to bring what the warpgroup's epilogue will read into L2. A thread takes a pixel."""
    LINE: tl.constexpr = shape.sums_prefetch // 16 * output.vector
    for start in tl.static_range(0, shape.pixels if LINE > 0 else 0, 128):
        column = start + sm90.thread_numbers()
        pixels, exists = pixel_places(column, item, axes, output, shape)
        for line in tl.static_range(64 * BLOCKS // LINE):
            row = item.row + FIRST_ROW + line * LINE
            at, wanted = (
                pixels + (item.group * output.rows + row),
                exists & (column < shape.pixels) & (row < output.rows),
            )
            if tensors.sums.x is not None:
                sm90.prefetch_l2(tensors.sums.x + at, wanted)
            if tensors.epilogue.residual is not None:
                sm90.prefetch_l2(tensors.epilogue.residual + at, wanted)
            if tensors.sums.shortcut_x is not None:
                sm90.prefetch_l2(tensors.sums.shortcut_x + at, wanted)
            if tensors.sums.y is not None:
                sm90.prefetch_l2(tensors.sums.y + at, wanted)
            if tensors.sums.mask is not None and line == 0:
                sm90.prefetch_l2(tensors.sums.mask + (at >> 3), wanted)


@jit
def _every(values: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Every STEP-th row. A thread has at least STEP neighbouring rows, so nothing moves."""
    if STEP > 1:
        pairs = tl.permute(tl.reshape(values, (values.shape[0] // 2, 2, values.shape[1])), (0, 2, 1))
        rows = _every(tl.split(pairs)[0], STEP // 2)
    else:
        rows = values
    return rows


@jit
def _bits(mask_bytes: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """Whether each element of a piece has its bit set, given the byte of the mask for each vector of channels."""
    spread = mask_bytes.to(tl.int32)
    for _ in tl.static_range(3):
        if spread.shape[0] < 64:
            spread = tl.reshape(tl.permute(tl.join(spread, spread), (0, 2, 1)), (2 * spread.shape[0], piece.shape[1]))
    return sm90.like(spread, piece) & (1 << (sm90.indices(piece)[0] & 7))[:, None] != 0


@jit
def _load_piece(
    like: tl.tensor,
    row: tl.tensor,
    COLUMN: tl.constexpr,
    item: Item,
    tensors: Tensors,
    axes: tl.tuple,
    output: Output,
    shape: Shape,
) -> tl.tuple:
    """A piece's offsets and mask, and its values of x, the residual, what gives ReLU's slope and a shortcut's x."""
    offsets, exists = places(like, tl.multiple_of(row, 64), tl.cast(COLUMN, tl.int32), item, axes, output, shape)
    x = tl.load(tensors.sums.x + offsets, exists, 0.0)
    residual, slope, shortcut = x, x, x  # stand-ins for those that are absent
    if tensors.sums.shortcut_x is not None:
        shortcut = tl.load(tensors.sums.shortcut_x + offsets, exists, 0.0)
    if tensors.epilogue.residual is not None:
        residual = tl.load(tensors.epilogue.residual + offsets, exists, 0.0, eviction_policy="evict_first")
    if tensors.sums.y is not None:
        slope = tl.load(tensors.sums.y + offsets, exists, 0.0, eviction_policy="evict_first")
    if tensors.sums.mask is not None:
        slope = tl.load(tensors.sums.mask + (_every(offsets, output.vector) >> 3), _every(exists, output.vector), 0)
    return offsets, exists, x, residual, slope, shortcut


@jit
def _load_vectors(rows: tl.tensor, item: Item, sums: SumsInputs, output: Output) -> tl.tuple:
    """The terms of c = x * factor - centre, and of the activation's input c * gain + shift; then a shortcut's c."""
    channels, exists = item.group * output.rows + rows, rows < output.rows
    invstd = tl.load(sums.invstd + channels, exists, 1.0)
    factor, inverse = gradient_factors(invstd)
    gain = invstd * inverse
    centre, shift = tl.load(sums.mean + channels, exists, 0.0) * factor, channels.to(tl.float32) * 0
    if sums.scale is not None:
        gain *= tl.load(sums.scale + channels, exists, 0.0).to(tl.float32)
    if sums.shift is not None:
        shift = tl.load(sums.shift + channels, exists, 0.0).to(tl.float32)
    found: tl.tuple = (factor[:, None], centre[:, None], gain[:, None], shift[:, None])
    if sums.shortcut_x is not None:
        factor = gradient_factors(tl.load(sums.shortcut_invstd + channels, exists, 1.0))[0]
        found += (factor[:, None], (tl.load(sums.shortcut_mean + channels, exists, 0.0) * factor)[:, None])
    return found


@jit
def _finish_piece(piece: tl.tensor, loaded: tl.tuple, vectors: tl.tuple, tensors: Tensors, output: Output) -> tl.tuple:
    """Stores a piece. Returns each thread's sums over its pixels of it."""
    offsets, exists, x, residual, slope, shortcut = loaded
    factor, centre, gain, shift = vectors[:4]
    dy, centred = piece.to(tl.float32), x.to(tl.float32) * factor - centre
    if tensors.epilogue.residual is not None:
        dy += residual.to(tl.float32)
    if tensors.sums.mask is not None:
        dz = tl.where(_bits(slope, piece), dy, 0.0)  # no bit is set where a piece does not exist
        tl.store(tensors.out + offsets, dz.to(piece.dtype), exists)
    elif tensors.sums.y is not None:
        dz = tl.where(slope <= 0, 0.0, dy)
        tl.store(tensors.out + offsets, dz.to(piece.dtype), exists)
    else:
        tl.store(tensors.out + offsets, piece if tensors.epilogue.residual is None else dy.to(piece.dtype), exists)
        dz = tl.where(exists, activation_gradient(centred * gain + shift, dy, output.activation), 0.0)
    SHAPE: tl.constexpr = (64, piece.shape[1] // (2 * output.vector), 2 * output.vector)
    sums: tl.tuple = (tl.sum(tl.reshape(dz, SHAPE), 1), tl.sum(tl.reshape(dz * centred, SHAPE), 1))
    if tensors.sums.shortcut_x is not None:
        sums += (tl.sum(tl.reshape(dz * (shortcut.to(tl.float32) * vectors[4] - vectors[5]), SHAPE), 1),)
    return sums


@jit
def _load_partial(
    sums: tl.tuple, row: tl.tensor, item: Item, tensors: Tensors, layout: MomentsLayout, axes: tl.tuple, output: Output
) -> tl.tuple:
    """The offsets of a block's partial result, which of its rows exist, and its values: 0 on the first visit."""
    visit, partial = divide(item.pixel_tile, layout.partials, False)
    for a in tl.static_range(len(axes)):
        partial = partial * len(axes[a].phases) + item.residues[a]
    rows = row + sm90.indices(sm90.for_memory(sums[0], False, output.vector))[0]
    at, exists = 2 * partial * layout.channels + item.group * output.rows + rows, rows < output.rows
    values: tl.tuple = ()
    for kind in tl.static_range(len(sums)):
        first = tensors.moments if kind < 2 else tensors.sums.shortcut_partials
        values += (tl.load(first + at + (layout.channels if kind > 0 else 0), exists & (visit > 0), 0.0),)
    return at, exists, values


@jit
def _update_partial(partial: tl.tuple, sums: tl.tuple, tensors: Tensors, layout: MomentsLayout, output: Output) -> None:
    at, exists, earlier = partial
    totals: tl.tuple = ()
    for kind in tl.static_range(len(sums)):
        totals += (earlier[kind] + tl.sum(sm90.for_memory(sums[kind], False, output.vector), 1),)
    for norm in tl.static_range(len(sums) - 1):
        first = tensors.moments if norm == 0 else tensors.sums.shortcut_partials
        tl.store(first + at, totals[0], exists)
        tl.store(first + at + layout.channels, totals[1 + norm], exists)


@jit
def _added(sums: tl.tuple, more: tl.tuple) -> tl.tuple:
    totals: tl.tuple = ()
    for kind in tl.static_range(len(sums)):
        totals += (sums[kind] + more[kind],)
    return totals


@jit
def store_and_gather(
    acc: tl.tuple,
    item: Item,
    tensors: Tensors,
    layout: MomentsLayout,
    axes: tl.tuple,
    output: Output,
    shape: Shape,
    FIRST_ROW: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = shape.pixels // shape.piece
    AHEAD: tl.constexpr = shape.sums_ahead
    rounded: tl.tuple = ()
    for i in tl.static_range(len(acc)):  # in 16 bits, this frees half the registers for the loads
        rounded += (acc[i].to(tensors.out.dtype.element_ty),)
    like = sm90.for_memory(rounded[0], True, output.vector)
    loaded: tl.tuple = ()
    for i in tl.static_range(-AHEAD, len(acc)):
        if i > 0 or i == -AHEAD:  # or the sums are put off, and their terms spill
            sm90.scheduling_barrier()
        if i + AHEAD < len(acc):
            row = item.row + FIRST_ROW + 64 * ((i + AHEAD) // PIECES)
            loaded += (_load_piece(like, row, (i + AHEAD) % PIECES * shape.piece, item, tensors, axes, output, shape),)
        if i >= 0:
            row = tl.multiple_of(item.row + FIRST_ROW + 64 * (i // PIECES), 64)
            if i % PIECES == 0:
                vectors = _load_vectors(row + sm90.indices(like)[0], item, tensors.sums, output)
            piece = sm90.for_memory(rounded[i], True, output.vector) if i > 0 else like
            found = _finish_piece(piece, loaded[i], vectors, tensors, output)
            if i % PIECES == 0:
                sums, partial = found, _load_partial(found, row, item, tensors, layout, axes, output)
            else:
                sums = _added(sums, found)
            if i % PIECES == PIECES - 1:
                _update_partial(partial, sums, tensors, layout, output)
