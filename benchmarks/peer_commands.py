"""What a user of transformers would write in place of `gptjax eval`. See `commands.py`.

peer_commands.py loss MODEL RESULTS TEXT
peer_commands.py answers MODEL PROMPTS
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from workloads import report


@torch.inference_mode()
def mean_loss(model, windows):
    """One pass for each window, with logits for its targets only. A window comes with their number."""
    total = 0.0
    for ids, count in windows:
        logits = model(torch.tensor([ids[:-1]]), logits_to_keep=count, use_cache=False).logits[0]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(ids[-count:]), reduction="sum").item()
    return total / sum(count for _, count in windows)


def main(kind, name, path, text=None):
    torch.set_flush_denormal(True)
    model, stored = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        json.loads(Path(path).read_text()),
    )
    if kind == "answers":
        report(losses=[mean_loss(model, stored)])
        return
    ids, settings = (
        transformers.AutoTokenizer.from_pretrained(name)(Path(text).read_text()).input_ids,
        stored["settings"],
    )
    windows = (
        [(ids[end - n - 1 : end], settings["targets"]) for _, end in settings["anchors"]] for n in settings["lengths"]
    )
    report(losses=[mean_loss(model, own) for own in windows])


if __name__ == "__main__":
    main(*sys.argv[1:])
