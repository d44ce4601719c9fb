"""One weight's preparation and its gradients in PyTorch's operators, which autograd can follow."""

from __future__ import annotations

from torch import Tensor

from solvent.ops.weights.problem import NORM
from solvent.runtime.dtypes import acc_dtype


def results(
    factor: str | None, w: Tensor | None = None, g: Tensor | None = None, dy: Tensor | None = None
) -> list[Tensor]:
    """y, or if `dy` is given, dw and perhaps dg. They are not yet rounded."""
    source = w if dy is None else dy
    assert source is not None
    if g is None:
        return [source]
    if factor != NORM:
        return [source * g]
    assert w is not None
    w = w.to(acc_dtype(w.dtype))
    inverse = (w * w).sum_to_size(g.shape).rsqrt()
    gain = g * inverse
    if dy is None:
        return [w * gain]
    dg = (dy * w).sum_to_size(g.shape) * inverse
    return [(dy - w * (dg * inverse)) * gain, dg]
