"""The base of the solvers that hand a whole problem to PyTorch's operators."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from solvent.core import registry
from solvent.core.calls import below_autograd
from solvent.core.db import shipped
from solvent.core.invoker import Plan, Tensors
from solvent.core.options import Options
from solvent.core.solver import Config, P, Solver
from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.framework.dispatch import goes_to_pytorch
from solvent.framework.named_problem import Given
from solvent.framework.problem import F, OpProblem
from solvent.runtime.device import Device, describe
from solvent.runtime.torch_internals import is_view


def vendor_preference(device: Device) -> float:
    """The vendor's preference: above the compositions', and below the kernels' where those have been timed."""
    return 0.4 if shipped.covers(device) else 0.8


def copy_as(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    return tensor.new_empty_strided(spec.shape, spec.strides, dtype=spec.dtype).copy_(tensor)


def as_specified(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """The tensor in the spec's layout and type. It is never a view, which autograd would forbid changing in place."""
    strides = tensor.stride()
    if tensor.dtype != spec.dtype or (strides != spec.strides and TensorSpec(spec.shape, strides, spec.dtype) != spec):
        return copy_as(tensor, spec)
    if strides != spec.strides:  # those of sizes of 1, by which PyTorch tells the memory format
        return tensor.as_strided(spec.shape, spec.strides).detach()
    return tensor.detach() if is_view(tensor) else tensor


def with_strides(function: Callable[..., Any], strides: Shape) -> Callable[..., Any]:
    """The function, whose new results have these strides whichever of PyTorch's operators makes them."""

    def mended(result: torch.Tensor) -> torch.Tensor:
        shape, dtype = tuple(result.shape), result.dtype
        if TensorSpec(shape, result.stride(), dtype) != TensorSpec(shape, strides, dtype):
            return result.new_empty_strided(shape, strides).copy_(result)
        with torch.no_grad(), below_autograd():  # no element moves
            return result.as_strided_(shape, strides)

    def run(*arguments: Any) -> Any:
        found = function(*arguments)
        if isinstance(found, tuple):
            return tuple([result if result.stride() == strides else mended(result) for result in found])
        return found if found.stride() == strides else mended(found)

    return run


def rounds_twice(problem: OpProblem) -> float:
    """The `error_allowance` of operators that round to 16 bits before their last step."""
    return 8 * torch.finfo(problem.x.dtype).eps * (problem.x.dtype.itemsize == 2)


class Vendor(Solver[P]):
    allocates_outputs = True

    @abstractmethod
    def function(self, problem: P, device: Device) -> Callable[..., Tensors]:
        """Returns what computes the outputs, in any layout. The benchmark also hands it to torch.compile."""

    def wider_type(self, problem: P, device: Device) -> torch.dtype | None:
        """The type in which PyTorch must be given the inputs, if it would go wrong in their own."""
        return None

    def plan(self, problem: P, device: Device, config: Config) -> Plan:
        function, specs, wider = self.function(problem, device), problem.outputs, self.wider_type(problem, device)

        def run(inputs: Tensors, outputs: Tensors, workspace: None) -> Tensors:
            with below_autograd():
                if wider:
                    inputs = [tensor.to(wider) if tensor.is_floating_point() else tensor for tensor in inputs]
                return list(map(as_specified, function(*inputs), specs))

        return Plan(run)


class OpVendor(Vendor[F]):
    @abstractmethod
    def compute(self, problem: F, given: Given) -> Tensors:
        """The outputs, in order."""

    def preference(self, problem: F, device: Device) -> float:
        return vendor_preference(device)

    def function(self, problem: F, device: Device) -> Callable[..., Tensors]:
        names = [*problem.named_inputs, *problem.scalars]
        return lambda *inputs: self.compute(problem, dict(zip(names, inputs, strict=True)))


def is_left_to_pytorch(problem: OpProblem, device: torch.device, settings: Options) -> bool:
    """Whether `goes_to_pytorch` holds, and PyTorch's operators need no wider type in either direction."""
    if not goes_to_pytorch(problem, device, settings):
        return False
    return not any(
        isinstance(solver, Vendor) and solver.wider_type(each, describe(device))
        for each in (problem, problem.backward(problem.named_inputs))
        for solver in registry.solvers_for(each)
    )
