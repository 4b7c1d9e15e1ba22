"""What is left to do for each cell, judged by content. `--plan` prints this, and the runner acts on it."""

import contextlib
import enum
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gptjax.config.fields import parse_config
from gptjax.config.schema import STDLIB, Config, DataConfig
from gptjax.data.prepare import prepare_for_scoring
from gptjax.data.sources import local_files
from gptjax.data.tokenizers import ByteTokenizer
from gptjax.errors import UserError
from gptjax.evaluation.design import require_usable_stride
from gptjax.evaluation.probes import ProbeSettings
from gptjax.inference.loading import restore_weights
from gptjax.model.weights import fingerprint
from gptjax.results.manifest import MANIFEST, Manifest
from gptjax.results.schema import read_results
from gptjax.runs.directory import Run
from gptjax.sweep.cells import Cell, Grid
from gptjax.system.buckets import as_urls
from gptjax.training.plan import DifferentRun, foresee, make_plan, require_same_run
from gptjax.validation import several


class State(enum.Enum):
    NEW = "to do"
    BEGUN = "to resume"
    DAMAGED = "damaged: to resume from an earlier checkpoint"
    WAITING = "to train anew if its parent changes"
    STALE = "its parent was replaced: to train anew"
    UNSCORED = "to score"
    FINISHED = "finished"
    CHANGED = "changed since it was trained: refused"


class Finding(NamedTuple):
    state: State
    error: UserError | None = None  # that it will end in


class Survey:
    def __init__(self, grid: Grid, trust_code: bool) -> None:
        self.grid, self.manifest, self.trust_code = grid, grid.manifest, trust_code
        self._weights: dict[Cell, str | None] = {}

    def run(self, cell: Cell) -> Run:
        return Run(self.manifest.run_path(cell.name))

    def config(self, cell: Cell) -> Config:
        origin = {"init_from": as_urls(self.manifest.run_path(cell.parent.name))} if cell.parent else {}
        return parse_config({**cell.config, **origin})

    def final_weights(self, cell: Cell) -> str | None:
        """Their fingerprint, or None unless the run's last step is saved and whole."""
        if cell not in self._weights:
            run, self._weights[cell] = self.run(cell), None
            with contextlib.suppress(UserError):
                self._weights[cell] = fingerprint(restore_weights(run, run.config.train.steps)[1])
        return self._weights[cell]

    def forget(self, cell: Cell) -> None:
        """Call when its run has changed."""
        self._weights.pop(cell, None)

    def examine(self, cell: Cell) -> Finding:
        run = self.run(cell)
        if not run.exists:
            return Finding(State.NEW, self._foreseen_error(cell))
        if cell.parent:
            if not (parent_weights := self.final_weights(cell.parent)):
                return Finding(State.WAITING)
            if parent_weights != (run.record["origin"] or {}).get("weights"):
                return Finding(State.STALE)
        try:
            require_same_run(make_plan(self.config(cell), run, self.trust_code), run)
        except DifferentRun as error:
            return Finding(State.CHANGED, error)
        if not self.final_weights(cell):
            return Finding(State.DAMAGED if run.config.train.steps in run.checkpoints.steps() else State.BEGUN)
        is_finished = self.manifest.is_finished(cell.name, list(cell.evaluations)) and not self.missing_scores(cell)
        is_finished &= not self.manifest.lacks_validation(cell.name)
        return Finding(State.FINISHED if is_finished else State.UNSCORED)

    def _foreseen_error(self, cell: Cell) -> UserError | None:
        """One that shows without tokenizing or loading anything."""
        try:
            config = self.config(cell)
            if not config.init_from:
                foresee(config)
            if config.data.source != STDLIB and "://" not in config.data.source:
                local_files(config.data.source)
        except UserError as error:
            return error
        return None

    def missing_scores(self, cell: Cell) -> dict[Path, dict[str, Any]]:
        """The options of each result that is not there, or is of other weights or another text."""

        def is_current(path: Path, options: dict[str, Any]) -> bool:
            try:
                results = read_results(path)
            except UserError:
                return False
            weights = self.final_weights(cell)
            is_of_run = results["models"][0].get("weights_fingerprint", weights) == weights
            data, files = options.get("data"), _probing(options).stored().get("probe_files")
            is_of_run &= results["settings"].get("probe_files") == files
            return is_of_run and (not data or results["settings"]["fingerprint"] == self._text(data))

        scores = {self.manifest.folder / score.path: options for score, options in cell.evaluations.items()}
        return {path: options for path, options in scores.items() if not is_current(path, options)}

    @functools.cache  # noqa: B019  (a survey lasts as long as its sweep)
    def _text(self, data: str) -> str:
        return prepare_for_scoring(DataConfig(source=data), ByteTokenizer()).validation_fingerprint

    def of_shard(self, chains: Sequence[Sequence[Cell]]) -> dict[Cell, Finding]:
        if (self.manifest.folder / MANIFEST).exists():
            Manifest.read(self.manifest.folder)
        elif Run(self.manifest.folder).exists:
            raise UserError(f"{self.manifest.folder} is a single run. Choose another --workdir.")
        self.manifest.require_writable()
        for options in (
            options for chain in self.grid.chains for cell in chain for options in cell.evaluations.values()
        ):
            _probing(options)
            require_usable_stride(options.get("stride"), options.get("protocol"), options["lengths"])
            if "data" in options:
                self._text(options["data"])
        return {cell: self.examine(cell) for chain in chains for cell in chain}

    def require_runnable(self, findings: dict[Cell, Finding], *, tokenize: bool) -> None:
        """Refuse a config that no longer gives the stored runs, or a fault that all cells share."""
        for state, difference in findings.values():
            if state is State.CHANGED and difference:
                raise difference
        errors = []
        for cell, *_ in self.grid.chains:
            try:
                if foreseen := self._foreseen_error(cell):
                    raise foreseen
                if tokenize:
                    make_plan(self.config(cell), self.run(cell), self.trust_code)
                return
            except UserError as error:
                errors.append(error)
        raise errors[0]


def _probing(options: dict[str, Any]) -> ProbeSettings:
    return ProbeSettings(several(options.get("probes", ())), chat=options.get("chat", False))
