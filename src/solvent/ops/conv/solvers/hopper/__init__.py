"""The library of warp-specialised kernel instances for Hopper."""

from solvent.ops.conv.solvers.hopper.solver import SOLVERS

__all__ = ["SOLVERS"]
