"""Tuning and sweeps, in worker processes."""
