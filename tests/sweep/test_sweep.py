import csv
import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

import gptjax
from gptjax import Evaluation, Stage, UserError
from gptjax.results.sections import collect
from gptjax.runs.checkpoints import Checkpoints
from gptjax.sweep.cells import expand_sweep
from gptjax.sweep.forecast import plan
from gptjax.system.cores import usable_cores
from tests.support import finish, metric_lines, prose, start, tiny_config, train_arguments, wait_until

SWEEP = """
import gptjax

def get_config():
    return gptjax.make_sweep(
        gptjax.default_config(),
        {"model.position": ["rope", "alibbi"], "seed": [0, 1]},
        stages=[gptjax.Stage("longer", {"train.seq_len": 32, "model.rope_scaling": "yarn:2"}, where={"seed": 0})],
        evaluations=[gptjax.Evaluation(lengths=[16, 32], max_tokens=64)],
    )
"""


def checkpoints(folder):
    return {path.relative_to(folder): path.stat().st_mtime_ns for path in Path(folder).rglob("manifest.json")}


def test_shards_failures_stages_and_resuming(cli, corpus):
    Path("grid.py").write_text(SWEEP)
    config = tiny_config(corpus, {"train.sample_tokens": 0})
    sweep = [
        "sweep",
        "--config",
        "grid.py",
        "--workers=1",
        *(f"--config.{path}={value}" for path, value in config.items()),
    ]

    def longer_from(origin):
        changes = {"init_from": origin, "train.seq_len": 32, "model.rope_scaling": "yarn:2"}
        return train_arguments(corpus, "a/runs/rope-seed=0-longer", changes)

    assert cli(*sweep, "--workdir", "a", "--plan")[1].count("to do") == 6
    assert not Path("a").exists()
    status, out, _ = cli(*sweep, "--workdir", "a", "--shard", "1/2")
    assert (status, "Did you mean alibi?" in out, Path("a/report").exists()) == (1, True, False)
    assert sorted(path.name for path in Path("a/runs").iterdir()) == ["rope-seed=1"]

    assert "Report: a/report/report.html" in cli(*sweep, "--workdir", "a", "--shard", "0/2")[1]
    page = Path("a/report/report.html").read_text(encoding="utf-8")
    assert (page.count("Did you mean alibi?"), page.count("which failed")) == (2, 1)
    [section] = collect(["a"]).sections
    assert [(group.label, len(group.entries)) for group in section.groups] == [("rope", 2), ("rope, longer", 1)]
    record = json.loads(Path("a/runs/rope-seed=0-longer/config.json").read_text())
    assert record["origin"]["step"] == 20
    assert "yarn:2" in record["config"]["model"]["position"]

    assert "started from" in cli(*longer_from("a/runs/rope-seed=1"))[2]

    before = checkpoints("a")
    shutil.move("a", "b")
    status, _, error = cli(*sweep, "--workdir", "b", "--config.optimizer.learning_rate=0.1")
    assert (status, "optimizer.learning_rate" in error) == (2, True)
    assert "3 cells to do and 3 finished" in cli(*sweep, "--workdir", "b")[2]
    assert checkpoints("b") == before


def test_a_fault_that_every_cell_shares_is_refused_before_anything_is_written(cli):
    status, _, error = cli("sweep", "--config", "quick", "--config.data.source=missing.txt")
    assert (status, "missing.txt" in error, Path("runs").exists()) == (2, True, False)


def test_a_section_has_one_set_of_lengths():
    config = gptjax.make_sweep(gptjax.default_config(), {"train.seq_len": [64, 128]})
    [first], [second] = expand_sweep(config, Path("x"), {}).chains
    assert (
        [*first.evaluations.values()]
        == [*second.evaluations.values()]
        == [{"lengths": (64, 128, 256, 512, 1024, 2048)}]
    )


def test_the_shards_of_the_full_sweep_cover_it():
    grid = expand_sweep(gptjax.load_config("full"), Path("x"), {})
    names = [cell.name for number in range(7) for chain in grid.shard(number, 7) for cell in chain]
    assert sorted(names) == sorted(grid.manifest.cells)


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({"model.postion": ["rope"]}, {}, "model.position"),
        ({"model.position": "rope"}, {}, "list of values"),
        ({"seed": [0]}, {"stages": [Stage("a", {}, where={"seed": 1})]}, "no seed 1"),
        ({"seed": [0]}, {"stages": [Stage("a", {}, after="b")]}, "no stage b"),
        ({"seed": [0]}, {"evaluations": [Evaluation(lengths=[0])]}, "lengths"),
        ({"seed": [0], "size": {"a": {"seed": 1}}}, {}, "both set seed"),
        ({"seed": [0]}, {"baseline": "rope"}, "none of the sweep's curves"),
    ],
)
def test_mistakes_in_a_sweep_are_named(grid, options, message):
    with pytest.raises(UserError, match=message):
        expand_sweep(gptjax.make_sweep(gptjax.default_config(), grid, **options), Path("x"), {})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", "--config", "quick", "--config.model.position=t5"], "no effect"),
        (["sweep", "--config", "quick", "--shard", "2/2"], "count from 0"),
        (["sweep", "--config", "quick", "--workers", "4000"], "room for"),
        (["sweep", "--config", "rope_small"], "not a sweep"),
        (["train", "--config", "quick"], "is a sweep"),
    ],
)
def test_mistakes_on_the_command_line_are_named(arguments, message, cli):
    status, _, error = cli(*arguments)
    assert (status, message in error) == (2, True)


def test_changed_text_is_scored_again_and_two_sweeps_stay_apart(corpus, tmp_path):
    base, text = gptjax.default_config(), tmp_path / "text.txt"
    base.update_from_flattened_dict(tiny_config(corpus, {"train.sample_tokens": 0}))
    config = gptjax.make_sweep(base, {"seed": [0]}, evaluations=[Evaluation(lengths=[16], data=str(text))])
    for seed, name in enumerate(("before", "after")):
        text.write_text(prose(300, seed), encoding="utf-8")
        assert not gptjax.run_sweep(config, tmp_path / "sweep").failures
        shutil.copytree(tmp_path / "sweep", tmp_path / name)
    after, before, last = (s.groups[0].entries[0].rows[16]["loss"] for s in collect([tmp_path]).sections)
    assert before != after == last


def test_a_damaged_cell_heals_and_a_fine_tune_of_a_replaced_parent_is_stale(cli, corpus):
    Path("grid.py").write_text(SWEEP.replace(', "alibbi"', "").replace("[0, 1]", "[0]"))
    config = tiny_config(corpus, {"train.sample_tokens": 0})
    sweep = ["sweep", "--config=grid.py", "--workdir=a", *(f"--config.{p}={value}" for p, value in config.items())]
    parent, child = Path("a/runs/rope-seed=0"), Path("a/runs/rope-seed=0-longer")
    assert cli(*sweep)[0] == 0
    before = checkpoints(child)

    (parent / "checkpoints/20/manifest.json").write_text("{")
    assert "damaged" in cli(*sweep, "--plan")[1]
    assert (cli(*sweep)[0], checkpoints(child)) == (0, before)

    shutil.rmtree(parent)
    changed = [*sweep, "--config.optimizer.learning_rate=0.02"]
    assert "to train anew" in cli(*changed, "--plan")[1]
    assert cli(*changed)[0] == 0
    assert json.loads((child / "config.json").read_text())["origin"]["weights"] == gptjax.load(parent).fingerprint
    assert checkpoints("a/stale/rope-seed=0-longer") == before


def test_a_signal_during_a_runs_last_save_still_stops_the_sweep(corpus, tmp_path, monkeypatch):
    base, save = gptjax.default_config(), Checkpoints.save
    base.update_from_flattened_dict(tiny_config(corpus, {"train.sample_tokens": 0}))

    def save_and_signal(self, progress, items):
        if progress.step == 20:
            os.kill(os.getpid(), signal.SIGTERM)
        save(self, progress, items)

    monkeypatch.setattr(Checkpoints, "save", save_and_signal)
    with pytest.raises(KeyboardInterrupt):
        gptjax.run_sweep(gptjax.make_sweep(base, {"seed": [0, 1]}), tmp_path, workers=1)
    assert [gptjax.load(run).step for run in (tmp_path / "runs").iterdir()] == [20]


@pytest.mark.skipif(usable_cores() < 2, reason="two workers need two cores")
def test_a_crashed_worker_costs_one_cell_and_a_signal_saves_the_others(corpus, tmp_path):
    grid = '{"train.steps": [10**6, 10**6 + 1, 20]}'
    text = f"gptjax.make_sweep(gptjax.default_config(), {grid}, evaluations=[gptjax.Evaluation(lengths=[16])])"
    (tmp_path / "grid.py").write_text(f"import gptjax\nget_config = lambda: {text}")
    config = tiny_config(corpus, {"train.sample_tokens": 0, "train.eval_every": 10**6, "train.checkpoint_every": 10**6})
    overrides = [f"--config.{path}={value}" for path, value in config.items() if path != "train.steps"]
    with (tmp_path / "log").open("w") as log:
        sweep = start(["sweep", "--config=grid.py", "--workdir=.", "--workers=2", *overrides], cwd=tmp_path, stderr=log)
    try:
        wait_until(lambda: len(list(tmp_path.glob("runs/*/metrics.jsonl"))) == 2, sweep)
        workers = psutil.Process(sweep.pid).children()
        assert not {*workers[0].cpu_affinity()} & {*workers[1].cpu_affinity()}
        workers[0].kill()
        wait_until((tmp_path / "results/steps=20/outcome.json").exists, sweep)
    finally:
        sweep.terminate()
    assert finish(sweep)[0] == 143
    failures = [json.loads(path.read_text())["failure"] for path in sorted(tmp_path.glob("results/*/outcome.json"))]
    assert failures == ["Its process ended with status -9: Killed", None]
    assert len(list(tmp_path.glob("runs/steps=100000?/checkpoints/[0-9]*"))) == 1
    assert not workers[1].is_running()


def test_a_tuned_axis_goes_on_with_the_best_value_of_the_first_seed(corpus, tmp_path):
    base = gptjax.default_config()
    base.update_from_flattened_dict(tiny_config(corpus, {"train.sample_tokens": 0, "train.eval_every": 20}))
    grid = {"optimizer.learning_rate": [1e-5, 1e-2], "seed": [3, 4]}
    config = gptjax.make_sweep(base, grid, tune="optimizer.learning_rate", evaluations=[Evaluation(lengths=[16])])
    outcome = gptjax.run_sweep(config, tmp_path, workers=1)
    names = ["learning_rate=0.01-seed=3", "learning_rate=0.01-seed=4", "learning_rate=1e-05-seed=3"]
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == names
    [[tuning]], [section] = outcome.collection.tunings, outcome.collection.sections
    assert tuning.losses["1e-05"] == metric_lines(tmp_path / "runs" / names[2])[-1]["val_loss"] > tuning.losses["0.01"]
    assert ([len(group.entries) for group in section.groups], outcome.failures) == ([2], {})
    assert "is 0.01, at the grid's edge" in outcome.report.read_text("utf-8")
    assert not tuning._replace(losses={"0.1": 2, "1e-3": 3, "0.01": 1}).is_at_edge
    rows = csv.DictReader((tmp_path / "report/tables/1-Results-loss.csv").read_text("utf-8-sig").splitlines())
    assert [(row["grid.optimizer.learning_rate"], row["grid.seed"]) for row in rows] == [("0.01", "3"), ("0.01", "4")]
    assert plan(config, {})["tokens"] == 3 * 20 * 8 * 16
    with pytest.raises(UserError, match="seq_len cannot be tuned"):
        gptjax.make_sweep(base, {"train.seq_len": [8, 16]}, tune="train.seq_len")
