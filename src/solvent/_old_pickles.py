"""Lets a model pickled by release 0.1 load if it holds a fusion plan or a function whose module has moved since."""

from __future__ import annotations

import sys
from types import ModuleType

from solvent.ops.conv.fused.activation import convolution_activation
from solvent.ops.fusion_plan import arguments, plan

_NAMED_IN_PICKLES: dict[str, dict[str, object]] = {
    "solvent.ops.chain": {},
    "solvent.ops.chain.arguments": {"Step": arguments.PlanStep},
    "solvent.ops.chain.fusion_plan": {"FusionPlan": plan.FusionPlan},
    "solvent.ops.conv.fused": {"convolution_activation": convolution_activation},
}


def register() -> None:
    for module, names in _NAMED_IN_PICKLES.items():
        vars(sys.modules.setdefault(module, ModuleType(module))).update(names)
