"""Decides whether a layer's wgrad kernel also sums its bias gradient."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import torch

from solvent.core import registry
from solvent.core.calls import is_traced
from solvent.core.cost_model import BYTES_PER_SECOND
from solvent.core.db import database
from solvent.core.heuristics import heuristic
from solvent.core.options import Options, resolved
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.dispatch import kernels_lead
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.selection import at_first_sizes, loses_at_most
from solvent.runtime import environment
from solvent.runtime.cache import BoundedCache
from solvent.runtime.device import Device, describe
from solvent.runtime.torch_internals import no_dispatch_modes

_MAX_LOST = 0.5
"""How much slower than the plain problem's choice a kernel may be, as a share of the read that it saves."""
_decisions: BoundedCache[Hashable, bool] = BoundedCache(8192)


def with_bias_gradient(plain: ConvProblem, device: torch.device, settings: Options) -> ConvProblem | None:
    """The wgrad problem with a bias, if that is likely to be faster than the two problems."""
    if not kernels_lead(device) or not (first := at_first_sizes(plain) if is_traced() else plain):
        return None
    with no_dispatch_modes():
        chip, settings = describe(device), resolved(settings)
        first = first.unfused if first.changes_source else first  # `conv.unfused` leaves the bias to that problem
        # A ranking is slow, so close sizes share one. A deterministic result must not depend on which came first.
        place = first if first.deterministic else tuple(map(round, registry.cost_model("conv").position(first)))
        key = heuristic.layer_key(first, chip), place, settings, environment.state(), database.changes()
        if (pays := _decisions.get(key)) is None:
            _decisions.put(key, pays := _pays(first, chip, settings))
    return _with_bias(plain) if pays else None


def _with_bias(plain: ConvProblem) -> ConvProblem:
    return replace(plain, bias=TensorSpec.dense(plain.w.shape[:1], plain.dtype))


def _pays(plain: ConvProblem, device: Device, settings: Options) -> bool:
    """Whether a kernel that can sum the bias gradient is about the plain problem's best."""
    fused, allowed = _with_bias(plain), _MAX_LOST * plain.y.numel * plain.dtype.itemsize / BYTES_PER_SECOND
    return loses_at_most(allowed, plain, lambda each: not each.solver.why_not(fused, device), device, settings)
