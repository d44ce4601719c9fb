"""Convolution solvers. The registry imports every module here and below, and reads its `SOLVERS`."""
