"""Passes on the `torch.fx` graphs that Dynamo captures, with shapes and types known."""
