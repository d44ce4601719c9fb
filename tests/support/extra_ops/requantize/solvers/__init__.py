"""The solvers of the test primitive."""
