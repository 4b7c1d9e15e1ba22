"""Attention in tiles, for any scheme: their size, which of them to visit, and for which heads at once."""

import functools
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gptjax.devices.device import Device
from gptjax.kernels.base import Kernel, Keys, Queries, Workload, pad_tokens
from gptjax.kernels.dense import attention_logits, normalised
from gptjax.kernels.online import Sums, online_attention
from gptjax.kernels.skipping import TileSize, Visits, most_visible_tiles, negligible_tiles, visible_tiles
from gptjax.position.base import Params
from gptjax.position.combined import LayerPosition

MIN_KEY_TILES_FOR_HEAD_LOOP = 8  # below this, the loop costs more than it saves


@dataclass(frozen=True)
class Blockwise(Kernel):
    tile: int = 128
    static_loops: bool = False  # a GPU waits for the host at each turn of a loop whose length is data
    packed: bool = True  # whether a row may hold several documents, each with its sinks
    name = "blockwise"

    @classmethod
    def tuned_for(cls, position: LayerPosition, workload: Workload, device: Device) -> Self:
        return cls(min(device.tile_size(workload.keys), workload.keys), device.static_loops, workload.packed)

    def __str__(self) -> str:
        return f"blockwise attention in tiles of {self.tile}"

    def chunk_size(self) -> int:
        return min(self.tile, super().chunk_size())

    def scratch_bytes(self, position: LayerPosition, workload: Workload, rows: int) -> tuple[int, int]:
        return 12 * rows * position.heads * min(self.tile, workload.queries) * self.tile, 0

    def __call__(
        self, position: LayerPosition, params: tuple[Params, ...], queries: Queries, keys: Keys
    ) -> Float[Array, "B N G Q D"]:
        sums = self._softmax(position, params, queries._replace(own_values=None), keys)
        return normalised(position, params, queries, *(x[..., : queries.vectors.shape[3], :] for x in sums))

    def _softmax(self, position: LayerPosition, params: tuple[Params, ...], queries: Queries, keys: Keys) -> Sums:
        (_, kv_heads, _, length, _), key_count = queries.vectors.shape, keys.vectors.shape[2]
        even = -(-length // -(-length // self.tile))  # a few picked queries would otherwise be half padding
        size = TileSize(
            min(self.tile, length) if length == key_count else even,
            min(self.tile, key_count, position.best_tile_keys or key_count),
        )
        queries, keys = pad_tokens(queries, size.queries), pad_tokens(keys, size.keys)
        heads = jnp.arange(position.heads).reshape(kv_heads, -1)
        needed = visible_tiles(queries.context.tokens, keys.context.tokens, size, position.span)
        attend = functools.partial(online_attention, functools.partial(attention_logits, position), size)
        all_heads = params, heads, queries._replace(own_keys=None), keys

        if self.static_loops and position.carries:
            reach = -(-(position.span.size + size.queries) // size.keys) + 1 if position.span else None
            return attend(Visits.by_query(needed).padded_to(reach), *all_heads)
        if self.static_loops:
            most = most_visible_tiles(len(needed), self.tile, position.span, self.packed)
            return attend(Visits.one_by_one(needed, most if length == key_count else needed.size), *all_heads)

        # Taken one at a time, each head skips its own faded tiles. But other biases may share work between heads.
        by_head = position.fades or not position.uses("bias")
        if key_count <= (MIN_KEY_TILES_FOR_HEAD_LOOP - 1) * self.tile or not by_head:
            return attend(Visits.by_query(needed), *all_heads)

        needed = jnp.broadcast_to(needed, (kv_heads, *needed.shape))
        if position.fades:
            needed &= ~negligible_tiles(position, *lax.stop_gradient((params, queries, keys)), heads, size)

        def attend_one_head(head: tuple) -> Sums:
            needed, heads, *vectors = head
            q, for_sinks, carry, k, v = jax.tree.map(lambda x: x[:, None], vectors)
            sides = Queries(q, queries.context, for_sinks, carry=carry), Keys(k, keys.context, v)
            return jax.tree.map(lambda x: x[:, 0], attend(Visits.by_query(needed), params, heads[None], *sides))

        vectors = queries.vectors, queries.for_sinks, queries.carry, keys.vectors, keys.values
        sums = lax.map(attend_one_head, (needed, heads, *jax.tree.map(lambda x: x.swapaxes(0, 1), vectors)))
        return jax.tree.map(lambda x: x.swapaxes(0, 1), sums)
