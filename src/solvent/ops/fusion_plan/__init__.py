"""Fusion plans: a sequence of operators as one problem, whose solvers run it as problems of other primitives."""

PRIMITIVE_NAME = "chain"
"""Stored problem lines and solver ids begin with this name."""
