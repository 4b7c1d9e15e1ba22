"""Letting schemes mix each token with the few before it, within its document and across calls."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gptjax.kernels.base import pick
from gptjax.model.cache import LayerCache
from gptjax.position.base import NEVER, Params, Site, Tokens
from gptjax.position.combined import LayerPosition


class Mixer:
    """For one call of one block. It collects the tails: the last unmixed tokens, which the next call will need."""

    def __init__(
        self, position: LayerPosition, params: tuple[Params, ...], tokens: Tokens, cache: LayerCache | None
    ) -> None:
        self.schemes, self.params, self.tokens, self.cache = position.schemes, params, tokens, cache
        self.tails = dict(cache.tails) if cache else {}

    def __call__(self, site: Site, values: Float[Array, "B T ..."], x: Float[Array, "B T W"]) -> Array:
        for number in range(len(self.schemes)):
            values = self._mix(number, site, values, x)
        return values

    def keep(self, picks: Int[Array, "B Q"]) -> None:
        """From here on, only these tokens come, as a sequence of their own."""
        kept = jax.tree.map(lambda x: pick(x, picks), self.tokens)
        self.tokens = kept._replace(order=jnp.where(picks < self.tokens.order.shape[1], kept.order, NEVER))

    def features(self, features: tuple, x: Float[Array, "B T W"]) -> tuple:
        """Each scheme mixes only its own."""
        return tuple(self._mix(number, "features", own, x) for number, own in enumerate(features))

    def _mix(self, number: int, site: Site, values: Array, x: Array) -> Array:
        if not (reach := self.schemes[number].mixing_sites().get(site)):
            return values
        (rows, _, *shape), behind = values.shape, reach - 1
        tail = self.tails[number, site] if self.cache else jnp.zeros((rows, behind, *shape))
        joined = jnp.concatenate([tail, values], axis=1)
        if self.cache:
            real = jnp.broadcast_to(self.cache.is_real(self.tokens).sum(axis=1), rows)
            self.tails[number, site] = jax.vmap(lambda x, n: jax.lax.dynamic_slice_in_dim(x, n, behind))(joined, real)
        index = jnp.expand_dims(self.tokens.index, range(2, values.ndim))
        earlier = (jnp.where(index >= lag, joined[:, behind - lag : -lag], 0) for lag in range(1, reach))
        mix = functools.partial(self.schemes[number].mix_nearby, self.params[number], site)
        return jax.vmap(mix)([values, *earlier], x)
