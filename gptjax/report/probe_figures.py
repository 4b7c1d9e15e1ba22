"""Figures of probes: a panel for each model."""

from collections.abc import Sequence
from functools import partial

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gptjax.report.figures import Curve, draw_curves
from gptjax.report.probe_tables import measure_of, percent, ruler_cells
from gptjax.report.style import curve_style, doubling_axis, small_multiples, wrapped
from gptjax.results.entries import Group
from gptjax.results.statistics import over_depths, probe_cells
from gptjax.results.verdict import NOT_LEARNT, probe_limit


def _title(axes: Axes, group: Group, probe: str) -> None:
    """Says where a picture shows a failure to learn, not a limit of the scheme."""
    failed = list(map(partial(probe_limit, probe=probe), group.entries)).count(NOT_LEARNT)
    seeds = f"{failed} of {len(group.entries)} seeds " * (len(group.entries) > 1)
    axes.set_title(wrapped(group.label, 32) + (f"\n({seeds}{NOT_LEARNT})" if failed else ""), size=9)


def _heat_maps(groups: Sequence[Group], probe: str) -> Figure:
    cells: list[dict] = [ruler_cells(group) if probe == "ruler" else probe_cells(group, probe) for group in groups]
    lengths = sorted({length for found in cells for length, _ in found})
    depths = list(dict.fromkeys(depth for found in cells for _, depth in found))  # or RULER's tasks
    figure, panels = small_multiples(len(groups), 1.0 + 0.25 * len(depths), sharey=True)
    colours = matplotlib.colormaps["cividis"].with_extremes(bad="0.93")
    for axes, group, found in zip(panels, groups, cells, strict=True):
        grid = [[found.get((length, depth), "") for length in lengths] for depth in depths]
        values = np.array([[np.nan if isinstance(cell, str) else 100 * cell for cell in line] for line in grid])
        image = axes.imshow(values, colours, vmin=0, vmax=100, aspect="auto")
        for (y, x), value in np.ndenumerate(values):
            text, colour = ("–" if np.isnan(value) else percent(value / 100)), ("white" if value < 55 else "black")
            axes.text(x, y, text, color=colour, ha="center", va="center", size=8 if len(lengths) < 9 else 6)
        inside = sum(length <= group.facts["train_length"] for length in lengths)
        axes.axvline(inside - 0.5, color="#D55E00", linewidth=2)
        axes.set_xticks(range(len(lengths)), [f"{n:,}" for n in lengths], size=8, rotation=45 * (len(lengths) > 5))
        axes.set_yticks(
            range(len(depths)), [f"{x:.0%}" if isinstance(x, int | float) else x or "" for x in depths], size=8
        )
        axes.grid(False)
        _title(axes, group, probe)
    figure.colorbar(
        image, ax=panels, label=f"{measure_of(groups, probe)}, %", aspect=30, shrink=min(8 / len(panels), 1)
    )
    figure.supxlabel("length in tokens (right of the line: past the training length; –: not scored)", size=10)
    figure.supylabel("" if depths == [None] or probe == "ruler" else "depth (0%: the start)", size=10)
    return figure


def _gain_by_distance(groups: Sequence[Group]) -> Figure:
    figure, panels = small_multiples(len(groups), 2.1, sharex=True, sharey=True)
    lengths, handles = sorted({row["length"] for group in groups for row in group.probe("repeat")}), {}
    for axes, group in zip(panels, groups, strict=True):
        distances = {(row["length"], row["depth"]): row["distance"] for row in group.probe("repeat")}
        cells = probe_cells(group, "repeat")
        for number, length in enumerate(lengths):
            points = [(distances[p], gain) for p, gain in cells.items() if p[0] == length and not isinstance(gain, str)]
            [handles[length]] = axes.plot(*np.reshape(points, (-1, 2)).T, **curve_style(number), markersize=4)
        axes.axhline(0, color="0.3", linewidth=0.8)
        doubling_axis(axes, [group.facts["train_length"]])
        axes.tick_params(labelsize=8, labelbottom=True)
        _title(axes, group, "repeat")
    figure.legend(handles.values(), [f"{n:,}" for n in handles], title="window", loc="outside right center")
    figure.supxlabel("distance to the earlier copy, in tokens (dotted: training length)", size=10)
    figure.supylabel("nats gained per token", size=10)
    return figure


def gain_figure(groups: Sequence[Group], probe: str) -> Figure:
    def curve(group: Group) -> Curve:
        gain, low, high = (over_depths(group.probe(probe), f"answer_gain{end}") for end in ("", "_low", "_high"))
        return Curve(group.label, [(n, y, low[n] or y, high[n] or y) for n, y in gain.items() if y is not None])

    groups = [group for group in groups if group.probe(probe)]
    figure, panels = draw_curves(groups, list(map(curve, groups)), "length in tokens", "nats", close_up_from=None)
    for axes in panels:
        axes.axhline(0, color="0.3", linewidth=0.8)
    panels[0].set_title(wrapped(f"Probe {probe}: what its needle adds to the answer's log-probability", 75))
    return figure


def probe_figure(groups: Sequence[Group], probe: str) -> Figure:
    groups = [group for group in groups if group.probe(probe)]
    figure = _gain_by_distance(groups) if probe == "repeat" else _heat_maps(groups, probe)
    figure.suptitle(f"Probe {probe}" + ", mean over seeds" * any(len(group.entries) > 1 for group in groups))
    return figure
