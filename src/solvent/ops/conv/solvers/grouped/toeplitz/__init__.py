"""Depthwise convolution on tensor cores, as products with Toeplitz matrices."""
