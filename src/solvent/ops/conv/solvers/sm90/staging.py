"""Brings a problem's operands into a form that TMA can read, copying only those that lack it."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, field, replace

from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.common.packing import packed, packed_output, transposed
from solvent.runtime.device import Device
from solvent.runtime.tensor_map import ALIGNMENT

LINE_BYTES = 128
_FEW_CHANNELS = 256
_ALIGNED_FROM_FLOPS = 5e10


@dataclass(frozen=True, eq=False)
class Staged:
    """A problem whose operands TMA can read, with the copies that make them so."""

    problem: ConvProblem
    """The problem as the kernel sees it."""
    launches: Launches
    """The launches that make the copies. Each plan continues this list."""
    copies: list[TensorSpec]
    weight_channels: int = 0
    """Where a weight gradient's taps are folded into its channels, how many each tap has."""
    nchw: bool = False
    """Whether the kernel reads NCHW."""
    sources: dict[str, TensorSpec] = field(default_factory=dict)
    """By name, the tensors that the kernel reads in place of x, which is their concatenation along `cat_dim`."""
    cat_dim: int = 1

    @functools.cached_property
    def min_bytes(self) -> int:
        """The bytes that the problem must move, cached because every instance's estimate asks."""
        return self.problem.bytes


def is_readable(spec: TensorSpec, dim: int = 1) -> bool:
    """Whether TMA can read the tensor in rows along `dim`."""
    others = [stride for d, stride in enumerate(spec.strides) if d != dim and spec.shape[d] > 1]
    aligned = all(stride and stride * spec.dtype.itemsize % ALIGNMENT == 0 for stride in others)
    return aligned and spec.alignment == ALIGNMENT and (spec.strides[dim] == 1 or spec.shape[dim] == 1)


def copied(launches: Launches, name: str, spec: TensorSpec, alignment: int = ALIGNMENT) -> TensorSpec:
    """Copies to channels last. The added channels are left out of the returned shape, so TMA never reads them."""
    copy = packed(launches, name, spec, spec.shape[1] + -spec.shape[1] % (alignment // spec.dtype.itemsize))
    return replace(copy, shape=spec.shape)


def as_one_row(spec: TensorSpec) -> TensorSpec | None:
    """All pixels as one row of one image, if they are evenly spaced."""
    axes = [(spec.shape[d], spec.strides[d]) for d in (*range(len(spec.shape) - 1, 1, -1), 0) if spec.shape[d] > 1]
    if any(size * stride != outer for (size, stride), (_, outer) in itertools.pairwise(axes)):
        return None
    shape, strides = (1, spec.shape[1], operands.pixel_count(spec)), (0, spec.strides[1], axes[0][1] if axes else 0)
    return replace(spec, shape=shape, strides=strides)


def with_flat_images(spec: TensorSpec) -> TensorSpec | None:
    """Each image's pixels as one row, if they are evenly spaced."""
    row = as_one_row(replace(spec, shape=(1, *spec.shape[1:])))
    return row and replace(row, shape=(spec.shape[0], *row.shape[1:]), strides=(spec.strides[0], *row.strides[1:]))


def has_contiguous_planes(spec: TensorSpec) -> bool:
    """Whether each channel of an image has several pixels without gaps, in a tensor that starts where TMA can."""
    pixels = 1
    for size, stride in zip(spec.shape[:1:-1], spec.strides[:1:-1], strict=True):
        if size > 1 and stride != pixels:
            return False
        pixels *= size
    return pixels > 1 and spec.alignment == ALIGNMENT


def as_planes(spec: TensorSpec) -> TensorSpec | None:
    """Each channel's pixels as one row, if TMA can read them so, and loads of 128 bytes stay mostly within it."""
    planes, size = with_flat_images(spec), math.prod(spec.shape[2:]) * spec.dtype.itemsize
    return planes if planes and -size % LINE_BYTES <= size / 3 and is_readable(planes, 2) else None


def gradient_operand(launches: Launches, spec: TensorSpec) -> TensorSpec:
    """The gradient as wgrad reads it. With im2col, its pixels must form one row. TF32 also takes it in NCHW."""
    if spec.dtype.itemsize == 4 and as_planes(spec):
        return spec
    return spec if is_readable(spec) and as_one_row(spec) else copied(launches, "y", spec)


def is_bound_by_memory(problem: ConvProblem) -> bool:
    return problem.taps == 1 and min(problem.w.shape[0] // problem.groups, problem.w.shape[1]) <= _FEW_CHANNELS


def _repays_aligning(problem: ConvProblem) -> bool:
    """Whether to copy a large dgrad's weights because their rows straddle cache lines, which slows every tile."""
    w, size = problem.w, problem.dtype.itemsize
    is_straddling = w.shape[1] * size > LINE_BYTES and w.shape[1] * size % LINE_BYTES > 0
    is_large = problem.direction == BACKWARD_DATA and problem.taps > 1 and problem.flops > _ALIGNED_FROM_FLOPS
    return is_straddling and is_large and size == 2


def readable_weights(launches: Launches, problem: ConvProblem, gathers: bool = False) -> TensorSpec:
    """The weights as the kernel reads them.

    32-bit WGMMA needs K innermost, unless the kernel `gathers` them into registers. 16-bit types can be transposed.
    """
    w, summed = problem.w, int(problem.direction == FORWARD)
    is_in_place = is_readable(w, summed) or ((problem.dtype.itemsize == 2 or gathers) and is_readable(w, 1 - summed))
    if is_in_place and not _repays_aligning(problem):
        return w
    inner = w.shape[1 if summed or problem.dtype.itemsize == 2 else 0]
    alignment = LINE_BYTES if inner * problem.dtype.itemsize > LINE_BYTES else ALIGNMENT
    if summed or problem.dtype.itemsize == 2:
        return copied(launches, "w", w, alignment)
    count = w.numel // w.shape[0]
    if replace(w, shape=(1, *w.shape[1:])).span != count or 0 in w.strides:
        return transposed(copied(launches, "w", transposed(w), alignment))
    # A filter without gaps is copied as one row, which makes both the loads and the stores contiguous.
    rows = replace(w, shape=(1, w.shape[0], count), strides=(0, w.strides[0], 1))
    pitch = copied(launches, "w", rows, alignment).strides[2]
    return replace(w, strides=(1, *(stride * pitch for stride in w.strides[1:])), alignment=ALIGNMENT)


def with_operands(problem: ConvProblem, first: TensorSpec, second: TensorSpec, **changes: object) -> ConvProblem:
    if not changes and (first, second) == problem.inputs[:2]:
        return problem
    return replace(problem, **dict(zip(problem.named_inputs, (first, second), strict=False)), **changes)  # type: ignore[arg-type]


def copies_in(problem: ConvProblem, launches: Launches) -> list[TensorSpec]:
    """The problem's tensors that the launches make copies of."""
    return [
        spec for name, spec in (problem.named_inputs | problem.named_outputs).items() if name in launches.substitutes
    ]


def group_refusal(problem: ConvProblem) -> str | None:
    whole = ALIGNMENT // problem.dtype.itemsize
    is_aligned = math.gcd(whole, problem.w.shape[0] // problem.groups, problem.w.shape[1]) == whole
    return None if problem.groups == 1 or is_aligned else f"needs a multiple of {whole} channels in each group"


def _staged(problem: ConvProblem, first: TensorSpec, second: TensorSpec, launches: Launches) -> Staged:
    """Adds a copy for the output of a strided NCHW dgrad, whose phases would write single elements, which is slower."""
    inner, x = with_operands(problem, first, second), problem.x
    if problem.direction == BACKWARD_DATA and problem.stride[-1] > 1 and not (x.is_channels_last or problem.residual):
        inner = replace(inner, x=packed_output(launches, "x", x))
    return Staged(inner, launches, copies_in(problem, launches))


def stage(problem: ConvProblem, device: Device) -> Staged | str:
    """Stages the problem in channels last, or says why it cannot be."""
    if reason := group_refusal(problem):
        return reason
    if problem.sources:
        return _stage_sources(problem, device)
    problem, launches = operands.without_stride(problem), Launches(problem, device)
    is_wgrad, source = problem.direction == BACKWARD_WEIGHTS, problem.inputs[0]
    second = (
        gradient_operand(launches, problem.y)
        if is_wgrad
        else readable_weights(launches, problem, is_bound_by_memory(problem))
    )
    # The source is copied last, so that L2 still holds some of it.
    first = source if is_readable(source) else copied(launches, operands.operand_names(problem)[0], source)
    return _staged(problem, first, second, launches)


def _stage_sources(problem: ConvProblem, device: Device) -> Staged:
    launches = Launches(problem, device)
    w, named = readable_weights(launches, problem), itertools.islice(problem.named_inputs.items(), len(problem.sources))
    sources = {name: spec if is_readable(spec) else copied(launches, name, spec) for name, spec in named}
    x = TensorSpec.dense(problem.x.shape, problem.dtype, channels_last=True)
    inner = replace(problem.unfused, x=x, w=w)
    return Staged(inner, launches, copies_in(problem, launches), sources=sources, cat_dim=problem.cat_dim)


def stage_nchw(problem: ConvProblem, device: Device) -> Staged | str:
    """Stages the problem in NCHW, where only the weights may need a copy, or says why it cannot be."""
    images = problem.inputs[: 1 + (problem.direction == BACKWARD_WEIGHTS)]
    if problem.dtype.itemsize != 2:
        return "transposes only 16-bit types"
    if not all(spec.shape[-1] > 1 and is_readable(spec, len(spec.shape) - 1) for spec in images):
        return f"needs channels first, in rows that are aligned to {ALIGNMENT} bytes"
    if reason := group_refusal(problem):
        return reason
    launches = Launches(problem, device)
    second = problem.y if problem.direction == BACKWARD_WEIGHTS else readable_weights(launches, problem)
    return replace(_staged(problem, images[0], second, launches), nchw=True)


def as_matrix(staged: Staged) -> TensorSpec | None:
    """The source of a 1x1 layer as one row of pixels, which needs no im2col."""
    problem = staged.problem
    if staged.cat_dim > 1 or not all(map(as_one_row, staged.sources.values())):
        return None
    return as_one_row(problem.inputs[0]) if operands.is_pointwise(problem) and not staged.nchw else None
