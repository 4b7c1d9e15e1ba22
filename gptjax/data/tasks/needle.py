"""Keys and their values, hidden in a haystack. After RULER: Hsieh et al. 2024, arXiv:2404.06654."""

import functools
import string
import uuid
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pydantic

from gptjax.data.tasks.base import Trial
from gptjax.data.tasks.probe import Probe, distinct, letters
from gptjax.data.tasks.words import FILLER, listed, word_pairs
from gptjax.errors import UserError

_Some = Annotated[int, pydantic.Field(ge=1, le=64)]


@dataclass(eq=False)
class Needle(Probe):
    keys: _Some = 1  # at least `queries`
    values: _Some = 1  # for each key
    queries: _Some = 1  # the keys that are asked
    haystack: Literal["text", "needles", "filler"] = "text"
    # `abc=1234`, matched exactly; or sentences, and a written answer. `ruler` also draws each trial's depth.
    form: Literal["compact", "sentences", "ruler"] = "compact"
    uuids: Literal["none", "values", "both"] = "none"  # in place of numbers, or of keys as well

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.form == "compact" and self.uuids != "none":
            raise UserError("needle's compact form has no UUIDs. Add form='sentences'.")

    @property
    def between_sentences(self) -> bool:  # type: ignore[override]
        return self.form != "compact"

    @property
    def has_depth(self) -> bool:
        return self.form != "ruler" and self.values == self.queries == 1

    @property
    def answer_tokens(self) -> int | None:
        enough = self.values * self.queries * (16 if self.uuids == "none" else 48)
        return {"compact": None, "sentences": 16 + enough, "ruler": 128}[self.form]

    def _keys(self, generator: np.random.Generator, count: int) -> list[str]:
        if self.form == "compact":
            return letters(generator, string.ascii_lowercase, 3, count)
        return _uuids(generator, count) if self.uuids == "both" else word_pairs(generator, count)

    def _values(self, generator: np.random.Generator, count: int) -> list[str]:
        digits = 4 if self.form == "compact" else 7
        numbers = generator.integers(10 ** (digits - 1), 10**digits, size=count)
        return list(map(str, numbers)) if self.uuids == "none" else _uuids(generator, count)

    @property
    def _noun(self) -> str:
        return "number" if self.uuids == "none" else "code"

    def _needle(self, key: str, value: str) -> str:
        return f"\n{key}={value}" if self.form == "compact" else f"\nA secret {self._noun} for {key} is {value}."

    def trial(self, generator: np.random.Generator) -> Trial:
        return self.questions(generator)[0]

    def questions(self, generator: np.random.Generator) -> list[Trial]:
        keys = distinct(functools.partial(self._keys, generator), max(self.keys, self.queries))
        values = distinct(functools.partial(self._values, generator), len(keys) * self.values)
        pairs = list(zip(keys * self.values, values, strict=True))
        pairs = pairs if self.has_depth else [pairs[n] for n in generator.permutation(len(pairs))]
        needles = [self._needle(*pair) + "\n" * (self.haystack == "text") for pair in pairs]
        choices = [[key] for key in keys] if self.has_depth else [keys[: self.queries]]
        return [self._asking({k: [v for owner, v in pairs if owner == k] for k in own}, needles) for own in choices]

    def _asking(self, asked: dict[str, list[str]], needles: list[str]) -> Trial:
        facts, names, noun = [value for own in asked.values() for value in own], listed(list(asked)), self._noun
        if self.form == "compact":
            (cue, answer), *more = ((f"\n{key}=", " ".join(own)) for key, own in asked.items())
            question = f"\nGive the value of {names}." if self.chat else ""
            return Trial(needles, question, answer, cue, expected=facts, more=more)
        noun, verb = (noun, "is") if len(facts) == 1 else (f"{noun}s", "are")
        return Trial(
            needles,
            instruction=f"Secret {self._noun}s are hidden in the text below. Remember them: a question follows.\n",
            question=f"\nWhat {verb} the secret {noun} for {names} in the text above?",
            cue=f" The secret {noun} for {names} in the text above {verb}",
            answer=f" {', '.join(facts)}",
            expected=facts,
        )

    def lines(self, generator: np.random.Generator, trial: Trial, count: int) -> list[str]:
        if self.haystack != "needles":
            return [FILLER] * (count // 4 + 1) * (self.haystack == "filler")
        count, taken = count // (1 if self.form == "compact" else 4) + 8, "".join(trial.needles)
        pairs = zip(self._keys(generator, count), self._values(generator, count), strict=True)
        return [self._needle(key, value) for key, value in pairs if key not in taken and value not in taken]


def _uuids(generator: np.random.Generator, count: int) -> list[str]:
    return [str(uuid.UUID(bytes=generator.bytes(16), version=4)) for _ in range(count)]
