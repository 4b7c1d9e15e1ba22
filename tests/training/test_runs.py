import json
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import gptjax
from gptjax import UserError
from gptjax.data.batches import Batches
from gptjax.devices.cpu import Cpu
from gptjax.runs.directory import Run
from gptjax.training import validation
from gptjax.training.step import TrainingStep
from tests.support import (
    ROOT,
    assert_same_weights,
    finish,
    metric_lines,
    prose,
    random_ids,
    start,
    tiny_config,
    train_arguments,
    wait_until,
)


def train_until_crash(config, workdir, step):
    original = Batches.__call__

    def crash(self, number, rows):
        if number == step:
            raise RuntimeError("crash")
        return original(self, number, rows)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="crash"):
        patch.setattr(Batches, "__call__", crash)
        gptjax.train(config, workdir)


@pytest.fixture
def copy(rope_run, tmp_path):
    return shutil.copytree(rope_run, tmp_path / "copy")


def test_a_finished_run(rope_run):
    lines, record = metric_lines(rope_run), Run(rope_run).record
    assert [line["step"] for line in lines] == [5, 10, 15, 20]
    assert lines[-1]["loss"] < lines[0]["loss"] - 1
    [row] = gptjax.evaluate(rope_run, [16], protocol="nonoverlapping")["rows"]
    assert lines[-1]["val_loss"] == pytest.approx(row["loss"], abs=1e-5)
    assert record["config"]["model"]["position"].startswith("rope(base=10000.0, ")
    assert "dense attention" in (rope_run / "train.log").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"optimizer.name": "adamw", "model.dropout": 0.1, "train.dtype": "bfloat16", "model.position": "t5"}
        | {"train.positions": "subset", "train.within_documents": True, "train.sample_tokens": 0},
    ],
)
def test_ten_and_ten_steps_equal_twenty_bit_for_bit(changes, corpus, tmp_path):
    config = tiny_config(corpus, changes)
    gptjax.train(config, tmp_path / "whole")
    train_until_crash(config, tmp_path / "halves", step=18)
    assert Run(tmp_path / "halves").checkpoints.steps() == [10]
    gptjax.train(config | {"train.checkpoint_every": 7}, tmp_path / "halves")
    assert_same_weights(tmp_path / "whole", tmp_path / "halves")
    whole, halves = metric_lines(tmp_path / "whole"), metric_lines(tmp_path / "halves")
    assert [(line["step"], line["loss"]) for line in halves] == [(line["step"], line["loss"]) for line in whole]
    assert [line["seconds"] for line in halves] == sorted(line["seconds"] for line in halves)
    events = EventAccumulator(str(tmp_path / "halves" / "tensorboard"), {"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("train/loss")] == [5, 10, 15, 20]


def test_a_run_saved_on_four_devices_resumes_on_one(corpus, rope_run, tmp_path):
    train_until_crash(tiny_config(corpus), tmp_path / "run", step=12)
    assert finish(start(train_arguments(corpus, tmp_path / "run"), devices=1))[0] == 0
    assert metric_lines(tmp_path / "run")[-1]["val_loss"] == pytest.approx(
        metric_lines(rope_run)[-1]["val_loss"], abs=1e-3
    )


def test_the_same_command_says_finished_and_another_is_refused_with_the_differences(cli, corpus, copy, tmp_path):
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file() and path.name != ".lock"}
    moved = shutil.copy(corpus, tmp_path / "moved.txt")
    status, out, _ = cli(*train_arguments(moved, copy, {"train.log_every": 1, "model.position": "rope(base=1e4)"}))
    assert (status, "already finished" in out) == (0, True)
    status, _, error = cli(*train_arguments(corpus, copy, {"seed": 1, "train.steps": 30}))
    assert (status, "seed: 0 → 1" in error, "train.steps: 20 → 30" in error) == (2, True, True)
    Path(moved).write_text(prose(30_000, seed=1), encoding="utf-8")
    assert "corpus has changed" in cli(*train_arguments(moved, copy))[2]
    assert before == {path: path.read_bytes() for path in before}


def test_a_dtype_chosen_automatically_is_kept(cli, corpus, copy, monkeypatch):
    monkeypatch.setattr(Cpu, "training_dtype", lambda _: "bfloat16")
    assert "already finished" in cli(*train_arguments(corpus, copy, {"train.dtype": "auto"}))[1]


def test_overrides_get_a_directory_of_their_own_and_epochs_set_the_length(cli, corpus):
    arguments = [a for a in train_arguments(corpus, None, {"train.epochs": 0.05}) if "train.steps" not in a]
    status, out, _ = cli(*arguments)
    [run] = Path("runs").iterdir()
    assert (status, run.name.startswith("rope_small-"), "A sample" in out, "gptjax eval" in out) == (
        0,
        True,
        True,
        True,
    )
    assert metric_lines(run)[-1]["step"] == pytest.approx(0.05 * Run(run).record["corpus"]["train_tokens"] / 128, abs=1)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(corpus, tmp_path, monkeypatch):
    original = TrainingStep.__call__

    def poison(self, state, batch, step, stop):
        return original(self, state, batch._replace(weights=batch.weights * (np.nan if step == 13 else 1)), step, stop)

    monkeypatch.setattr(TrainingStep, "__call__", poison)
    with pytest.raises(UserError, match="not finite at step 14. The last good checkpoint is step 10"):
        gptjax.train(tiny_config(corpus), tmp_path)
    assert np.isfinite(gptjax.load(tmp_path).losses(random_ids(9))).all()


@pytest.mark.parametrize("fault", [lambda: np.nan, lambda: np.empty(2**50)], ids=["nan", "memory"])
def test_a_fault_in_a_long_validation_is_recorded_and_training_goes_on(fault, corpus, rope_run, tmp_path, monkeypatch):
    original = validation._OnText.loss
    monkeypatch.setattr(validation._OnText, "loss", lambda *given: fault() if given[-1] == 64 else original(*given))
    gptjax.train(tiny_config(corpus), tmp_path)
    line = metric_lines(tmp_path)[-1]
    assert (line["val_loss_4x"], list(line["not_measured"]), line["val_loss_2x"] > 0) == (None, ["val_loss_4x"], True)
    assert_same_weights(tmp_path, rope_run)


def test_a_run_resumes_with_the_settings_that_save_memory(corpus, copy, rope_run):
    shutil.rmtree(copy / "checkpoints/20")
    gptjax.train(tiny_config(corpus, {"model.remat": True, "train.accumulation": 2}), copy)
    assert metric_lines(copy)[-1]["loss"] == pytest.approx(metric_lines(rope_run)[-1]["loss"], abs=1e-4)


def test_a_custom_scheme_travels_in_the_run_and_needs_trust(cli, corpus, tmp_path):
    config = Path(shutil.copy(ROOT / "configs/custom_scheme.py", tmp_path / "mine.py"))
    arguments = ["train", "--config", config, *train_arguments(corpus, tmp_path / "run")[3:]]
    assert "--trust-code" in cli(*arguments)[1]
    expected = gptjax.load(tmp_path / "run", trust_code=True).logits(random_ids(40))
    config.write_text(config.read_text() + "# a comment\n")
    assert "already finished" in cli(*arguments)[1]
    config.write_text(config.read_text().replace("-jnp.exp", "-2 * jnp.exp"))
    assert "the code differs" in cli(*arguments)[2]

    config.unlink()
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    program = "import gptjax, sys, numpy as np; m = gptjax.load(sys.argv[1], trust_code=True); "
    program += f"np.save('logits', m.logits({random_ids(40).tolist()}))"
    subprocess.run([sys.executable, "-c", program, moved], check=True)
    np.testing.assert_array_equal(np.load("logits.npy"), expected)

    next(moved.glob("plugins/*.py")).write_text("open('executed', 'w')")
    status, _, error = cli("sample", moved)
    assert (status, "--trust-code" in error, Path("executed").exists()) == (2, True, False)


def test_fine_tuning_inherits_remembers_and_can_change_the_scheme(corpus, copy, tmp_path):
    config = {"init_from": str(copy), "data.source": str(corpus), "train.seq_len": 64, "train.batch_size": 4}
    config |= {"train.steps": 1, "optimizer.learning_rate": 1e-9, "train.sample_tokens": 0, "train.eval_tokens": 64}
    ids, original = random_ids(64), gptjax.load(copy)
    extended = gptjax.train(config | {"model.rope_scaling": "yarn:4"}, tmp_path / "yarn")
    assert (extended.train_length, extended.architecture.scheme_label) == (
        64,
        "rope(scaling='yarn:4', original_length=16)",
    )
    np.testing.assert_allclose(extended.logits(ids), original.extended("yarn:4").logits(ids), atol=1e-4)
    np.testing.assert_allclose(extended.extended("none").logits(ids), original.logits(ids), atol=1e-4)

    dropped = gptjax.train(config | {"model.position": "none"}, tmp_path / "none")
    assert dropped.architecture.scheme_label == "none"
    np.testing.assert_allclose(dropped.weights["head"], original.weights["head"], atol=1e-6)
    with pytest.raises(UserError, match="model.width=64, but init_from"):
        gptjax.train(config | {"model.width": 64}, tmp_path / "wide")
    assert Run(tmp_path / "none").record["origin"]["generation"] == 1
    shutil.rmtree(copy)
    assert gptjax.train(config | {"model.position": "none"}, tmp_path / "none").step == 1
    shutil.copytree(tmp_path / "yarn", copy)
    with pytest.raises(UserError, match="not the model that the run started from"):
        gptjax.train(config | {"model.position": "none"}, tmp_path / "none")


def test_a_real_tensorboard_server_shows_the_run(rope_run):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        "-m",
        "tensorboard.main",
        f"--logdir={rope_run}",
        "--host=127.0.0.1",
        f"--port={port}",
        "--load_fast=false",
    ]

    def get(path):
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/data/{path}") as response:
                return json.load(response)
        except OSError:
            return None

    with subprocess.Popen([sys.executable, *command], stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: len(get("plugin/text/text?run=tensorboard&tag=sample") or ()) == 2, server)
            names = {tag.partition("/")[2] for tag in get("plugin/scalars/tags")["tensorboard"]}
            assert names >= {"loss", "learning_rate", "gradient_norm", "tokens_per_second", "loss_2x", "loss_4x"}
            losses = [value for _, _, value in get("plugin/scalars/scalars?run=tensorboard&tag=train/loss")]
            assert losses == pytest.approx([line["loss"] for line in metric_lines(rope_run)])
            assert "model.layers = 1" in get("plugin/text/text?run=tensorboard&tag=config")[0]["text"]
            assert "model.position" in [
                info["name"] for info in get("plugin/hparams/experiment?request={}")["hparamInfos"]
            ]
        finally:
            server.terminate()


def test_mfu_and_a_profiler_trace_on_request(corpus, tmp_path):
    gptjax.train(tiny_config(corpus, {"train.peak_tflops": 0.5, "train.profile_steps": 2}), tmp_path)
    line = metric_lines(tmp_path)[-1]
    flops_per_token = 6 * (12 * 32 * 32 + 257 * 32) + 12 * 32 * (16 + 1) / 2
    assert line["mfu"] == pytest.approx(line["tokens_per_second"] * flops_per_token / (4 * 0.5e12))
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))


def test_a_run_that_keeps_the_state_equals_one_longer_run(corpus, tmp_path):
    steady = {"optimizer.warmup_fraction": 0, "optimizer.final_fraction": 1, "train.sample_tokens": 0}
    config = tiny_config(corpus, steady | {"train.steps": 4})
    gptjax.train(config | {"train.steps": 12}, tmp_path / "long")
    gptjax.train(config, tmp_path / "0")
    for number in (1, 2):
        going_on = config | {"init_from": str(tmp_path / str(number - 1)), "optimizer.keep_state": True}
        gptjax.train(going_on, tmp_path / str(number))
    assert_same_weights(tmp_path / "2", tmp_path / "long")
    for changes, message in [({"optimizer.name": "adamw"}, "name=muon"), ({"model.position": "t5"}, "other weights")]:
        with pytest.raises(gptjax.UserError, match=message):
            gptjax.train(going_on | changes, tmp_path / "refused")
    shutil.rmtree(tmp_path / "1/checkpoints/4/optimizer")
    with pytest.raises(gptjax.UserError, match="damaged"):
        gptjax.train(going_on, tmp_path / "refused")
