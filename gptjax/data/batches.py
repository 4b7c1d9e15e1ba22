"""Batches, as a pure function of seed and step: resuming is exact, and every scheme sees the same data."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from gptjax.config.schema import TrainConfig
from gptjax.data.corpus import Documents, RunningText
from gptjax.data.tasks.base import Task
from gptjax.errors import UserError

_ORDER, _POSITIONS, _EXAMPLES = 0, 1, 2  # separate random streams


class Batch(NamedTuple):
    ids: Int[np.ndarray, "*B T+1"]  # inputs are ids[:-1], and targets ids[1:]
    weights: Float[np.ndarray, "*B T"]  # 0 for a target that does not count
    position: Int[np.ndarray, "*B T"] | None = None  # None means 0, 1, 2, …
    in_document: Int[np.ndarray, "*B T"] | None = None  # `Tokens.index`; None treats a row as one document


class Batches:
    """An epoch cuts the corpus into windows from a random offset, and visits each once in random order.

    Where documents have prompts, a window holds one document instead, so no completion loses its prompt.
    With a task, `task_share` of the windows give way to one fresh example each.
    `generation` counts the fine-tunes up to this run. Each has batches of its own, whatever its seed.
    A run that continues another has `skipped` the sequences of that one.
    """

    def __init__(
        self,
        documents: Documents,
        config: TrainConfig,
        seed: int,
        task: Task | None = None,
        task_share: float = 1.0,
        generation: int = 0,
        skipped: int = 0,
        task_weight: float = 1.0,
    ) -> None:
        self.documents, self.config, self.seed, self.generation = documents, config, seed, generation
        self.task, self.task_share, self.task_weight, self.skipped = task, task_share, task_weight, skipped
        if task and task.shortest > config.seq_len:
            raise UserError(f"This task needs a train.seq_len of {task.shortest} or more, not {config.seq_len}.")
        self.has_prompts = bool(documents.prompt_lengths.any())
        # A document keeps its BOS only where it is a sequence of its own.
        self._text = documents.ids if self.has_prompts or config.within_documents else RunningText(documents)
        size, length = len(self._text), config.seq_len
        if size <= length and not self.has_prompts:
            raise UserError(
                f"The training split has {size:,} tokens, and one window needs {length + 1:,}. "
                "Give more text, or lower train.seq_len."
            )
        if (longest := int(documents.prompt_lengths.max())) > length:
            raise UserError(
                f"A prompt of {longest:,} tokens leaves no room for its completion in train.seq_len={length}. "
                "Raise the length, or leave such records out."
            )
        # One window fewer than fit leaves room for the offset, so no token is always at a window's start.
        self.windows_per_epoch = len(documents) if self.has_prompts else max(size // length - 1, 1)
        self._starts = functools.lru_cache(maxsize=2)(self._window_starts)

    def _generator(self, stream: int, number: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, number, self.generation])

    def _window_starts(self, epoch: int) -> Int[np.ndarray, "windows"]:
        generator = self._generator(_ORDER, epoch)
        order = generator.permutation(self.windows_per_epoch)
        if self.has_prompts:
            return self.documents.offsets[order]
        spare = len(self._text) - self.windows_per_epoch * self.config.seq_len
        return generator.integers(spare) + order * self.config.seq_len

    def __call__(self, step: int, rows: Int[np.ndarray, "*B"]) -> Batch:
        """The given rows of a step's batch. Rows past the batch size are padding."""
        config, documents = self.config, self.documents
        numbers = self.skipped + step * config.batch_size + np.minimum(rows, config.batch_size - 1)
        epochs, windows = np.divmod(numbers.ravel(), self.windows_per_epoch)
        starts = np.reshape([self._starts(e)[w] for e, w in zip(epochs, windows, strict=True)], rows.shape)
        places = starts[..., None] + np.arange(config.seq_len + 1)
        ends = np.array(len(self._text))
        if self.has_prompts:  # the record's end token fills the rest of the row
            ends = documents.offsets[np.searchsorted(documents.offsets, starts, side="right")][..., None]
        counts = (rows[..., None] < config.batch_size) & (places < ends)
        places = np.minimum(places, ends - 1)

        index = None
        if self.has_prompts or config.within_documents:
            document = np.searchsorted(documents.offsets, places, side="right") - 1
            in_document = places - documents.offsets[document]
            counts &= in_document >= documents.prompt_lengths[document]
            if config.within_documents:
                counts &= in_document > 0  # nothing visible comes before a document's first token
                so_far = np.arange(config.seq_len)
                index = np.where(self.has_prompts, so_far, np.minimum(in_document[..., :-1], so_far)).astype(np.int32)

        ids = self._text[places].astype(np.int32)
        if documents.bos_id is not None:
            ids[..., 0] = documents.bos_id  # in place of a token that is no target
        is_example = np.floor((numbers + 1) * self.task_share) > np.floor(numbers * self.task_share)
        for row in map(tuple, np.argwhere(is_example)) if self.task else ():
            ids[row], is_answer = self._example(numbers[row])
            counts[row] = is_answer & (rows[row] < config.batch_size)
            if index is not None:
                index[row] = np.arange(config.seq_len)

        position = index
        if config.positions != "sequential":
            position = np.reshape([self._random_positions(n) for n in numbers.ravel()], (*rows.shape, -1))
            if index is not None:
                position = np.take_along_axis(position, index, axis=-1)
        weights = counts[..., 1:] * np.where(is_example, self.task_weight, 1)[..., None]
        return Batch(ids, weights.astype(np.float32), position, index)

    def _example(self, window_number: int) -> tuple[Int[np.ndarray, "T+1"], Bool[np.ndarray, "T+1"]]:
        """Its ids, padded on the right, and which of them are the answer."""
        assert self.task
        generator = self._generator(_EXAMPLES, window_number)
        example = self.task.training_example(generator, self.config.seq_len)
        padded, is_answer = np.zeros(self.config.seq_len + 1, np.int32), np.zeros(self.config.seq_len + 1, bool)
        places = np.arange(len(example.ids))
        padded[places], is_answer[example.of_answers(places)] = example.ids, True
        return padded, is_answer

    def _random_positions(self, window_number: int) -> Int[np.ndarray, "T"]:
        generator = self._generator(_POSITIONS, window_number)
        length, limit = self.config.seq_len, self.config.positions_reached
        if self.config.positions == "offset":
            return (generator.integers(limit - length + 1) + np.arange(length)).astype(np.int32)
        return np.sort(generator.choice(limit, length, replace=False)).astype(np.int32)
