"""Convolution in float64, straight from its definition. It shares no code with any solver.

Each function computes the outputs at chosen positions only: `index` lists them for each dimension.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from solvent.activations.reference import activate
from solvent.ops.conv.problem import FORWARD, REFLECT, ZEROS, ConvProblem

Index = Sequence[torch.Tensor]
_PIECE = 2**24  # elements converted to float64 at a time


def data(problem: ConvProblem, inputs: Sequence[torch.Tensor], index: Index) -> torch.Tensor:
    """The result of fprop or dgrad before the epilogue, for all channels."""
    (source, w, *_), groups = inputs, problem.groups
    grid = _grid([index[0], *index[2:]])
    per_piece = max(1, _PIECE // (source.shape[1] * problem.taps))
    # (groups, taps and summed channels, produced channels)
    filters = w.double().reshape(groups, -1, w.shape[1], problem.taps)
    filters = filters.permute((0, 3, 2, 1) if problem.direction == FORWARD else (0, 3, 1, 2)).flatten(1, 2)
    taps = _grid([torch.arange(r, device=w.device) for r in problem.filter])

    pieces = []
    for image, *positions in zip(*(column.split(per_piece) for column in grid), strict=True):
        places = []
        for position, tap, (_, stride, padding, dilation) in zip(positions, taps, problem.axes, strict=True):
            if problem.direction == FORWARD:
                places.append(position[:, None] * stride - padding + tap * dilation)
            else:
                scaled = position[:, None] + padding - tap * dilation
                places.append(torch.where(scaled % stride == 0, scaled // stride, -1))
        values = _read_source(problem, inputs, image, places, None).unflatten(2, (groups, -1))
        pieces.append(torch.bmm(values.permute(2, 0, 1, 3).flatten(2), filters).transpose(0, 1).flatten(1))
    return torch.cat(pieces).view(len(index[0]), *map(len, index[2:]), -1).movedim(-1, 1)


def _vector(problem: ConvProblem, inputs: Sequence[torch.Tensor], name: str, default: float) -> torch.Tensor:
    """One of the epilogue's vectors, shaped to broadcast over the pixels."""
    at = problem.input_positions.get(name)
    vector = inputs[at] if isinstance(at, int) else inputs[0].new_full((), default)
    return vector.double().view(-1, *(1,) * problem.rank)


def gain(problem: ConvProblem, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """What a norm multiplies each channel by; without one, 1."""
    variance = _vector(problem, inputs, "var", 1) + problem.scalars.get("eps", 0)
    return _vector(problem, inputs, "scale", 1) / variance.sqrt()


def addends(problem: ConvProblem, inputs: Sequence[torch.Tensor], index: Index) -> list[torch.Tensor]:
    """What adds up to the activation's input: the scaled sums, then any bias, terms of a norm and scaled residual."""
    alpha, beta = (problem.scalars.get(name, 1.0) for name in ("alpha", "beta"))
    found = [alpha * data(problem, inputs, index)]
    if problem.bias:
        found.append(_vector(problem, inputs, "bias", 0))
    if problem.norm:
        found = [gain(problem, inputs) * addend for addend in (*found, -_vector(problem, inputs, "mean", 0))]
        found.append(_vector(problem, inputs, "shift", 0))
    if problem.residual:
        residual = problem.by_name(inputs)["residual"]
        found.append(beta * residual[torch.meshgrid(*index, indexing="ij")].double())
    return found


def rounded(problem: ConvProblem, inputs: Sequence[torch.Tensor], index: Index) -> torch.Tensor:
    """The outputs as the problem's type holds them."""
    first, *others = addends(problem, inputs, index)
    return activate(problem.activation, sum(others, first)).to(problem.dtype).double()


def moments(problem: ConvProblem, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and variance of the rounded outputs, for each sample and channel."""
    shape = problem.outputs[0].shape
    images, channels, rows, *others = (torch.arange(size, device=inputs[0].device) for size in shape)
    means, variances = [], []
    for some in images.split(max(1, _PIECE // math.prod(shape[1:]))):
        counts, sums, squares = [], [], []
        for band in rows.split(max(1, _PIECE * shape[2] // math.prod(shape[1:]))):
            y = rounded(problem, inputs, [some, channels, band, *others]).flatten(2)
            counts.append(y.shape[2])
            sums.append(y.sum(2))
            squares.append((y - (sums[-1] / counts[-1])[..., None]).square_().sum(2))
        means.append(torch.stack(sums).sum(0) / sum(counts))
        squares += [count * (total / count - means[-1]) ** 2 for count, total in zip(counts, sums, strict=True)]
        variances.append(torch.stack(squares).sum(0) / sum(counts))
    return torch.cat(means), torch.cat(variances)


def weights(problem: ConvProblem, inputs: Sequence[torch.Tensor], index: Index) -> torch.Tensor:
    """The result of wgrad. `index[0]` takes equally many channels from each group that it touches."""
    x, gradient, *_ = inputs
    touched = (index[0] // (problem.w.shape[0] // problem.groups)).unique()
    channels = (touched[:, None] * problem.w.shape[1] + index[1]).flatten()
    taps = _grid(index[2:])
    result = torch.zeros((), dtype=torch.float64, device=x.device)
    width = max(len(index[0]), len(channels) * len(taps[0]))
    for image, *positions in _all_pixels(gradient, max(1, _PIECE // width)):
        places = [
            position[:, None] * stride - padding + tap * dilation
            for position, tap, (_, stride, padding, dilation) in zip(positions, taps, problem.axes, strict=True)
        ]
        right = _read_source(problem, inputs, image, places, channels).unflatten(2, (len(touched), -1))
        left = _read(gradient, image, [p[:, None] for p in positions], index[0]).view(len(image), len(touched), -1)
        result = result + _split_k_gemm(left.permute(1, 0, 2), right.permute(2, 0, 3, 1).flatten(2))
    return result.view(*map(len, index))


def bias(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.numel() <= _PIECE or gradient.numel() == gradient.shape[1]:
        return gradient.double().sum([0, *range(2, gradient.dim())])
    longest = max((0, *range(2, gradient.dim())), key=gradient.size)
    first, second = gradient.tensor_split(2, longest)
    return bias(first) + bias(second)


def _split_k_gemm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """left^T right for each group, in blocks: BLAS gives a small result to a single SM or core."""
    block = 1024
    groups, length = left.shape[:2]
    blocks = length // block if left.shape[2] * right.shape[2] <= block * 16 else 0
    result = left[:, blocks * block :].mT @ right[:, blocks * block :]
    if blocks:
        a, b = (t[:, : blocks * block].reshape(groups, blocks, block, -1) for t in (left, right))
        result += (a.mT @ b).sum(1)
    return result


def _grid(axes: Index) -> list[torch.Tensor]:
    """Every combination of the given positions, as one flat tensor for each axis."""
    return [axis.flatten() for axis in torch.meshgrid(*axes, indexing="ij")]


def _all_pixels(tensor: torch.Tensor, per_piece: int) -> Iterator[list[torch.Tensor]]:
    sizes = (tensor.shape[0], *tensor.shape[2:])
    count = math.prod(sizes)
    for start, end in itertools.pairwise([*range(0, count, per_piece), count]):
        flat = torch.arange(start, end, device=tensor.device)
        yield [flat // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]


def _read_source(
    problem: ConvProblem,
    inputs: Sequence[torch.Tensor],
    image: torch.Tensor,
    places: Index,
    channels: torch.Tensor | None,
) -> torch.Tensor:
    """`_read` of the first input, with its padding mode and its prologue, which is not rounded."""
    source = inputs[0]
    ends = [(place, size - 1) for place, size in zip(places, source.shape[2:], strict=True)]
    if problem.padding_mode == REFLECT:
        places = [torch.where(place > last, 2 * last - place, place.abs()) for place, last in ends]
    elif problem.padding_mode != ZEROS:
        places = [place.clamp(0, last) for place, last in ends]
    values = _read(source, image, places, channels)
    if not problem.prologue:
        return values
    chosen = torch.arange(source.shape[1], device=source.device) if channels is None else channels

    def vector(name: str, default: float) -> torch.Tensor | float:
        if not isinstance(at := problem.input_positions.get(name), int):
            return default
        rows, columns = inputs[at].shape
        return inputs[at][image[:, None, None] % rows, chosen * columns // source.shape[1]].double()

    deviation = (vector("source_var", 1) + (problem.prologue.eps or 0)) ** 0.5
    values = (values - vector("source_mean", 0)) * vector("source_invstd", 1) / deviation
    values = activate(problem.prologue.activation, values * vector("source_scale", 1) + vector("source_shift", 0))
    is_inside = _read(source.new_ones(()).expand(source.shape[0], 1, *source.shape[2:]), image, places, None)
    return values.masked_fill(is_inside == 0, 0)


def _read(tensor: torch.Tensor, image: torch.Tensor, places: Index, channels: torch.Tensor | None) -> torch.Tensor:
    """Gathers (pixels, taps, channels) from `tensor`, with zero for places outside it."""
    inside = [place.clamp(0, size - 1) for place, size in zip(places, tensor.shape[2:], strict=True)]
    outside = torch.stack([a != b for a, b in zip(places, inside, strict=True)]).any(0)
    where = [image[:, None], *inside]
    if channels is not None and len(channels) < tensor.shape[1]:
        where = [*(position[..., None] for position in where), channels]
    return tensor.movedim(1, -1)[tuple(where)].masked_fill_(outside[..., None], 0).double()
