"""The forward pass of `nn.SyncBatchNorm`, whose own calls PyTorch's kernels directly."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, distributed, nn

from solvent.ops.batch_norm.functional import batch_norm_activation
from solvent.ops.batch_norm.synchronized import sync_batch_norm


def synchronized_batch_norm(
    input: Tensor, mean: Any, var: Any, weight: Any, bias: Any, momentum: float, eps: float, group: Any
) -> Tensor:
    return train(input, (mean, var, weight, bias, momentum, eps, group), None, None)


def train(x: Tensor, norm: tuple[Any, ...], activation: str | None, residual: Tensor | None) -> Tensor:
    mean, var, weight, bias, momentum, eps, group = norm
    tensors = x, mean, var, weight, bias
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size(group) > 1:
        return sync_batch_norm(*tensors, momentum, eps, group=group, activation=activation, residual=residual)
    return batch_norm_activation(*tensors, True, momentum, eps, activation=activation, residual=residual)


def forward(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    self._check_input_dim(input)
    momentum, count = self.momentum or 0.0, self.num_batches_tracked
    if self.training and self.track_running_stats and count is not None:
        count.add_(1)
        if self.momentum is None:
            momentum = 1 / float(count)
    is_tracking = self.track_running_stats or not self.training
    running = (self.running_mean, self.running_var) if is_tracking else (None, None)
    if self.training:
        return synchronized_batch_norm(input, *running, self.weight, self.bias, momentum, self.eps, self.process_group)
    return F.batch_norm(input, *running, self.weight, self.bias, running[0] is None, momentum, self.eps)
