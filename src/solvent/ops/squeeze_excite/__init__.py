"""Squeeze-and-excite's passes over its large tensor, with the batch norm and activation before it."""
