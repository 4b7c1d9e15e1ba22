"""Times one workload in a peer: `peers.py WORKLOAD LIBRARY DTYPE eager|compiled [TEXT]`."""

import math
import os
import resource
import sys
from pathlib import Path

import torch
from peer_models import MODELS
from torch.nn import functional as F
from workloads import WORKLOADS, Block, median_seconds, report

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def loss_function(model, dtype, mode):
    def loss(ids):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bfloat16"):
            return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    return torch.compile(loss) if mode == "compiled" else loss


def update(model, optimizer, loss):
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def train(block, library, dtype, mode):
    model, ids = MODELS[library](block), torch.randint(256, (block.batch, block.length + 1))
    optimizer, loss = torch.optim.AdamW(model.parameters(), fused=True), loss_function(model, dtype, mode)
    report(seconds=median_seconds(lambda: update(model, optimizer, loss(ids))))


@torch.no_grad()
def score(block, library, dtype, mode):
    model, ids = MODELS[library](block).eval(), torch.randint(256, (block.batch, block.length + 1))
    loss = loss_function(model, dtype, mode)
    report(seconds=median_seconds(lambda: loss(ids).item()))


def decode(work, library, dtype, mode):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=dtype)
    prompt = transformers.AutoTokenizer.from_pretrained(work.model)([work.prompt] * work.batch, return_tensors="pt")
    options = {"max_new_tokens": work.new_tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    if mode == "compiled":
        model.forward, options["cache_implementation"] = torch.compile(model.forward), "static"

    def generate():
        return model.generate(**prompt, **options)[0, -work.new_tokens :].tolist()

    report(seconds=median_seconds(generate, work.new_tokens * work.batch), ids=generate())


def shakespeare(path, dtype, mode):
    """nanoGPT's CPU recipe: 4 × 128, length 64, batch 12, 2,000 AdamW steps from 1e-3 down to 1e-4."""
    text = Path(path).read_text(encoding="utf-8")
    number_of = {character: number for number, character in enumerate(sorted(set(text)))}
    training, held_out = torch.tensor([number_of[character] for character in text]).tensor_split([int(0.9 * len(text))])
    model = MODELS["plain"](Block("train", "learned", 4, 128, 4, length=64, vocabulary=len(number_of)))
    for layer in model.layers:
        for projection in (layer.out, layer.mlp[-1]):
            projection.weight.data /= math.sqrt(2 * 4)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer, loss = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True), loss_function(model, dtype, mode)
    for step in range(2000):
        for group in optimizer.param_groups:
            cosine = 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * (step - 100) / 1900))
            group["lr"] = 1e-3 * (step + 1) / 101 if step < 100 else cosine
        update(model, optimizer, loss(training[torch.randint(len(training) - 64, (12, 1)) + torch.arange(65)]))
    with torch.no_grad():
        windows = held_out.unfold(0, 65, 64)
        report(loss=sum(loss(part).item() * len(part) for part in windows.split(64)) / len(windows))


if __name__ == "__main__":
    name, library, dtype, mode = sys.argv[1:5]
    torch.set_flush_denormal(True)  # far ALiBi weights are denormal, which is slow; XLA flushes them too
    torch.manual_seed(0)
    if DEVICE == "cuda":
        torch.set_default_device(DEVICE)
    else:  # a peer that wants more memory than there is fails, and does not take the machine with it
        resource.setrlimit(
            resource.RLIMIT_DATA, [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * 3 // 4] * 2
        )
    if name == "shakespeare":
        shakespeare(sys.argv[5], dtype, mode)
    else:
        {"train": train, "score": score, "decode": decode}[WORKLOADS[name].kind](WORKLOADS[name], library, dtype, mode)
