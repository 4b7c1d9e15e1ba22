"""The losses of many windows: which go together in a call, and whether whole or in chunks."""

import collections
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Float, Int

from gptjax.devices import local
from gptjax.devices.mesh import local_mesh, replicate
from gptjax.inference import memory
from gptjax.inference.placement import layer_kernels, round_up
from gptjax.inference.scorer import Call, Request, Scorer, SequenceParallel
from gptjax.inference.streaming import CACHES_OF_A_FAMILY, readings, stream
from gptjax.kernels.blockwise import Blockwise
from gptjax.kernels.library import LibraryKernel
from gptjax.model.architecture import Architecture
from gptjax.model.flops import forward_flops
from gptjax.model.loss import TokenScore
from gptjax.model.transformer import Transformer, Weights, cross_entropy, places_needed

MIN_LENGTH_TO_SPLIT = 2048  # a shorter sequence is scored sooner by one device
LEAST_FLOPS_TO_SHARE = 2e11  # a smaller saving does not pay for compiling the chunks
CHUNKS_TO_SHARE, LEAST_CHUNK = 16, 64


def score_windows(
    transformer: Transformer,
    weights: Weights,
    windows: Sequence[Int[np.ndarray, "T+1"]],
    *,
    wanted: Sequence[Int[np.ndarray, "wanted"]] | None = None,
    family: int = 1,
    score: TokenScore = cross_entropy,
    request_length: int | None = None,
    advance: Callable[[int], None] = lambda tokens: None,
) -> list[Float[np.ndarray, "wanted ..."]]:
    """For each window, the losses of window[1:], or of those at its `wanted` places, which ascend.

    Each `family` of consecutive windows may begin alike. `score` puts other figures in the place of the loss.
    """
    architecture, longest, device = transformer.architecture, max(map(len, windows)) - 1, local.device()
    architecture.require_length(longest)
    memory.require_room_to_score(transformer, longest, memory.scores_in_chunks(transformer, device, longest))
    wanted = wanted or [np.arange(len(window) - 1) for window in windows]
    requests = [
        Request(number, ids, places, places_needed(architecture, places), request_length or len(ids) - 1)
        for number, (ids, places) in enumerate(zip(windows, wanted, strict=True))
    ]
    pairs = _attention_pairs(architecture, longest, max(map(len, wanted)))
    mesh = local_mesh(device.scoring_devices(jax.local_device_count(), pairs, longest))
    scorer = Scorer(transformer, score, device, mesh)
    longest = max(longest, (request_length or 0) - 1)  # so that one request's windows share compiled code

    parts: list[list[np.ndarray]] = [[] for _ in windows]

    def unpack(call: Call) -> None:
        for request, places, scores in zip(call.requests, call.places, np.asarray(call.scores), strict=False):
            if len(found := np.intersect1d(places, request.wanted, return_indices=True)[1]):
                parts[request.number].append(scores[found])
        advance(call.tokens)

    in_flight: list[Call] = []
    for call in _calls(scorer, weights, requests, family, longest):
        in_flight.append(call)
        if len(in_flight) > 1:  # the devices work on the next call while this one is unpacked
            unpack(in_flight.pop(0))
    unpack(*in_flight)
    return list(map(np.concatenate, parts))


def last_places(window: Int[np.ndarray, "T+1"], count: int) -> Int[np.ndarray, "count"]:
    """Those from which the window's last `count` tokens are predicted."""
    return np.arange(max(len(window) - 1 - count, 0), len(window) - 1)


def _attention_pairs(architecture: Architecture, length: int, wanted: int) -> float:
    """A bias that does not fade is computed for all heads at once, and holds up to six times as much memory."""
    layers = architecture.position.layers
    queries = [length / 2] * (len(layers) - 1) + [min(wanted, length / 2)]
    costs = [0 if x.span or x.is_recurrent else 6 if x.uses("bias") and not x.fades else 1 for x in layers]
    return architecture.config.heads * length * float(np.dot(queries, costs))


def _calls(scorer: Scorer, weights: Weights, requests: Sequence[Request], family: int, longest: int) -> Iterator[Call]:
    transformer, _, device, _ = scorer
    if chunk := _chunk_to_share(scorer, requests, family, longest):
        yield from _streamed(scorer, weights, requests, family, longest, chunk)
        return
    alike = collections.defaultdict(list)
    for request in requests:
        # Compiling for a new length takes longer than scoring a few thousand tokens of padding.
        length = max(round_up(request.length, steps_per_doubling=1), 512)
        length = min(length, longest if len(requests) > 1 else round_up(longest))
        alike[length, length > 512 and 2 * len(request.needed) > length].append(request)
    for (length, _), group in alike.items():
        if memory.scores_in_chunks(transformer, device, length):
            yield from _streamed(scorer, weights, group, 1, length, memory.CHUNK)
        else:
            yield from _whole(scorer, weights, group, length)


def _chunk_to_share(scorer: Scorer, requests: Sequence[Request], family: int, length: int) -> int | None:
    """None if the first family shares too little. A flash kernel would lose more, since it cannot read a cache."""
    transformer, _, device, _ = scorer
    if family == 1 or any(isinstance(kernel, LibraryKernel) for kernel in layer_kernels(transformer, length)):
        return None
    chunk = min(max(round_up(length, steps_per_doubling=1) // CHUNKS_TO_SHARE, LEAST_CHUNK), memory.CHUNK)
    read = chunk * sum(1 for _ in readings([[request] for request in requests[:family]], chunk))
    saved = 0.85 * sum(request.length for request in requests[:family]) - read  # chunks cost a little more
    flops = saved * len(requests) / family * forward_flops(transformer.architecture, min(length, memory.CHUNK))
    fits = memory.scoring_bytes(transformer, device, 1, length, CACHES_OF_A_FAMILY) < scorer.room(CACHES_OF_A_FAMILY)
    return chunk if fits and flops > LEAST_FLOPS_TO_SHARE else None


def _streamed(
    scorer: Scorer, weights: Weights, requests: Sequence[Request], family: int, length: int, chunk: int
) -> Iterator[Call]:
    families = len(requests) // family
    scorer = scorer._replace(mesh=local_mesh(min(scorer.mesh.size, families)))  # an idle row would hold a cache too
    most, caches = scorer.device.scoring_tokens // (2 * chunk), CACHES_OF_A_FAMILY if family > 1 else 1
    rows, weights = scorer.batch_rows(length, families, most, caches), replicate(weights, scorer.mesh)
    for start in range(0, len(requests), rows * family):
        batches = [requests[start + member : start + rows * family : family] for member in range(family)]
        yield from stream(scorer, weights, batches, rows, length, chunk)


def _whole(scorer: Scorer, weights: Weights, requests: Sequence[Request], length: int) -> Iterator[Call]:
    (scorer, rows, shares), weights = plan_batches(scorer, length, len(requests)), replicate(weights, scorer.mesh)
    counts = (np.isin(shares, r.needed).sum(axis=1).max() if len(shares) > 1 else len(r.needed) for r in requests)
    most = int(max(counts))
    picks = 8 if most <= 8 else round_up(most)
    for start in range(0, len(requests), rows):
        batch = requests[start : start + rows]
        yield scorer.call(weights, batch, rows, shares, picks if 4 * picks <= 3 * shares.shape[1] else None)[0]


def plan_batches(scorer: Scorer, length: int, windows: int) -> tuple[Scorer, int, Int[np.ndarray, "shares T"]]:
    """The scorer to use, the rows of a batch, and a row's tokens: all together, or each device's share."""
    transformer, device, devices = scorer.transformer, scorer.device, scorer.mesh.size
    kernels, layers = {*layer_kernels(transformer, length)}, transformer.architecture.position.layers
    # Features and mixing run along the whole sequence, and static loops know a window's tiles only in a whole one.
    stays_whole = any(x.uses("features") or x.uses("mixing_sites") or (x.span and device.static_loops) for x in layers)
    is_worthwhile = length >= MIN_LENGTH_TO_SPLIT and (windows < devices or length > 4 * device.scoring_tokens)
    can_split = devices > 1 and not stays_whole and len(kernels) == 1
    if can_split and is_worthwhile and isinstance(kernel := kernels.pop(), Blockwise):
        # Tiles are dealt out in turn: later queries have more keys, and no device should get all of those.
        tiles = np.arange(length + -length % (kernel.tile * devices), dtype=np.int32).reshape(-1, devices, kernel.tile)
        split = transformer.clone(kernel=SequenceParallel(**vars(kernel)))
        return scorer._replace(transformer=split), 1, tiles.swapaxes(0, 1).reshape(devices, -1)
    rows = scorer.batch_rows(length, windows, device.scoring_tokens // length)
    return scorer, rows, np.arange(length, dtype=np.int32)[None]
