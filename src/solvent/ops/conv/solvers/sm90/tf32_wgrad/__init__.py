"""The sm_90 kernel for wgrad in TF32, with its instances and solvers."""
