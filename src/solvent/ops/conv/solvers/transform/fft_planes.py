"""Large depthwise filters on the CPU, by complex FFTs of whole planes.

PyTorch's complex FFT is about three times as fast there as its real one. So a plane's lower half becomes the imaginary
part of its upper half, and row j of n is rotated by j / n right angles. The product of two such spectra is then a
correlation whose rows wrap around with a change of sign, which only ever meets padding.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator

import torch

from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Solver
from solvent.core.workspace import Workspace
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers.common.chunks import Chunking, arrange, largest_box
from solvent.ops.conv.solvers.epilogue import FoldedEpilogue, by_channel, epilogue_into, unpacker
from solvent.ops.conv.solvers.transform.fft import ERROR_PER_LEVEL, axis_tilings
from solvent.ops.conv.solvers.transform.tiling import TileAxis
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype

_MIN_TAPS, _MAX_PLANE_PIXELS = 100, 2**19


def _tile_axes(problem: ConvProblem) -> tuple[TileAxis, TileAxis] | None:
    """One tile for each whole axis, unless the plane would be too large."""
    rows, columns = (next(iter(axis_tilings(problem, axis)), None) for axis in range(2))
    if rows and columns and rows.tiles == columns.tiles == 1 and rows.length * columns.length <= _MAX_PLANE_PIXELS:
        return rows, columns
    return None


def _plane_pixels(problem: ConvProblem) -> int:
    tile_axes = _tile_axes(problem)
    assert tile_axes, "the solver refuses this problem"
    return tile_axes[0].length * tile_axes[1].length


def transformed_pixels(problem: ConvProblem) -> float:
    """The pixels that are transformed there and back. A filter goes only one way."""
    return (problem.x.shape[0] + 0.5) * problem.groups * _plane_pixels(problem)


def share_inside(problem: ConvProblem) -> float:
    """At most this share of the taps meets the image. A direct sum can skip the rest."""
    return math.prod(min(1, size / taps) for taps, size in zip(problem.filter, problem.x.shape[2:], strict=True))


def _halves(planes: torch.Tensor, first: int, count: int) -> Iterator[tuple[slice, torch.Tensor]]:
    """For each half of folded planes: which of `count` rows from `first` on it holds, and their real view."""
    half = planes.shape[-2]
    for start, part in ((0, planes.real), (half, planes.imag)):
        low, high = max(first, start), min(first + count, start + half)
        if low < high:
            yield slice(low - first, high - first), part[..., low - start : high - start, :]


class _Transforms:
    """Transforms between real planes and spectra, in the buffers of one call."""

    def __init__(self, padded: torch.Tensor, twiddles: torch.Tensor, rows: int, columns: int) -> None:
        self._padded, self._plane = padded, (rows // 2, columns)
        angles = torch.arange(rows // 2, dtype=torch.float64, device="cpu")[:, None] * (math.pi / rows)
        self._twiddle, self._inverse_twiddle = arrange(twiddles, (2, *self._plane), range(3))
        self._twiddle.copy_(torch.polar(torch.ones_like(angles), angles))
        torch.conj_physical(self._twiddle, out=self._inverse_twiddle)

    def forward(self, planes: torch.Tensor, top: int = 0, left: int = 0) -> torch.Tensor:
        """The spectra of planes that start at `top` and `left`."""
        padded = arrange(self._padded, (*planes.shape[:2], *self._plane), range(4)).zero_()
        planes = planes[..., max(0, -left) : max(0, self._plane[1] - left)]
        inside = padded[..., max(0, left) : max(0, left) + planes.shape[-1]]
        for rows, part in _halves(inside, top, planes.shape[2]):
            part.copy_(planes[..., rows, :])
        spectra: torch.Tensor = torch.fft.fft2(padded.mul_(self._twiddle))
        return spectra

    def factor(self, planes: torch.Tensor) -> torch.Tensor:
        """What other spectra are multiplied by, to be correlated with `planes`. It carries the inverse's scale."""
        return self.forward(planes).conj_physical_().mul_(1 / math.prod(self._plane))

    def back(self, spectra: torch.Tensor, rows: int, columns: int) -> Iterator[tuple[slice, torch.Tensor]]:
        """Transforms back, and yields the first rows and columns of the planes, a half at a time."""
        planes = torch.fft.ifft2(spectra, norm="forward")
        return _halves(planes.mul_(self._inverse_twiddle)[..., :columns], 0, rows)


class Planes(Solver[ConvProblem]):
    keeps_zeros = False

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if device.arch or device.torch_device.type != "cpu":
            return "needs a CPU"
        if problem.rank != 2 or problem.w.shape[:2] != (problem.groups, 1):
            return "needs a depthwise layer with two axes and one filter a channel"
        if problem.taps < _MIN_TAPS or max(*problem.stride, *problem.dilation) > 1:
            return f"needs a filter of {_MIN_TAPS} taps, with no stride or dilation"
        return None if _tile_axes(problem) else f"needs padded planes of at most {_MAX_PLANE_PIXELS} pixels"

    def configs(self, problem: ConvProblem, device: Device) -> list[Chunking]:
        return [Chunking(4096), Chunking(1024), Chunking(16384)]

    def error_allowance(self, problem: ConvProblem) -> float:
        """The bound of any FFT here. The twiddle factors take the place of the level that folding saves."""
        unit = torch.finfo(acc_dtype(problem.dtype)).eps / 2
        return 3 * ERROR_PER_LEVEL * unit * math.log2(_plane_pixels(problem))

    def plan(self, problem: ConvProblem, device: Device, config: Chunking) -> Plan:
        tile_axes = _tile_axes(problem)
        assert tile_axes, "the solver refuses this problem"
        (rows, columns), complex_type, scratch = tile_axes, acc_dtype(problem.dtype).to_complex(), Workspace()
        points = rows.length // 2 * columns.length
        # Neighbouring channels share cache lines in channels last, so a box takes channels before images.
        sizes = problem.x.shape[:2]
        box = largest_box(sizes, lambda box: math.prod(box) * points * complex_type.itemsize, config.bytes)
        regions = [scratch.reserve(complex_type, count * points) for count in (math.prod(box), 2)]
        image_slices, channel_slices = (
            [slice(start, start + length) for start in range(0, size, length)]
            for size, length in zip(sizes, box, strict=True)
        )
        unpack, is_backward = unpacker(problem), problem.direction == BACKWARD_DATA

        def fprop_dgrad(inputs: Tensors, out: torch.Tensor, transforms: _Transforms) -> None:
            source, w, (bias, residual, alpha, beta) = inputs[0], inputs[1].transpose(0, 1), unpack(inputs)
            for channels in channel_slices:
                factor = transforms.factor(w[:, channels].flip(2, 3) if is_backward else w[:, channels])
                shift, gain = by_channel(bias, alpha, operator.itemgetter((channels, None, None)))
                for images in image_slices:
                    spectra = transforms.forward(source[images, channels], rows.origin, columns.origin)
                    for half, acc in transforms.back(spectra.mul_(factor), rows.total, columns.total):
                        added = None if residual is None else residual[images, channels, half]
                        chunk_terms = FoldedEpilogue(bias=shift, residual=added, alpha=gain, beta=beta)
                        epilogue_into(out[images, channels, half], acc, chunk_terms, problem.activation)

        def wgrad(inputs: Tensors, out: torch.Tensor, transforms: _Transforms) -> None:
            for channels in channel_slices:
                total = torch.zeros((), dtype=complex_type, device="cpu")
                for images in image_slices:
                    spectra = transforms.forward(inputs[0][images, channels], rows.origin, columns.origin)
                    total = total + spectra.mul_(transforms.factor(inputs[1][images, channels])).sum(0)
                for half, acc in transforms.back(total, *problem.filter):
                    out[channels, 0, half].copy_(acc)

        steps = wgrad if problem.direction == BACKWARD_WEIGHTS else fprop_dgrad

        def run(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
            padded, twiddles = (region.of(workspace) for region in regions)
            steps(inputs, outputs[0], _Transforms(padded, twiddles, rows.length, columns.length))

        return Plan(run, scratch.size)


SOLVERS = (
    Planes("conv.fft.planes_fwd", FORWARD),
    Planes("conv.fft.planes_bwd", BACKWARD_DATA),
    Planes("conv.fft.planes_wrw", BACKWARD_WEIGHTS),
)
