"""The small linear layer's solvers."""
