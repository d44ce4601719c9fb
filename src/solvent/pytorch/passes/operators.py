"""A graph's call as an operator of the table in `framework/fusion_patterns.py`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from solvent.core.db import shipped
from solvent.framework.fusion_patterns import Kind, Match, Trait
from solvent.pytorch.passes.conversions import Layout
from solvent.pytorch.passes.effects import Usage, shape_of, tensor_of
from solvent.runtime.device import describe
from solvent.runtime.dtypes import FLOAT_TYPES
from solvent.runtime.precision import convolution_modes


@dataclass(frozen=True)
class GraphOperator:
    kind: Kind
    node: Node
    x: Node
    argument: Any
    """All that the operator needs besides x. The fused call gets it as one keyword argument."""
    unfused: Callable[[Tensor, Any], Tensor]
    """Runs the operator alone, on x and the argument."""
    traits: Trait = Trait.NONE
    name: str | None = None
    """The operator's name in the report, if it is not that of the call."""
    layout: Layout | None = None
    """The layout of PyTorch's result, where Solvent's may differ."""
    factors: tuple[float, float] = (1, 1)
    """The factors of x and of the residual in a sum."""


Before = Sequence[GraphOperator]
Reader = Callable[[Node, Before, Usage], GraphOperator | None]
"""Describes a call, given the operators before it in the sequence. None if the call is no such operator."""
Fold = Callable[[Tensor, Any, dict[str, Any]], dict[str, Any] | None]
"""Takes a fused call's input, a prologue operator's argument, and the call's arguments for the operators after it.

Returns arguments with which the anchor does the operator's work too, or None if the operator must run alone.
"""


class Prologue(NamedTuple):
    """How an anchor runs one kind of operator on its input."""

    suits: Callable[[GraphOperator, Match[GraphOperator]], bool]
    """Whether the operator should join the front of this match."""
    fold: Fold
    is_pointwise: bool = False
    """Whether Inductor would run it for free, in a kernel of its own that makes the input."""


def spellings(*names: str) -> tuple[Any, ...]:
    """The methods of these names, and the functions in `torch` and `operator`."""
    return *names, *(getattr(module, name) for module in (torch, operator) for name in names if hasattr(module, name))


def is_supported(node: Any) -> bool:
    x = tensor_of(node)
    return x is not None and (x.is_cuda or x.is_cpu) and x.dtype in FLOAT_TYPES and 0 not in shape_of(x)


def own_kernels_lead(y: Tensor) -> bool:
    """Whether Solvent's kernels, and not the vendor's, are likely to run the convolution whose result is y.

    They do on GPUs with shipped records, in 16 bits and in TF32's forward pass. On the CPU, a graph is captured only if
    the vendor is off.
    """
    is_tf32_forward = y.dtype == torch.float32 and convolution_modes()[0] and not y.requires_grad
    return y.is_cpu or (shipped.covers(describe(y.device)) and (y.dtype.itemsize == 2 or is_tf32_forward))


def unpacking(function: Callable[..., Tensor]) -> Callable[[Tensor, Any], Tensor]:
    return lambda x, arguments: function(x, *arguments)
