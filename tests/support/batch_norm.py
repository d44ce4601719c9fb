"""What the batch norm tests share."""

import torch
from torch.testing import assert_close

from support.helpers import random


def parameters(channels, dtype=torch.float32):
    """Running mean and variance, weight and bias."""
    mean, var, weight, bias = (random(channels, dtype=dtype, seed=seed) for seed in range(4))
    return [mean, var.abs() + 0.5, weight.requires_grad_(), bias.requires_grad_()]


def widened(tensors):
    """For the reference, which runs on the CPU: on a GPU, PyTorch cannot differentiate a bias without a weight."""
    return [
        t if t is None else t.detach().to("cpu", torch.float64, copy=True).requires_grad_(t.requires_grad)
        for t in tensors
    ]


def step(function, x, *others, **arguments):
    """The output, the gradients, and the running statistics."""
    y = function(x, *others, **arguments)
    wanted = [t for t in (x, *others, arguments.get("residual")) if t is not None and t.requires_grad]
    gradient = random(*y.shape, dtype=torch.bfloat16, seed=9).to(y)
    return [y, *torch.autograd.grad(y, wanted, gradient), *(t for t in others[:2] if t is not None)]


def assert_near(actual, expected, roundings=1):
    """Within `roundings` of each result's own type, and the error of sums in fp32."""
    for ours, truth in zip(actual, expected, strict=True):
        summing = 32 * torch.finfo(torch.promote_types(actual[0].dtype, torch.float32)).eps
        limits = {"rtol": roundings * torch.finfo(ours.dtype).eps, "atol": summing * (1 + truth.abs().max().item())}
        assert_close(ours.double().cpu(), truth.cpu(), **limits)
