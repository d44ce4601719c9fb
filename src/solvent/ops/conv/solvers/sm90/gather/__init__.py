"""The sm_90 kernel for fprop and dgrad that gathers from NCHW in place, with its instances and solvers."""
