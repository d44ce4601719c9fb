"""Reads the lines of MIOpen's find-db: a convolution's key, and the times that its solvers took."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch

from solvent.core.tensor_spec import Shape, TensorSpec, dense_strides, join, split
from solvent.errors import UsageError
from solvent.framework.windows import output_size
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.runtime.dtypes import BY_NAME, FLOAT_NAMES

KEY_START = r"(?:\d{1,19}-){3,4}\d{1,19}x\d{1,19}[-x]"
PERF_DB_START = r"(?:\d{1,19}x){15,30}[A-Z]"
_DIRECTIONS = {"F": FORWARD, "B": BACKWARD_DATA, "W": BACKWARD_WEIGHTS}
_TYPES = {name.upper(): BY_NAME[name] for name in FLOAT_NAMES}
_LAYOUTS = {"NCHW": "NCDHW", "NHWC": "NDHWC", "CHWN": "CDHWN", "NCDHW": "NCDHW", "NDHWC": "NDHWC"}
_ALGORITHM = "miopenConvolution"
_MAX_SECONDS = 1e9


class FindDbEntry(NamedTuple):
    seconds: float
    solver: str


def problem(key: str) -> ConvProblem:
    """Reads a key. It has the sizes of both x and y, so a strided backward problem needs no guess at x."""
    fields = key.split("-")
    rank = 2 if "x" in "".join(fields[3:4]) else 3  # 17 fields may be either
    if len(fields) not in (2 * rank + 11, 2 * rank + 13):
        raise UsageError(f"a {rank}D find-db key has {2 * rank + 11} or {2 * rank + 13} fields, not {len(fields)}")
    rest = iter(fields)
    (c, *source), taps = _numbers(rest, 1 + rank), _axes(next(rest), "filter", rank, 1)
    k, *result, n = _numbers(rest, rank + 2)
    padding = _axes(next(rest), "padding", rank, 0)
    stride, dilation = _axes(next(rest), "stride", rank, 1), _axes(next(rest), "dilation", rank, 1)
    bias, *layouts, kind, last = rest
    direction, groups, allows_tf32 = _direction(last)
    dtype = _type(kind)
    if bias not in ("0", "1"):
        raise UsageError(f"the key's bias must be 0 or 1, not {bias!r}")
    source_layout, w_layout, result_layout = layouts * (3 // len(layouts))
    x, y = _tensor((n, c, *source), source_layout, dtype), _tensor((n, k, *result), result_layout, dtype)
    if direction != FORWARD:  # "in" is then y
        x, y = y, x
    if x.shape[1] % groups or y.shape[1] % groups:
        raise UsageError(f"the key's {groups} groups must divide both its {c} and its {k} channels")
    if y.shape[2:] != (sizes := tuple(map(output_size, x.shape[2:], taps, stride, padding, dilation))):
        made = f"gives {join(sizes)}, not {join(y.shape[2:])}"
        raise UsageError(f"the key's sizes do not fit: with its filter, an x of {join(x.shape[2:])} {made}")
    w = _tensor((y.shape[1], x.shape[1] // groups, *taps), w_layout, dtype)
    added = TensorSpec.dense((k,), dtype) if bias == "1" and direction == FORWARD else None
    return ConvProblem(
        direction, x, w, y, stride, padding, dilation, groups, added, allows_tf32 and dtype == torch.float32
    )


def best_entry(value: str) -> tuple[FindDbEntry | None, bool]:
    """The fastest of a line's entries, which come in any order, and whether all of them could be read."""
    entries = [_entry(text) for text in value.split(";") if text.strip()]
    timed = (entry for entry in entries if entry and 0 < entry.seconds < _MAX_SECONDS)
    return min(timed, default=None), all(entries)


def device(path: str) -> str | None:
    """The chip in a file's name, which has the CU count in decimal after `_`, or above 64 in hexadecimal."""
    found = re.match(r"(gfx(?:1\d{2}|\d{2})[\da-f])(?:_(\d{1,3})|([\da-f]{2,3}))?\.", os.path.basename(path))
    if not found:
        return None
    arch, decimal, hexadecimal = found.groups()
    units = int(decimal) if decimal else int(hexadecimal or "0", 16)
    return f"{arch} ({units} CUs)" if units else arch


def _entry(text: str) -> FindDbEntry | None:
    name, _, values = text.partition(":")
    fields = [field.strip() for field in (name, *values.split(",", 4))]
    if fields[0].startswith(_ALGORITHM):  # before ROCm 5.7, the algorithm comes first
        fields = [*fields[1:4], fields[0]]
    if len(fields) < 4:
        return None
    solver, milliseconds, _workspace, algorithm, *_ = fields
    # An old perf-db has the same keys, but its numbers are a solver's parameters.
    if not algorithm.startswith(_ALGORITHM) or not re.fullmatch(r"[!-~]{1,100}", solver):
        return None
    try:
        return FindDbEntry(float(milliseconds) / 1e3, solver)
    except ValueError:
        return None


def _numbers(fields: Iterator[str], count: int) -> list[int]:
    texts = [next(fields) for _ in range(count)]
    for text in texts:
        if not re.fullmatch(r"[1-9][0-9]{0,18}", text):
            raise UsageError(f"the key's sizes must be whole numbers above 0, not {text!r}")
    return list(map(int, texts))


def _axes(text: str, name: str, rank: int, least: int) -> Shape:
    values = split(text, f"the key's {name}")
    if len(values) != rank or min(values) < least:
        raise UsageError(f"the key's {name} must be {rank} numbers of at least {least}, not {text!r}")
    return values


def _direction(text: str) -> tuple[str, int, bool]:
    """The direction, the groups, and whether TF32 is allowed."""
    found = re.fullmatch(r"([FBW])(?:_g([1-9][0-9]{0,18}))?(_c[iwo]\w+)?(_cxTF32)?", text)
    if not found:
        raise UsageError(f"a find-db key ends in F, B or W, and optionally _g and the groups, not in {text!r}")
    letter, groups, casts, tf32 = found.groups()
    if casts:
        raise UsageError(f"casts ({casts}) are not supported")
    return _DIRECTIONS[letter], int(groups or 1), bool(tf32)


def _type(text: str) -> torch.dtype:
    if text not in _TYPES:
        names = re.findall(r"[A-Z]{1,4}\d{1,2}", text)
        what = f"mixed types ({', '.join(names)}) are" if len(names) == 3 else f"the type {text!r} is"
        raise UsageError(f"{what} not supported, only one of {', '.join(_TYPES)}")
    return _TYPES[text]


def _tensor(shape: Shape, layout: str, dtype: torch.dtype) -> TensorSpec:
    if layout not in _LAYOUTS or (len(shape) == 4 and "D" in layout):
        raise UsageError(f"the layout {layout!r} is not supported in {len(shape) - 2}D")
    dims = "NCHW" if len(shape) == 4 else "NCDHW"
    return TensorSpec(shape, dense_strides(shape, [dims.index(d) for d in _LAYOUTS[layout] if d in dims]), dtype)
