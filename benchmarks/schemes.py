"""What each position scheme costs on the default model: a training step at 512, and one long window.

python benchmarks/schemes.py [--length 32768] [SCHEME ...]
"""

import argparse
import statistics
import sys
import time

import numpy as np
from ours import stepper
from run import run_once
from tabulate import tabulate
from workloads import median_seconds, report

import gptjax
from gptjax.config.fields import parse_config
from gptjax.conformance.harness import random_weights
from gptjax.data.tokenizers import ByteTokenizer
from gptjax.devices import local
from gptjax.inference.placement import transformer_for
from gptjax.model.architecture import Architecture
from gptjax.position.catalogue import BUILT_IN

SCHEMES = [*BUILT_IN, "kerple(kernel='power')", "rope + window(size=128, sinks=4)"]


def small_model(position, length):
    settings = {"model.position": position, "model.vocab_size": 257, "train.seq_len": length, "train.batch_size": 8}
    config = parse_config(settings)
    architecture = Architecture.build(config.model, length)
    return config, architecture, random_weights(architecture)


def step_seconds(schemes):
    """Schemes take turns, so that a slow minute of the machine falls on all of them."""
    steppers, device = {}, local.device()
    for position in schemes:
        config, architecture, weights = small_model(position, 512)
        steppers[position] = stepper(config, transformer_for(device, architecture, device.training_dtype()), weights)
    rounds = [
        {name: median_seconds(lambda t=take: t(1), budget=0) for name, take in steppers.items()} for _ in range(3)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in schemes}


def score_once(position, length):
    _, architecture, weights = small_model(position, 128)
    start = time.perf_counter()
    losses = gptjax.LanguageModel(position, architecture, weights, ByteTokenizer).losses(np.arange(length + 1) % 251)
    assert np.isfinite(losses).all()
    report(seconds=time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemes", nargs="*", default=SCHEMES)
    parser.add_argument("--length", type=int, default=32_768, help="of the scored window; 0 leaves it out")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    gptjax.tune_process()
    if arguments.worker:
        score_once(arguments.schemes[0], arguments.length)
        return
    # The workers go first: a child's peak memory starts from its parent's.
    scored = {
        name: run_once(sys.executable, "schemes.py", name, "--worker", f"--length={arguments.length}")
        for name in arguments.schemes
        if arguments.length and name != "learned"
    }
    steps, rows = step_seconds(list(dict.fromkeys(["rope", *arguments.schemes]))), []
    for name in arguments.schemes:
        rows.append([f"`{name}`", f"{1000 * steps[name]:.0f}", f"{steps[name] / steps['rope']:.2f}", "", ""])
        if name in scored:
            rows[-1][3:] = f"{scored[name]['seconds']:.1f}", f"{scored[name]['gigabytes']:.2f}"
    headers = ["scheme", "step (ms)", "× RoPE", f"{arguments.length:,} tokens (s)", "peak GB"]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
