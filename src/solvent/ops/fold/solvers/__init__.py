"""Fold and unfold solvers. The registry imports every module here and reads its `SOLVERS`."""
