"""The sm_90 kernels for wgrad in 16 bits, with their instances and solvers."""
