"""What the probes in words ask, read back from their text."""

import collections
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gptjax
from gptjax import UserError
from gptjax.data.chat import Chat
from gptjax.data.subword import SubwordTokenizer
from gptjax.data.tasks.catalogue import RULER, parse_probe, parse_task
from gptjax.data.tokenizers import ByteTokenizer
from tests.support import prose

BPE = SubwordTokenizer.train([prose(5000), "A secret number for the text above is 12345"], 330)


def task_of(probe, tokenizer=ByteTokenizer(), **options):  # noqa: B008
    return parse_probe(probe)[0](tokenizer, np.array(tokenizer.encode(prose(5000))), **options)


def prompt_of(task, example):
    return task.tokenizer.decode(example.ids[: -example.answer_length])


@given(st.integers(0, 999), st.integers(100, 300), st.floats(0, 1), st.sampled_from([ByteTokenizer(), BPE]))
def test_a_compact_needle_is_at_its_depth_and_its_control_has_another_value(seed, length, depth, tokenizer):
    task = task_of("needle(keys=4)", tokenizer)
    example = task.example(np.random.default_rng(seed), length, depth)
    text, control = tokenizer.decode(example.ids), tokenizer.decode(example.control().ids)
    *needles, asked = re.findall(r"([a-z]{3})=(\d{4})", text)
    assert (len(example.ids), len(dict(needles)), asked in needles) == (length, 4, True)
    assert tokenizer.decode(example.ids[-example.answer_length :]) == asked[1]
    assert text.index("=".join(asked)) / len(text) == pytest.approx(depth, abs=70 / len(text))
    *others, asked_again = re.findall(r"([a-z]{3})=(\d{4})", control)
    assert (asked_again, set(needles) - set(others), len(others)) == (asked, {asked}, 4)


def test_four_needles_and_their_four_answers_fit_128_bytes_and_only_values_take_loss():
    task = task_of("needle(keys=4, queries=4)")
    example = task.training_example(np.random.default_rng(0), 128)
    values = re.findall(r"=(\d{4})", task.tokenizer.decode(example.ids))
    assert task.shortest < 128
    assert [bytes(answer.tolist()).decode() for answer in example.answers(example.ids)] == values[4:]
    assert sorted(values[4:]) == sorted(values[:4])


def solved(prompt):
    """As a reader would, from the last question alone."""
    if "hold the value" in prompt:
        known = [re.findall(r"hold the value (\d+)", prompt)[-1]]
        for name, source in re.findall(r"LET (\w{5}) = (\w+)", prompt):
            known += [name] * (source in known)
        return known[1:]
    if "numbered list" in prompt:
        return [
            word for word, _ in collections.Counter(re.findall(r"\d\. (\w+)", prompt.split("\n")[-2])).most_common(10)
        ]
    if "in code" in prompt:
        return [word for word, _ in collections.Counter(prompt.split("\n")[1].split()).most_common(4)[1:]]
    needles, question = re.findall(r"A secret \w+ for (\S+) is (\S+)\.", prompt), prompt.rpartition("\n")[2]
    return [value for key, value in needles if f" {key}" in question]


@pytest.mark.parametrize("probe", RULER.values())
@pytest.mark.parametrize(("tokenizer", "length"), [(ByteTokenizer(), 9000), (BPE, 2500)], ids=["byte", "bpe"])
def test_rulers_answers_follow_from_its_prompts_and_have_room(probe, tokenizer, length):
    task = task_of(probe, tokenizer)
    for seed in range(3):
        example = task.example(np.random.default_rng(seed), length)
        assert sorted(solved(prompt_of(task, example))) == sorted(example.trial.facts)
        used = len(example.ids) - example.answer_length + task.answer_tokens
        assert used == length or ("words" in probe and 0.97 * length < used < length)
        assert bool(example.control) == ("words" not in probe)


def test_rulers_settings():
    prompts = {
        name: prompt_of(task := task_of(probe), task.example(np.random.default_rng(0), 8000))
        for name, probe in RULER.items()
    }
    needles = {name: re.findall(r"for (\S+) is (\S+)\.", prompt) for name, prompt in prompts.items()}
    counts = [(len(found), len(dict(found))) for found in needles.values()]
    assert [counts[n] for n in (0, 1, 2, 3, 6, 7)] == [(1, 1)] * 3 + [(4, 4), (4, 1), (4, 4)]
    assert min(len(needles["multi-key 2"]), len(needles["multi-key 3"])) > 70
    assert [len(needles[name][0][1]) for name in ("single 2", "single 3")] == [7, 36]
    listed = collections.Counter(re.findall(r"\d\. (\w+)", prompts["common words"].split("\n")[-2]))
    assert (set(listed.values()), list(listed.values()).count(30)) == ({30, 3}, 10)
    assert [task_of(probe).answer_tokens for probe in RULER.values()] == [128] * 8 + [30, 120, 50]


RECORDS = [
    {"needle": "Zoë keeps bees in Ávila.", "question": "Where are the bees?", "answer": "Ávila"},
    {"needle": "The gate's code is 4417.", "question": "What opens the gate?", "answer": 4417, "cue": "It is"},
]


def test_a_users_records_as_people_save_them(tmp_path):
    lines = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
    (tmp_path / "a.jsonl").write_text("\n".join(lines), "utf-8")
    (tmp_path / "b.JSONL").write_bytes(("\ufeff" + "\r\n\r\n".join(lines).replace('"needle"', '"Needle"')).encode())
    (tmp_path / "c.json").write_text(json.dumps(RECORDS, indent=2))
    assert len({parse_probe(str(path))[1] for path in tmp_path.iterdir()}) == 1

    task = task_of(str(tmp_path / "a.jsonl"))
    examples = [task.example(np.random.default_rng(seed), 300, 0.5) for seed in range(8)]
    bees = next(example for example in examples if "bees" in example.trial.question)
    assert prompt_of(task, bees).endswith("\n\nQuestion: Where are the bees?\nAnswer:")
    assert "\nZoë keeps bees in 4417.\n" in prompt_of(task, bees.control())
    assert any(prompt_of(task, example).endswith("gate?\nAnswer: It is") for example in examples)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "has no records"),
        (
            "a.jsonl",
            json.dumps(RECORDS[0]) + '\n{"needle": "a", "question": "b"}',
            'line 2, has no text as its "answer"',
        ),
        ("a.jsonl", "[1]", 'has no text as its "needle"'),
        ("a.py", "import gptjax\nclass A(gptjax.Probe): pass", r"as in .*a\.py:A"),
        ("a.py:A", "import gptjax\nclass A(gptjax.Probe):\n def trial(self, g): return 1 / 0", "line 3: ZeroDivision"),
        ("a.py:A", "from gptjax import *\nclass A(Probe):\n def trial(s, g): return Trial('a', 'b', 'c')", "lists of"),
        ("a.py:A", "import gptjax\nclass A(gptjax.Probe):\n names: list = []", "mutable default"),
    ],
)
def test_a_faulty_probe_file_is_refused_with_its_place(name, content, message, tmp_path):
    (tmp_path / name.partition(":")[0]).write_text(content)
    with pytest.raises(UserError, match=message):
        parse_probe(str(tmp_path / name))


def test_a_runs_task_cannot_name_a_file():
    with pytest.raises(UserError, match="not understood"):
        parse_task("mine.py:Mine")


def chat_with(template):
    settings = {"chat_template": template, "eos_token": {"content": BPE.as_library_tokenizer().id_to_token(BPE.eos_id)}}
    return Chat(
        SubwordTokenizer(BPE.definition, [BPE.eos_id], files={"tokenizer_config.json": json.dumps(settings).encode()}),
        "it",
    )


TEMPLATE = """{% for message in messages %}
    {% generation %}{{ message.role | tojson }}: {{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<é>
{% endif %}"""


@pytest.mark.parametrize("probe", ["passkey", "needle(form='sentences', keys=2)"])
def test_a_chat_prompt_is_the_rendered_text_token_for_token(probe):
    task, library = task_of(probe, BPE, chat=chat_with(TEMPLATE)), BPE.as_library_tokenizer()
    for depth in (0, 0.5, 1):
        example = task.example(np.random.default_rng(1), 500, depth)
        text = library.decode(example.ids.tolist(), skip_special_tokens=False)
        assert re.fullmatch(r'"user": \S.*\?<\|\w+\|>\n<é>\nThe .* is \d+', text, re.DOTALL)
        assert (library.encode(text).ids, task.length_of(example)) == (example.ids.tolist(), 500)
        assert BPE.decode(example.ids[-example.answer_length :]) == example.trial.answer


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ messages.__class__.__mro__[1] }}", "SecurityError"),
        ("{{ messages.pop() }}", "SecurityError"),
        ("{{ raise_exception('Only system turns') }}", "Only system turns"),
        ("{% if %}", "TemplateSyntaxError"),
    ],
)
def test_a_template_that_cannot_be_rendered_is_refused(template, message):
    with pytest.raises(UserError, match=message):
        chat_with(template)


def test_a_chat_is_asked_with_thinking_off():
    chat = chat_with("{{ messages[0].content }}{% if enable_thinking is false %} now{% endif %}: ")
    assert BPE.decode(chat.encode(["the cat"], ["sat"])[0]) == "the cat now: sat"


def test_lines_that_come_in_fours_fill_the_haystack():
    class Fours(gptjax.Probe):
        def trial(self, generator):
            return gptjax.Trial(["\na=1"], "\na=", "1")

        def lines(self, generator, trial, count):
            return ["\nhello there"] * (count // 4)

    assert len(Fours(ByteTokenizer(), np.zeros(0)).example(np.random.default_rng(0), 128).ids) == 128
