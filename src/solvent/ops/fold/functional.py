"""`unfold` and `fold`, with PyTorch's signatures, in one to three dimensions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.errors import UsageError
from solvent.framework import custom_ops
from solvent.framework.arguments import check_tensors, per_axis
from solvent.framework.autograd import Differentiable, Gradients
from solvent.framework.dispatch import Run, call, dispatch, runner
from solvent.framework.named_problem import Given
from solvent.framework.problem_lines import ELEMENT_LIMIT
from solvent.ops.fold.problem import FOLD, UNFOLD, FoldProblem, Windows
from solvent.runtime.dtypes import FLOAT_TYPES
from solvent.runtime.precision import wants_determinism

Sizes = int | Sequence[int]
_Arguments = tuple[Any, ...]
"""The direction, then output size, kernel size, dilation, padding and stride as the caller gave them."""


def unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    """As `torch.nn.functional.unfold`. Tuples of one or three sizes make it 1D or 3D, as does a 5D input."""
    return call(_resolve, (input,), (UNFOLD, None, kernel_size, dilation, padding, stride))  # type: ignore[no-any-return]


def fold(
    input: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """As `torch.nn.functional.fold`. Tuples of one or three sizes make it 1D or 3D."""
    return call(_resolve, (input,), (FOLD, output_size, kernel_size, dilation, padding, stride))  # type: ignore[no-any-return]


def _resolve(tensors: Tensors, arguments: _Arguments, settings: Options) -> tuple[Callable[[Tensor], Tensor], bool]:
    (input,) = tensors
    check_tensors({"input": input})
    direction, output_size, *geometry = (value.tolist() if hasattr(value, "tolist") else value for value in arguments)
    lengths = [len(value) for value in (output_size, *geometry) if isinstance(value, list | tuple)]
    rank = max(lengths, default=3 if input.dim() == 5 else 2)
    if not 1 <= rank <= 3:
        raise UsageError(f"{direction} takes 1 to 3 spatial dimensions, but an argument has {rank} values")
    dims = rank + 2 if direction == UNFOLD else 3
    if input.dim() not in (dims - 1, dims) or 0 in input.shape[1 - dims :]:
        raise UsageError(
            f"Expected {dims - 1}D or {dims}D (batch mode) tensor with possibly 0 batch size and other non-zero "
            f"dimensions for input, but got: {list(input.shape)}"
        )
    windows = _windows(input.shape[-rank:] if direction == UNFOLD else output_size, rank, *geometry)

    def again(x: Tensor) -> Tensor:
        return dispatch(_resolve, (x,), _arguments(windows, direction), settings)  # type: ignore[no-any-return]

    if input.dim() < dims:
        return lambda x: again(x.unsqueeze(0)).squeeze(0), True
    if input.is_complex():
        return lambda x: torch.complex(again(x.real), again(x.imag)), True
    if input.dtype == torch.bool:
        return lambda x: again(x.half()).bool(), True
    if input.dtype not in FLOAT_TYPES:
        raise UsageError(f"input has type {input.dtype}; {direction} takes floating-point, complex and boolean types")

    source = TensorSpec.of(input)
    shape = windows.columns_shape(*source.shape[:2]) if direction == UNFOLD else _image_shape(source.shape, windows)
    result = TensorSpec.dense(shape, source.dtype)
    if any(count > ELEMENT_LIMIT for count in (result.numel, *shape)):
        raise UsageError(f"with {windows}, the output of shape {list(shape)} is beyond the limit of 2^48 elements")
    if input.is_meta or not input.numel():
        return _FoldStep(lambda inputs: (inputs[0].new_empty(shape),), True, windows, direction, settings).resolved()
    x, columns = (source, result) if direction == UNFOLD else (result, source)
    run, cacheable = runner(FoldProblem(direction, x, columns, windows, wants_determinism()), input.device, settings)
    return _FoldStep(run, cacheable, windows, direction, settings).resolved()


def _arguments(windows: Windows, direction: str) -> _Arguments:
    return direction, windows.sizes, windows.kernel, windows.dilation, windows.padding, windows.stride


def _replay(problem: FoldProblem, inputs: Tensors, settings: Options) -> Tensors:
    return (dispatch(_resolve, inputs, _arguments(problem.windows, problem.direction), settings),)


def _windows(sizes: Any, rank: int, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Windows:
    return Windows(
        per_axis(sizes, "output_size", rank, 1, "output size should be greater than zero", ELEMENT_LIMIT),
        per_axis(kernel, "kernel_size", rank, 1, "kernel size should be greater than zero"),
        per_axis(stride, "stride", rank, 1, "stride should be greater than zero"),
        per_axis(padding, "padding", rank, 0, "padding should be non-negative"),
        per_axis(dilation, "dilation", rank, 1, "dilation should be greater than zero"),
    )


def _image_shape(columns: Shape, windows: Windows) -> Shape:
    batch, rows, count = columns
    if rows % windows.taps:
        raise UsageError(
            "Expected size of input's dimension 1 to be divisible by the product of kernel_size, "
            f"but got input.size(1)={rows} and kernel_size={windows.kernel}"
        )
    if count != windows.columns_shape(1, 1)[2]:
        raise UsageError(
            f"Given output_size={windows.sizes}, {windows}, expected size of input's dimension 2 to match the "
            f"calculated number of sliding blocks {' * '.join(map(str, windows.counts))}, but got input.size(2)={count}"
        )
    return batch, rows // windows.taps, *windows.sizes


class _FoldStep(Differentiable, node="SolventFold"):
    """One direction, bound to one kind of tensor. Both directions are linear, and each is the other's transpose."""

    def __init__(self, run: Run, cacheable: bool, windows: Windows, direction: str, settings: Options) -> None:
        super().__init__(run, cacheable, names=("x",), inputs=("x",))
        self._settings, self._same = settings, _arguments(windows, direction)
        self._transposed = _arguments(windows, FOLD if direction == UNFOLD else UNFOLD)

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        return {}

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        return {"dx": dispatch(_resolve, (given["dy"],), self._transposed, self._settings)}

    def tangent(self, given: Given, scalars: Sequence[Any]) -> Tensor:
        return dispatch(_resolve, (given["dx"],), self._same, self._settings)  # type: ignore[no-any-return]


custom_ops.define("fold", _replay, FoldProblem)
