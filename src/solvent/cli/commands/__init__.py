"""The commands that fit in one module."""
