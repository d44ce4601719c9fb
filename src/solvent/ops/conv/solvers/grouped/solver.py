"""The direct solvers: `depthwise` where a filter sees one channel, and `grouped` where it sees 2 to 64."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from solvent.core.solver import Config
from solvent.framework.kernel_solver import Direct, Launches
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, BIAS_GRADIENT, FORWARD, ConvProblem
from solvent.ops.conv.solvers.grouped import mma_configs, simt_configs
from solvent.ops.conv.solvers.grouped.config import GroupedConfig, GroupedLayer, MmaConfig, SimtConfig
from solvent.ops.conv.solvers.grouped.copies import in_one_layout
from solvent.ops.conv.solvers.grouped.launches import add_launches
from solvent.ops.conv.solvers.tiles import kernel_refusal, uses_tf32
from solvent.runtime.device import Device

_WIDEST_GROUP = 64
_WIDEST_ON_CUDA_CORES = 8  # above this, implicit GEMM's tiles are full enough to be the better guess
_TILES_IN_FIND, _AMPLE_WARPS_PER_SM = 3, 48
_MAX_EXTENT = 2**24  # these are compiled in, and their multiples must fit in 32 bits


def _tiles(problem: ConvProblem, layer: GroupedLayer, device: Device) -> Sequence[GroupedConfig]:
    has_tensor_cores = not device.arch.startswith("gfx10") and (layer.itemsize == 2 or uses_tf32(problem, device))
    if problem.w.shape[1] > 1 and has_tensor_cores and (found := mma_configs.configs(layer, device)):
        return found
    return simt_configs.configs(layer)


def _occupancies(layer: GroupedLayer, tile: GroupedConfig) -> list[int]:
    if isinstance(tile, MmaConfig):
        return mma_configs.occupancies(layer, tile)
    assert isinstance(tile, SimtConfig)
    return simt_configs.occupancies(layer, tile)


def _space(problem: ConvProblem, layer: GroupedLayer, device: Device) -> list[GroupedConfig]:
    return [
        replace(tile, warps_per_sm=warps_per_sm)
        for tile in _tiles(problem, layer, device)
        for warps_per_sm in _occupancies(layer, tile)
    ]


class GroupedSolver(Direct[ConvProblem]):
    features = frozenset({BIAS_GRADIENT})

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        filters, channels = problem.w.shape[0] // problem.groups, problem.w.shape[1]
        if problem.groups == 1:
            return "needs groups"
        if self.family == "depthwise" and channels > 1:
            return "needs one input channel a group"
        if self.family == "grouped" and (channels == 1 or max(channels, filters) > _WIDEST_GROUP):
            return f"needs 2 to {_WIDEST_GROUP} input channels a group, and at most {_WIDEST_GROUP} filters"
        if BIAS_GRADIENT in problem.features and channels > 1:
            return "sums a bias gradient only in depthwise layers"
        if any(
            max(taps * dilation, stride, padding) >= _MAX_EXTENT for taps, stride, padding, dilation in problem.axes
        ):
            return f"needs a dilated filter, a stride and a padding below {_MAX_EXTENT}"
        return kernel_refusal(problem.dtype, device)

    def configs(self, problem: ConvProblem, device: Device) -> list[GroupedConfig]:
        """Find's configs. The default depends on the image size only through the alignment of NCHW rows."""
        layer = GroupedLayer.of(in_one_layout(problem))
        tiles = _tiles(problem, layer, device)
        chosen = [
            *tiles[:_TILES_IN_FIND],
            *(replace(tile, warps_per_sm=_AMPLE_WARPS_PER_SM) for tile in tiles[:_TILES_IN_FIND]),
        ]
        if layer.is_nchw and layer.is_wgrad and isinstance(tiles[0], SimtConfig):
            # With the same unrolled axes and occupancy, all alignments share one split-K reduction.
            chosen.insert(0, replace(max(tiles, key=lambda tile: tile.unrolled_axes), warps_per_sm=_AMPLE_WARPS_PER_SM))
        return list(dict.fromkeys(chosen))

    def search_space(self, problem: ConvProblem, device: Device) -> list[GroupedConfig]:
        return _space(problem, GroupedLayer.of(in_one_layout(problem)), device)

    def all_configs(self, problem: ConvProblem, device: Device) -> dict[str, Config]:
        """Includes the configs for less aligned rows, which lets one compiled kernel serve all image sizes."""
        layer = GroupedLayer.of(in_one_layout(problem))
        narrower = (
            layer._replace(vector_width=vector_width) for vector_width in (4, 2, 1) if vector_width < layer.vector_width
        )
        others = {str(config): config for other in narrower for config in _space(problem, other, device)}
        return super().all_configs(problem, device) | others

    def configs_named(self, problem: ConvProblem, device: Device, names: Iterable[str]) -> dict[str, Config]:
        wanted, usual = list(names), super().all_configs(problem, device)
        configs = usual if all(name in usual for name in wanted) else self.all_configs(problem, device)
        return {name: configs[name] for name in wanted if name in configs}

    def preference(self, problem: ConvProblem, device: Device) -> float:
        layer = GroupedLayer.of(in_one_layout(problem))
        is_mma = isinstance(_tiles(problem, layer, device)[0], MmaConfig)
        if problem.w.shape[1] > (_WIDEST_GROUP // 2 if is_mma else _WIDEST_ON_CUDA_CORES):
            return 0.45
        return 0.95 if problem.is_fused else 0.85  # the vendor would make a pass for each term of the epilogue

    def launch(self, problem: ConvProblem, config: GroupedConfig, launches: Launches) -> None:
        add_launches(launches, problem, config)


SOLVERS = (
    GroupedSolver("conv.depthwise.fwd", FORWARD),
    GroupedSolver("conv.depthwise.bwd", BACKWARD_DATA),
    GroupedSolver("conv.depthwise.wrw", BACKWARD_WEIGHTS),
    GroupedSolver("conv.grouped.fwd", FORWARD),
    GroupedSolver("conv.grouped.bwd", BACKWARD_DATA),
    GroupedSolver("conv.grouped.wrw", BACKWARD_WEIGHTS),
)
