"""Winograd and FFT convolution."""
