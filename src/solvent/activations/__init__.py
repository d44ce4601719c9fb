"""Activations: their definitions, device code and references."""
