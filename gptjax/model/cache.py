"""The KV cache: an explicit argument and result of the transformer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gptjax.attention.tiles import Side
from gptjax.model.architecture import Architecture
from gptjax.position.base import Params, Span, Tokens
from gptjax.position.combined import Context

NEVER = 2**31 - 1  # the order of an empty slot: in the future of every query


class LayerCache(NamedTuple):
    """Token n lies in slot n. Under a window, the slots after the sinks are a ring."""

    keys: Side
    values: Float[Array, "B N C D"]
    stop: Int[Array, "B"]  # tokens from this order on are padding, and are not stored

    def _is_ring(self, span: Span | None) -> bool:
        return span is not None and self.keys.length == span.size + span.sinks

    def _slot(self, order: Int[Array, "B T"], span: Span | None) -> Int[Array, "B T"]:
        if span is None or not self._is_ring(span):
            return order
        return jnp.where(order < span.sinks, order, span.sinks + (order - span.sinks) % span.size)

    def latest_features(self, tokens: Tokens, span: Span | None) -> tuple:
        """The features of the token before `tokens`; zero in an empty cache."""
        slot = self._slot(jnp.maximum(tokens.order[:, 0] - 1, 0), span)
        return jax.tree.map(lambda x: x[jnp.arange(len(x)), slot], self.keys.context.features)

    def extend(self, keys: Side, values: Array, span: Span | None) -> tuple[Side, Array, "LayerCache"]:
        """The keys and values that the new tokens attend to, and the cache with those tokens in it."""
        batch = len(values)
        keys = keys.map_tokens(lambda x, _: jnp.broadcast_to(x, (batch, *x.shape[1:])))
        order = keys.context.tokens.order
        stop = jnp.minimum(self.stop[:, None], order[:, -1:] + 1)
        stored = order < stop
        if span and self._is_ring(span):
            stored &= (order < span.sinks) | (order >= stop - span.size)
        slot = jnp.where(stored, self._slot(order, span), self.keys.length)  # past the end: dropped

        def write(old: Array, new: Array, axis: int) -> Array:
            def write_row(old: Array, new: Array, slot: Array) -> Array:
                return old.at[(slice(None),) * (axis - 1) + (slot,)].set(new, mode="drop")

            return jax.vmap(write_row)(old, new, slot)

        cache = LayerCache(self.keys.map_tokens(write, keys), write(self.values, values, 2), self.stop)
        cache = jax.lax.optimization_barrier(cache)  # or XLA writes twice, once for each use, and copies the cache
        if not self._is_ring(span) or keys.length == 1:
            return cache.keys, cache.values, cache
        # Several new tokens overwrite slots that the first of them still needs.
        keys = self.keys.map_tokens(lambda old, new, axis: jnp.concatenate([old, new], axis), keys)
        return keys, jnp.concatenate([self.values, values], axis=2), cache


Cache = tuple[LayerCache, ...]


def cache_slots(architecture: Architecture, layer: int, capacity: int) -> int:
    span = architecture.position.layer(layer).span
    return min(capacity, span.size + span.sinks) if span else capacity


def empty_cache(architecture: Architecture, params: Params, batch: int, capacity: int, dtype: str) -> Cache:
    """Room for `capacity` tokens in each row. `params` are the position parameters."""

    def empty_layer(layer: int) -> LayerCache:
        slots = cache_slots(architecture, layer, capacity)
        features = jax.eval_shape(
            architecture.position.layer(layer).features,
            architecture.position.layer_params(params, layer),
            jax.ShapeDtypeStruct((slots, architecture.config.width), jnp.float32),
            Tokens(*[jax.ShapeDtypeStruct((slots,), jnp.int32)] * 4),  # type: ignore[arg-type]
            None,
        )
        context = Context(
            Tokens(*(jnp.full((batch, slots), value, jnp.int32) for value in (0, NEVER, NEVER, 0))),
            jax.tree.map(lambda x: jnp.zeros((batch, *x.shape), x.dtype), features),
        )
        shape = (batch, architecture.kv_heads, slots, architecture.head_size)
        return LayerCache(
            Side(jnp.zeros(shape, dtype), context), jnp.zeros(shape, dtype), jnp.full(batch, NEVER, jnp.int32)
        )

    return tuple(empty_layer(layer) for layer in range(architecture.config.layers))


def stop_at(cache: Cache, lengths: Int[Array, "B"]) -> Cache:
    """Treat each row's tokens from `lengths` on as padding."""
    return tuple(layer._replace(stop=lengths) for layer in cache)
