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
from solvent.core.heuristics.ranking import Ranker
from solvent.core.options import Options, resolved
from solvent.core.tensor_spec import TensorSpec
from solvent.framework import dispatch
from solvent.ops.conv.problem import ConvProblem
from solvent.runtime import environment
from solvent.runtime.cache import BoundedCache
from solvent.runtime.device import Device
from solvent.runtime.torch_internals import no_dispatch_modes

_MAX_LOST = 0.5
"""How much slower than the plain problem's choice a kernel may be, as a share of the read that it saves."""
_decisions: BoundedCache[Hashable, bool] = BoundedCache(8192)


def with_bias_gradient(plain: ConvProblem, device: torch.device, settings: Options) -> ConvProblem | None:
    """The wgrad problem with a bias, if that is likely to be faster than the two problems. It depends on the sizes."""
    if not dispatch.kernels_lead(device) or plain.features:
        return None
    if is_traced() and not all(type(n) is int for spec in plain.inputs for n in spec.shape + spec.strides):
        return None
    fused, settings = replace(plain, bias=TensorSpec.dense(plain.w.shape[:1], plain.dtype)), resolved(settings)
    with no_dispatch_modes():
        chip = dispatch.describe(device)
        # A ranking is slow, so close sizes share one. A deterministic result must not depend on which came first.
        place = plain if plain.deterministic else tuple(map(round, registry.cost_model("conv").position(plain)))
        key = heuristic.layer_key(plain, chip), place, settings, environment.state(), database.changes()
        if (pays := _decisions.get(key)) is None:
            _decisions.put(key, pays := _pays(plain, fused, chip, settings))
    return fused if pays else None


def _pays(plain: ConvProblem, fused: ConvProblem, device: Device, settings: Options) -> bool:
    """Whether a kernel that can sum the bias gradient is about the plain problem's best."""
    first, *_ = ranking = Ranker(plain, device, settings).ranking()
    able = next((ranked for ranked in ranking if not ranked.solution.solver.why_not(fused, device)), None)
    if not (able and able.expected_seconds and first.expected_seconds):
        return able is first
    saved = plain.y.numel * plain.dtype.itemsize / BYTES_PER_SECOND
    return able.expected_seconds - first.expected_seconds <= _MAX_LOST * saved
