"""`dropout`, with PyTorch's signature."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import is_traced
from solvent.core.dlpack import imported, is_array
from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.arguments import check_floats, has_no_work, real
from solvent.framework.autograd import Operation
from solvent.framework.dispatch import call, dispatch, has_kernels, writes
from solvent.framework.problem import FORWARD
from solvent.ops.dropout.problem import DropoutProblem


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """As `torch.nn.functional.dropout`, but with other masks. It keeps a seed for the backward pass, not the mask."""
    p = real(p, "p")
    if not 0 <= p <= 1:
        raise UsageError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not isinstance(input, Tensor):
        if not is_array(input):
            raise TypeError(f"input must be a tensor, not {type(input).__name__}")
        input = imported(input, "input" if inplace and training and p else None)
    if not training or not p:
        return input
    # Nothing survives a p of 1, but only a smaller one has a threshold in 32 bits.
    return call(_resolve, (input,), (inplace,), *((p, 1 / (1 - p)) if p < 1 else (0.0, 0.0)))  # type: ignore[no-any-return]


@writes(lambda inplace: {0: "input"} if inplace else {})
def _resolve(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Tensor], bool]:
    (x,), (inplace,) = tensors, arguments
    check_floats({"input": x})

    def in_pytorch(x: Tensor, p: float, scale: float) -> Tensor:
        return torch.nn.functional.dropout(x, p or 1.0, True, inplace)

    def out_of_place(x: Tensor, *scalars: float) -> Tensor:
        return dispatch(_resolve, (x,), (False,), settings, *scalars)  # type: ignore[no-any-return]

    if is_traced() or has_no_work(x):  # a compiler fuses PyTorch's operators with their neighbours
        return in_pytorch, True
    # Without kernels, making a mask twice takes many times as long as PyTorch's drawing and keeping one.
    # No option may decide this, as a checkpoint's second run can have others and must get the same mask.
    if not has_kernels(x.device):
        return in_pytorch, True
    if inplace:
        return lambda x, *scalars: x.copy_(out_of_place(x, *scalars)), True
    if not x.dim():
        return lambda x, *scalars: out_of_place(x[None], *scalars).squeeze(0), True
    problem, device = DropoutProblem(FORWARD, TensorSpec.of(x)), x.device
    operation = Operation(problem, {"x": x, "seed": x.new_empty(1, dtype=torch.int64)}, settings)

    def seeded(x: Tensor, p: float, scale: float) -> Tensor:
        # Drawn on the device, so that each replay of a CUDA graph gets a new one.
        return operation(x, torch.randint(2**63 - 1, (1,), device=device), p, scale)  # type: ignore[no-any-return]

    return seeded, operation.cacheable
