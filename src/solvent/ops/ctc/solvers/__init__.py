"""The solvers of CTC loss."""
