"""Activations as element-wise device functions. The activation is compiled in, and NaN passes through all."""

from __future__ import annotations

from typing import Any, NamedTuple

from solvent.activations.spec import Activation
from solvent.runtime.language import is_compiled_for_nvidia, jit, tl
from solvent.runtime.launch import Fixed


class ActivationKind(NamedTuple):
    """An activation as a kernel argument."""

    NAME: Any
    ALPHA: Any
    BETA: Any
    GAMMA: Any


def kind(activation: Activation | None) -> ActivationKind:
    activation = activation or Activation("none")
    return ActivationKind(*map(Fixed, (activation.name, activation.alpha, activation.beta, activation.gamma)))


@jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-z))


@jit
def fast_sigmoid(z: tl.tensor) -> tl.tensor:
    """The factor in SiLU and GELU. On NVIDIA's chips, flushing a subnormal fp32 result saves 7 of 11 instructions.

    The product is then 0 where it would be under 1e-36. A sigmoid alone is not flushed, as its logarithm may be taken.
    """
    if is_compiled_for_nvidia() and z.dtype == tl.float32:
        TEXT: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
        value = tl.inline_asm_elementwise(TEXT, "=f,f", [z * -1.4426950408889634], tl.float32, True, 1)
    else:
        value = _sigmoid(z)
    return value


@jit
def _expm1(z: tl.tensor) -> tl.tensor:
    """exp(z) - 1 for z up to 0, by a series near 0, where the difference would lose its digits."""
    series = z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120)))))
    return tl.where(z > (-0.004 if z.dtype == tl.float64 else -0.1), series, tl.exp(z) - 1)


@jit
def exact_tanh(z: tl.tensor) -> tl.tensor:
    change = _expm1(-2 * tl.abs(z))
    return tl.where(z < 0, change, -change) / (change + 2)


@jit
def _normal_cdf(z: tl.tensor) -> tl.tensor:
    """The normal CDF. In fp32, a minimax fit of the tail's logarithm: within 7e-8, in half the instructions of erf."""
    if z.dtype == tl.float64:
        cdf = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
    else:
        t = tl.abs(z)
        high = -2.90010532e-4 + t * (-1.1834388e-4 + t * (2.42394781e-5 - t * 1.50445885e-6))
        low = -1.15110838 + t * (-0.459174901 + t * (-5.26115261e-2 + t * (7.24777998e-3 + t * high)))
        tail = tl.exp2(t * low - 1)
        cdf = tl.where(z < 0, tail, 1 - tail)
    return cdf


@jit
def _tanh_cdf(z: tl.tensor) -> tl.tensor:
    """The approximation of the normal CDF in the tanh form of GELU."""
    return fast_sigmoid(z * (1.5957691216057308 + 0.07135481627260025 * z * z))


@jit
def _power(base: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    if EXPONENT == 1:
        value = base
    elif EXPONENT == 2:
        value = base * base
    else:
        value = tl.exp2(EXPONENT * tl.log2(base))
    return tl.where(base <= 0, 0, value)


@jit
def _bound(VALUE: tl.constexpr, z: tl.tensor) -> tl.tensor:
    """A clamp's bound in z's type. `tl.cast` would round it to fp32 first, and Gluon has no `tl.full`."""
    return tl.full((), VALUE, z.dtype) if z.dtype == tl.float64 else tl.cast(VALUE, z.dtype)


@jit
def activate(z: tl.tensor, KIND: ActivationKind) -> tl.tensor:
    if KIND.NAME == "abs":
        z = tl.abs(z)
    elif KIND.NAME == "clamp":
        low, high = _bound(KIND.ALPHA, z), _bound(KIND.BETA, z)
        z = tl.where(z < low, low, tl.where(z > high, high, z))
    elif KIND.NAME == "elu":
        z = tl.where(z > 0, z, KIND.ALPHA * _expm1(z))
    elif KIND.NAME == "gelu":
        z = z * _normal_cdf(z)
    elif KIND.NAME == "gelu_tanh":
        z = z * _tanh_cdf(z)
    elif KIND.NAME == "hardswish":
        z = tl.where(z < -3, 0, tl.where(z > 3, z, z * (z + 3) * (1 / 6)))
    elif KIND.NAME == "leaky_relu":
        z = tl.where(z > 0, z, z * KIND.ALPHA)
    elif KIND.NAME == "power":
        z = _power(KIND.ALPHA + KIND.BETA * z, KIND.GAMMA)
    elif KIND.NAME == "relu":
        z = tl.where(z < 0, 0, z)
    elif KIND.NAME == "sigmoid":
        z = _sigmoid(z)
    elif KIND.NAME == "silu":
        z = z * fast_sigmoid(z)
    elif KIND.NAME == "softplus":
        steep = z * KIND.ALPHA
        small = tl.exp(-tl.abs(steep))
        near_one = 1 + small  # the last term gives back what this rounds away
        soft = tl.where(steep > 0, steep, 0) + (tl.log(near_one) + (small - (near_one - 1)) / near_one)
        z = tl.where(steep > KIND.BETA, z, soft * (1 / KIND.ALPHA))
    elif KIND.NAME == "tanh":
        z = KIND.BETA * exact_tanh(KIND.ALPHA * z)
    return z


@jit
def activation_gradient(z: tl.tensor, g: tl.tensor, KIND: ActivationKind) -> tl.tensor:
    """`g` times the slope at `z`."""
    if KIND.NAME == "abs":
        g = tl.where(z > 0, g, tl.where(z < 0, -g, 0))
    elif KIND.NAME == "clamp":
        g = tl.where((z <= _bound(KIND.ALPHA, z)) | (z >= _bound(KIND.BETA, z)), 0, g)
    elif KIND.NAME == "elu":
        g = tl.where(z > 0, g, g * KIND.ALPHA * tl.exp(z))
    elif KIND.NAME == "gelu":
        g = g * (_normal_cdf(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327)
    elif KIND.NAME == "gelu_tanh":
        near = tl.where(z < -30, -30, tl.where(z > 30, 30, z))  # avoids infinity times zero
        cdf = _tanh_cdf(near)
        g = g * cdf * (1 + (1 - cdf) * near * (1.5957691216057308 + 0.21406444881780073 * near * near))
    elif KIND.NAME == "hardswish":
        g = tl.where(z <= -3, 0, tl.where(z >= 3, g, g * (z * (1 / 3) + 0.5)))
    elif KIND.NAME == "leaky_relu":
        g = tl.where(z > 0, g, g * KIND.ALPHA)
    elif KIND.NAME == "power":
        g = g * (KIND.BETA * KIND.GAMMA) * _power(KIND.ALPHA + KIND.BETA * z, KIND.GAMMA - 1)
    elif KIND.NAME == "relu":
        g = tl.where(z <= 0, 0, g)
    elif KIND.NAME == "sigmoid":
        sigmoid = _sigmoid(-tl.abs(z))
        g = g * sigmoid * (1 - sigmoid)
    elif KIND.NAME == "silu":
        sigmoid = fast_sigmoid(z)
        g = g * sigmoid * (1 + z * (1 - sigmoid))
    elif KIND.NAME == "softplus":
        g = tl.where(z * KIND.ALPHA > KIND.BETA, g, g * _sigmoid(z * KIND.ALPHA))
    elif KIND.NAME == "tanh":
        value = exact_tanh(KIND.ALPHA * z)
        g = g * (KIND.ALPHA * KIND.BETA) * (1 - value * value)
    return g
