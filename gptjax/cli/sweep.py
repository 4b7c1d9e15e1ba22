"""Train and evaluate a grid of runs, and report on them."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from gptjax.cli import options
from gptjax.cli.report import print_verdicts
from gptjax.system.buckets import as_urls

if TYPE_CHECKING:
    from gptjax.sweep.cells import Grid


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text.strip())):
        raise argparse.ArgumentTypeError(f"write I/N such as 0/4, not {text!r}")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser, example="quick")
    parser.add_argument(
        "--workdir", metavar="DIR", help="the sweep's folder, or a gs:// or s3:// address (default: runs/<config name>)"
    )
    parser.add_argument("--shard", type=_shard, default=(0, 1), metavar="I/N", help="do one Nth of the grid; I from 0")
    parser.add_argument("--plan", action="store_true", help="list the cells and their state, and do nothing")
    options.add_workers(parser)
    options.add_hosts(parser)


def run(arguments: argparse.Namespace) -> int:
    from gptjax.config.files import find_config, load_config
    from gptjax.config.overrides import parse_overrides, run_name
    from gptjax.sweep.cells import expand_sweep
    from gptjax.system.folders import folder_path

    overrides = parse_overrides(arguments.overrides)
    workdir = arguments.workdir or Path("runs") / run_name(find_config(arguments.config).stem, overrides)
    grid = expand_sweep(load_config(arguments.config), folder_path(workdir, "--workdir"), overrides)
    if arguments.plan:
        _print_plan(grid, arguments.shard, arguments.trust_code)
        return 0

    from gptjax.devices import hosts
    from gptjax.sweep.runner import run_grid

    with options.on_all_hosts(arguments):
        outcome = run_grid(grid, arguments.shard, arguments.trust_code, arguments.workers)
    if not hosts.is_first():
        return 0
    if outcome.collection:
        print_verdicts(outcome.collection)
    for cell, reason in outcome.failures.items():
        print(f"Failed: {cell}: {reason}")
    print(
        f"Report: {as_urls(outcome.report)}"
        if outcome.report
        else "This shard is done. The last one writes the report."
    )
    return 1 if outcome.failures else 0


def _print_plan(grid: "Grid", shard: tuple[int, int], trust_code: bool) -> None:
    from gptjax.report.formats import as_text
    from gptjax.report.tables import Table
    from gptjax.sweep.survey import State, Survey

    survey, manifest, rows, notes = Survey(grid, trust_code), grid.manifest, [], []
    findings = survey.of_shard(grid.needed(grid.shard(*shard), manifest.chosen()))
    if not all(tuning.is_decided for tuning in manifest.tunings()):
        notes.append(f"Once the best {manifest.tuned} is known, its other seeds, fine-tunes and evaluations follow.")
    for cell, (state, error) in findings.items():
        config, name = cell.config, cell.name
        if state is State.NEW and error:
            notes.append(f"{name} will fail: {error}")
        elif failure := manifest.failure(name):
            notes.append(f"{name} failed, and will be tried again: {failure}")
        steps = f"{config['train.epochs']} epochs" if config["train.epochs"] else f"{config['train.steps']} steps"
        work = f"{steps} of {config['train.batch_size']} × {config['train.seq_len']}"
        sections = ", ".join(dict.fromkeys(score.title for score in cell.evaluations))
        rows.append([name, work, sections, state.value])
    table = Table(
        f"{len(rows)} cells in {as_urls(manifest.folder)}", ["cell", "training", "scored in", "state"], rows, notes
    )
    print(as_text(table) if rows else "This shard has no cells.", flush=True)
    survey.require_runnable(findings, tokenize=False)
