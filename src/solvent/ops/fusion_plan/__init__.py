"""Chains of operators, which fusion plans run."""

PRIMITIVE_NAME = "chain"
"""Stored problem lines and solver ids begin with this name."""
