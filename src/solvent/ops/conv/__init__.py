"""Convolution: forward, backward data, backward weights and bias."""
