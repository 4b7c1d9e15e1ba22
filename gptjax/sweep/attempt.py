"""Training and scoring one cell."""

import contextlib
import errno
import os
import traceback
from collections.abc import Iterator, Sequence

import jax

from gptjax.devices import hosts
from gptjax.errors import UserError
from gptjax.evaluation.evaluate import score_models
from gptjax.inference.loading import load_run
from gptjax.position.plugins import Plugin
from gptjax.sweep.cells import Cell
from gptjax.sweep.survey import State, Survey
from gptjax.system import buckets
from gptjax.system.console import log
from gptjax.system.folders import remove, set_aside, within, write_json
from gptjax.training.loop import run_training


def do_cell(cell: Cell, survey: Survey, heading: str = "") -> None:
    """Records the cell's outcome. One failed evaluation does not stop the others."""
    if heading and hosts.is_first():
        log.info(heading)
    failures, plugins = list[str](), list[Plugin]()
    with _noting(failures):
        with hosts.together():
            config = survey.config(cell)
            if hosts.is_first():
                _make_way(cell, survey)
        workdir = buckets.as_urls(survey.manifest.run_path(cell.name))
        plugins = run_training(config, workdir, survey.trust_code).plugins
    hosts.from_first(_score, cell, survey, plugins, failures)
    jax.clear_caches()  # or compiled code would pile up over hundreds of cells


def _make_way(cell: Cell, survey: Survey) -> None:
    manifest = survey.manifest
    if not survey.final_weights(cell):
        manifest.forget_results(cell.name)  # any that there are came from weights that are gone
    if cell.parent and not survey.final_weights(cell.parent):
        raise UserError(f"It starts from {cell.parent.name}, which failed.")
    if cell.parent and survey.examine(cell).state is State.STALE:
        aside = set_aside(manifest.run_path(cell.name), within(manifest.folder, "stale") / cell.name)
        log.warning("It started from an earlier %s, and is set aside as %s.", cell.parent.name, aside)
    survey.forget(cell)


def _score(cell: Cell, survey: Survey, plugins: Sequence[Plugin], failures: list[str]) -> None:
    if not failures and survey.manifest.is_trial(cell.name):
        lines = survey.run(cell).metrics()
        survey.manifest.record_validation(cell.name, lines[-1].get("val_loss") if lines else None)
    for path, options in () if failures else survey.missing_scores(cell).items():
        with _noting(failures, is_alone=True):
            remove(path)
            model = load_run(survey.run(cell), plugins, options.get("dtype"))
            chosen = {name: value for name, value in options.items() if name != "dtype"}
            results, journal = score_models([model], home=path.parent, **chosen)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, results)
            journal.discard()
    survey.manifest.record_outcome(cell.name, buckets.as_urls("\n".join(failures)) or None)


@contextlib.contextmanager
def _noting(failures: list[str], *, is_alone: bool = False) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT)):
            raise  # every other cell would fail too
        if jax.process_count() > 1 and not (is_alone or isinstance(error, hosts.SharedError)):
            raise  # the other hosts may be anywhere
        is_mistake = isinstance(error, UserError)
        failures.append(str(error) if is_mistake else "".join(traceback.format_exception_only(error)).strip())
        if hosts.is_first():
            log.error("Failed: %s", failures[-1], exc_info=not is_mistake)
