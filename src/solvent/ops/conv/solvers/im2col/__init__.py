"""Convolution as im2col and a BLAS GEMM."""
