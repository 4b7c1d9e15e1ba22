"""Times gptjax and its peers in turn, each in a process of its own, and prints a table.

python benchmarks/run.py --peer-python PEERS/bin/python --shakespeare input.txt
python benchmarks/run.py --peer-python PEERS/bin/python --wide
python benchmarks/run.py --peer-python PEERS/bin/python --gpu
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from tabulate import tabulate
from workloads import WORKLOADS

HERE = Path(__file__).parent
DTYPES = ("float32", "bfloat16")
ROUNDS = 3
WORTH_COMPILING = 1.5  # a library this much slower than the best, in eager mode, is not also compiled
PEER_TIMEOUT = 240


def worker(python, script, *arguments, timeout=None):
    """The figures that a worker reports, and the seconds that its whole process took."""
    start = time.perf_counter()
    result = subprocess.run([python, HERE / script, *arguments], capture_output=True, text=True, timeout=timeout)
    if result.returncode:
        raise RuntimeError(result.stderr.strip().splitlines()[-1] if result.stderr.strip() else result.returncode)
    figures = json.loads(result.stdout.splitlines()[-1]) | {"process": time.perf_counter() - start}
    shown = {name: round(value, 4) for name, value in figures.items() if isinstance(value, float)}
    print(" ", script, *arguments[:4], shown, file=sys.stderr)
    return figures


def fastest_peer(python, name, timeout):
    """Tries the peers' modes, and returns the best one's name and figures."""
    work, results = WORKLOADS[name], {}

    def attempt(*mode):
        try:
            results[mode] = worker(python, "peers.py", name, *mode, timeout=timeout)
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            print("  peers.py", name, *mode, f"fails: {error!s:.100}", file=sys.stderr)

    def best(modes):
        return min(modes, key=lambda mode: results[mode]["seconds"])

    if name.startswith("gpu-"):
        attempt("flex" if work.position == "alibi" else "plain", "bfloat16", "compiled")
    elif name.startswith("wide-"):
        for library, dtype in [("transformers", "float32")] if work.kind == "decode" else product(["plain"], DTYPES):
            attempt(library, dtype, "eager")
    elif work.kind == "decode":
        for mode in ("eager", "compiled"):
            attempt("transformers", "float32", mode)
    else:
        libraries = ("plain", "transformers", "x-transformers")
        for library in libraries:
            # Those two build all of ALiBi's logits, which takes 8.6 GB a copy at 16k.
            for dtype in DTYPES if library == "plain" or name != "score-alibi" else DTYPES[1:]:
                attempt(library, dtype, "eager")
        limit = WORTH_COMPILING * results[best(results)]["seconds"]
        for library in libraries:
            if modes := [mode for mode in results if mode[0] == library and results[mode]["seconds"] <= limit]:
                attempt(library, best(modes)[1], "compiled")
        if work.kind == "score":  # FlexAttention has no backward pass on a CPU
            attempt("flex", best(results)[1], "compiled")
    return (best(results), results[best(results)]) if results else (None, None)


def median_of(runs):
    return runs[0] | {"seconds": statistics.median(run["seconds"] for run in runs)}


def compare(name, peer_python, scratch, peaks, rounds):
    work = WORKLOADS[name]
    if work.kind == "score":
        worker(sys.executable, "ours.py", name, "prepare", scratch)
    dtypes = {"train": ["auto"], "score": DTYPES, "decode": ["float32"]}[work.kind] if "gpu" not in name else ["auto"]
    mode, peer = (
        fastest_peer(peer_python, name, PEER_TIMEOUT if "gpu" not in name else 90) if peer_python else (None, None)
    )
    ours, theirs = {dtype: [] for dtype in dtypes}, [peer] * bool(mode)
    for number in range(rounds):  # in turn, so that a slow minute of the machine falls on both
        for dtype in dtypes:
            ours[dtype].append(worker(sys.executable, "ours.py", name, dtype, scratch))
        if mode and number < rounds - 1:
            theirs.append(worker(peer_python, "peers.py", name, *mode))

    def show(seconds):
        return f"{1 / seconds:.1f} tokens/s" if work.kind == "decode" else f"{1000 * seconds:,.1f} ms"

    for result in map(median_of, ours.values()):
        share = f"{work.flops / result['seconds'] / peaks[result['dtype']]:.0%}" if work.kind != "decode" else ""
        row = [f"{name}, {result['dtype']}", show(result["seconds"]), f"{result['gigabytes']:.1f}", share]
        if mode:
            peer = median_of(theirs)
            assert result.get("ids") == peer.get("ids"), "greedy decoding differs from the peer's"
            row += [" ".join(mode), show(peer["seconds"]), f"{peer['gigabytes']:.1f}"]
            row.append(f"{peer['seconds'] / result['seconds']:.2f}×")
        yield row + [""] * (8 - len(row)) + [result.get("path", "")] * ("gpu" in name)


def train_from_cold(config, text, seed):
    """The whole process, with empty token and compilation caches: its seconds and its validation loss."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["train", "--config", config, f"--config.data.source={text}", f"--config.seed={seed}"]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "gptjax", *command, "--workdir", f"{folder}/run"],
            env=os.environ | {"GPTJAX_CACHE": f"{folder}/cache"},
            capture_output=True,
            check=True,
        )
        seconds = time.perf_counter() - start
        return seconds, json.loads(Path(folder, "run/metrics.jsonl").read_text().splitlines()[-1])["val_loss"]


def shakespeare(text, peer_python):
    rows, peer_seconds = [], None
    if peer_python:
        peers = {
            dtype: worker(peer_python, "peers.py", "shakespeare", "plain", dtype, "eager", text) for dtype in DTYPES
        }
        rows += [[f"nanoGPT's recipe, {dtype}", peer["process"], peer["loss"], ""] for dtype, peer in peers.items()]
        peer_seconds = min(peer["process"] for peer in peers.values())
    for config, seeds in [("shakespeare_char", 3), ("shakespeare_char_best", 1)]:
        for seed in range(seeds):
            seconds, loss = train_from_cold(config, text, seed)
            rows.append(
                [f"{config}, seed {seed}", seconds, loss, f"{peer_seconds / seconds:.2f}×" if peer_seconds else ""]
            )
    return tabulate(
        rows, ["Tiny Shakespeare", "seconds", "validation loss", "ratio"], "github", floatfmt=("", ".1f", ".3f")
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", help="the Python of an environment with benchmarks/peers.txt installed")
    parser.add_argument("--shakespeare", metavar="FILE", help="Tiny Shakespeare, for the time-to-loss rows")
    parser.add_argument("--gpu", action="store_true", help="check and time the GPU path, in one round")
    parser.add_argument("--wide", action="store_true", help="time other shapes, in one round, against eager peers")
    parser.add_argument("--only", nargs="*", choices=WORKLOADS, help="the workloads to run")
    arguments = parser.parse_args()
    prefixes = ["gpu"] if arguments.gpu else ["wide"] if arguments.wide else ["step", "score", "decode"]
    names = [name for name in WORKLOADS if name.split("-")[0] in prefixes]
    rounds = 1 if arguments.gpu or arguments.wide else ROUNDS
    with tempfile.TemporaryDirectory() as scratch:
        peaks = {dtype: worker(sys.executable, "ours.py", "peak", dtype, scratch)["flops"] for dtype in DTYPES}
        print("Matrix products peak at", ", ".join(f"{peaks[d] / 1e9:,.0f} GFLOP/s in {d}" for d in DTYPES) + ".\n")
        rows = [
            row
            for name in (names if arguments.only is None else arguments.only)
            for row in compare(name, arguments.peer_python, scratch, peaks, rounds)
        ]
    headers = ["work", "gptjax", "GB", "of peak", "fastest peer", "peer", "GB", "ratio", *["path"] * arguments.gpu]
    if rows:
        print(tabulate(rows, headers, "github", disable_numparse=True), flush=True)
    if arguments.shakespeare:
        print("\n" + shakespeare(arguments.shakespeare, arguments.peer_python))


if __name__ == "__main__":
    main()
