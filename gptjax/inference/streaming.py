"""Windows through the cache, a chunk at a time. Those that begin alike read that beginning once."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from gptjax.devices.mesh import AXIS
from gptjax.inference.scorer import Call, Request, Scorer
from gptjax.model.cache import Cache, empty_cache
from gptjax.model.transformer import Weights

Batch = Sequence[Request]  # one for each row
CACHES_OF_A_FAMILY = 3  # that exist at once, as a rule: the trunk's, a branch's, and a copy


class Reading(NamedTuple):
    """One chunk, which is the same in several batches."""

    start: int
    batches: list[Batch]
    resumes: bool  # whether it goes back to the cache that was set aside last
    forks: bool  # whether another reading will need the cache as it is before this one


def readings(batches: Sequence[Batch], chunk: int) -> Iterator[Reading]:
    """Depth first through the tree of the batches' chunks. A chunk with a place to score is not shared."""

    def branches(batches: Sequence[Batch], start: int) -> list[list[Batch]]:
        alike: dict[object, list[Batch]] = {}
        for batch in batches:
            is_alone = len(batches) == 1 or any(request.needed[0] < start + chunk for request in batch)
            text = id(batch) if is_alone else tuple((r.total, r.ids[start : start + chunk].tobytes()) for r in batch)
            if any(request.needed[-1] >= start for request in batch):
                alike.setdefault(text, []).append(batch)
        return sorted(alike.values(), key=len, reverse=True)  # the trunk goes last, so few caches wait

    waiting, resumes = [(0, branches(batches, 0))], False
    while waiting:
        start, siblings = waiting.pop()
        branch = siblings.pop()
        if siblings:
            waiting.append((start, siblings))
        yield Reading(start, branch, resumes, bool(siblings))
        following = branches(branch, start + chunk)
        waiting += [(start + chunk, following)] * bool(following)
        resumes = not following


def stream(
    scorer: Scorer, weights: Weights, batches: Sequence[Batch], rows: int, length: int, chunk: int
) -> Iterator[Call]:
    """No window is longer than `length`."""
    cache, set_aside = _empty_cache(scorer, rows, length + -length % chunk), list[Cache]()
    for start, (batch, *others), resumes, forks in readings(batches, chunk):
        cache = set_aside.pop() if resumes else cache
        if forks:
            set_aside.append(_copy(cache))
        most = max(np.diff(np.searchsorted(request.needed, [start, start + chunk])).item() for request in batch)
        picks = most and 2 * 4 ** max(((most - 1).bit_length() // 2), 1)  # few counts, since each is compiled
        order = np.arange(start, start + chunk, dtype=np.int32)[None]
        call, cache = scorer.call(weights, batch, rows, order, picks if 2 * picks <= chunk else None, cache)
        tokens = sum(min(max(r.length - start, 0), chunk) for each in (batch, *others) for r in each)
        yield call._replace(tokens=tokens)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty_cache(scorer: Scorer, rows: int, capacity: int) -> Cache:
    cache = empty_cache(scorer.transformer.architecture, rows, capacity, scorer.transformer.dtype)
    return jax.lax.with_sharding_constraint(cache, NamedSharding(scorer.mesh, PartitionSpec(AXIS)))


@jax.jit
def _copy(cache: Cache) -> Cache:
    return jax.tree.map(jnp.copy, cache)
