"""Questions in text: needles in a haystack, laid out to an exact length. A user's probe is a subclass."""

import abc
import functools
import itertools
import string
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from gptjax.data.tasks.base import Example, Haystack, Task, Trial, excerpt, excerpt_start
from gptjax.data.tokenizers import Ids
from gptjax.errors import UserError

_ALPHABETS = (string.digits, string.ascii_lowercase, string.ascii_uppercase)
_ATTEMPTS = 24  # at the exact length
_LONGEST_SENTENCE = 64  # tokens


class Probe(Task):
    """Write `trial`. The haystack is the evaluation's text, unless `lines` makes another.

    Where `has_depth` is false, all needles go at random places, in their order.
    """

    between_sentences: ClassVar[bool] = True  # whether needles wait for the end of a sentence or line

    @abc.abstractmethod
    def trial(self, generator: np.random.Generator) -> Trial:
        """Draw all that is random from `generator`, so that every model gets the same trials."""

    def questions(self, generator: np.random.Generator) -> list[Trial]:
        """Trials with the same needles, of which the n-th asks about needle n. One text then serves as many depths."""
        return [self.trial(generator)]

    def lines(self, generator: np.random.Generator, trial: Trial, count: int) -> list[str]:
        """About `count` more lines of a haystack, each with a line break at its start."""
        return []

    @property
    def has_depth(self) -> bool:
        return True

    def _draw(self, generator: np.random.Generator, length: int, depth: float) -> Example:
        return self._draw_together(generator, length, [depth])[0]

    def _draw_together(self, generator: np.random.Generator, length: int, depths: Sequence[float]) -> list[Example]:
        trial, *_ = trials = self.questions(generator)[: len(depths)]
        room = max(length - self.length_of(self._encoded(trial, trial.needles)), 0)
        haystack, end, line_starts = self._haystack(generator, trial, room)
        others = generator.random(len(trial.needles) - 1) if len(trial.needles) > 1 else np.zeros(0)
        if self.has_depth:
            spots = np.append(depths[: len(trials)], others[len(trials) - 1 :])
        else:
            spots = np.sort(np.append(generator.random(), others))
        places = [self._place(haystack, end, room, each, line_starts) for each in spots[: len(trial.needles)]]
        other_needles = functools.cache(lambda: _with_other_facts(trials, generator))

        def laid_out(trial: Trial, needles: Sequence[str]) -> Example:
            by_place = sorted(zip(places, needles, strict=True), key=lambda pair: pair[0])
            return self._fitted(trial, haystack, end - room, by_place, end, length)

        def with_control(trial: Trial) -> Example:
            return laid_out(trial, trial.needles)._replace(control=lambda: laid_out(trial, other_needles()))

        return list(map(with_control, trials))

    def _haystack(
        self, generator: np.random.Generator, trial: Trial, room: int
    ) -> tuple[Haystack, int, np.ndarray | None]:
        """Its tokens, where the excerpt ends, and where its lines start if it is made of them."""
        lines: list[Ids] = []
        while (missing := room + 1 - sum(map(len, lines))) > 0:
            count = missing // (max(map(len, lines[-64:])) if lines else 8) + 1
            if not (more := self.lines(generator, trial, count) or self.lines(generator, trial, count + 64)):
                if lines:
                    raise UserError(f"{type(self).__name__}.lines ran out before the haystack was full.")
                return self.text, excerpt_start(self.text, generator, room) + room, None
            lines += [self.tokenizer.encode_piece(line, "a") for line in more]
        starts = np.cumsum([0, *map(len, lines)])
        return np.concatenate(lines), int(starts[-1]), starts

    def _place(self, haystack: Haystack, end: int, room: int, depth: float, line_starts: np.ndarray | None) -> int:
        if line_starts is not None:  # counted back from the question, so that only the very first line is cut
            return int(line_starts[end - line_starts <= (1 - depth) * room][0])
        place = end - room + round(depth * room)
        if self.between_sentences and end - room < place < end:
            before = excerpt(haystack, place - (reach := min(_LONGEST_SENTENCE, place - end + room)), reach)[::-1]
            ends = (n for n, token in enumerate(before) if self.tokenizer.decode([token]).endswith(tuple(".!?\n")))
            place -= next(ends, 0)
        return place

    def _fitted(
        self, trial: Trial, haystack: Haystack, start: int, needles: list[tuple[int, str]], end: int, length: int
    ) -> Example:
        """The ids are those of the whole text. Tokens merge or split where its parts meet, so it is trimmed.

        Text is trimmed at its end, so that all depths begin alike, and lines at their start, so that the last is whole.
        If the trial alone is too long, so is the result. If no trim gives the exact length, it is a little shorter.
        """
        best, places = None, [place if place < end else 2**62 for place, _ in needles]  # at depth 1, it stays last
        for attempt in range(1, _ATTEMPTS + 1):
            edges = np.clip([start, *places, end], start, end).tolist()
            gaps = [excerpt(haystack, first, last - first) for first, last in itertools.pairwise(edges)]
            body = [part for gap, (_, needle) in zip(gaps, [*needles, (0, "")], strict=True) for part in (gap, needle)]
            example = self._encoded(trial, body)
            if not (excess := self.length_of(example) - length) or (excess > 0 and start == end):
                return example
            best = example if excess < 0 and (not best or len(example.ids) > len(best.ids)) else best
            nudge = attempt % 4 == 0  # one end alone may step over the length, back and forth
            if haystack is self.text:
                start, end = start + nudge, max(end - excess, start + nudge)
            else:
                start, end = min(start + excess, end - nudge), end - nudge
        if not best or self.length_of(best) < 0.9 * length:
            raise UserError("The tokenizer reads nearly all of this text as special or unknown tokens.")
        return best

    def _encoded(self, trial: Trial, body: Sequence[str | Ids]) -> Example:
        message = [trial.instruction, *body, trial.question]
        reply = [trial.cue, trial.answer, *itertools.chain(*trial.more)]
        ids, starts = self.chat.encode(message, reply) if self.chat else self.tokenizer.encode_parts(message + reply)
        edges = np.append(starts[1 - len(reply) :], len(ids))
        numbers = [0 if part % 2 else part // 2 + 1 for part in range(len(edges) - 1)]
        return Example(ids, int(len(ids) - edges[0]), np.repeat(numbers, np.diff(edges)) if trial.more else None, trial)


def _with_other_facts(trials: Sequence[Trial], generator: np.random.Generator) -> list[str]:
    """The needles. If none of them holds a fact word for word, the first is left out."""

    def redrawn(character: str) -> str:
        alphabet = next((each for each in _ALPHABETS if character in each), None)
        if not alphabet:
            return "x" if character.isalnum() else character
        return alphabet[(alphabet.index(character) + generator.integers(1, len(alphabet))) % len(alphabet)]

    needles = list(trials[0].needles)
    for trial in trials:
        others = trial.substitutes or ["".join(map(redrawn, fact)) for fact in trial.facts]
        for fact, other in zip(trial.facts, others, strict=True):
            needles = [needle.replace(fact, other) for needle in needles]
    return needles if needles != list(trials[0].needles) else ["", *needles[1:]]


def letters(generator: np.random.Generator, alphabet: str, size: int, count: int) -> list[str]:
    """Random strings, which may repeat."""
    drawn = np.array(list(alphabet))[generator.integers(len(alphabet), size=(count, size))]
    return drawn.view(f"U{size}").ravel().tolist()


def distinct(draw: Callable[[int], list[str]], count: int) -> list[str]:
    found: dict[str, None] = {}
    while len(found) < count:
        found |= dict.fromkeys(draw(count - len(found)))
    return list(found)
