"""`scaled_dot_product_attention`, with PyTorch's signature."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import is_differentiating, is_traced
from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.arguments import check_broadcasts, check_floats, check_tensors, has_no_work, real
from solvent.framework.autocast import autocast
from solvent.framework.dispatch import allows_whole_calls, call, dispatch
from solvent.ops.attention.autograd import Attention
from solvent.ops.attention.problem import FORWARD, AttentionProblem
from solvent.ops.attention.solvers.selection import is_faster
from solvent.ops.attention.solvers.vendor import in_pytorch, why_not_pytorch
from solvent.runtime.device import Device, describe
from solvent.runtime.precision import wants_determinism
from solvent.runtime.torch_internals import is_any_autocast_enabled

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, but dropout draws other masks.

    `attn_mask` and `is_causal` may be given together.
    """
    tensors = query, key, value, attn_mask
    if is_any_autocast_enabled():
        tensors = autocast(query), autocast(key), autocast(value), autocast(attn_mask)
    return call(_resolve, tensors, (dropout_p, is_causal, scale, enable_gqa))  # type: ignore[no-any-return]


def _resolve(tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options) -> tuple[Attend, bool]:
    (q, k, v, mask), (leading, p, is_causal, scale) = tensors, _checked(tensors, *arguments)

    def again(*tensors: Tensor | None, scale: float = scale, has_groups: bool = True) -> Tensor:
        return dispatch(_resolve, tensors, (p, is_causal, scale, has_groups), settings)  # type: ignore[no-any-return]

    if not 0 < scale < math.inf:  # kernels find the largest score before they scale
        factor, rest = (-1.0, -scale) if -math.inf < scale < 0 else (scale, 1.0)
        return lambda q, *others: again(q * factor, *others, scale=rest, has_groups=arguments[3]), True
    key_heads = math.lcm(*(_heads(each) for each in (k, v))) if _heads(k) != _heads(v) else _heads(k)
    heads = leading[-1] if leading else 1
    wanted = [(*leading[:-1], count) for count in (heads, key_heads, key_heads)]
    if len(leading) != 2 or any(each.shape[:-2] != shape for each, shape in zip((q, k, v), wanted, strict=True)):
        return lambda *tensors: _in_four_dimensions(again, tensors, leading, key_heads), True
    if mask is not None and mask.dim() < 4:
        return lambda q, k, v, mask: again(q, k, v, _as_4d(mask)), True
    if has_no_work(v) or not heads * q.shape[2]:
        return _zeros, True
    if not q.shape[3]:  # all scores are 0
        return lambda q, k, v, mask: again(q.sum(3, keepdim=True), k.sum(3, keepdim=True), v, mask), True
    return _Call(_problem(q, k, v, mask, is_causal, p > 0), _scalars(scale, p), settings), True


def resolve_with_statistics(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Any], bool]:
    """Like `_resolve`, for a call that also returns `peak` and `z_inv`. Only the mask may be broadcast."""
    (q, k, v, mask), (_, p, is_causal, scale) = tensors, _checked(tensors, *arguments)
    if not 0 < scale < math.inf:
        raise UsageError(f"scale must be positive and finite, not {scale}")
    problem = replace(_problem(q, k, v, _as_4d(mask), is_causal, p > 0), statistics=True)
    node = Attention(problem, _inputs(q, k, v, _as_4d(mask), False), settings, ("y", "peak", "z_inv"))
    return lambda q, k, v, mask: node(*_inputs(q, k, v, _as_4d(mask), p > 0), *_scalars(scale, p)), node.cacheable


def _checked(
    tensors: Sequence[Any], p: Any, is_causal: Any, scale: Any, enable_gqa: bool
) -> tuple[tuple[int, ...], float, bool, float]:
    """Returns the result's dimensions before its last two, and the plain arguments with their defaults."""
    q, k, v, mask = tensors
    check_floats({"query": q, "key": k, "value": v}, same_type=True)
    leading = _leading_shape(q, k, v, enable_gqa)
    if mask is not None:
        check_tensors({"query": q, "attn_mask": mask})
        if mask.dtype not in (torch.bool, torch.float32, q.dtype):
            raise UsageError(f"Expected attn_mask dtype to be bool or float or to match query dtype, not {mask.dtype}")
        check_broadcasts("attn_mask", mask, (*leading, q.shape[-2], k.shape[-2]))
    if not 0 <= (p := real(p, "dropout_p")) <= 1:
        raise UsageError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not isinstance(is_causal, bool):
        raise TypeError(f"is_causal must be a bool, not {type(is_causal).__name__}")
    return leading, p, is_causal, 1 / math.sqrt(int(q.shape[-1]) or 1) if scale is None else real(scale, "scale")


def _as_4d(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask[(None,) * (4 - mask.dim())]


def _scalars(scale: float, p: float) -> tuple[float, ...]:
    """Nothing survives a p of 1, but only a smaller one has a threshold in 32 bits."""
    return (scale,) if not p else (scale, p, 1 / (1 - p)) if p < 1 else (scale, 0.0, 0.0)


def _inputs(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, has_seed: bool) -> list[Tensor]:
    tensors = [q, k, v]
    if mask is not None:
        tensors.append(mask.view(torch.uint8) if mask.dtype == torch.bool else mask)
    if has_seed:  # drawn on the device, so that each replay of a CUDA graph gets a new one
        tensors.append(torch.randint(2**63 - 1, (1,), device=q.device))
    return tensors


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() > 2 else 1


def _leading_shape(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    def shapes() -> str:
        return f"query {list(q.shape)}, key {list(k.shape)} and value {list(v.shape)}"

    if min(q.dim(), k.dim(), v.dim()) < 2:
        raise UsageError(f"Expected query, key, and value to all be at least 2 dimensional, but got {shapes()}")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise UsageError(f"key must have the features of query and the length of value, but got {shapes()}")
    leadings = [each.shape[:-2] for each in (q, k, v)]
    if enable_gqa and q.dim() > 2 and _heads(q):
        if not _heads(k) * _heads(v) or _heads(q) % _heads(k) or _heads(q) % _heads(v):
            raise UsageError(f"Number of heads in key and value must divide the number of heads in query: {shapes()}")
        leadings = [torch.Size((*each[:-1], _heads(q))) for each in leadings]
    try:
        return tuple(torch.broadcast_shapes(*leadings))
    except RuntimeError:
        raise UsageError(f"the batches and heads of {shapes()} do not broadcast; groups need enable_gqa=True") from None


def _problem(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, dropout: bool) -> AttentionProblem:
    spec = None if mask is None else TensorSpec.of(mask)
    if spec and spec.dtype == torch.bool:
        spec = replace(spec, dtype=torch.uint8)
    operands = TensorSpec.of(q), TensorSpec.of(k), TensorSpec.of(v)
    return AttentionProblem(FORWARD, *operands, spec, causal, dropout, deterministic=wants_determinism())


def _in_four_dimensions(
    attend: Callable[..., Tensor], tensors: Sequence[Any], leading: tuple[int, ...], key_heads: int
) -> Tensor:
    """Broadcasts the batch dimensions, and joins them into one."""
    (q, k, v, mask), batches = tensors, leading[:-1]

    def joined(tensor: Tensor, heads: int) -> Tensor:
        if _heads(tensor) not in (1, heads):
            tensor = tensor.repeat_interleave(heads // _heads(tensor), -3)
        rest = heads, *tensor.shape[-2:]
        return tensor.expand(*batches, *rest).reshape(math.prod(batches), *rest)

    if mask is not None:
        mask = mask[(None,) * (len(batches) + 3 - mask.dim())]
        mask = mask.reshape(1, *mask.shape[-3:]) if math.prod(mask.shape[:-3]) == 1 else joined(mask, _heads(mask))
    y = attend(joined(q, leading[-1] if leading else 1), joined(k, key_heads), joined(v, key_heads), mask)
    return y.reshape(*leading, *y.shape[2:])


def _zeros(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """The result where there is nothing to compute. It depends on all tensors, so that they get their gradients."""
    nothing = sum(each[..., :0].sum().to(q.dtype) for each in (q, k, v, mask) if each is not None)
    return q.new_zeros(*q.shape[:3], v.shape[3]) + nothing


class _Call:
    """A call on one kind of tensors. What runs it depends on whether it is differentiated, and is chosen on demand."""

    def __init__(self, problem: AttentionProblem, scalars: tuple[float, ...], settings: Options) -> None:
        self._problem, self._scalars, self._settings = problem, scalars, settings
        self._chosen: dict[bool, Callable[..., Tensor]] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        tensors = _inputs(q, k, v, mask, self._problem.dropout)
        is_training = is_differentiating(*tensors)
        return (self._chosen.get(is_training) or self._choose(tensors, is_training))(*tensors, *self._scalars)

    def _choose(self, tensors: Sequence[Tensor], is_training: bool) -> Callable[..., Tensor]:
        problem = self._problem
        if (is_training or is_traced()) and self._is_left_to_pytorch(describe(tensors[0].device), is_training):
            chosen = self._chosen[is_training] = functools.partial(in_pytorch, problem)
            return chosen
        node = Attention(replace(problem, statistics=is_training), tensors, self._settings)
        if node.cacheable:
            self._chosen[is_training] = node.__call__
        return node

    def _is_left_to_pytorch(self, device: Device, is_training: bool) -> bool:
        problem = self._problem
        is_allowed = allows_whole_calls("attention", self._settings) and not problem.deterministic
        return is_allowed and not why_not_pytorch(problem, device) and not is_faster(problem, device, is_training)
