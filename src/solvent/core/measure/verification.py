"""Decides whether an invoker is right, on data of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from solvent.core import registry
from solvent.core.invoker import Invoker, Tensors
from solvent.core.measure.guard_bands import Guarded, GuardedTensor, band_bytes
from solvent.core.measure.timing import time_once
from solvent.core.primitive import Expected, ValidRange
from solvent.core.problem import Problem
from solvent.core.solver import Solver
from solvent.core.tensor_spec import TensorSpec, size_text
from solvent.errors import UsageError
from solvent.runtime.device import Device
from solvent.runtime.dtypes import DATA_TYPES

_SEED = 12345678
_FINITE_POISON = False, True
"""For each run of a case, whether outputs and workspace are poisoned with a finite pattern instead of NaN."""


@dataclass(frozen=True)
class Verdict:
    """The outcome of a check. `error` and `tolerance` are relative to the largest expected element."""

    error: float
    tolerance: float
    fault: str | None = None
    seconds: float = 0.0
    """A rough time: the faster of the two runs."""
    name: str = ""
    parts: tuple[Verdict, ...] = ()
    """The verdicts on the single results, each with its name."""


def check_size(problem: Problem, device: Device) -> None:
    """Refuses, before anything is allocated, a problem that cannot be checked on the device."""
    needed, available = Checker.memory_bytes(problem), device.memory_bytes()
    if available is not None and needed > available:
        raise UsageError(
            f"checking '{problem}' needs {size_text(needed)}, but {device.name} has {size_text(available)}"
        )


def _guarded(specs: Sequence[TensorSpec], device: Device) -> list[GuardedTensor]:
    return [GuardedTensor(spec, device.torch_device, band_bytes(len(specs))) for spec in specs]


def _filled(problem: Problem, device: Device, exact: bool) -> tuple[list[GuardedTensor], torch.Generator]:
    generator = torch.Generator(device.torch_device).manual_seed(_SEED + exact)
    buffers = _guarded(problem.inputs, device)
    registry.primitive(problem.primitive).fill(problem, [buffer.flat for buffer in buffers], exact, generator)
    return buffers, generator


def _arguments(problem: Problem, buffers: Sequence[GuardedTensor]) -> list[Any]:
    return [*(buffer.tensor for buffer in buffers), *problem.scalars.values()]


def random_inputs(problem: Problem, device: Device) -> Tensors:
    return _arguments(problem, _filled(problem, device, exact=False)[0])


class _Case:
    """One set of inputs and the reference's results for it."""

    def __init__(self, problem: Problem, device: Device, exact: bool) -> None:
        self.exact = exact
        self._buffers, generator = _filled(problem, device, exact)
        self.inputs = _arguments(problem, self._buffers)
        self.expected = registry.primitive(problem.primitive).expect(problem, self.inputs, generator)
        results = [*problem.outputs, *(problem.inputs[i] for i in problem.updated)]
        self.valid = [_valid_range(each, spec.dtype) for each, spec in zip(self.expected, results, strict=True)]
        self.legal_poison = [i for i, spec in enumerate(problem.outputs) if _admits_poison(self.valid[i], spec.dtype)]
        """The outputs in which one run cannot tell poison from a result."""
        self._originals = [buffer.words.clone() for buffer in self._buffers]
        self._updated = [(self.inputs[i], self.inputs[i].clone()) for i in problem.updated]

    def take_updates(self) -> list[torch.Tensor]:
        """Returns copies of the inputs that change in place, and gives those inputs their first values back."""
        updates = [tensor.clone() for tensor, _ in self._updated]
        for tensor, original in self._updated:
            tensor.copy_(original)
        return updates

    def repair(self) -> bool:
        """Restores the inputs, and tells whether that was needed."""
        damaged = [(b, o) for b, o in zip(self._buffers, self._originals, strict=True) if not torch.equal(b.words, o)]
        for buffer, original in damaged:
            buffer.words.copy_(original)
        return bool(damaged)


class Checker:
    """Checks any number of invokers of one problem against one reference.

    It has its own tensors and random generator, so it never touches a caller's.
    """

    def __init__(self, problem: Problem, device: Device) -> None:
        self._problem, self._device = problem, device
        kinds = (True, False) if registry.primitive(problem.primitive).is_exact(problem) else (False,)
        self._cases = [_Case(problem, device, exact) for exact in kinds]
        self._outputs = _guarded(problem.outputs, device)

    @staticmethod
    def memory_bytes(problem: Problem) -> int:
        """About how much memory a check needs: two sets of inputs with copies, and two sets of results."""
        return 4 * problem.memory_bytes + 2 * problem.updated_bytes

    @property
    def random_inputs(self) -> Tensors:
        return self._cases[-1].inputs

    def check(self, invoker: Invoker, solver: Solver[Any], give_up_after: float = math.inf) -> Verdict | None:
        """Runs each kind of data twice. None if a run takes longer than `give_up_after` seconds."""
        workspace = Guarded(invoker.workspace_bytes, self._device.torch_device)
        for case in self._cases:
            verdict = self._check_case(case, invoker, solver, workspace)
            if verdict.fault:
                break
            if verdict.seconds > give_up_after:
                return None
        return verdict

    def _check_case(self, case: _Case, invoker: Invoker, solver: Solver[Any], workspace: Guarded) -> Verdict:
        allowance = solver.error_allowance(self._problem)
        repeatable = solver.deterministic and (self._problem.deterministic or not allowance)
        first: Tensors = ()
        fastest = math.inf
        case.take_updates()  # a caller may have run an invoker on `random_inputs`
        unwritten: dict[int, torch.Tensor] = {}
        for run, finite_poison in zip(("first", "second"), _FINITE_POISON, strict=False):
            workspace.poison(finite_poison)
            for i, buffer in enumerate(self._outputs):
                buffer.poison(finite_poison, finite_poison and i in case.legal_poison)
            outputs, seconds = self._run(case, invoker, workspace)
            results, fastest = [*outputs, *case.take_updates()], min(fastest, seconds)
            if fault := self._damage(case, outputs, workspace):
                return Verdict(math.inf, 0.0, f"{fault} in its {run} run")
            # A result may equal one poison, but an element that follows both was never written.
            for i in case.legal_poison if invoker.outputs else ():
                unwritten[i] = self._outputs[i].untouched() & unwritten.get(i, True)
            when = f"in its {run} run on {'integers' if case.exact else 'random data'}"
            parts = []
            for i, (result, expected) in enumerate(zip(results, case.expected, strict=True)):
                fault = _why_invalid(result, case.valid[i])
                if finite_poison and i in unwritten and (count := int(unwritten[i].sum())):
                    fault = f"left {count} of {result.numel()} elements unwritten"
                part = Verdict(math.inf, 0.0, fault) if fault else _compare(result, expected, case.exact, allowance)
                if part.fault:
                    part = replace(part, fault=f"{part.fault} {when}")
                # Unlike the reference, which may be a sample, this sees every element.
                elif first and repeatable and not torch.equal(_bytes(first[i]), _bytes(result)):
                    part = Verdict(math.inf, 0.0, "two runs on the same data differ")
                parts.append(replace(part, name=expected.name))
            worst = max(parts, key=lambda part: (bool(part.fault), part.error))
            if worst.fault:
                break
            first = first or [result.clone() for result in results]
        fault = f"{worst.name}: {worst.fault}" if worst.fault and worst.name else worst.fault
        return Verdict(worst.error, worst.tolerance, fault, fastest, parts=tuple(parts))

    def _run(self, case: _Case, invoker: Invoker, workspace: Guarded) -> tuple[Tensors, float]:
        outputs = [buffer.tensor for buffer in self._outputs] if invoker.outputs else []
        scratch = workspace.bytes if invoker.workspace_bytes else None
        try:
            with self._device.made_current():
                results, seconds = time_once(lambda: invoker.run(case.inputs, outputs, scratch), self._device)
        except Exception:
            case.repair()  # the next candidate must not pay for this one
            raise
        return results or outputs, seconds

    def _damage(self, case: _Case, results: Tensors, workspace: Guarded) -> str | None:
        if case.repair():
            return "changed an input"
        if not all(buffer.bands_are_intact() for buffer in self._outputs):
            return "wrote outside an output"
        if not workspace.bands_are_intact():
            return "wrote outside its workspace"
        if tuple(TensorSpec(tuple(r.shape), r.stride(), r.dtype) for r in results) != self._problem.outputs:
            return "returned the wrong shape, layout or type"
        return None


def _flat(packed: torch.Tensor) -> torch.Tensor:
    return packed.as_strided((packed.numel(),), (1,))


def _bytes(packed: torch.Tensor) -> torch.Tensor:
    return _flat(packed).view(torch.uint8)


def _computable(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch has almost no operators for fp8, whose every value bf16 holds."""
    return tensor.bfloat16() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _valid_range(expected: Expected, dtype: torch.dtype) -> ValidRange:
    if expected.valid:
        return expected.valid
    if not dtype.is_floating_point:
        return ValidRange(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    value, most = expected.value, torch.finfo(dtype).max
    low, high, nan = torch.stack([value.isneginf().any(), value.isposinf().any(), value.isnan().any()]).tolist()
    return ValidRange(-math.inf if low else -most, math.inf if high else most, nan)


def _admits_poison(valid: ValidRange, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return valid.nan
    poison = int.from_bytes(bytes([DATA_TYPES[dtype].poison]) * dtype.itemsize, signed=dtype.is_signed)
    return valid.least <= poison <= valid.most


def _why_invalid(result: torch.Tensor, valid: ValidRange) -> str | None:
    """Holds every element of a result to its valid range."""
    flat = _computable(_flat(result))
    if valid.nan:
        flat = flat[~flat.isnan()]
    for extreme in torch.stack(torch.aminmax(flat)).tolist() if flat.numel() else ():
        if not valid.least <= extreme <= valid.most:
            if not math.isfinite(extreme):
                return "left NaN or infinity in an output (an unwritten element, or a read of poisoned memory)"
            return f"left {extreme} in an output whose values lie from {valid.least} to {valid.most}"
    return None


def _compare(result: torch.Tensor, expected: Expected, exact: bool, allowance: float) -> Verdict:
    dtype, reference = result.dtype, expected.value
    result = _computable(result).view(tuple(expected.shape or result.shape))
    for dim in sorted(range(result.dim()), key=lambda dim: reference.shape[dim] / result.shape[dim]):
        if reference.shape[dim] < result.shape[dim]:
            result = result.index_select(dim, expected.index[dim])
    if is_exact := exact and not allowance:
        reference = (reference if dtype.is_floating_point else reference.round()).to(dtype).double()
    is_finite = reference.isfinite()
    size = reference.abs().nan_to_num_(0.0, 0.0)
    if is_exact:
        allowed = reference.new_zeros(()).expand_as(reference)
    else:
        typical = max(expected.typical, float(size.square().mean().sqrt()))
        allowed = (size * expected.relative).add_(expected.absolute + allowance * typical).where(is_finite, 0.0)
    # NaN and the infinities must be exactly where the reference has them.
    matches = (reference == result) | (reference.isnan() & result.isnan())
    difference = (reference - result).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(matches, 0.0)
    scale = float(size.max()) or 1.0
    excess = (difference - allowed).nan_to_num_(0.0, math.inf)  # one NaN would hide every other element from `max`
    if not excess.max() > 0:
        return Verdict(float(difference.max()) / scale, float(allowed.max()) / scale)
    at = tuple(int(i) for i in torch.unravel_index(excess.argmax(), reference.shape))
    position = [int(positions[i]) for positions, i in zip(expected.index, at, strict=True)]
    fault = (
        f"{int((excess > 0).sum())} of {reference.numel()} elements are wrong, such as {position}: "
        f"{float(result[at]):.9g} instead of {float(reference[at]):.9g},"
    )
    return Verdict(float(difference[at]) / scale, float(allowed[at]) / scale, fault)
