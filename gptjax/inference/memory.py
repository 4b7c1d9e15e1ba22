"""Estimates of the bytes that scoring takes on one device, from shapes alone."""

import jax.numpy as jnp

from gptjax.devices import local
from gptjax.devices.device import Device
from gptjax.inference.placement import layer_kernel, layer_workload
from gptjax.model.cache import cache_bytes
from gptjax.model.transformer import Transformer

TOLERANCE = 0.25  # of every estimate. A job is refused only if it is too large by more than this
HEADROOM = 0.8  # where there is a choice, the estimate stays within this share of the memory
CHUNK = 8192  # tokens that go through the cache at once


def weight_bytes(transformer: Transformer) -> int:
    architecture = transformer.architecture
    narrow = architecture.block_weights + (not architecture.config.tie_head) * architecture.embedding_weights
    return 4 * (architecture.least_weights - narrow) + jnp.dtype(transformer.dtype).itemsize * narrow


def attention_bytes(transformer: Transformer, rows: int, queries: int, keys: int) -> tuple[int, int]:
    """The most that one layer's kernel and features need, and what all layers keep for the gradient."""
    position, workload = transformer.architecture.position, layer_workload(transformer, queries, keys)
    needed, kept = 0, 0
    for number, layer in enumerate(position.layers):
        scratch = layer_kernel(transformer, layer, workload).scratch_bytes(layer, workload, rows)
        features = rows * queries * position.feature_bytes(number)
        needed, kept = max(needed, scratch[0] + features), kept + scratch[1] + features
    return needed, kept


def logits_bytes(transformer: Transformer, device: Device, tokens: int) -> int:
    """Of one chunk of the loss."""
    vocab_size = transformer.architecture.vocab_size
    return 4 * vocab_size * tokens // -(-tokens // device.loss_chunk(vocab_size))


def scoring_bytes(transformer: Transformer, device: Device, rows: int, length: int, caches: int = 0) -> int:
    """With `caches`, in chunks."""
    architecture, item = transformer.architecture, jnp.dtype(transformer.dtype).itemsize
    queries, width = min(length, CHUNK) if caches else length, architecture.config.width
    mlp = rows * queries * (4 * architecture.mlp_up_width + item * architecture.mlp_width)
    attention = rows * queries * (4 + item) * architecture.qkv_width
    attention += attention_bytes(transformer, rows, queries, length)[0]
    work = max(mlp, attention, logits_bytes(transformer, device, rows * length)) + 8 * rows * queries * width
    kept = caches * rows * cache_bytes(architecture, length, transformer.dtype)
    return weight_bytes(transformer) + work + kept


def scores_in_chunks(transformer: Transformer, device: Device, length: int) -> bool:
    """If need be, since a flash kernel serves whole windows alone. Or if few layers keep all their keys."""
    whole, in_chunks = (scoring_bytes(transformer, device, 1, length, caches) for caches in (0, 1))
    return in_chunks < whole and (whole > HEADROOM * device.memory or device.streams(length, in_chunks / whole))


def require_room_to_score(transformer: Transformer, length: int, in_chunks: bool = False) -> None:
    needed = (1 - TOLERANCE) * scoring_bytes(transformer, local.device(), 1, length, in_chunks)
    local.require_memory(needed, f"Scoring {length:,} tokens in one window", "Use a shorter length.")
