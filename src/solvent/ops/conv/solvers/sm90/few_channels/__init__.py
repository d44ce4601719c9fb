"""The sm_90 kernels and solvers for layers with few input or output channels."""
