"""Depthwise and grouped convolution: strips of outputs that walk down the image, and reuse each row in registers."""

from solvent.ops.conv.solvers.strips.solver import SOLVERS

__all__ = ["SOLVERS"]
