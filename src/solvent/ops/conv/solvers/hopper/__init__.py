"""The library of warp-specialised kernel instances for Hopper."""

from solvent.ops.conv.solvers.hopper import solver, statistics

SOLVERS = (*solver.SOLVERS, statistics.SOLVER)
