"""Brings the images of a grouped convolution into one layout, the only one in which a lane's accesses coalesce.

If x, y and the residual differ in layout, those in NCHW go through channels-last copies.
"""

from __future__ import annotations

from dataclasses import replace

from solvent.core.tensor_spec import TensorSpec
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers.operands import pixels_fastest


def images(problem: ConvProblem) -> dict[str, TensorSpec]:
    return {name: spec for name in ("x", "y", "residual") if (spec := getattr(problem, name))}


def _layouts(problem: ConvProblem) -> dict[str, bool]:
    """Whether each image is NCHW. One that is broadcast, or has one column, is read well in either way."""
    specs = images(problem).items()
    return {name: pixels_fastest(s) for name, s in specs if s.strides[1] and s.strides[-1] and s.shape[-1] > 1}


def is_nchw(problem: ConvProblem) -> bool:
    layouts = _layouts(problem).values()
    return all(layouts) if layouts else all(map(pixels_fastest, images(problem).values()))


def copied(problem: ConvProblem) -> list[str]:
    """The names of the images that need a copy in channels last."""
    return [] if is_nchw(problem) else [name for name, nchw in _layouts(problem).items() if nchw]


def in_one_layout(problem: ConvProblem) -> ConvProblem:
    """The problem as the kernel sees it, with the copies in place of their images."""
    specs = images(problem)
    copies = {name: TensorSpec.dense(specs[name].shape, problem.dtype, channels_last=True) for name in copied(problem)}
    return replace(problem, **copies) if copies else problem  # type: ignore[arg-type]
