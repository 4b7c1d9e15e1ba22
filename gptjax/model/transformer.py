"""The decoder-only transformer, from ids to loss. It serves training, scoring, decoding and every imported family.

Axes: B batch, T tokens, W width, V vocabulary, H heads, D head size, N key-value heads, G heads in a group,
Q queries, K keys. `Tokens` holds where each token stands, and `ids` which token it is.
"""

from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from gptjax.devices.precision import matmul
from gptjax.kernels.base import Kernel, map_rows, pick
from gptjax.kernels.dense import Dense
from gptjax.model.architecture import Architecture
from gptjax.model.attention import Attention
from gptjax.model.cache import Cache, LayerCache
from gptjax.model.layers import MLP, Layer, Norm, Weight, dropout
from gptjax.model.mixing import Mixer
from gptjax.position.base import Params, Tokens, sequential_tokens

Weights = dict[str, Any]


class Transformer(Layer):
    kernel: Kernel = Dense()  # of attention. `make_model` puts in one that picks the fastest for each call

    def __call__(self, ids: Int[Array, "B T"]) -> Float[Array, "B T V"]:
        """The logits of each next token. Dropout applies if `apply` is given `rngs={"dropout": key}`."""
        self.architecture.require_length(ids.shape[1])
        keys = jax.random.split(self.make_rng("dropout"), len(ids)) if self.has_rng("dropout") else None
        hidden, _ = self.hidden_states(ids, sequential_tokens(ids.shape[1]), dropout_keys=keys)
        head = head_matrix(cast(Weights, self.variables["params"]))
        return vocabulary_logits(head, hidden.reshape(ids.size, -1), self.dtype).reshape(*ids.shape, -1)

    @nn.compact
    def hidden_states(
        self,
        ids: Int[Array, "B T"],
        tokens: Tokens,
        cache: Cache = (),
        dropout_keys: PRNGKeyArray | None = None,
        picks: Int[Array, "B Q"] | None = None,
    ) -> tuple[Float[Array, "B T W"], Cache]:
        """All but the head. `tokens` says where each token stands; `cache` holds earlier tokens, if any.

        With `picks`, from `places_needed`, only those tokens are returned, and the last block skips the others.
        """
        architecture, config, position = self.architecture, self.architecture.config, self.architecture.position
        shape, is_gpt2 = (architecture.vocab_size, config.width), config.init == "gpt2"
        std = 0.02 if is_gpt2 or config.tie_head else config.width**-0.5
        embedding = self.weight("embedding", Weight(shape, std=std))
        if not config.tie_head:
            self.weight("head", Weight(shape, std=0.02 if is_gpt2 else 0.0, narrow=True))
        scheme_params = {}
        if position.param_shapes:
            scheme_params = self.variable("params", "position", lambda: position.init(self.make_rng("params"))).value

        with jax.default_matmul_precision("highest"):  # for products inside a scheme
            x = jnp.take(embedding, ids, axis=0).astype(jnp.float32)  # an id past the table gives NaN
            if config.scale_embedding:
                x *= config.width**0.5
            x = map_rows(lambda x, tokens: position.embed(scheme_params, x, tokens), x, tokens)
            if config.embedding_norm:
                x = Norm(architecture, name="embedding_norm")(x)
            x = dropout(x, config.dropout, dropout_keys, site=0)

            caches, block_class = list[LayerCache](), nn.remat(Block) if config.remat else Block
            for layer in range(config.layers):
                block = block_class(architecture, self.dtype, self.kernel, layer, name=f"block_{layer}")
                params = position.layer_params(scheme_params, layer)
                own_picks = picks if layer == config.layers - 1 else None
                x, layer_cache = block(x, tokens, params, cache[layer] if cache else None, dropout_keys, own_picks)
                caches += [layer_cache] if layer_cache else []
        return Norm(architecture, name="final_norm")(x), tuple(caches)

    @nn.nowrap
    def run(self, weights: Weights, *inputs: Any, **named: Any) -> tuple[Float[Array, "B T W"], Cache]:
        """`hidden_states` as a pure function of the weights."""
        return cast(tuple, self.apply({"params": weights}, *inputs, **named, method="hidden_states"))


class Block(Layer):
    """Pre-norm: attention and the MLP each read a normalised copy of the residual stream, and add to it."""

    kernel: Kernel = Dense()
    layer: int = 0

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B T W"],
        tokens: Tokens,
        scheme_params: tuple[Params, ...],
        cache: LayerCache | None,
        dropout_keys: PRNGKeyArray | None,
        picks: Int[Array, "B Q"] | None,
    ) -> tuple[Float[Array, "B T W"], LayerCache | None]:
        architecture, config = self.architecture, self.architecture.config
        attention = Attention(architecture, self.dtype, self.kernel, self.layer)
        nn.share_scope(self, attention)  # checkpoints name its weights `block_0/qkv`, not `block_0/attention/qkv`
        mix = Mixer(architecture.position.layer(self.layer), scheme_params, tokens, cache)  # for schemes like `conv`
        normalised = Norm(architecture, name="attention_norm")(x)
        if picks is not None and not picks.size:  # XLA drops the attention, and only fills the cache
            cache = attention(normalised, tokens, scheme_params, cache, mix)[1]
            return x[:, :0], cache and cache._replace(tails=mix.tails)
        attended, cache = attention(normalised, tokens, scheme_params, cache, mix, picks)
        if picks is not None:
            x = pick(x, picks)
            mix.keep(picks)
        if config.output_norms:
            attended = Norm(architecture, is_output=True, name="attention_output_norm")(attended)
        stream = x + dropout(attended, config.dropout, dropout_keys, site=2 * self.layer + 1)

        normalised = Norm(architecture, name="mlp_norm")(x if config.parallel_residual else stream)
        update = MLP(architecture, self.dtype, name="mlp")(normalised, mix)
        if config.output_norms:
            update = Norm(architecture, is_output=True, name="mlp_output_norm")(update)
        stream += dropout(update, config.dropout, dropout_keys, site=2 * self.layer + 2)
        return stream, cache and cache._replace(tails=mix.tails)


def places_needed(architecture: Architecture, wanted: Int[np.ndarray, "wanted"]) -> Int[np.ndarray, "needed"]:
    """The wanted places, and those before them that the last block's MLP mixes in."""
    sites = [
        item
        for scheme in architecture.position.layer(architecture.config.layers - 1).schemes
        for item in scheme.mixing_sites().items()
    ]
    behind = sum(reach - 1 for site, reach in sites if site.startswith("mlp"))
    return np.unique(np.maximum(wanted[:, None] - np.arange(behind + 1), 0)) if behind else wanted


def head_matrix(weights: Weights) -> Float[Array, "V W"]:
    return weights["head"] if "head" in weights else weights["embedding"]


def vocabulary_logits(head: Float[Array, "V W"], hidden: Float[Array, "T W"], dtype: str) -> Float[Array, "T V"]:
    return matmul("tw,vw->tv", hidden, head, dtype)


def cross_entropy(logits: Float[Array, "T V"], targets: Int[Array, "T"]) -> Float[Array, "T"]:
    """Minus the log-probability of each target. `loss.py` applies this to a chunk of the tokens at a time."""
    is_target = jnp.arange(logits.shape[-1]) == targets[:, None]  # unlike an index, its gradient needs no scatter
    return jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(axis=-1)
