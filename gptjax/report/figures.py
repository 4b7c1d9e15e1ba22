"""Figures of loss and cost."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from gptjax.report.style import as_png, curve_style, doubling_axis, styled, wrapped
from gptjax.results.entries import Group, lengths_of, loss_measure
from gptjax.results.statistics import paired_change
from gptjax.system.folders import write_atomically

CLOSE_UP = 0.25  # the height of the second panel, which is drawn if the first is over three times as tall
MOST_CURVES, CURVES_IN_A_ROW = 9, 7
LINEAR_WITHIN = 0.01  # of the paired differences' axis


class Curve(NamedTuple):
    label: str
    points: list[tuple[int, float, float, float]]  # x, y, and the ends of the band


def _legend_columns(labels: Sequence[str], room: int) -> int:
    """As many as fit in `room` characters."""
    widths = np.array([len(label) + 10 for label in labels])
    fitting = (n for n in range(1, len(labels) + 1) if sum(map(max, np.array_split(widths, n))) <= room)
    return max(fitting, default=1)


def draw_curves(
    groups: Sequence[Group], curves: Sequence[Curve], xlabel: str, ylabel: str, close_up_from: float | None = 0
) -> tuple[Figure, list[Axes]]:
    """One curve for each group, beside a close-up of the lowest if some have collapsed.

    Many curves are dealt out into rows, each with the others in grey. The panels of the first row come first.
    """
    values = [y for curve in curves for x, y, *_ in curve.points if x >= (close_up_from or 0)] or [0.0]
    close_up = close_up_from is not None and len(curves) > 2 and max(values) - min(values) > 3 * CLOSE_UP
    rows = np.array_split(range(len(curves)), 1 if len(curves) <= MOST_CURVES else -(-len(curves) // CURVES_IN_A_ROW))
    labels = [[wrapped(curves[number].label, 80) for number in row] for row in rows]
    columns = min(_legend_columns(own, 120 if close_up else 80) for own in labels)
    height = (4.4 if len(rows) == 1 else 3.2) + 0.24 * -(-len(rows[0]) // columns)
    figure, panels = Figure(figsize=(11 if close_up else 7.5, height * len(rows)), layout="constrained"), list[Axes]()
    for part, row, own in zip(figure.subfigures(len(rows), squeeze=False).flat, rows, labels, strict=True):
        pair = list(part.subplots(1, 1 + close_up, squeeze=False).flat)
        for axes in pair:
            handles = []
            for number, (group, curve) in enumerate(zip(groups, curves, strict=True)):
                (x, y, low, high), style = np.reshape(curve.points, (-1, 4)).T, curve_style(group.number)
                if number not in row:
                    axes.plot(x, y, color="0.85", linewidth=1, zorder=1)
                    continue
                handles += axes.plot(x, y, **style, markersize=5.5, markevery=(number % 3, 3) if len(x) > 12 else 1)
                axes.fill_between(x, low, high, color=style["color"], alpha=0.13, linewidth=0)
            doubling_axis(axes, (group.facts["train_length"] for group in groups))
            axes.set(xlabel=f"{xlabel} (dotted: training length)", ylabel=ylabel)
        if close_up:
            pair[1].set(title="Close-up", ylim=(min(values) - 0.02, min(values) + CLOSE_UP))
            pair[1].set_xlim(left=close_up_from or None)
        part.legend(handles, own, loc="outside lower center", ncols=columns)
        panels += pair
    return figure, panels


def _band(has_seeds: bool) -> str:
    return "range over seeds" if has_seeds else "95% intervals"


def loss_by_length(groups: Sequence[Group]) -> Figure:
    lengths, (key, unit) = lengths_of(groups), loss_measure(groups)
    has_seeds = any(len(group.entries) > 1 for group in groups)

    def curve(group: Group) -> Curve:
        points = []
        for length in filter(group.scored_at, lengths):
            rows = group.scored_at(length)
            values = [row[key] for row in rows]
            scale = values[0] / (rows[0]["loss"] or 1)
            band = min(values), max(values)
            if not has_seeds and rows[0]["loss_low"] is not None:
                band = rows[0]["loss_low"] * scale, rows[0]["loss_high"] * scale
            points.append((length, statistics.mean(values), *band))
        failed = next((row for row in group.entries[0].rows.values() if row["status"] != "ok"), None)
        return Curve(group.label + (f" ({failed['status']} from {failed['length']:,})" if failed else ""), points)

    figure, panels = draw_curves(groups, [curve(group) for group in groups], "context length in tokens", unit)
    for axes in panels:
        axes.set(xlim=(lengths[0] / 1.15, lengths[-1] * 1.15), xticks=lengths[:: -(-len(lengths) // 8)])
    protocol = next(row["protocol"] for group in groups for row in group.entries[0].rows.values())
    panels[0].set_title(f"Loss by length ({protocol}; bands: {_band(has_seeds)})")
    return figure


def loss_by_position(groups: Sequence[Group]) -> Figure:
    has_seeds = any(len(group.entries) > 1 for group in groups)

    def curve(group: Group) -> Curve:
        if not has_seeds:
            spans = group.entries[0].bins
            return Curve(
                group.label,
                [(s["end"], s["loss"], s.get("loss_low") or s["loss"], s.get("loss_high") or s["loss"]) for s in spans],
            )
        seeds = [{span["end"]: span["loss"] for span in entry.bins} for entry in group.entries]
        losses = {end: [seed[end] for seed in seeds if end in seed] for end in seeds[0]}
        return Curve(group.label, [(end, statistics.mean(v), min(v), max(v)) for end, v in losses.items()])

    half = min(group.facts["train_length"] for group in groups) / 2  # the narrow bins before this are noisy
    figure, panels = draw_curves(
        groups, [curve(group) for group in groups], "tokens of context", "nats per token", half
    )
    panels[0].set_title(f"Loss by position in the longest window (bands: {_band(has_seeds)})")
    return figure


def _model_rows(groups: Sequence[Group], columns: int) -> tuple[Figure, list[Axes]]:
    """Panels side by side, with a line for each model."""
    labels = [wrapped(group.label, 30) for group in groups]
    line = 0.14 + 0.15 * max(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(11, 1.4 + line * len(groups)), layout="constrained")
    panels = list(figure.subplots(1, columns, sharey=True, squeeze=False).flat)
    panels[0].set_yticks(range(len(groups)), labels)
    panels[0].set_ylim(len(groups) - 0.4, -0.6)
    return figure, panels


def paired_differences(groups: Sequence[Group], baseline: Group) -> Figure:
    lengths = list(filter(baseline.scored_at, lengths_of(groups)))
    lengths = [lengths[i] for i in np.unique(np.linspace(0, len(lengths) - 1, 3).round().astype(int))]
    figure, panels = _model_rows(groups, len(lengths))
    for axes, length in zip(panels, lengths, strict=True):
        theirs, reach = baseline.scored_at(length), LINEAR_WITHIN
        for line, group in enumerate(groups):
            if rows := group.scored_at(length):
                change, low, high = paired_change(rows, theirs)
                low, high = (change, change) if low is None else (low, high)
                seeds = [paired_change([row], theirs)[0] for row in rows]
                axes.plot([low, high], [line, line], color="#0072B2", linewidth=2)
                axes.plot(change, line, "o", color="#0072B2", markersize=5)
                axes.plot(seeds * (len(seeds) > 1), [line] * len(seeds) * (len(seeds) > 1), "|k", markersize=8)
                reach = max(reach, -low, high, *map(abs, seeds))
        axes.axvline(0, color="0.3", linewidth=1)
        axes.set_xscale("symlog", linthresh=LINEAR_WITHIN, linscale=0.7)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.tick_params(axis="x", labelsize=8)
        axes.set(title=f"{length:,} tokens", xlim=(-1.5 * reach, 1.5 * reach))
    figure.suptitle(wrapped(f"Loss less that of {baseline.label}, on the same targets: left is better", 110))
    figure.supxlabel(f"nats per token, logarithmic beyond {LINEAR_WITHIN} (bars: 95% intervals; ticks: seeds)", size=10)
    return figure


def costs(groups: Sequence[Group]) -> Figure:
    speeds = [[e.facts["tokens_per_second"] for e in g.entries if e.facts["tokens_per_second"]] for g in groups]
    bars = {"KV cache, bytes for each token (0: a fixed size)": [g.facts["cache_bytes_per_token"] for g in groups]}
    if any(speeds):
        bars = {"Training speed, tokens a second": [statistics.median(s) if s else np.nan for s in speeds]} | bars
    figure, panels = _model_rows(groups, len(bars))
    for axes, (title, values) in zip(panels, bars.items(), strict=True):
        axes.bar_label(axes.barh(range(len(groups)), values, color="#56B4E9"), fmt="{:,.0f}", padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.2 * max(np.nanmax(values), 1)))
        axes.grid(False)
    return figure


def draw_scores(title: str, ylabel: str, scores: Sequence[np.ndarray], path: Path) -> None:
    """A scheme's profile: one curve for each head, against distance."""
    with styled():
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for head, curve in enumerate(scores):
            marks = slice(head * len(curve) // (8 * len(scores)), None, max(len(curve) // 8, 1))
            axes.plot(
                curve,
                **curve_style(head),
                markevery=marks if len(scores) > 1 else [],
                linewidth=1.2,
                label=f"head {head}",
            )
        axes.set_title(title, wrap=True)
        axes.set(xlabel="distance in tokens (a gap is a token that is not seen)", ylabel=ylabel)
        axes.set_xlim(-0.02 * len(scores[0]), 1.02 * len(scores[0]))
        if len(scores) > 1:
            axes.legend()
        write_atomically(path, as_png(figure))
