"""A model as lm-evaluation-harness asks for it. It follows the harness's Hugging Face back end, without torch."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from gptjax.data.chat import Chat
from gptjax.errors import UserError
from gptjax.hf.tokenizer import named_bos_id
from gptjax.inference.complete import GenerationOptions, complete
from gptjax.inference.language_model import LanguageModel
from gptjax.inference.scoring import last_places
from gptjax.model.loss import loss_and_choice
from gptjax.system.console import progress
from gptjax.system.folders import digest

BATCH = 8  # of prompts to continue


class HarnessModel(TemplateLM):
    def __init__(self, model: LanguageModel, max_length: int) -> None:
        super().__init__()
        model.require_sound()
        model.architecture.require_length(max_length)
        self.model, self.max_length = model, max_length

    @property
    def eot_token_id(self) -> int:
        return self.model.tokenizer.eos_id

    @functools.cached_property
    def prefix_token_id(self) -> int:
        """What a text with no context follows."""
        return self.eot_token_id if (bos := named_bos_id(self.model.tokenizer)) is None else bos

    @functools.cached_property
    def _library(self) -> Any:
        return self.model.tokenizer.as_library_tokenizer()

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Special tokens in the text count as such: a chat template has put them there."""
        ids, opening = self._library.encode(string, add_special_tokens=False).ids, self.model.tokenizer.opening
        return ids if add_special_tokens is False or ids[:1] == opening else opening + ids

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        if (longest := max((len(continuation) for *_, continuation in requests), default=0)) > self.max_length:
            raise UserError(f"A continuation has {longest:,} tokens, and max_length is {self.max_length:,}.")
        pairs = {n: (context or [self.prefix_token_id], ids) for n, (_, context, ids) in enumerate(requests) if ids}
        results = [(0.0, True)] * len(requests)
        windows = [np.array(context + ids, np.int32)[-self.max_length - 1 :] for context, ids in pairs.values()]
        with progress("Scoring", sum(len(window) - 1 for window in windows)) as advance:
            asked = [ids for _, ids in pairs.values()]
            wanted = [last_places(window, len(ids)) for window, ids in zip(windows, asked, strict=True)]
            scores = self.model.score(windows, wanted=wanted, score=loss_and_choice, advance=advance) if windows else []
        for number, ids, own in zip(pairs, asked, scores, strict=True):
            results[number] = -float(own[:, 0].sum(dtype=np.float64)), bool((own[:, 1] == ids).all())
        return results

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        windows: list[Any] = [
            (number, *make_disjoint_window(pair))
            for number, request in enumerate(requests)
            for pair in get_rolling_token_windows(
                self.tok_encode(*request.args), self.prefix_token_id, self.max_length, 1
            )
        ]
        totals = [0.0] * len(requests)
        for (number, *_), (log_probability, _) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[number] += log_probability
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        alike, texts = collections.defaultdict(list), [""] * len(requests)
        for number, request in enumerate(requests):
            alike[_generation_options(request.args[1])].append(number)
        with progress("Generating", len(requests)) as advance:
            for options, numbers in alike.items():
                if (room := self.max_length - options.max_new_tokens) < 1:
                    raise UserError(
                        f"A task asks for {options.max_new_tokens} new tokens. Give a max_length above that."
                    )
                prompts = {n: self.tok_encode(requests[n].args[0])[-room:] or [self.prefix_token_id] for n in numbers}
                numbers.sort(key=lambda number: len(prompts[number]))
                for start in range(0, len(numbers), BATCH):
                    batch, model = numbers[start : start + BATCH], self.model
                    seeded = dataclasses.replace(options, seed=batch[0])  # or each batch would draw alike
                    written = complete(
                        model.transformer, model.device_weights, model.tokenizer, [prompts[n] for n in batch], seeded
                    )
                    for number, completion in zip(batch, written, strict=True):
                        texts[number] = completion.text
                    advance(len(batch))
        return texts

    @functools.cached_property
    def _chat(self) -> Chat:
        return Chat(self.model.tokenizer, self.model.name)

    @property
    def tokenizer_name(self) -> str:
        return digest(self.model.tokenizer.state())

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._chat.source if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if add_generation_prompt:
            return self._chat.render(chat_history)
        return self._chat.render(chat_history[:-1]) + chat_history[-1]["content"]  # the assistant has begun


def _generation_options(asked: dict[str, Any]) -> GenerationOptions:
    given: dict[str, Any] = dict(normalize_gen_kwargs(asked))
    temperature = given.pop("temperature", 1.0) * given.pop("do_sample")
    own = {"max_new_tokens": given.pop("max_gen_toks"), "stop": tuple(filter(None, given.pop("until")))}
    for name in given.keys() - {"top_k", "top_p", "min_p", "repetition_penalty"}:
        raise UserError(f"A task asks for the generation option {name}, which gptjax does not have.")
    return GenerationOptions(temperature=temperature, **own, **given)
