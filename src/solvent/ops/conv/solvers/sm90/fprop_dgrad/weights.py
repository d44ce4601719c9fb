"""How the sm_90 fprop and dgrad kernels load their weights: the TMA descriptor, and the producer warp.

A stage holds one tap and one chunk of source channels, for a tile's output channels. It comes in several boxes, and the
last tile leaves out those that it does not need: a row of zeros takes TMA four times as long as one that exists. What
the stage then still holds reaches only outputs that are never stored.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from solvent.kernels import sm90, sm90_gather, sm90_registers, sm90_shared, sm90_wgmma
from solvent.ops.conv.problem import BACKWARD_DATA, ConvProblem
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.ops.conv.solvers.sm90.fprop_dgrad.arguments import Output, Shape, Tensors, WeightBoxes, Work
from solvent.ops.conv.solvers.sm90.fprop_dgrad.geometry import LayerGeometry
from solvent.ops.conv.solvers.sm90.fprop_dgrad.items import (
    chunk_start,
    first_tap,
    item_count,
    next_tap,
    numbered_item,
    wait_for_start,
)
from solvent.ops.conv.solvers.sm90.staging import LINE_BYTES, is_readable
from solvent.runtime.indexing import ceil_div
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed
from solvent.runtime.tensor_map import TensorMap

_FEWEST_ROWS = 32


class Weights(NamedTuple):
    tensor_map: TensorMap
    matrix: sm90_wgmma.Matrix
    strides: list[int]
    """Each axis's stride along the descriptor's taps."""
    boxes: WeightBoxes


def are_transposed(problem: ConvProblem) -> bool:
    """Whether the weights' rows run along the output's channels."""
    return not is_readable(problem.w, int(problem.direction != BACKWARD_DATA))


def weights_of(problem: ConvProblem, layer: LayerGeometry, rows: int, depth: int) -> Weights:
    """The loads for tiles of so many `rows` (output channels), and chunks of `depth` source channels."""
    w, summed, is_transposed = problem.w, int(problem.direction != BACKWARD_DATA), are_transposed(problem)
    strides = [stride * (size > 1) for size, stride in zip(w.shape[:1:-1], w.strides[:1:-1], strict=True)]
    groups = layer.groups, w.shape[0] // layer.groups * w.strides[0], 1
    last_tap = sum((size - 1) * stride for size, stride in zip(w.shape[:1:-1], strides, strict=True))
    if is_transposed:  # taps and channels form one axis, so that a box past the last channel finds the next tap
        box_rows = LINE_BYTES // layer.itemsize
        axes = [(last_tap + layer.rows, 1, box_rows), (layer.depth, w.strides[summed], depth), groups]
    else:
        unit = math.gcd(*strides) or 1
        strides = [stride // unit for stride in strides]
        box_rows = layer.rows if layer.rows <= rows else math.gcd(rows, layer.rows + -layer.rows % _FEWEST_ROWS)
        axes = [
            (layer.depth, 1, depth),
            (last_tap // unit + 1, unit, 1),
            (layer.rows, w.strides[1 - summed], box_rows),
            groups,
        ]
    sizes, steps, box = zip(*axes, strict=True)
    tensor, last_row = TensorMap(w.dtype, sizes, steps, box), (layer.rows - 1) // rows * rows
    matrix = sm90_wgmma.Matrix(
        *map(Fixed, (tensor.row_bytes, is_transposed, 8 * tensor.row_bytes, depth * tensor.row_bytes))
    )
    counts = ceil_div(rows, box_rows), ceil_div(layer.rows - last_row, box_rows)
    return Weights(tensor, matrix, strides, WeightBoxes(box_rows, box_rows * depth * layer.itemsize, last_row, *counts))


@jit
def weights_producer(
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    loads_left, boxes = work.weight_loads, work.weight_boxes
    sm90.prefetch(tensors.weights)
    wait_for_start(shape)
    for number in range(item_count(work)):
        item = numbered_item(number, work, axes, shape)
        chunk, tap = item.first_chunk, first_tap(len(axes))
        count = tl.where(item.row == boxes.last_row, boxes.last_count, boxes.usual_count)
        for _step in range((item.last_chunk - item.first_chunk) * item.loads * item.reuses):
            place, channel, loads = item.weight, chunk_start(chunk, work, shape), tl.where(loads_left > 0, count, 0)
            for a in tl.static_range(len(axes)):
                place += tap[a] * axes[a].weight_step
            buffer, loaded = pipeline.producer_acquire(base, memory.a, state, loads * boxes.size)
            for box in tl.static_range(shape.rows // 32):
                if box < loads:
                    row = item.row + box * boxes.rows
                    corner = (
                        (place + row, channel, item.group)
                        if matrices.a.transposed
                        else (channel, place, row, item.group)
                    )
                    sm90.tma_load(tensors.weights, corner, (), buffer + box * boxes.size, loaded)
            state, loads_left = pipeline.advance(memory.a, state), loads_left - 1
            tap, wrapped = next_tap(tap, item.taps, 0)
            chunk += wrapped


@jit
def word_offsets(piece: tl.tensor, FIRST_ROW: tl.constexpr, BLOCKS: tl.constexpr, shape: Shape) -> tl.tuple:
    """Where `gathered_wgmma` finds each block's first terms in a stage of transposed TF32 weights."""
    rows, columns = sm90_registers.indices(piece)
    rows, terms = rows[:, None], ((columns & 7) // 2 + (columns & 1) * 4)[None, :]
    first = rows // 32 * (128 * shape.depth) + sm90_shared.swizzled(terms * 128 + rows % 32 * 4, 128)
    offsets: tl.tuple = ()
    for block in tl.static_range(BLOCKS):
        offsets += (first + (FIRST_ROW + 64 * block) * 4 * shape.depth,)
    return offsets


@jit
def multiply_words(
    acc: tl.tuple, stage: tl.tensor, offsets: tl.tuple, source: tl.tensor, matrices: pipeline.Matrices, shape: Shape
) -> tl.tuple:
    """Does a step with transposed TF32 weights. WGMMA cannot read those, so they go through registers."""
    addresses: tl.tuple = ()
    masks: tl.tuple = ()
    for block in tl.static_range(len(offsets)):
        addresses += (stage + offsets[block],)
        masks += (offsets[block] * 0 + 1,)
    later = (1024, 2048, 3072)
    return sm90_gather.gathered_wgmma(acc, addresses, masks, later, source, matrices.b, shape.depth, shape.dtype, 2)
