"""What a primitive is built on: problems, dispatch, autograd and the solvers' base classes."""
