"""Picked tokens, chunks and shared beginnings give the losses of one plain pass."""

import numpy as np
import pytest

from gptjax.data.corpus import Documents
from gptjax.data.tasks.catalogue import parse_task
from gptjax.data.tokenizers import ByteTokenizer
from gptjax.evaluation.measure import measure
from gptjax.evaluation.protocols import Window
from gptjax.inference import memory, scoring
from gptjax.inference.scorer import Request, Scorer
from gptjax.inference.streaming import readings
from tests import reference
from tests.support import random_ids, random_model

SCHEMES = [
    "rope(scaling='dynamic:2') + window(size=5, layers='0') + conv",
    "gated_delta(layers='0') + forget(layers='1')",
    "alibi(layers='0') + path(layers='1')",
]


@pytest.mark.parametrize("position", SCHEMES)
def test_wanted_places_equal_one_pass_whole_and_in_shared_chunks(position, monkeypatch):
    model, windows = random_model(position, kv_heads=2), []
    for seed in range(2):
        trunk = random_ids(300, seed)
        windows += [np.append(trunk[:start], random_ids(300 - start, start)) for start in (300, 70, 200, 0)]
    wanted = [np.array([256, 257, 280, 298])] * 7 + [np.array([0, 1, 64, 130, 290])]
    expected = [losses[places] for losses, places in zip(model.score(windows), wanted, strict=True)]
    np.testing.assert_allclose(np.concatenate(model.score(windows, wanted=wanted)), np.concatenate(expected), atol=1e-4)

    read, call = [], Scorer.call
    monkeypatch.setattr(Scorer, "call", lambda *inputs: read.append(inputs[4].size) or call(*inputs))
    monkeypatch.setattr(scoring, "LEAST_FLOPS_TO_SHARE", -np.inf)
    shared = model.score(windows, wanted=wanted, family=4)
    np.testing.assert_allclose(np.concatenate(shared), np.concatenate(expected), atol=1e-4)
    assert read == [64] * (5 + 4 + 2 + 5)


def test_a_window_that_devices_divide_gives_its_wanted_places():
    model, ids, places = random_model("alibi"), random_ids(2100), np.array([0, 255, 256, 1500, 2098])
    np.testing.assert_allclose(model.score([ids], wanted=[places])[0], model.losses(ids)[places], atol=1e-4)


def test_local_layers_under_a_global_one_ask_once_in_a_long_window(monkeypatch):
    model, ids = random_model("window(size=16, layers='0') + conv(sites='AB')"), random_ids(1000)
    expected, picks, call = reference.losses(model.logits(ids), ids)[-4:], [], Scorer.call
    monkeypatch.setattr(Scorer, "call", lambda *inputs: picks.append(inputs[5]) or call(*inputs))
    monkeypatch.setattr(memory, "CHUNK", 128)
    monkeypatch.setattr(memory, "scores_in_chunks", lambda *_: True)
    np.testing.assert_allclose(model.score([ids], wanted=[scoring.last_places(ids, 4)])[0], expected, atol=1e-4)
    assert picks == [0] * 7 + [8]


@pytest.mark.parametrize(("probe", "most"), [("passkey", 0.67), ("needle(keys=4)", 0.37)])
def test_a_trials_depths_and_controls_share_their_text(probe, most):
    task = parse_task(probe)(ByteTokenizer(), random_ids(9000) % 26 + 65)
    examples = task.examples(np.random.default_rng(0), 1024, [0, 0.25, 0.5, 0.75, 1])
    for depth, (ids, size, *_, trial, _) in zip(np.linspace(0, 1, 5), examples, strict=True):
        text = bytes(ids.tolist()).decode()
        assert [text.count(needle) for needle in trial.needles] == [1] * len(trial.needles)
        assert text.index(text[-size:]) / 1024 == pytest.approx(depth, abs=0.05)
    windows = [x.ids for example in examples for x in (example, example.control())]
    batches = [[Request(0, ids, *[scoring.last_places(ids, 6)] * 2, 1023)] for ids in windows]
    assert len(list(readings(batches, 64))) * 64 < most * 10 * 1024


def test_the_loss_by_position_samples_each_bin_evenly():
    class Counting:
        train_length = 16

        def score(self, windows, wanted):
            return [np.float32(places) for places in wanted]  # each loss is its position

    windows, text = [Window(0, n, n + 4097, n + 4093) for n in range(64)], Documents.of([np.zeros(5000, np.int32)])
    losses, bins = measure(Counting(), text, windows, by_position=True)
    assert losses.tolist() == [4092, 4093, 4094, 4095] * 64
    assert [span["tokens"] for span in bins] == [64 * min(span["end"] - span["start"], 32) for span in bins]
    assert [span["loss"] for span in bins] == pytest.approx([(s["start"] + s["end"] - 1) / 2 for s in bins], rel=2e-3)
    assert bins[-1]["loss_low"] < bins[-1]["loss"] < bins[-1]["loss_high"]
