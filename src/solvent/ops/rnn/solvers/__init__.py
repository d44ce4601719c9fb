"""The registry imports every module here and reads its `SOLVERS`."""
