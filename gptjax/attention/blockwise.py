"""Attention tile by tile with an online softmax, in linear memory. Dao et al. 2022, arXiv:2205.14135.

The backward pass recomputes each tile and differentiates the logit function on it, so any parameter
or feature that the function uses gets its gradient.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from gptjax.attention.exponential import exp_as
from gptjax.attention.tiles import LogitFunction, Side, batch_logits
from gptjax.precision import matmul

_TILES_FOR_A_FIXED_PEAK = 16  # of keys; fewer do not repay compiling a second loop


class TileSize(NamedTuple):
    queries: int
    keys: int


def _cut(x: Array, axis: int, tile: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(x, tile * size, size, axis, allow_negative_indices=False)


def _cut_side(side: Side, tile: Array, size: int) -> Side:
    return side.map_tokens(lambda x, axis: _cut(x, axis, tile, size))


def _paste(whole: Array, part: Array, axis: int, tile: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(whole, part, tile * part.shape[axis], axis, allow_negative_indices=False)


def _visits(needed: Bool[Array, "query_tiles key_tiles"]) -> tuple[Array, Array]:
    """For each tile of queries: the tiles of keys with the needed ones first, latest first, and how many those are."""
    return jnp.argsort(needed, axis=1, stable=True)[:, ::-1], needed.sum(axis=1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def blockwise_attention(
    function: LogitFunction,
    size: TileSize,
    needed: Bool[Array, "query_tiles key_tiles"],
    params: PyTree,
    heads: Int[Array, "N G"],
    queries: Side,
    keys: Side,
    values: Float[Array, "B N K D"],
) -> Float[Array, "B N G Q D"]:
    """Lengths are whole numbers of tiles, and only the `needed` tiles are visited."""
    return _forward(function, size, needed, params, heads, queries, keys, values)[0]


class _Softmax(NamedTuple):
    """Sums over the keys so far, with the weights exp(logit - peak)."""

    peak: Float[Array, "B N G Q 1"]
    total: Float[Array, "B N G Q 1"]
    output: Float[Array, "B N G Q D"]

    @classmethod
    def empty(cls, rows: tuple[int, ...], head_size: int) -> "_Softmax":
        # A total of 1 at the lowest peak vanishes with the first key, and spares an empty row 0 / 0.
        return cls(jnp.full((*rows, 1), -1e38), jnp.ones((*rows, 1)), jnp.zeros((*rows, head_size)))

    def raise_peak(self, logits: Float[Array, "B N G Q K"]) -> "_Softmax":
        peak = jnp.maximum(self.peak, logits.max(axis=-1, keepdims=True))
        shrink = jnp.exp(self.peak - peak)
        return _Softmax(peak, self.total * shrink, self.output * shrink)

    def add(self, logits: Float[Array, "B N G Q K"], values: Float[Array, "B N K D"]) -> "_Softmax":
        weights = exp_as(logits - self.peak, values.dtype.name)
        total = self.total + weights.sum(axis=-1, keepdims=True, dtype=jnp.float32)
        return _Softmax(self.peak, total, self.output + matmul("bngqk,bnkd->bngqd", weights, values, values.dtype.name))

    def overflowed(self) -> Bool[Array, ""]:
        return ~((self.total < 2.0**120) & jnp.isfinite(self.output)).all()


def _forward(
    function: LogitFunction,
    size: TileSize,
    needed: Array,
    params: PyTree,
    heads: Array,
    queries: Side,
    keys: Side,
    values: Array,
) -> tuple[Array, tuple]:
    key_tiles, counts = _visits(needed)
    batch, head_size = len(values), values.shape[-1]

    def attend_queries(i: Array, results: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (outputs, log_totals, overflows), query_tile = results, _cut_side(queries, i, size.queries)
        empty = _Softmax.empty((batch, *heads.shape, size.queries), head_size)

        def add_keys(raises_peak: bool, visit: Array, softmax: _Softmax) -> _Softmax:
            j = key_tiles[i, visit]
            logits = batch_logits(function, params, heads, query_tile, _cut_side(keys, j, size.keys))
            return (softmax.raise_peak(logits) if raises_peak else softmax).add(logits, _cut(values, 2, j, size.keys))

        if needed.shape[1] < _TILES_FOR_A_FIXED_PEAK:
            softmax = lax.fori_loop(0, counts[i], functools.partial(add_keys, True), empty)
        else:
            # The peak only keeps exp in range, so the nearest tiles' will do unless a later logit is 80 above it.
            # Then the work is done again in full, as it is from the start where that has often happened.
            def attempt(last: tuple[Array, _Softmax]) -> tuple[Array, _Softmax]:
                raising = jnp.where((last[0] > 0) | (4 * overflows > i), counts[i], jnp.minimum(counts[i], 2))
                softmax = lax.fori_loop(0, raising, functools.partial(add_keys, True), empty)
                return last[0] + 1, lax.fori_loop(raising, counts[i], functools.partial(add_keys, False), softmax)

            attempts, softmax = lax.while_loop(
                lambda last: (last[0] == 0) | ((last[0] == 1) & last[1].overflowed()), attempt, (jnp.int32(0), empty)
            )
            overflows += attempts - 1
        peak, total, output = softmax
        return _paste(outputs, output / total, 3, i), _paste(log_totals, peak + jnp.log(total), 3, i), overflows

    rows = (batch, *heads.shape, queries.length)
    start = jnp.zeros((*rows, head_size)), jnp.zeros((*rows, 1)), jnp.int32(0)
    output, log_total, _ = lax.fori_loop(0, len(needed), attend_queries, start)
    return output, (needed, params, heads, queries, keys, values, output, log_total)


def _backward(function: LogitFunction, size: TileSize, saved: tuple, output_grad: Array) -> tuple:
    needed, params, heads, queries, keys, values, output, log_total = saved
    key_tiles, counts = _visits(needed)
    dtype = values.dtype.name
    mean_weight_grad = (output * output_grad).sum(axis=-1, keepdims=True)

    def from_queries(i: Array, grads: tuple) -> tuple:
        params_grad, queries_grad, keys_grad, values_grad = grads
        query_tile = _cut_side(queries, i, size.queries)
        tile_log_total, tile_mean, tile_grad = (
            _cut(x, 3, i, size.queries) for x in (log_total, mean_weight_grad, output_grad)
        )

        def from_keys(visit: Array, grads: tuple) -> tuple:
            (params_grad, query_tile_grad, keys_grad, values_grad), j = grads, key_tiles[i, visit]

            def accumulate(whole: Array, part: Array, axis: int) -> Array:
                return _paste(whole, _cut(whole, axis, j, size.keys) + part, axis, j)

            logits, pull_back = jax.vjp(
                lambda p, q, k: batch_logits(function, p, heads, q, k),
                *(params, query_tile, _cut_side(keys, j, size.keys)),
            )
            weights = exp_as(logits - tile_log_total, dtype)
            weights_grad = matmul("bngqd,bnkd->bngqk", tile_grad, _cut(values, 2, j, size.keys), dtype)
            to_params, to_queries, to_keys = _floats(pull_back(weights * (weights_grad - tile_mean)))
            return (
                jax.tree.map(jnp.add, params_grad, to_params),
                jax.tree.map(jnp.add, query_tile_grad, to_queries),
                keys_grad.map_tokens(accumulate, to_keys),
                accumulate(values_grad, matmul("bngqk,bngqd->bnkd", weights, tile_grad, dtype), 2),
            )

        start = params_grad, _zeros(query_tile), keys_grad, values_grad
        params_grad, query_tile_grad, keys_grad, values_grad = lax.fori_loop(0, counts[i], from_keys, start)
        queries_grad = queries_grad.map_tokens(lambda x, part, axis: _paste(x, part, axis, i), query_tile_grad)
        return params_grad, queries_grad, keys_grad, values_grad

    inputs = params, queries, keys, values
    grads = lax.fori_loop(0, len(needed), from_queries, _zeros(inputs))
    params_grad, *rest = jax.tree.map(lambda grad, x: grad.astype(x.dtype), grads, _floats(inputs))
    return None, params_grad, None, *rest


def _floats(tree: PyTree) -> PyTree:
    """Integers, such as positions, have no gradient."""
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else None, tree)


def _zeros(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), _floats(tree))


blockwise_attention.defvjp(_forward, _backward)
