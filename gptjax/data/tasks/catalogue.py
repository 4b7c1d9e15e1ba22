"""The tasks by name, and reading `flip_flop(ignore=0.98)`, `FILE.jsonl` or `FILE.py:Class`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gptjax.data.tasks.addition import Addition
from gptjax.data.tasks.base import Task, Trial
from gptjax.data.tasks.common_words import CommonWords
from gptjax.data.tasks.copying import Copy, Reverse
from gptjax.data.tasks.flip_flop import FlipFlop
from gptjax.data.tasks.frequent_words import FrequentWords
from gptjax.data.tasks.induction import Induction
from gptjax.data.tasks.key_value import KeyValue
from gptjax.data.tasks.mqar import Mqar
from gptjax.data.tasks.needle import Needle
from gptjax.data.tasks.passkey import Passkey
from gptjax.data.tasks.probe import Probe
from gptjax.data.tasks.questions import Questions, read_questions
from gptjax.data.tasks.variable_tracking import VariableTracking
from gptjax.data.tokenizers import ByteTokenizer
from gptjax.errors import UserError, suggest
from gptjax.system.folders import digest
from gptjax.system.user_code import blame, execute, read_source
from gptjax.terms import read_terms

TASKS: dict[str, type[Task]] = {
    "passkey": Passkey,
    "key_value": KeyValue,
    "needle": Needle,
    "variable_tracking": VariableTracking,
    "common_words": CommonWords,
    "frequent_words": FrequentWords,
    "copy": Copy,
    "reverse": Reverse,
    "addition": Addition,
    "flip_flop": FlipFlop,
    "induction": Induction,
    "mqar": Mqar,
}
# RULER's eleven synthetic tasks, by the names that reports give them.
RULER = {
    "single 1": "needle(form='ruler', haystack='filler')",
    "single 2": "needle(form='ruler')",
    "single 3": "needle(form='ruler', uuids='values')",
    "multi-key 1": "needle(form='ruler', keys=4)",
    "multi-key 2": "needle(form='ruler', haystack='needles')",
    "multi-key 3": "needle(form='ruler', haystack='needles', uuids='both')",
    "multi-value": "needle(form='ruler', values=4)",
    "multi-query": "needle(form='ruler', queries=4)",
    "variable tracking": "variable_tracking",
    "common words": "common_words",
    "frequent words": "frequent_words",
}
NOT_TASKS = ("repeat", "ruler")  # probes only
RECORD_FILES = (".jsonl", ".ndjson", ".json")
TaskMaker = Callable[..., Task]  # of a tokenizer and a text


def parse_task(text: str) -> TaskMaker:
    """A built-in one. A run's config may be someone else's, so it names no file."""
    return _parse(text, TASKS, "task")


def parse_probe(text: str) -> tuple[TaskMaker, str | None]:
    """Also a digest of the user's file, if there is one."""
    if text.lower().endswith(RECORD_FILES):
        return functools.partial(Questions, records=(records := read_questions(text))), digest(records)
    file, colon, call = text.rpartition(".py:")
    if not colon and not text.endswith(".py"):
        return _parse(text, TASKS, "probe", *NOT_TASKS), None
    module = execute(path := Path(f"{file}.py" if colon else text), source := read_source(path))
    classes = {
        name: kind
        for name, kind in vars(module).items()
        if inspect.isclass(kind) and issubclass(kind, Probe) and kind.__module__ == module.__name__
    }
    if not colon or not classes:
        raise UserError(f"Name a gptjax.Probe that {path} defines, as in {path}:{next(iter(classes), 'Class')}.")
    try:
        for kind in classes.values():
            if "__dataclass_fields__" not in vars(kind):
                dataclasses.dataclass(eq=False)(kind)
        make = _parse(call, classes, "probe")
        _require_trial(make(ByteTokenizer(), np.zeros(0)).trial(np.random.default_rng(0)))  # type: ignore[attr-defined]
    except Exception as error:
        raise blame(error, path) from None
    return make, digest(source.hex())


def _require_trial(trial: Any) -> None:
    if not isinstance(trial, Trial) or any(
        isinstance(x, str) for x in (trial.needles, trial.expected, trial.substitutes)
    ):
        raise UserError(
            "trial must return a gptjax.Trial, whose needles, expected and substitutes are lists of strings."
        )
    if not all(isinstance(text, str) for text in (*trial.needles, trial.question, trial.answer, *trial.expected)):
        raise UserError("A trial's needles, question, answer and expected facts must be strings.")
    if not trial.needles or not trial.answer.strip():
        raise UserError("A trial needs a needle and an answer.")
    if len(trial.substitutes) not in (0, len(trial.facts)):
        raise UserError("A trial's substitutes must be one for each of its facts.")


def _parse(text: str, known: Mapping[str, type[Task]], kind: str, *others: str) -> TaskMaker:
    if len(terms := read_terms(text)) != 1:
        files = ", a FILE.jsonl or FILE.py:Class" if others else ""
        raise UserError(f"The {kind} {text!r} is not understood. Write a name, a call such as needle(keys=4){files}.")
    [(name, arguments)] = terms
    if name in others:
        raise UserError(f"{name} has no fields. Write only its name.")
    if name not in known:
        raise UserError(f"There is no {kind} {name}. {suggest(name, [*known, *others])}")
    fields = known[name].options()
    for argument in arguments.keys() - fields:
        raise UserError(f"{name} has no field {argument!r}. {suggest(argument, fields) if fields else ''}".rstrip())
    make: TaskMaker = functools.partial(known[name], **arguments)
    make(ByteTokenizer(), np.zeros(0))  # so that a bad value is refused before any work
    return make
