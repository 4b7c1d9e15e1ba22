"""The report: one page, and its figures and tables as files."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from gptjax.errors import UserError, suggest
from gptjax.report import figures
from gptjax.report.findings import findings
from gptjax.report.formats import as_csv, as_latex, as_markdown
from gptjax.report.inspection import inspection_figures, inspection_table
from gptjax.report.page import Page, add
from gptjax.report.probe_figures import gain_figure, probe_figure
from gptjax.report.probe_tables import failure_tables, has_gain, kept_tables, probe_table
from gptjax.report.steps import steps_figure
from gptjax.report.style import as_png, styled
from gptjax.report.tables import Table, loss_table, paired_table, tuning_table, verdict_table
from gptjax.results.entries import Group, Row, lengths_of, probes_of
from gptjax.results.sections import Collection, Section, collect
from gptjax.results.tuning import Tuning
from gptjax.results.verdict import verdict_columns
from gptjax.system.console import log
from gptjax.system.folders import folder_path, read_json, remove, slug, within, write_atomically, write_json


def write_report(
    results: str | Path | Sequence[str | Path], out: str | Path | None = None, *, baseline: str | None = None
) -> Path:
    """Report on every `results.json` in these folders, and return the page's path.

    `out` is by default `report/` in the first folder. `baseline` names the model that others are compared with.
    """
    places = [results] if isinstance(results, str | Path) else results
    return write_collection(collect(places), out or default_folder(places[0]), baseline)


def default_folder(place: str | Path) -> Path:
    path = folder_path(place, "A folder of results")
    return within(path.parent if path.is_file() else path, "report")


def write_collection(collection: Collection, out: str | Path, baseline: str | None = None) -> Path:
    folder, sections = folder_path(out, "--out"), collection.sections
    labels = [group.label for section in sections for group in section.groups]
    if baseline and baseline not in labels:
        raise UserError(f"No model is called {baseline}. {suggest(baseline, dict.fromkeys(labels))}")

    page = Page("How much context can these models use?")
    warnings = collection.warnings + [f"{cell}: {reason}" for cell, reason in collection.failures.items()]
    for section in sections:
        page.bullets(f"Findings: {section.title}" if len(sections) > 1 else "Findings", findings(section.groups))
    page.warnings(warnings)
    files: dict[str, bytes] = {}
    links = add(page.body, "nav")
    with styled():
        for number, section in enumerate(sections, start=1):
            if len(sections) > 1:
                add(links, "a", f"{number}. {section.title}", href=f"#section-{number}")
            add(page.body, "h2", section.title, id=f"section-{number}")
            _SectionWriter(page, files, f"{number}-{slug(section.title)}").write(section, baseline or section.baseline)
            warnings += section.warnings
        for number, inspection in enumerate(collection.inspections, start=len(sections) + 1):
            if sections:
                add(links, "a", f"{number}. Inside attention", href=f"#section-{number}")
            add(page.body, "h2", "Inside attention", id=f"section-{number}")
            _SectionWriter(page, files, f"{number}-attention").write_inspection(inspection)
    for number, tunings in enumerate(collection.tunings, start=1):
        _SectionWriter(page, files, f"tuning-{number}").write_tunings(tunings)
    _replace_files(folder, files | {"report.html": bytes(page)})
    for warning in warnings:
        log.warning(warning)
    return folder / "report.html"


def _replace_files(folder: Path, files: dict[str, bytes]) -> None:
    """What an earlier report wrote, and this one does not, goes: it would pass for current."""
    listing = folder / ".files.json"
    earlier = set(read_json(listing)) if listing.exists() else set()
    for kind in ("figures", "tables"):
        for path in list(within(folder, kind).glob("*")):
            if f"{kind}/{path.name}" in earlier - files.keys():
                remove(path)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, content)
    write_json(listing, dict.fromkeys(files))


@dataclass(frozen=True)
class _SectionWriter:
    page: Page
    files: dict[str, bytes]  # by path within the report
    prefix: str

    def write(self, section: Section, baseline: str | None) -> None:
        groups = section.groups
        add(self.page.body, "p", section.description)
        self.page.warnings(section.warnings)
        self._table("verdict", verdict_table(groups))
        for table in kept_tables(groups):
            self._table("kept", table)
        if by_step := steps_figure(groups):
            self._figure("steps", "By training step", by_step)
        if with_loss := [group for group in groups if lengths_of([group])]:
            self._figure("loss", "Loss by length", figures.loss_by_length(with_loss))
            self._table("loss", loss_table(with_loss), folded=True)
            self._figure("position", "Loss by position", figures.loss_by_position(with_loss))
            self._paired(with_loss, baseline)
        for probe in probes_of(groups):
            self._figure(slug(probe), f"Probe {probe}", probe_figure(groups, probe))
            self._table(slug(probe), probe_table(groups, probe), folded=True)
            if has_gain(groups, probe):
                self._figure(f"{slug(probe)}-gain", f"Probe {probe}: answer gain", gain_figure(groups, probe))
            for table in failure_tables(groups, probe):
                self._table(f"{slug(probe)}-failures", table, folded=True)
            if example := section.examples.get(probe):
                prompt = add(self.page.folded("A prompt, and its answer"), "pre", example["prompt"])
                add(prompt, "mark", example["answer"])
        self._figure("costs", "Speed and memory", figures.costs(groups))

        entries = [
            (
                {"label": g.label, "seed": e.facts["seed"]}
                | {f"grid.{axis}": v for axis, v in (e.place or {}).items()},
                e,
            )
            for g in groups
            for e in g.entries
        ]
        self._csv("verdict", [name | entry.facts | verdict_columns(entry) for name, entry in entries])
        self._csv("loss", [name | row for name, entry in entries for row in entry.rows.values()])
        self._csv("probes", [name | row for name, entry in entries for row in entry.probes])

    def write_inspection(self, inspection: Row) -> None:
        self._table("heads", inspection_table(inspection))
        for name, (heading, figure) in inspection_figures(inspection).items():
            self._figure(name, heading, figure)
        self._csv("heads", inspection["rows"])

    def write_tunings(self, tunings: Sequence[Tuning]) -> None:
        self._table("loss", tuning_table(tunings))
        trials = ((tuning, value, loss) for tuning in tunings for value, loss in tuning.losses.items())
        self._csv("loss", [{"setting": t.label, t.axis: v, "val_loss": x, "best": v == t.best} for t, v, x in trials])

    def _paired(self, groups: Sequence[Group], wanted: str | None) -> None:
        """By default, the baseline is the first of the models that were scored at the most lengths."""
        lengths = lengths_of(groups)
        baseline = max(groups, key=lambda g: (g.label == wanted, sum(bool(g.scored_at(n)) for n in lengths)))
        others = [g for g in groups if g is not baseline and g.pairs_with(baseline)]
        if others and any(map(baseline.scored_at, lengths)):
            self._figure("paired", "Paired differences", figures.paired_differences(others, baseline))
            self._table("paired", paired_table(others, baseline), folded=True)

    def _figure(self, name: str, heading: str, figure: Figure) -> None:
        png, pdf = as_png(figure), io.BytesIO()
        figure.set_layout_engine("none")  # laying out is half the time, and is done
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        for ending, content in (("png", png), ("pdf", pdf.getvalue())):
            self.files[f"figures/{self.prefix}-{name}.{ending}"] = content
        self.page.picture(heading, png)

    def _table(self, name: str, table: Table, *, folded: bool = False) -> None:
        self.page.table(table, folded=folded)
        for ending, text in (("md", as_markdown(table)), ("tex", as_latex(table))):
            self.files[f"tables/{self.prefix}-{name}.{ending}"] = text.encode()

    def _csv(self, name: str, rows: Sequence[Row]) -> None:
        records = [
            {key: value for key, value in row.items() if not key.startswith(("block_", "transcripts"))} for row in rows
        ]
        if records:  # without a byte order mark, Excel misreads accents
            self.files[f"tables/{self.prefix}-{name}.csv"] = as_csv(records).encode("utf-8-sig")
