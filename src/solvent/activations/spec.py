"""Activations: their names and parameters, and their values and slopes in PyTorch's operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.errors import UsageError
from solvent.runtime.environment import nearest
from solvent.runtime.torch_internals import no_dispatch_modes

_DEFAULTS: dict[str, tuple[float, ...]] = {
    "abs": (),
    "clamp": (0.0, 6.0),
    "elu": (1.0,),
    "gelu": (),
    "gelu_tanh": (),
    "hardswish": (),
    "identity": (),
    "leaky_relu": (0.01,),
    "power": (1.0, 1.0, 1.0),
    "relu": (),
    "sigmoid": (),
    "silu": (),
    "softplus": (1.0, 40.0),
    "tanh": (1.0, 1.0),
}
_ALIASES = {"relu6": "clamp:0:6"}
NAMES = tuple(_DEFAULTS)


@dataclass(frozen=True)
class Activation:
    name: str
    alpha: float = 0.0
    beta: float = 0.0
    gamma: float = 0.0

    @classmethod
    def parse(cls, text: str) -> Activation:
        """Reads a name, and as many of its numbers as are given, joined by colons."""
        if not isinstance(text, str):
            raise TypeError(f"activation must be a name, such as 'relu', not {text!r}")
        name, *given = _ALIASES.get(text, text).split(":")
        if name not in _DEFAULTS:
            raise UsageError(f"unknown activation {text!r}; the nearest is {nearest(name, [*NAMES, *_ALIASES])!r}")
        try:
            numbers = [*map(float, given), *_DEFAULTS[name][len(given) :]]
        except ValueError:
            numbers = [math.nan]
        limit = torch.finfo(torch.float32).max if name == "clamp" else 1e30
        fits = all(abs(number) <= limit or (name == "clamp" and math.isinf(number)) for number in numbers)
        if len(numbers) != len(_DEFAULTS[name]) or not fits:
            raise UsageError(f"the activation {name} takes {len(_DEFAULTS[name])} finite numbers, but got {text!r}")
        if name == "clamp" and numbers[0] > numbers[1]:
            raise UsageError(f"the activation {text!r} has its lower bound above its upper one")
        if name == "softplus" and not numbers[0]:
            raise UsageError(f"the activation {text!r} would divide by its first number, 0")
        return cls(name, *numbers)

    @property
    def numbers(self) -> tuple[float, ...]:
        return (self.alpha, self.beta, self.gamma)[: len(_DEFAULTS[self.name])]

    @property
    def can_fuse(self) -> bool:
        """Whether other primitives fuse it. A power's slope is unbounded, so no check could bound the error."""
        return self.name != "power"

    @property
    def keeps_zero(self) -> bool:
        if self.name == "clamp":
            return self.alpha <= 0 <= self.beta
        return self.name not in ("power", "sigmoid", "softplus")

    def shows_its_slope(self, dtype: torch.dtype) -> bool:
        """Whether the slope at an output of this type is the slope at the input."""
        if self.name == "clamp":  # a bound that rounds inwards would look unclamped
            with no_dispatch_modes():  # a tracer's tensors have no values
                rounded = torch.tensor(self.numbers, dtype=torch.float64, device="cpu").to(dtype)
                return rounded.tolist() == [*self.numbers]
        return self.name in ("identity", "relu") or (self.name == "leaky_relu" and self.alpha >= 0)

    def __str__(self) -> str:
        given = () if self.numbers == _DEFAULTS[self.name] else self.numbers
        return ":".join([self.name, *(repr(number).removesuffix(".0") for number in given)])

    @property
    def operator(self) -> Callable[..., Tensor]:
        """PyTorch's function for the activation, which takes a tensor and the `numbers`."""
        return _FORMULAS[self.name][0]

    def value(self, z: Tensor) -> Tensor:
        return self.operator(z, *self.numbers)

    def gradient(self, z: Tensor, upstream: Tensor) -> Tensor:
        """`upstream` times the slope at `z`, differentiably. A slope of 0 gives 0 even for an infinite `upstream`."""
        return _FORMULAS[self.name][1](z, upstream, *self.numbers)


def check_fuses(activation: Activation | None) -> None:
    if activation and not activation.can_fuse:
        raise UsageError(f"the activation {activation.name} is not fused into other primitives; run it after them")


def _tanh(z: Tensor, alpha: float, beta: float) -> Tensor:
    return z.tanh() if alpha == beta == 1 else beta * (alpha * z).tanh()


def _hardswish(z: Tensor) -> Tensor:
    """Hardswish, by its formula in fp64, as PyTorch's GPU kernel rounds 1/6 to fp32."""
    return z * (z + 3).clamp(0, 6) / 6 if z.dtype == torch.float64 else F.hardswish(z)


def _gelu_slope(z: Tensor) -> Tensor:
    return (1 + (z / math.sqrt(2)).erf()) / 2 + z * (z * z / -2).exp() / math.sqrt(2 * math.pi)


def _gelu_tanh_slope(z: Tensor) -> Tensor:
    z, factor = z.clamp(-30, 30), math.sqrt(8 / math.pi)
    inner = factor * z * (1 + 0.044715 * z * z)
    return inner.sigmoid() * (1 + (-inner).sigmoid() * factor * z * (1 + 3 * 0.044715 * z * z))


def _power(base: Tensor, exponent: float) -> Tensor:
    """The power, or 0 where the base is not positive, as in MIOpen."""
    return torch.where(base <= 0, 0, torch.where(base <= 0, 1, base) ** exponent)


_FORMULAS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "abs": (torch.abs, lambda z, g: g * z.sign()),
    "clamp": (F.hardtanh, lambda z, g, a, b: g.masked_fill((z <= a) | (z >= b), 0)),
    "elu": (F.elu, lambda z, g, a: torch.where(z > 0, g, g * a * z.clamp(max=0).exp())),
    "gelu": (F.gelu, lambda z, g: g * _gelu_slope(z)),
    "gelu_tanh": (lambda z: F.gelu(z, approximate="tanh"), lambda z, g: g * _gelu_tanh_slope(z)),
    "hardswish": (_hardswish, lambda z, g: torch.where(z >= 3, g, g * (z / 3 + 0.5)).masked_fill(z <= -3, 0)),
    "identity": (torch.clone, lambda z, g: g.clone()),
    "leaky_relu": (F.leaky_relu, lambda z, g, a: torch.ops.aten.leaky_relu_backward(g, z.to(g.dtype), a, False)),
    "power": (lambda z, a, b, c: _power(a + b * z, c), lambda z, g, a, b, c: g * (b * c) * _power(a + b * z, c - 1)),
    "relu": (torch.relu, lambda z, g: torch.ops.aten.threshold_backward(g, z.to(g.dtype), 0)),
    "sigmoid": (torch.sigmoid, lambda z, g: g * z.sigmoid() * (-z).sigmoid()),
    "silu": (F.silu, lambda z, g: g * z.sigmoid() * (1 + z * (-z).sigmoid())),
    "softplus": (F.softplus, lambda z, g, a, b: torch.where(a * z > b, g, g * (a * z).sigmoid())),
    "tanh": (_tanh, lambda z, g, a, b: g * (a * b) * (1 - (a * z).tanh().square())),
}
