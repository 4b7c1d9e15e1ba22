"""Why a model fails: what its attention heads do at each length."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gptjax.config.schema import DataConfig
from gptjax.data.corpus import Documents, RunningText
from gptjax.data.tasks.catalogue import parse_task
from gptjax.data.tasks.probe import Probe
from gptjax.devices.mesh import on_first_device
from gptjax.errors import UserError
from gptjax.evaluation.design import Design
from gptjax.evaluation.facts import facts
from gptjax.evaluation.heads import Summary, distance_edges, summaries
from gptjax.evaluation.probes import ProbeSettings, task_examples
from gptjax.evaluation.status import Unscorable, require_finite, status_of
from gptjax.evaluation.subjects import Model, Steps, checked_lengths, identity, load_models, variants_of
from gptjax.evaluation.texts import texts_for
from gptjax.inference.language_model import LanguageModel
from gptjax.inference.memory import require_room_to_score
from gptjax.report.inspection import save_inspection
from gptjax.results.entries import Entry, Row, apart
from gptjax.results.inspection import FORMAT, Inspection
from gptjax.system.console import progress
from gptjax.system.folders import folder_path
from gptjax.validation import Few, checked

MAPS = 4  # heads of a model that get one
NEEDLE_DEPTH = 0.25


def inspect(
    models: Model | Sequence[Model],
    lengths: Sequence[int] | None = None,
    *,
    data: str | Path | DataConfig | None = None,
    rope_scaling: str | Sequence[str] = (),
    extend: str | Sequence[str] = (),
    windows: int = 4,
    step: Steps = None,
    out: str | Path | None = None,
) -> Inspection:
    """What `inspection.json` holds. With `out`, it is also saved there with its figures.

    Each length reads `windows` of text, which end at the same tokens, and as many trials of a needle.
    """
    loaded, windows = load_models(models, step), checked("windows", Few, windows)
    for model in loaded:
        if not model.architecture.position.attention_layers:
            raise UserError(f"Every layer of {model.name} is recurrent, so it has no attention to inspect.")
    usual = [multiple * model.train_length for model in loaded for multiple in (1, 2, 4)]
    lengths = checked_lengths(usual if lengths is None else lengths, loaded)
    data = DataConfig(source=str(data)) if isinstance(data, str | Path) else data
    texts, fingerprint = texts_for(loaded, data or (None if all(model.run for model in loaded) else DataConfig()))
    queries = max(min(32, lengths[0] // 4), 1)
    design = Design(texts, lengths, "fixed-targets", None, windows * queries, queries)
    variants = variants_of(loaded, rope_scaling, extend)
    groups = apart(Entry(facts(model, loaded[number].fingerprint), {}, [], []) for number, model in variants)
    settings = {"fingerprint": fingerprint, "lengths": lengths, "windows": windows, "queries": queries}
    found: Inspection = {"format": FORMAT, "settings": settings, "rows": [], "decays": [], "maps": [], "skipped": []}
    found["models"] = [{"label": group.label} | identity(group.facts) for group in groups]

    with progress("Inspecting", len(variants) * sum(lengths)) as advance:
        for (number, model), names in zip(variants, found["models"], strict=True):
            for earlier in loaded[:number]:
                earlier.leave_devices()
            by_length = {}
            for length in lengths:
                with status_of(place := names | {"length": length}):
                    by_length[length] = _layers(model, texts[number], design, length, queries, windows)
                found["skipped"] += [place] * (place["status"] != "ok")
                advance(length)
            _add(found, names, by_length)
    if out is not None:
        save_inspection(found, folder_path(out, "--out"))
    return found


def _layers(
    model: LanguageModel, text: Documents, design: Design, length: int, queries: int, trials: int
) -> dict[int, Summary]:
    """Over all the windows. The map is the first window's."""
    model.require_sound()
    model.architecture.require_length(length)
    require_room_to_score(model.transformer, length)
    if not (windows := design.windows(text, length)):
        raise Unscorable("too_short", design.why_too_short(text, length))

    def observed(ids: np.ndarray, marked: np.ndarray) -> dict[int, Summary]:
        model.architecture.require_ids(ids)
        weights = on_first_device(model.device_weights)
        return jax.device_get(summaries(model.transformer, queries, weights, ids.astype(np.int32), marked))

    on_text = [observed(window.ids(text)[:-1], np.zeros((queries, length), bool)) for window in windows]
    on_needles = [observed(*trial) for trial in _needle_trials(model, text, length, queries, trials)]

    def pooled(layer: int) -> Summary:
        mean: Any = jax.tree.map(lambda *values: np.mean(values, axis=0), *(each[layer] for each in on_text))
        require_finite(float(sum(values.sum() for values in mean.figures.values())), length)
        mean.figures["max_logit"] = np.max([each[layer].figures["max_logit"] for each in on_text], axis=0)
        masses = [each[layer].figures["needle_mass"] for each in on_needles]
        mean.figures["needle_mass"] = np.mean(masses, axis=0) if masses else None
        return mean._replace(map=on_text[0][layer].map)

    return {layer: pooled(layer) for layer in on_text[0]}


def _needle_trials(
    model: LanguageModel, text: Documents, length: int, queries: int, trials: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each has its ids, and for each query that predicts the answer, where the needle has that answer.

    A run is asked in the form that it learnt, if it learnt one.
    """
    haystack, own = RunningText(text), model.run and model.run.config.data.task
    task = parse_task(own or "needle")(model.tokenizer, haystack)
    if not (isinstance(task, Probe) and task.has_depth) or task.answer_tokens:
        task = parse_task("needle")(model.tokenizer, haystack)
    try:
        examples = [
            task_examples(task, each, length + 1, [NEEDLE_DEPTH])[0]
            for each in ProbeSettings(trials=trials).generators()
        ]
    except Unscorable:
        return []
    found = []
    for ids, size, *_ in examples:
        starts = np.flatnonzero(
            (np.lib.stride_tricks.sliding_window_view(ids[:-size], size) == ids[-size:]).all(axis=1)
        )
        if len(ids) == length + 1 and len(starts) == 1:
            marked = np.zeros((queries, length), bool)
            marked[-size:, starts[0] : starts[0] + size] = True
            found.append((ids[:-1], marked))
    return found


def _add(found: Inspection, names: Row, by_length: dict[int, dict[int, Summary]]) -> None:
    """Decays are those of the longest length. Maps are of the heads that look farthest there, at both ends."""
    if not by_length:
        return
    rows: list[Row] = [
        names
        | {"length": length, "layer": layer, "head": head}
        | {name: None if values is None else float(values[head]) for name, values in summary.figures.items()}
        for length, layers in by_length.items()
        for layer, summary in layers.items()
        for head in range(len(summary.weight))
    ]
    found["rows"] += rows
    ends, distances = sorted({min(by_length), max(by_length)}), distance_edges(max(by_length))[:-1].tolist()
    longest = [row for row in rows if row["length"] == ends[-1]]
    for row in longest:
        place, summary = (
            {key: row[key] for key in ("label", "length", "layer", "head")},
            by_length[ends[-1]][row["layer"]],
        )
        bias = None if summary.bias is None else _rounded(summary.bias[row["head"]])
        found["decays"].append(
            place | {"distances": distances, "weight": _rounded(summary.weight[row["head"]]), "bias": bias}
        )
    ranked = sorted(longest, key=lambda row: -row["distance"] * (1 - row["first_token_mass"]))
    for row in ranked[:MAPS]:
        for length in ends:
            place = {"label": row["label"], "length": length, "layer": row["layer"], "head": row["head"]}
            found["maps"].append(
                place | {"mass": list(map(_rounded, by_length[length][row["layer"]].map[row["head"]]))}
            )


def _rounded(values: Any) -> list[float | None]:
    return [float(f"{value:.3g}") if np.isfinite(value) else None for value in values]
