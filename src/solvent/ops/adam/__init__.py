"""The Adam family of optimizers, as a step over lists of tensors."""
