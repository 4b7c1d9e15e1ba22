"""A run directory: self-contained, movable, and never overwritten."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import io
import json
import platform
import re
import secrets
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NotRequired

import filelock
import numpy as np
from typing_extensions import TypedDict

from gptjax.config.fields import parse_config
from gptjax.config.schema import Config
from gptjax.data.corpus import Corpus, Documents
from gptjax.data.tokenizer_file import load_tokenizer, save_tokenizer
from gptjax.data.tokenizers import Tokenizer
from gptjax.errors import UserError
from gptjax.position.catalogue import BUILT_IN
from gptjax.position.plugins import Plugin
from gptjax.runs.checkpoints import Checkpoints
from gptjax.system import buckets
from gptjax.system.folders import folder_path, read_json, within, write_atomically, write_json
from gptjax.validation import Count, Finite, Natural, RelativePath, misfit

FORMAT = 1
VALIDATION_CAP = 2**22  # targets kept in the run
_OWN_NAMES = ("tokenizer.json", "validation.npz", "checkpoints", "tensorboard", "metrics.jsonl", "plugins")
# A plug-in saved by 0.1.0 may import a built-in scheme from where that release had it.
_MOVED_SCHEME = re.compile(rb"\bgptjax\.position\.(%b)\b" % "|".join(BUILT_IN).encode())
_LIBRARIES = ("gptjax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "tokenizers")


class _Corpus(TypedDict):
    fingerprint: str
    validation_fingerprint: str


class _Origin(TypedDict):
    """The model that a fine-tune started from."""

    step: Count | None
    weights: str  # their fingerprint
    train_length: Count
    context_length: NotRequired[Count]
    generation: NotRequired[Natural]  # of this run: see `Batches`
    steps_before: NotRequired[Natural]  # under `optimizer.keep_state`, of all the runs that this one continues
    sequences_before: NotRequired[Natural]
    tokenizer: str
    model: dict[str, Any]
    has_plugins: bool


class _Record(TypedDict):
    format: int
    config: dict[str, Any]
    corpus: _Corpus
    plugins: list[RelativePath]
    origin: _Origin | None


class _MetricsLine(TypedDict):
    step: Natural
    tokens_per_second: NotRequired[Finite]


class Run:
    def __init__(self, path: str | Path) -> None:
        self.path = folder_path(path, "A run directory")
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    @property
    def exists(self) -> bool:
        return (self.path / "config.json").is_file()

    @property
    def has_begun(self) -> bool:
        return self.exists and bool(self.checkpoints.steps())

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        return read_json(self.path / "config.json", _Record, FORMAT)

    @property
    def config(self) -> Config:
        """Resolved: every default, size and scheme field is spelt out."""
        try:
            config = parse_config(self.record["config"])
            if not config.model.vocab_size or bool(config.init_from) != bool(self.record["origin"]):
                raise UserError("It lacks model.vocab_size, or the origin of its weights.")
        except UserError as error:
            raise UserError(f"{self.path / 'config.json'} does not hold a run's config. {error}") from None
        return config

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.path / "tokenizer.json")

    def plugins(self) -> list[Plugin]:
        """The saved sources. Reading them executes nothing."""
        saved = (Plugin.read(self.path / name) for name in self.record["plugins"])
        return [Plugin(path, _MOVED_SCHEME.sub(rb"gptjax.position.schemes.\1", source)) for path, source in saved]

    def trusted_plugins(self, trust_code: bool, own: Sequence[Plugin] = ()) -> list[Plugin]:
        """What to execute for the saved plug-ins: the caller's `own` file where it says the same, else the copy."""
        by_meaning, trusted = {plugin.meaning(): plugin for plugin in own}, []
        for saved in self.plugins():
            if not (plugin := by_meaning.get(saved.meaning()) if own else None) and not trust_code:
                raise UserError(
                    f"{self.path} has a position scheme of its own, and loading it executes {saved.path}. "
                    "Read that code, then pass --trust-code (trust_code=True in Python)."
                )
            trusted.append(plugin or saved)
        return trusted

    def validation(self, tokenizer: Tokenizer) -> Documents:
        if Run(self.path).record["corpus"] != self.record["corpus"]:
            raise UserError(f"{self.path} holds another run than when this model was loaded. Give --data.")
        try:
            with np.load(self.path / "validation.npz") as arrays:
                documents = Documents(**arrays, bos_id=tokenizer.bos_id)
            ids, offsets, sizes = documents.ids, documents.offsets, documents.sizes
            if not (
                all(x.ndim == 1 and x.dtype.kind in "iu" for x in (ids, offsets, documents.prompt_lengths))
                and (offsets[0], offsets[-1], len(offsets)) == (0, len(ids), len(documents) + 1)
                and documents.lengths.min() > 0 <= ids.min() <= ids.max() < tokenizer.vocab_size
                and (sizes is None or sizes.shape == ids.shape)
            ):
                raise ValueError
        except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError, TypeError, IndexError):
            raise UserError(f"{self.path / 'validation.npz'} is missing or damaged. Give --data.") from None
        return documents

    def metrics(self) -> list[dict[str, Any]]:
        """The whole lines of metrics.jsonl. A live or killed trainer may have written half of the last."""
        path, records = self.path / "metrics.jsonl", []
        for line in path.read_bytes().split(b"\n")[:-1] if path.is_file() else ():
            with contextlib.suppress(ValueError, RecursionError):
                records.append(json.loads(line))
        return [record for record in records if not misfit(record, _MetricsLine)]

    def require_free(self) -> None:
        """Refuse to start a run on top of something else."""
        if self.path.is_file():
            raise UserError(f"{self.path} is a file. Choose a folder for --workdir.")
        if taken := [name for name in _OWN_NAMES if (self.path / name).exists() and not self.exists]:
            raise UserError(f"{self.path} is not a run, yet it holds {taken[0]}. Choose another --workdir.")

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Held by the trainer. The system lets go of it when the process dies."""
        for name in (".lock", "train.log", "tensorboard/plugins/profile", *_OWN_NAMES):
            within(self.path, name)
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another trainer is using {self.path}. Stop it, or choose another --workdir.") from None
        try:
            yield
        finally:
            lock.release()

    def take_over(self) -> Callable[[], None]:
        """A bucket has no locks, so there the newest trainer wins. The result is to be called before each save.

        It stops a trainer that was replaced, and otherwise sends the logs, which no checkpoint may be ahead of.
        """
        mark, ours = self.path / ".trainer.json", {"trainer": secrets.token_hex(8)}
        if not buckets.is_mirrored(mark):
            return lambda: None
        write_json(mark, ours)

        def before_saving() -> None:
            buckets.download(mark)
            if not mark.exists() or read_json(mark) != ours:
                raise UserError(f"Another trainer has taken over {self.path}, so this one stops without saving.")
            for name in ("metrics.jsonl", "train.log", "tensorboard"):
                buckets.upload(self.path / name)

        return before_saving

    def create(self, config: Config, corpus: Corpus, plugins: Sequence[Plugin], origin: dict | None) -> None:
        """Write all but the checkpoints. `config.json` comes first, and marks the folder as a run."""
        versions = {"python": platform.python_version()} | {n: importlib.metadata.version(n) for n in _LIBRARIES}
        self.record = {
            "format": FORMAT,
            "config": dataclasses.asdict(config),
            "versions": versions,
            "corpus": {
                "fingerprint": corpus.fingerprint,
                "validation_fingerprint": corpus.validation_fingerprint,
                "train_tokens": len(corpus.train.ids),
                "validation_tokens": len(corpus.validation.ids),
            },
            "plugins": [f"plugins/{number}_{plugin.path.name}" for number, plugin in enumerate(plugins)],
            "origin": origin,
        }
        write_json(self.path / "config.json", self.record)
        save_tokenizer(corpus.tokenizer, self.path / "tokenizer.json")
        kept, archive = corpus.validation.first(VALIDATION_CAP), io.BytesIO()
        sizes: dict = {} if kept.sizes is None else {"sizes": kept.sizes.astype(np.min_scalar_type(kept.sizes.max()))}
        np.savez(archive, ids=kept.ids, offsets=kept.offsets, prompt_lengths=kept.prompt_lengths, **sizes)
        write_atomically(self.path / "validation.npz", archive.getvalue())
        for name, plugin in zip(self.record["plugins"], plugins, strict=True):
            (self.path / name).parent.mkdir(exist_ok=True)
            write_atomically(self.path / name, plugin.source)
