"""Whole models against float64 NumPy, with each scheme's formula written out. Tolerance: 2e-4 in logits."""

import math

import jax
import numpy as np
import pytest

from gptjax.kernels.banded import Banded
from gptjax.kernels.blockwise import Blockwise
from gptjax.kernels.dense import Dense
from gptjax.model.transformer import Transformer
from gptjax.position.base import sequential_tokens
from gptjax.position.schemes.alibi import slopes
from gptjax.position.schemes.t5 import T5
from tests import reference
from tests.support import random_ids, random_model

T, HEADS, D, L = 150, 4, 8, 16
i, j = np.arange(T)[:, None], np.arange(T)[None, :]
r = np.maximum(i - j, 0)
THETA = reference.thetas(D)


def plain(q, k):
    return q @ k.T / math.sqrt(D)


def rope(distance=r, frequencies=THETA):
    return lambda p, h, q, k, x: reference.rope_scores(q, k, distance, frequencies)


def biased(bias):
    return lambda p, h, q, k, x: plain(q, k) + bias(p, h, x)


def fire(p, h, x):
    c, threshold = np.exp(p["log_c"]), np.exp(p["log_threshold"])
    progress = np.log(1 + c * r) / np.log(1 + c * np.maximum(i, threshold))
    return np.maximum(progress[..., None] * p["in"] + p["in_bias"], 0) @ p["out"][:, h]


def forget(p, h, x):
    log_gate = -np.log1p(np.exp(-(x @ p["weight"][:, h] + p["offset"][h])))
    return np.array([[log_gate[key + 1 : query + 1].sum() for key in range(T)] for query in range(T)])


def xpos(p, h, q, k, x):
    zeta = np.tile((np.arange(D // 2) * 2 / D + 0.4) / 1.4, 2)
    return plain(reference.turn(q, i * THETA) * zeta ** (i / 512), reference.turn(k, i * THETA) * zeta ** (-i / 512))


def windowed(scores, size, sinks):
    return lambda *arguments: np.where((r < size) | (j < sinks), scores(*arguments), -np.inf)


def llama3(factor, length):
    g = np.clip((length * THETA / (2 * np.pi) - 1) / 3, 0, 1)
    return g * THETA + (1 - g) * THETA / factor


SINK_DISTANCE = np.where(j < 3, np.minimum(r, 10 + 3 - 1 - j), r)
FORMULAS = {
    "none": biased(lambda p, h, x: 0),
    "rope": rope(),
    "rope(fraction=0.5)": rope(frequencies=reference.thetas(D // 2)),
    "rope(p=0.5, base=100)": rope(frequencies=reference.thetas(D, 100) * [1, 1, 0, 0]),
    "rope(scaling='linear:2.5')": rope(r / 2.5),
    "rope(scaling='ntk:4')": rope(frequencies=reference.thetas(D, 1e4 * 4 ** (D / (D - 2)))),
    "rope(scaling='dynamic:2')": rope(frequencies=reference.thetas(D, 1e4 * (2 * T / L - 1) ** (D / (D - 2)))),
    "rope(scaling='llama3:8', original_length=128)": rope(frequencies=llama3(8, 128)),
    "rope(scaling='rerope:12')": rope(np.minimum(r, 12)),
    "rope(scaling='self_extend:12:5')": rope(np.where(r < 12, r, i // 5 - j // 5 + 12 - 12 // 5)),
    "alibi": biased(lambda p, h, x: -reference.alibi_slopes(HEADS)[h] * r),
    "t5": biased(lambda p, h, x: 8 * p["table"][np.vectorize(reference.t5_bucket)(r), h]),
    "kerple": biased(lambda p, h, x: -(0.01 + np.exp(p["a"][h])) * np.log(1 + (0.01 + np.exp(p["c"][h])) * r)),
    "kerple(kernel='power')": biased(lambda p, h, x: -(0.01 + np.exp(p["a"][h])) * r ** (2 / (1 + np.exp(-p["p"][h])))),
    "fire": biased(fire),
    "far_decay(power=2, until=4)": biased(lambda p, h, x: np.log(1 / np.maximum(np.minimum(r, 4 * L), L) ** 2 * L**2)),
    "sandwich": biased(lambda p, h, x: np.cos(r[..., None] * reference.thetas(128)).sum(-1) / (8 * (h + 1) / HEADS)),
    "xpos": xpos,
    "forget": biased(forget),
    "forget(init='authors')": biased(forget),
    "log_scale": lambda p, h, q, k, x: plain(q, k) * np.maximum(1, np.log(i + 1) / np.log(L)),
    "log_scale(kind='scalable')": lambda p, h, q, k, x: plain(q, k) * p["a"][h] * np.log(i + 1),
    "window(size=10)": windowed(biased(lambda p, h, x: 0), 10, 0),
    "rope + window(size=10, sinks=3)": windowed(rope(SINK_DISTANCE), 10, 3),
    "log_scale + alibi + rope": lambda p, h, q, k, x: (
        rope()(p, h, q, k, x) * np.maximum(1, np.log(i + 1) / np.log(L)) - reference.alibi_slopes(HEADS)[h] * r
    ),
}


def assert_matches(model, attention_logits, embed=lambda x: x):
    ids = random_ids(T)
    expected = reference.logits(model.weights, ids, HEADS, attention_logits, embed)
    np.testing.assert_allclose(model.logits(ids), expected, atol=2e-4)


def with_params(model, formula):
    def attention_logits(layer, *rest):
        params = {}
        for name, value in model.weights.get("position", {}).items():
            if name.split(".")[1] in ("shared", str(layer)):
                params[name.split(".")[2]] = np.float64(value)
        return formula(params, *rest)

    return attention_logits


@pytest.mark.parametrize("position", FORMULAS)
def test_attention_formula(position):
    model = random_model(position, L)
    assert_matches(model, with_params(model, FORMULAS[position]))


def run(model, kernel, ids, dtype="float32", **fields):
    tokens = sequential_tokens(len(ids))._replace(**{name: np.int32(value)[None] for name, value in fields.items()})
    hidden, _ = jax.jit(Transformer(model.architecture, dtype, kernel).run)(model.weights, ids[None], tokens)
    return np.asarray(hidden[0]) @ model.weights["head"].T


KERNELS = pytest.mark.parametrize("kernel", [Dense(), Blockwise(16)], ids=str)


@KERNELS
@pytest.mark.parametrize("position", ["rope + window(size=10, sinks=3)", "log_scale + alibi + rope", "forget"])
def test_packed_documents_are_each_as_the_formula_has_it_alone(position, kernel):
    model, ids, index = random_model(position, L, layers=1), random_ids(2 * T), np.tile(np.arange(T), 2)
    alone = [
        reference.logits(model.weights, part, HEADS, with_params(model, FORMULAS[position]))
        for part in np.split(ids, 2)
    ]
    np.testing.assert_allclose(run(model, kernel, ids, position=index, index=index), np.vstack(alone), atol=2e-4)


def test_banded_attention_keeps_packed_documents_apart():
    model, ids, index = random_model("window(size=10)", L, layers=1), random_ids(2 * T), np.tile(np.arange(T), 2)
    formula = with_params(model, FORMULAS["window(size=10)"])
    alone = [reference.logits(model.weights, part, HEADS, formula) for part in np.split(ids, 2)]
    np.testing.assert_allclose(run(model, Banded(), ids, position=index, index=index), np.vstack(alone), atol=2e-4)


@KERNELS
def test_random_positions(kernel):
    model, ids = random_model("sinusoidal + rope + alibi + t5", L, layers=1), random_ids(T)
    positions = np.sort(np.random.default_rng(0).choice(600, T, replace=False))
    gaps, waves = np.maximum(positions[:, None] - positions, 0), [reference.sinusoid(n, 32) for n in positions]

    def formula(p, h, q, k, x):
        bias = 8 * p["table"][np.vectorize(reference.t5_bucket)(gaps), h] - reference.alibi_slopes(HEADS)[h] * gaps
        return rope(gaps)(p, h, q, k, x) + bias

    expected = reference.logits(model.weights, ids, HEADS, with_params(model, formula), lambda x: x * 32**0.5 + waves)
    np.testing.assert_allclose(run(model, kernel, ids, position=positions), expected, atol=2e-4)


@KERNELS
@pytest.mark.parametrize("position", ["log_scale + alibi + rope", "forget", "xpos"])
def test_bfloat16_is_within_its_rounding_of_the_formula(position, kernel):
    model, ids = random_model(position, L, layers=1), random_ids(T)
    expected = reference.logits(model.weights, ids, HEADS, with_params(model, FORMULAS[position]))
    assert 1e-3 < np.linalg.norm(run(model, kernel, ids, "bfloat16") - expected) / np.linalg.norm(expected) < 0.012


def no_position(layer, head, q, k, x):
    return plain(q, k)


def test_sinusoidal():
    waves = np.array([reference.sinusoid(position, 32) for position in range(T)])
    assert_matches(random_model("sinusoidal"), no_position, lambda x: x * math.sqrt(32) + waves)


@pytest.mark.parametrize("stretch", [1, 2.5])
def test_learned_table_and_its_interpolation(stretch):
    size = math.ceil(T / stretch)
    model = random_model(f"absolute(size={size})").extended(extend=f"interpolate:{stretch}")
    table = model.weights["position"]["learned.shared.table"]
    rows = np.array([np.interp(np.arange(T) / stretch, np.arange(size), column) for column in table.T]).T
    assert_matches(model, no_position, lambda x: x + rows)


def test_schemes_apply_to_the_chosen_layers():
    model = random_model("rope(layers='0,1,2/4') + window(size=10, layers='0,1,2/4')", layers=5)
    local = windowed(rope(), 10, 0)
    assert_matches(model, lambda layer, *rest: no_position(layer, *rest) if layer == 3 else local({}, *rest))


def test_published_constants():
    assert slopes(8).tolist() == [1 / 2**n for n in range(1, 9)]
    assert slopes(12)[8] == pytest.approx(2**-0.5)
    for heads in range(1, 40):
        np.testing.assert_allclose(slopes(heads), reference.alibi_slopes(heads))
    assert T5().bucket_of_distance()[[0, 15, 16, 20, 32, 64, 112, 113, 128]].tolist() == [
        0,
        15,
        16,
        17,
        21,
        26,
        30,
        31,
        31,
    ]
