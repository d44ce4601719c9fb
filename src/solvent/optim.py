"""Optimizers with the arguments and the `state_dict` of PyTorch's."""

from solvent.ops.adam.optimizers import Adam, AdamW, TransformersAdamW

__all__ = ["Adam", "AdamW", "TransformersAdamW"]
