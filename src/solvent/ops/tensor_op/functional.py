"""Element-wise operations, with the signatures of PyTorch's; MIOpen's general form; and layout and type transforms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import is_differentiating, is_traced
from solvent.core.dlpack import is_array
from solvent.core.options import Options, applied
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.arguments import check_floats, real
from solvent.framework.autograd import Operation, by_formula
from solvent.framework.dispatch import call, dispatch, goes_to_pytorch
from solvent.framework.named_problem import Given
from solvent.framework.problem import FORWARD
from solvent.framework.vendor_solver import copy_as, with_strides
from solvent.ops.reduce.functional import reduce
from solvent.ops.tensor_op.problem import BINARY, TensorOpProblem
from solvent.ops.tensor_op.solvers.composed import OPERATORS
from solvent.runtime.dtypes import FLOAT_TYPES, acc_dtype, type_names

_NAMES, _FACTORS = ("x", "other", "old"), ("alpha1", "alpha2", "beta")
_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def tensor_op(
    input: Tensor,
    other: Tensor | float,
    op: str,
    *,
    alpha1: float = 1.0,
    alpha2: float = 1.0,
    addend: Tensor | None = None,
    beta: float = 1.0,
) -> Tensor:
    """`op(alpha1 * input, alpha2 * other) + beta * addend`, rounded once. The tensors broadcast and promote.

    Args:
        op: "add", "mul", "min" or "max".
        beta: If it is 0 the addend is not read, as in MIOpen.
    """
    if op not in BINARY:
        raise UsageError(f"op must be one of {', '.join(BINARY)}, not {op!r}")
    second, alpha2 = other, real(alpha2, "alpha2")
    if not isinstance(other, Tensor) and not is_array(other):
        second, alpha2 = None, alpha2 * real(other, "other")  # type: ignore[assignment]
    return _run((input, second, addend), op, None, None, real(alpha1, "alpha1"), alpha2, real(beta, "beta"))


def add(input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    """As `torch.add`."""
    if type(alpha) is int and alpha == 1:
        return _plain(input, other, "add")
    return tensor_op(input, other, "add", alpha2=real(alpha, "alpha"))


def mul(input: Tensor, other: Tensor | float) -> Tensor:
    """As `torch.mul`."""
    return _plain(input, other, "mul")


def minimum(input: Tensor, other: Tensor) -> Tensor:
    """As `torch.minimum`."""
    return _plain(input, other, "min")


def maximum(input: Tensor, other: Tensor) -> Tensor:
    """As `torch.maximum`."""
    return _plain(input, other, "max")


def transform(
    input: Tensor,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format = torch.preserve_format,
    *,
    alpha: float = 1.0,
    addend: Tensor | None = None,
    beta: float = 1.0,
) -> Tensor:
    """A new tensor of that type and memory format, which holds `alpha * input + beta * addend`."""
    return _run((input, None, addend), "copy", dtype, memory_format, real(alpha, "alpha"), 1.0, real(beta, "beta"))


def _plain(input: Tensor, other: Tensor | float, op: str) -> Tensor:
    """The usual call, with no factors to check."""
    if not isinstance(other, Tensor):
        return tensor_op(input, other, op)
    return call(_resolve, (input, other, None), (op, False, None, None), 1.0, 1.0, 1.0)  # type: ignore[no-any-return]


def _run(
    tensors: tuple[Any, ...], op: str, dtype: Any, layout: Any, alpha1: float, alpha2: float, beta: float
) -> Tensor:
    if not beta:
        tensors, beta = (*tensors[:2], None), 1.0
    scaled = not alpha1 == alpha2 == beta == 1
    return call(_resolve, tensors, (op, scaled, dtype, layout), alpha1, alpha2, beta)  # type: ignore[no-any-return]


def _resolve(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Tensor], bool]:
    op, scaled, to, layout = arguments
    present = [t for t in tensors if isinstance(t, Tensor)]
    # As in PyTorch, a CPU tensor without dimensions goes with any device.
    device = next((t.device for t in present if t.dim() or not t.is_cpu), torch.device("cpu"))
    moved = [t.to(device) if isinstance(t, Tensor) and t.is_cpu and not t.dim() else t for t in tensors]
    check_floats(dict(zip(("input", "other", "addend"), moved, strict=True)))
    shape = _broadcast(present)
    dtype = functools.reduce(torch.promote_types, [t.dtype for t in present if t.dim() or not shape])
    if to is not None and to not in FLOAT_TYPES:
        raise UsageError(f"dtype must be one of {type_names()}, not {to!r}")
    order = _order(layout, len(shape))

    # A factor without dimensions does not widen the result, but must not be rounded to 16 bits either.
    working = acc_dtype(dtype) if any(not t.dim() and t.dtype != dtype for t in present) else dtype

    def conform(tensor: Any) -> Any:
        if tensor is None:
            return None
        missing = max(1, len(shape)) - tensor.dim()
        return tensor.to(device, working)[(None,) * missing] if missing else tensor.to(device, working)

    def conformed(x: Tensor, other: Any, old: Any, alpha1: float, alpha2: float, beta: float) -> Tensor:
        is_number = other is not None and other.is_cpu and not other.dim()
        if shape and is_number and not is_differentiating(other) and not is_traced():
            with applied(settings):
                return _run((x, None, old), op, to, layout, alpha1, alpha2 * float(other), beta)
        alike = list(map(conform, (x, other, old)))
        y: Tensor = dispatch(_resolve, alike, arguments, settings, alpha1, alpha2, beta).to(to or dtype)
        return y if shape else y.squeeze(0)

    def without_work(x: Tensor, other: Any, old: Any, *_: float) -> Tensor:
        y = functools.reduce(torch.add, [t for t in (x, other, old) if t is not None])
        return y.to(to or dtype, copy=True, memory_format=layout or torch.preserve_format)

    if 0 in shape or device.type == "meta":
        return without_work, True
    if not shape or any((t.dim(), t.dtype, t.device) != (len(shape), dtype, device) for t in present):
        return conformed, True
    x, other, old = (None if t is None else TensorSpec.of(t) for t in tensors)
    assert x
    problem = TensorOpProblem(FORWARD, x, op, other, old, scaled, to, order)

    def fusible(*given: Any) -> Tensor:
        return copy_as(by_formula(problem, dict(zip(_NAMES + _FACTORS, given, strict=True)))["y"], problem.y)

    if is_traced():  # a compiler fuses PyTorch's operators with their neighbours
        return fusible, True
    if other and not scaled and goes_to_pytorch(problem, device, settings):
        operator = OPERATORS[op]
        return with_strides(lambda x, other, *_: operator(x, other), problem.y.strides), True
    return _TensorOperation(problem, dict(zip(_NAMES, tensors, strict=True)), settings, _FACTORS).resolved()


def _broadcast(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    try:
        return tuple(torch.broadcast_shapes(*(t.shape for t in tensors)))
    except RuntimeError:
        raise UsageError(f"the shapes {' and '.join(str(list(t.shape)) for t in tensors)} do not broadcast") from None


def _order(layout: Any, rank: int) -> tuple[int, ...] | None:
    if layout is None or layout is torch.preserve_format:
        return None
    if not isinstance(layout, torch.memory_format):
        raise TypeError(f"memory_format must be a torch.memory_format, not {layout!r}")
    if _RANKS.get(layout, rank) != rank:
        raise UsageError(f"memory_format {layout} needs a tensor of rank {_RANKS[layout]}, not {rank}")
    return (0, *range(2, rank), 1) if layout in _RANKS else tuple(range(rank))


class _TensorOperation(Operation):
    """A tensor operation. Its gradients are tensor operations too, summed over what was broadcast."""

    problem: TensorOpProblem

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        if self.problem.op == "mul" and self.problem.other:
            return {name: name for name, partner in (("x", "other"), ("other", "x")) if partner in wanted}
        return {"x": "x", "other": "other"} if self.problem.op in ("min", "max") else {}

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[float]) -> Mapping[str, Tensor]:
        problem, dy, (alpha1, alpha2, beta) = self.problem, given["dy"], scalars
        chosen = super().gradients(given, wanted, scalars) if problem.op in ("min", "max") else {}
        factors = {"x": alpha1, "other": alpha2, "old": beta}

        def gradient(name: str) -> Tensor:
            spec, factor, full = problem.named_inputs[name], factors[name], dy
            if f"d{name}" in chosen:
                factor, full = 1.0, chosen[f"d{name}"]
            elif problem.op == "mul" and name != "old":
                factor = alpha1 * alpha2
                if problem.other:
                    factor, full = 1.0, tensor_op(dy, given["other" if name == "x" else "x"], "mul", alpha1=factor)
            if dims := [dim for dim, size in enumerate(spec.shape) if size < full.shape[dim]]:
                full = reduce(full, "sum", dims, keepdim=True)
            return full if factor == 1 and full.dtype == spec.dtype else transform(full, spec.dtype, alpha=factor)

        with applied(self.settings):
            return {f"d{name}": gradient(name) for name in wanted}
