"""The solvers of the sm_90 instances that gather from NCHW, and their rough times, fitted to an H100."""

from __future__ import annotations

import math

from solvent.ops.conv.problem import BACKWARD_DATA, FORWARD, ConvProblem
from solvent.ops.conv.solvers.sm90.config import Fit
from solvent.ops.conv.solvers.sm90.costs import soft_max
from solvent.ops.conv.solvers.sm90.gather import instances
from solvent.ops.conv.solvers.sm90.solver import HopperSolver
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div

_CYCLE = 6e-10
_STEP_CYCLES = 69.0
_GATHER_CYCLES = 1.58
_OPERAND_COLUMN_CYCLES = 0.264
_PAIR_OF_CONSUMERS_SLOWNESS = 1.05
_COPIED_BYTE_CYCLES = 0.0458
_RAGGED_BYTE_CYCLES = 0.00375
_BULK_BYTE_CYCLES = 0.0304
_WEIGHT_BYTE_CYCLES = 0.0166
_TWO_STAGES_CYCLES = 488.0
_TILE_CYCLES = 78.9
_ROUND_CYCLES = 519.0
_STAGED_VALUE_CYCLES = 0.0746
_BIAS_CYCLES = 0.0363
_NORM_CYCLES = 0.129
_RESIDUAL_CYCLES = 0.226
_STORED_BYTE_CYCLES = 0.0426
_STORED_IMAGE_BYTE_CYCLES = 0.00972
_RUN_CYCLES = 2.09
_RAGGED_RUN_CYCLES = 3.36
_BYTE_SECONDS = 3.83e-13
_STORED_BYTE_SECONDS = 1.51e-14
_PARTIAL_SECTOR_SECONDS = 3.3e-11
_LAUNCH_SECONDS = 2.75e-6


class GatherSolver(HopperSolver):
    def estimate(self, fit: Fit) -> float:
        assert isinstance(fit, instances.GatherFit)
        storing, partial_sectors = _storing(fit)
        tile = fit.chunks * fit.layer.taps * _step_cycles(fit) + storing
        stored = fit.staged.problem.outputs[0].numel * fit.layer.itemsize
        moved = max(fit.staged.min_bytes, stored + fit.staged.problem.inputs[0].numel * fit.layer.itemsize)
        memory = moved * _BYTE_SECONDS + stored * _STORED_BYTE_SECONDS + partial_sectors * _PARTIAL_SECTOR_SECONDS
        return _LAUNCH_SECONDS + soft_max(_CYCLE * ceil_div(fit.tiles, fit.programs) * tile, memory)

    def preference(self, problem: ConvProblem, device: Device) -> float:
        """Below the other kernels', as only an estimate can tell where gathering beats a copy."""
        return 0.3


def _step_cycles(fit: instances.GatherFit) -> float:
    """A step is bound by the tensor cores, by the instructions that read shared memory, or by its loads."""
    instance, size = fit.instance, fit.layer.itemsize
    gathers = 64 / size / (1 + fit.in_pairs)
    product = soft_max(instance.n / 2, instance.n * _OPERAND_COLUMN_CYCLES + gathers * _GATHER_CYCLES)
    computing = instance.m / 64 * instance.bytes / 32 * product + _STEP_CYCLES
    rate = _COPIED_BYTE_CYCLES + _RAGGED_BYTE_CYCLES * (fit.layout.source.pitch.value > fit.layout.source.size)
    filled = fit.layer.depth / fit.chunks / fit.depth
    source = fit.layout.source_bytes * filled * (_BULK_BYTE_CYCLES if instance.load == instances.IMAGES else rate)
    weights = 0 if fit.resident_stages else fit.weight_bytes * _WEIGHT_BYTE_CYCLES
    computing *= _PAIR_OF_CONSUMERS_SLOWNESS if instance.consumers == 2 else 1
    step = soft_max(computing, source / fit.layer.taps + weights)
    return step + _TWO_STAGES_CYCLES * (not fit.has_room(3, 3)) / fit.layer.taps


def _storing(fit: instances.GatherFit) -> tuple[float, float]:
    """The cycles of a tile's epilogue, and how many sectors all tiles fill only in part."""
    instance, layer, out, problem = fit.instance, fit.layer, fit.layout.out, fit.staged.problem
    rows, images = layer.rows / fit.row_tiles, fit.layout.tile_step / layer.positions
    size = rows * images * out.size * layer.itemsize
    value = _STAGED_VALUE_CYCLES / (1 + fit.in_pairs) + bool(problem.residual) * _RESIDUAL_CYCLES
    value += bool(problem.bias) * _BIAS_CYCLES + bool(problem.norm) * _NORM_CYCLES
    cycles = _TILE_CYCLES + ceil_div(instance.n, fit.stored_rows) * _ROUND_CYCLES + instance.m * instance.n * value
    if instance.load == instances.IMAGES:
        return cycles + size * _STORED_IMAGE_BYTE_CYCLES, 0
    cycles += size * _STORED_BYTE_CYCLES + rows * (1 + images) * (_RUN_CYCLES + _RAGGED_RUN_CYCLES * fit.is_ragged)
    pieces = math.log2(32 // math.gcd(32, out.size * layer.itemsize))
    return cycles, fit.tiles * rows * (images + (fit.layout.rounding == 1)) * pieces


SOLVERS = tuple(
    GatherSolver(f"conv.hopper.gather_{direction}", direction, instances.INSTANCES, instances.stage)
    for direction in (FORWARD, BACKWARD_DATA)
)
