"""What Solvent is measured against: PyTorch at its best settings, and the device's roofline."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from solvent.core import registry
from solvent.core.invoker import Invoker, Plan, Tensors
from solvent.core.measure.find import MEASURING, Trial, find, isolated, log, summary
from solvent.core.measure.timing import Stopwatch, time_once
from solvent.core.measure.verification import random_inputs
from solvent.core.primitive import TorchBaseline
from solvent.core.problem import Problem
from solvent.core.solver import Config, Solution, Solver
from solvent.framework.vendor_solver import Vendor
from solvent.runtime.device import Device
from solvent.runtime.dtypes import FLOAT_TYPES, acc_dtype, type_name
from solvent.runtime.torch_internals import no_donated_buffers, onednn_supports, set_cudnn_benchmark

# Measured with a large bf16 GEMM and a large copy. Fixed, so that roofline times compare across runs.
_KNOWN_PEAKS = {"NVIDIA H100 80GB HBM3": (798e12, 3.0e12)}
_MORE_SEARCHES = 1


def let_pytorch_tune() -> None:
    """Turns on `cudnn.benchmark`. Call this first, as PyTorch keeps the algorithm that it first chose for a shape."""
    set_cudnn_benchmark(True)


def beside_pytorch(solution: Solution, device: Device) -> tuple[float | None, float | None]:
    """Seconds of the solution and of PyTorch, timed afresh on equal inputs."""
    baseline = pytorch_seconds(solution.problem, device)
    return timed(solution, device).seconds, baseline


def timed(solution: Solution, device: Device) -> Trial:
    """Times a solution on new tensors, without a check."""
    return find([solution], device, verify=False)[0]


def pytorch_seconds(problem: Problem, device: Device) -> float | None:
    """PyTorch's time for the problem, or None if it cannot run it."""
    if baseline := registry.primitive(problem.primitive).baseline(problem):
        return _autograd_seconds(problem, baseline, device, compiled=False)
    if not (vendor := _vendor_solution(problem, device)):
        return None
    tries = [timed(vendor, device)]
    # cuDNN's search is noisy, and PyTorch keeps its result for each thread: a new thread searches again.
    for _ in range(_MORE_SEARCHES if device.is_gpu else 0):
        with ThreadPoolExecutor(1) as thread:
            tries.append(thread.submit(timed, vendor, device).result())
    return min((trial.seconds for trial in tries if trial.seconds), default=None)


def compiled_seconds(problem: Problem, device: Device) -> float | None:
    """Seconds of what torch.compile makes of PyTorch's operators, for this very shape."""
    if baseline := registry.primitive(problem.primitive).baseline(problem):
        return _autograd_seconds(problem, baseline, device, compiled=True)
    vendor = _vendor(problem)
    if not isinstance(vendor, Vendor) or vendor.why_not(problem, device):
        return None
    function = _compiled(vendor.function(problem, device))
    invoker = Invoker(problem, device, Plan(lambda inputs, *_: function(*inputs)), allocates_outputs=True)
    with MEASURING, torch.no_grad():
        inputs = random_inputs(problem, device)
        try:
            invoker.unchecked(inputs)
        except RuntimeError as error:
            log.warning("torch.compile cannot run '%s': %s", problem, summary(error))
            return None
        return Stopwatch(inputs, problem.bytes, device).seconds(invoker)


def _compiled(function: Callable[..., Tensors]) -> Callable[..., Tensors]:
    torch.compiler.reset()  # or after a few shapes it would stop compiling
    return torch.compile(function, dynamic=False, fullgraph=True)


def _autograd_seconds(problem: Problem, baseline: TorchBaseline, device: Device, compiled: bool) -> float | None:
    """The time of a PyTorch function, or of its backward pass alone. None if PyTorch cannot run it."""
    count, scalars = len(baseline.forward.inputs), tuple(baseline.forward.scalars.values())

    def plain(*tensors: torch.Tensor) -> Tensors:
        return baseline.function(*tensors, *scalars)

    function = _compiled(plain) if compiled else plain

    def prepare(inputs: Tensors) -> Callable[[], Tensors]:
        tensors = [t.detach().requires_grad_(baseline.is_training and t.is_floating_point()) for t in inputs[:count]]
        if compiled:  # torch.compile can read the problem's cached properties only once they have values
            plain(*tensors)
        if problem == baseline.forward:
            return lambda: function(*tensors)
        results = [result for result in function(*tensors) if result.requires_grad]
        gradients, wanted = list(map(torch.rand_like, results)), [t for t in tensors if t.requires_grad]
        return lambda: torch.autograd.grad(results, wanted, gradients, retain_graph=True, allow_unused=True)

    with (
        isolated(device),
        torch.set_grad_enabled(baseline.is_training),
        torch.autograd.set_multithreading_enabled(False),  # a capture is its thread's
        no_donated_buffers(),
    ):
        try:
            return Stopwatch(random_inputs(baseline.forward, device), problem.bytes, device).seconds_after(prepare)
        except (RuntimeError, ValueError) as error:
            log.warning("PyTorch cannot run '%s': %s", problem, summary(error))
            return None


def has_baseline(problem: Problem, device: Device) -> bool:
    """Whether PyTorch is expected to run the problem."""
    return bool(registry.primitive(problem.primitive).baseline(problem) or _vendor_solution(problem, device))


def _vendor_solution(problem: Problem, device: Device) -> Solution | None:
    vendor = _vendor(problem)
    return Solution(problem, vendor, Config()) if vendor and not vendor.why_not(problem, device) else None


def _vendor(problem: Problem) -> Solver[Any] | None:
    return next((solver for solver in registry.solvers_for(problem) if solver.family == "vendor"), None)


class Peaks(NamedTuple):
    """A device's rates, in operations and in bytes a second."""

    flops: float
    bandwidth: float

    def roofline_seconds(self, problem: Problem) -> float:
        """The larger of the time for the arithmetic and the time for the fewest bytes."""
        return max(problem.flops / self.flops, problem.bytes / self.bandwidth)

    def raised_to(self, problem: Problem, seconds: float) -> Peaks:
        """A problem that ran in this time shows that the device has at least its rates."""
        return Peaks(max(self.flops, problem.flops / seconds), max(self.bandwidth, problem.bytes / seconds))


def arithmetic(problem: Problem, device: Device) -> str:
    """The name of the type that decides the peaks."""
    is_tf32 = device.is_gpu and getattr(problem, "tf32", False)
    return "tf32" if is_tf32 else type_name(problem.inputs[0].dtype)


def peaks(problem: Problem, device: Device) -> Peaks:
    """The rates for the problem's type. Tensor cores run TF32 at half their 16-bit rate, and 8 bits at twice."""
    dtype, factor = problem.inputs[0].dtype, 1.0
    if arithmetic(problem, device) == "tf32":
        dtype, factor = torch.bfloat16, 0.5
    elif dtype.itemsize == 1 and device.is_gpu:
        dtype, factor = torch.bfloat16, 2.0
    flops, bandwidth = _peak_rates(device, dtype if dtype in FLOAT_TYPES else torch.float32)
    return Peaks(flops * factor, bandwidth)


def roofline_seconds(problem: Problem, device: Device) -> float:
    return peaks(problem, device).roofline_seconds(problem)


@functools.cache
def _peak_rates(device: Device, dtype: torch.dtype) -> tuple[float, float]:
    if device.name in _KNOWN_PEAKS and dtype.itemsize == 2:
        return _KNOWN_PEAKS[device.name]

    def rate(amount: int, call: Callable[[], object]) -> float:
        return amount / min(time_once(call, device)[1] for _ in range(4 if device.is_gpu else 8))

    def gemm(size: int, kind: torch.dtype) -> float:
        matrix = torch.randn(size, size, dtype=kind, device=device.torch_device)
        return rate(2 * size**3, lambda: matrix @ matrix)

    def convolution(kind: torch.dtype) -> float:
        x, w = (torch.randn(n, side, side, 128, dtype=kind).movedim(3, 1) for n, side in ((8, 34), (128, 3)))
        return rate(2 * w.numel() * 8 * 32 * 32, lambda: torch.conv2d(x, w))

    def copy(size: int) -> float:
        source, target = torch.ones(2, size, device=device.torch_device)
        return rate(2 * source.nbytes, lambda: target.copy_(source))

    if device.is_gpu:
        return gemm(8192, dtype), copy(2**28)
    # On some CPUs oneDNN's convolution has wider instructions than the BLAS. Calls are timed with warm caches.
    kinds = {acc_dtype(dtype), dtype} if _has_instructions_for(dtype) else {acc_dtype(dtype)}
    flops = max(gemm(1024, acc_dtype(dtype)), *map(convolution, kinds))
    return flops, max(copy(2**power) for power in range(15, 25))


def _has_instructions_for(dtype: torch.dtype) -> bool:
    """Whether the CPU computes in this 16-bit type itself. An emulated convolution is slow."""
    return dtype.itemsize <= 2 and onednn_supports(dtype)
