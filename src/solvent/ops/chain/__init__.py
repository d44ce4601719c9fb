"""Chains of operators, which fusion plans run."""
