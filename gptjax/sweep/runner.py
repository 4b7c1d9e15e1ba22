"""A sweep from start to report."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from gptjax.config.schema import Config
from gptjax.devices import hosts
from gptjax.devices.mesh import Cluster
from gptjax.errors import UserError
from gptjax.model.architecture import Architecture
from gptjax.results.manifest import Manifest
from gptjax.results.sections import Collection, collect
from gptjax.sweep.attempt import do_cell
from gptjax.sweep.cells import Cell, Grid
from gptjax.sweep.survey import State, Survey
from gptjax.sweep.workers import run_side_by_side, worker_count
from gptjax.system import buckets
from gptjax.system.console import log
from gptjax.system.folders import within
from gptjax.training.forecast import described_model


class SweepOutcome(NamedTuple):
    report: Path | None  # None while other shards have cells to do
    failures: dict[str, str]  # this shard's cells that failed, and why
    collection: Collection | None = None


def run_grid(
    grid: Grid, shard: tuple[int, int] = (0, 1), trust_code: bool = False, workers: int | None = None
) -> SweepOutcome:
    """On several hosts, all of them train each cell, and the first does the rest and has the outcome."""
    survey, manifest, chains = Survey(grid, trust_code), grid.manifest, grid.shard(*shard)
    trials = grid.trials(chains)
    with contextlib.ExitStack() as stack:

        @functools.cache
        def claim() -> None:
            manifest.write()
            stack.enter_context(_lock(manifest, f"shard-{shard[0]}-of-{shard[1]}"))

        if trials:
            _do_chains(trials, survey, workers, claim)
        chosen = hosts.from_first(_chosen, manifest)
        _do_chains([chain for chain in chains if chain[0].name in chosen], survey, workers, claim)
    return _conclude(manifest, grid.needed(chains, chosen)) if hosts.is_first() else SweepOutcome(None, {})


def _chosen(manifest: Manifest) -> list[str]:
    if manifest.tuned:
        buckets.download(manifest.folder)  # the trials of workers
    return sorted(manifest.chosen())


def _do_chains(chains: Sequence[list[Cell]], survey: Survey, workers: int | None, claim: Callable[[], None]) -> None:
    names = hosts.from_first(_begin, survey, chains, workers, claim)
    to_do = sorted((cell for chain in chains for cell in chain if cell.name in names), key=lambda c: names[c.name])
    chains = [list(chain) for _, chain in itertools.groupby(to_do, Cell.root)]
    count = worker_count(Cluster.present(), len(chains), _models(to_do, survey), workers)
    if count > 1:
        run_side_by_side(chains, survey, count)
    else:
        for number, cell in enumerate(to_do, start=1):
            do_cell(cell, survey, f"\nCell {number} of {len(to_do)}: {cell.name}")


def _begin(
    survey: Survey, chains: Sequence[list[Cell]], workers: int | None, claim: Callable[[], None]
) -> dict[str, int]:
    """Refuse the sweep or claim its shard, and number the cells that are left to do."""
    manifest = survey.manifest
    worker_count(Cluster.present(), 1, (), workers)
    # Cells that were begun go last, in case it was one of them that killed the process.
    findings = survey.of_shard(sorted(chains, key=lambda chain: manifest.run_path(chain[0].name).exists()))
    survey.require_runnable(findings, tokenize=True)
    to_do = [cell for cell, finding in findings.items() if finding.state is not State.FINISHED]

    claim()
    log.info("Sweep: %s, %d cells to do and %d finished.", manifest.folder, len(to_do), len(findings) - len(to_do))
    for cell in to_do:
        manifest.forget_outcome(cell.name)
        if findings[cell].state in (State.STALE, State.WAITING):
            manifest.forget_results(cell.name)  # so that no report shows them beside a new parent's
    return {cell.name: number for number, cell in enumerate(to_do)}


def _models(cells: Sequence[Cell], survey: Survey) -> Iterator[tuple[Architecture, Config]]:
    """Of the cells that can be described yet."""
    for cell in cells:
        with contextlib.suppress(UserError):
            config = survey.config(cell)
            yield described_model(config, None, survey.trust_code)[0], config


def _conclude(manifest: Manifest, chains: Sequence[Sequence[Cell]]) -> SweepOutcome:
    buckets.download(manifest.folder / "results")  # those of workers, and of other shards
    failures = {cell.name: reason for chain in chains for cell in chain if (reason := manifest.failure(cell.name))}
    with filelock.FileLock(within(manifest.folder, ".report.lock")):
        if not all(manifest.is_finished(*cell) or manifest.failure(cell[0]) for cell in manifest.needed().items()):
            return SweepOutcome(None, failures)
        from gptjax.report.write import default_folder, write_collection  # matplotlib is slow to import

        collection = collect([manifest.folder])
        return SweepOutcome(write_collection(collection, default_folder(manifest.folder)), failures, collection)


def _lock(manifest: Manifest, name: str) -> filelock.AcquireReturnProxy:
    try:
        return filelock.FileLock(within(manifest.folder, f".{name}.lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            f"Another process is running this shard of {manifest.folder}. Give each its own --shard."
        ) from None
