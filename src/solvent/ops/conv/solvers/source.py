"""Writes out a convolution's source as the GEMM sees it: after its prologue, and with any padding that is not zeros.

In the kernel, a program writes one tile of a sample's pixels by channels, and all its warps do the same work. Without
kernels, PyTorch's operators do it a piece at a time.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvent.activations.kernels import ActivationKind, activate, kind
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.autocast import activated
from solvent.framework.kernel_solver import Launches, View
from solvent.framework.memory_format import memory_order
from solvent.framework.named_problem import Given
from solvent.framework.pieces import Piece, crop, piece_bytes, piece_shape, pieces
from solvent.ops.conv.problem import REFLECT, ZEROS, ConvProblem
from solvent.ops.conv.prologue import VECTORS, Prologue
from solvent.ops.conv.solvers import operands
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype, triton_type
from solvent.runtime.indexing import FastDivmod, ceil_div, divide, divisor, is_wide, power_of_two_above, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Integer, Multiple, Pointer
from solvent.runtime.overlap import gdc_launch_dependents, is_pdl_worthwhile, supports_pdl, wait_for_earlier
from solvent.runtime.tile_access import load_tile, store_tile


class Vectors(NamedTuple):
    """A prologue's tensors, or how each is laid out. None stands for an absent one."""

    mean: Any = None
    invstd: Any = None
    var: Any = None
    scale: Any = None
    shift: Any = None


def vector_names(problem: ConvProblem) -> Vectors:
    """A kernel's `Vectors` parameter. It promises no alignment, which spares compiling a kernel for each."""
    specs = zip(VECTORS, map(problem.named_inputs.get, VECTORS), strict=True)
    return Vectors(*(spec and View(name, Pointer(spec.dtype, spec.dtype.itemsize)) for name, spec in specs))


class VectorLayout(NamedTuple):
    sample_stride: int
    column_stride: int
    run: FastDivmod | tuple[()]  # channels that share a column, if several do


def vector_layouts(problem: ConvProblem) -> Vectors:
    def layout(spec: TensorSpec | None) -> VectorLayout | Fixed:
        if not spec:
            return Fixed(None)
        (samples, columns), channels = spec.shape, problem.inputs[0].shape[1]
        run = divisor(channels // columns) if columns < channels else ()
        return VectorLayout(spec.strides[0] * (samples > 1), spec.strides[1], run)

    return Vectors(*map(layout, map(problem.named_inputs.get, VECTORS)))


@jit
def _vector(
    values: tl.tensor, layout: VectorLayout, sample: tl.tensor, channel: tl.tensor, INDEX_64: tl.constexpr
) -> tl.tensor:
    if len(layout.run) > 0:
        channel, _ = divide(channel, layout.run, INDEX_64)
    return tl.load(values + sample * layout.sample_stride + channel * layout.column_stride)


@jit
def coefficients(
    vectors: Vectors,
    layouts: Vectors,
    sample: tl.tensor,
    channel: tl.tensor,
    EPS: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> tl.tuple:
    """The mean, gain and shift of channels, all of which must exist, for (source - mean) * gain + shift."""
    mean = (channel * 0).to(ACC_DTYPE)
    gain, shift = mean + 1, mean
    if vectors.mean is not None:
        mean = _vector(vectors.mean, layouts.mean, sample, channel, INDEX_64).to(ACC_DTYPE)
    if vectors.invstd is not None:
        gain = _vector(vectors.invstd, layouts.invstd, sample, channel, INDEX_64).to(ACC_DTYPE)
    if vectors.var is not None:
        variance = _vector(vectors.var, layouts.var, sample, channel, INDEX_64).to(ACC_DTYPE)
        gain = 1 / tl.sqrt(variance + EPS)
    if vectors.scale is not None:
        gain *= _vector(vectors.scale, layouts.scale, sample, channel, INDEX_64).to(ACC_DTYPE)
    if vectors.shift is not None:
        shift = _vector(vectors.shift, layouts.shift, sample, channel, INDEX_64).to(ACC_DTYPE)
    return mean, gain, shift


@jit
def repeated_position(position: tl.tensor, last: tl.tensor, REFLECTS: tl.constexpr) -> tl.tensor:
    """The position from 0 to `last` that reflected or replicated padding shows at this one."""
    if REFLECTS:
        position = last - tl.abs(last - tl.abs(position))
    return tl.minimum(tl.maximum(position, 0), last)


class _Axis(NamedTuple):
    padded: FastDivmod
    before: int
    last: int  # the source's last position
    stride: Integer


class _Strides(NamedTuple):
    sample: Integer
    channel: Integer
    pixel: Integer


@jit
def write_source(
    source: tl.tensor,
    out: tl.tensor,
    vectors: Vectors,
    layouts: Vectors,
    axes: tl.tuple,
    reads: _Strides,
    writes: _Strides,
    pixels: tl.tensor,
    channels: tl.tensor,
    pixel_tiles: FastDivmod,
    channel_tiles: FastDivmod,
    activation: ActivationKind,
    HAS_VECTORS: tl.constexpr,
    EPS: tl.constexpr,
    REFLECTS: tl.constexpr,
    READS_PIXELS_FASTEST: tl.constexpr,
    WRITES_PIXELS_FASTEST: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    INDEX_64: tl.constexpr,
    USE_PDL: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    # Backwards, so that the pixels which the convolution reads first are the ones still in L2.
    tile, channel_tile = divide(tl.num_programs(0) - 1 - program_index(INDEX_64), channel_tiles, INDEX_64)
    sample, pixel_tile = divide(tile, pixel_tiles, INDEX_64)
    pixel = pixel_tile * PIXELS + tl.arange(0, PIXELS)
    channel = channel_tile * CHANNELS + tl.arange(0, CHANNELS)
    live = (pixel < pixels)[:, None] & (channel < channels)[None, :]
    rest, rows = pixel, pixel * reads.pixel
    for a in tl.static_range(len(axes)):
        rest, position = divide(rest, axes[a].padded, INDEX_64)
        rows += repeated_position(position - axes[a].before, axes[a].last, REFLECTS) * axes[a].stride
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    z = load_tile(source + sample * reads.sample, rows, channel * reads.channel, live, READS_PIXELS_FASTEST)
    z = z.to(ACC_DTYPE)
    if HAS_VECTORS:
        existing = tl.minimum(channel, channels - 1)[None, :]
        mean, gain, shift = coefficients(vectors, layouts, sample, existing, EPS, ACC_DTYPE, INDEX_64)
        z = (z - mean) * gain + shift
    z = activate(z, activation).to(out.dtype.element_ty)
    out += sample * writes.sample
    store_tile(out, pixel * writes.pixel, channel * writes.channel, z, live, WRITES_PIXELS_FASTEST)


def _strides(spec: TensorSpec, pixel_stride: int, vector: int) -> _Strides:
    def promised(stride: int) -> Integer:
        return Fixed(stride) if stride in (0, 1) else Multiple(stride, math.gcd(stride, vector))

    sample = Multiple(spec.strides[0], math.gcd(spec.strides[0], vector))
    return _Strides(sample, promised(spec.strides[1]), promised(pixel_stride))


def add_writing(launches: Launches, problem: ConvProblem, name: str, out: TensorSpec) -> None:
    """Adds the launch that writes the source to the scratch `name`, which is packed and laid out as `out`."""
    (source_name, source), *_ = problem.named_inputs.items()
    prologue, device, channels = problem.prologue or Prologue(), launches.device, source.shape[1]
    pixels, full = math.prod(out.shape[2:]), 16 // source.dtype.itemsize
    reads_fastest, writes_fastest = operands.pixels_fastest(source), out.is_channels_first
    merged, _ = operands.merged_axes(TensorSpec((2, *source.shape[1:]), (0, *source.strides[1:]), source.dtype))
    in_order = problem.padding_mode == ZEROS and len(merged) <= 1
    before = (0,) * problem.rank if problem.padding_mode == ZEROS else problem.padding
    axes = [
        _Axis(divisor(padded), first, size - 1, Multiple(stride, 1 if reads_fastest else math.gcd(stride, full)))
        for padded, first, size, stride in zip(out.shape[2:], before, source.shape[2:], source.strides[2:], strict=True)
    ]
    block_channels = min(8 if reads_fastest and writes_fastest else 128, power_of_two_above(channels))
    block_pixels = min(512, 4096 // block_channels)
    pixel_tiles, channel_tiles = ceil_div(pixels, block_pixels), ceil_div(channels, block_channels)
    wide = is_wide(out.numel, *(max(spec.span, *spec.strides) for spec in (source, *prologue.vectors.values())))
    launches.launch(
        write_source,
        source.shape[0] * pixel_tiles * channel_tiles,
        (source_name, name, vector_names(problem)),
        {
            "layouts": vector_layouts(problem),
            "axes": () if in_order else tuple(reversed(axes)),
            "reads": _strides(source, merged[0][1] if in_order and merged else 0, full),
            "writes": _strides(out, 1 if writes_fastest else channels, full),
            "pixels": Multiple(pixels, math.gcd(pixels, full) if reads_fastest or writes_fastest else 1),
            "channels": Multiple(channels, math.gcd(channels, full)),
            "pixel_tiles": divisor(pixel_tiles),
            "channel_tiles": divisor(channel_tiles),
            "activation": kind(prologue.activation),
            "HAS_VECTORS": bool(prologue.vectors),
            "EPS": prologue.eps,
            "REFLECTS": problem.padding_mode == REFLECT,
            "READS_PIXELS_FASTEST": reads_fastest,
            "WRITES_PIXELS_FASTEST": writes_fastest,
            "ACC_DTYPE": triton_type(acc_dtype(source.dtype)),
            "INDEX_64": wide,
            "USE_PDL": supports_pdl(device),
            "PIXELS": block_pixels,
            "CHANNELS": block_channels,
        },
        wide=wide,
        overlaps=is_pdl_worthwhile(device, out.numel * out.dtype.itemsize),
    )


def changed_source(problem: ConvProblem, given: Given, piece: Piece) -> Tensor:
    """A piece of the written source, before it is rounded, from the inputs by name. Autograd can follow it."""
    (name, source), *_ = problem.named_inputs.items()
    z = given[name]
    if problem.padding_mode == ZEROS:
        z = z[piece]
    else:
        places = []
        for cut, padded, before, size in zip(
            piece[2:], problem.unfused.x.shape[2:], problem.padding, source.shape[2:], strict=True
        ):
            place = torch.arange(-before, padded - before, device=z.device)[cut]
            if problem.padding_mode == REFLECT:
                place = size - 1 - (size - 1 - place.abs()).abs()
            places.append(place.clamp(0, size - 1))
        z = z[piece[:2]][(..., *torch.meshgrid(*places, indexing="ij"))]
    return with_prologue(problem.prologue or Prologue(), given, z, source.shape[1], piece)


def with_prologue(prologue: Prologue, given: Given, z: Tensor, channels: int, piece: Piece) -> Tensor:
    """The prologue of z, which is a piece of a source with so many channels."""
    z = z.to(acc_dtype(z.dtype))
    for name, spec in prologue.vectors.items():
        values = given[name].to(z.dtype).repeat_interleave(channels // spec.shape[1], 1)
        values = crop(values.view(*values.shape, *(1,) * (z.dim() - 2)), piece)
        if name == "source_var" and prologue.eps is not None:
            values = (values + prologue.eps).rsqrt()
        z = z - values if name == "source_mean" else z + values if name == "source_shift" else z * values
    return activated(prologue.activation, z)


def write_in_pieces(problem: ConvProblem, device: Device, given: Given, written: Tensor) -> None:
    """Writes the source by PyTorch's operators."""
    spec = problem.unfused.inputs[0]
    limit = piece_bytes(device) // acc_dtype(problem.dtype).itemsize
    for piece in pieces(spec.shape, piece_shape(spec.shape, memory_order(spec.shape, spec), limit)):
        written[piece] = changed_source(problem, given, piece)
