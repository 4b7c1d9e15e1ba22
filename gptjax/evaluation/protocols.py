"""Which windows are read, and which of their tokens are scored. No window joins two documents."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from gptjax.data.corpus import Documents

Protocol = Literal["fixed-targets", "nonoverlapping", "sliding", "key-tokens"]


class Window(NamedTuple):
    """The model reads document[start:end - 1], and document[first_target:end] is scored."""

    document: int
    start: int
    end: int
    first_target: int
    keys: Bool[np.ndarray, "targets"] | None = None  # which of the targets count, if not all

    @property
    def length(self) -> int:
        return self.end - self.start - 1

    @property
    def targets(self) -> int:
        return self.end - self.first_target

    @property
    def places(self) -> Int[np.ndarray, "targets"]:
        """Of the tokens read, those from which the targets are predicted."""
        return np.arange(self.length - self.targets, self.length)

    @property
    def counted(self) -> Bool[np.ndarray, "targets"]:
        return np.ones(self.targets, bool) if self.keys is None else self.keys

    def ids(self, documents: Documents) -> Int[np.ndarray, "T+1"]:
        return documents.window(self.document, self.start, self.end)


class Anchor(NamedTuple):
    """Where windows of every length end."""

    document: int
    end: int


def sliding_windows(documents: Documents, length: int, stride: int) -> list[Window]:
    """Every target is scored once, by the first window to reach it. `stride=length` is non-overlapping."""
    windows = []
    sizes, first_targets = documents.lengths.tolist(), documents.first_targets.tolist()
    for document, (size, unscored) in enumerate(zip(sizes, first_targets, strict=True)):
        start = 0
        while unscored < size:
            end = min(start + length + 1, size)
            if end > unscored:
                windows.append(Window(document, start, end, unscored))
                unscored = end
            start += stride
    return windows


def anchored_windows(documents: Documents, anchors: Sequence[Anchor], length: int, targets: int) -> list[Window]:
    """An answer that is shorter than `targets` is scored whole, and its prompt is not."""
    first_targets = documents.first_targets
    return [Window(n, end - length - 1, end, max(end - targets, int(first_targets[n]))) for n, end in anchors]


def byte_offsets(documents: Documents, document: int) -> Int[np.ndarray, "T+1"]:
    return np.concatenate([[0], np.cumsum(documents.sizes_in(document), dtype=np.int64)])


def choose_anchors(texts: Sequence[Documents], length: int, targets: int, count: int) -> list[list[Anchor]]:
    """Up to `count` evenly spread anchors with `length` tokens before them, for each of `texts`.

    `texts` are the same documents under different tokenizers, and the anchors are the same places in them.
    """
    shared = min(map(len, texts))
    sizes = np.array([text.lengths[:shared] for text in texts])
    first_ends = [(text.first_targets + text.targets.clip(1, targets))[:shared] for text in texts]
    earliest = np.maximum(first_ends, length + 1)
    usable = np.flatnonzero((sizes >= earliest).all(axis=0))
    low, high = earliest[0, usable], sizes[0, usable]
    for number, text in enumerate(texts[1:], start=1):
        for i, document in enumerate(usable.tolist()):
            ours, theirs = byte_offsets(texts[0], document), byte_offsets(text, document)
            low[i] = max(low[i], np.searchsorted(ours, theirs[earliest[number, document]]))
            high[i] = min(high[i], np.searchsorted(ours, theirs[-1], side="right") - 1)

    # The candidates stand `targets` apart, so no token is scored twice.
    candidates = np.concatenate([[0], np.cumsum(np.maximum((high - low) // targets + 1, 0))])
    count = min(count, candidates[-1])
    chosen = (2 * np.arange(count) + 1) * candidates[-1] // max(2 * count, 1)
    among = np.searchsorted(candidates, chosen, side="right") - 1
    documents, ends = usable[among], low[among] + (chosen - candidates[among]) * targets

    def anchors_in(text: Documents) -> list[Anchor]:
        moved = ends.copy()
        for document in np.unique(documents) if text is not texts[0] else ():
            places = byte_offsets(texts[0], document)[ends[documents == document]]
            moved[documents == document] = np.searchsorted(byte_offsets(text, document), places, "right") - 1
        return [Anchor(*anchor) for anchor in zip(documents.tolist(), moved.tolist(), strict=True)]

    return [anchors_in(text) for text in texts]
