"""The sm_90 wgrad kernel for larger filters in NCHW, which reads bands of whole rows in place.

GEMM mapping. As in `kernel.py` with a patch, for 64 of the gradient's channels and blocks of 64 of x's. A step takes
a band, which is contiguous in each plane. Its planes need not be aligned: it comes in a TMA box for each residue of the
channel's number modulo 8 (see `planes_kernel.py`), and the epilogue puts the channels back in order.

Transposing. Both bands go to channels last, in squares of 8 channels by 8 pixels. Each pixel can go to any row of
shared memory. That drops what was loaded for alignment, and leaves a gap of zeros after each row of the image. Both
operands get the same pitch, so a tap is the same shift for all pixels of a band.

Warp roles. One producer warp loads, and two more transpose the gradient. Two or three consumer warpgroups take a line
each. The first also transposes half of x a step ahead, and the last the other half just in time, so that one of them
always has WGMMAs to run.

Shared memory. Triton's scratch for the stores comes first. Above it lie the mbarriers and the stages (see `pipeline`).
Each has x and then the gradient, transposed in swizzled rows and as loaded in plain ones. Dropped pixels go last.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.kernels import sm90, sm90_registers, sm90_shared, sm90_wgmma
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.ops.conv.solvers.sm90.wgrad import tiles
from solvent.ops.conv.solvers.sm90.wgrad.tiles import Shape, Work
from solvent.runtime.language import gluon_jit, jit, tl
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier


class Band(NamedTuple):
    """One operand's bands, in pixels unless said."""

    channel_stride: int
    width: int
    height: int
    depth: int
    rows: int
    reciprocal: int  # of the width, times 2^16 and rounded up
    box: int  # an odd multiple of 8, so that eight loaded rows lie in different banks
    first: int  # the zeros before the first row, once transposed
    transposed: int  # its length then, with all that WGMMA reads
    transposed_bytes: int  # from the start of a stage
    loaded_bytes: int  # likewise


class Bands(NamedTuple):
    x: Band
    gradient: Band
    pitch: int  # of a transposed row
    dropped_bytes: int  # from the start of a stage


class Tensors(NamedTuple):
    """The kernel's per-call parameters."""

    x: tl.tensor  # a TMA descriptor, whose rows are eight planes long
    gradient: tl.tensor  # likewise
    out: tl.tensor


@jit
def _first_pixel(band: Band, place: tl.tuple) -> tl.tensor:
    """Where the band at `place` starts in its plane."""
    row = place[1]
    if len(place) > 3:
        row += place[2] * band.height
    return row * band.width


@jit
def _load(
    source: tl.tensor, band: Band, channel: tl.tensor, place: tl.tuple, stage: tl.tensor, loaded: tl.tensor
) -> None:
    first = _first_pixel(band, place)
    for residue in tl.static_range(8):
        corner = ((first + residue * band.channel_stride) & -8, channel >> 3, place[len(place) - 1])
        sm90.tma_load(source, corner, (), stage + band.loaded_bytes + 16 * residue * band.box, loaded)


@jit
def _producer(
    tensors: Tensors, work: Work, axes: tl.tuple, bands: Bands, memory: pipeline.Memory, shape: Shape
) -> None:
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    sm90.prefetch(tensors.x)
    sm90.prefetch(tensors.gradient)
    wait_for_earlier(shape.use_pdl)
    for number in range(tl.program_id(0), work.items, tl.num_programs(0)):
        item = tiles.item_of(number, work, shape)
        channels, shifts = tiles.loads(item, work, axes, shape)
        for step in range(item.first_step, item.last_step):
            # The stage's last loads are free once they are transposed, which is what the consumers wait for.
            pipeline.consumer_wait(base, memory.b, pipeline.State(state.stage, state.phase ^ 1), 1)
            stage, loaded = pipeline.stage(base, memory.b, state)
            sm90.mbarrier_expect_tx(loaded, memory.b.load_bytes)
            _load(tensors.x, bands.x, channels[0], tiles.x_place(step, shifts[0], axes, shape), stage, loaded)
            row = item.group * work.rows + item.row
            _load(tensors.gradient, bands.gradient, row, tiles.patch_place(step, axes), stage, loaded)
            state = pipeline.advance(memory.b, state)


@jit
def _clear(buffer: tl.tensor, first: tl.tensor, end: tl.tensor, WARPS: tl.constexpr) -> None:
    """Fills these rows of 128 bytes with zeros."""
    rows, columns = sm90_shared.stage_indices(4 * WARPS, 64, 8, 8, WARPS)
    offsets = 128 * rows[:, None] + 2 * columns[None, :]
    for row in range(first, end, 4 * WARPS):
        sm90_shared.store_shared(buffer + 128 * row + offsets, buffer, 128 * end, (offsets * 0).to(tl.float16))


@jit
def _clear_stages(band: Band, base: tl.tensor, pipe: pipeline.Pipeline) -> None:
    """Once is enough, as no pixel is ever written to a gap."""
    for stage in range(pipe.stages):
        _clear(base + pipe.start + stage * pipe.stage_bytes + band.transposed_bytes, 0, band.transposed, 4)


@jit
def _transpose(
    band: Band,
    bands: Bands,
    place: tl.tuple,
    base: tl.tensor,
    pipe: pipeline.Pipeline,
    state: pipeline.State,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Transposes a part of the stage's band, once it has come and there is room. Rows outside the image get zeros."""
    low = tl.minimum(tl.maximum(-place[1], 0), band.rows)
    high = tl.maximum(tl.minimum(band.height - place[1], band.rows), low)
    if len(place) > 3:
        high = tl.where((place[2] >= 0) & (place[2] < band.depth), high, low)
    first, count = low * band.width, (high - low) * band.width
    stage, loaded = pipeline.stage(base, pipe, state)
    buffer = stage + band.transposed_bytes
    # A lane names a channel of each square that it helps to read, and a pixel of each that it helps to write.
    threads, squares = sm90_shared.stage_indices(32 * WARPS, 4, 4, 1, WARPS)
    lanes, ahead, along = threads[:, None] % 64, threads[:, None] // 64 * 32, 8 * squares[None, :]
    residue, dropped = lanes // 8, stage + bands.dropped_bytes + 16 * lanes
    sources = stage + band.loaded_bytes + 2 * (lanes * band.box + ahead)
    pixels = ahead + lanes % 8 - ((_first_pixel(band, place) + residue * band.channel_stride) & 7)
    pipeline.wait_until_empty(loaded, state)
    if PART < PARTS - 1:  # only x has rows above the image
        _clear(buffer, 0, low * bands.pitch, WARPS)
    else:
        _clear(buffer, high * bands.pitch, band.rows * bands.pitch, WARPS)
    sm90.mbarrier_wait(loaded, state.phase)
    for start in range((first & -8) + 16 * WARPS * PART, first + count + 7, 16 * WARPS * PARTS):
        pixel = start + pixels + along
        row = band.first + pixel + (pixel * band.reciprocal >> 16) * (bands.pitch - band.width)
        is_kept = (pixel - first).to(tl.uint32) < count.to(tl.uint32)
        targets = tl.where(is_kept, buffer + sm90_shared.swizzled(128 * row + 16 * residue, 128), dropped)
        sm90_shared.copy_transposed(sources + 2 * start + 2 * along, targets)
    pipeline.rewriter_release(loaded)


@jit
def _gradient_transposer(
    tensors: Tensors, work: Work, axes: tl.tuple, bands: Bands, memory: pipeline.Memory, shape: Shape
) -> None:
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    for number in range(tl.program_id(0), work.items, tl.num_programs(0)):
        item = tiles.item_of(number, work, shape)
        for step in range(item.first_step, item.last_step):
            _transpose(bands.gradient, bands, tiles.patch_place(step, axes), base, memory.b, state, 0, 1, 2)
            state = pipeline.advance(memory.b, state)


@jit
def _in_order(pieces: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    """64 neighbouring columns, from the eight pieces that have a residue each. No value leaves its thread."""
    pairs: tl.tuple = ()
    for residue in tl.static_range(4):
        pairs += (sm90_registers.interleaved(pieces[FIRST + residue], pieces[FIRST + residue + 4]),)
    return sm90_registers.interleaved(
        sm90_registers.interleaved(pairs[0], pairs[2]), sm90_registers.interleaved(pairs[1], pairs[3])
    )


@jit
def _consumer(
    LINE: tl.constexpr,
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    bands: Bands,
    memory: pipeline.Memory,
    shape: Shape,
) -> None:
    base, state, gradient = sm90.shared_memory(memory.size), pipeline.initial_state(), bands.gradient
    wait_for_earlier(shape.use_pdl)
    for number in range(tl.program_id(0), work.items, tl.num_programs(0)):
        item = tiles.item_of(number, work, shape)
        _, shifts = tiles.loads(item, work, axes, shape)
        if LINE == 0:
            first = tiles.x_place(item.first_step, shifts[0], axes, shape)
            _transpose(bands.x, bands, first, base, memory.b, state, 0, 2, 4)
        acc = sm90_wgmma.zeros(8 * shape.blocks, 8)
        for step in range(item.first_step, item.last_step):
            place, following = tiles.patch_place(step, axes), pipeline.advance(memory.b, state)
            if LINE == 0:  # noqa: SIM102 (the outer test is made by the compiler)
                if step + 1 < item.last_step:
                    ahead = tiles.x_place(step + 1, shifts[0], axes, shape)
                    _transpose(bands.x, bands, ahead, base, memory.b, following, 0, 2, 4)
            if shape.lines - 1 == LINE:
                _transpose(bands.x, bands, tiles.x_place(step, shifts[0], axes, shape), base, memory.b, state, 1, 2, 4)
            stage, free = pipeline.consumer_wait(base, memory.b, state, 1)
            left = stage + gradient.transposed_bytes
            right = stage + bands.x.transposed_bytes + LINE * work.line_bytes + 128 * shifts[0][0]
            rows = tl.minimum(gradient.rows, gradient.height - place[1])
            for term in range(0, (rows - 1) * bands.pitch + gradient.width, shape.pixels):
                acc = sm90_wgmma.wgmma(
                    acc,
                    left + 128 * term,
                    (128, True, 1024, 0),
                    right + 128 * term,
                    (128, True, 1024, work.block_bytes),
                    1,
                    shape.pixels,
                    shape.dtype,
                )
            acc = sm90_wgmma.wgmma_wait(acc)
            sm90.mbarrier_arrive(free)
            state = following
        for block in tl.static_range(shape.blocks):
            result = sm90_registers.for_memory(_in_order(acc, 8 * block), False, 4).to(tensors.out.dtype.element_ty)
            filters, _channels = sm90_registers.indices(result)
            line, column = tl.cast(LINE, tl.int32), tl.cast(64 * block, tl.int32)
            tiles.store(result, filters % 8 * 8 + filters // 8, line, column, item, tensors.out, work, axes, shape)


@gluon_jit
def sm90_wgrad_bands(
    x: tl.tensor,
    gradient: tl.tensor,
    out: tl.tensor,
    work: Work,
    axes: tl.tuple,
    bands: Bands,
    memory: pipeline.Memory,
    shape: Shape,
) -> None:
    gdc_launch_dependents(shape.use_pdl)
    _clear_stages(bands.x, sm90.shared_memory(memory.size), memory.b)
    _clear_stages(bands.gradient, sm90.shared_memory(memory.size), memory.b)
    pipeline.init_barriers(memory, shape.lines, 10)  # two warpgroups and two warps transpose each stage
    sm90.specialize(
        _consumer,
        shape.lines,
        (_gradient_transposer, _producer),
        (2, 1),
        (Tensors(x, gradient, out), work, axes, bands, memory, shape),
    )
