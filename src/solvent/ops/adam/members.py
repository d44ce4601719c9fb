"""A parameter with its gradient and its state, brought into a form that a solver can take."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvent.core.calls import is_lazy
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.memory_format import packed_like
from solvent.ops.adam.formula import Formula
from solvent.ops.adam.problem import STEP, STEP_COUNT, moment_names
from solvent.runtime.device import describe
from solvent.runtime.dtypes import FLOAT_TYPES
from solvent.runtime.torch_internals import local_shard


class Member(NamedTuple):
    """One parameter of a step."""

    param: Tensor
    step: Tensor
    moments: Sequence[Tensor]
    grad: Tensor

    @property
    def is_plain(self) -> bool:
        """Whether a solver can take the tensors as they are."""
        param, tensors = self.param, (self.param, self.grad, *self.moments)
        if not all(type(t) in (Tensor, torch.nn.Parameter) and t.dtype in FLOAT_TYPES for t in tensors):
            return False
        if not (param.is_cpu or param.is_cuda) or not param.numel() or any(map(is_lazy, tensors)):
            return False
        if not all(t.device == param.device and _lies_as(t, param) for t in tensors[1:]):
            return False
        return param.is_contiguous() or (spec := TensorSpec.of(param)).strides == packed_like(spec).strides

    def viewed(self, may_copy_grad: bool) -> Member:
        """The member as real, local tensors, with a gradient that lies in memory as the parameter does."""
        tensors: list[Any] = [self.param, self.grad.resolve_conj(), *self.moments]
        sharded = sys.modules.get("torch.distributed.tensor")  # without that import there is no DTensor
        if sharded and all(isinstance(t, sharded.DTensor) and t.placements == tensors[0].placements for t in tensors):
            torch.autograd.graph.increment_version(self.param)
            tensors = [*map(local_shard, tensors)]
        param, grad, *moments = map(_real, tensors)
        if may_copy_grad and type(grad) is Tensor and not _lies_as(grad, param):
            grad = torch.empty_like(param, dtype=grad.dtype).copy_(grad)
        return Member(param, self.step, moments, grad)


def members_of(
    params: Iterable[Tensor], state: Mapping[Tensor, Any], amsgrad: bool, needs_grad: bool = True
) -> list[Member]:
    """The parameters, each with its state, which is made or moved as needed.

    Those without a gradient are left out, unless not `needs_grad`: then the parameter stands in for it.
    """
    names, members = moment_names(amsgrad), []
    for param in params:
        if (grad := param.grad) is None:
            if needs_grad:
                continue
            grad = param.detach()
        if grad.layout != torch.strided:
            raise RuntimeError("Adam does not support sparse gradients, please consider SparseAdam instead")
        own = state[param]
        for name in (STEP, *names):
            old = own.get(name)
            own[name] = _count(old, param) if name == STEP else _moment(name, old, param)
        members.append(Member(param, own[STEP], [own[name] for name in names], grad))
    return members


def step_singly(members: Iterable[Member], formula: Formula) -> None:
    """Steps each member in PyTorch's operators, which take any tensor subclass, device or layout."""
    names = ("param", "grad", *moment_names(amsgrad=True))
    for param, step, moments, grad in members:
        fields: list[Any] = [x.to(param.device) if isinstance(x, Tensor) and not x.is_cpu else x for x in formula]
        here, tensors = Formula(*fields), dict(zip(names, map(_real, (param, grad, *moments)), strict=False))
        here.update(tensors, here.advance(step), stores_grad=formula.grad_scale is not None)


def as_scalar(number: Any) -> Any:
    """A tensor of one element loses its dimensions."""
    return number.squeeze() if isinstance(number, Tensor) and number.dim() else number


def _count(old: Any, param: Tensor) -> Tensor:
    device = param.device if param.is_cuda else torch.device("cpu")
    if isinstance(old, Tensor) and (old.device, old.dtype, old.shape) == (device, STEP_COUNT.dtype, ()):
        return old
    _refuse_in_capture(param)
    return torch.full((), 0.0 if old is None else float(old), dtype=STEP_COUNT.dtype, device=device)


def _moment(name: str, old: Tensor | None, param: Tensor) -> Tensor:
    """A checkpoint, or a conversion of the model, may have left a moment in another layout, type or device."""
    if old is not None:
        if old.shape != param.shape:
            raise UsageError(f"{name} has the shape {list(old.shape)}, but its parameter has {list(param.shape)}")
        is_alike = old.dtype == param.dtype and old.device == param.device
        # Unlike the parameter, a new moment never has gaps.
        if is_alike and (_lies_as(old, param) or _lies_as(old, torch.empty_like(param, device="meta"))):
            return old
    _refuse_in_capture(param)
    return torch.zeros_like(param) if old is None else torch.empty_like(param).copy_(old)


def _refuse_in_capture(param: Tensor) -> None:
    if param.is_cuda and describe(param.device).is_capturing():
        raise UsageError(
            "the optimizer's state must be in place before a CUDA graph is captured, or every replay would reset it; "
            "take one step first"
        )


def _lies_as(tensor: Tensor, param: Tensor) -> bool:
    """Whether both have each element at the same offset."""
    if tensor.shape != param.shape:
        return False
    ours, theirs = tensor.stride(), param.stride()
    return ours == theirs or all(a == b for a, b, size in zip(ours, theirs, param.shape, strict=True) if size > 1)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
