"""The base of the solvers that hand a whole problem to PyTorch's operators."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable

import torch

from solvent.core.calls import below_autograd
from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Config, P, Solver
from solvent.core.tensor_spec import TensorSpec
from solvent.ops.common.field_problem import F, FieldProblem, Given
from solvent.runtime.device import Device


def kernels_lead(device: Device) -> bool:
    """Whether the benchmark has shown the kernels of the `FieldProblem`s to be the faster on such a chip."""
    return device.capability == 90 and not device.why_no_kernels()


def field_preference(device: Device) -> float:
    """Always above the compositions."""
    return 0.4 if kernels_lead(device) else 0.8


def copy_as(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    return tensor.new_empty_strided(spec.shape, spec.strides, dtype=spec.dtype).copy_(tensor)


def as_specified(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """It must not be a view, or autograd would forbid changing it in place."""
    strides = tensor.stride()
    if tensor.dtype != spec.dtype or (strides != spec.strides and TensorSpec(spec.shape, strides, spec.dtype) != spec):
        return copy_as(tensor, spec)
    return tensor.detach() if tensor._is_view() else tensor


def rounds_twice(problem: FieldProblem) -> float:
    """The `error_allowance` of operators that round to 16 bits before their last step."""
    return 8 * torch.finfo(problem.x.dtype).eps * (problem.x.dtype.itemsize == 2)


class Vendor(Solver[P]):
    allocates_outputs = True

    @abstractmethod
    def function(self, problem: P, device: Device) -> Callable[..., Tensors]:
        """From the inputs to the outputs, in any layout. The benchmark also hands it to torch.compile."""

    def plan(self, problem: P, device: Device, config: Config) -> Plan:
        function, specs = self.function(problem, device), problem.outputs

        def run(inputs: Tensors, outputs: Tensors, workspace: None) -> Tensors:
            with below_autograd():
                return list(map(as_specified, function(*inputs), specs))

        return Plan(run)


class FieldVendor(Vendor[F]):
    @abstractmethod
    def compute(self, problem: F, given: Given) -> Tensors:
        """The outputs, in order."""

    def preference(self, problem: F, device: Device) -> float:
        return field_preference(device)

    def function(self, problem: F, device: Device) -> Callable[..., Tensors]:
        names = [*problem.named_inputs, *problem.scalars]
        return lambda *inputs: self.compute(problem, dict(zip(names, inputs, strict=True)))
