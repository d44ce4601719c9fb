"""Attention's forward pass on fp8 tensors, with MIOpen's scales and largest magnitudes. It computes in fp16."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvent.errors import UsageError
from solvent.framework.arguments import check_tensors, real
from solvent.framework.dispatch import call
from solvent.ops.attention.functional import resolve_with_statistics
from solvent.runtime.dtypes import DATA_TYPES, type_names

_TYPES = tuple(dtype for dtype in DATA_TYPES if dtype.is_floating_point and dtype.itemsize == 1)
Scale = Tensor | float


class Fp8Attention(NamedTuple):
    """MIOpen's `O`, `AmaxS`, `AmaxO`, `M` and `ZInv`. All but the first are in fp32."""

    output: Tensor
    amax_s: Tensor
    amax_o: Tensor
    m: Tensor
    z_inv: Tensor


def fp8_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    descale_q: Scale = 1.0,
    descale_k: Scale = 1.0,
    descale_v: Scale = 1.0,
    descale_s: Scale = 1.0,
    scale_s: Scale = 1.0,
    scale_o: Scale = 1.0,
) -> Fp8Attention:
    """Attention on fp8 tensors of batch, heads, positions and features. It has no gradient.

    A real value is the stored one times its descale. Each scale is a number, or a tensor of one element on the device.
    The probabilities are not rounded to fp8, so `scale_s` and `descale_s` count only by their product.
    """
    _check_operands(query, key, value)
    scales = {"descale_q": descale_q, "descale_k": descale_k, "descale_v": descale_v}
    scales |= {"descale_s": descale_s, "scale_s": scale_s, "scale_o": scale_o}
    q_factor, k_factor, v_factor, *s_factors, o_factor = (_checked(name, each, query) for name, each in scales.items())
    with torch.no_grad():
        q, k = _dequantized(query, q_factor), _dequantized(key, k_factor)
        y, peak, z_inv = call(
            resolve_with_statistics, (q, k, value.half(), attn_mask), (dropout_p, is_causal, scale, True)
        )
        y, most = y.float() * (v_factor * s_factors[0] * s_factors[1]), torch.finfo(query.dtype).max
        output = (y * o_factor).clamp_(-most, most).to(query.dtype)
        return Fp8Attention(output, z_inv.amax(), torch.linalg.vector_norm(y, torch.inf), peak, z_inv)


def _check_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    check_tensors({"query": query, "key": key, "value": value}, same_type=True)
    if query.dtype not in _TYPES:
        raise UsageError(f"query has type {query.dtype}, but must be one of {type_names(_TYPES)}")
    if any(each.dim() != 4 or not each.numel() for each in (query, key, value)):
        raise UsageError("query, key and value must have four dimensions, and must not be empty")


def _checked(name: str, scale: Any, query: Tensor) -> Scale:
    if not isinstance(scale, Tensor):
        return real(scale, name)
    check_tensors({"query": query, name: scale})
    if scale.numel() != 1:
        raise UsageError(f"{name} must have one element, not {scale.numel()}")
    return scale.float().reshape(())


def _dequantized(tensor: Tensor, factor: Scale) -> Tensor:
    return (tensor.float() * factor).half()
