"""Gains, written answers, key tokens, steps and resuming, against what the model's logits say."""

import json
from pathlib import Path

import numpy as np
import pytest

import gptjax
from gptjax import UserError
from gptjax.data.corpus import Documents
from gptjax.data.tasks.base import Example, Trial
from gptjax.data.tasks.catalogue import RULER, parse_task
from gptjax.evaluation import key_tokens, losses
from gptjax.evaluation.answers import written_answers
from gptjax.evaluation.probes import ProbeSettings
from gptjax.evaluation.protocols import Window
from gptjax.results.verdict import kept_length, ruler_length
from tests import reference
from tests.support import random_model


def test_the_gain_is_a_difference_of_log_probabilities_and_zero_outside_a_window(corpus):
    model, text = random_model("window(size=30)", 64, layers=1), np.array(list(corpus.read_bytes()))
    far, near = gptjax.evaluate(model, [64], data=corpus, probes="needle", trials=8, depths=2)["probes"]

    def log_probability(example):
        return -reference.losses(model.logits(example.ids), example.ids)[-4:].sum()

    task = parse_task("needle")(model.tokenizer, text)
    examples = [task.example(generator, 64, 1) for generator in ProbeSettings(trials=8).generators()]
    expected = np.mean([log_probability(example) - log_probability(example.control()) for example in examples])
    assert near["answer_gain_low"] < near["answer_gain"] == pytest.approx(expected, abs=1e-4)
    assert abs(far["answer_gain"]) < 1e-6 < 0.01 < abs(expected)
    assert [trial["expected"] for trial in near["transcripts"]] == [example.trial.answer for example in examples]


def test_a_written_answer_scores_the_facts_that_greedy_decoding_names_in_time():
    model, prompt = random_model(layers=1), "the cat sat"
    model.weights["head"][:97], model.weights["head"][123:] = 0, 0  # so that it writes letters
    written = model.generate(prompt, 12, temperature=0)[len(prompt) :]

    def answer(*facts, tokens=12):
        example = Example(np.array(list(f"{prompt}!".encode())), 1, trial=Trial(["x"], "?", "!", expected=facts))
        return written_answers(model, [example] * 3, tokens)[2]

    assert answer(written[8:].upper(), "#", written[:2])[:2] == (2, 3)
    assert (answer("#").given, answer(written, tokens=11).right) == (written, 0)


def test_ruler_adds_its_mean_and_says_that_it_is_not_the_leaderboards(cli, corpus, monkeypatch):
    monkeypatch.setattr("gptjax.evaluation.answers._write", lambda _, xs, __: [x.trial.facts[0] for x in xs])
    model = random_model("window(size=4)", 2500, layers=1)
    results = gptjax.evaluate(model, [2500], data=corpus, max_tokens=8, probes="ruler", trials=1, out="out")
    *tasks, mean = results["probes"]
    assert [row["ruler_task"] for row in tasks] == list(RULER)
    assert mean["value"] == pytest.approx((6 + 1 / 4 + 1 / 4 + 1 / 5 + 1 / 10 + 1 / 3) / 11)
    page = gptjax.write_report("out").read_text("utf-8")
    assert "not comparable with the leaderboard" in page
    assert "some wrong answers" in page


def rows_of(*values, low=0.05):
    rows = [{"length": 2**n, "value": value, "value_low": low} for n, value in enumerate(values)]
    return [row | {"status": "ok", "train_length": 2, "trials": 32} for row in rows]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (rows_of(0.6, 0.52, 0.5, 0.6), "2"),
        (rows_of(0.6, 0.9, 0.52), "at least 4"),
        (rows_of(0.6, 0.9) + rows_of(0.6, 0.1), "1"),
        (rows_of(0.06, 0.06), "did not learn the task"),
        (rows_of(0.5, 0.5, low=-0.1), "did not learn the task"),
    ],
)
def test_the_length_that_keeps_85_percent(rows, expected):
    assert str(kept_length(rows)) == expected


def test_rulers_effective_length_may_end_inside_the_training_length():
    curves = (0.9, 0.5, 0.9), (0.9, 0.857, 0.856), (0.9, 0.9), (0.8, 0.9)
    assert [str(ruler_length(rows_of(*curve))) for curve in curves] == ["1", "2", "at least 2", "none"]


def test_key_tokens_are_those_that_the_key_model_gains_on(corpus, monkeypatch):
    monkeypatch.setattr(key_tokens, "LEAST_GAIN", 0.1)
    monkeypatch.setattr(key_tokens, "MOST_LOSS", 6)
    model, judge, text = random_model(layers=1), random_model("none", 64), np.array(list(corpus.read_bytes()))
    results = gptjax.evaluate(model, [16, 64], data=corpus, protocol="key-tokens", key_model=judge, max_tokens=96)

    def last_losses(model, end, length):
        return reference.losses(model.logits(ids := text[end - length - 1 : end]), ids)[-8:]

    expected = []
    for _, end in results["settings"]["anchors"]:
        far, near = last_losses(judge, end, 64), last_losses(judge, end, 15)
        expected += [last_losses(model, end, 16)[(near - far > 0.1) & (far < 6)]]
    assert 5 < len(expected := np.concatenate(expected)) < 48
    assert [row["tokens"] for row in results["rows"]] == [len(expected)] * 2
    assert results["rows"][0]["loss"] == pytest.approx(expected.mean(), abs=1e-4)

    monkeypatch.setattr(key_tokens, "LEAST_GAIN", 99)
    [row] = gptjax.evaluate(model, [64], data=corpus, protocol="key-tokens", key_model=judge, max_tokens=96)["rows"]
    assert (row["status"], row["reason"][:24]) == ("too_short", "No target is a key token")


def test_under_another_tokenizer_a_key_token_lies_wholly_inside_a_span():
    text = Documents(np.zeros(6, int), np.array([0, 6]), np.zeros(1, int), sizes=np.array([2, 3, 1, 4, 2, 2]))
    [keys] = key_tokens.key_targets(text, [Window(0, 0, 6, 1)], [[[3, 10], [12, 14]]])
    assert keys.tolist() == [False, True, True, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "key-tokens"}, "go together"),
        ({"chat": True}, "no effect without --probes"),
        ({"chat": True, "probes": "copy"}, "cannot be put in a chat"),
        ({"chat": True, "probes": "needle"}, "has no chat template"),
    ],
)
def test_options_that_do_not_go_together(options, message, rope_run):
    with pytest.raises(UserError, match=message):
        gptjax.evaluate(rope_run, **options)


def test_the_same_command_resumes_an_evaluation_of_every_step(cli, rope_run, monkeypatch):
    command, measured, measure = ("eval", rope_run, "--step=all", "--lengths=16,32", "--json"), [], losses.measure
    expected = json.loads(cli(*command, "--out=whole")[1])

    def interrupted(*arguments, **options):
        measured.append(arguments)
        if len(measured) == 4:
            raise KeyboardInterrupt
        return measure(*arguments, **options)

    monkeypatch.setattr(losses, "measure", interrupted)
    assert cli(*command, "--out=out")[0] == 130
    status, out, error = cli(*command, "--out=out")
    assert (status, len(measured), "3 of 4 rows" in error, json.loads(out)) == (0, 5, True, expected)
    assert [model["step"] for model in expected["models"]] == [10, 20]
    assert (Path("out/steps.png").exists(), list(Path("out").glob("unfinished*"))) == (True, [])
