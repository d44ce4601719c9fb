"""`solvent bench calls`: what a call costs the host, and what a new image size costs."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from solvent import functional
from solvent.cli.common import print_json, print_table
from solvent.core.dispatch import selection
from solvent.core.measure.timing import synchronize
from solvent.runtime import compiler
from solvent.runtime.device import Device

_Random = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class _ConvLayer:
    channels: int
    size: int
    filters: int
    taps: int
    stride: int

    def __str__(self) -> str:
        return f"{self.channels}->{self.filters} {self.taps}x{self.taps} stride {self.stride}"

    def weight(self, random: _Random) -> torch.Tensor:
        return random(self.filters, self.channels, self.taps, self.taps)

    def call(self, library: ModuleType, x: torch.Tensor, weight: torch.Tensor) -> Callable[[], object]:
        return functools.partial(library.conv2d, x, weight, None, self.stride, self.taps // 2)


@dataclass(frozen=True)
class _BatchNormLayer:
    channels: int
    size: int
    training: bool

    def __str__(self) -> str:
        return f"batch norm {self.channels} {'training' if self.training else 'inference'}"

    def weight(self, random: _Random) -> torch.Tensor:
        return random(1, self.channels, 1, 1).float().flatten()

    def call(self, library: ModuleType, x: torch.Tensor, weight: torch.Tensor) -> Callable[[], object]:
        mean, var, bias = (torch.ones_like(weight) for _ in range(3))
        return functools.partial(library.batch_norm, x, mean, var, weight, bias, self.training)


_TimedLayer = _ConvLayer | _BatchNormLayer
# From ResNet-50.
_LAYERS: tuple[_TimedLayer, ...] = (
    _ConvLayer(64, 56, filters=64, taps=3, stride=1),
    _ConvLayer(64, 56, filters=256, taps=1, stride=1),
    _ConvLayer(128, 56, filters=128, taps=3, stride=2),
    _ConvLayer(3, 224, filters=64, taps=7, stride=2),
    _BatchNormLayer(64, 56, training=True),
    _BatchNormLayer(64, 56, training=False),
)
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


def _random(layout: str, device: Device, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float16, device=device.torch_device).to(memory_format=_FORMATS[layout])


def _measure(layer: _TimedLayer, batch: int, layout: str, device: Device) -> dict[str, Any]:
    # Otherwise an earlier layer's kernels would hide this one's compilations.
    selection.forget()
    compiler.forget()
    random = functools.partial(_random, layout, device)
    x, weight = random(batch, layer.channels, layer.size, layer.size), layer.weight(random)
    record: dict[str, Any] = {"layer": str(layer), "batch": batch, "layout": layout}
    for name, w in (("", weight), ("grad_", weight.clone().requires_grad_())):
        calls = [layer.call(library, x, w) for library in (functional, torch.nn.functional)]
        record[f"{name}host_us"], record[f"{name}peer_host_us"] = _host_microseconds(calls, device)
    before = compiler.compilations()
    for other in range(17, 317, 3):
        layer.call(functional, random(batch, layer.channels, other, other + other % 7), weight)()
    return record | {"compilations": compiler.compilations() - before}


def run(device: Device, as_json: bool) -> None:
    records = [_measure(layer, batch, layout, device) for layout in _FORMATS for layer in _LAYERS for batch in _BATCHES]
    if as_json:
        for record in records:
            print_json(record)
    else:
        print_table(
            "calls: host time of a warm call, and compilations for 100 more image sizes",
            ("layer", ">batch", "layout", ">Solvent us", ">PyTorch us", ">recording grad", ">PyTorch", ">compilations"),
            ([str(value) for value in record.values()] for record in records),
        )
