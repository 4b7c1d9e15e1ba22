"""Causal self-attention: project, let the position schemes act, call a kernel, and project back."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gptjax.kernels.base import Kernel, Keys, Queries, in_order, map_rows, map_tokens, pick
from gptjax.kernels.dense import Dense
from gptjax.kernels.recurrence import Recurrence
from gptjax.model.cache import LayerCache
from gptjax.model.layers import Layer, Linear, Norm
from gptjax.model.mixing import Mixer
from gptjax.position.base import Params, Tokens
from gptjax.position.combined import Context, LayerPosition


class Attention(Layer):
    kernel: Kernel = Dense()
    layer: int = 0

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B T W"],
        tokens: Tokens,
        params: tuple[Params, ...],
        cache: LayerCache | None,
        mix: Mixer,
        picks: Int[Array, "B Q"] | None = None,
    ) -> tuple[Float[Array, "B T W"], LayerCache | None]:
        """`params` has the parameters of each of this layer's position schemes. `picks` are the only queries."""
        architecture, config = self.architecture, self.architecture.config
        position, linear = architecture.position.layer(self.layer), functools.partial(Linear, architecture, self.dtype)
        (batch, length, width), heads, kv_heads = x.shape, config.heads, architecture.kv_heads

        x = mix("attention_input", x, x)
        qkv = linear(size=architecture.qkv_width, bias="qkv" in config.biases, name="qkv")(x)
        q, k, v = jnp.split(qkv.reshape(batch, length, -1, architecture.head_size), [heads, heads + kv_heads], axis=2)
        q, k, v = mix("queries", q, x), mix("keys", k, x), mix("values", v, x)
        if config.qk_norm and not position.is_recurrent:
            q = Norm(architecture, always_rms=True, name="query_norm")(q)
            k = Norm(architecture, always_rms=True, name="key_norm")(k)
        q, k = mix("normalised_queries", q, x), mix("normalised_keys", k, x)

        if position.is_recurrent:
            output, cache = self._recur(position, params, (q, k, v, x), tokens, cache)
        else:
            # A scheme's hooks see one sequence, so `map_rows` maps them over the batch.
            previous = cache and cache.latest_features(tokens, position.span)
            features = mix.features(map_rows(functools.partial(position.features, params), x, tokens, previous), x)
            context, own_picks = Context(tokens, features), None if position.span else picks
            output, cache = self._attend(position, params, q, k, v, context, cache, own_picks)
        if picks is not None and (position.span or position.is_recurrent):  # their time is linear anyway
            output = pick(output, picks)
        output = jax.lax.collapse(output, 2, 4)
        return linear(size=width, bias="out" in config.biases, is_output=True, name="out")(output), cache

    @nn.nowrap
    def _attend(
        self,
        position: LayerPosition,
        params: tuple[Params, ...],
        q: Float[Array, "B T H D"],
        k: Float[Array, "B T N D"],
        v: Float[Array, "B T N D"],
        context: Context,
        cache: LayerCache | None,
        picks: Int[Array, "B Q"] | None,
    ) -> tuple[Float[Array, "B T H D"], LayerCache | None]:
        def by_group(q: Float[Array, "B T H D"], dtype: str = self.dtype) -> Float[Array, "B N G T D"]:
            return q.astype(dtype).swapaxes(1, 2).reshape(len(q), k.shape[2], -1, q.shape[1], q.shape[3])

        place, for_sinks = functools.partial(apply_schemes, position, params), None
        if position.moves_sinks:
            for_sinks = by_group(map_rows(place, q, k, position.as_sinks_see(context.tokens))[0])
        q, k = map_rows(place, q, k, context.tokens)
        keys = Keys(k.astype(self.dtype).swapaxes(1, 2), context, v.astype(self.dtype).swapaxes(1, 2))
        queries = Queries(by_group(q), context, for_sinks, keys.vectors)
        if position.carries:
            queries = queries._replace(
                carry=by_group(jax.vmap(lambda q: position.start_carry(params, q))(q), "float32")
            )
        if position.uses("normalise_output"):
            queries = queries._replace(own_values=keys.values)
        if picks is not None:
            queries = map_tokens(lambda x, axis: pick(x, picks, axis), queries)
        if cache:
            keys, cache = cache.extend(keys, position.span)
            keys = in_order(keys) if position.carries and position.span else keys
        return jax.lax.collapse(self.kernel(position, params, queries, keys), 1, 3).swapaxes(1, 2), cache

    @nn.nowrap
    def _recur(
        self,
        position: LayerPosition,
        params: tuple[Params, ...],
        inputs: tuple[Array, ...],
        tokens: Tokens,
        cache: LayerCache | None,
    ) -> tuple[Float[Array, "B T H D"], LayerCache | None]:
        state = cache.state if cache else self.architecture.position.empty_state(self.layer, len(inputs[0]))
        is_real = cache.is_real(tokens) if cache else jnp.ones(tokens.order.shape, bool)
        assert state is not None
        recurrence = Recurrence(self.kernel.chunk_size(), self.dtype)
        output, state = recurrence(position, params, state, inputs, tokens, is_real)
        return output, cache and cache._replace(state=state)


def apply_schemes(
    position: LayerPosition,
    params: tuple[Params, ...],
    q: Float[Array, "T H D"],
    k: Float[Array, "T N D"],
    tokens: Tokens,
) -> tuple[Float[Array, "T H D"], Float[Array, "T N D"]]:
    """Queries and keys as the schemes transform them. The queries are also scaled, by 1/√D and by each scheme."""
    scale: Array | float = q.shape[-1] ** -0.5
    for scheme, own in zip(position.schemes, params, strict=True):
        q, k = scheme.transform(own, q, k, tokens)
        scale = scale * scheme.scale(own, tokens)
    return q * jnp.asarray(scale)[..., None], k
