"""Resampling by nearest, linear and cubic interpolation."""
