"""Times `gptjax prepare` on one large file made of copies of a text, beside the tokenizers library alone.

python benchmarks/tokenizing.py TEXT [MEGABYTES ...]
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from gptjax.hf.tokenizer import import_tokenizer


def library_speed(library, text):
    """Bytes a second from the library's fastest call, on text in memory, at the best of three piece sizes."""
    speeds = []
    for size in (2**10, 2**13, 2**16):
        pieces = [text[at : at + size] for at in range(0, len(text), size)]
        start = time.perf_counter()
        library.encode_batch_fast(pieces, add_special_tokens=False)
        speeds.append(len(text.encode()) / (time.perf_counter() - start))
    return max(speeds)


def peak_gigabytes(process):
    """Of the process and its workers together, sampled until it ends."""
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children()]))
        time.sleep(0.1)
    assert process.returncode == 0
    return peak / 1e9


def prepare(library, text, megabytes):
    with tempfile.TemporaryDirectory() as folder:
        library.save(f"{folder}/tokenizer.json")
        Path(folder, "config.json").write_text('{"eos_token_id": 50256}')
        with (path := Path(folder, "corpus.txt")).open("w", encoding="utf-8") as corpus:
            while corpus.tell() < megabytes * 1e6:
                corpus.write(text[: max(int(megabytes * 1e6) - corpus.tell(), 1)])
        options = ["--config", "rope_small", f"--config.data.source={path}", f"--config.data.tokenizer=hf:{folder}"]
        start = time.perf_counter()
        environment = os.environ | {"GPTJAX_CACHE": folder}
        command = [sys.executable, "-m", "gptjax", "prepare", *options]
        gigabytes = peak_gigabytes(psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL))
        return time.perf_counter() - start, gigabytes


if __name__ == "__main__":
    sample = Path(sys.argv[1]).read_text(encoding="utf-8")[:20_000_000]
    gpt2, uncached = (import_tokenizer("hf:openai-community/gpt2").as_library_tokenizer() for _ in range(2))
    uncached.add_tokens(["a token of several words"])  # so that gptjax cannot profit from words that repeat
    for name, library in [("GPT-2's tokenizer", gpt2), ("without the word cache", uncached)]:
        for size in map(int, sys.argv[2:] or (100, 1000)):
            alone = library_speed(library, sample)
            seconds, gigabytes = prepare(library, sample, size)
            share = f"{size * 1e6 / seconds / alone:.0%} of the library's {alone / 1e6:.1f} MB/s"
            print(f"{name}, {size:,} MB: {seconds:.1f} s, {share}, peak {gigabytes:.2f} GB", flush=True)
