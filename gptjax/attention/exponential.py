"""The softmax's exponential, rounded to the dtype in which its result is multiplied."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# 2^f ≈ 1 + f - f(1 - f)(A + Bf) on [0, 1], by least squares. The error is a thirtieth of bfloat16's own.
_A, _B = 0.30450, 0.07823
_EXPONENT_BIAS, _MANTISSA_STEPS = 127, 128


def exp_as(x: Float[Array, "*shape"], dtype: str) -> Float[Array, "*shape"]:
    """Not differentiable. In bfloat16 on a CPU, NaN gives infinity."""
    if dtype != "bfloat16" or jax.default_backend() != "cpu":
        return jnp.exp(x).astype(dtype)
    # A CPU spends longer on a float32 exp and its cast than on a product of the tile, so the bits are
    # written directly: those of 2^(n + f) are the integer 128·(127 + n + (2^f - 1)). Schraudolph 1999.
    power = x * np.float32(np.log2(np.e))
    power = jnp.where(power < _EXPONENT_BIAS + 1, power, _EXPONENT_BIAS + 1)
    power = jnp.where(power > -_EXPONENT_BIAS, power, -_EXPONENT_BIAS)
    f = power - jnp.floor(power)
    steps = _MANTISSA_STEPS * (power - f * (1 - f) * (_A + _B * f))
    # Adding 2^23 rounds to an integer, and leaves it in the low bits.
    bits = jax.lax.bitcast_convert_type(steps + np.float32(2**23 + _MANTISSA_STEPS * _EXPONENT_BIAS), jnp.uint32)
    result = jax.lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)
    return jax.lax.optimization_barrier(result)  # or XLA computes it again for each use
