"""Activations, PReLU among them."""
