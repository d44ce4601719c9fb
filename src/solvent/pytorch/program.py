"""A traced forward pass, fused and ready to run, behind the checks of all that the trace assumed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import nn

from solvent.pytorch import synchronized
from solvent.pytorch.fusion import fuse
from solvent.pytorch.graph import body, function_of
from solvent.pytorch.recording import MISS, Untraceable
from solvent.pytorch.routes import MAY_GAIN_ON_CPU, NO_GAIN, ROUTES, is_sparing
from solvent.pytorch.stretches import in_channels_last
from solvent.pytorch.tracer import Tracer

SUBSTITUTES: dict[Any, Any] = {nn.SyncBatchNorm.forward: synchronized.forward}
_FEW_CALLS = 8
UNTRACED = object()
"""What a program returns if its checks pass and the trace had ended there."""


@dataclass(frozen=True)
class Program:
    run: Callable[..., Any]
    """It takes the module, its arguments, its keyword arguments, `calls`, and what swaps the tensors that it read.

    With None for `calls`, it only checks.
    """
    calls: list[Callable[..., Any]]
    notes: list[tuple[str, str | None]]
    """For each call, its layer, and why it is not routed."""
    refusal: str | None
    """Why the pass could not be traced."""


def _item(self: nn.Sequential, index: Any) -> Any:
    """PyTorch's makes a module of a slice, which a trace cannot."""
    found = list(self._modules.values())[index]
    if not isinstance(index, slice):
        return found
    if not found or self.__class__.__name__ != "Sequential":
        raise NotImplementedError

    def run(x: Any) -> Any:
        for layer in found:
            x = layer(x)
        return x

    return run


def _with_room(function: FunctionType) -> FunctionType:
    """Pads its frame to a power of two of at least 16 KiB, so that it starts a chunk that is twice as large.

    CPython keeps frames in such chunks. If a large frame nearly fills one, each call below it maps and unmaps the next.
    """
    code = function.__code__
    words = 2 ** max(11, (code.co_nlocals + code.co_stacksize).bit_length())
    function.__code__ = code.replace(co_stacksize=words - code.co_nlocals)
    return function


def _modes(x: torch.Tensor) -> tuple[Any, ...]:
    """A program would be right in other modes too, but only its first run compiles its kernels side by side."""
    return x.dtype, torch._C._is_any_autocast_enabled()


def trace(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], is_own_forward: Callable[[Any], bool]
) -> Program:
    tracer = Tracer(
        is_own_forward, SUBSTITUTES | {nn.Sequential.__getitem__: _item}, (synchronized.synchronized_batch_norm,)
    )
    recording, source = tracer.recording, tracer.recording.source
    nodes, lines, refusal = [], [f"return {source.constant(UNTRACED)}"], None
    spares = False
    try:
        result = tracer.trace(module, args, kwargs)
    except (Untraceable, Exception) as error:  # if the fault is the model's, its own forward pass will raise it
        cause = error if isinstance(error, Untraceable) else f"raises {type(error).__name__} in a trace"
        refusal = f"{recording.layer or 'it'} {cause}"
    else:
        if witness := max(tracer.tensors, key=lambda variable: tracer.tensors[variable].is_cuda, default=None):
            spares = is_sparing(tracer.tensors[witness])
            recording.require(f"{source.constant(is_sparing)}({witness.name}) is {spares}")
            modes = source.constant(_modes(tracer.tensors[witness]))
            recording.require(f"{source.constant(_modes)}({witness.name}) == {modes}")
        nodes = recording.nodes
        if not spares:
            nodes = in_channels_last(fuse(nodes, result, tracer.counters), result, tracer.counters)
        read = "".join(f"{variable.name}, " for variable in tracer.tensors)
        lines = [f"if swap: {read} = map(swap, ({read}))"] * bool(read) + body(nodes, result, source)
    tracer.tensors.clear()
    text = "\n".join(
        [
            "def program(module, args, kwargs, calls, swap):",
            " try:",
            *(f"  {line}" for line in source.lines),
            " except (AttributeError, LookupError, ValueError):",
            f"  return {source.constant(MISS)}",
            " if calls is None: return True",
            *(f" {line}" for line in lines),
        ]
    )
    exec(compile(text, "<accelerated forward>", "exec"), source.constants)
    run = source.constants.pop("program")
    spared = {node for node in nodes if spares and node.target in ROUTES and node.target not in MAY_GAIN_ON_CPU}
    calls = [node.target if node in spared else ROUTES.get(node.target) or function_of(node) for node in nodes]
    notes = [(node.layer, NO_GAIN if node in spared else None) for node in nodes]
    return Program(_with_room(run) if len(calls) > _FEW_CALLS else run, calls, notes, refusal)
