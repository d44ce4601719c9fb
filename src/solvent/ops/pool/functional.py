"""The pooling functions, with PyTorch's signatures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import is_traced
from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec, layout_strides
from solvent.errors import UsageError
from solvent.framework import custom_ops
from solvent.framework.arguments import check_floats, integer, per_axis
from solvent.framework.autocast import in_fp32
from solvent.framework.autograd import ByGradMode, Operation
from solvent.framework.dispatch import call, dispatch, has_kernels
from solvent.framework.memory_format import hides_channels_last, suggests_channels_last
from solvent.framework.named_problem import Given
from solvent.framework.problem import FORWARD
from solvent.framework.vendor_solver import is_left_to_pytorch, with_strides
from solvent.ops.pool.primitive import as_in_pytorch
from solvent.ops.pool.problem import PoolProblem
from solvent.ops.reduce.functional import resolve_reduction
from solvent.runtime.torch_internals import suggest_memory_format

Sizes = int | Sequence[int]
Output = int | Sequence[int | None] | None


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"As `torch.nn.functional.{name}`."
    return function


def _max_pool(rank: int) -> Callable[..., Any]:
    def pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        arguments = rank, "max", return_indices, kernel_size, stride, padding, dilation, ceil_mode, False, None
        return call(_resolve, in_fp32(f"{name}_with_indices" if return_indices else name, input), arguments)

    return _named(pool, name := f"max_pool{rank}d")


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    def pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        arguments = rank, "avg", False, kernel_size, stride, padding, 1, ceil_mode, count_include_pad, divisor_override
        return call(_resolve, in_fp32(name, input), arguments)

    return _named(pool, name := f"avg_pool{rank}d")


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    def pool(input: Tensor, output_size: Output, return_indices: bool = False) -> Any:
        return call(_resolve, in_fp32(name, input), (rank, "max", return_indices, output_size))

    return _named(pool, name := f"adaptive_max_pool{rank}d")


def _adaptive_avg_pool(rank: int) -> Callable[..., Tensor]:
    def pool(input: Tensor, output_size: Output) -> Any:
        return call(_resolve, in_fp32(name, input), (rank, "avg", False, output_size))

    return _named(pool, name := f"adaptive_avg_pool{rank}d")


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))


def _resolve(tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options) -> tuple[Callable[..., Any], bool]:
    (x,), (rank, mode, returns_indices, *window) = tensors, arguments
    check_floats({"input": x})
    if x.dim() not in (rank + 1, rank + 2) or 0 in x.shape[-rank - 1 :]:
        raise UsageError(
            f"Expected {rank + 1}D or {rank + 2}D (batch mode) tensor with optional 0 dim batch size for input, "
            f"but got: {list(x.shape)}"
        )

    def unbatched(x: Tensor) -> Any:
        found = dispatch(_resolve, (x[None],), arguments, settings)
        return tuple([tensor.squeeze(0) for tensor in found]) if returns_indices else found.squeeze(0)

    if x.dim() == rank + 1:
        return unbatched, True
    if hides_channels_last(x) and suggests_channels_last(TensorSpec.of(x)):
        return lambda x: dispatch(_resolve, (x.contiguous(),), arguments, settings), True
    sizes = tuple(x.shape[2:])
    fields = _adaptive(sizes, *window) if len(window) == 1 else sliding_window(rank, *window)
    if 0 in fields.get("output", ()):
        return _without_work((*x.shape[:2], *fields["output"]), False, returns_indices), True
    spec = TensorSpec.of(x) if x.numel() else TensorSpec.dense((1, *x.shape[1:]), x.dtype)
    problem = PoolProblem(FORWARD, spec, mode, indices="image" if returns_indices else None, **fields)
    if x.is_meta or not x.numel():
        return _without_work((x.shape[0], *problem.y.shape[1:]), not problem.y.is_channels_first, returns_indices), True
    # The strides of dimensions of size 1 tell later operators which layout to keep.
    strides = layout_strides(problem.y.shape, suggest_memory_format(x) != torch.contiguous_format)
    if is_left_to_pytorch(problem, x.device, settings):
        return with_strides(as_in_pytorch(problem, bool(returns_indices)), strides), True
    run, cacheable = _by_solvers(x, problem, settings)
    is_ambiguous = not is_traced() and 1 in (*x.shape, *problem.y.shape)
    return with_strides(run, strides) if is_ambiguous else run, cacheable


def _by_solvers(x: Tensor, problem: PoolProblem, settings: Options) -> tuple[Callable[..., Any], bool]:
    is_global = all(a.windows == a.dilation == 1 and a.taps == a.size and not a.padding for a in problem.axes)
    if is_global and not problem.divisor:
        return _as_reduction(x, problem, settings)
    if problem.indices or problem.mode == "avg":
        return Operation(problem, {"x": x}, settings, results=tuple(problem.named_outputs)).resolved()
    # PyTorch's indices take eight bytes, and serve where its operators are what runs.
    indices = problem.cheapest_indices if has_kernels(x.device) else "image"

    def make(given: Given, is_training: bool) -> Operation:
        return Operation(replace(problem, indices=indices if is_training else None), given, settings)

    return ByGradMode(("x",), make), True


def sliding_window(rank: int, *given: Any) -> dict[str, Any]:
    kernel, stride, padding, dilation, ceil, count_padding, divisor = given
    stride = kernel if stride is None or stride == () or stride == [] else stride
    return {
        "kernel": per_axis(kernel, "kernel_size", rank, 1, "kernel size should be greater than zero"),
        "stride": per_axis(stride, "stride", rank, 1, "stride should be greater than zero"),
        "padding": per_axis(padding, "padding", rank, 0, "pad must be non-negative"),
        "dilation": per_axis(dilation, "dilation", rank, 1, "dilation should be greater than zero"),
        "ceil": bool(ceil),
        "count_padding": bool(count_padding),
        "divisor": None if divisor is None else integer(divisor, "divisor_override"),
    }


def _adaptive(sizes: tuple[int, ...], output: Any) -> dict[str, Any]:
    listed = output if isinstance(output, list | tuple) else [output] * len(sizes)
    if len(listed) != len(sizes):
        raise UsageError(f"output_size must be {len(sizes)} values or a single integer, but got {output}")
    filled = [size if wanted is None else wanted for size, wanted in zip(sizes, listed, strict=True)]
    return {
        "output": per_axis(
            filled, "output_size", len(sizes), 0, "elements of output_size must be greater than or equal to 0"
        )
    }


def _as_reduction(x: Tensor, problem: PoolProblem, settings: Options) -> tuple[Callable[[Tensor], Any], bool]:
    """One window over the whole image, which a reduction's lanes can share."""
    is_max, dims = problem.mode == "max", tuple(range(2, x.dim()))
    reduce, cacheable = resolve_reduction((x,), ("max" if is_max else "mean", dims, True, is_max, True), settings)
    # The strides of dimensions of size 1 tell later operators which layout to keep.
    moved = (x.shape[0], *[1] * len(dims), x.shape[1]) if suggests_channels_last(problem.x) else None

    def run(x: Tensor) -> Any:
        y, *indices = reduce(x) if is_max else (reduce(x),)
        y = y.view(moved).movedim(-1, 1) if moved else y
        return (y, *indices) if problem.indices else y

    return run, cacheable


def _without_work(shape: tuple[int, ...], channels_last: bool, returns_indices: bool) -> Callable[[Tensor], Any]:
    def run(x: Tensor) -> Any:
        y = x.new_empty_strided(shape, TensorSpec.dense(shape, x.dtype, channels_last).strides).add_(x.sum())
        return (y, torch.empty_like(y, dtype=torch.int64)) if returns_indices else y

    return run


custom_ops.define("pool", Operation.replay, PoolProblem)
