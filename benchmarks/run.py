"""Times gptjax and its peers in turn, each in a process of its own, and prints a table.

python benchmarks/run.py --peer-python PEERS/bin/python --shakespeare input.txt
python benchmarks/run.py --peer-python PEERS/bin/python --wide
python benchmarks/run.py --peer-python PEERS/bin/python --gpu
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from tabulate import tabulate
from turns import Worker, keep_fastest, take_turns
from workloads import WORKLOADS

HERE = Path(__file__).parent
# Emulated bfloat16 never wins, and takes minutes to try.
DTYPES = ("float32",) if "--float32" in sys.argv else ("float32", "bfloat16")
ROUNDS_TO_CHOOSE, ROUNDS = 3, 9
IN_THE_RUNNING = 2  # a peer's mode that takes this many times as long as the best is dropped, and not compiled
PEER_TIMEOUT = 240


def run_once(python, script, *arguments):
    """The figures that a script reports, and the seconds that its whole process took."""
    start = time.perf_counter()
    result = subprocess.run([python, HERE / script, *arguments], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return json.loads(result.stdout.splitlines()[-1]) | {"process": time.perf_counter() - start}


def fastest_peer(python, name):
    """The worker of the peers' best mode, or None if none can do the work."""
    work, peers = WORKLOADS[name], []

    def attempt(*mode):
        try:
            peers.append(Worker(python, "peers.py", name, *mode, timeout=90 if "gpu" in name else PEER_TIMEOUT))
        except RuntimeError as error:
            print(" ", name, *mode, f"fails: {error!s:.100}", file=sys.stderr)
        peers[:] = keep_fastest(peers, IN_THE_RUNNING)

    def best_dtype(candidates):
        return min(candidates, key=lambda peer: peer.median).arguments[2]

    if name.startswith("gpu-"):
        if library := {"rope": "plain", "alibi": "flex"}.get(work.position):
            attempt(library, "bfloat16", "compiled")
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
            for dtype in DTYPES if library == "plain" or name != "score-alibi" else DTYPES[-1:]:
                attempt(library, dtype, "eager")
        take_turns(peers, ROUNDS_TO_CHOOSE - 1 if work.kind == "train" else 0)
        for library in libraries:
            if own := [peer for peer in peers if peer.arguments[1] == library]:
                attempt(library, best_dtype(own), "compiled")
        if work.kind == "score":  # FlexAttention has no backward pass on a CPU
            attempt("flex", best_dtype(peers), "compiled")
    if len(peers) > 1:
        for peer in peers:
            peer.seconds.clear()
        take_turns(peers, ROUNDS_TO_CHOOSE)
    return keep_fastest(peers, 1)[0] if peers else None


def compare(name, peer_python, scratch, peaks):
    work = WORKLOADS[name]
    if work.kind == "score":
        run_once(sys.executable, "ours.py", name, "prepare", scratch)
    dtypes = {"train": ["auto"], "score": DTYPES, "decode": ["float32"]}[work.kind] if "gpu" not in name else ["auto"]
    peer = fastest_peer(peer_python, name) if peer_python else None
    theirs = None
    if peer and "gpu" in name:  # JAX takes most of a GPU's memory, so there the two cannot both stay alive
        take_turns([peer], ROUNDS)
        theirs = peer.finish()
    ours = [Worker(sys.executable, "ours.py", name, dtype, scratch) for dtype in dtypes]
    rivals = [*ours, peer] if peer and not theirs else ours
    for worker in rivals:
        worker.seconds.clear()
    take_turns(rivals, ROUNDS)
    theirs = theirs or (peer and peer.finish())

    def show(seconds):
        return f"{1 / seconds:.1f} tokens/s" if work.kind == "decode" else f"{1000 * seconds:,.1f} ms"

    for result in (worker.finish() for worker in ours):
        share = f"{work.flops / result['seconds'] / peaks[result['dtype']]:.0%}" if work.kind != "decode" else ""
        row = [f"{name}, {result['dtype']}", show(result["seconds"]), f"{result['gigabytes']:.1f}", share]
        if peer:
            assert result.get("ids") == theirs.get("ids"), "greedy decoding differs from the peer's"
            row += [" ".join(peer.arguments[1:]), show(theirs["seconds"]), f"{theirs['gigabytes']:.1f}"]
            row.append(f"{theirs['seconds'] / result['seconds']:.2f}×")
        print(" ", *row, file=sys.stderr)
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
            dtype: run_once(peer_python, "peers.py", "shakespeare", "plain", dtype, "eager", text) for dtype in DTYPES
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
    parser.add_argument("--gpu", action="store_true", help="check and time the GPU path")
    parser.add_argument("--wide", action="store_true", help="time other shapes against eager peers")
    parser.add_argument("--float32", action="store_true", help="on a CPU without bfloat16, do not try it")
    parser.add_argument("--only", nargs="*", choices=WORKLOADS, help="the workloads to run")
    arguments = parser.parse_args()
    prefixes = ["gpu"] if arguments.gpu else ["wide"] if arguments.wide else ["step", "score", "decode"]
    names = [name for name in WORKLOADS if name.split("-")[0] in prefixes]
    with tempfile.TemporaryDirectory() as scratch:
        peaks = {dtype: run_once(sys.executable, "ours.py", "peak", dtype, scratch)["flops"] for dtype in DTYPES}
        print("Matrix products peak at", ", ".join(f"{peaks[d] / 1e9:,.0f} GFLOP/s in {d}" for d in DTYPES) + ".\n")
        rows = [
            row
            for name in (names if arguments.only is None else arguments.only)
            for row in compare(name, arguments.peer_python, scratch, peaks)
        ]
    headers = ["work", "gptjax", "GB", "of peak", "fastest peer", "peer", "GB", "ratio", *["path"] * arguments.gpu]
    if rows:
        print(tabulate(rows, headers, "github", disable_numparse=True), flush=True)
    if arguments.shakespeare:
        print("\n" + shakespeare(arguments.shakespeare, arguments.peer_python))


if __name__ == "__main__":
    main()
