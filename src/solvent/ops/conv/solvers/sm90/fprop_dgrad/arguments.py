"""The arguments of the sm_90 fprop and dgrad kernel, and the structures that its functions pass to each other."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers.epilogue import Epilogue
from solvent.ops.conv.solvers.operands import Pixels
from solvent.ops.conv.solvers.sm90.prologue import Rewriting
from solvent.ops.conv.solvers.source import Vectors
from solvent.runtime.indexing import FastDivmod, divisor
from solvent.runtime.language import tl
from solvent.runtime.launch import Fixed, Integer, Multiple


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


class MomentsLayout(NamedTuple):
    """Where the kernel gathers moments: see `moments`."""

    partials: FastDivmod
    channels: int
    last_tile: int  # of pixels
    sample_tiles: FastDivmod  # the tiles of pixels that share their statistics: one sample's, or in batch norm all
    members: FastDivmod  # the channels that share them


class WeightBoxes(NamedTuple):
    """The TMA boxes that fill a stage of the weights."""

    rows: int
    size: int  # in bytes
    last_row: int  # where the last tile starts
    usual_count: int
    last_count: int


class Work(NamedTuple):
    """How the work is divided. Programs take items in turn; an item is a tile, with a dgrad phase or a split of K."""

    items: int
    tiles: FastDivmod
    row_tiles: FastDivmod
    groups: FastDivmod
    depth: int  # source channels in a group
    chunks: int  # the K steps that those channels take
    chunks_per_split: int
    weight_loads: int  # later steps find their weights still in the pipeline's buffers
    weight_boxes: WeightBoxes
    phases_per_item: FastDivmod = divisor(1)  # phases that a program takes at once, which evens out their unequal work
    splits: FastDivmod = divisor(1)
    source_starts: tuple[int, ...] = ()  # see `sources`
    prefetched: int = 0  # chunks of the first item's source
    moments_layout: Any = Fixed(None)  # a `MomentsLayout`
    rewriting: Rewriting | Fixed = Fixed(None)


class SampleBias(NamedTuple):
    """A residual with one value for each sample and channel, such as a time embedding, beside channels last."""

    out_stride: FastDivmod  # from one sample to the next
    stride: Integer


def sample_bias(problem: ConvProblem) -> SampleBias | tuple[()]:
    """The problem's `SampleBias`, or an empty tuple for any other residual."""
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
    batch_stride_high: Integer  # its bits from 30 up, with 64-bit indices
    split_stride: Integer
    bias_stride: int
    sample_bias: SampleBias | tuple[()]
    pixels_fastest: Integer
    vector: Integer
    activation: tuple[Integer, ...]


class SumsMemory(NamedTuple):
    """The shared memory of a warpgroup's `sums_epilogue`, which lies at the end of the reserved memory."""

    size: Any = 0
    first_stage: Any = 0
    stages: Any = 0
    stage_bytes: Any = 0


class Shape(NamedTuple):
    """The constants that are compiled into the kernel."""

    dtype: Integer
    rows: Integer
    pixels: Integer
    width: Integer  # of a patch's tile, in pixels
    depth: Integer
    piece: Integer
    patch_axes: Integer
    is_im2col: Integer  # whether the source's TMA descriptor is in im2col mode
    nchw_boxes: Integer  # square TMA boxes in a load of NCHW, and otherwise 0
    rewriters: Integer  # the warps, if any, that change each load of the source before the consumers get it
    cat_coordinate: Integer
    padding_mode: Integer
    consumers: Integer
    ping_pong: Integer
    phases: Integer
    multicast: Integer  # the programs of a cluster that get each load of the source
    cluster_bytes: Integer  # of the buffer for `cluster_sums`, which lies at the end of the reserved memory
    index_64: Integer
    gathers_weights: Integer  # see `multiply_words`
    skipped_terms: Integer  # at the start of the last chunk, which overlaps the one before
    use_pdl: Integer
    gathers_moments: Integer
    residuals_ahead: Integer  # pieces of the residual that are loaded before a tile's GEMM
    sums: SumsMemory


class SumsInputs(NamedTuple):
    """What `sums_epilogue` reads of a batch norm: names in a launch list, and pointers or None in the kernel."""

    x: Any = None
    y: Any = None
    mask: Any = None
    scale: Any = None
    shift: Any = None
    mean: Any = None
    invstd: Any = None
    shortcut_x: Any = None  # this and the rest belong to a norm in the residual, which has the same dz
    shortcut_mean: Any = None
    shortcut_invstd: Any = None
    shortcut_partials: Any = None


class Tensors(NamedTuple):
    """The kernel's per-call parameters."""

    sources: tl.tuple  # TMA descriptors: one, or one for each part of a concatenation
    weights: tl.tensor  # a TMA descriptor
    vectors: Vectors
    out: tl.tensor
    epilogue: Epilogue
    moments: tl.tensor
    sums: SumsInputs


class Item(NamedTuple):
    """One work item, as every warp decodes it."""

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
