"""Probes: does the model use what lies far back? Every model gets the same seeded trials."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import jax
import numpy as np
import pydantic

from gptjax.data.chat import Chat
from gptjax.data.tasks.base import Example, Haystack, Task
from gptjax.data.tasks.catalogue import RULER, TaskMaker, parse_probe
from gptjax.data.tasks.probe import Probe
from gptjax.data.tokenizers import ByteTokenizer, Tokenizer
from gptjax.errors import UserError
from gptjax.evaluation.answers import Answer, answer_scores, continuation, matched_answers, written_answers
from gptjax.evaluation.jobs import Advance, Job
from gptjax.evaluation.repeat import repeat_figures
from gptjax.evaluation.status import Unscorable, require_finite, status_of
from gptjax.inference.language_model import LanguageModel
from gptjax.model.flops import forward_flops
from gptjax.results.entries import Row
from gptjax.results.schema import PROBE_FIGURES
from gptjax.results.statistics import interval, share_interval
from gptjax.validation import Few, Seed, check_fields

TOKENS_AT_ONCE = 2**24  # of the prompts that exist together


@dataclass(frozen=True)
class ProbeSettings:
    probes: tuple[str, ...] = ()
    trials: Annotated[int, pydantic.Field(ge=1, le=2**16)] = 32
    depths: Few = 5  # evenly spread from the start of the context to its end
    seed: Seed = 0
    chat: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        for name, (make, _) in self._parsed.items():
            if self.chat and not (make and isinstance(make(ByteTokenizer(), np.zeros(0)), Probe)):
                raise UserError(f"{name} asks no question in words, so it cannot be put in a chat. Ask it apart.")

    @functools.cached_property
    def _parsed(self) -> dict[str, tuple[TaskMaker | None, str | None]]:
        names = itertools.chain(*(RULER.values() if name == "ruler" else [name] for name in self.probes))
        return {name: (None, None) if name == "repeat" else parse_probe(name) for name in names}

    def tasks(self, model: LanguageModel, text: Haystack) -> dict[str, Task | None]:
        """By name, with RULER's spelt out. `repeat` is no task."""
        chat = Chat(model.tokenizer, model.name) if self.chat else None
        return {name: make and make(model.tokenizer, text, chat=chat) for name, (make, _) in self._parsed.items()}

    def stored(self) -> Row:
        files = {name: content for name, (_, content) in self._parsed.items() if content}
        always = {"probes": list(self.probes), "trials": self.trials, "depths": self.depths, "seed": self.seed}
        return always | {name: value for name, value in (("chat", self.chat), ("probe_files", files)) if value}

    def generators(self) -> list[np.random.Generator]:
        """One for each trial. Their stream is none of those that training draws from."""
        return [np.random.default_rng([self.seed, 2**16, trial]) for trial in range(self.trials)]


def probe_jobs(
    model: LanguageModel, names: Row, text: Haystack, settings: ProbeSettings, lengths: list[int]
) -> Iterator[Job]:
    """`names` are the fields that each row starts with. A job's `rows` are those of one length, by depth."""

    def rows_of(probe: str, task: Task | None, length: int, depths: list, advance: Advance) -> Row:
        common = names | {"length": length, "probe": probe, "depth": None, "trials": settings.trials}
        common |= {"metric": "exact_match" if task else "loss_gain", **dict.fromkeys(PROBE_FIGURES)}
        figures: list[Row] = [{}] * len(depths)
        with status_of(common):
            model.require_sound()
            model.architecture.require_length(length)
            if task:
                figures = task_figures(model, task, settings, length, [depth or 0.0 for depth in depths], advance)
            else:
                figures = repeat_figures(model, text, settings.generators(), length, depths, advance=advance)
        return {"rows": [common | {"depth": depth} | own for depth, own in zip(depths, figures, strict=True)]}

    # Without a length that it trained at, a failure could not be told from never having learnt the task.
    lengths = [model.train_length] * (lengths[0] > model.train_length) + lengths
    for probe, task in settings.tasks(model, text).items():
        depths = np.linspace(0, 1, settings.depths).tolist() if not task or task.has_depth else [None]
        passes = len(depths) * (1 if task and not isinstance(task, Probe) else 2)
        for length in lengths:
            cost = passes * settings.trials * length, forward_flops(model.architecture, length)
            yield Job([names, probe, length], *cost, functools.partial(rows_of, probe, task, length, depths))


def task_examples(task: Task, generator: np.random.Generator, length: int, depths: Sequence[float]) -> list[Example]:
    """Of one trial."""
    try:
        examples = task.examples(generator, length, depths)
    except UserError as error:  # a `char` vocabulary may lack the task's characters
        raise Unscorable("unsupported", str(error).partition(", which")[0] + ".") from None
    if (needed := max(map(task.length_of, examples))) > length:
        raise Unscorable("too_short", f"The question and its answer need {needed} tokens.")
    return examples


def task_figures(
    model: LanguageModel, task: Task, settings: ProbeSettings, length: int, depths: Sequence[float], advance: Advance
) -> list[Row]:
    """For each depth. `example` is for the results' own field of that name."""
    tokens, generators, count = task.answer_tokens, settings.generators(), len(depths)
    options = {"advance": advance, "request_length": length if tokens else None}  # as in writing, for some scalings
    answers, control_nats, shown = list[Answer](), list[float](), None
    at_once = max(TOKENS_AT_ONCE // (length * count), jax.local_device_count())
    for start in range(0, len(generators), at_once):
        trials = [task_examples(task, each, length, depths) for each in generators[start : start + at_once]]
        examples, shown = list(itertools.chain(*trials)), shown or show_example(trials[0][0], model.tokenizer)
        controls = _controls(model, examples)
        asked = list(itertools.chain(*zip(examples, controls, strict=True))) if controls else examples
        scores = answer_scores(model, asked, family=len(asked) // len(trials), **options)
        require_finite(sum(own[:, 0].sum() for own in scores), length)
        if controls:
            control_nats += [_nats(x.of_answers(own)[:, 0]) for x, own in zip(controls, scores[1::2], strict=True)]
            scores = scores[::2]
        answers += (
            written_answers(model, examples, tokens, scores) if tokens else matched_answers(model, examples, scores)
        )
    has_gain = len(control_nats) == len(answers)
    return [
        _shares(answers[n::count])
        | {"metric": "facts_named" if tokens else "exact_match", "example": shown}
        | (_gain(answers[n::count], control_nats[n::count]) if has_gain else {})
        for n in range(count)
    ]


def _nats(losses: np.ndarray) -> float:
    return float(losses.sum(dtype=np.float64))


def _controls(model: LanguageModel, examples: Sequence[Example]) -> list[Example]:
    """With other facts in their needles, if they have any."""
    try:
        controls = [example.control() for example in examples if example.control]
    except UserError:  # a `char` vocabulary may lack the other facts' characters
        return []
    longest = max((len(control.ids) - 1 for control in controls), default=0)
    return controls if longest <= (model.architecture.position.max_length or longest) else []


def _shares(answers: Sequence[Answer]) -> Row:
    right, asked = np.array([answer[:2] for answer in answers]).T
    bounds = [*share_interval(int(right.sum()), int(asked.sum()))]
    if asked.max() > 1:  # one trial's answers are not independent
        bounds += [end for end in interval(right, asked) if end is not None]
    figures: Row = {"value": float(right.sum() / asked.sum()), "value_low": min(bounds), "value_high": max(bounds)}
    transcripts = [
        {"question": x.question, "expected": x.expected, "answer": x.given, "score": x.right / x.asked} for x in answers
    ]
    return figures | {"answers": int(asked.sum()), "transcripts": transcripts}


def _gain(answers: Sequence[Answer], control_nats: Sequence[float]) -> Row:
    """The answer's log-probability with its needles, less that with other facts in them."""
    gains = np.subtract(control_nats, [_nats(answer.nats) for answer in answers])
    low, high = interval(gains, np.ones(len(gains), int))
    return {"answer_gain": float(gains.mean()), "answer_gain_low": low, "answer_gain_high": high}


def show_example(example: Example, tokenizer: Tokenizer) -> dict[str, str]:
    ids, size, *_ = example.one_question()
    prompt = tokenizer.decode(ids[:-size])
    shown = prompt if len(prompt) <= 600 else f"{prompt[:300]} […] {prompt[-300:]}"
    return {"prompt": shown, "answer": continuation(tokenizer, ids[:-size], ids[-size:])}


def with_ruler_means(rows: Sequence[Row]) -> list[Row]:
    """One model's rows, with RULER's named, and then their mean at each length."""
    titles = {probe: title for title, probe in RULER.items()}
    rows = [row | {"ruler_task": titles[row["probe"]]} if row["probe"] in titles else row for row in rows]

    def mean_at(length: int) -> Row:
        parts = [row for row in rows if "ruler_task" in row and row["length"] == length]
        mean = {k: v for k, v in parts[0].items() if k not in ("ruler_task", "transcripts")}
        mean |= {"probe": "ruler", "metric": "facts_named", **dict.fromkeys(PROBE_FIGURES)}
        if failed := next((row for row in parts if row["status"] != "ok"), None):
            return mean | {"status": failed["status"], "reason": f"{failed['ruler_task']}: {failed['reason']}"}
        # Trial n of every task has one seed, so those go together in the bootstrap.
        scores = np.mean([[trial["score"] for trial in row["transcripts"]] for row in parts], axis=0)
        low, high = interval(scores, np.ones(len(scores), int))
        return mean | {"value": float(scores.mean()), "value_low": low, "value_high": high}

    return [*rows, *map(mean_at, dict.fromkeys(row["length"] for row in rows))]
