"""A model ready for use: architecture, weights and tokenizer."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from gptjax.conformance.vetting import Fault, UnsoundScheme, require_effect, require_sound
from gptjax.data.tokenizers import Tokenizer
from gptjax.devices import local
from gptjax.devices.mesh import on_first_device
from gptjax.errors import UserError, suggest
from gptjax.hf.history import History
from gptjax.inference import decode
from gptjax.inference.attention import observe
from gptjax.inference.complete import GenerationOptions, complete
from gptjax.inference.memory import require_room_to_score
from gptjax.inference.placement import place_weights, round_up, transformer_for
from gptjax.inference.scoring import score_windows
from gptjax.inference.text import Completion
from gptjax.model.architecture import Architecture
from gptjax.model.transformer import Transformer, head_matrix, vocabulary_logits
from gptjax.model.weights import Weights, fingerprint
from gptjax.position.base import sequential_tokens
from gptjax.position.plugins import Plugin
from gptjax.position.scaling.extension import with_extension, with_rope_scaling
from gptjax.runs.directory import Run
from gptjax.system.console import log


@functools.partial(jax.jit, static_argnums=0)
def _logits(transformer: Transformer, weights: Weights, ids: Int[Array, "T"], length: int) -> Float[Array, "T V"]:
    """The first `length` tokens are real."""
    hidden, _ = transformer.run(weights, ids[None], sequential_tokens(len(ids), total=length))
    return vocabulary_logits(head_matrix(weights), hidden[0], transformer.dtype)


@functools.partial(jax.jit, static_argnums=0)
def _attention(transformer: Transformer, weights: Weights, ids: Int[Array, "T"]) -> dict[int, Float[Array, "H T T"]]:
    return observe(transformer, weights, ids, jax.numpy.arange(len(ids)), lambda heads: heads.weights)


@dataclass(frozen=True, eq=False)
class LanguageModel:
    """What `gptjax.load` returns."""

    name: str
    architecture: Architecture = field(repr=False)
    weights: Weights = field(repr=False)  # on the host: float32, or bfloat16 as an import stored them
    get_tokenizer: Callable[[], Tokenizer] = field(repr=False)  # ids can be scored without a tokenizer
    dtype: str = "float32"
    step: int | None = None
    extension: str | None = None  # what was laid on the stored model
    run: Run | None = field(default=None, repr=False)
    plugins: Sequence[Plugin] = field(default=(), repr=False)  # the sources of its own schemes
    history: History = field(default=History(), repr=False)
    _placed: dict = field(default_factory=dict, repr=False)  # shared with its extensions

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self.get_tokenizer()

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the weights."""
        return fingerprint(self.weights)

    def require_sound(self) -> list[Fault]:
        return require_sound(self.architecture, self.plugins)

    def _warn_if_unsound(self) -> None:
        """Logits and samples stay available: they help to find the fault."""
        try:
            self.require_sound()
        except UnsoundScheme as error:
            log.warning("%s", error)

    @property
    def train_length(self) -> int:
        return self.architecture.train_length

    @property
    def transformer(self) -> Transformer:
        return transformer_for(local.device(), self.architecture, self.dtype)

    @property
    def device_weights(self) -> Weights:
        if self._placed.get("source") is not self.weights or self._placed["dtype"] != self.dtype:
            self.leave_devices()
            placed = place_weights(self.transformer, self.weights)
            self._placed.update(source=self.weights, dtype=self.dtype, weights=placed)
        return self._placed["weights"]

    def leave_devices(self) -> None:
        """Free the weights' memory there, until they are needed again."""
        self._placed.clear()

    def extended(self, rope_scaling: str | None = None, extend: str | None = None) -> "LanguageModel":
        """The same weights under a RoPE scaling such as `yarn:4`, an extension such as `log_n`, or both."""
        if not (rope_scaling or extend):
            return self
        architecture = self.architecture
        if rope_scaling:
            architecture = architecture.with_schemes(with_rope_scaling(architecture.position.schemes, rope_scaling))
        if extend:
            architecture = architecture.with_schemes(with_extension(architecture.position, extend))
        label = " + ".join(part for part in (self.extension, rope_scaling, extend) if part)
        require_effect(self.architecture, architecture, label)
        is_rescaled = rope_scaling and architecture != self.architecture
        history = self.history._replace(context_length=None) if is_rescaled else self.history
        return dataclasses.replace(self, architecture=architecture, extension=label, history=history)

    def _checked(self, ids: Sequence[int] | np.ndarray) -> Int[np.ndarray, "T"]:
        array = np.asarray(ids)
        if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
            raise UserError("Give one non-empty sequence of token ids, as model.tokenizer.encode(text) returns.")
        self.architecture.require_ids(array)
        return array

    @local.explaining_memory("Computing logits", "Use losses().")
    def logits(self, ids: Sequence[int] | np.ndarray) -> Float[np.ndarray, "T V"]:
        """Row i scores the token that follows ids[i]."""
        ids = self._checked(ids)
        self._warn_if_unsound()
        self.architecture.require_length(len(ids))
        require_room_to_score(self.transformer, len(ids))
        local.require_memory(4 * len(ids) * self.architecture.vocab_size, "An array of these logits", "Use losses().")
        padded = np.pad(ids.astype(np.int32), (0, round_up(len(ids)) - len(ids)))
        return np.asarray(_logits(self.transformer, on_first_device(self.device_weights), padded, len(ids)))[: len(ids)]

    @local.explaining_memory("Computing attention's weights", "Use gptjax.inspect().")
    def attention(self, ids: Sequence[int] | np.ndarray) -> Float[np.ndarray, "layers H T T"]:
        """What each query, in a row, gives to each key. A recurrent layer has no such weights, and gets NaN."""
        ids, config = self._checked(ids), self.architecture.config
        self._warn_if_unsound()
        self.architecture.require_length(len(ids))
        shape = config.heads, len(ids), len(ids)
        local.require_memory(8 * config.layers * math.prod(shape), "An array of these weights", "Use gptjax.inspect().")
        layers = _attention(self.transformer, on_first_device(self.device_weights), ids.astype(np.int32))
        return np.stack(
            [layers[n] if n in layers else np.full(shape, np.nan, np.float32) for n in range(config.layers)]
        )

    def score(self, windows: Sequence[np.ndarray], **options: Any) -> list[np.ndarray]:
        """See `score_windows`."""
        return score_windows(self.transformer, self.device_weights, windows, **options)

    @local.explaining_memory("Scoring", "Use a shorter length.")
    def losses(self, ids: Sequence[int] | np.ndarray) -> Float[np.ndarray, "T-1"]:
        """The loss of each of ids[1:] in nats, all in one window, in memory linear in its length."""
        ids = self._checked(ids)
        self.require_sound()
        return self.score([ids], request_length=len(ids))[0] if len(ids) > 1 else np.zeros(0, np.float32)

    @local.explaining_memory("Generating", decode.ADVICE)
    def complete(
        self, prompts: Sequence[str], on_text: Callable[[int, str], None] = lambda row, text: None, **options: Any
    ) -> list[Completion]:
        """Like `generate`, with each continuation's ids and reason for stopping, and a callback to stream."""
        known = [option.name for option in dataclasses.fields(GenerationOptions)]
        for name in options.keys() - known:
            raise UserError(f"Generation has no option {name}. {suggest(name, known)}")
        self._warn_if_unsound()
        prompts, settings = [prompts] if isinstance(prompts, str) else prompts, GenerationOptions(**options)
        return complete(self.transformer, self.device_weights, self.tokenizer, prompts, settings, on_text)

    @overload
    def generate(self, prompt: str, max_new_tokens: int = ..., **options: Any) -> str: ...
    @overload
    def generate(self, prompt: Sequence[str], max_new_tokens: int = ..., **options: Any) -> list[str]: ...

    def generate(
        self, prompt: str | Sequence[str], max_new_tokens: int = GenerationOptions.max_new_tokens, **options: Any
    ) -> str | list[str]:
        """The prompt with its continuation, or a list of those. `options` are those of `GenerationOptions`."""
        texts = [c.prompt + c.text for c in self.complete(prompt, max_new_tokens=max_new_tokens, **options)]
        return texts[0] if isinstance(prompt, str) else texts
