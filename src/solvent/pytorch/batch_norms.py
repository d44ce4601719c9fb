"""A `forward` for the batch norm modules whose own `forward` cannot be part of a graph.

`nn.SyncBatchNorm` calls PyTorch's kernels directly, and a cumulative average reads its count on the host.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, distributed, nn

from solvent.core.calls import is_traced
from solvent.core.dispatch.selection import DRY_RUN
from solvent.ops.batch_norm.functional import batch_norm_activation
from solvent.pytorch.sync_batch_norm import sync_batch_norm
from solvent.runtime.torch_internals import process_group_named


def needs_our_forward(module: nn.Module) -> bool:
    own = None if "forward" in vars(module) else type(module).forward
    return own is nn.SyncBatchNorm.forward or (own is nn.BatchNorm2d.forward and module.momentum is None)


def forward(self: Any, input: Tensor, plain: Callable[..., Tensor] | None = None) -> Tensor:
    """Replaces a batch norm module's `forward`. If given, `plain` is called in place of `F.batch_norm`."""
    self._check_input_dim(input)
    momentum, count = self.momentum or 0.0, self.num_batches_tracked
    if self.training and self.track_running_stats and count is not None:
        count.add_(1)
        momentum = count if self.momentum is None else momentum
    is_tracking = self.track_running_stats or not self.training
    mean, var = (self.running_mean, self.running_var) if is_tracking else (None, None)
    vectors = mean, var, self.weight, self.bias
    if plain:
        return plain(input, *vectors, self.training or mean is None, momentum_of(momentum), self.eps)
    if not self.training:
        return F.batch_norm(input, *vectors, mean is None, momentum, self.eps)
    if not isinstance(self, nn.SyncBatchNorm):
        return cumulative_batch_norm(input, *vectors, True, momentum, self.eps)
    group = None if self.process_group is None else self.process_group.group_name
    return synchronized_batch_norm(input, *vectors, True, momentum, self.eps, group)


def momentum_of(given: float | Tensor) -> float:
    """The momentum, or for a cumulative average 1 over the count of batches. A fake count has no value; any will do."""
    if not isinstance(given, Tensor):
        return given
    return 1.0 if is_traced() else 1 / float(given)


def cumulative_batch_norm(
    input: Tensor, mean: Any, var: Any, weight: Any, bias: Any, training: bool, momentum: Any, eps: float
) -> Tensor:
    return F.batch_norm(input, mean, var, weight, bias, training, momentum_of(momentum), eps)


def synchronized_batch_norm(
    input: Tensor, mean: Any, var: Any, weight: Any, bias: Any, training: bool, momentum: Any, eps: float, group: Any
) -> Tensor:
    """A graph cannot hold a process group, so it holds the group's name."""
    return normalize(input, (mean, var, weight, bias, training, momentum, eps, group), None, None)


def normalize(x: Tensor, norm: tuple[Any, ...], activation: str | None, residual: Tensor | None) -> Tensor:
    """Runs a fused batch norm. `norm` is what follows the input in a call of PyTorch's function, or of one above."""
    mean, var, weight, bias, training, momentum, eps, *name = norm
    tensors, momentum = (x, mean, var, weight, bias), momentum_of(momentum)
    is_capture = name and is_traced() and not DRY_RUN.get()  # Dynamo asks only for the result's shape
    if name and not is_capture and distributed.is_available() and distributed.is_initialized():
        group = name[0] and process_group_named(name[0])
        if distributed.get_world_size(group) > 1:
            return sync_batch_norm(*tensors, momentum, eps, group=group, activation=activation, residual=residual)
    return batch_norm_activation(*tensors, training, momentum, eps, activation=activation, residual=residual)
