from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest

import gptjax
from gptjax.position.angles import rotate
from gptjax.position.catalogue import BUILT_IN, name_of
from gptjax.position.syntax import parse
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("shorter_checks")
NOT_SHIFT_INVARIANT = ["learned", "sinusoidal + fire"]
# A sum passes only if its terms do, and takes no longer to check than one of them.
SHIFT_INVARIANT = [
    "none + alibi + nape + kerple + forget",
    "rope(scaling='dynamic:2') + log_scale(kind='scalable') + kerple(kernel='power') + sandwich + bam",
    "xpos + log_scale + window + far_decay(length=2, until=3)",
    "rope(scaling='rerope:6') + window(size=8, sinks=3) + t5 + forget",
    "scale_invariant + rope(p=0.75) + conv",
    "stick_breaking + window(size=20)",
    "cope(positions=9) + alibi",
    "gated_delta(layers='0') + path(layers='1')",
]


@pytest.mark.parametrize("position", NOT_SHIFT_INVARIANT + SHIFT_INVARIANT)
def test_built_in_schemes_keep_the_contract(position):
    report = gptjax.check_scheme(position)
    assert report.passed, str(report)
    assert report.shift_invariant == (position in SHIFT_INVARIANT)


def test_those_are_all_the_built_in_schemes():
    assert {name_of(scheme) for scheme in parse(" + ".join(NOT_SHIFT_INVARIANT + SHIFT_INVARIANT))} == set(BUILT_IN)


class LeaksTheFuture(gptjax.Scheme):
    def embed(self, params, x, tokens):
        return x + x.mean(axis=0)


class PositionsFromShapes(gptjax.Scheme):
    def bias(self, params, tile):
        queries, keys = tile.distance.shape
        return -0.5 * jnp.abs(jnp.arange(queries)[:, None] - jnp.arange(keys))


class NarrowAngles(gptjax.Scheme):
    def transform(self, params, q, k, tokens):
        angle = (tokens.position[:, None] * 0.5 ** jnp.arange(8)).astype(jnp.bfloat16).astype(jnp.float32)
        return rotate(q, angle), rotate(k, angle)


class Overflows(gptjax.Scheme):
    def transform(self, params, q, k, tokens):
        decay = jnp.exp(-tokens.position / 400)[:, None, None]
        return q * decay, k / decay


class DeadParameterAndFalsePromise(gptjax.Scheme):
    fades = True

    def layer_params(self, key, shape):
        return {"slope": jnp.ones(shape.heads)}

    def bias(self, params, tile):
        return jax.lax.stop_gradient(params["slope"][tile.head]) * jnp.sin(tile.distance)


class CarriesAcrossDocuments(gptjax.Scheme):
    def features(self, params, x, tokens, previous):
        return previous + jnp.cumsum(x[:, 0])

    def bias(self, params, tile):
        return jnp.sin(tile.query_features[:, None] * tile.key_features / 9)


class CarelessState(gptjax.Scheme):
    def recurrent_state(self, shape):
        return (shape.head_size,)

    def recurrent_chunk(self, params, state, q, k, v, x, chunk):
        return q * jnp.tanh(state + chunk.visible @ v[:, 0])[:, None], state + v[:, 0].sum(axis=0)


class ForgetsItsCarry(gptjax.Scheme):
    def carried_logits(self, params, carry, q, k, bias, tile):
        z = tile.dot(q, k) + bias
        return z - tile.sum_to_query(jax.nn.sigmoid(z)), carry


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        (LeaksTheFuture, ["future leaks"]),
        (PositionsFromShapes, ["tiles give other outputs", "through the cache differ"]),
        (NarrowAngles, ["16-bit floats"]),
        (Overflows, ["not finite at position 100,000"]),
        (DeadParameterAndFalsePromise, ["gets no gradient", "remove `fades`"]),
        (CarriesAcrossDocuments, ["packed after another"]),
        (CarelessState, ["packed after another", "padded into a batch"]),
        (ForgetsItsCarry, ["tiles give other outputs"]),
    ],
)
def test_broken_schemes_are_caught(scheme, expected):
    report = gptjax.check_scheme(scheme)
    assert not report
    for words in expected:
        assert words in str(report)


def test_an_exception_is_reported_with_its_line():
    class Typo(gptjax.Scheme):
        def bias(self, params, tile):
            return tile.distanec

    assert f"AttributeError at {__file__}, line" in str(gptjax.check_scheme(Typo))


def test_a_mask_of_the_users_own():
    @dataclass(frozen=True)
    class Dilated(gptjax.Scheme):
        every: int = 3

        def visible(self, params, tile):
            return tile.distance % self.every == 0

    assert gptjax.check_scheme(Dilated(every=2))


def test_the_command_checks_a_file_and_draws_it(cli):
    status, out, _ = cli("check-scheme", f"{ROOT}/configs/custom_scheme.py:RootBias", "--out", "figures")
    assert (status, "All checks passed" in out) == (0, True)
    with open("figures/RootBias.png", "rb") as figure:  # noqa: PTH123
        assert figure.read(4) == b"\x89PNG"
