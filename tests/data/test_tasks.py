import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptjax import UserError
from gptjax.config.schema import DataConfig, TrainConfig
from gptjax.data.batches import Batches
from gptjax.data.corpus import Documents
from gptjax.data.prepare import prepare_corpus
from gptjax.data.tasks.catalogue import TASKS, parse_task
from gptjax.data.tokenizers import ByteTokenizer
from tests.support import EXACT_TASKS, prose

TEXT = np.array(ByteTokenizer().encode(prose(3000)))


def spelt(name, seed, length, depth=0.0):
    ids, size, *_ = TASKS[name](ByteTokenizer(), TEXT).example(np.random.default_rng(seed), length, depth)
    assert len(ids) == length
    return (bytes(part.tolist()).decode("latin-1") for part in (ids[:-size], ids[-size:]))


@given(st.integers(0, 999), st.integers(50, 400), st.floats(0, 1))
def test_each_answer_follows_from_its_prompt(seed, length, depth):
    prompt, answer = spelt("passkey", seed, length, depth)
    assert prompt.endswith("The pass key is")
    assert re.findall(r"The pass key is( \d{5})\.", prompt) == [answer]

    prompt, answer = spelt("key_value", seed, length, depth)
    assert re.findall(prompt[-5:] + r"(\d{3})", prompt) == [answer]

    for name, step in (("copy", 1), ("reverse", -1)):
        prompt, answer = spelt(name, seed, length)
        assert answer == prompt.strip("\n=")[::step] + "\n"

    prompt, answer = spelt("addition", seed, length)
    assert sum(int(term[::-1]) for term in prompt.strip("\n=").split("+")) == int(answer[::-1])


def test_depth_moves_the_key_from_the_start_to_the_question():
    places = [next(spelt("passkey", 0, 246, depth)).index("\nThe pass key") for depth in (0, 0.5, 1)]
    assert places == [0, 100, 200]


@pytest.mark.parametrize("name", EXACT_TASKS)
def test_lengths_are_exact_under_a_subword_tokenizer(name, corpus):
    data = prepare_corpus(DataConfig(source=str(corpus), tokenizer="bpe", bpe_size=300))
    task = TASKS[name](data.tokenizer, data.train.ids)
    assert [len(task.example(np.random.default_rng(n), n, 0.3).ids) for n in (64, 65, 1001)] == [64, 65, 1001]


def test_a_mixed_batch_takes_loss_on_text_and_on_answers_alone():
    config, task = TrainConfig(seq_len=64, batch_size=8), TASKS["passkey"](ByteTokenizer(), TEXT)
    batch = Batches(Documents.of([TEXT]), config, 0, task, 0.25)(3, np.arange(8))
    is_example = batch.weights.sum(axis=1) < 64
    assert is_example.sum() == 2
    heavier = Batches(Documents.of([TEXT]), config, 0, task, 0.25, task_weight=4)(3, np.arange(8))
    assert (heavier.weights == batch.weights * np.where(is_example, 4, 1)[:, None]).all()
    for ids, weights in zip(batch.ids[is_example], batch.weights[is_example], strict=True):
        assert re.fullmatch(rb" \d{5}", bytes(ids[1:][weights > 0].tolist()))


def test_a_length_too_short_for_the_task_is_refused():
    with pytest.raises(UserError, match="seq_len of 46"):
        Batches(Documents.of([TEXT]), TrainConfig(seq_len=32), 0, TASKS["passkey"](ByteTokenizer(), TEXT))


def drawn(task, seed, length, depth=0.0):
    """The text, and the places of the answers."""
    example = parse_task(task)(ByteTokenizer(), TEXT).example(np.random.default_rng(seed), length, depth)
    assert len(example.ids) == length
    return bytes(example.ids.tolist()).decode("latin-1"), example.of_answers(np.arange(length)).tolist()


@given(st.integers(0, 999), st.integers(32, 200), st.floats(0, 1))
def test_flip_flops_inductions_and_queries_follow_from_what_came_before(seed, length, depth):
    text, places = drawn("flip_flop", seed, length)
    assert re.fullmatch(r"\n?w[01]([wri][01])*r[01]", text)
    assert places == [read.end() for read in re.finditer("r", text)]
    assert all(text[place] == text[text.rindex("w", 0, place) + 1] for place in places)

    text, places = drawn("induction", seed, length, depth)
    assert (re.findall("=(.)", text), places) == ([text[-1]] * 2, [length - 1])
    assert text.index("=") == round(depth * (length - 4))

    text, places = drawn("mqar", seed, length)
    pairs = dict(zip(text[:16:2], text[1:16:2], strict=True))
    assert len(places) == len(pairs) == 8
    assert {text[place - 1]: text[place] for place in places} == pairs
    assert [text.count(key) for key in pairs] == [2] * 8


def test_the_fields_set_the_distributions():
    text, _ = drawn("flip_flop(ignore=0.98)", 0, 200_000)
    assert [text.count(letter) / 100_000 for letter in "iwr"] == pytest.approx([0.98, 0.01, 0.01], abs=0.002)
    assert [len(set(drawn(f"induction(vocabulary={n})", 0, 9999)[0])) for n in (3, 16, 200)] == [3, 16, 200]
    even, early = (np.median(drawn(f"mqar(pairs=100, power={power})", 0, 100_000)[1]) for power in (0, 0.99))
    assert (40_000 < even < 60_000, early < 10_000) == (True, True)


def test_a_flip_flop_batch_takes_loss_on_reads_alone():
    task = parse_task("flip_flop")(ByteTokenizer(), TEXT)
    batch = Batches(Documents.of([TEXT]), TrainConfig(seq_len=64, batch_size=4), 0, task)(0, np.arange(4))
    np.testing.assert_array_equal(batch.weights, batch.ids[:, :-1] == ord("r"))
