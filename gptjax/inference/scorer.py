"""The compiled call that scores tokens on all of this host's devices, and how its inputs are laid out."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int, PyTree

from gptjax.devices.device import Device
from gptjax.devices.mesh import AXIS
from gptjax.inference import memory
from gptjax.kernels.base import Keys, Queries, in_order, map_tokens
from gptjax.kernels.blockwise import Blockwise
from gptjax.model.cache import Cache
from gptjax.model.loss import TokenScore, token_scores
from gptjax.model.transformer import Transformer, Weights, head_matrix
from gptjax.position.base import Params, Tokens
from gptjax.position.combined import LayerPosition


class Request(NamedTuple):
    """One window. A place is the index of a token that the model reads, and is scored against the next token."""

    number: int
    ids: Int[np.ndarray, "T+1"]
    wanted: Int[np.ndarray, "wanted"]  # places, in order
    needed: Int[np.ndarray, "needed"]  # those, and any that the last block mixes into them
    total: int  # the length that schemes are told

    @property
    def length(self) -> int:
        return len(self.ids) - 1


class Call(NamedTuple):
    """Scores that the devices may still be computing."""

    requests: Sequence[Request]  # of the first rows
    places: Int[np.ndarray, "B Q"]  # -1 for padding
    scores: Float[Array, "B Q ..."]
    tokens: int  # that it stands for, in all windows


class SequenceParallel(Blockwise):
    """Each device has some of a sequence's tokens, and attends from those to the keys of all devices."""

    def __call__(self, position: LayerPosition, params: tuple[Params, ...], queries: Queries, keys: Keys) -> Array:
        keys = map_tokens(lambda x, axis: jax.lax.all_gather(x, AXIS, axis=axis, tiled=True), keys)
        return super().__call__(position, params, queries, in_order(keys) if position.carries else keys)


class Scorer(NamedTuple):
    """All that a compiled call is specialised to."""

    transformer: Transformer
    score: TokenScore
    device: Device
    mesh: Mesh

    def room(self, caches: int) -> float:
        """The bytes that a device may take. Devices that share a memory divide it for their caches."""
        sharing = self.mesh.size if caches and self.device.shares_memory else 1
        return memory.HEADROOM * self.device.memory / sharing

    def batch_rows(self, length: int, windows: int, most: int, caches: int = 0) -> int:
        """On all devices together: on each, up to `most` and its share of the windows, as far as they fit."""
        rows = min(max(most, 1), 2 ** (-(-windows // self.mesh.size) - 1).bit_length())
        while rows > 1 and memory.scoring_bytes(self.transformer, self.device, rows, length, caches) > self.room(
            caches
        ):
            rows //= 2
        return rows * self.mesh.size

    def call(
        self,
        weights: Weights,
        requests: Sequence[Request],
        rows: int,
        shares: Int[np.ndarray, "devices T"],
        picks: int | None,
        cache: Cache = (),
    ) -> tuple[Call, Cache]:
        """Reads the tokens in `shares`, which has one row unless devices divide them. The cache is donated.

        Of each share, `picks` places go through the last block and the head, or all if it is None.
        """
        order, filled = shares.ravel(), [*requests, *[requests[0]] * (rows - len(requests))]
        picked, places = None, np.broadcast_to(order, (rows, len(order)))
        if picks is not None:
            own = np.array([[_picked(request, share, picks) for share in shares] for request in filled])
            places = np.take_along_axis(np.pad(shares, [(0, 0), (0, 1)], constant_values=-1)[None], own, 2)
            picked, places = own.reshape(rows, -1), places.reshape(rows, -1)
        inputs = np.array([request.ids.take(order, mode="clip") for request in filled], np.int32)
        targets = np.array([r.ids.take(at + 1, mode="clip") for r, at in zip(filled, places, strict=True)], np.int32)
        architecture = self.transformer.architecture
        architecture.require_ids(np.concatenate([inputs, targets], axis=1))
        total = np.repeat(np.int32([[request.total] for request in filled]), len(order), axis=1)
        tokens = Tokens(order[None], order[None], order[None], total)  # type: ignore[arg-type]
        many_logits = targets.size > 2 * self.mesh.size * self.device.loss_chunk(architecture.vocab_size)
        arguments = self, weights, cache, inputs, picked, targets, tokens
        scores, cache = self.device.call(batch_scores, *arguments, many_logits=many_logits)
        return Call(requests, places, scores, sum(request.length for request in requests)), cache


def _picked(request: Request, share: Int[np.ndarray, "T"], count: int) -> Int[np.ndarray, "count"]:
    """Where its needed places lie in the share, padded with T."""
    found = np.flatnonzero(np.isin(share, request.needed)).astype(np.int32) if count else share[:0]
    return np.pad(found, (0, count - len(found)), constant_values=len(share))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def batch_scores(scorer: Scorer, weights: Weights, cache: Cache, *arguments: PyTree) -> tuple[Array, Cache]:
    """Devices divide the rows or, under `SequenceParallel`, the tokens of each row."""
    transformer, score, device, mesh = scorer

    def on_device(
        weights: Weights, cache: Cache, inputs: Array, picks: Array | None, targets: Array, tokens: Tokens
    ) -> tuple[Array, Cache]:
        hidden, cache = transformer.run(weights, inputs, tokens, cache, picks=picks)
        if not targets.size:
            return targets, cache
        hidden, chunk = hidden.reshape(targets.size, -1), device.loss_chunk(transformer.architecture.vocab_size)
        scores = token_scores(score, transformer.dtype, chunk, head_matrix(weights), hidden, targets.ravel())
        return scores.reshape(*targets.shape, *scores.shape[1:]), cache

    is_split = isinstance(transformer.kernel, SequenceParallel)
    rows = PartitionSpec(None, AXIS) if is_split else PartitionSpec(AXIS)
    # One row of positions serves every row, so that biases are computed once for the batch.
    shared = rows if is_split else PartitionSpec()
    specs = PartitionSpec(), rows, rows, rows, rows, Tokens(shared, shared, shared, rows)  # type: ignore[arg-type]
    spread = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
    return spread(weights, cache, *arguments)
