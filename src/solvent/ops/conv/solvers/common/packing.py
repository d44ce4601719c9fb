"""Copies a tensor of any layout into the workspace, channels last and padded to whole loads; or back.

A program copies one tile of pixels by channels, and all its warps do the same work. Triton transposes the tile through
shared memory where the two layouts differ.
"""

from __future__ import annotations

import math
from dataclasses import replace

from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.operands import Pixels, vectorized_pixels
from solvent.runtime.indexing import FastDivmod, ceil_div, divide, divisor, is_wide, power_of_two_above, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Multiple
from solvent.runtime.overlap import gdc_launch_dependents, is_pdl_worthwhile, supports_pdl, wait_for_earlier
from solvent.runtime.tile_access import load_tile, store_tile


@jit
def _copy(
    tensor: tl.tensor,
    copy: tl.tensor,
    view: Pixels,
    pixel: tl.tensor,
    pixel_count: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    padded: tl.tensor,
    PIXEL_VECTOR: tl.constexpr,
    PIXELS_FASTEST: tl.constexpr,
    BACK: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> None:
    rows, stride, live = vectorized_pixels(view, pixel, pixel_count, PIXEL_VECTOR, INDEX_64)
    in_tensor, in_copy = live[:, None] & (channel < channels)[None, :], live[:, None] & (channel < padded)[None, :]
    if BACK:
        tile = load_tile(copy, pixel * padded, channel, in_copy, False)
        store_tile(tensor, rows, channel * stride, tile, in_tensor, PIXELS_FASTEST)
    else:
        tile = load_tile(tensor, rows, channel * stride, in_tensor, PIXELS_FASTEST)
        store_tile(copy, pixel * padded, channel, tile, in_copy, False)


@jit
def pack(
    tensor: tl.tensor,
    copy: tl.tensor,
    view: Pixels,
    pixel_vector: tl.tensor,
    pixel_count: tl.tensor,
    channels: tl.tensor,
    padded: tl.tensor,
    channel_tiles: FastDivmod,
    PIXELS_FASTEST: tl.constexpr,
    BACK: tl.constexpr,
    INDEX_64: tl.constexpr,
    USE_PDL: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    # Backwards, so that the pixels which the convolution reads first are the ones still in L2.
    program = tl.num_programs(0) - 1 - program_index(INDEX_64)
    pixel_tile, channel_tile = divide(program, channel_tiles, INDEX_64)
    pixel = pixel_tile * PIXELS + tl.arange(0, PIXELS)
    channel = channel_tile * CHANNELS + tl.arange(0, CHANNELS)
    FULL: tl.constexpr = 128 // copy.dtype.element_ty.primitive_bitwidth
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    if pixel_vector == FULL:
        _copy(tensor, copy, view, pixel, pixel_count, channel, channels, padded, FULL, True, BACK, INDEX_64)
    elif pixel_vector == FULL // 2:
        _copy(tensor, copy, view, pixel, pixel_count, channel, channels, padded, FULL // 2, True, BACK, INDEX_64)
    else:
        _copy(tensor, copy, view, pixel, pixel_count, channel, channels, padded, 1, PIXELS_FASTEST, BACK, INDEX_64)


def transposed(spec: TensorSpec) -> TensorSpec:
    shape, strides = ((t[1], t[0], *t[2:]) for t in (spec.shape, spec.strides))
    return replace(spec, shape=shape, strides=strides)


def packed(launches: Launches, name: str, spec: TensorSpec, channels: int) -> TensorSpec:
    """Adds a launch that copies the input `name`, seen as `spec`, with zeros up to `channels` channels.

    Later launches that name the input get the copy, whose spec is returned.
    """
    copy = _reserve(launches, name, spec, channels)
    _launch(launches, name, spec, channels, back=False)
    launches.substitutes[name] = copy_name(name)
    return copy


def packed_output(launches: Launches, name: str, spec: TensorSpec) -> TensorSpec:
    """Until `unpack_output`, launches that name this output get a copy in channels last, whose spec is returned."""
    launches.substitutes[name] = copy_name(name)
    return _reserve(launches, name, spec, spec.shape[1])


def unpack_output(launches: Launches, name: str, spec: TensorSpec) -> None:
    """Adds the launch that fills the output from its copy."""
    del launches.substitutes[name]
    _launch(launches, name, spec, spec.shape[1], back=True)


def copy_name(name: str) -> str:
    return f"copy of {name}"


def _reserve(launches: Launches, name: str, spec: TensorSpec, channels: int) -> TensorSpec:
    copy = TensorSpec.dense((spec.shape[0], channels, *spec.shape[2:]), spec.dtype, channels_last=True)
    launches.scratch(copy_name(name), spec.dtype, copy.numel)
    return copy


def _launch(launches: Launches, name: str, spec: TensorSpec, channels: int, back: bool) -> None:
    device = launches.device
    # A store that fills only part of a 32-byte sector is slow, so long runs of pixels are written at once.
    block_channels = min(16 if back else 32, power_of_two_above(channels))
    block_pixels = min(512, 4096 // block_channels)
    pixel_count, channel_tiles = operands.pixel_count(spec), ceil_div(channels, block_channels)
    pixels_fastest = operands.pixels_fastest(spec)
    wide = is_wide(spec.span, pixel_count * channels, *spec.strides)
    launches.launch(
        pack,
        ceil_div(pixel_count, block_pixels) * channel_tiles,
        (name, copy_name(name)),
        {
            "view": operands.pixels(spec, 1),
            "pixel_vector": operands.pixels_per_load_argument(spec),
            "pixel_count": pixel_count,
            "channels": spec.shape[1],
            "padded": Multiple(channels, math.gcd(channels, 8)),
            "channel_tiles": divisor(channel_tiles),
            "PIXELS_FASTEST": pixels_fastest,
            "BACK": back,
            "INDEX_64": wide,
            "USE_PDL": supports_pdl(device),
            "PIXELS": block_pixels,
            "CHANNELS": block_channels,
        },
        wide=wide,
        overlaps=is_pdl_worthwhile(device, spec.numel * spec.dtype.itemsize),
    )
