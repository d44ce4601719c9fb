"""The solvers of attention."""
