"""What the kernel for forward and backward data is told, and what its parts tell each other."""

from __future__ import annotations

import math
from typing import NamedTuple

from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers.epilogue import (
    Epilogue,
)
from solvent.ops.conv.solvers.operands import Pixels
from solvent.runtime.indexing import FastDivmod, divisor
from solvent.runtime.language import tl
from solvent.runtime.launch import Integer, Multiple


class Phase(NamedTuple):
    """The taps that reach every `len(phases)`-th output position along one axis."""

    taps: int
    shift: int  # of the first tap in the source
    weight: int  # the first tap's place among the weights


class Axis(NamedTuple):
    length: FastDivmod  # in tiles, or for im2col in pixels
    first: int  # where the first of them starts in the source
    step: int  # from one to the next there
    dilation: int
    weight_step: int
    tap_bytes: int  # from one tap to the next in a patch
    phases: tuple[Phase, ...]
    out_size: Integer
    out_stride: Integer


class Tally(NamedTuple):
    """Where the kernel gathers moments: see `moments`."""

    parts: FastDivmod
    channels: int
    last_tile: int  # of pixels


class Work(NamedTuple):
    """Programs take items in turn. An item is a tile, and a phase or a split of its sum."""

    items: int
    burst: FastDivmod  # phases that a program takes at once, which evens out their unequal work
    tiles: FastDivmod
    row_tiles: FastDivmod
    groups: FastDivmod
    depth: int  # source channels in a group
    chunks: int  # steps that they take
    chunks_per_split: int
    weight_loads: int  # later steps find their weights still in the ring
    tally: Tally


class SampleBias(NamedTuple):
    """A residual with one value for each sample and channel, such as a time embedding, beside channels last."""

    out_stride: FastDivmod  # from one sample to the next
    stride: Integer


def sample_bias(problem: ConvProblem) -> SampleBias | tuple[()]:
    """Empty for any other residual."""
    residual, out = problem.residual, problem.outputs[0]
    if not residual or residual == out or not out.is_channels_last or out.strides[1] != 1:
        return ()
    if residual.strides[1:] != (1, *[0] * problem.rank):
        return ()
    return SampleBias(
        divisor(out.numel // out.shape[0]), Multiple(residual.strides[0], math.gcd(residual.strides[0], 8))
    )


class Output(NamedTuple):
    view: Pixels
    pixels: Integer
    rows: Integer  # channels in a group
    split_stride: Integer
    bias_stride: int
    sample_bias: SampleBias | tuple[()]
    pixels_fastest: Integer
    vector: Integer
    activation: tuple[Integer, ...]


class Shape(NamedTuple):
    """All compiled in."""

    dtype: Integer
    rows: Integer
    pixels: Integer
    width: Integer  # of a patch's tile, in pixels
    depth: Integer
    piece: Integer
    patch_axes: Integer
    walks: Integer  # whether the source's map does
    squares: Integer  # in a load of channels first, and otherwise 0
    turns: Integer
    phases: Integer
    overlaps: Integer
    measures: Integer


class Tensors(NamedTuple):
    """The kernel's per-call parameters."""

    source: tl.tensor  # a TMA descriptor
    weights: tl.tensor  # likewise
    out: tl.tensor
    epilogue: Epilogue
    moments: tl.tensor


class Item(NamedTuple):
    row: tl.tensor
    group: tl.tensor
    pixel_tile: tl.tensor
    split: tl.tensor
    first_chunk: tl.tensor
    last_chunk: tl.tensor
    residues: tl.tuple
    taps: tl.tuple
    shifts: tl.tuple
    weight: tl.tensor
    loads: tl.tensor  # of the source, for each chunk
    reuses: tl.tensor  # of each load
