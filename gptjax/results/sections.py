"""Saved results, sorted into sections within which they compare."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gptjax.errors import UserError
from gptjax.results.entries import Entry, Group, Row, entries_of, lengths_of, over_seeds, probes_of
from gptjax.results.inspection import INSPECTION, read_inspection
from gptjax.results.manifest import MANIFEST, Manifest
from gptjax.results.schema import read_results
from gptjax.results.tuning import Place, Tuning
from gptjax.system.buckets import as_urls
from gptjax.system.folders import folder_path

# Results share a section only if they agree in all of these. The values say how to name a difference.
_COMPARABLE = {
    "fingerprint": "the text",
    "protocol": "the protocol",
    "stride": "the stride",
    "targets": "the targets",
    "anchors": "the targets",
    "max_tokens": "the targets",
    "dtype": "the dtype",
    "trials": "the probes' trials",
    "depths": "the probes' trials",
    "seed": "the probes' trials",
    "chat": "the use of a chat template",
    "probe_files": "the probes' files",
    "key_model": "the key model",
}


@dataclass(frozen=True)
class Section:
    title: str
    settings: Row
    groups: list[Group]
    examples: dict[str, dict[str, str]]
    baseline: str | None  # a sweep's

    @property
    def description(self) -> str:
        settings, entries = self.settings, [entry for group in self.groups for entry in group.entries]
        text = "the runs' validation split" if settings["data"] == "validation" else settings["data"]
        parts = [f"Scored in {settings['dtype']} on {text} (fingerprint {settings['fingerprint'][:12]})."]
        if counts := sorted({row["tokens"] for entry in entries for row in entry.rows.values() if row["tokens"]}):
            stride = f", stride {settings['stride']}" if settings["stride"] else ""
            parts.append(f"Protocol {settings['protocol']}{stride}: {' or '.join(f'{n:,}' for n in counts)} targets.")
        if key := settings.get("key_model"):
            parts.append(
                f"{key['model']} marked them, with {key['long']:,} tokens of context against {key['short']:,}."
            )
        if probes_of(self.groups):
            asked = ", asked through each model's chat template" * settings.get("chat", False)
            parts.append(f"Probes: {settings['trials']} trials for each length, depth and seed{asked}.")
        devices = sorted({f"{e.facts['device']} with {e.facts['device_bytes'] / 1e9:,.0f} GB" for e in entries})
        return " ".join([*parts, f"Device: {', '.join(devices)}."])

    @property
    def warnings(self) -> list[str]:
        corpora: dict[tuple, list[str]] = {}
        for group in self.groups:
            corpora.setdefault((group.facts["corpus"], group.facts["task"]), []).append(group.label)
        warnings = []
        if len(corpora) > 1:
            sets = "; ".join(", ".join(labels) for labels in corpora.values())
            warnings.append(
                f"These models did not all train on the same data, so more than the scheme differs: {sets}."
            )
        if len({group.facts["tokenizer"] for group in self.groups}) > 1 and lengths_of(self.groups):
            warnings.append("The tokenizers differ: a length covers different amounts of text, and loss is per byte.")
        return warnings


class Collection(NamedTuple):
    sections: list[Section]
    failures: dict[str, str]  # the cells of sweeps that have no results, and why
    inspections: Sequence[Row] = ()
    tunings: Sequence[list[Tuning]] = ()  # of each sweep that has a tuned axis

    @property
    def warnings(self) -> list[str]:
        def varies(key: str) -> bool:
            return len({json.dumps(section.settings.get(key)) for section in self.sections}) > 1

        differing = ", ".join(dict.fromkeys(name for key, name in _COMPARABLE.items() if varies(key)))
        warnings = [f"Compare figures within a section only. These differ between sections: {differing}."] * bool(
            differing
        )
        return warnings + [
            f"The best {tuning.axis} for {tuning.label} is {tuning.best}, at the grid's edge. Add a value beyond it."
            for tuning in itertools.chain(*self.tunings)
            if tuning.is_at_edge
        ]


class _Source(NamedTuple):
    path: Path
    title: str | None = None
    label: str | None = None
    sweep: Manifest | None = None
    place: Place | None = None


def _sources(place: Path, failures: dict[str, str]) -> Iterator[_Source]:
    """A sweep's manifest speaks for its folder. Results of cells that have left its grid are not read."""
    if not place.exists():
        raise UserError(f"{place} does not exist.")
    if place.is_file():
        yield _Source(place)
        return
    sweeps = [Manifest.read(path.parent) for path in sorted(place.rglob(MANIFEST))]
    for sweep in sweeps:
        for cell, scores in sweep.needed().items():
            if reason := sweep.failure(cell) or (not sweep.is_finished(cell, scores) and "Not finished."):
                failures[as_urls(sweep.run_path(cell))] = reason
            paths = ((sweep.folder / score.path, score) for score in scores)
            yield from (
                _Source(path, s.title, s.label, sweep, sweep.places.get(cell, {})) for path, s in paths if path.exists()
            )
    for path in sorted(place.rglob("results.json")):
        if not any(path.is_relative_to(sweep.folder / name) for sweep in sweeps for name in ("results", "stale")):
            yield _Source(path)


def _section_key(source: _Source, results: Row) -> str:
    settings = results["settings"]
    # The first so many targets are other text under another tokenizer.
    tokenizer = settings["max_tokens"] and settings["stride"] and results["models"][0]["tokenizer"]
    sweep = source.sweep and str(source.sweep.folder.resolve())  # two sweeps may use one label for different recipes
    return json.dumps([sweep, source.title, tokenizer, *(settings.get(name) for name in _COMPARABLE)])


def collect(places: Sequence[str | Path]) -> Collection:
    failures: dict[str, str] = {}
    folders = [folder_path(place, "A folder of results") for place in places]
    sources = [source for folder in folders for source in _sources(folder, failures)]
    inspections = [read_inspection(path) for folder in folders for path in sorted(folder.rglob(INSPECTION))]
    if not sources and not failures and not inspections:
        where = " or ".join(map(str, places))
        raise UserError(f"There is no results.json in {where}. Run `gptjax eval` or `gptjax sweep` first.")
    found: dict[str, tuple[_Source, Row, list[Entry], dict]] = {}
    for source in sources:
        results = read_results(source.path)
        *_, entries, examples = found.setdefault(_section_key(source, results), (source, results["settings"], [], {}))
        entries += [dataclasses.replace(entry, label=source.label, place=source.place) for entry in entries_of(results)]
        examples |= results["examples"] | examples

    several_sweeps = len({source.sweep.folder for source in sources if source.sweep}) > 1
    numbers: dict[str, int] = {}  # so that a curve looks the same in every section

    def section(source: _Source, settings: Row, entries: list[Entry], examples: dict) -> Section:
        text = "validation text" if settings["data"] == "validation" else Path(settings["data"]).name
        title = source.title or f"{settings['protocol'] if any(e.rows for e in entries) else 'probes'} on {text}"
        title += f" ({as_urls(source.sweep.folder)})" if source.sweep and several_sweeps else ""
        groups = [
            dataclasses.replace(group, number=numbers.setdefault(group.label, len(numbers)))
            for group in over_seeds(entries)
        ]
        return Section(title, settings, groups, examples, source.sweep.baseline if source.sweep else None)

    sweeps = {source.sweep.folder: source.sweep for source in sources if source.sweep and source.sweep.tuned}
    tunings = [sweep.tunings() for sweep in sweeps.values()]
    return Collection([section(*parts) for parts in found.values()], failures, inspections, tunings)
