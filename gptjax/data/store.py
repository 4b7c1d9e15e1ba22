"""The token store: a memory-mapped corpus in the cache, named by its content and settings."""

import functools
import hashlib
import json
import shutil
import time
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from jaxtyping import Int

from gptjax.data.corpus import Corpus, Documents
from gptjax.data.sources import SourceFile
from gptjax.data.split import TRAIN, VALIDATION
from gptjax.data.tokenizers import Tokenizer, load_tokenizer
from gptjax.errors import UserError
from gptjax.folders import cache_folder, read_json, sync, write_json

FORMAT = 1
_COARSEST_CLOCK = 5  # seconds; FAT keeps file times to 2


def _id_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


class SplitWriter:
    """Appends one split's documents to a file."""

    def __init__(self, folder: Path, split: str, tokenizer: Tokenizer) -> None:
        self._path, self._id_type = folder / split, _id_type(tokenizer)
        self._file = self._path.with_suffix(".bin").open("wb")
        self._opening = np.array([] if tokenizer.bos_id is None else [tokenizer.bos_id])
        self._closing = np.array([tokenizer.eos_id] if split == TRAIN else [])
        self._offsets, self._prompt_lengths = array("q", [0]), array("q")
        self._size = self._prompt_length = 0

    def write(self, ids: Int[np.ndarray, "T"], *, is_prompt: bool = False, is_last: bool = False) -> None:
        if self._size == self._offsets[-1] and not np.array_equal(ids[:1], self._opening):
            self._append(self._opening)
        self._append(ids)
        if is_prompt:
            self._prompt_length = self._size - self._offsets[-1]
        if is_last and self._size > self._offsets[-1]:
            self._append(self._closing)
            self._offsets.append(self._size)
            self._prompt_lengths.append(self._prompt_length)
            self._prompt_length = 0

    def _append(self, ids: np.ndarray) -> None:
        self._file.write(ids.astype(self._id_type).tobytes())
        self._size += len(ids)

    def __enter__(self) -> "SplitWriter":
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._file.close()
        if not failure:
            np.savez(self._path.with_suffix(".npz"), offsets=self._offsets, prompt_lengths=self._prompt_lengths)


# Fills a folder through SplitWriters, and returns the tokenizer and the digests of the two splits.
Builder = Callable[[Path], tuple[Tokenizer, bytes, bytes]]


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _source_digest(path: Path) -> str:
    """A sweep asks once for each of its runs. A file's times show any edit, once their clock has ticked on."""
    stat = path.stat()
    if time.time() - stat.st_ctime < _COARSEST_CLOCK:
        return file_digest(path)
    return _remembered_digest(path.absolute(), (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@functools.cache
def _remembered_digest(path: Path, stamp: tuple[int, ...]) -> str:
    return file_digest(path)


def cached_corpus(sources: Sequence[Sequence[SourceFile]], settings: Any, build: Builder) -> Corpus:
    """The store for these bytes and settings, built first if need be."""

    def stamps() -> list[tuple[int, int]]:
        return [(stat.st_size, stat.st_mtime_ns) for files in sources for stat in (f.path.stat() for f in files)]

    before = stamps()
    content = [[(file.path.suffixes[-2:], _source_digest(file.path)) for file in files] for files in sources]
    folder = cache_folder("tokens") / hashlib.sha256(json.dumps([FORMAT, settings, content]).encode()).hexdigest()[:32]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not _is_whole(folder):
            partial = folder.with_suffix(".partial")
            for leftover in (folder, partial):
                shutil.rmtree(leftover, ignore_errors=True)
            partial.mkdir()
            try:
                _fill(partial, build)
                if stamps() != before:
                    raise UserError("The corpus changed while it was being read. Run the command again.")
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return _open(folder)


def _fill(folder: Path, build: Builder) -> None:
    tokenizer, train, validation = build(folder)
    tokenizer.save(folder / "tokenizer.json")
    for path in folder.iterdir():
        sync(path)
    description = {
        "format": FORMAT,
        "fingerprint": hashlib.sha256(train + validation).hexdigest()[:32],
        "validation_fingerprint": validation.hex()[:32],
        "sizes": {path.name: path.stat().st_size for path in folder.iterdir()},
    }
    write_json(folder / "store.json", description)


def _is_whole(folder: Path) -> bool:
    """Cache cleaners delete single files."""
    try:
        sizes = read_json(folder / "store.json")["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (UserError, FileNotFoundError):
        return False


def _open(folder: Path) -> Corpus:
    description, tokenizer = read_json(folder / "store.json"), load_tokenizer(folder / "tokenizer.json")

    def documents(split: str) -> Documents:
        with np.load(folder / f"{split}.npz") as index:
            offsets, prompt_lengths = index["offsets"], index["prompt_lengths"].astype(int)
        ids = np.memmap(folder / f"{split}.bin", _id_type(tokenizer), "r") if offsets[-1] else np.zeros(0, int)
        return Documents(ids, offsets, prompt_lengths)

    fingerprints = description["fingerprint"], description["validation_fingerprint"]
    return Corpus(tokenizer, documents(TRAIN), documents(VALIDATION), *fingerprints)
