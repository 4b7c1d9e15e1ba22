"""Attention as defined: all logits at once, in memory that grows with the square of the length."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gptjax.devices.device import Device
from gptjax.devices.precision import matmul
from gptjax.kernels.base import Kernel, Keys, Queries, Workload, map_rows
from gptjax.position.base import Params
from gptjax.position.combined import Context, LayerPosition

MASKED = -1e30  # finite, so that a row of padding gives no NaN


class Dense(Kernel):
    name = "dense"

    def __call__(
        self, position: LayerPosition, params: tuple[Params, ...], queries: Queries, keys: Keys
    ) -> Float[Array, "B N G Q D"]:
        heads = jnp.arange(position.heads).reshape(queries.vectors.shape[1:3])
        logits, _ = attention_logits(position, params, heads, queries, keys)
        peak = jax.lax.stop_gradient(logits).max(axis=-1, keepdims=True)
        weights = jnp.exp(logits - peak)

        def weighted_sum(weights: Float[Array, "G Q K"], values: Float[Array, "K D"]) -> Float[Array, "G Q D"]:
            rows = weights.reshape(-1, len(values))
            return matmul("qk,kd->qd", rows, values, values.dtype.name).reshape(*weights.shape[:2], -1)

        # The softmax's division comes after the product, where there are fewer numbers to divide.
        total = weights.sum(axis=-1, keepdims=True)
        mean = jax.vmap(jax.vmap(weighted_sum))(weights, keys.values) / total
        return normalised(position, params, queries, mean, peak + jnp.log(total))

    @classmethod
    def is_efficient(cls, position: LayerPosition, workload: Workload, device: Device) -> bool:
        if workload.keys > (position.best_tile_keys or workload.keys):
            return False
        if workload.queries == 1:  # as in decoding: only a row of logits, however long the context
            return True
        is_small = workload.queries * workload.keys <= device.dense_length**2
        # A chunk of queries would spend much of its time on a cache's empty slots, which tiles skip.
        return is_small and (workload.queries <= 32 or workload.keys <= device.dense_length)

    def scratch_bytes(self, position: LayerPosition, workload: Workload, rows: int) -> tuple[int, int]:
        logits = rows * position.heads * workload.queries * workload.keys
        return 8 * logits, 6 * logits


def attention_logits(
    position: LayerPosition, params: tuple[Params, ...], heads: Int[Array, "N G"], queries: Queries, keys: Keys
) -> tuple[Float[Array, "B N G Q K"], Float[Array, "B N G Q E"] | None]:
    """The logits of every row and head, and any carry. The G query heads of a group share one head of keys."""

    def of_row(queries: Queries, keys: Keys) -> tuple:
        def of_head(head: Array, q: Array, q_for_sinks: Array | None, carry: Array | None, k: Array) -> tuple:
            if carry is not None:
                return carried_scores(position, params, head, carry, q, k, queries.context, keys.context)
            return masked_scores(position, params, head, q, q_for_sinks, k, queries.context, keys.context), None

        of_heads = jax.vmap(jax.vmap(of_head, (0, 0, 0, 0, None)))
        return of_heads(heads, queries.vectors, queries.for_sinks, queries.carry, keys.vectors)

    with jax.default_matmul_precision("highest"):  # for products inside a scheme
        return map_rows(of_row, queries, keys)


def masked_scores(
    position: LayerPosition,
    params: tuple[Params, ...],
    head: Int[Array, ""],
    q: Float[Array, "Q D"],
    q_for_sinks: Float[Array, "Q D"] | None,
    k: Float[Array, "K D"],
    query: Context,
    key: Context,
) -> Float[Array, "Q K"]:
    """q · k plus the schemes' biases, and MASKED where a key is hidden. q is already divided by √D."""

    def unmasked(q: Array, query: Context) -> Array:
        schemes = position.with_tiles(params, head, query, key, k.dtype.name)
        replaced = [scheme.scores(own, q, k, tile) for scheme, own, tile in schemes if scheme.replaces_scores()]
        scores = jnp.asarray(replaced[0]) if replaced else matmul("qd,kd->qk", q, k, k.dtype.name)
        return scores + position.bias(params, head, query, key)

    logits = unmasked(q, query)
    if position.span and q_for_sinks is not None:
        still = query._replace(tokens=position.as_sinks_see(query.tokens))
        logits = jnp.where(key.tokens.index < position.span.sinks, unmasked(q_for_sinks, still), logits)
    return jnp.where(visible_keys(position, params, head, query, key), logits, MASKED)


def visible_keys(
    position: LayerPosition, params: tuple[Params, ...], head: Int[Array, ""], query: Context, key: Context
) -> Bool[Array, "Q K"]:
    lag = query.tokens.order[:, None] - key.tokens.order[None, :]
    visible = lag >= 0  # the causal mask
    visible &= lag <= query.tokens.index[:, None]  # in a row of several documents, the query's own
    if span := position.span:
        visible &= (lag < span.size) | (key.tokens.index < span.sinks)
    for scheme, own, tile in position.with_tiles(params, head, query, key):
        visible &= scheme.visible(own, tile)
    return visible


def carried_scores(
    position: LayerPosition,
    params: tuple[Params, ...],
    head: Int[Array, ""],
    carry: Float[Array, "Q E"],
    q: Float[Array, "Q D"],
    k: Float[Array, "K D"],
    query: Context,
    key: Context,
) -> tuple[Float[Array, "Q K"], Float[Array, "Q E"]]:
    """As `masked_scores`, under a scheme whose logits depend on the keys that lie nearer to the query."""
    visible = visible_keys(position, params, head, query, key)
    bias = jnp.where(visible, position.bias(params, head, query, key), jnp.float32(MASKED))
    schemes = position.with_tiles(params, head, query, key, k.dtype.name)
    scheme, own, tile = next(each for each in schemes if each[0].overrides("carried_logits"))
    logits, carry = scheme.carried_logits(own, carry, q, k, bias, tile)
    return jnp.where(visible, logits, MASKED), carry


def normalised(
    position: LayerPosition,
    params: tuple[Params, ...],
    queries: Queries,
    mean: Float[Array, "B N G Q D"],
    log_total: Float[Array, "B N G Q 1"],
) -> Float[Array, "B N G Q D"]:
    """The softmax's output, unless a scheme has a normaliser of its own."""
    if queries.own_values is None:
        return mean
    arrays = mean, log_total, jnp.broadcast_to(queries.own_values[:, :, None].astype(mean.dtype), mean.shape)
    by_token = (jax.lax.collapse(x, 1, 3).swapaxes(1, 2) for x in arrays)
    return jax.vmap(position.the_one("normalise_output", params))(*by_token).swapaxes(1, 2).reshape(mean.shape)
