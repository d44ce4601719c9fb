"""The epilogue of the sm_90 fprop and dgrad kernel: a consumer warpgroup finishes its accumulators, and stores them.

The epilogue has no buffer of its own in shared memory: `for_memory` converts each piece to the layout in which it
is stored, through the compiler's scratch where that takes any.
"""

from __future__ import annotations

from solvent.kernels import sm90_registers
from solvent.ops.conv.solvers.epilogue import Epilogue, add_and_activate, apply_epilogue, load_norm
from solvent.ops.conv.solvers.operands import add_vectorized
from solvent.ops.conv.solvers.sm90.fprop_dgrad import cluster_sums, moments
from solvent.ops.conv.solvers.sm90.fprop_dgrad.arguments import Item, MomentsLayout, Output, Shape, Tensors
from solvent.runtime.indexing import divide
from solvent.runtime.language import jit, tl


@jit
def _index(value: tl.tensor, shape: Shape) -> tl.tensor:
    return tl.cast(value, tl.int64 if shape.index_64 else tl.int32)


@jit
def pixel_places(column: tl.tensor, item: Item, axes: tl.tuple, output: Output, shape: Shape) -> tl.tuple:
    """The output offsets of a tile's columns, and which of them exist."""
    PIXEL_VECTOR: tl.constexpr = output.vector if output.pixels_fastest else 1
    if shape.patch_axes:
        image = item.pixel_tile
    else:
        image = item.pixel_tile * shape.pixels + column
    offsets = _index(column * 0, shape)
    exists = column >= 0 if shape.patch_axes else image < output.pixels
    if shape.patch_axes == 0 and shape.phases == 1:
        for a in tl.static_range(len(output.view.axes)):
            image, position = divide(image, output.view.axes[a].length, False)
            offsets += _index(position, shape) * output.view.axes[a].stride
    else:
        for a in tl.static_range(len(axes)):
            image, position = divide(image, axes[a].length, False)
            if a == 0 and shape.patch_axes:
                position = position * shape.width + column % shape.width
            elif a < shape.patch_axes:
                position = position * (shape.pixels // shape.width) + column // shape.width
            if len(axes[a].phases) > 1:
                position = position * len(axes[a].phases) + item.residues[a]
            exists &= position < axes[a].out_size
            offsets += _index(position, shape) * axes[a].out_stride
        if PIXEL_VECTOR > 1:
            exists = tl.max_constancy(exists, PIXEL_VECTOR)
    batch_stride = output.view.batch_stride
    if shape.index_64:
        batch_stride += _index(output.batch_stride_high, shape) * 2**30
    return add_vectorized(offsets, image * batch_stride, PIXEL_VECTOR), exists


@jit
def places(
    piece: tl.tensor, row: tl.tensor, column: tl.tensor, item: Item, axes: tl.tuple, output: Output, shape: Shape
) -> tl.tuple:
    rows, columns = sm90_registers.indices(piece)
    offsets, exists = pixel_places(column + columns, item, axes, output, shape)
    rows += row
    channels = _index(item.group * output.rows + rows, shape) * output.view.channel_stride
    return channels[:, None] + offsets[None, :], (rows < output.rows)[:, None] & exists[None, :]


@jit
def _load_bias(rows: tl.tensor, item: Item, epilogue: Epilogue, output: Output) -> tl.tensor:
    return tl.load(epilogue.bias + (item.group * output.rows + rows) * output.bias_stride, rows < output.rows, 0.0)


@jit
def load_norms(
    piece: tl.tensor, item: Item, epilogue: Epilogue, output: Output, first_row: tl.tensor, BLOCKS: tl.constexpr
) -> tl.tuple:
    """Loads the gain and bias of each block of rows. A thread needs two of each while its values lie as in `piece`."""
    norms: tl.tuple = ()
    for block in tl.static_range(BLOCKS):
        bias, rows = None, item.row + first_row + 64 * block + sm90_registers.indices(piece)[0]
        if epilogue.bias is not None:
            bias = _load_bias(rows, item, epilogue, output)
        channel, exists = item.group * output.rows + rows, rows < output.rows
        gain, bias = load_norm(bias, epilogue, channel, exists)
        if epilogue.alpha is not None:
            gain *= tl.cast(epilogue.alpha, tl.float32)
        norms += ((gain, bias),)
    return norms


@jit
def normalized(acc: tl.tuple, norms: tl.tuple) -> tl.tuple:
    """Applies the frozen batch norm to all pieces at once, which frees its registers for the stores."""
    pieces: tl.tuple = ()
    for i in tl.static_range(len(acc)):
        gain, bias = norms[i // (len(acc) // len(norms))]
        pieces += (acc[i] * gain[:, None] + bias[:, None],)
    return pieces


@jit
def load_residuals(
    piece: tl.tensor,
    earlier: tl.tuple,
    COUNT: tl.constexpr,
    item: Item,
    epilogue: Epilogue,
    axes: tl.tuple,
    output: Output,
    shape: Shape,
    FIRST_ROW: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tuple:
    """Extends `earlier` to the residual's first COUNT pieces, in the order and the layout of the stores."""
    like = sm90_registers.for_memory(piece, not output.pixels_fastest, output.vector)
    residuals = earlier
    for i in tl.static_range(len(earlier), COUNT):
        row = tl.multiple_of(item.row + FIRST_ROW + 64 * (i % BLOCKS), 64)
        offsets, mask = places(like, row, tl.cast(i // BLOCKS * shape.piece, tl.int32), item, axes, output, shape)
        residuals += (tl.load(epilogue.residual + offsets, mask, 0.0),)
    return residuals


@jit
def _load_sample_bias(
    rows: tl.tensor, item: Item, epilogue: Epilogue, moments_layout: MomentsLayout, output: Output
) -> tl.tensor:
    """The `SampleBias` of a tile that lies in one sample, as it does if moments are gathered."""
    sample = divide(item.pixel_tile, moments_layout.sample_tiles, False)[0]
    first = epilogue.residual + (item.group * output.rows + sample * output.sample_bias.stride)  # type: ignore[union-attr]
    return tl.load(first + rows, rows < output.rows, 0.0)


@jit
def _store(
    piece: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    item: Item,
    out: tl.tensor,
    epilogue: Epilogue,
    axes: tl.tuple,
    output: Output,
    shape: Shape,
) -> tl.tensor:
    """Finishes and stores a piece, and returns the rounded values.

    It loads a bias or a residual that is not given. Only that of a residual takes the values out of their layout.
    """
    row = tl.multiple_of(row + item.row, 64)
    if epilogue.residual is not None and residual is None:
        piece = sm90_registers.for_memory(piece, not output.pixels_fastest, output.vector)
        offsets, mask = places(piece, row, column, item, axes, output, shape)
        if len(output.sample_bias) > 0:
            rows, columns = sm90_registers.indices(piece)
            pixels = pixel_places(column + columns, item, axes, output, shape)[0]
            samples = divide(pixels, output.sample_bias.out_stride, False)[0] * output.sample_bias.stride
            offsets = (item.group * output.rows + row + rows)[:, None] + samples[None, :]
        residual = tl.load(epilogue.residual + offsets, mask, 0.0)
    if epilogue.var is not None:  # `normalized` has applied alpha and the bias
        piece = add_and_activate(piece, residual, epilogue, output.activation)
    else:
        if epilogue.bias is not None and bias is None:
            bias = _load_bias(row + sm90_registers.indices(piece)[0], item, epilogue, output)[:, None]
        piece = apply_epilogue(piece, None, bias, residual, epilogue, output.activation)
    rounded = piece.to(out.dtype.element_ty)
    result = sm90_registers.for_memory(rounded, not output.pixels_fastest, output.vector)
    offsets, mask = places(result, row, column, item, axes, output, shape)
    tl.store(out + item.split * output.split_stride + offsets, result, mask)
    return rounded


@jit
def store_tile(
    acc: tl.tuple,
    residuals: tl.tuple,
    item: Item,
    tensors: Tensors,
    moments_layout: MomentsLayout,
    axes: tl.tuple,
    output: Output,
    shape: Shape,
    FIRST_ROW: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """`residuals` are the pieces that were loaded before the GEMM. Each store frees the registers for two more."""
    PIECES: tl.constexpr = shape.pixels // shape.piece
    AHEAD: tl.constexpr = shape.residuals_ahead
    KEEPS_LAYOUT: tl.constexpr = shape.gathers_moments or AHEAD > 0
    epilogue = tensors.epilogue
    found: tl.tuple = ()
    partials: tl.tuple = ()
    biases: tl.tuple = ()
    sample_biases: tl.tuple = ()
    if shape.gathers_moments:
        size = moments.extents(item, axes, output, shape)
    for block in tl.static_range(BLOCKS if KEEPS_LAYOUT else 0):
        rows = item.row + FIRST_ROW + 64 * block + sm90_registers.indices(acc[0])[0]
        if epilogue.bias is not None and epilogue.var is None:
            biases += (_load_bias(rows, item, epilogue, output)[:, None],)
        if len(output.sample_bias) > 0:
            sample_biases += (_load_sample_bias(rows, item, epilogue, moments_layout, output)[:, None],)
    for i in tl.static_range(len(acc)):
        piece = acc[i % BLOCKS * PIECES + i // BLOCKS]
        row, column = tl.cast(FIRST_ROW + 64 * (i % BLOCKS), tl.int32), tl.cast(i // BLOCKS * shape.piece, tl.int32)
        bias = biases[i % BLOCKS] if len(biases) > 0 else None
        residual = sample_biases[i % BLOCKS] if len(sample_biases) > 0 else None
        if KEEPS_LAYOUT and epilogue.residual is not None and len(sample_biases) == 0:
            residuals = load_residuals(
                piece,
                residuals,
                min(len(acc), AHEAD + 2 * i) if AHEAD > 0 else i + 1,
                item,
                epilogue,
                axes,
                output,
                shape,
                FIRST_ROW,
                BLOCKS,
            )
            residual = sm90_registers.converted(residuals[i], piece)
        rounded = _store(piece, bias, residual, row, column, item, tensors.out, epilogue, axes, output, shape)
        if shape.gathers_moments:
            earlier = found[i - BLOCKS] if i >= BLOCKS else ()
            found += (moments.measured(rounded, earlier, size, shape, i // BLOCKS * shape.piece),)
            if i // BLOCKS == PIECES // 2:  # by now there are free registers, and the other pieces hide the wait
                partials += (
                    moments.load_partial(tensors.moments, rounded, item.row + row, item, moments_layout, axes, output),
                )
    for block in tl.static_range(len(partials)):
        moments.update_partial(partials[block], found[(PIECES - 1) * BLOCKS + block], size, moments_layout)


@jit
def store_sums(
    acc: tl.tuple,
    buffer: tl.tensor,
    splits: tl.tensor,
    item: Item,
    tensors: Tensors,
    axes: tl.tuple,
    output: Output,
    shape: Shape,
    FIRST_ROW: tl.constexpr,
) -> None:
    """Finishes and stores the pieces that this program adds up for its cluster."""
    PIECES: tl.constexpr = shape.pixels // shape.piece
    for i in range(item.split, len(acc), splits):
        piece, row = cluster_sums.summed(acc[0], buffer, i, item.split, splits), FIRST_ROW + i // PIECES * 64
        if tensors.epilogue.var is not None:
            piece = normalized((piece,), load_norms(piece, item, tensors.epilogue, output, row, 1))[0]
        _store(
            piece, None, None, row, i % PIECES * shape.piece, item, tensors.out, tensors.epilogue, axes, output, shape
        )
