"""Shared device code, and the host code for its arguments."""
