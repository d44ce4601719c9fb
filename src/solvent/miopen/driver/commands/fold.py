"""The driver's `fold` and `unfold` commands."""

from __future__ import annotations

import functools
import math

import torch

from solvent.core.tensor_spec import TensorSpec, join
from solvent.errors import UsageError
from solvent.miopen.driver.command import SUFFIXES, Base, Job
from solvent.miopen.driver.flags import Flag, Values, with_shared
from solvent.ops.fold.problem import FOLD, UNFOLD, FoldProblem, Windows

_WINDOW = (
    Flag("F", "forw", "1", "1 forward, 2 backward, 0 both"),
    Flag("k", "kernelSize", "2", "the window: one number, or one for each axis joined by x"),
    Flag("s", "stride", "1", "likewise"),
    Flag("p", "padding", "0", "likewise"),
    Flag("d", "dilation", "1", "likewise"),
)
_FLAGS = {
    UNFOLD: with_shared(Flag("D", "DimLengths", "2x5x3x4", "the image: N x C x 1 to 3 sizes"), *_WINDOW),
    FOLD: with_shared(
        Flag("D", "DimLengths", "3x12x12", "the columns: N x (C * taps) x windows"),
        Flag("o", "outputSize", "4x5", "the image's 1 to 3 sizes"),
        *_WINDOW,
    ),
}


def _jobs(name: str, dtype: torch.dtype, values: Values) -> list[Job]:
    shape = values.numbers("DimLengths")
    sizes = shape[2:] if name == UNFOLD else values.numbers("outputSize")
    given = map(values.numbers, ("kernelSize", "stride", "padding", "dilation"))
    windows = Windows(sizes, *(numbers * len(sizes) if len(numbers) == 1 else numbers for numbers in given))
    if name == FOLD:
        count = math.prod(windows.counts)
        if len(shape) != 3 or shape[1] % windows.taps or shape[2] != count:
            raise UsageError(
                f"{values.name('DimLengths')} must be N x (C * {windows.taps}) x {count}, not {join(shape)}"
            )
        shape = shape[0], shape[1] // windows.taps, *sizes
    x, which, title = TensorSpec.dense(shape, dtype), values.integer("forw", 0, 2), name.capitalize()
    directions = ((1, "Forward", name), (2, "Backward", FOLD if name == UNFOLD else UNFOLD))
    return [
        Job.plain(FoldProblem.of(direction, x, windows), f"{title} {word}", f"{word} {title}")
        for number, word, direction in directions
        if which in (0, number)
    ]


BASES = {
    f"{name}{suffix}": Base(flags, functools.partial(_jobs, name, dtype))
    for name, flags in _FLAGS.items()
    for suffix, dtype in SUFFIXES.items()
}
