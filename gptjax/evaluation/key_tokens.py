"""LongPPL's key tokens: those that a second model predicts far better with a long context than with a short one.

Fang et al. 2024, arXiv:2410.23771. They are marked as spans of bytes, and so hold for any tokenizer.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from gptjax.data.corpus import Documents
from gptjax.errors import UserError
from gptjax.evaluation.jobs import Advance, Job
from gptjax.evaluation.protocols import Window, byte_offsets
from gptjax.inference.language_model import LanguageModel
from gptjax.model.flops import forward_flops
from gptjax.results.entries import Row

LEAST_GAIN, MOST_LOSS = 2.0, 2.0  # nats: the paper's α and -β
BLOCK, SHORT_CONTEXT = 1024, 4096  # the paper's, at most


class Contexts(NamedTuple):
    """Of the key model, in its tokens."""

    long: int
    short: int  # before a block of targets

    @classmethod
    def of(cls, key_model: LanguageModel, longest: int) -> "Contexts":
        """Past its training length a model may predict worse, and would then mark nothing."""
        if (long := min(longest, key_model.train_length)) < 16:
            raise UserError("Key tokens need a longest length, and a key model's training length, of 16 or more.")
        return cls(long, min(SHORT_CONTEXT, long // 8))

    def block(self, shortest: int) -> int:
        return max(min(BLOCK, self.long // 8, shortest // 2), 1)


def marking_job(
    key_model: LanguageModel, key_text: Documents, contexts: Contexts, text: Documents, blocks: Sequence[Window]
) -> Job:
    """Its row has `spans`: for each block of targets in `text`, the bytes of its key tokens, as [start, end]."""
    theirs, ours = (functools.cache(functools.partial(byte_offsets, each)) for each in (key_text, text))

    def windows_for(block: Window) -> tuple[Window, Window]:
        first, end = ours(block.document)[[block.first_target, block.end]]
        offsets = theirs(block.document)
        end = max(int(np.searchsorted(offsets, end, side="right")) - 1, 2)
        first = min(max(int(np.searchsorted(offsets, first)), end - contexts.long // 2, 1), end - 1)
        starts = end - contexts.long - 1, first - contexts.short
        return tuple(Window(block.document, max(start, 0), end, first) for start in starts)  # type: ignore[return-value]

    def losses(windows: Sequence[Window], advance: Advance) -> list[np.ndarray]:
        ids, wanted = [window.ids(key_text) for window in windows], [window.places for window in windows]
        return key_model.score(ids, wanted=wanted, advance=advance)

    def mark(advance: Advance) -> Row:
        key_model.require_sound()
        long, short = zip(*map(windows_for, blocks), strict=True)
        spans = []
        for window, far, near in zip(long, losses(long, advance), losses(short, advance), strict=True):
            is_key = (near - far > LEAST_GAIN) & (far < MOST_LOSS)
            edges = np.flatnonzero(np.diff(is_key, prepend=False, append=False))  # neighbours merge into one span
            spans.append(theirs(window.document)[window.first_target + edges].reshape(-1, 2).tolist())
        key_model.leave_devices()
        return {"spans": spans}

    tokens = len(blocks) * (contexts.long + 2 * contexts.short)
    return Job("key tokens", tokens, forward_flops(key_model.architecture, contexts.long), mark)


def key_targets(text: Documents, blocks: Sequence[Window], spans: Sequence[list]) -> list[Bool[np.ndarray, "targets"]]:
    """For each block, which of its targets lie wholly inside a key span."""
    offsets = functools.cache(functools.partial(byte_offsets, text))

    def inside(block: Window, spans: list) -> np.ndarray:
        edges, bounds = offsets(block.document)[block.first_target : block.end + 1, None], np.reshape(spans, (-1, 2))
        return ((edges[:-1] >= bounds[:, 0]) & (edges[1:] <= bounds[:, 1]) & (edges[1:] > edges[:-1])).any(axis=1)

    return [inside(block, own) for block, own in zip(blocks, spans, strict=True)]
