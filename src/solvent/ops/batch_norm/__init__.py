"""Batch normalisation, alone or fused with a residual and an activation."""
