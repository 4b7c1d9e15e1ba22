"""Times whole commands, with cold caches, against transformers and against an earlier gptjax.

python benchmarks/commands.py --text book.txt --peer-python PEERS/bin/python --earlier CHECKOUT
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate

HERE = Path(__file__).parent.resolve()
PYTHIA, SMOLLM = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"
LINEAR = """
import numpy as np, gptjax
from gptjax.evaluation.answers import answer_losses
from gptjax.data.tasks.base import Example
gptjax.tune_process()
ids = np.random.default_rng(0).integers(256, size=2**22, dtype=np.int32)
assert np.isfinite(answer_losses(gptjax.load("run"), [Example(ids, 4)])).all()
"""


def timed(folder, *command, source=HERE.parent, python=sys.executable):
    """The process's seconds, peak gigabytes and output."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as output:
        environment, start = os.environ | {"GPTJAX_CACHE": cache, "PYTHONPATH": str(source)}, time.perf_counter()
        process = subprocess.Popen(
            [python, *map(str, command)], cwd=folder, env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        if status:
            raise RuntimeError(output.read())
        print(f"  {seconds:.1f} s:", source, str(command)[:100], file=sys.stderr)
        return seconds, usage.ru_maxrss * 1024 / 1e9, output.read()


def gptjax_command(folder, *arguments, **options):
    return timed(folder, "-m", "gptjax", *arguments, **options)[0]


def peer(folder, arguments, *words):
    seconds, _, output = timed(folder, HERE / "peer_commands.py", *words, python=arguments.peer_python)
    return seconds, json.loads(output.splitlines()[-1])["losses"]


def loss(folder, arguments):
    options = "--data", arguments.text, "--lengths", "2048,8192", "--max-tokens", 32 * arguments.anchors, "--out", "out"
    ours = gptjax_command(folder, "eval", f"hf:{PYTHIA}", *options)
    theirs, losses = peer(folder, arguments, "loss", PYTHIA, "out/results.json", arguments.text)
    rows = json.loads(Path(folder, "out/results.json").read_text())["rows"]
    np.testing.assert_allclose([row["loss"] for row in rows], losses, rtol=1e-3)
    yield f"`eval` of Pythia-70M, {arguments.anchors} windows each of 2,048 and 8,192", ours, "transformers", theirs


def probes(folder, arguments):
    import gptjax
    from gptjax.config.schema import DataConfig
    from gptjax.data.corpus import RunningText
    from gptjax.evaluation.probes import ProbeSettings
    from gptjax.evaluation.texts import texts_for

    model = gptjax.load(f"hf:{SMOLLM}")
    text = RunningText(texts_for([model], DataConfig())[0][0])
    for number, probe in enumerate(arguments.probes):
        options = "--probes", probe, "--lengths", 1024, "--trials", arguments.trials, "--out", number
        ours = gptjax_command(folder, "eval", f"hf:{SMOLLM}", *options)
        settings = ProbeSettings((probe,), arguments.trials)
        task, depths = settings.tasks(model, text)[probe], np.linspace(0, 1, settings.depths).tolist()
        examples = [x for generator in settings.generators() for x in task.examples(generator, 1024, depths)]
        passes = []
        for own in (examples, [example.control() for example in examples]):
            Path(folder, "prompts.json").write_text(json.dumps([(x.ids.tolist(), x.answer_length) for x in own]))
            seconds, [mean] = peer(folder, arguments, "answers", SMOLLM, "prompts.json")
            passes.append((seconds, mean * np.mean([x.answer_length for x in own])))
        rows = json.loads(Path(folder, f"{number}/results.json").read_text())["probes"]
        np.testing.assert_allclose(
            np.mean([row["answer_gain"] for row in rows]), passes[1][1] - passes[0][1], atol=1e-3
        )
        title = f"`{probe}` on SmolLM2-135M at 1,024, {arguments.trials} trials"
        yield title, ours, "transformers, one pass for each trial", passes[0][0]
        yield "", ours, "with a second process for the gain", passes[0][0] + passes[1][0]


def against_earlier(title, folder, arguments, *command):
    """Each writes in a folder of its own."""
    sources = {"now": HERE.parent, "earlier": arguments.earlier}
    for name in sources:
        Path(folder, name).mkdir(exist_ok=True)
    ours, theirs = (gptjax_command(Path(folder, name), *command, source=source) for name, source in sources.items())
    return title, ours, "the earlier gptjax", theirs


def train(folder, arguments):
    title, *figures = against_earlier(
        "`train --config rope_small`", folder, arguments, "train", "--config", "rope_small"
    )
    lines = (Path(folder, name, "runs/rope_small/metrics.jsonl").read_text() for name in ("now", "earlier"))
    ours, theirs = (json.loads(text.splitlines()[-1])["val_loss"] for text in lines)
    yield f"{title}, to a loss of {ours:.3f} against {theirs:.3f}", *figures
    yield against_earlier("its default `eval`", folder, arguments, "eval", "runs/rope_small")


def sweep(folder, arguments):
    config = arguments.earlier / "configs/sweeps/quick.py"
    yield against_earlier("the earlier gptjax's `quick` sweep", folder, arguments, "sweep", "--config", config)


def linear(folder, arguments):
    position = "conv(sites='AB') + window(size=16, layers='0') + alibi(layers='0') + log_scale(layers='1')"
    changes = {"model.position": position, "model.layers": 2, "model.width": 64, "train.steps": 1}
    overrides = [f"--config.{path}={value}" for path, value in (changes | {"train.final_eval_tokens": 1024}).items()]
    gptjax_command(folder, "train", "--config", "rope_small", "--workdir", "run", *overrides)
    seconds, gigabytes, _ = timed(folder, "-c", LINEAR)
    yield f"an answer after 4,194,304 tokens, 2 × 64, in {gigabytes:.1f} GB", seconds, "", None


def main():
    parts = {part.__name__: part for part in (loss, probes, train, sweep, linear)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=os.path.abspath, help="a book, with Unix line ends")
    parser.add_argument(
        "--peer-python", type=os.path.abspath, help="the Python of an environment with benchmarks/peers.txt"
    )
    parser.add_argument("--earlier", type=lambda path: Path(path).resolve(), help="a checkout of an earlier gptjax")
    parser.add_argument("--anchors", type=int, default=64, help="by default, as many as `eval` takes")
    parser.add_argument("--trials", type=int, default=32, help="likewise")
    parser.add_argument("--probes", nargs="+", default=["passkey", "needle(keys=4)"])
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments, rows = parser.parse_args(), []
    for name in arguments.only:
        for need in {"loss": ["text", "peer_python"], "probes": ["peer_python"], "linear": []}.get(name, ["earlier"]):
            if not getattr(arguments, need):
                parser.error(f"{name} needs --{need.replace('_', '-')}")
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            for title, ours, rival, theirs in parts[name](folder, arguments):
                rows.append(
                    [
                        title,
                        f"{ours:.1f} s",
                        rival,
                        *([f"{theirs:.1f} s", f"{theirs / ours:.2f}×"] if theirs else ["", ""]),
                    ]
                )
    print(tabulate(rows, ["work", "gptjax", "against", "its time", "ratio"], "github"))


if __name__ == "__main__":
    main()
