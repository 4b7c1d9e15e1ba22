"""What the tables say. `formats.py` says how they are written."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from gptjax.results.entries import Entry, Group, Row, lengths_of, loss_measure, probes_of
from gptjax.results.statistics import paired_change
from gptjax.results.tuning import Tuning
from gptjax.results.verdict import DEFINITIONS, Limit, limit_of, probe_limit, stable_length, useful_length


class Table(NamedTuple):
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


def _count(number: float | None) -> str:
    unit = max((n for n in range(5) if (number or 0) >= 999.5 * 1000 ** (n - 1)), default=0)
    return f"{number / 1000**unit:.3g}{' kMGT'[unit]}".rstrip() if number else ""


def _memory_limit(facts: Row) -> str:
    if not facts["cache_bytes_per_token"]:
        return f"a fixed {facts['cache_fixed_bytes']:,} B; no limit"
    return f"{facts['cache_bytes_per_token']:,} B a token; {facts['cache_tokens']:,} fit"


def _loss_at_train_length(group: Group, key: str) -> str:
    rows = group.scored_at(group.facts["train_length"])
    return f"{statistics.mean(row[key] for row in rows):.3f}" if rows else ""


def definitions_in(text: str) -> list[str]:
    return [f"{term[0].upper()}{term[1:]}: {meaning}" for term, meaning in DEFINITIONS.items() if term in text]


def verdict_table(groups: Sequence[Group]) -> Table:
    columns: dict[str, Callable[[Entry], Limit]] = {}
    if lengths_of(groups):
        columns |= {"stable length": stable_length, "useful length": useful_length}
    for probe in probes_of(groups):
        name = {"repeat": "repeat distance", "ruler": "RULER's effective length"}.get(
            probe, f"retrieval length, {probe}"
        )
        columns[name] = partial(probe_limit, probe=probe)
    # A stable length counts from this loss, which a scaling may already have spoilt.
    losses = {"loss at 1×": partial(_loss_at_train_length, key=loss_measure(groups)[0])} if lengths_of(groups) else {}
    cells = losses | {name: partial(limit_of, find=find) for name, find in columns.items()}
    headers = ["model", "weights", "FLOPs", "trained at", *cells, "memory limit"]
    rows = [
        [
            g.label,
            _count(g.facts.get("weights")),
            _count(g.facts.get("flops_per_token")),
            f"{g.facts['train_length']:,}",
        ]
        + [*(cell(g) for cell in cells.values()), _memory_limit(g.facts)]
        for g in groups
    ]
    shown = " ".join(cell for line in (headers, *rows) for cell in line)
    notes = definitions_in(shown)
    if "not measured" in shown:
        notes.append("Not measured: it needs a scored row at the training length and, for the loss, fixed-targets.")
    notes += [f"{g.label}: {fault}" for g in groups for fault in g.facts.get("scheme_faults", ())]
    return Table("Verdict, in tokens", headers, rows, notes)


def reasons(groups: Sequence[Group], rows_of: Callable[[Entry], Sequence[Row]]) -> list[str]:
    """For each model and kind of failure, the first reason."""
    notes: dict[tuple[str, str], str] = {}
    for group in groups:
        for row in (row for entry in group.entries for row in rows_of(entry) if row["status"] != "ok"):
            notes.setdefault((group.label, row["status"]), f"{group.label}, {row['status']}: {row['reason']}")
    return list(notes.values())


def _by_length(groups: Sequence[Group], cell: Callable[[Group, int], str]) -> tuple[list[str], list[list[str]]]:
    def or_status(group: Group, length: int) -> str:
        return (
            cell(group, length) if group.scored_at(length) else next((r["status"] for r in group.rows_at(length)), "")
        )

    lengths = lengths_of(groups)
    rows = [[group.label, str(len(group.entries)), *(or_status(group, n) for n in lengths)] for group in groups]
    return ["model", "seeds", *(f"{length:,}" for length in lengths)], rows


def loss_table(groups: Sequence[Group]) -> Table:
    key, unit = loss_measure(groups)

    def cell(group: Group, length: int) -> str:
        values = [row[key] for row in group.scored_at(length)]
        return f"{statistics.mean(values):.3f}" + (f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else "")

    spread = ": mean ± standard deviation over seeds" if any(len(group.entries) > 1 for group in groups) else ""
    notes = reasons(groups, lambda entry: list(entry.rows.values()))
    return Table(f"Loss by length, in {unit}{spread}", *_by_length(groups, cell), notes)


def _interval(value: float, low: float | None, high: float | None) -> str:
    return f"{value:+.3f}" + ("" if low is None else f" ({low:+.3f} to {high:+.3f})")


def paired_table(groups: Sequence[Group], baseline: Group) -> Table:
    def cell(group: Group, length: int) -> str:
        theirs = baseline.scored_at(length)
        return _interval(*paired_change(group.scored_at(length), theirs)) if theirs else ""

    return Table(f"Loss less that of {baseline.label}, in nats per token (95% interval)", *_by_length(groups, cell))


def _row_cells(row: Row) -> list[str]:
    length = f"{row['length']} ({row['length'] / row['train_length']:.3g}×)"
    if row["status"] != "ok":
        return [length, row["status"], *[""] * 5]
    has_change = row["change"] is not None and row["length"] != row["train_length"]
    return [
        length,
        f"{row['loss']:.4f}",
        "too few targets" if row["loss_low"] is None else f"{row['loss_low']:.3f} to {row['loss_high']:.3f}",
        _interval(row["change"], row["change_low"], row["change_high"]) if has_change else "",
        f"{row['perplexity']:.2f}",
        "" if row["bits_per_byte"] is None else f"{row['bits_per_byte']:.3f}",
        f"{row['share_past_train_length']:.0%}",
    ]


def rows_table(groups: Sequence[Group]) -> Table:
    """Every figure of every row, as `eval` prints them."""
    labelled = [(g.label * (n == 0), row) for g in groups for n, row in enumerate(g.entries[0].rows.values())]
    counts = " or ".join(f"{n:,}" for n in sorted({row["tokens"] for _, row in labelled if row["tokens"]}) or [0])
    return Table(
        f"Loss in nats per token: {labelled[0][1]['protocol']}, {counts} targets",
        ["model", "length", "loss", "95% interval", "change from 1×", "perplexity", "bits/byte", "past 1×"],
        [[label, *_row_cells(row)] for label, row in labelled],
        reasons(groups, lambda entry: list(entry.rows.values())),
    )


def tuning_table(tunings: Sequence[Tuning]) -> Table:
    def cell(tuning: Tuning, value: str) -> str:
        loss = tuning.losses.get(value)
        return "none" if loss is None else f"{loss:.4f}"

    values = list(tunings[0].losses)
    rows = [[tuning.label, *(cell(tuning, value) for value in values), tuning.best or ""] for tuning in tunings]
    title = f"Validation loss at the training length, by {tunings[0].axis}, on the first seed"
    return Table(title, ["setting", *values, "best"], rows)
