"""A sweep spelt out: one cell for each run, and what is to be scored on it."""

import collections
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from gptjax.config.fields import FIELD_TYPES, flatten
from gptjax.config.overrides import apply_overrides
from gptjax.errors import UserError, suggest
from gptjax.evaluation.design import default_lengths
from gptjax.results.manifest import BASE, Manifest, Score
from gptjax.results.tuning import setting_of
from gptjax.sweep.definition import Evaluation, Stage, Sweep, Where, wanted
from gptjax.system.folders import digest, slug

MAX_CELLS = 10_000


@dataclass(frozen=True, eq=False)
class Cell:
    place: Mapping[str, str]  # its value on each axis, and its stage
    config: Mapping[str, Any]  # by dotted path. It is checked when the cell runs, so that it can fail alone
    parent: "Cell | None" = None
    evaluations: dict[Score, dict[str, Any]] = field(default_factory=dict)  # with the options of each

    def words(self, axes: Sequence[str]) -> list[str]:
        """Its place on those axes. A scheme or a named value speaks for itself."""
        return [
            f"{axis.rpartition('.')[2]}={value}" if axis in FIELD_TYPES and axis != "model.position" else value
            for axis, value in self.place.items()
            if axis in axes and (axis, value) != ("stage", BASE)
        ]

    @property
    def name(self) -> str:
        """Of its folder. It does not depend on the grid's other values, so a grid can grow."""
        plain = "-".join(self.words(list(self.place))) or BASE
        return plain if slug(plain) == plain else f"{slug(plain)}-{digest(plain)[:6]}"

    def root(self) -> "Cell":
        """The run that begins its chain."""
        return self.parent.root() if self.parent else self

    def matches(self, where: Where) -> bool:
        return all(self.place[axis] in wanted(values) for axis, values in where.items())

    def continued(self, stage: Stage) -> "Cell":
        inherited = {**self.config, "model.position": "auto", "model.rope_scaling": ""}
        return Cell({**self.place, "stage": stage.name}, apply_overrides(inherited, stage.changes), self)


@dataclass(frozen=True)
class Grid:
    chains: list[list[Cell]]  # a run and its fine-tunes, which one shard must do in order
    manifest: Manifest

    def shard(self, number: int, count: int) -> list[list[Cell]]:
        if not 0 <= number < count:
            raise UserError(f"There is no shard {number}/{count}. Shards count from 0: 0/4 to 3/4 make a whole.")
        units = collections.defaultdict(list)  # a choice on the tuned axis is made within one shard
        for chain in self.chains:
            units[setting_of(chain[0].place, axis) if (axis := self.manifest.tuned) else chain[0]].append(chain)
        return [chain for unit in list(units.values())[number::count] for chain in unit]

    def trials(self, chains: Sequence[list[Cell]]) -> list[list[Cell]]:
        """The runs that try the tuned axis. They are scored only once they are chosen."""
        return [[replace(cell, evaluations={})] for cell, *_ in chains if self.manifest.is_trial(cell.name)]

    def needed(self, chains: Sequence[list[Cell]], chosen: Collection[str]) -> list[list[Cell]]:
        """The chosen runs with their fine-tunes, after the trials that were not chosen."""
        unchosen = [chain for chain in chains if chain[0].name not in chosen]
        return self.trials(unchosen) + [chain for chain in chains if chain[0].name in chosen]

    def foreseen(self) -> list[list[Cell]]:
        """What will be run, if the first value of the tuned axis is chosen."""
        axis, first = self.manifest.tuned or "stage", self.chains[0][0]
        return self.needed(self.chains, {c.name for c, *_ in self.chains if c.place[axis] == first.place[axis]})


def expand_sweep(config: ConfigDict | Mapping, folder: Path, overrides: Mapping[str, Any]) -> Grid:
    base = apply_overrides(flatten(config), overrides)
    if not isinstance(sweep := base.pop("sweep", None), Sweep):
        raise UserError("This config is not a sweep: it should return gptjax.make_sweep(…). For one run, use `train`.")
    for path, (axis, values) in itertools.product(overrides, sweep.axes.items()):
        if all(path in changes for changes in values.values()):
            raise UserError(f"--config.{path} has no effect, since the grid's {axis} sets it. Edit the config.")

    places = itertools.product(*(values.items() for values in sweep.axes.values()))
    chains = [_chain(sweep, base, choices) for choices in itertools.islice(places, MAX_CELLS + 1)]
    cells = [cell for chain in chains for cell in chain]
    if len(cells) > MAX_CELLS:
        raise UserError(f"This sweep has over {MAX_CELLS:,} cells. Split it.")
    for name, uses in collections.Counter(cell.name.lower() for cell in cells).items():
        if uses > 1:
            raise UserError(f"{uses} cells would share the folder {name}. Rename a value or a stage.")
    for title in dict.fromkeys(evaluation.title for evaluation in sweep.evaluations):
        _assign([evaluation for evaluation in sweep.evaluations if evaluation.title == title], cells, sweep.tune)
    labels = dict.fromkeys(score.label for cell in cells for score in cell.evaluations)
    if sweep.baseline and sweep.baseline not in labels:
        raise UserError(
            f"The baseline {sweep.baseline} is none of the sweep's curves. {suggest(sweep.baseline, labels)}"
        )
    scores = {cell.name: list(cell.evaluations) for cell in cells}
    return Grid(chains, Manifest(folder, scores, sweep.baseline, {cell.name: cell.place for cell in cells}, sweep.tune))


def _chain(sweep: Sweep, config: Mapping[str, Any], choices: Sequence[tuple[str, Mapping]]) -> list[Cell]:
    for _, changes in choices:
        config = apply_overrides(config, changes)
    chain = [Cell({axis: name for axis, (name, _) in zip(sweep.axes, choices, strict=True)} | {"stage": BASE}, config)]
    for stage in sweep.stages:
        chain += [cell.continued(stage) for cell in chain if cell.matches({**stage.where, "stage": stage.after})]
    return chain


def _assign(section: Sequence[Evaluation], cells: Sequence[Cell], tuned: str | None) -> None:
    """A section's cells get the same lengths, and with them the same targets."""
    members = [cell for cell in cells if any(cell.matches(evaluation.where) for evaluation in section)]
    if not members:
        raise UserError(f"No cell matches the `where` of the evaluation {section[0].title}.")
    axes = [axis for axis in members[0].place if axis not in ("seed", tuned)]
    varying = [axis for axis in axes if len({cell.place[axis] for cell in members}) > 1]
    trained_at = {cell: n for cell in members if isinstance(n := cell.config["train.seq_len"], int) and n > 0}
    from_scratch = [n for cell, n in trained_at.items() if not cell.parent] or trained_at.values()
    lengths = sorted({*default_lengths(from_scratch), *trained_at.values()})
    for evaluation, cell in itertools.product(section, members):
        if cell.matches(evaluation.where):
            options = {"lengths": tuple(lengths)} | evaluation.options()
            label = ", ".join(cell.words(varying) or cell.words([*{"model.position"} - {tuned}])) or BASE
            score = Score(f"results/{cell.name}/{digest(options)}/results.json", evaluation.title, label)
            cell.evaluations[score] = options
