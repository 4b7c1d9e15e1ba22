import numpy as np

from gptjax.report.findings import findings
from gptjax.results.entries import Entry, Group


def group(label, *seeds, noise=0.0):
    """Each seed has its loss at 16 and at 64."""

    def row(length, loss):
        nats = loss + noise * (-1) ** np.arange(32)
        settled = {"train_length": 16, "status": "ok", "protocol": "fixed-targets", "block_tokens": [1] * 32}
        return settled | {"length": length, "loss": loss, "block_nats": nats.tolist()}

    facts = {"train_length": 16, "tokenizer": "byte"}
    entries = [Entry(facts | {"seed": n}, {16: row(16, a), 64: row(64, b)}, [], []) for n, (a, b) in enumerate(seeds)]
    return Group(label, entries)


def test_findings_hold_for_the_worst_seed_and_need_a_clear_interval():
    groups = [
        group("far", (2, 1.8), (2, 1.9)),
        group("collapsing", (2, 3), (2, 3)),
        group("lucky", (2, 2.5), (2, 1.85)),
        group("noisy", (2, 2), (2, 2), noise=1),
    ]
    assert findings(groups) == [
        "The loss is stable to at least 64 tokens for far and noisy; to 16 tokens for collapsing and lucky.",
        "Context past the training length lowers the loss: to at least 64 tokens for far.",
        "At 64 tokens, far has the lowest loss. It is better than collapsing, and is not shown to be better than "
        "lucky and noisy.",
    ]
    straddling = Entry(groups[0].facts | {"train_length": 32}, groups[0].entries[0].rows, [], [])
    assert not any("past" in sentence for sentence in findings([Group("far", [straddling])]))
    flat = findings([group("a", (2, 2)), group("b", (2, 3))])
    assert (flat[1].startswith("No model is shown to gain"), flat[2].endswith("That rests on one seed.")) == (
        True,
        True,
    )
