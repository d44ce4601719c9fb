"""The flags that describe a tensor: one for each size, or one for the whole."""

from __future__ import annotations

import torch

from solvent.core.tensor_spec import Shape, TensorSpec, join, split
from solvent.errors import UsageError
from solvent.miopen.driver.flags import Flag, Values

_SIZES = {
    "batchsize": ("n", "batch size"),
    "in_channels": ("c", "channels"),
    "in_d": ("D", "depth; 0 for none"),
    "in_h": ("H", "height; 0 for none"),
    "in_w": ("W", "width; 0 for none"),
}
_LAYOUTS = {3: ("NCW", "NWC"), 4: ("NCHW", "NHWC"), 5: ("NCDHW", "NDHWC")}
_MAX_DIMENSIONS = 8
LAYOUT = Flag("", "layout", "", "NCHW or NHWC, and likewise with 1 or 3 sizes; channels first if not given")
TENSOR = "lengths joined by x, then optionally a comma and a layout or strides"


def size_flags(*defaults: int, older: bool = False) -> list[Flag]:
    """The flags for N, C, D, H and W. The `older` ones are what `--input` replaced."""
    return [
        Flag(short, long, str(default), "older drivers' " * older + what)
        for (long, (short, what)), default in zip(_SIZES.items(), defaults, strict=True)
    ]


def sizes(values: Values) -> Shape:
    """The shape that the size flags give. A log leaves out the sizes that its tensor lacks, so no defaults apply."""
    names = [name for name in _SIZES if name in values.given or not values.logged]
    lengths = (values.integer(name, 0 if name in ("in_d", "in_h", "in_w") else 1) for name in names)
    return tuple(filter(None, lengths))


def has_older_sizes(values: Values) -> bool:
    given = [name for name in _SIZES if name in values.given]
    if given and "input" in values.given:
        raise UsageError(f"{values.name('input')} and {values.name(given[0])} both give the shape; use one form")
    return bool(given)


def dense(shape: Shape, dtype: torch.dtype, name: str, layout: str = "") -> TensorSpec:
    """A packed tensor. `name` is the flag that an error names."""
    if not 1 <= len(shape) <= _MAX_DIMENSIONS or 0 in shape:
        raise UsageError(f"{name} must give 1 to {_MAX_DIMENSIONS} lengths above 0, not {join(shape)!r}")
    layouts = _LAYOUTS.get(len(shape), ())
    if layout and layout.upper() not in layouts:
        known = " or ".join(layouts) or "left out"
        raise UsageError(f"{name}: the layout of {len(shape)} dimensions must be {known}, not {layout!r}")
    return TensorSpec.dense(shape, dtype, layout.upper() in layouts[1:])


def from_sizes(values: Values, dtype: torch.dtype) -> TensorSpec:
    shape = sizes(values)
    if len(shape) < 2:
        raise UsageError(f"the logged line lacks {values.name('batchsize')} or {values.name('in_channels')}")
    return dense(shape, dtype, values.name("layout"), values.text("layout"))


def from_lengths(values: Values, long: str, dtype: torch.dtype) -> TensorSpec:
    return dense(values.numbers(long), dtype, values.name(long))


def from_text(values: Values, long: str, dtype: torch.dtype) -> TensorSpec:
    name, (lengths, comma, layout) = values.name(long), values.text(long).partition(",")
    if not comma or layout[:1].isalpha():
        return dense(split(lengths, name), dtype, name, layout)
    shape, strides = dense(split(lengths, name), dtype, name).shape, split(layout, f"the strides of {name}")
    if len(strides) != len(shape):
        raise UsageError(f"{name} must have a stride for each length, as in 2x3,3x1, not {values.text(long)!r}")
    return TensorSpec(shape, strides, dtype)


def from_either(values: Values, dtype: torch.dtype) -> TensorSpec:
    """The tensor of `--input`, or of the sizes that older drivers take in its place."""
    if has_older_sizes(values):
        return dense(sizes(values), dtype, "-n, -c, -D, -H and -W")
    return from_text(values, "input", dtype)
