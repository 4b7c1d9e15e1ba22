"""Synthetic tasks, built in tokens so that prompt and answer together have an exact length.

Training and the probes draw from the same classes, so a model is asked in the form that it learnt.
"""

import abc
import copy
import functools
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from gptjax.data.chat import Chat
from gptjax.data.corpus import RunningText
from gptjax.data.tokenizers import Ids, Tokenizer
from gptjax.validation import annotations, checked

Haystack = RunningText | np.ndarray
CHARACTERS = string.ascii_lowercase + string.digits + "T .=+\n"  # all that the tasks write
LETTERS, DIGITS = np.array(list(string.ascii_lowercase)), np.array(list(string.digits))


class Trial(NamedTuple):
    """One question, as text. It reads: instruction, haystack with needles, question, cue, answer."""

    needles: Sequence[str]  # the first goes at the row's depth, and the others anywhere
    question: str
    answer: str  # the right continuation, with any space before it
    cue: str = ""  # the answer's first words, which are given. In a chat they open the assistant's turn
    instruction: str = ""
    expected: Sequence[str] = ()  # the facts in the answer; by default, all of it
    substitutes: Sequence[str] = ()  # one for each fact, to measure the gain; by default, its characters redrawn
    more: Sequence[tuple[str, str]] = ()  # further cues and answers, each scored as one

    @property
    def facts(self) -> Sequence[str]:
        return self.expected or [answer.strip() for answer in (self.answer, *(answer for _, answer in self.more))]


class Example(NamedTuple):
    ids: Ids
    answer_length: int  # the answers lie in this many last tokens
    # If those are not all one answer: for each, the number of its answer, from 1, or 0 if it is given.
    asked: Int[np.ndarray, "answer_length"] | None = None
    trial: Trial | None = None
    control: Callable[[], "Example"] | None = None  # makes the same example with other facts in its needles

    def answers(self, per_token: np.ndarray) -> list[np.ndarray]:
        """The entries of each answer. The array ends where the example does."""
        last = per_token[-self.answer_length :]
        if self.asked is None:
            return [last]
        return np.split(last[self.asked > 0], np.flatnonzero(np.diff(self.asked[self.asked > 0])) + 1)

    def of_answers(self, per_token: np.ndarray) -> np.ndarray:
        return np.concatenate(self.answers(per_token))

    def one_question(self) -> "Example":
        """Up to its last answer."""
        places = self.answers(np.arange(len(self.ids)))[-1]
        return Example(self.ids[: places[-1] + 1], len(places))


def each_token(is_answer: Bool[np.ndarray, "T"]) -> Int[np.ndarray, "T"]:
    """`Example.asked`, where every answer is one token."""
    return is_answer * np.cumsum(is_answer)


def excerpt_start(text: Haystack, generator: np.random.Generator, length: int) -> int:
    return int(generator.random() * max(len(text) - length + 1, 1))


def excerpt(text: Haystack, start: int, length: int) -> Ids:
    """It wraps around the ends of the text."""
    return text[(start + np.arange(length)) % len(text)]


@dataclass(eq=False)
class Task(abc.ABC):
    """A subclass's fields are its options."""

    tokenizer: Tokenizer
    text: Haystack
    chat: Chat | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name in self.options():
            setattr(self, name, checked(name, annotations(type(self))[name], getattr(self, name)))
        self._opening = np.array([] if self.chat else self.tokenizer.opening, np.int32)  # a template has its own

    @property
    def has_depth(self) -> bool:
        return False

    @property
    def answer_tokens(self) -> int | None:
        """If set, the model writes up to so many, and scores the share of the facts that it names, in any case.

        The length then includes them. Otherwise its greedy answer must match exactly.
        """
        return None

    @classmethod
    def options(cls) -> list[str]:
        return [option.name for option in fields(cls)[len(fields(Task)) :]]

    @abc.abstractmethod
    def _draw(self, generator: np.random.Generator, length: int, depth: float) -> Example:
        """As `example`, without a BOS."""

    def example(self, generator: np.random.Generator, length: int, depth: float = 0.0) -> Example:
        """Of exactly `length` tokens or, if that is too few, as short as it can be.

        Depth 0 puts what must be recalled at the start, and depth 1 just before the question.
        """
        return self._opened(self._draw(generator, length - len(self._opening), depth))

    def examples(self, generator: np.random.Generator, length: int, depths: Sequence[float]) -> list[Example]:
        """One trial at several depths. They have the same haystack, so that a model can read its start once."""
        drawn: list[Example] = []
        while left := depths[len(drawn) :]:
            drawn += self._draw_together(copy.deepcopy(generator), length - len(self._opening), left)
        return list(map(self._opened, drawn))

    def _draw_together(self, generator: np.random.Generator, length: int, depths: Sequence[float]) -> list[Example]:
        """For the first of the depths, and for as many more as the same text can serve."""
        return [self._draw(generator, length, depths[0])]

    def _opened(self, drawn: Example) -> Example:
        ids, control = np.concatenate([self._opening, drawn.ids], dtype=np.int32), drawn.control
        return drawn._replace(ids=ids, control=control and (lambda: self._opened(control())))

    def length_of(self, example: Example) -> int:
        """With the room for a written answer, if there is to be one."""
        return len(example.ids) + (self.answer_tokens - example.answer_length if self.answer_tokens else 0)

    def cropped(self, example: Example, length: int) -> Example:
        """A rare draw is longer than `shortest`. It loses its first tokens, but not its BOS."""
        text = example.ids[len(self._opening) :][len(self._opening) - length :]
        return example._replace(ids=np.concatenate([self._opening, text]))

    @functools.cached_property
    def shortest(self) -> int:
        """The length that an example needs. Under a subword tokenizer it varies with the draw."""
        return max(self.length_of(self.example(np.random.default_rng(seed), 0)) for seed in range(64))

    def training_example(self, generator: np.random.Generator, longest: int) -> Example:
        """Lengths vary, so that no answer is tied to a position. The hardest cases get extra weight."""
        length = min(int(generator.integers(self.shortest, 2 * longest - self.shortest + 1)), longest)
        return self.cropped(self.example(generator, length, min(max(generator.uniform(-0.1, 1.1), 0), 1)), longest)
