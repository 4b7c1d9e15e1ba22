"""Tokenizers. Text is always text: no string in it becomes a special token."""

import abc
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from jaxtyping import Int

from gptjax.data.words import WordCache, keeps_words_apart
from gptjax.errors import UserError
from gptjax.folders import read_json, write_json

END_TOKEN = "<|endoftext|>"
FORMAT = 1
_SLICE = 1024  # characters


class Tokenizer(abc.ABC):
    vocab_size: int
    eos_id: int  # ends a document
    other_end_ids: tuple[int, ...] = ()  # these also stop generation
    bos_id: int | None = None  # starts a document, where the model requires that

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no special tokens."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"The text is not valid Unicode at character {error.start}.") from None
        return self.encode_batch([text])[0].tolist()

    @abc.abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[Int[np.ndarray, "T"]]: ...

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Valid text, without special tokens. Broken UTF-8 becomes U+FFFD."""

    @property
    @abc.abstractmethod
    def byte_lengths(self) -> Int[np.ndarray, "V"]:
        """The UTF-8 bytes of text that each token stands for."""

    @abc.abstractmethod
    def state(self) -> dict[str, Any]:
        """All that `load_tokenizer` needs, as JSON."""

    @abc.abstractmethod
    def as_library_tokenizer(self) -> tokenizers.Tokenizer:
        """The same ids, from the tokenizers library."""

    def cut(self, text: str) -> tuple[str, str] | None:
        """A head and a short rest that give the tokens of `text` when encoded apart, whatever follows."""
        return text, ""

    def save(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, **self.state()})


class ByteTokenizer(Tokenizer):
    vocab_size, eos_id = 257, 256

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(i) for i in ids if i < self.eos_id).decode(errors="replace")

    @property
    def byte_lengths(self) -> np.ndarray:
        return (np.arange(self.vocab_size) != self.eos_id).astype(int)

    def state(self) -> dict[str, Any]:
        return {"kind": "byte"}

    def as_library_tokenizer(self) -> tokenizers.Tokenizer:
        # ByteLevel shows a printable byte as itself, and the others, in order, as U+0100 and up.
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = (symbol for symbol in alphabet if ord(symbol) > 255)
        vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
        tokenizer = _byte_level(tokenizers.models.BPE(vocabulary, []))
        tokenizer.add_special_tokens([END_TOKEN])
        return tokenizer


class CharTokenizer(Tokenizer):
    def __init__(self, characters: Iterable[str]) -> None:
        self.characters = "".join(sorted(characters))
        self.vocab_size, self.eos_id = len(self.characters) + 1, len(self.characters)
        self._ids = np.full(0x110000, -1, np.int32)
        self._ids[code_points(self.characters)] = np.arange(len(self.characters))

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = [self._ids[code_points(text)] for text in texts]
        for text, ids in zip(texts, encoded, strict=True):
            if (ids < 0).any():
                character = text[int(np.argmax(ids < 0))]
                raise UserError(
                    f"The character {character!r} (U+{ord(character):04X}) is not in this model's vocabulary, "
                    "which holds only those of its corpus. Leave it out, or train with data.tokenizer=byte."
                )
        return encoded

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.characters[i] for i in ids if i < self.eos_id)

    @property
    def byte_lengths(self) -> np.ndarray:
        return np.array([len(character.encode()) for character in self.characters] + [0])

    def state(self) -> dict[str, Any]:
        return {"kind": "char", "characters": self.characters}

    def as_library_tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(self.characters)}, []))
        tokenizer.decoder = tokenizers.decoders.Fuse()
        tokenizer.add_special_tokens([END_TOKEN])
        return tokenizer


class SubwordTokenizer(Tokenizer):
    """Any tokenizer of the tokenizers library."""

    def __init__(self, definition: str, end_ids: Sequence[int], bos_id: int | None = None) -> None:
        self.definition, self.bos_id = definition, bos_id
        self.eos_id, self.other_end_ids = end_ids[0], tuple(end_ids[1:])
        self._tokenizer = self.as_library_tokenizer()
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True
        self.vocab_size = max(self._tokenizer.get_vocab().values()) + 1
        self._slices_to_show = 512

    def __reduce__(self) -> tuple:  # the library's own pickle forgets `encode_special_tokens`
        return type(self), (self.definition, [self.eos_id, *self.other_end_ids], self.bos_id)

    @functools.cached_property
    def _encode(self) -> Callable[[str], np.ndarray]:
        by_word = keeps_words_apart(json.loads(self.definition))
        return WordCache(self._library_ids).encode if by_word else self._encode_whole

    def _library_ids(self, text: str) -> np.ndarray:
        """One text at a time: `workers.py` says why the library's threads are not used."""
        return np.array(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.int32)

    def _encode_whole(self, text: str) -> np.ndarray:
        # The library keeps the first words that it meets. If it meets them in a long text, they lie scattered
        # through its heap, and all later work runs at half speed. So it first sees them in short slices.
        for at in range(0, len(text) - _SLICE, _SLICE)[: self._slices_to_show]:
            self._library_ids(text[at : at + _SLICE])
            self._slices_to_show -= 1
        return self._library_ids(text)

    @classmethod
    def train(cls, texts: Iterable[str], size: int) -> "SubwordTokenizer":
        """Byte-level BPE, as in GPT-2."""
        tokenizer = _byte_level(tokenizers.models.BPE())
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=size, special_tokens=[END_TOKEN], initial_alphabet=alphabet, show_progress=False
        )
        tokenizer.train_from_iterator(texts, trainer)
        return cls(tokenizer.to_str(), [tokenizer.get_vocab()[END_TOKEN]])

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self._encode(text) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode([int(i) for i in ids], skip_special_tokens=True)

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray:
        byte_level = '"ByteLevel"' in json.dumps(json.loads(self.definition)["decoder"])
        lengths = np.zeros(self.vocab_size, int)
        for token, i in self._tokenizer.get_vocab().items():
            if byte_level:  # one symbol a byte
                lengths[i] = len(token)
            else:  # SentencePiece writes a space as ▁, and a raw byte as <0x0A>
                lengths[i] = 1 if token.startswith("<0x") else len(token.replace("▁", " ").encode())
        for i, added in self._tokenizer.get_added_tokens_decoder().items():
            lengths[i] = 0 if added.special else len(added.content.encode())
        return lengths

    def state(self) -> dict[str, Any]:
        end_ids = [self.eos_id, *self.other_end_ids]
        return {"kind": "subword", "definition": self.definition, "end_ids": end_ids, "bos_id": self.bos_id}

    def as_library_tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.definition)

    def cut(self, text: str) -> tuple[str, str] | None:
        # Tokenizers differ in where they split words, so likely places are tried rather than assumed.
        reach = 128
        places = range(len(text) - reach, max(len(text) - 16 * reach, reach), -1)
        word_ends = (at for at in places if text[at - 1].isalpha() and not text[at].isalpha())
        for at in itertools.islice(word_ends, 16):
            before, after = text[at - reach : at], text[at : at + reach]
            for skip in range(1 + after.startswith(" ")):  # SentencePiece puts the space back by itself
                if self.encode(before) + self.encode(after[skip:]) == self.encode(before + after):
                    return text[:at], text[at + skip :]
        return None


def _byte_level(model: tokenizers.models.Model) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def code_points(text: str) -> Int[np.ndarray, "T"]:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def load_tokenizer(path: Path) -> Tokenizer:
    state = read_json(path, FORMAT)
    kind = {"byte": ByteTokenizer, "char": CharTokenizer, "subword": SubwordTokenizer}[state.pop("kind")]
    return kind(**{name: value for name, value in state.items() if name != "format"})
