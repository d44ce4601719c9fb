"""The sm_90 kernel for fprop and dgrad that reads and writes NCHW in place, at any alignment.

GEMM mapping. M = pixels, N = a group's output channels, K = filter taps times a group's source channels. The pixels are
WGMMA's A, which threads gather from shared memory into registers. So a tap, a stride or a plane's misalignment only
changes an address, and one load of the source serves all taps.

Warp roles. One producer warp loads the weights by TMA. Two load windows of the source by `cp.async`, or one loads whole
images by bulk copies. Two or three consumer warpgroups share a tile's pixels. While one gathers, the others keep the
tensor cores busy.

Shared memory. The mbarriers, the source's stages and the weights' stages come first (see `pipeline`). A buffer follows,
from which bulk copies store some channels of a tile at a time. Source and output lie in rows (see `rows.py`).
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.kernels import sm90, sm90_gather, sm90_registers, sm90_wgmma
from solvent.ops.conv.solvers.epilogue import Epilogue, apply_epilogue, load_norm
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.ops.conv.solvers.sm90.fprop_dgrad.arguments import Item, Phase, Work
from solvent.ops.conv.solvers.sm90.fprop_dgrad.items import first_tap, item_count, next_tap, numbered_item
from solvent.ops.conv.solvers.sm90.fprop_dgrad.weights import weights_producer
from solvent.ops.conv.solvers.sm90.gather.rows import (
    Part,
    Planes,
    clear,
    load_images,
    load_rows,
    plane_start,
    store_images,
    store_rows,
)
from solvent.runtime.indexing import FastDivmod, divide, within
from solvent.runtime.language import gluon_jit, jit, tl
from solvent.runtime.launch import Fixed, Integer
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier


class Axis(NamedTuple):
    length: FastDivmod  # in pixels of the output
    first: int  # where the first of them starts in the source
    step: int
    dilation: int
    size: int  # of the source
    stride: int
    out_step: int
    weight_step: int
    phases: tuple[Phase, ...]


class Layer(NamedTuple):
    source: Planes
    out: Planes
    pixels: int
    skipped_images: int  # see `load_rows`
    window_offset: int  # from the position that a tile's first pixel reads first, to the start of its window
    tile_step: int  # in pixels
    rounding: int  # see `store_rows`
    row_offsets: tuple[int, ...]  # of every eighth row in a stage. As arguments, they cost a load no instruction.
    stage_rows: int  # `shape.depth`, which would unroll the loads into a chain that waits for one register
    is_ragged: int  # see `store_rows`
    tile_images: int  # if they are whole
    buffer_bytes: int  # for the output
    bias_stride: int


class Shape(NamedTuple):
    """The constants that are compiled into the kernel."""

    dtype: Integer
    itemsize: Integer
    rows: Integer  # channels in a tile
    pixels: Integer
    depth: Integer
    consumers: Integer
    loaders: Integer  # the warps that load windows, or 0 for whole images
    in_pairs: Integer  # whether a thread's two pixels are neighbours in the source, for one access
    has_gaps: Integer  # whether a stride leaves zeros between the output's pixels
    stored_rows: Integer  # the channels that are stored at a time
    patch_axes: Integer  # the axes whose taps share a load: all
    use_pdl: Integer
    activation: tuple[Integer, ...]
    phases: Integer = Fixed(1)  # this and the rest are features of `sm90_fprop_dgrad`, whose helpers ask for them
    multicast: Integer = Fixed(1)
    gathers_moments: Integer = Fixed(False)
    skipped_terms: Integer = Fixed(0)
    cluster_bytes: Integer = Fixed(0)


class Tensors(NamedTuple):
    weights: tl.tensor  # a TMA descriptor
    source: tl.tensor
    out: tl.tensor
    epilogue: Epilogue


@jit
def _locate(pixel: tl.tensor, axes: tl.tuple, layer: Layer) -> tl.tuple:
    """The image of an output pixel, and where its first tap reads the source: as a position, and along each axis."""
    image, position = pixel, 0
    places: tl.tuple = ()
    for a in tl.static_range(len(axes)):
        image, index = divide(image, axes[a].length, False)
        places += (axes[a].first + index * axes[a].step,)
        position += places[a] * axes[a].stride
    return image, position + image * layer.source.pitch.value, places


@jit
def _pixels(item: Item, BLOCK: tl.constexpr, indices: tl.tensor, layer: Layer, shape: Shape) -> tl.tensor:
    """The pixels of a block's rows. After whole images, the spare rows repeat the last."""
    rows, second, last = 64 * BLOCK + indices[:, None], 0, layer.tile_step - 1
    if shape.in_pairs:
        rows, second, last = (rows & -16) + (rows & 7) * 2, rows >> 3 & 1, last - 1
    return item.pixel_tile * layer.tile_step + (rows if shape.loaders else tl.minimum(rows, last)) + second


@jit
def _window_start(item: Item, axes: tl.tuple, layer: Layer, shape: Shape) -> tl.tensor:
    position = _locate(item.pixel_tile * layer.tile_step, axes, layer)[1]
    return (position + layer.window_offset) & -(16 // shape.itemsize)


@jit
def _source_producer(
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    layer: Layer,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    wait_for_earlier(shape.use_pdl)
    for number in range(item_count(work)):
        item = numbered_item(number, work, axes, shape)
        start = _window_start(item, axes, layer, shape) + layer.skipped_images * layer.source.pitch.value
        for channel in range(0, work.depth, shape.depth):
            first, left = item.group * work.depth + channel, work.depth - channel
            buffer, loaded = pipeline.stage(base, memory.b, state)
            pipeline.wait_until_empty(loaded, state)
            if shape.loaders == 0:
                image = item.pixel_tile * layer.tile_images
                images = tl.minimum(layer.source.images - image, layer.tile_images)
                load_images(
                    buffer, loaded, tensors.source, layer.source, image, images, first, tl.minimum(left, shape.depth)
                )
            else:
                load_rows(
                    buffer,
                    tensors.source,
                    layer.source,
                    start,
                    layer.skipped_images,
                    first,
                    left,
                    layer.stage_rows,
                    shape.loaders,
                )
                sm90_gather.arrive_when_loaded(pipeline.rewritten_barrier(loaded))
            state = pipeline.advance(memory.b, state)
    sm90.commit_copies()
    sm90.wait_for_copies(0)


@jit
def _out_place(pixel: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """The image of a pixel, and its offset in the output's plane."""
    image, offset = pixel, 0
    for a in tl.static_range(len(axes)):
        image, index = divide(image, axes[a].length, False)
        offset += index * axes[a].out_step
    return image, offset


@jit
def _finished(
    piece: tl.tensor,
    row: tl.tensor,
    pixel: tl.tensor,
    item: Item,
    tensors: Tensors,
    axes: tl.tuple,
    layer: Layer,
    shape: Shape,
) -> tl.tensor:
    """Applies the epilogue to a piece whose channels start at `row`."""
    epilogue, rows = tensors.epilogue, row + sm90_registers.indices(piece)[1][None, :]
    channel, exists = item.group * layer.out.channels + rows, rows < layer.out.channels
    gain, bias, residual = None, None, None
    if epilogue.bias is not None:
        bias = tl.load(epilogue.bias + channel * layer.bias_stride, exists, 0.0)
    if epilogue.var is not None:
        gain, bias = load_norm(bias, epilogue, channel, exists)
    if epilogue.residual is not None:
        image, offset = _out_place(pixel, axes)
        offsets = plane_start(layer.out, image, channel) + offset
        residual = tl.load(epilogue.residual + offsets, exists & (pixel < layer.pixels), 0.0)
    return apply_epilogue(piece, gain, bias, residual, epilogue, shape.activation).to(tensors.out.dtype.element_ty)


@jit
def _synchronize(barrier: tl.tensor, PHASE: tl.constexpr) -> None:
    """Waits for all consumers."""
    sm90.mbarrier_arrive(barrier)
    sm90.mbarrier_wait(barrier, PHASE)


@jit
def _store_tile(
    WARPGROUP: tl.constexpr,
    acc: tl.tuple,
    item: Item,
    tensors: Tensors,
    axes: tl.tuple,
    layer: Layer,
    memory: pipeline.Memory,
    shape: Shape,
) -> None:
    """All consumers write some channels to the buffer, and then start to store them."""
    VECTOR: tl.constexpr = 16 // shape.itemsize
    BLOCKS: tl.constexpr = shape.pixels // 64 // shape.consumers
    base, out, first_pixel = sm90.shared_memory(memory.size), layer.out, item.pixel_tile * layer.tile_step
    buffer, barrier = base + memory.size - layer.buffer_bytes, pipeline.ordering_barrier(base, memory, 0)
    first_image, first = _out_place(first_pixel, axes)
    end_image, end = _out_place(tl.minimum(first_pixel + layer.tile_step, layer.pixels), axes)
    first, images = first + first_image * out.pitch.value, end_image - first_image + (end > 0).to(tl.int32)
    part = Part(first & -VECTOR, first, end + end_image * out.pitch.value, first_image, images)
    channel = item.group * out.channels + item.row
    indices, columns = sm90_registers.indices(acc[0])
    pixels: tl.tuple = ()
    places: tl.tuple = ()
    for block in tl.static_range(BLOCKS):
        pixels += (_pixels(item, WARPGROUP * BLOCKS + block, indices, layer, shape),)
        image, offset = _out_place(pixels[block], axes)
        shift = plane_start(out, image, channel + columns[None, :]) & (VECTOR - 1 if shape.loaders else 0)
        position = image * out.pitch.value + offset + shift - part.start
        places += (buffer + columns[None, :] * out.row_bytes + position * shape.itemsize,)
    for done in tl.static_range(0, shape.rows, shape.stored_rows):
        pieces: tl.tuple = ()
        for row in tl.static_range(done, min(done + shape.stored_rows, shape.rows), 8):  # first, to overlap their loads
            for block in tl.static_range(BLOCKS):
                piece = acc[(block * shape.rows + row) // 8]
                pieces += (_finished(piece, item.row + row, pixels[block], item, tensors, axes, layer, shape),)
        sm90.wait_for_stored_runs()
        _synchronize(barrier, 0)
        if shape.has_gaps and done == 0:  # later channels take the same places
            clear(buffer, layer.buffer_bytes, 4, WARPGROUP, shape.consumers)
            _synchronize(barrier, 1)
            _synchronize(barrier, 0)
        for i in tl.static_range(len(pieces)):
            addresses = places[i % BLOCKS] + i // BLOCKS * 8 * out.row_bytes
            sm90_gather.store_elements(addresses, pieces[i], shape.in_pairs and not shape.has_gaps)
        sm90.fence_proxy_async()
        _synchronize(barrier, 1)
        channels = tl.minimum(out.channels - item.row - done, min(shape.rows - done, shape.stored_rows))
        if shape.loaders > 0:
            store_rows(
                buffer,
                tensors.out,
                out,
                part,
                channel + done,
                channels,
                layer.rounding,
                layer.is_ragged,
                shape.stored_rows,
                WARPGROUP,
                shape.consumers,
            )
        elif WARPGROUP == 0:
            store_images(buffer, tensors.out, out, part, channel + done, channels)


@jit
def _consumer(
    WARPGROUP: tl.constexpr,
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    layer: Layer,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    SIZE: tl.constexpr = shape.itemsize
    BLOCKS: tl.constexpr = shape.pixels // 64 // shape.consumers
    base, source = sm90.shared_memory(memory.size), layer.source
    weight_state, source_state = pipeline.initial_state(), pipeline.initial_state()
    wait_for_earlier(shape.use_pdl)
    for number in range(item_count(work)):
        item = numbered_item(number, work, axes, shape)
        acc = sm90_wgmma.zeros(BLOCKS * shape.rows // 8, 8)
        indices, columns = sm90_registers.indices(acc[0])
        terms = (columns if SIZE == 2 else columns // 2 + columns % 2 * 4)[None, :]
        start = _window_start(item, axes, layer, shape)
        offsets: tl.tuple = ()
        places: tl.tuple = ()
        for block in tl.static_range(BLOCKS):
            pixel = _pixels(item, WARPGROUP * BLOCKS + block, indices, layer, shape)
            image, position, along = _locate(pixel, axes, layer)
            shift = plane_start(source, image, item.group * work.depth + terms) & (
                16 // SIZE - 1 if shape.loaders else 0
            )
            offsets += (terms * source.row_bytes + (position + shift - start) * SIZE,)
            places += (along,)
        tap = first_tap(len(axes))
        for _step in range(work.chunks * item.reuses):
            rows, source_free = pipeline.consumer_wait(base, memory.b, source_state, shape.loaders)
            weights, weights_free = pipeline.consumer_wait(base, memory.a, weight_state, 0)
            for a in tl.static_range(len(axes)):
                rows += tap[a] * axes[a].dilation * axes[a].stride * SIZE
            addresses: tl.tuple = ()
            masks: tl.tuple = ()
            for block in tl.static_range(BLOCKS):
                inside = True
                for a in tl.static_range(len(axes)):
                    inside &= within(places[block][a] + tap[a] * axes[a].dilation, axes[a].size, False)
                addresses += (offsets[block] + rows,)
                if not shape.in_pairs:
                    masks += (tl.cast(inside, tl.int32),)
            acc = sm90_gather.gathered_wgmma(
                acc,
                addresses,
                masks,
                layer.row_offsets,
                weights,
                matrices.a,
                shape.depth,
                shape.dtype,
                4 if shape.consumers == 3 else 2,
            )
            sm90.mbarrier_arrive(weights_free)
            weight_state = pipeline.advance(memory.a, weight_state)
            tap, wrapped = next_tap(tap, item.taps, 0)
            if wrapped == 1:
                sm90.mbarrier_arrive(source_free)
                source_state = pipeline.advance(memory.b, source_state)
        _store_tile(WARPGROUP, acc, item, tensors, axes, layer, memory, shape)
    sm90.wait_for_stored_runs()


@gluon_jit
def sm90_gather_fprop_dgrad(
    weights: tl.tensor,
    source: tl.tensor,
    out: tl.tensor,
    epilogue: Epilogue,
    work: Work,
    axes: tl.tuple,
    layer: Layer,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    gdc_launch_dependents(shape.use_pdl)
    pipeline.init_barriers(memory, shape.consumers, 32 * shape.loaders)
    sm90.specialize(
        _consumer,
        shape.consumers,
        (_source_producer, weights_producer),
        (max(1, shape.loaders), 1),
        (Tensors(weights, source, out, epilogue), work, axes, layer, memory, matrices, shape),
    )
