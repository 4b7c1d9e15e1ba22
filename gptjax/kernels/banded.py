"""Attention under a small window: each block of queries against its own keys and those of the block before."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gptjax.devices.device import Device
from gptjax.kernels.base import Kernel, Keys, Queries, Workload, map_tokens, pad_tokens
from gptjax.kernels.dense import Dense
from gptjax.position.base import NEVER, Params
from gptjax.position.combined import LayerPosition

LEAST_BLOCK, LARGEST_WINDOW = 16, 128


def _block(position: LayerPosition) -> int:
    assert position.span
    return max(position.span.size, LEAST_BLOCK)


class Banded(Kernel):
    name = "banded"

    @classmethod
    def unsupported_reason(cls, position: LayerPosition, workload: Workload, device: Device) -> str | None:
        if not position.span or position.span.sinks or position.carries:
            return "it needs a window, with no sinks and no carry"
        # A full cache holds one window of keys, in any order. They come before the queries' own.
        if workload.keys - workload.queries not in (0, position.span.size):
            return "it needs the keys of the queries' own tokens"
        return None

    @classmethod
    def is_efficient(cls, position: LayerPosition, workload: Workload, device: Device) -> bool:
        return bool(position.span) and _block(position) <= min(LARGEST_WINDOW, workload.queries // 4)

    def scratch_bytes(self, position: LayerPosition, workload: Workload, rows: int) -> tuple[int, int]:
        return Dense().scratch_bytes(position, workload._replace(keys=2 * _block(position)), rows)

    def __call__(
        self, position: LayerPosition, params: tuple[Params, ...], queries: Queries, keys: Keys
    ) -> Float[Array, "B N G Q D"]:
        size, length = _block(position), queries.vectors.shape[3]
        missing = size - (keys.vectors.shape[2] - length)  # from the block before the first
        keys = map_tokens(lambda x, axis: jnp.pad(x, [(missing * (i == axis), 0) for i in range(x.ndim)], "edge"), keys)
        tokens = keys.context.tokens._replace(order=keys.context.tokens.order.at[:, :missing].set(NEVER))
        keys = keys._replace(context=keys.context._replace(tokens=tokens))

        def in_blocks(x: Array, axis: int) -> Array:
            return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), axis, 0)

        def in_pairs(x: Array, axis: int) -> Array:
            blocks = in_blocks(x, axis)
            return jnp.concatenate([blocks[:-1], blocks[1:]], axis + 1)

        sides = map_tokens(in_blocks, pad_tokens(queries, size)), map_tokens(in_pairs, pad_tokens(keys, size))
        outputs = jax.vmap(lambda queries, keys: Dense()(position, params, queries, keys))(*sides)
        return jax.lax.collapse(jnp.moveaxis(outputs, 0, 3), 3, 5)[:, :, :, :length]
