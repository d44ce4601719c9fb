"""The epilogue in which the sm_90 dgrad kernel gathers the backward sums of the norm before its layer.

It reads up to four tensors of the output's size, and only one warp of each scheduler runs it, so nothing hides a wait.
Those tensors therefore come by `cp.async`, some pieces ahead, starting before the tile's GEMM. Loads to registers would
not do, as the assembler waits for them early. All work is done in the layout of those copies, where a thread has 16
bytes of a pixel's channels and reads only what it has copied.

Shared memory, for each warpgroup. A table holds each channel's terms. Two buffers turn the accumulators into that
layout. Each stage that follows holds a piece of every tensor. At a tile's end, the threads' sums take their place.

A partial result is each channel's sum of dz and of dz * (x - mean). As in `moments`, tiles of pixels go round the
partial results so that one warpgroup makes all updates of each, in a fixed order. Each dgrad phase has its own,
and for a group norm so has each sample.
"""

from __future__ import annotations

from solvent.activations.kernels import activation_gradient
from solvent.kernels import sm90, sm90_registers, sm90_shared
from solvent.kernels.scaling import gradient_factors
from solvent.ops.conv.solvers.sm90.fprop_dgrad.arguments import Item, MomentsLayout, Output, Shape, SumsInputs, Tensors
from solvent.ops.conv.solvers.sm90.fprop_dgrad.epilogue import places
from solvent.runtime.indexing import divide
from solvent.runtime.language import VERSION, jit, tl

PARTIAL_VALUES = 2
PIECE_BYTES, MASK_BYTES, TERM_BYTES = 4096, 1024, 512
"""The shared memory for a piece of a tensor, for its words of a mask, and for one term of a warpgroup's 128 rows."""
_PIECE, _TERM = map(tl.constexpr, (PIECE_BYTES, TERM_BYTES)) if VERSION else (0, 0)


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
def _repeated(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The inverse of `_every`."""
    for _ in tl.static_range(3):
        if values.shape[0] < 64:
            values = tl.reshape(tl.permute(tl.join(values, values), (0, 2, 1)), (2 * values.shape[0], like.shape[1]))
    return sm90_registers.like(values, like)


@jit
def _elements(like: tl.tensor) -> tl.tensor:
    """Each element's place in a piece, which holds pixel after pixel."""
    rows, columns = sm90_registers.indices(like)
    return rows[:, None] + 64 * columns[None, :]


@jit
def _staged(like: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """The bytes before each element of a buffer of accumulators, which is swizzled as `store_transposed` does."""
    rows, columns = sm90_registers.indices(like)
    vectors = ((rows // VECTOR)[:, None] ^ (columns & 7)[None, :]) + columns[None, :] * (64 // VECTOR)
    return vectors * 16 + (rows % VECTOR * (16 // VECTOR))[:, None]


@jit
def _store_accumulators(piece: tl.tensor, buffer: tl.tensor, output: Output) -> None:
    if output.vector == 8:
        sm90_shared.store_transposed(buffer, piece)
    else:
        sm90_shared.store_vectors(buffer + _staged(piece, output.vector), piece, 1)


@jit
def _large_tensors(tensors: Tensors) -> tl.tuple:
    """The tensors that have the output's shape, in their order in a stage."""
    found: tl.tuple = (tensors.sums.x,)
    if tensors.epilogue.residual is not None:
        found += (tensors.epilogue.residual,)
    if tensors.sums.y is not None:
        found += (tensors.sums.y,)
    if tensors.sums.shortcut_x is not None:
        found += (tensors.sums.shortcut_x,)
    return found


@jit
def _memory(reserved_bytes: tl.tensor, WARPGROUP: tl.constexpr, shape: Shape) -> tl.tensor:
    """The warpgroup's shared memory. It is looked up anew after the GEMM, which has no registers for addresses."""
    return sm90.shared_memory(reserved_bytes) + reserved_bytes - (WARPGROUP + 1) * shape.sums.size


@jit
def _stage_of(PIECE: tl.constexpr, memory: tl.tensor, shape: Shape) -> tl.tensor:
    return memory + shape.sums.first_stage + PIECE % shape.sums.stages * shape.sums.stage_bytes


@jit
def _copy_piece(
    like: tl.tensor,
    PIECE: tl.constexpr,
    memory: tl.tensor,
    item: Item,
    tensors: Tensors,
    axes: tl.tuple,
    output: Output,
    shape: Shape,
    FIRST_ROW: tl.constexpr,
) -> tl.tuple:
    """Starts the copies for a piece, which counts through all blocks. Returns their offsets and mask."""
    PIECES: tl.constexpr = shape.pixels // shape.piece
    row, column = tl.multiple_of(item.row + FIRST_ROW + 64 * (PIECE // PIECES), 64), PIECE % PIECES * shape.piece
    offsets, exists = places(like, row, tl.cast(column, tl.int32), item, axes, output, shape)
    stage = _stage_of(PIECE, memory, shape)
    first, wanted = _every(offsets, output.vector), _every(exists, output.vector)
    vectors, sources = _every(_elements(like), output.vector) // output.vector, _large_tensors(tensors)
    for i in tl.static_range(len(sources)):
        sm90.copy_async(stage + i * _PIECE + 16 * vectors, sources[i] + first, wanted, 16)
    if tensors.sums.mask is not None:  # the smallest copy is a word, which has the bits of 32 elements
        words = (tensors.sums.mask + 4 * (first >> 5)).to(tl.pointer_type(tl.int16))
        sm90.copy_async(stage + len(sources) * _PIECE + 4 * vectors, words, wanted, 4)
    return offsets, exists


@jit
def _load_vectors(channels: tl.tensor, groups: tl.tensor, exists: tl.tensor, sums: SumsInputs) -> tl.tuple:
    """The mean, invstd, scale and shift, and a shortcut's mean and invstd. The mean stands in for an absent one."""
    mean, invstd = tl.load(sums.mean + groups, exists, 0.0), tl.load(sums.invstd + groups, exists, 1.0)
    scale, shift, shortcut_mean, shortcut_invstd = mean, mean, mean, mean
    if sums.scale is not None:
        scale = tl.load(sums.scale + channels, exists, 0.0)
    if sums.shift is not None:
        shift = tl.load(sums.shift + channels, exists, 0.0)
    if sums.shortcut_x is not None:
        shortcut_mean = tl.load(sums.shortcut_mean + channels, exists, 0.0)
        shortcut_invstd = tl.load(sums.shortcut_invstd + channels, exists, 1.0)
    return mean, invstd, scale, shift, shortcut_mean, shortcut_invstd


@jit
def _terms(vectors: tl.tuple, sums: SumsInputs) -> tl.tuple:
    """The terms of c = x * factor - centre. Two more give a shortcut's c, or the activation's input from c."""
    mean, invstd, scale, shift, shortcut_mean, shortcut_invstd = vectors
    factor, inverse = gradient_factors(invstd)
    terms: tl.tuple = (factor, mean * factor)
    if sums.shortcut_x is not None:
        factor = gradient_factors(shortcut_invstd)[0]
        terms += (factor, shortcut_mean * factor)
    elif sums.y is None and sums.mask is None:
        gain = invstd * inverse * (scale.to(tl.float32) if sums.scale is not None else 1.0)
        terms += (gain, shift.to(tl.float32) if sums.shift is not None else factor * 0)
    return terms


@jit
def start_tile(
    piece: tl.tensor,
    reserved_bytes: tl.tensor,
    WARPGROUP: tl.constexpr,
    item: Item,
    tensors: Tensors,
    layout: MomentsLayout,
    axes: tl.tuple,
    output: Output,
    shape: Shape,
    FIRST_ROW: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tuple:
    """Starts the first copies, and a thread's loads for one channel: the norm's vectors and its partial result."""
    memory = _memory(reserved_bytes, WARPGROUP, shape)
    like = sm90_registers.for_memory(piece, True, output.vector)
    copies: tl.tuple = ()
    for i in tl.static_range(shape.sums.stages):
        copies += (_copy_piece(like, i, memory, item, tensors, axes, output, shape, FIRST_ROW),)
        sm90.commit_copies()
    rows = item.row + FIRST_ROW + sm90_registers.thread_numbers()
    channels, exists = (
        item.group * output.rows + rows,
        (sm90_registers.thread_numbers() < 64 * BLOCKS) & (rows < output.rows),
    )
    sample, tile = divide(item.pixel_tile, layout.sample_tiles, False)
    visit, partial = divide(tile, layout.partials, False)
    partial += sample * layout.partials.value
    for a in tl.static_range(len(axes)):
        partial = partial * len(axes[a].phases) + item.residues[a]
    at, is_written = 2 * partial * layout.channels + channels, exists & (visit > 0)
    earlier: tl.tuple = (tl.load(tensors.moments + at, is_written, 0.0),)
    earlier += (tl.load(tensors.moments + at + layout.channels, is_written, 0.0),)
    if tensors.sums.shortcut_x is not None:
        earlier += (tl.load(tensors.sums.shortcut_partials + at + layout.channels, is_written, 0.0),)
    groups = divide(sample * layout.channels + channels, layout.members, False)[0]
    return copies, _load_vectors(channels, groups, exists, tensors.sums), (at, exists, earlier)


@jit
def _finish_piece(
    piece: tl.tensor, stage: tl.tensor, copy: tl.tuple, terms: tl.tuple, tensors: Tensors, output: Output, shape: Shape
) -> tl.tuple:
    """Stores a piece. Returns each thread's sums over its pixels of it."""
    offsets, exists = copy
    COUNT: tl.constexpr = len(_large_tensors(tensors))
    loaded: tl.tuple = ()
    for i in tl.static_range(COUNT):
        addresses = stage + i * _PIECE + _elements(piece) * (16 // output.vector)
        loaded += (sm90_registers.widened(sm90_shared.load_shared(addresses, piece.dtype, output.vector)),)
    dy, centred = sm90_registers.widened(piece), loaded[0] * terms[0] - terms[1]
    if tensors.epilogue.residual is not None:
        dy += loaded[1]
    # What does not exist has been copied as zeros.
    if tensors.sums.mask is not None:
        first, vectors = _every(offsets, output.vector), _every(_elements(piece), output.vector) // output.vector
        half = sm90_shared.load_shared(stage + COUNT * _PIECE + 4 * vectors + (first >> 3 & 2), tl.int16, 1)
        bits = _repeated(half.to(tl.int32) >> (first & 15), piece)
        dz = tl.where(bits & (1 << sm90_registers.indices(piece)[0] % output.vector)[:, None] != 0, dy, 0.0)
        result = dz.to(piece.dtype)
    elif tensors.sums.y is not None:
        dz = tl.where(loaded[1 if tensors.epilogue.residual is None else 2] <= 0, 0.0, dy)
        result = dz.to(piece.dtype)
    else:
        result = piece if tensors.epilogue.residual is None else dy.to(piece.dtype)
        if shape.patch_axes or shape.phases > 1:  # only then has the GEMM results for pixels that do not exist
            dy = tl.where(exists, dy, 0.0)
        dz = activation_gradient(centred * terms[2] + terms[3], dy, output.activation)
    tl.store(tensors.out + offsets, result, exists)
    products: tl.tuple = (dz, dz * centred)
    if tensors.sums.shortcut_x is not None:
        products += (dz * (loaded[COUNT - 1] * terms[2] - terms[3]),)
    sums: tl.tuple = ()
    for kind in tl.static_range(len(products)):
        sums += (tl.sum(tl.reshape(products[kind], (64, 2, piece.shape[1] // 2)), 1),)
    return sums


@jit
def _added(sums: tl.tuple, more: tl.tuple) -> tl.tuple:
    totals: tl.tuple = ()
    for kind in tl.static_range(len(sums)):
        totals += (sums[kind] + more[kind],)
    return totals


@jit
def _update_partial(
    partial: tl.tuple, blocks: tl.tuple, memory: tl.tensor, tensors: Tensors, layout: MomentsLayout
) -> None:
    """Adds up the threads' sums through shared memory, where a column holds one sum of every row."""
    at, exists, earlier = partial
    COLUMNS: tl.constexpr = blocks[0][0].shape[1]
    COLUMN_BYTES: tl.constexpr = 256 * len(blocks)
    for block in tl.static_range(len(blocks)):
        for kind in tl.static_range(len(earlier)):
            rows, columns = sm90_registers.indices(blocks[block][kind])
            addresses = (memory + 4 * (64 * block + rows))[:, None] + ((kind * COLUMNS + columns) * COLUMN_BYTES)[
                None, :
            ]
            sm90_shared.store_vectors(addresses, blocks[block][kind], 4)
    tl.debug_barrier()
    totals: tl.tuple = ()
    own = memory + 4 * sm90_registers.thread_numbers() % COLUMN_BYTES
    for kind in tl.static_range(len(earlier)):
        total = sm90_shared.load_shared(own + kind * COLUMNS * COLUMN_BYTES, tl.float32, 1)
        for column in tl.static_range(1, COLUMNS):
            total += sm90_shared.load_shared(own + (kind * COLUMNS + column) * COLUMN_BYTES, tl.float32, 1)
        totals += (earlier[kind] + total,)
    for norm in tl.static_range(len(earlier) - 1):
        first = tensors.moments if norm == 0 else tensors.sums.shortcut_partials
        tl.store(first + at, totals[0], exists)
        tl.store(first + at + layout.channels, totals[1 + norm], exists)
    tl.debug_barrier()  # the next tile's copies overwrite the sums


@jit
def finish_tile(
    acc: tl.tuple,
    started: tl.tuple,
    reserved_bytes: tl.tensor,
    WARPGROUP: tl.constexpr,
    item: Item,
    tensors: Tensors,
    layout: MomentsLayout,
    axes: tl.tuple,
    output: Output,
    shape: Shape,
    FIRST_ROW: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = shape.pixels // shape.piece
    copies, vectors, partial = started
    memory = _memory(reserved_bytes, WARPGROUP, shape)
    like, buffers = sm90_registers.for_memory(acc[0], True, output.vector), memory + 4 * _TERM
    rounded: tl.tuple = ()
    for i in tl.static_range(len(acc)):  # in 16 bits, this frees half the registers
        rounded += (acc[i].to(tensors.out.dtype.element_ty),)
    rounded = sm90_registers.computed_here(rounded, item.row) if output.vector == 8 else rounded
    table = _terms(vectors, tensors.sums)
    for term in tl.static_range(len(table)):
        sm90_shared.store_vectors(memory + term * _TERM + 4 * sm90_registers.thread_numbers(), table[term], 1)
    _store_accumulators(rounded[0], buffers, output)
    tl.debug_barrier()
    blocks: tl.tuple = ()
    for i in tl.static_range(len(acc)):
        if i % PIECES == 0:
            terms: tl.tuple = ()
            for term in tl.static_range(len(table)):
                addresses = memory + term * _TERM + 4 * (64 * (i // PIECES) + sm90_registers.indices(like)[0])
                terms += (sm90_shared.load_shared(addresses, tl.float32, 4)[:, None],)
        addresses = buffers + i % 2 * _PIECE + _staged(like, output.vector)
        piece = sm90_shared.load_shared(addresses, tensors.out.dtype.element_ty, output.vector)
        if i + 1 < len(acc):
            _store_accumulators(rounded[i + 1], buffers + (i + 1) % 2 * _PIECE, output)
        sm90.wait_for_copies(shape.sums.stages - 1)
        found = _finish_piece(piece, _stage_of(i, memory, shape), copies[i], terms, tensors, output, shape)
        if i + shape.sums.stages < len(acc):
            copies += (_copy_piece(like, i + shape.sums.stages, memory, item, tensors, axes, output, shape, FIRST_ROW),)
        sm90.commit_copies()
        if i % PIECES == 0:
            sums = found
        else:
            sums = _added(sums, found)
        sums = sm90_registers.computed_here(sums, item.row)  # or the assembler puts the sums off, and their terms spill
        if i % PIECES == PIECES - 1:
            blocks += (sums,)
        tl.debug_barrier()
    _update_partial(partial, blocks, buffers, tensors, layout)
