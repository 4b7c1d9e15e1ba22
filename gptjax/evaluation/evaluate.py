"""Loss and probes against length, for several models and extensions on the same text."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gptjax.config.schema import DataConfig
from gptjax.conformance.vetting import UnsoundScheme
from gptjax.data.corpus import RunningText
from gptjax.errors import UserError
from gptjax.evaluation.design import Design
from gptjax.evaluation.facts import facts
from gptjax.evaluation.jobs import Advance, Job, Journal
from gptjax.evaluation.key_tokens import Contexts, marking_job
from gptjax.evaluation.losses import loss_jobs, with_changes
from gptjax.evaluation.probes import ProbeSettings, probe_jobs, with_ruler_means
from gptjax.evaluation.protocols import Protocol
from gptjax.evaluation.subjects import Model, Steps, checked_lengths, identity, load_models, variants_of
from gptjax.evaluation.texts import texts_for
from gptjax.inference.language_model import LanguageModel
from gptjax.inference.placement import describe_attention
from gptjax.report.evaluation import draw_results
from gptjax.results.entries import Row, entries_of
from gptjax.results.schema import FORMAT, Results
from gptjax.results.store import write_results
from gptjax.results.verdict import verdict
from gptjax.system.console import log
from gptjax.system.folders import folder_path
from gptjax.validation import Cap, Count, checked, several


def evaluate(
    models: Model | Sequence[Model],
    lengths: Sequence[int] | None = None,
    *,
    step: Steps = None,
    out: str | Path | None = None,
    **options: Any,
) -> Results:
    """What `results.json` holds. `step` is a number, "best", "all" or several. For `options`, see `score_models`.

    With `out`, rows are saved there as they come, and the same call resumes. The results and figures follow.
    """
    folder = None if out is None else folder_path(out, "--out")
    results, journal = score_models(load_models(models, step), lengths, home=folder, **options)
    if folder:
        saved = write_results(results, folder)
        journal.discard()
        draw_results(results, saved)
    return results


class _Subject(NamedTuple):
    """One model under one extension."""

    model: LanguageModel
    number: int  # of the model as it was given
    facts: Row
    rows: list[Row]


def score_models(
    models: Sequence[LanguageModel],
    lengths: Sequence[int] | None = None,
    *,
    home: Path | None = None,
    data: str | Path | DataConfig | None = None,
    protocol: Protocol = "fixed-targets",
    stride: int | None = None,
    max_tokens: int | None = None,
    key_model: Model | None = None,
    rope_scaling: str | Sequence[str] = (),
    extend: str | Sequence[str] = (),
    probes: str | Sequence[str] | None = None,
    trials: int = ProbeSettings.trials,
    depths: int = ProbeSettings.depths,
    seed: int = ProbeSettings.seed,
    chat: bool = False,
) -> tuple[Results, Journal]:
    """The results, and the journal in `home` that holds their rows until the caller has saved them.

    Each model is scored as it is, and under each of `rope_scaling`, each of `extend`, and each pair.
    Without `data`, runs are scored on their validation split. `max_tokens` caps a row's targets.
    `probes` are by default the tasks that the models trained on; `trials`, `depths`, `seed` and `chat` are theirs.
    """
    variants, lengths = variants_of(models, rope_scaling, extend), checked_lengths(lengths, models)
    protocol = checked("protocol", Protocol, protocol)
    stride, max_tokens = (checked("stride", Count | None, stride), checked("max_tokens", Cap | None, max_tokens))
    if (protocol == "key-tokens") != (key_model is not None):
        raise UserError("--protocol key-tokens and --key-model go together: that model marks the tokens to score.")
    tasks = [model.run.config.data.task for model in models if model.run and model.run.config.data.task]
    probing = ProbeSettings(several(tasks if probes is None else probes), trials, depths, seed, chat)
    if not probing.probes and probing != ProbeSettings():
        raise UserError("--trials, --depths, --seed and --chat have no effect without --probes.")

    data = DataConfig(source=str(data)) if isinstance(data, str | Path) else data
    if data and data.task:
        raise UserError(f"--data takes text. To score the task, write --probes {data.task}.")
    has_loss = [bool(data or key_model or not probing.probes or _trained_on_text(model)) for model in models]
    if probing.probes and not data and not any(model.run for model in models):
        data = DataConfig()  # a probe needs some text to hide things in
    judges = [] if key_model is None else load_models(key_model)
    texts, fingerprint = texts_for([*models, *judges], data)
    contexts = Contexts.of(judges[0], lengths[-1]) if judges else None
    design = Design(
        texts[: len(models)], lengths, protocol, stride, max_tokens, contexts and contexts.block(lengths[0])
    )
    settings = {
        "data": (data.validation_source or data.source) if data else "validation",
        "fingerprint": fingerprint,
        "special_tokens": {model.name: "none" if model.tokenizer.bos_id is None else "bos" for model in models},
        "dtype": ", ".join(sorted({model.dtype for model in models})),
        "lengths": lengths,
        **design.settings(),
        **probing.stored(),
    }
    if contexts:
        settings["key_model"] = identity(facts(judges[0], judges[0].fingerprint)) | contexts._asdict()
    journal = Journal(home, settings)
    if contexts and (blocks := design.windows(texts[0], lengths[0])):
        [marks] = journal.run("Marking key tokens", [marking_job(judges[0], texts[-1], contexts, texts[0], blocks)])
        design.key_spans = marks["spans"]

    def jobs_of(subject: _Subject) -> Iterator[Job]:
        model, names, text = subject.model, identity(subject.facts), texts[subject.number]
        if has_loss[subject.number]:
            yield from loss_jobs(model, names, text, design, lengths, subject.rows)
        yield from probe_jobs(model, names, RunningText(text), probing, lengths)

    subjects = _subjects(models, variants)
    _run(journal, [(subject, job) for subject in subjects for job in jobs_of(subject)], models, lengths[-1])
    return _assembled(settings, subjects), journal


def _trained_on_text(model: LanguageModel) -> bool:
    """A run that only ever answered a task has no meaningful loss on its validation text."""
    return bool(model.run and not model.run.config.data.task_alone)


def _subjects(models: Sequence[LanguageModel], variants: Sequence[tuple[int, LanguageModel]]) -> list[_Subject]:
    """A model that was given twice counts once."""
    subjects: dict[tuple, _Subject] = {}
    for number, model in variants:
        known: Row = facts(model, models[number].fingerprint) | {"scheme_faults": []}
        with contextlib.suppress(UnsoundScheme):  # each of its rows will say so
            known["scheme_faults"] = [str(fault) for fault in model.require_sound()]
        subjects.setdefault(tuple(identity(known).values()), _Subject(model, number, known, []))
    return list(subjects.values())


def _run(journal: Journal, jobs: Sequence[tuple[_Subject, Job]], models: Sequence[LanguageModel], longest: int) -> None:
    """Fills in each subject's rows."""
    begun: set[int] = set()

    def work(subject: _Subject, job: Job, advance: Advance) -> Row:
        if id(model := subject.model) not in begun:
            begun.add(id(model))
            for earlier in models[: subject.number]:
                earlier.leave_devices()
            scheme, attention = subject.facts["scheme"], describe_attention(model.transformer, longest)
            log.info("Scoring %s: %s, %s, %s at %d.", model.name, scheme, model.dtype, attention, longest)
        return job.work(advance)

    announced = [job._replace(work=functools.partial(work, subject, job)) for subject, job in jobs]
    for row, (subject, _) in zip(journal.run("Scoring", announced), jobs, strict=True):
        subject.rows.extend(row.get("rows", [row]))


def _assembled(settings: Row, subjects: Sequence[_Subject]) -> Results:
    results: Results = {"format": FORMAT, "settings": settings, "models": [subject.facts for subject in subjects]}
    results |= {"rows": [], "positions": [], "probes": [], "examples": {}}
    for _, _, known, rows in subjects:
        for row in rows:
            if bins := row.pop("bins", None):
                results["positions"].append(identity(known) | {"length": row["length"], "bins": bins})
            if example := row.pop("example", None):
                results["examples"].setdefault(row["probe"], example)
        results["rows"] += with_changes([row for row in rows if "probe" not in row])
        probes = [row for row in rows if "probe" in row]
        results["probes"] += with_ruler_means(probes) if "ruler" in settings["probes"] else probes
    results["verdicts"] = [identity(entry.facts) | verdict(entry) for entry in entries_of(results)]
    return results
