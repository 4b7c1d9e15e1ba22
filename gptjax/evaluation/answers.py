"""What a model answers to a task's examples, and how much of that is right."""

import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gptjax.data.tasks.base import Example
from gptjax.data.tokenizers import Ids, Tokenizer
from gptjax.inference.decode import decode
from gptjax.inference.language_model import LanguageModel
from gptjax.inference.sampling import Sampler
from gptjax.inference.scoring import last_places
from gptjax.model.loss import loss_and_choice

TOKENS_IN_A_BATCH, MAX_BATCH = 2**14, 16  # of prompts that are answered together
QUESTION_TOKENS = 64  # shown of a question that is not text


class Answer(NamedTuple):
    right: int  # of `asked` answers or facts
    asked: int
    nats: np.ndarray  # the loss of each token of the right answers
    question: str
    expected: str
    given: str


def answer_scores(model: LanguageModel, examples: Sequence[Example], **options: Any) -> list[np.ndarray]:
    """For each example's last tokens, the loss and the greedy choice."""
    windows, wanted = [x.ids for x in examples], [last_places(x.ids, x.answer_length) for x in examples]
    return model.score(windows, wanted=wanted, score=loss_and_choice, **options)


def answer_losses(model: LanguageModel, examples: Sequence[Example], **options: Any) -> list[np.ndarray]:
    scores = answer_scores(model, examples, **options)
    return [example.of_answers(own)[:, 0] for example, own in zip(examples, scores, strict=True)]


def continuation(tokenizer: Tokenizer, prompt: Ids, ids: Sequence[int] | Ids) -> str:
    """Decoded alone, it might lose its space."""
    return tokenizer.decode([*prompt[-1:], *ids])[len(tokenizer.decode(prompt[-1:])) :]


def matched_answers(
    model: LanguageModel, examples: Sequence[Example], scores: Sequence[np.ndarray] = ()
) -> list[Answer]:
    """Greedy decoding gives an answer exactly if each of its tokens is the likeliest, so one pass will do.

    That pass knows a wrong answer only up to its first wrong token. Of several answers, the first wrong one is shown.
    """

    def judged(example: Example, scores: np.ndarray) -> Answer:
        places, last = (example.answers(np.arange(len(example.ids))), example.ids[-example.answer_length :])
        hits = example.answers((scores[-len(last) :, 1] == last) & np.isfinite(scores[-len(last) :, 0]))
        right = [bool(each.all()) for each in hits]
        shown = right.index(False) if False in right else -1
        prompt, expected = example.ids[: places[shown][0]], example.ids[places[shown]]
        known = len(expected) if right[shown] else int(hits[shown].argmin()) + 1
        given = continuation(model.tokenizer, prompt, example.answers(scores)[shown][:known, 1].astype(int))
        question = model.tokenizer.decode(prompt[-QUESTION_TOKENS:])
        if example.trial and not example.trial.more:
            question = f"{example.trial.question.strip()} {example.trial.cue.strip()}".strip()
        texts = question, continuation(model.tokenizer, prompt, expected), given + "…" * (known < len(expected))
        return Answer(sum(right), len(right), example.of_answers(scores)[:, 0], *texts)

    return list(map(judged, examples, scores or answer_scores(model, examples)))


def written_answers(
    model: LanguageModel, examples: Sequence[Example], tokens: int, scores: Sequence[np.ndarray] = ()
) -> list[Answer]:
    """RULER's scoring: the facts that the model names, in any case, within so many greedy tokens."""
    answers = matched_answers(model, examples, scores)
    # Where the model would write the right answer itself, it need not be run again.
    to_write = [n for n, x in enumerate(examples) if answers[n][:2] != (1, 1) or x.answer_length > tokens]
    texts = dict(zip(to_write, _write(model, [examples[n] for n in to_write], tokens), strict=True))

    def judged(number: int, example: Example) -> Answer:
        assert example.trial
        given = texts.get(number, answers[number].given)
        found = _found(example, given)
        return answers[number]._replace(right=sum(found), asked=len(found), given=given)

    return [judged(number, example) for number, example in enumerate(examples)]


def _found(example: Example, text: str) -> list[bool]:
    assert example.trial
    written, *facts = (unicodedata.normalize("NFKC", each).casefold() for each in (text, *example.trial.facts))
    return [fact in written for fact in facts]


def _write(model: LanguageModel, examples: Sequence[Example], tokens: int) -> list[str]:
    """Each ends at an end token, or once it has named every fact."""
    tokenizer, texts = model.tokenizer, list[str]()
    ends = tokenizer.eos_id, *tokenizer.other_end_ids
    vocab_size = min(tokenizer.vocab_size, model.architecture.vocab_size)
    size = min(max(TOKENS_IN_A_BATCH // max((len(x.ids) for x in examples), default=1), 1), MAX_BATCH)
    size = min(size, 2 ** max(len(examples) - 1, 0).bit_length())
    for start in range(0, len(examples), size):
        batch = examples[start : start + size]
        prompts = [example.ids[: -example.answer_length] for example in batch]
        padded = [prompt.tolist() for prompt in prompts + prompts[:1] * (size - len(batch))]  # one shape to compile
        written, going = [list[int]() for _ in batch], set(range(len(batch)))
        for step in decode(model.transformer, model.device_weights, padded, tokens, Sampler(), 0, vocab_size):
            for row in list(going):
                written[row].append(token := int(step.chosen[row]))
                if token in ends or all(_found(batch[row], continuation(tokenizer, prompts[row], written[row]))):
                    going.remove(row)
            if not going:
                break
        texts += [continuation(tokenizer, prompt, ids) for prompt, ids in zip(prompts, written, strict=True)]
    return texts
