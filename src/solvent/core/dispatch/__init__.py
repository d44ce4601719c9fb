"""Selects the solution that a call runs."""
