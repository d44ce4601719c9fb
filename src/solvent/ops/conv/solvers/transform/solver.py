"""What Winograd and FFT share: transform tiles and filters, multiply at each point, and transform back."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import torch

from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Solver
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, ConvProblem
from solvent.ops.conv.solvers.common.chunks import Box, Chunking, arrange, boxes, crop, gemm
from solvent.ops.conv.solvers.epilogue import FoldedEpilogue, by_channel, epilogue_into, unpacker
from solvent.ops.conv.solvers.transform.base import Transform, depth_and_rows
from solvent.ops.conv.solvers.transform.schedule import LARGE, MEDIUM, Schedule
from solvent.ops.conv.solvers.transform.tiling import join, result_box, split
from solvent.runtime.device import Device
from solvent.runtime.precision import library_precision


class _TransformSteps:
    """The steps of one call, on its workspace."""

    def __init__(self, schedule: Schedule, workspace: torch.Tensor) -> None:
        self._schedule, self._transform = schedule, schedule.transform
        self._groups = self._transform.problem.groups
        buffers = (region.of(workspace) for region in schedule.regions)
        self._window, spare, constants, self._sources, self._others, self._filters = buffers
        self._scratch = spare, self._transform.constants(constants)
        self._held: tuple[slice, Box] | None = None

    def fprop_dgrad(self, inputs: Tensors, out: torch.Tensor) -> None:
        transform, problem, tile_axes = self._transform, self._transform.problem, self._transform.tile_axes
        source, w, (bias, residual, alpha, beta) = inputs[0], inputs[1], unpacker(problem)(inputs)
        w = w.unflatten(0, (self._groups, -1))
        is_backward = problem.direction == BACKWARD_DATA
        bias, alpha = by_channel(bias, alpha, lambda vector: vector.view(1, -1, *(1,) * len(tile_axes)))
        for groups, rows in self._blocks():
            block = w[groups, :, rows] if is_backward else w[groups, rows]
            filters = self._spectrum(self._filters, block.shape[:3])
            transform.filters(block, filters, *self._scratch)
            filters = filters if is_backward else filters.mT
            shift, gain = by_channel(bias, alpha, functools.partial(self._block_of, groups=groups, rows=rows))
            for box in boxes(transform.tiles, self._schedule.box):
                sources = self._source_spectrum(source, groups, box)
                results = self._spectrum(self._others, (*sources.shape[1:-1], filters.shape[-1]))
                self._multiply(sources.flatten(2, -2), filters, results.flatten(2, -2), accumulate=False)
                acc = join(
                    transform.results(results, *self._scratch), tile_axes, box, self._window, transform.channels_inner
                )
                pixels = result_box(tile_axes, box)
                added = None if residual is None else self._block_of(crop(residual, pixels), groups, rows)
                target = self._block_of(crop(out, pixels), groups, rows)
                chunk_terms = FoldedEpilogue(bias=shift, residual=added, alpha=gain, beta=beta)
                epilogue_into(target, acc, chunk_terms, problem.activation)

    def wgrad(self, inputs: Tensors, out: torch.Tensor) -> None:
        transform, (x, gradient) = self._transform, inputs
        tile_axes = [along.of_results() for along in transform.tile_axes]
        for groups, rows in self._blocks():
            target = out.unflatten(0, (self._groups, -1))[groups, rows]
            acc = self._spectrum(self._filters, target.shape[:3])
            for i, box in enumerate(boxes(transform.tiles, self._schedule.box)):
                sources = self._source_spectrum(x, groups, box)
                tiles = split(
                    self._block_of(gradient, groups, rows), tile_axes, box, self._window, transform.channels_inner
                )
                gradients = self._spectrum(self._others, tiles.shape[: -len(tile_axes)])
                transform.gradients(tiles, gradients, *self._scratch)
                self._multiply(gradients.flatten(2, -2).mT, sources.flatten(2, -2), acc, accumulate=i > 0)
            target.copy_(transform.weights(acc, *self._scratch))

    def _blocks(self) -> Iterator[tuple[slice, ...]]:
        for block in boxes((self._groups, self._schedule.rows), self._schedule.block):
            yield tuple(slice(start, start + length) for start, length in block)

    def _block_of(self, images: torch.Tensor, groups: slice, rows: slice) -> torch.Tensor:
        return torch.unflatten(images, 1, (self._groups, -1))[:, groups, rows]

    def _spectrum(self, flat: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """Lays out a spectrum in `flat`. Element-wise products run along the points, and BLAS wants those outermost."""
        others = range(1, len(shape) + 1)
        return arrange(
            flat, (self._transform.points, *shape), (*others, 0) if self._schedule.is_elementwise else (0, *others)
        )

    def _source_spectrum(self, source: torch.Tensor, groups: slice, box: Box) -> torch.Tensor:
        """The spectrum of a box of source tiles. A single box is transformed once for all blocks of its group."""
        transform, images = self._transform, self._block_of(source, groups, slice(None))
        spectrum = self._spectrum(self._sources, (images.shape[1], *(length for _, length in box), images.shape[2]))
        if self._held != (groups, box):
            tiles = split(images, transform.tile_axes, box, self._window, transform.channels_inner)
            transform.sources(tiles, spectrum, *self._scratch)
            self._held = groups, box
        return spectrum

    def _multiply(self, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
        """A GEMM for each point and group. With one row or column it is element-wise, and overwrites a spent factor."""
        if not self._schedule.is_elementwise:
            gemm(a.flatten(0, 1), b.flatten(0, 1), out.flatten(0, 1), accumulate)
        elif a.shape[-1] == 1 and accumulate:
            out.addcmul_(a, b)
        elif a.shape[-1] == 1:
            torch.mul(a, b, out=out)
        else:
            terms, acc = (a.mul_(b.mT).mT, out.mT) if b.shape[-1] == 1 else (b.mul_(a.mT), out)
            if accumulate:
                terms[:, :, :1].add_(acc)
            torch.sum(terms, 2, keepdim=True, out=acc)


class TransformSolver(Solver[ConvProblem]):
    keeps_zeros = False

    @abstractmethod
    def transform(self, problem: ConvProblem) -> Transform:
        """The transform for a problem. It depends on nothing else, as the error allowance must not."""

    def uses_kernels(self, problem: ConvProblem, device: Device) -> bool:
        """Whether Triton kernels do the transforms, in place of PyTorch's operators."""
        return False

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if device.torch_device.type not in ("cpu", "cuda") and not self.uses_kernels(problem, device):
            return "needs a CPU or a CUDA or ROCm GPU"
        is_narrow = problem.dtype.itemsize == 2 or problem.tf32
        if is_narrow and _has_tensor_cores(device) and min(depth_and_rows(problem)) >= 8:
            return "computes in strict fp32, which cannot beat this GPU's tensor cores"
        if not Schedule(self.transform(problem)).fits:
            return "needs too much workspace even for one tile"
        return None

    def configs(self, problem: ConvProblem, device: Device) -> list[Chunking]:
        """One chunk size. There is no lean one: a small box costs more than the transform saves."""
        return [LARGE if device.is_gpu else MEDIUM]

    def search_space(self, problem: ConvProblem, device: Device) -> list[Chunking]:
        return [MEDIUM if device.is_gpu else LARGE]

    def plan(self, problem: ConvProblem, device: Device, config: Chunking) -> Plan:
        schedule = Schedule(self.transform(problem), config)
        # Never TF32: transforming back would multiply its error.
        precision = library_precision("matmul", device, schedule.real, tf32=False)
        steps = _TransformSteps.wgrad if problem.direction == BACKWARD_WEIGHTS else _TransformSteps.fprop_dgrad

        def run(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
            with precision:
                steps(_TransformSteps(schedule, workspace), inputs, outputs[0])

        return Plan(run, schedule.layout.size)


def _has_tensor_cores(device: Device) -> bool:
    if not device.arch:
        return False
    if device.is_nvidia:
        return int(device.arch[3:]) >= 70
    return not device.arch.startswith(("gfx10", "gfx900", "gfx906"))
