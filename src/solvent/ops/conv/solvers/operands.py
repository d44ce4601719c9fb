"""How the convolution kernels see a tensor: as a matrix of pixels by channels, with any strides.

A pixel is a position in the batch and the spatial axes together. What is promised to the compiler
here depends on the layout and the channel count; only `pixels_per_load` depends on the image size.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import torch

from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import View
from solvent.ops.conv.problem import BACKWARD_DATA, ConvProblem
from solvent.runtime.indexing import FastDivmod, divide, divisor
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Integer, Multiple, Pointer


class PixelAxis(NamedTuple):
    length: FastDivmod
    stride: Integer


class Pixels(NamedTuple):
    """The kernel's view of a tensor whose pixels it visits in order."""

    axes: tuple[PixelAxis, ...]  # innermost first
    batch_stride: Integer
    channel_stride: Integer


def widest_vector(spec: TensorSpec) -> int:
    """Elements in the widest load that the tensor's alignment allows."""
    return spec.alignment // spec.dtype.itemsize


def vector_along(spec: TensorSpec, dim: int, length: int) -> int:
    """Elements that one load can take along `dim`, which is read in pieces of `length`."""
    if spec.strides[dim] != 1:
        return 1
    return math.gcd(widest_vector(spec), length, *spec.strides[:dim], *spec.strides[dim + 1 :])


def merged_axes(spec: TensorSpec) -> tuple[list[tuple[int, int]], int]:
    """Size and stride of the spatial axes, innermost first, and the batch stride.

    Axes that follow one another in memory become one, which saves the kernel its divisions.
    """
    axes = list(zip(spec.shape[:1:-1], spec.strides[:1:-1], strict=True))
    if any(size * stride != outer for (size, stride), (_, outer) in itertools.pairwise(axes)):
        return axes, spec.strides[0]
    count, stride = math.prod(spec.shape[2:]), axes[0][1]
    if count == 1:
        return [], spec.strides[0]
    return ([], stride) if count * stride == spec.strides[0] else ([(count, stride)], spec.strides[0])


def pixel_count(spec: TensorSpec) -> int:
    return spec.numel // spec.shape[1]


def pixels_fastest(spec: TensorSpec) -> bool:
    """Whether neighbouring pixels are nearer in memory than neighbouring channels."""
    return spec.shape[1] == 1 or spec.strides[-1] < spec.strides[1]


def pixels_per_load(spec: TensorSpec) -> int:
    """Pixels that one load can take. Vectors under 8 bytes gain too little to be worth a specialization."""
    axes, _ = merged_axes(spec)
    if len(axes) != 1 or axes[0][1] != 1:
        return 1
    pixel_vector = math.gcd(widest_vector(spec), axes[0][0], *spec.strides[:2])
    return pixel_vector if pixel_vector * spec.dtype.itemsize >= 8 else 1


def pixels_per_load_argument(spec: TensorSpec) -> Integer:
    """`pixels_per_load` as a run-time argument, unless the layout allows no such vectors at any image size."""
    return pixels_per_load(spec) if [stride for _, stride in merged_axes(spec)[0]] == [1] else Fixed(1)


def channel_stride(spec: TensorSpec, pixel_vector: int = 1) -> Integer:
    return Fixed(1) if spec.strides[1] == 1 else Multiple(spec.strides[1], pixel_vector)


def pixels(spec: TensorSpec, vector: int, pixel_vector: int = 1) -> Pixels:
    """Describes `spec`, promising `vector` channels or `pixel_vector` pixels a load."""
    axes, batch_stride = merged_axes(spec)
    return Pixels(
        tuple(PixelAxis(divisor(count), Multiple(stride, vector)) for count, stride in axes),
        Multiple(batch_stride, vector),
        channel_stride(spec, pixel_vector),
    )


def pointer(spec: TensorSpec, offset: int = 0) -> Pointer:
    return Pointer(spec.dtype, spec.alignment, offset)


def unaligned(name: str, dtype: torch.dtype) -> View:
    """A tensor of which no alignment is promised, which spares compiling a kernel for each."""
    return View(name, Pointer(dtype, dtype.itemsize))


def operand_names(problem: ConvProblem) -> tuple[str, str, str]:
    """The names of the two tensors that are multiplied, and of the result."""
    first, second, *_ = problem.named_inputs
    return first, second, next(iter(problem.named_outputs))


def without_stride(problem: ConvProblem) -> ConvProblem:
    """Turns a strided 1x1 convolution that reads x into an unstrided one on a view of x."""
    if problem.taps > 1 or is_pointwise(problem) or any(problem.padding) or problem.direction == BACKWARD_DATA:
        return problem
    x, sizes = problem.x, problem.y.shape[2:]
    if not all((p - 1) * s < h for p, s, h in zip(sizes, problem.stride, x.shape[2:], strict=True)):
        return problem
    strides = tuple(a * b for a, b in zip(x.strides[2:], problem.stride, strict=True))
    view = replace(x, shape=x.shape[:2] + sizes, strides=x.strides[:2] + strides)
    return replace(problem, x=view, stride=(1,) * problem.rank)


def is_pointwise(problem: ConvProblem) -> bool:
    """Whether each pixel of y depends on the same pixel of x alone."""
    plain = problem.taps == max(problem.stride) == 1 and not any(problem.padding)
    return plain and problem.x.shape[2:] == problem.y.shape[2:]


def in_place_preference(problem: ConvProblem, fast_in_place: bool) -> float:
    """The preference of a solver that reads in place: above the packed solvers' 0.6 where copies would not pay.

    A channels-first 1x1 layer stays in place whatever its image size, to reuse compiled kernels.
    """
    return 0.7 if fast_in_place or (is_pointwise(problem) and problem.inputs[0].is_channels_first) else 0.5


@functools.lru_cache(16)
def max_index(problem: ConvProblem) -> int:
    """A bound on every index and offset that a kernel forms, those of masked elements included."""
    extents = [
        max(h, p * s) + s + pad + r * d
        for (r, s, pad, d), h, p in zip(problem.axes, problem.x.shape[2:], problem.y.shape[2:], strict=True)
    ]

    bounds = [problem.x.shape[0] * math.prod(extents)]
    for spec in filter(None, (problem.x, problem.y, problem.residual)):
        bounds.append(spec.span + sum([a * (b or 1) for a, b in zip(extents, spec.strides[2:], strict=True)]))
    for spec in (problem.x, problem.y, problem.w, *problem.inputs[2:]):
        bounds += spec.span, spec.numel, *spec.strides
    return max(bounds)


@jit
def add_vectorized(a: tl.tensor, b: tl.tensor, PIXEL_VECTOR: tl.constexpr) -> tl.tensor:
    """Adds a and b, and tells the compiler that the sum comes in aligned vectors, which it cannot see by itself.

    The sum is made here because a hint on a function's argument is lost in inlining.
    """
    offsets = a + b
    if PIXEL_VECTOR > 1:
        offsets = tl.max_contiguous(tl.multiple_of(offsets, PIXEL_VECTOR), PIXEL_VECTOR)
    return offsets


@jit
def pixel_offsets(pixel: tl.tensor, view: Pixels, PIXEL_VECTOR: tl.constexpr, INDEX_64: tl.constexpr) -> tl.tensor:
    offsets = pixel * 0
    for a in tl.static_range(len(view.axes)):
        pixel, position = divide(pixel, view.axes[a].length, INDEX_64)
        offsets += position * view.axes[a].stride
    return add_vectorized(offsets, pixel * view.batch_stride, PIXEL_VECTOR)


@jit
def vectorized_pixels(
    view: Pixels, pixel: tl.tensor, count: tl.tensor, PIXEL_VECTOR: tl.constexpr, INDEX_64: tl.constexpr
) -> tl.tensor:
    """Pixel offsets, the channel stride and the pixel mask, for a branch in which vectors are PIXEL_VECTOR long.

    Choosing the width in a branch lets one binary serve every image size at full speed. Rounding down to PIXEL_VECTOR
    changes no value there, but shows the compiler the alignment.
    """
    return (
        pixel_offsets(pixel, view, PIXEL_VECTOR, INDEX_64),
        view.channel_stride // PIXEL_VECTOR * PIXEL_VECTOR,
        pixel < count // PIXEL_VECTOR * PIXEL_VECTOR,
    )
