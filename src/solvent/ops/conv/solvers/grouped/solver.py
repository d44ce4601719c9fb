"""The solvers: `depthwise` where a filter sees one channel, and `grouped` where it sees 2 to 64."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from solvent.core.solver import Config
from solvent.framework.kernel_solver import Direct, Launches
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers.grouped import mma_configs, simt_configs
from solvent.ops.conv.solvers.grouped.config import GroupedLayer, MatrixStrips, Strips, VectorStrips
from solvent.ops.conv.solvers.grouped.copies import in_one_layout
from solvent.ops.conv.solvers.grouped.launches import add_launches
from solvent.ops.conv.solvers.tiles import kernel_refusal, uses_tf32
from solvent.runtime.device import Device

_WIDEST_GROUP = 64
_WIDEST_ON_VECTOR_UNITS = 8  # above this, implicit GEMM's tiles are full enough to be the better guess
_SHAPES_IN_FIND, _AMPLE_FILL = 3, 48
_LONGEST = 2**24  # these are compiled in, and their multiples must fit in 32 bits


def _shapes(problem: ConvProblem, layer: GroupedLayer, device: Device) -> Sequence[Strips]:
    has_matrix_units = not device.arch.startswith("gfx10") and (layer.itemsize == 2 or uses_tf32(problem, device))
    if problem.w.shape[1] > 1 and has_matrix_units and (found := mma_configs.shapes(layer, device)):
        return found
    return simt_configs.shapes(layer)


def _fills(layer: GroupedLayer, shape: Strips) -> list[int]:
    if isinstance(shape, MatrixStrips):
        return mma_configs.fills(layer, shape)
    assert isinstance(shape, VectorStrips)
    return simt_configs.fills(layer, shape)


def _space(problem: ConvProblem, layer: GroupedLayer, device: Device) -> list[Strips]:
    return [replace(shape, fill=fill) for shape in _shapes(problem, layer, device) for fill in _fills(layer, shape)]


class StripSolver(Direct[ConvProblem]):
    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        filters, channels = problem.w.shape[0] // problem.groups, problem.w.shape[1]
        if problem.groups == 1:
            return "needs groups"
        if self.family == "depthwise" and channels > 1:
            return "needs one input channel a group"
        if self.family == "grouped" and (channels == 1 or max(channels, filters) > _WIDEST_GROUP):
            return f"needs 2 to {_WIDEST_GROUP} input channels a group, and at most {_WIDEST_GROUP} filters"
        if any(max(taps * dilation, stride, padding) >= _LONGEST for taps, stride, padding, dilation in problem.axes):
            return f"needs a dilated filter, a stride and a padding below {_LONGEST}"
        return kernel_refusal(problem.dtype, device)

    def configs(self, problem: ConvProblem, device: Device) -> list[Strips]:
        """The default depends on the image size only through the alignment of planar rows."""
        layer = GroupedLayer.of(in_one_layout(problem))
        shapes = _shapes(problem, layer, device)
        chosen = [*shapes[:_SHAPES_IN_FIND], *(replace(shape, fill=_AMPLE_FILL) for shape in shapes[:_SHAPES_IN_FIND])]
        if layer.is_planar and layer.for_weights and isinstance(shapes[0], VectorStrips):
            # With the same axes and fill, all alignments share the kernel that adds up the parts.
            chosen.insert(0, replace(max(shapes, key=lambda shape: shape.axes), fill=_AMPLE_FILL))
        return list(dict.fromkeys(chosen))

    def search_space(self, problem: ConvProblem, device: Device) -> list[Strips]:
        return _space(problem, GroupedLayer.of(in_one_layout(problem)), device)

    def all_configs(self, problem: ConvProblem, device: Device) -> dict[str, Config]:
        """Those for less aligned rows are valid too, which lets one compiled kernel serve all image sizes."""
        layer = GroupedLayer.of(in_one_layout(problem))
        narrower = (layer._replace(run=run) for run in (4, 2, 1) if run < layer.run)
        others = {str(config): config for other in narrower for config in _space(problem, other, device)}
        return super().all_configs(problem, device) | others

    def configs_named(self, problem: ConvProblem, device: Device, names: Iterable[str]) -> dict[str, Config]:
        wanted, usual = list(names), super().all_configs(problem, device)
        configs = usual if all(name in usual for name in wanted) else self.all_configs(problem, device)
        return {name: configs[name] for name in wanted if name in configs}

    def preference(self, problem: ConvProblem, device: Device) -> float:
        layer = GroupedLayer.of(in_one_layout(problem))
        is_matrix = isinstance(_shapes(problem, layer, device)[0], MatrixStrips)
        if problem.w.shape[1] > (_WIDEST_GROUP // 2 if is_matrix else _WIDEST_ON_VECTOR_UNITS):
            return 0.45
        return 0.95 if problem.is_fused else 0.85  # the vendor would make a pass for each term of the epilogue

    def launch(self, problem: ConvProblem, config: Strips, launches: Launches) -> None:
        add_launches(launches, problem, config)


SOLVERS = (
    StripSolver("conv.depthwise.fwd", FORWARD),
    StripSolver("conv.depthwise.bwd", BACKWARD_DATA),
    StripSolver("conv.depthwise.wrw", BACKWARD_WEIGHTS),
    StripSolver("conv.grouped.fwd", FORWARD),
    StripSolver("conv.grouped.bwd", BACKWARD_DATA),
    StripSolver("conv.grouped.wrw", BACKWARD_WEIGHTS),
)
