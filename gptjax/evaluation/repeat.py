"""The repeat probe: does an earlier copy of a span lower its loss? It needs no skill at answering."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from gptjax.data.tasks.base import Example, Haystack, excerpt, excerpt_start
from gptjax.evaluation.answers import answer_losses
from gptjax.evaluation.status import Unscorable, require_finite
from gptjax.inference.language_model import LanguageModel
from gptjax.results.statistics import MIN_BLOCKS, interval

MAX_SPAN = 32


def repeat_examples(
    text: Haystack, opening: list[int], generators: Sequence[np.random.Generator], length: int, depth: float, span: int
) -> tuple[list[Example], int]:
    """For each trial, text that ends in a span seen earlier, then its twin with another span in that place.

    Also the distance from a token of the span to its earlier copy.
    """
    room = length - len(opening) - 2 * span
    if room < 0 or len(text) < length:
        raise Unscorable("too_short", f"This needs a length of {length - room} or more, and {length:,} tokens of text.")
    examples, place = [], round(depth * room)
    for generator in generators:
        start = excerpt_start(text, generator, room + 2 * span)
        target, control, filler = np.split(excerpt(text, start, room + 2 * span), [span, 2 * span])
        for planted in (target, control):
            ids = np.concatenate([opening, filler[:place], planted, filler[place:], target]).astype(np.int32)
            examples.append(Example(ids, span - 1))  # nothing announces the span's first token
    return examples, room - place + span


def repeat_figures(
    model: LanguageModel,
    text: Haystack,
    generators: Sequence[np.random.Generator],
    length: int,
    depths: Sequence[float],
    **options: Any,
) -> list[dict[str, Any]]:
    """For each depth."""
    span, opening = min(max(model.train_length // 4, 2), MAX_SPAN), model.tokenizer.opening
    by_depth, distances = zip(
        *(repeat_examples(text, opening, copy.deepcopy(generators), length, d, span) for d in depths), strict=True
    )
    examples = [twin for n in range(len(generators)) for own in by_depth for twin in own[2 * n : 2 * n + 2]]
    losses = np.mean(answer_losses(model, examples, family=2 * len(depths), **options), axis=1, dtype=np.float64)
    require_finite(losses.sum(), length)
    distinct = min(len(generators), (len(text) - length) // span + 1)  # a short text has room for few spans

    def figures(seen: np.ndarray, unseen: np.ndarray, distance: int) -> dict[str, Any]:
        ends = interval(unseen - seen, np.ones(len(seen), int)) if distinct >= MIN_BLOCKS else (None, None)
        gain = {
            "value": float((unseen - seen).mean()),
            "value_low": ends[0],
            "value_high": ends[1],
            "distance": distance,
        }
        return gain | {
            "distinct_trials": distinct,
            "loss_seen": float(seen.mean()),
            "loss_unseen": float(unseen.mean()),
        }

    return list(map(figures, *losses.reshape(len(generators), -1, 2).T, distances))
