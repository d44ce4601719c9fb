"""`solvent bench calls`: what a call costs the host, and what a new image size costs."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from solvent import functional
from solvent.cli.common import print_json, print_table
from solvent.core import selection
from solvent.core.timing import synchronize
from solvent.runtime import compiler
from solvent.runtime.device import Device

# From ResNet-50: channels in and out, filter size, stride and image size.
_LAYERS = ((64, 64, 3, 1, 56), (64, 256, 1, 1, 56), (128, 128, 3, 2, 56), (3, 64, 7, 2, 224))
_BATCHES = (1, 32)
_FORMATS = {"channels_last": torch.channels_last, "channels_first": torch.contiguous_format}
_ROUNDS, _CALLS = 15, 50  # few enough calls that the GPU's queue never fills


def _host_microseconds(calls: list[Callable[[], object]], device: Device) -> list[float]:
    """The best of alternating rounds, since the host's noise only ever adds time."""
    best = [float("inf")] * len(calls)
    for _ in range(_ROUNDS):
        for i, call in enumerate(calls):
            call()
            synchronize(device)
            start = time.perf_counter()
            for _ in range(_CALLS):
                call()
            best[i] = min(best[i], (time.perf_counter() - start) / _CALLS * 1e6)
    return [round(value, 1) for value in best]


def _measure(layer: tuple[int, ...], batch: int, layout: str, device: Device) -> dict[str, Any]:
    channels, filters, taps, stride, size = layer

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.float16, device=device.torch_device).to(memory_format=_FORMATS[layout])

    # Otherwise an earlier layer's kernels would hide this one's compilations.
    selection.forget()
    compiler.forget()
    x, weight = random(batch, channels, size, size), random(filters, channels, taps, taps)
    record: dict[str, Any] = {
        "layer": f"{channels}->{filters} {taps}x{taps} stride {stride}",
        "batch": batch,
        "layout": layout,
    }
    for name, w in (("", weight), ("grad_", weight.clone().requires_grad_())):
        convolutions: list[Callable[..., object]] = [functional.conv2d, torch.nn.functional.conv2d]
        calls: list[Callable[[], object]] = [functools.partial(f, x, w, None, stride, taps // 2) for f in convolutions]
        record[f"{name}host_us"], record[f"{name}peer_host_us"] = _host_microseconds(calls, device)
    before = compiler.compilations()
    for other in range(17, 317, 3):
        functional.conv2d(random(batch, channels, other, other + other % 7), weight, None, stride, taps // 2)
    return record | {"compilations": compiler.compilations() - before}


def run(device: Device, as_json: bool) -> None:
    records = [_measure(layer, batch, layout, device) for layout in _FORMATS for layer in _LAYERS for batch in _BATCHES]
    if as_json:
        for record in records:
            print_json(record)
    else:
        print_table(
            "calls: host time of a warm conv2d, and compilations for 100 more image sizes",
            ("layer", ">batch", "layout", ">Solvent us", ">PyTorch us", ">recording grad", ">PyTorch", ">compilations"),
            ([str(value) for value in record.values()] for record in records),
        )
