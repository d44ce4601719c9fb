"""Activations inside kernels. `KIND` is a tuple of the name and its numbers, compiled in. NaN passes through all."""

from __future__ import annotations

from solvent.activations.spec import Activation
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed


def kind(activation: Activation | None) -> tuple[Fixed, ...]:
    activation = activation or Activation("none")
    return Fixed(activation.name), *map(Fixed, (activation.alpha, activation.beta, activation.gamma))


@jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-z))


@jit
def _expm1(z: tl.tensor) -> tl.tensor:
    """For z up to 0. Near 0, exp(z) - 1 would lose its digits."""
    series = z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120)))))
    return tl.where(z > (-0.004 if z.dtype == tl.float64 else -0.1), series, tl.exp(z) - 1)


@jit
def _tanh(z: tl.tensor) -> tl.tensor:
    change = _expm1(-2 * tl.abs(z))
    return tl.where(z < 0, change, -change) / (change + 2)


@jit
def _normal_cdf(z: tl.tensor) -> tl.tensor:
    """In fp32, by a minimax fit of the tail's logarithm. It is within 7e-8, and takes half the instructions of erf."""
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
    """What the tanh form of GELU puts in place of `_normal_cdf`."""
    return _sigmoid(z * (1.5957691216057308 + 0.07135481627260025 * z * z))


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
def activate(z: tl.tensor, KIND: tl.tuple) -> tl.tensor:
    if KIND[0] == "abs":
        z = tl.abs(z)
    elif KIND[0] == "clamp":
        low, high = tl.full((), KIND[1], z.dtype), tl.full((), KIND[2], z.dtype)
        z = tl.where(z < low, low, tl.where(z > high, high, z))
    elif KIND[0] == "elu":
        z = tl.where(z > 0, z, KIND[1] * _expm1(z))
    elif KIND[0] == "gelu":
        z = z * _normal_cdf(z)
    elif KIND[0] == "gelu_tanh":
        z = z * _tanh_cdf(z)
    elif KIND[0] == "hardswish":
        z = tl.where(z < -3, 0, tl.where(z > 3, z, z * (z + 3) * (1 / 6)))
    elif KIND[0] == "leaky_relu":
        z = tl.where(z > 0, z, z * KIND[1])
    elif KIND[0] == "power":
        z = _power(KIND[1] + KIND[2] * z, KIND[3])
    elif KIND[0] == "relu":
        z = tl.where(z < 0, 0, z)
    elif KIND[0] == "sigmoid":
        z = _sigmoid(z)
    elif KIND[0] == "silu":
        z = z * _sigmoid(z)
    elif KIND[0] == "softplus":
        steep = z * KIND[1]
        small = tl.exp(-tl.abs(steep))
        near_one = 1 + small  # the last term gives back what this rounds away
        soft = tl.where(steep > 0, steep, 0) + (tl.log(near_one) + (small - (near_one - 1)) / near_one)
        z = tl.where(steep > KIND[2], z, soft * (1 / KIND[1]))
    elif KIND[0] == "tanh":
        z = KIND[2] * _tanh(KIND[1] * z)
    return z


@jit
def activation_gradient(z: tl.tensor, g: tl.tensor, KIND: tl.tuple) -> tl.tensor:
    """`g` times the slope at `z`."""
    if KIND[0] == "abs":
        g = tl.where(z > 0, g, tl.where(z < 0, -g, 0))
    elif KIND[0] == "clamp":
        g = tl.where((z <= tl.full((), KIND[1], z.dtype)) | (z >= tl.full((), KIND[2], z.dtype)), 0, g)
    elif KIND[0] == "elu":
        g = tl.where(z > 0, g, g * KIND[1] * tl.exp(z))
    elif KIND[0] == "gelu":
        g = g * (_normal_cdf(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327)
    elif KIND[0] == "gelu_tanh":
        near = tl.where(z < -30, -30, tl.where(z > 30, 30, z))  # or an overflow would meet a zero
        cdf = _tanh_cdf(near)
        g = g * cdf * (1 + (1 - cdf) * near * (1.5957691216057308 + 0.21406444881780073 * near * near))
    elif KIND[0] == "hardswish":
        g = tl.where(z <= -3, 0, tl.where(z >= 3, g, g * (z * (1 / 3) + 0.5)))
    elif KIND[0] == "leaky_relu":
        g = tl.where(z > 0, g, g * KIND[1])
    elif KIND[0] == "power":
        g = g * (KIND[2] * KIND[3]) * _power(KIND[1] + KIND[2] * z, KIND[3] - 1)
    elif KIND[0] == "relu":
        g = tl.where(z <= 0, 0, g)
    elif KIND[0] == "sigmoid":
        cdf = _sigmoid(-tl.abs(z))
        g = g * cdf * (1 - cdf)
    elif KIND[0] == "silu":
        cdf = _sigmoid(z)
        g = g * cdf * (1 + z * (1 - cdf))
    elif KIND[0] == "softplus":
        g = tl.where(z * KIND[1] > KIND[2], g, g * _sigmoid(z * KIND[1]))
    elif KIND[0] == "tanh":
        value = _tanh(KIND[1] * z)
        g = g * (KIND[1] * KIND[2]) * (1 - value * value)
    return g
