"""The reference: all logits at once, in memory that grows with the square of the length."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from gptjax.attention.tiles import LogitFunction, Side, batch_logits
from gptjax.precision import matmul


def dense_attention(
    function: LogitFunction,
    params: PyTree,
    heads: Int[Array, "N G"],
    queries: Side,
    keys: Side,
    values: Float[Array, "B N K D"],
) -> Float[Array, "B N G Q D"]:
    logits = batch_logits(function, params, heads, queries, keys)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits).max(axis=-1, keepdims=True))

    # Head by head, so that `matmul` can see when there is just one row.
    def gather(weights: Float[Array, "G Q K"], values: Float[Array, "K D"]) -> Float[Array, "G Q D"]:
        rows = weights.reshape(-1, len(values))
        return matmul("qk,kd->qd", rows, values, values.dtype.name).reshape(*weights.shape[:2], -1)

    # The softmax's division comes after the product, where there are fewer numbers to divide.
    return jax.vmap(jax.vmap(gather))(weights, values) / weights.sum(axis=-1, keepdims=True)
