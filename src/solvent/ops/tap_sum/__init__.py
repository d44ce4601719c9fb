"""Sums of adjacent filter taps, which fold nearest upsampling into the convolution after it."""
