"""Squeeze-and-excite's solvers."""
