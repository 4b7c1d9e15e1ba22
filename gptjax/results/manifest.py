"""A sweep's folder: `sweep.json` lists its cells, and the files beside it say how far each has come."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NotRequired, Self

from typing_extensions import TypedDict

from gptjax.results.tuning import Place, Tuning, setting_of
from gptjax.system.folders import read_json, remove, within, write_json
from gptjax.validation import Finite, RelativePath

MANIFEST = "sweep.json"
FORMAT = 1
BASE = "base"  # the stage that trains from the grid's config


class Score(NamedTuple):
    """One evaluation of one cell."""

    path: str  # of its results.json, within the sweep's folder
    title: str  # of its section
    label: str  # of its curve


class _StoredScore(TypedDict):
    path: RelativePath
    title: str
    label: str


class _StoredManifest(TypedDict):
    format: int
    baseline: str | None
    cells: dict[RelativePath, list[_StoredScore]]
    places: NotRequired[dict[str, dict[str, str]]]
    tuned: NotRequired[str | None]


class _StoredValidation(TypedDict):
    format: int
    loss: Finite | None


class _StoredOutcome(TypedDict):
    format: int
    failure: str | None


@dataclass(frozen=True)
class Manifest:
    folder: Path
    cells: dict[str, list[Score]]
    baseline: str | None
    places: dict[str, Place] = field(default_factory=dict)  # by cell
    tuned: str | None = None  # an axis

    @classmethod
    def read(cls, folder: Path) -> Self:
        record = read_json(folder / MANIFEST, _StoredManifest, FORMAT)
        cells = {
            cell: [Score(s["path"], s["title"], s["label"]) for s in scores] for cell, scores in record["cells"].items()
        }
        return cls(folder, cells, record["baseline"], dict(record.get("places", {})), record.get("tuned"))

    def write(self) -> None:
        cells = {cell: [score._asdict() for score in scores] for cell, scores in self.cells.items()}
        self.folder.mkdir(parents=True, exist_ok=True)
        record = {"format": FORMAT, "baseline": self.baseline, "cells": cells}
        write_json(self.folder / MANIFEST, record | {"places": self.places, "tuned": self.tuned})

    def require_writable(self) -> None:
        """Refuse a link that would lead a sweep's writes out of its folder."""
        for cell, scores in self.cells.items():
            for name in (f"runs/{cell}", f"results/{cell}", *(score.path for score in scores)):
                within(self.folder, name)

    def run_path(self, cell: str) -> Path:
        return self.folder / "runs" / cell

    def results_path(self, cell: str) -> Path:
        return self.folder / "results" / cell

    def _outcome_path(self, cell: str) -> Path:
        return self.results_path(cell) / "outcome.json"

    def record_outcome(self, cell: str, failure: str | None) -> None:
        self.results_path(cell).mkdir(parents=True, exist_ok=True)
        write_json(self._outcome_path(cell), {"format": FORMAT, "failure": failure})

    def forget_outcome(self, cell: str) -> None:
        remove(self._outcome_path(cell))

    def forget_results(self, cell: str) -> None:
        remove(self.results_path(cell))

    def failure(self, cell: str) -> str | None:
        path = self._outcome_path(cell)
        return read_json(path, _StoredOutcome, FORMAT)["failure"] if path.exists() else None

    def is_finished(self, cell: str, scores: Sequence[Score]) -> bool:
        is_scored = all((self.folder / score.path).exists() for score in scores)
        return is_scored and self._outcome_path(cell).exists() and not self.failure(cell)

    def _validation_path(self, cell: str) -> Path:
        return self.results_path(cell) / "validation.json"

    def record_validation(self, cell: str, loss: float | None) -> None:
        """Of a trial's last step."""
        self.results_path(cell).mkdir(parents=True, exist_ok=True)
        write_json(self._validation_path(cell), {"format": FORMAT, "loss": loss})

    def lacks_validation(self, cell: str) -> bool:
        return self.is_trial(cell) and not self._validation_path(cell).exists()

    def is_trial(self, cell: str) -> bool:
        """Whether it tries a value of the tuned axis: a base run of the first seed."""
        if not self.tuned or not (place := self.places.get(cell)):
            return False
        return place.get("stage") == BASE and place.get("seed") == next(iter(self.places.values())).get("seed")

    def tunings(self) -> list[Tuning]:
        axis, trials = self.tuned or "", dict[tuple[str, ...], dict[str, str]]()
        for cell in filter(self.is_trial, self.cells):
            trials.setdefault(setting_of(self.places[cell], axis), {})[self.places[cell].get(axis, "")] = cell

        def loss(cell: str) -> float | None:
            path = self._validation_path(cell)
            return read_json(path, _StoredValidation, FORMAT)["loss"] if path.exists() else None

        def tuning(setting: tuple[str, ...], cells: dict[str, str]) -> Tuning:
            is_decided = all(self.failure(cell) or not self.lacks_validation(cell) for cell in cells.values())
            return Tuning(axis, setting, {value: loss(cell) for value, cell in cells.items()}, is_decided)

        return [tuning(setting, cells) for setting, cells in trials.items()]

    def chosen(self) -> set[str]:
        """The cells that are scored: all, or those with the best value of the tuned axis, where that is known."""
        if not (axis := self.tuned):
            return set(self.cells)
        best = {(tuning.setting, tuning.best) for tuning in self.tunings() if tuning.best is not None}
        return {cell for cell, place in self.places.items() if (setting_of(place, axis), place.get(axis)) in best}

    def needed(self) -> dict[str, list[Score]]:
        """The cells that are to be run, with their scores. A trial that was not chosen has none."""
        chosen = self.chosen()
        return {c: scores * (c in chosen) for c, scores in self.cells.items() if c in chosen or self.is_trial(c)}
