import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gptjax import UserError
from gptjax.devices import cpu
from gptjax.devices.precision import matmul
from gptjax.inference import scoring
from gptjax.model import loss
from gptjax.model.cache import empty_cache
from gptjax.model.weights import flat, initial_weights, weight_shapes
from tests import reference
from tests.support import random_ids, random_model


def test_chunked_loss_and_its_gradients_equal_the_plain_ones():
    generator = np.random.default_rng(0)
    head, hidden = jnp.asarray(generator.normal(size=(11, 6))), jnp.asarray(generator.normal(size=(23, 6)))
    targets, weights = jnp.asarray(generator.integers(11, size=23)), jnp.asarray(generator.random(23))

    def plain(head, hidden):
        return -3 * (jax.nn.log_softmax(hidden @ head.T)[jnp.arange(23), targets] * weights).sum()

    def chunked(head, hidden):
        return 3 * loss.weighted_loss("float32", 5, head, hidden, targets, weights)

    ours, expected = (jax.value_and_grad(f, argnums=(0, 1))(head, hidden) for f in (chunked, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), ours, expected)
    assert float(chunked(head, hidden)) == pytest.approx(float(plain(head, hidden)), rel=1e-5)


@pytest.mark.parametrize("length", [2, 33, 300])
def test_losses_are_those_of_the_logits(length):
    model, ids = random_model("rope(scaling='dynamic:2')"), random_ids(length)
    np.testing.assert_allclose(model.losses(ids), reference.losses(model.logits(ids), ids), atol=1e-4)


def test_mixed_precision_gives_float32_results_and_gradients():
    a, b = (jnp.asarray(np.random.default_rng(seed).normal(size=(16, 16)), jnp.float32) for seed in (0, 1))
    value, gradient = jax.value_and_grad(lambda a: (matmul("ij,jk->ik", a, b, "bfloat16") ** 2).sum())(a)
    exact = 2 * a @ b @ b.T
    assert value.dtype == gradient.dtype == jnp.float32
    assert 1e-4 < np.linalg.norm(gradient - exact) / np.linalg.norm(exact) < 2e-2


def test_schemes_start_from_the_same_weights():
    rope, t5 = (flat(initial_weights(random_model(name).architecture, seed=3)) for name in ("rope", "t5"))
    assert t5.keys() - rope.keys() == {"position/t5.shared.table"}
    assert all(np.array_equal(rope[path], t5[path]) for path in rope)


@pytest.mark.parametrize("fields", [{}, {"activation": "swiglu", "kv_heads": 2, "tie_head": True, "head_size": 6}])
def test_the_estimate_counts_every_matrix(fields):
    architecture = random_model(**fields).architecture
    assert architecture.least_weights == sum(np.prod(s) for s in weight_shapes(architecture).values() if len(s) == 2)


def test_a_windows_cache_does_not_grow():
    architecture = random_model("window(size=10, sinks=2, layers='0')").architecture
    assert [layer.values.shape[2] for layer in empty_cache(architecture, 1, 5000, "float32")] == [12, 5000]


@pytest.mark.parametrize("ids", [[], [1.5], [[1, 2]], [1, 257], [-1, 1], "text"])
def test_bad_ids_are_refused(ids):
    with pytest.raises(UserError, match="token ids"):
        random_model().logits(ids)


@pytest.mark.parametrize("method", ["logits", "losses"])
def test_a_learned_table_is_never_read_past_its_end(method):
    with pytest.raises(UserError, match="has 16 positions"):
        getattr(random_model("learned"), method)(random_ids(18))


@pytest.mark.parametrize("length", [40, 2100])
def test_leaving_a_core_free_changes_no_loss(length, monkeypatch):
    model, ids = random_model(layers=1), random_ids(length)
    expected = model.losses(ids)
    monkeypatch.setattr(cpu, "MAX_TILES_ON_ALL_CORES", 0)
    assert (
        cpu.Cpu.present().scoring_devices(4, scoring._attention_pairs(model.architecture, length, length), length) == 3
    )
    np.testing.assert_allclose(model.losses(ids), expected, atol=1e-4)
