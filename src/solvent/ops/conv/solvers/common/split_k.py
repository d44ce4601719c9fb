"""The split-K reduction of wgrad and bias gradients: adds partial sums in a fixed order, deterministically.

A program takes a block of output elements, and loads SPLITS partial sums of each at a time. All its warps do the same
work. Triton allocates shared memory for the sum across them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from solvent.core.tensor_spec import TensorSpec
from solvent.core.workspace import Region
from solvent.framework.kernel_solver import Launches
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers.common.non_finite import Changes, Operands, RepairGeometry, any_nan, recomputed
from solvent.ops.conv.solvers.operands import PixelAxis, Pixels, pixel_count, pixel_offsets
from solvent.ops.conv.solvers.source import Vectors
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div, divisor, is_wide, power_of_two_above, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Integer, Multiple
from solvent.runtime.overlap import gdc_launch_dependents, supports_pdl, wait_for_earlier
from solvent.runtime.tile_access import load_tile

# Tensor cores round towards zero as they accumulate, so one split should not sum for too long.
_MAX_SPLIT_PIXELS = 2**16
_MAX_PARTIALS_BYTES = 64 * 2**20
_MIN_SCATTERED_SPLITS = 32
"""With so many partial sums in another order than the output, it is faster to scatter the stores than the loads."""


@jit
def reduce_split_k(
    partials: tl.tensor,
    out: tl.tensor,
    x: tl.tensor,
    gradient: tl.tensor,
    vectors: Vectors,
    terms: RepairGeometry,
    changes: Changes,
    view: Pixels,
    terms_view: Pixels,
    out_view: Pixels,
    count: tl.tensor,
    splits: tl.tensor,
    SCATTERED: tl.constexpr,
    VECTOR: tl.constexpr,
    INDEX_64: tl.constexpr,
    USE_PDL: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = program_index(INDEX_64) * BLOCK + tl.arange(0, BLOCK)
    offsets = pixel_offsets(index, view, VECTOR, INDEX_64)
    acc = tl.zeros((SPLITS, BLOCK), tl.float32)
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)
        mask = (split < splits)[:, None] & (index < count)[None, :]
        acc += load_tile(partials, split * view.channel_stride, offsets, mask, False).to(tl.float32)
    result = tl.sum(acc, 0)
    targets = pixel_offsets(index, out_view, 1, INDEX_64) if SCATTERED else index
    tl.store(out + targets, result.to(out.dtype.element_ty), index < count)
    if x is not None:  # noqa: SIM102
        if any_nan(result) > 0:
            tl.debug_barrier()  # other threads read what this one has stored
            for start in tl.range(0, BLOCK, 32, num_stages=1):
                few = program_index(INDEX_64) * BLOCK + start + tl.arange(0, 32)
                pointers = out + (pixel_offsets(few, out_view, 1, INDEX_64) if SCATTERED else few)
                stored = tl.load(pointers, few < count, 0.0).to(tl.float32)
                places = pixel_offsets(few, terms_view, 1, INDEX_64)
                again = recomputed(x, gradient, vectors, places, stored != stored, terms, changes)
                tl.debug_barrier()
                tl.store(pointers, again.to(out.dtype.element_ty), stored != stored)


def fewest_splits(problem: ConvProblem) -> int:
    """The splits that a weight gradient needs for its accuracy, as far as memory allows."""
    return max(
        1, min(ceil_div(pixel_count(problem.y), _MAX_SPLIT_PIXELS), _MAX_PARTIALS_BYTES // (4 * problem.w.numel))
    )


def split(problem: ConvProblem, device: Device, tiles: int, steps: int, waves: int) -> tuple[int, int, int]:
    """Splits K among a persistent kernel's SMs. Returns the usual splits, the steps in each, and the splits."""
    num_sms, fewest = device.num_sms, fewest_splits(problem)
    splits = usual = max(1, waves * num_sms // tiles)
    if splits < fewest:  # as many more as fill the last wave
        splits = ceil_div(tiles * fewest, num_sms) * num_sms // tiles
    steps_per_split = ceil_div(steps, splits)
    return usual, steps_per_split, ceil_div(steps, steps_per_split)


def weight_dims(out: TensorSpec, channels: int) -> list[tuple[int, int]]:
    """The output's dimensions from the innermost, as size and stride in a (rows, taps, channels) partial sum."""
    taps = math.prod(out.shape[2:])
    rows, within, across = (out.shape[0], taps * channels), (out.shape[1], 1), (taps, channels)
    if out.is_channels_last:
        return [within, across, rows]
    return [across, within, rows] if out.is_channels_first else [rows, across, within]


def _view(dims: Sequence[tuple[int, int]], split_stride: Integer) -> Pixels:
    return Pixels(tuple(PixelAxis(divisor(size), stride) for size, stride in dims[:-1]), dims[-1][1], split_stride)


def add_reduction(
    launches: Launches,
    partials: Region,
    splits: int,
    usual_splits: int,
    name: str,
    out: TensorSpec,
    dims: Sequence[tuple[int, int]],
    operands: Operands | None = None,
    source: str = "partials",
    operand_dims: Sequence[tuple[int, int]] = (),
    widest: int = 4,
) -> None:
    """Adds the launch that sums the scratch named `source` into the output `name`. With `operands` it repairs NaN.

    `dims` gives the output's dimensions in its memory order, innermost first, each as its size and its stride within
    one partial sum. `operand_dims` gives their strides in the order that `operands` describes, if that is another.
    `usual_splits` and the `widest` load shape the kernel, and must not depend on image size.
    """
    device, partial_size, rows = launches.device, partials.count // splits, min(128, power_of_two_above(usual_splits))
    sizes = [size for size, _ in dims]
    out_dims = [(size, math.prod(sizes[:dim])) for dim, size in enumerate(sizes)]
    terms_dims = operand_dims or dims
    is_scattered = dims[0][1] != 1 and rows >= _MIN_SCATTERED_SPLITS
    if is_scattered:
        order = sorted(range(len(dims)), key=lambda dim: dims[dim][1])
        dims, out_dims, terms_dims = ([each[dim] for dim in order] for each in (dims, out_dims, terms_dims))
    vector = math.gcd(widest, partial_size, dims[0][0], *(s for _, s in dims[1:])) if dims[0][1] == 1 else 1
    # A thread has up to 16 loads in flight. With few warps, the sum across them is short.
    warps = 2 if vector == 4 else 4
    block = max(32, min(2048, 512 * vector * warps // rows))
    wide = is_wide(partials.count + rows * partial_size, operands.reach if operands else 0)
    launches.launch(
        reduce_split_k,
        ceil_div(out.numel, block),
        (source, name, *(operands.tensors if operands else (None, None, Vectors()))),
        {
            "terms": operands.terms if operands else Fixed(None),
            "changes": operands.changes if operands else Fixed(None),
            "view": _view(dims, Multiple(partial_size, vector)),
            "terms_view": _view(terms_dims, 0) if operands else Fixed(None),
            "out_view": _view(out_dims, 0) if is_scattered else Fixed(None),
            "count": Multiple(out.numel, vector if vector > 1 else math.gcd(8, out.numel)),
            "splits": splits,
            "SCATTERED": is_scattered,
            "VECTOR": vector,
            "INDEX_64": wide,
            "USE_PDL": supports_pdl(device),
            "SPLITS": rows,
            "BLOCK": block,
        },
        wide=wide,
        warps=warps,
        overlaps=supports_pdl(device),
    )


def add_bias_reduction(launches: Launches, partials: Region, splits: int, usual_splits: int, out: TensorSpec) -> None:
    """Adds the launch that sums the scratch named `bias_partials`, which has a row of channels for each split."""
    add_reduction(launches, partials, splits, usual_splits, "bias", out, [(out.numel, 1)], source="bias_partials")
