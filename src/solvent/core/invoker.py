"""The frozen launch of one solution."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from solvent.core.calls import is_lazy
from solvent.core.problem import Problem
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.runtime.device import Device
from solvent.runtime.launch import Launch
from solvent.runtime.torch_internals import current_gpu

Tensors = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Plan:
    """A solver's launches and workspace size for one problem.

    `run(inputs, outputs, workspace)` writes every output element, whatever the outputs and the
    workspace (bytes, or None if it needs none) held before. It keeps no tensor, never synchronises
    and uses the current stream. The problem's scalars follow its tensors in `inputs`. `launches`
    lists the kernels that it calls.
    """

    run: Callable[[Tensors, Tensors, Any], Tensors | None]
    workspace_bytes: int = 0
    launches: Sequence[Launch] = ()


class Invoker:
    """A plan with its kernels loaded. Calling it allocates the outputs and workspace, and runs."""

    def __init__(self, problem: Problem, device: Device, plan: Plan, allocates_outputs: bool) -> None:
        for launch in plan.launches:
            launch.prepare()
        self.problem = problem
        self.run = plan.run
        self.workspace_bytes = plan.workspace_bytes
        self.outputs = () if allocates_outputs else problem.outputs
        """The outputs that `run` must be given."""
        self._device = device.torch_device
        self._gpu = self._device.index if device.is_gpu else None
        self._empty = device.allocator()
        self._layouts = [(tuple(spec.shape), tuple(spec.strides), spec.dtype) for spec in self.outputs]

    def __call__(self, *inputs: Any) -> Tensors:
        self.check_inputs(inputs)
        return self.unchecked(inputs)

    def check_inputs(self, inputs: Sequence[Any]) -> None:
        if names := self.problem.scalars:
            inputs, scalars = inputs[: -len(names)], inputs[-len(names) :]
            if not all(isinstance(scalar, int | float) for scalar in scalars):
                raise TypeError(f"the tensors must be followed by these numbers: {', '.join(names)}")
        if not all(isinstance(tensor, torch.Tensor) for tensor in inputs):
            raise TypeError("every input must be a tensor")
        if any(map(is_lazy, inputs)):
            raise UsageError("an input is a lazy negation or zero; pass a copy")
        expected = self.problem.inputs
        if len(inputs) != len(expected) or not all(map(self._fits, inputs, expected)):
            given = ", ".join(f"{TensorSpec.of(t)} ({t.dtype}, {t.device})" for t in inputs)
            raise UsageError(f"this invoker runs '{self.problem}' on {self._device}, but was given {given}")

    def unchecked(self, inputs: Tensors) -> Tensors:
        """Runs without checking the inputs, for callers whose cache key has already matched them to the problem."""
        if self._gpu is not None and current_gpu() != self._gpu:
            with torch.cuda.device(self._gpu):
                return self.unchecked(inputs)
        empty, size = self._empty, self.workspace_bytes
        outputs = [empty(*layout) for layout in self._layouts]
        workspace = empty((size,), (1,), torch.uint8) if size else None
        return self.run(inputs, outputs, workspace) or outputs

    def _fits(self, tensor: torch.Tensor, spec: TensorSpec) -> bool:
        actual = TensorSpec.of(tensor)
        return (
            (actual.shape, actual.strides, actual.dtype) == (spec.shape, spec.strides, spec.dtype)
            and actual.alignment >= spec.alignment
            and tensor.device == self._device
        )
