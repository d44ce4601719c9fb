"""Convolution fused with an activation or a batch norm."""
