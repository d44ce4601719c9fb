"""Implicit GEMM in Triton."""
