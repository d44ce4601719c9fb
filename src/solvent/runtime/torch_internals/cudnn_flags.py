"""Lets Dynamo trace `with torch.backends.cudnn.flags(...)` around a call to which the flags mean nothing.

Dynamo otherwise runs the rest of the function as written. Hugging Face's speech models call their CTC loss this way.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import VariableTracker

_LOSS = "ctc_loss"


@torch.compiler.assume_constant_result
def _other_calls() -> int:
    """The calls traced so far, apart from the loss."""
    nodes = InstructionTranslator.current_tx().output.graph.nodes
    return sum(node.op.startswith("call_") and getattr(node.target, "__name__", "") != _LOSS for node in nodes)


class _IgnoredFlags:
    """Dynamo cannot resume inside this block. So a graph break there runs it as written, with the real flags."""

    def __enter__(self) -> None:
        self.before = _other_calls()

    def __exit__(self, *_: Any) -> None:
        if _other_calls() != self.before:
            torch._dynamo.graph_break()


def flags_around_loss(function: Callable[..., Any], tracer: Any) -> Any:
    """What Dynamo traces in place of this call of `function`, or None if it is not such a block."""
    if function is not torch.backends.cudnn.flags or _LOSS not in tracer.f_code.co_names:
        return None
    source = AttrSource(tracer.import_source(__name__), _IgnoredFlags.__name__)
    return VariableTracker.build(tracer, _IgnoredFlags, source).call_function(tracer, [], {})
