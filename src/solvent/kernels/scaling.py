"""Keeps the norms' kernels in range when the data's squares are not.

A sum that comes out infinite or NaN is redone on data times a small power of two, which loses no digits. That happens
in a branch which a whole program takes or skips. A sum of squares that still does not fit its type is handed on
scaled, with a minus sign to say so.
"""

from __future__ import annotations

from solvent.runtime.language import jit, tl


@jit
def small(like: tl.tensor) -> tl.tensor:
    """The factor that scales data down. After it, 2^48 squares of the largest numbers add up without overflow."""
    return tl.cast(2.0**-600 if like.dtype == tl.float64 else 2.0**-90, like.dtype)


@jit
def large(like: tl.tensor) -> tl.tensor:
    return tl.cast(2.0**600 if like.dtype == tl.float64 else 2.0**90, like.dtype)


@jit
def is_finite(values: tl.tensor) -> tl.tensor:
    return tl.abs(values) < float("inf")


@jit
def any_overflow(sums: tl.tensor) -> tl.tensor:
    return tl.min(is_finite(sums).to(tl.int32)) == 0


@jit
def has_overflowed(x: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Whether any of the sums over `x` overflowed. fp16 data cannot cause that, so its kernels have no such branch."""
    return False if x.dtype.element_ty == tl.float16 else any_overflow(sums)


@jit
def plain_squares(squares: tl.tensor) -> tl.tensor:
    """The unscaled sum of squares, which is infinite if it was handed on scaled."""
    return tl.where(squares < 0, float("inf"), squares)


@jit
def scaled_squares(squares: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """The sum of squares that the scaled data would have."""
    return tl.where(squares < 0, -squares, squares * factor * factor)


@jit
def recovered_squares(plain: tl.tensor, scaled: tl.tensor) -> tl.tensor:
    """The sum of squares to hand on, from a first attempt and one on the scaled data."""
    again = scaled * large(scaled) * large(scaled)
    return tl.where(is_finite(plain), plain, tl.where(is_finite(again), again, -scaled))


@jit
def recovered(plain: tl.tuple, scaled: tl.tuple) -> tl.tuple:
    """The moments (high, low, squares) to hand on, from a first attempt and one on the scaled data."""
    high, low, squares = plain
    scaled_high, scaled_low, squares_scaled = scaled
    fits, factor = is_finite(squares), large(squares)
    high, low = tl.where(fits, high, scaled_high * factor), tl.where(fits, low, scaled_low * factor)
    return high, low, recovered_squares(squares, squares_scaled)


@jit
def inverse_deviation(
    squares: tl.tensor, count: tl.tensor, eps: tl.tensor, ZERO_IF_CONSTANT: tl.constexpr
) -> tl.tensor:
    """1 / sqrt(variance + eps). With ZERO_IF_CONSTANT, 1 / 0 is 0, as in batch norm."""
    factor = tl.where(squares < 0, small(squares), 1)
    variance = tl.abs(squares) / tl.cast(count, squares.dtype) + tl.full((), eps, squares.dtype) * factor * factor
    invstd = 1 / tl.sqrt(variance) * factor
    return tl.where(variance == 0, 0, invstd) if ZERO_IF_CONSTANT else invstd


@jit
def times_variance(weight: tl.tensor, squares: tl.tensor, count: tl.tensor) -> tl.tensor:
    """`weight * squares / count`, which may fit where the variance does not."""
    factor = tl.where(squares < 0, large(squares), 1)
    return tl.abs(squares) / tl.cast(count, squares.dtype) * weight * factor * factor


@jit
def half_distance(values: tl.tensor, centre: tl.tensor) -> tl.tensor:
    """Half of `values - centre` cannot overflow, and takes one instruction as the whole does."""
    return values * 0.5 - centre * 0.5


@jit
def gradient_factors(invstd: tl.tensor) -> tl.tuple:
    """The factor that keeps the sum of (x - mean) * dy in range for a row, and its inverse."""
    is_wide = invstd < tl.cast(2.0**-300 if invstd.dtype == tl.float64 else 2.0**-45, invstd.dtype)
    return tl.where(is_wide, small(invstd), 1), tl.where(is_wide, large(invstd), 1)


@jit
def signed_root(values: tl.tensor) -> tl.tensor:
    """The r with r * |r| = values, which stays in range where a factor of the size of 1 / x^2 would not."""
    root = tl.sqrt(tl.abs(values))
    return tl.where(values < 0, -root, root)
