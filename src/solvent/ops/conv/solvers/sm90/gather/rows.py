"""Moves a tile's pixels between an NCHW tensor and shared memory, in aligned vectors, however the planes are aligned.

Shared memory has a row for each channel. Each plane (one channel of one image) is taken from the last aligned address
before it, so its elements lie up to a vector's length further on in the row. To leave room for that, the planes of
successive images are `pitch` apart. A `position` counts elements so, from the first image on, and a row holds a
window of positions.

Whole images need none of that. Each is moved in one piece, and lies `pitch` after the one before it.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.kernels import sm90, sm90_gather, sm90_registers, sm90_shared
from solvent.runtime.indexing import FastDivmod, divide
from solvent.runtime.language import jit, tl


class Planes(NamedTuple):
    """An NCHW tensor with contiguous planes, and its rows in shared memory."""

    images: int
    channels: int  # in a group
    size: int
    batch_stride: int
    channel_stride: int
    pitch: FastDivmod
    window: int
    row_bytes: int


@jit
def plane_start(planes: Planes, image: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return image * planes.batch_stride + channel * planes.channel_stride


@jit
def load_rows(
    buffer: tl.tensor,
    tensor: tl.tensor,
    planes: Planes,
    start: tl.tensor,
    skipped_images: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    count: tl.tensor,
    WARPS: tl.constexpr,
) -> None:
    """Starts to load the window from `start`, for `count` channels from `channel`. Rows past `channels` become zero.

    Positions start `skipped_images` before the tensor, so that none in the padding is negative.
    """
    SIZE: tl.constexpr = tensor.dtype.element_ty.primitive_bitwidth // 8
    VECTOR: tl.constexpr = 16 // SIZE
    rows, lanes = sm90_shared.stage_indices(8, 32, 1, 32, WARPS)
    rows = rows[:, None]
    for first in range(0, planes.window, 32 * VECTOR):
        place = first + lanes[None, :] * VECTOR
        image, position = divide(start + place, planes.pitch, False)
        image -= skipped_images
        plane = plane_start(planes, image, channel + rows)
        pixel = position - (plane & (VECTOR - 1))
        left = tl.where((image >= 0) & (image < planes.images) & (pixel < planes.size), channels - rows, 0)
        addresses, pointers = buffer + rows * planes.row_bytes + place * SIZE, tensor + (plane + pixel)
        for row in range(0, count, 8):  # every eighth plane is aligned alike
            sm90_gather.load_vectors(addresses, pointers, left > row, place < planes.window)
            addresses += 8 * planes.row_bytes
            pointers += 8 * planes.channel_stride


class Part(NamedTuple):
    """The positions of the output that a tile stores."""

    start: tl.tensor  # of the window
    first: tl.tensor
    end: tl.tensor
    first_image: tl.tensor
    images: tl.tensor


@jit
def clear(start: tl.tensor, size: tl.tensor, WARPS: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr) -> None:
    """Several groups of WARPS fill `size` bytes with zeros."""
    rows, columns = sm90_shared.stage_indices(WARPS, 256, 8, 32, WARPS)
    offsets = rows[:, None] * 512 + columns[None, :] * 2
    for done in range(512 * WARPS * GROUP, size, 512 * WARPS * GROUPS):
        sm90_shared.store_shared(start + done + offsets, start, size, (offsets * 0).to(tl.float16))


@jit
def store_rows(
    buffer: tl.tensor,
    tensor: tl.tensor,
    planes: Planes,
    part: Part,
    channel: tl.tensor,
    channels: tl.tensor,
    rounding: tl.tensor,
    is_ragged: tl.tensor,
    ROWS: tl.constexpr,
    WARPGROUP: tl.constexpr,
    WARPGROUPS: tl.constexpr,
) -> None:
    """Starts to store up to ROWS `channels`, with a thread for each plane.

    Inside a plane, the part's ends move up to a multiple of `rounding` elements of the tensor. If they are not at
    whole vectors, the part `is_ragged`, and its first and last elements are stored apart.
    """
    SIZE: tl.constexpr = tensor.dtype.element_ty.primitive_bitwidth // 8
    VECTOR: tl.constexpr = 16 // SIZE
    thread = sm90_registers.thread_numbers()
    thread = (thread & 31) * (4 * WARPGROUPS) + (thread >> 5) + 4 * WARPGROUP  # a warp's lanes store one after another
    for done in range(0, part.images * ROWS, 128 * WARPGROUPS):
        image, row = (done + thread) // ROWS, (done + thread) % ROWS
        exists = (image < part.images) & (row < channels)
        image += part.first_image
        origin, plane = image * planes.pitch.value, plane_start(planes, image, channel + row)
        first = tl.where(part.first > origin, (plane + part.first - origin + rounding - 1) & -rounding, plane)
        end = plane + tl.minimum(part.end - origin, planes.size)
        end = tl.where(exists, tl.minimum((end + rounding - 1) & -rounding, plane + planes.size), first)
        offset = buffer + row * planes.row_bytes + (origin - part.start - (plane & -VECTOR)) * SIZE
        if is_ragged != 0:
            for bit in tl.static_range(4 - SIZE // 2):
                is_needed = (first & (1 << bit) != 0) & (first + (1 << bit) <= end)
                sm90_gather.copy_out(tensor + first, offset + first * SIZE, is_needed, SIZE << bit)
                first += is_needed.to(tl.int32) << bit
            for bit in tl.static_range(4 - SIZE // 2):
                is_needed = ((end - first) & (1 << bit) != 0) & (first < end)
                end -= is_needed.to(tl.int32) << bit
                sm90_gather.copy_out(tensor + end, offset + end * SIZE, is_needed, SIZE << bit)
        sm90_gather.store_runs(tensor + first, (end - first) * SIZE, offset + first * SIZE)


@jit
def load_images(
    buffer: tl.tensor,
    loaded: tl.tensor,
    tensor: tl.tensor,
    planes: Planes,
    first_image: tl.tensor,
    images: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
) -> None:
    """A warp starts to load so many `channels` of whole `images`, and clears the rest of their rows."""
    SIZE: tl.constexpr = tensor.dtype.element_ty.primitive_bitwidth // 8
    size, pitch = channels * planes.row_bytes, planes.pitch.value * SIZE
    if size < pitch:
        for i in range(images):
            clear(buffer + i * pitch + size, pitch - size, 1, 0, 1)
        sm90.fence_proxy_async()
    sm90.mbarrier_expect_tx(loaded, images * size)
    for i in range(images):
        sm90.load_run(tensor + plane_start(planes, first_image + i, channel), size, buffer + i * pitch, loaded)


@jit
def store_images(
    buffer: tl.tensor, tensor: tl.tensor, planes: Planes, part: Part, channel: tl.tensor, channels: tl.tensor
) -> None:
    """A warpgroup starts to store so many `channels` of whole images."""
    SIZE: tl.constexpr = tensor.dtype.element_ty.primitive_bitwidth // 8
    for i in range(part.images if channels > 0 else 0):
        pointer = tensor + plane_start(planes, part.first_image + i, channel)
        sm90.store_run(pointer, channels * planes.row_bytes, buffer + i * planes.pitch.value * SIZE)
