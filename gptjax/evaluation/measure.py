"""Scoring a protocol's windows, and the figures of one row."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from gptjax.data.corpus import Documents
from gptjax.evaluation.protocols import Window
from gptjax.inference.language_model import LanguageModel
from gptjax.results.entries import Row
from gptjax.results.statistics import interval

TOKENS_IN_A_BIN, MOST_FROM_A_WINDOW = 2048, 64  # sampled for the loss by position


class Measurement(NamedTuple):
    losses: Float[np.ndarray, "targets"]  # in the order of the windows
    bins: list[dict[str, Any]]  # the loss by position, if it was asked for

    @property
    def loss(self) -> float:
        return float(self.losses.mean(dtype=np.float64))


def measure(
    model: LanguageModel, documents: Documents, windows: Sequence[Window], by_position: bool = False, **options: Any
) -> Measurement:
    length, wanted = max(window.length for window in windows), [window.places for window in windows]
    edges = _bin_edges(length, model.train_length)
    full = [number for number, window in enumerate(windows) if by_position and window.length == length]
    is_all_scored = all(windows[number].targets == length for number in full)
    count = length if is_all_scored else min(-(-TOKENS_IN_A_BIN // len(full)), MOST_FROM_A_WINDOW)
    samples = {number: _sample(edges, count, np.random.default_rng(number)) for number in full}
    for number, places in samples.items():
        wanted[number] = np.union1d(wanted[number], places)
    scores = model.score([window.ids(documents) for window in windows], wanted=wanted, **options)
    losses = np.concatenate([own[-w.targets :][w.counted] for own, w in zip(scores, windows, strict=True)])
    sampled = [scores[number][np.searchsorted(wanted[number], places)] for number, places in samples.items()]
    return Measurement(losses, _bins(edges, count, np.array(sampled, np.float64)) if full else [])


def _bin_edges(length: int, train_length: int) -> Int[np.ndarray, "bins+1"]:
    """Bins widen geometrically, three to a doubling, with an edge at the training length."""
    edges = np.round(train_length * 2.0 ** (np.arange(-90, 90) / 3)).clip(0, length).astype(int)
    return np.unique([0, *edges, length])


def _sample(edges: Int[np.ndarray, "bins+1"], count: int, generator: np.random.Generator) -> Int[np.ndarray, "places"]:
    """In each bin, all places or `count` evenly spaced ones, from a random start."""
    widths = np.diff(edges)
    counts, shifts = np.minimum(widths, count), generator.integers(widths)
    bins = zip(edges[:-1], widths, counts, shifts, strict=True)
    return np.concatenate([start + (shift + width * np.arange(n)) // n for start, width, n, shift in bins])


def _bins(edges: Int[np.ndarray, "bins+1"], count: int, losses: Float[np.ndarray, "windows places"]) -> list[Row]:
    """The intervals are over windows."""

    def figures(start: int, end: int, own: Float[np.ndarray, "windows places"]) -> Row:
        low, high = interval(own.sum(axis=1), np.full(len(own), own.shape[1]))
        return {
            "start": start,
            "end": end,
            "tokens": own.size,
            "loss": own.mean().item(),
            "loss_low": low,
            "loss_high": high,
        }

    by_bin = np.split(losses, np.cumsum(np.minimum(np.diff(edges), count))[:-1], axis=1)
    return list(map(figures, edges[:-1].tolist(), edges[1:].tolist(), by_bin))


def loss_figures(
    measurement: Measurement,
    text: Documents,
    windows: Sequence[Window],
    train_length: int,
    block_starts: Int[np.ndarray, "blocks"],
) -> dict[str, Any]:
    target_sizes = np.concatenate([text.sizes_in(w.document)[w.first_target : w.end][w.counted] for w in windows])
    nats = np.add.reduceat(measurement.losses, block_starts, dtype=np.float64)
    tokens = np.diff(block_starts, append=len(target_sizes))
    sizes = np.add.reduceat(target_sizes, block_starts, dtype=np.int64)
    low, high = interval(nats, tokens)
    past = sum(int(window.counted[::-1][: max(window.length - train_length, 0)].sum()) for window in windows)
    return {
        "tokens": len(target_sizes),
        "loss": measurement.loss,
        "loss_low": low,
        "loss_high": high,
        "perplexity": math.exp(min(measurement.loss, 700)),
        "bits_per_byte": float(nats.sum() / math.log(2) / sizes.sum()) if sizes.any() else None,
        "share_past_train_length": past / len(target_sizes),
        "block_nats": nats.tolist(),
        "block_tokens": tokens.tolist(),
        "block_bytes": sizes.tolist(),
    }
