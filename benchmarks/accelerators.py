"""Compiles gptjax for eight H100s, and lowers it for a TPU, on a machine that has neither. Nothing is run.

python -m venv .venv-cuda && .venv-cuda/bin/pip install ".[cuda]" "nvidia-cudnn-cu12==9.19.*"
.venv-cuda/bin/python benchmarks/accelerators.py [schemes] [libraries] [targets] [estimates]

The exit status is 1 if anything fails to compile, does not fit, or is far from `gptjax plan`'s estimate.
"""

import argparse
import dataclasses
import os
import sys
from unittest import mock

os.environ["JAX_PLATFORMS"], os.environ["JAX_NUM_CPU_DEVICES"] = "cpu", "8"
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_cub_radix_sort=false"  # both need a device

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import gptjax
from gptjax.config.fields import flatten, parse_config
from gptjax.data.batches import Batch
from gptjax.devices.device import Device
from gptjax.devices.mesh import AXIS, Cluster
from gptjax.inference import decode, memory, scoring
from gptjax.inference.placement import layer_kernels, transformer_for
from gptjax.inference.sampling import Sampler
from gptjax.inference.scorer import Scorer, batch_scores
from gptjax.model.cache import empty_cache
from gptjax.model.transformer import cross_entropy
from gptjax.model.weights import narrow_weights, nested, weight_shapes
from gptjax.position.base import Tokens, sequential_tokens
from gptjax.position.catalogue import BUILT_IN
from gptjax.training.forecast import described_model
from gptjax.training.memory import step_bytes
from gptjax.training.plan import training_transformer
from gptjax.training.step import State, TrainingStep

H100, TPU = Device.named("h100"), Device.named("tpu-v5e")
WITHOUT_CUDNN = dataclasses.replace(H100, cuda_capability=None)  # cuDNN builds no plan without a driver
BASE = flatten(gptjax.load_config("rope_base")) | {"data.source": "unread"}
LLAMA = {"model.activation": "swiglu", "model.qk_norm": False, "model.kv_heads": 8, "model.vocab_size": 128_256}


def sized(layers, heads, width, length, batch, **model):
    fields = {"layers": layers, "heads": heads, "width": width, **model}
    return {"train.seq_len": length, "train.batch_size": batch} | {f"model.{k}": v for k, v in fields.items()}


LLAMA_8B = LLAMA | sized(32, 32, 4096, 8192, 8, mlp_width=14_336, tie_head=False)
LLAMA_3B = LLAMA | sized(28, 24, 3072, 16_384, 8, mlp_width=8192, remat=True)
VARIED = {  # with the number of devices
    "124M, kerple": ({"model.position": "kerple"}, 8),
    "124M, one device, AdamW": ({"optimizer.name": "adamw"}, 1),
    "124M, alibi, 8,192, remat": (sized(12, 12, 768, 8192, 32, position="alibi", remat=True), 8),
    "124M, float32": ({"train.dtype": "float32", "train.batch_size": 64}, 4),
    "bytes, 6 × 384, 256": (sized(6, 6, 384, 256, 512, vocab_size=257), 1),
    "4 × 512, t5, 512": (sized(4, 8, 512, 512, 128, position="t5", vocab_size=32_000, tie_head=False), 2),
    "8 × 1,024, forget, packed": (
        sized(8, 16, 1024, 4096, 32, position="forget") | {"train.within_documents": True},
        8,
    ),
    "6 × 768, fire, 2,048": (sized(6, 12, 768, 2048, 16, position="fire", activation="gelu"), 4),
    "8 × 2,048, SwiGLU, window": (LLAMA | sized(8, 32, 2048, 4096, 16, position="rope + window(size=1024)"), 8),
    "4 × 4,096, short batch": (sized(4, 32, 4096, 1024, 4, tie_head=False), 4),
    "6 × 2,048, four micro-batches": (sized(6, 16, 2048, 2048, 32) | {"train.accumulation": 4}, 2),
    "10 × 640, xpos, LayerNorm, dropout": (sized(10, 10, 640, 3000, 24, position="xpos", norm="layer", dropout=0.1), 8),
    "5 × 1,536, sandwich, 32,768, remat": (sized(5, 12, 1536, 32_768, 4, position="sandwich", remat=True), 4),
    "the default model, batch 4,096": (sized(4, 4, 128, 128, 4096, vocab_size=257), 1),
}


def h100s():
    """Devices that can be compiled for but hold no array. The figures are the SXM card's, in XLA's terms."""
    limits = {
        **{"core_count": 132, "fpus_per_core": 128, "clock_rate_ghz": 1.98, "threads_per_warp": 32},
        **{"device_memory_size": 79 * 2**30, "memory_bandwidth": 3350 * 10**9, "l2_cache_size": 50 * 2**20},
        **{"threads_per_block_limit": 1024, "threads_per_core_limit": 2048},
        **{f"thread_dim_limit_{axis}": n for axis, n in zip("xyz", (1024, 1024, 64), strict=True)},
        **{f"block_dim_limit_{axis}": n for axis, n in zip("xyz", (2**31 - 1, 65_535, 65_535), strict=True)},
        **{f"registers_per_{unit}_limit": 2**16 for unit in ("core", "block")},
        **{f"shared_memory_per_{unit}": 1024 * n for unit, n in (("core", 228), ("block", 48), ("block_optin", 227))},
        "dnn_version": '"9.19.0"',
        "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    }
    fields = " ".join(f"{name}: {value}" for name, value in limits.items())
    target = 'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    target += f"dnn_version_info {{ major: 9 minor: 19 }} gpu_device_info {{ {fields} }}"
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x8").devices


def model_of(changes):
    config = parse_config(BASE | changes)
    return described_model(config, None, trust_code=False)[0], config


def shaped(shape, dtype, devices, *axes):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(Mesh(devices, AXIS), PartitionSpec(*axes)))


def training(changes, device, devices):
    """The traced step, and the estimate of its bytes."""
    architecture, config = model_of(changes)
    transformer = training_transformer(device, architecture, config)
    step = TrainingStep(transformer, config, Cluster(device, len(devices), len(devices)), devices)

    def shard_of_state():
        weights = nested({path: jax.numpy.zeros(shape) for path, shape in weight_shapes(architecture).items()})
        packed = (group.pack(weights, step.parallel.shards, jax.numpy) for group in step.groups)
        shards = [array[: len(array) // step.parallel.shards] for array in packed]
        return State(shards, [rule.init(shard) for rule, shard in zip(step.rules, shards, strict=True)])

    def on_each(shape, dtype=np.int32):
        return shaped((len(devices), *shape), dtype, devices, AXIS)

    rows, length = step.rows.shape[1:], config.train.seq_len
    places = on_each((*rows, length)) if config.train.within_documents else None
    state = jax.tree.map(lambda x: on_each(x.shape, x.dtype), jax.eval_shape(shard_of_state))
    batch = Batch(on_each((*rows, length + 1)), on_each((*rows, length), np.float32), places, places)
    traced = jax.jit(step.compiled, donate_argnums=0).trace(state, batch, on_each(rows), on_each((2,)))
    return traced, step_bytes(transformer, config, step.split)


def backward_pass(changes, device, devices):
    """Alone, so that its graph is the first that cuDNN sees."""
    architecture, config = model_of(changes)
    transformer, weights = training_transformer(device, architecture, config), placed(changes, device, devices)[1]
    ids = shaped((4, config.train.seq_len), np.int32, devices)

    def forward(weights, ids):
        tokens = sequential_tokens(ids.shape[1])
        tokens = tokens._replace(index=ids) if config.train.within_documents else tokens
        return jax.vjp(lambda weights: transformer.run(weights, ids, tokens)[0], weights)

    saved = jax.tree.map(lambda x: shaped(x.shape, x.dtype, devices), jax.eval_shape(forward, weights, ids))
    return jax.jit(lambda gradient, pull_back: pull_back(gradient)).trace(*saved)


def placed(changes, device, devices):
    architecture, _ = model_of(changes)
    narrow = narrow_weights(architecture, "bfloat16")
    shapes = weight_shapes(architecture).items()
    weights = {path: shaped(shape, "bfloat16" if path in narrow else "float32", devices) for path, shape in shapes}
    return transformer_for(device, architecture, "bfloat16"), nested(weights)


def scoring_of(changes, device, devices, length=None):
    """One window for each device, or divided among them, as `score_windows` would have it."""
    transformer, weights = placed(changes, device, devices)
    length = length or min(transformer.architecture.position.max_length or 16_384, 16_384)
    scorer, cache = Scorer(transformer, cross_entropy, device, Mesh(devices, AXIS)), ()
    if in_chunks := memory.scores_in_chunks(transformer, device, length):
        rows, size = len(devices), memory.CHUNK
        cache = jax.eval_shape(lambda: empty_cache(transformer.architecture, rows, length, "bfloat16"))
        by_row = NamedSharding(scorer.mesh, PartitionSpec(AXIS))
        cache = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_row), cache)
    else:
        scorer, rows, shares = scoring.plan_batches(scorer, length, len(devices))
        size = shares.size
    ids, counts = (shaped((n, size), np.int32, devices) for n in (rows, 1))
    traced = batch_scores.trace(scorer, weights, cache, ids, None, ids, Tokens(counts, counts, counts, ids))
    return traced, memory.scoring_bytes(transformer, device, 1, length, in_chunks)


def decoding(changes, device, devices):
    """The prefill of four prompts, and the loop that follows it."""
    transformer, weights = placed(changes, device, devices := devices[:1])
    length = min(transformer.architecture.position.max_length or 16_384, 16_384)
    ids, counts = shaped((4, length), np.int32, devices), shaped((4,), np.int32, devices)
    start = decode.start_decoding.trace(transformer, length + 256, weights, ids, counts, counts)
    state = jax.tree.map(lambda x: shaped(x.shape, x.dtype, devices), start.out_info)
    sampler, vocab_size = Sampler(0.8, top_p=0.9), transformer.architecture.vocab_size
    return start, decode.decode_steps.trace(transformer, vocab_size, 0, weights, state, sampler, np.uint32(0), 8)


def compiled_bytes(traced):
    """On each device, by XLA's own analysis."""
    sizes = traced.lower().compile().memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def validate_cudnn(traced):
    """cuDNN checks each graph, and only then asks for the driver. XLA stops at the first graph that does."""
    options = {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_ALWAYS"}
    try:
        traced.lower().compile(options)
    except jax.errors.JaxRuntimeError as error:
        if "libcuda == nullptr" not in str(error):
            raise


def schemes(gpus):
    yield "scheme", "rope_base's step, GB", "estimate", "scoring, GB", "prefill, GB", "decoding, GB"
    for name in BUILT_IN:
        step, estimate = training({"model.position": name}, WITHOUT_CUDNN, gpus)
        shallow = {"model.position": name, "model.layers": 2}
        calls = step, scoring_of(shallow, WITHOUT_CUDNN, gpus)[0], *decoding(shallow, WITHOUT_CUDNN, gpus)
        sizes = [compiled_bytes(call) for call in calls]
        yield name, sizes[0], estimate, *sizes[1:], *["FAIL"] * (max(sizes) > H100.memory)


def libraries(gpus):
    yield "scheme", "H100's step", "its scoring", "TPU's step", "its scoring"
    variants = {
        f"{name}, packed": {"model.position": name, "train.within_documents": True} for name in ("rope", "forget")
    }
    variants["t5 at 8,192"] = {"model.position": "t5", "train.seq_len": 8192}
    for name, changes in ({name: {"model.position": name} for name in BUILT_IN} | variants).items():
        changes, kernels = changes | {"model.layers": 1}, []
        for device, devices in ((H100, gpus), (TPU, jax.devices())):
            architecture, config = model_of(changes)
            with mock.patch.object(fused_attention_stablehlo, "check_compute_capability", lambda _: True):
                calls = [training(changes, device, devices)[0], scoring_of(changes, device, devices)[0]]
                if device is H100:
                    list(map(validate_cudnn, [*calls, backward_pass(changes, device, devices[:1])]))
                else:
                    [call.lower(lowering_platforms=("tpu",)) for call in (*calls, *decoding(changes, device, devices))]
            length = min(architecture.position.max_length or 16_384, 16_384)
            kernels += layer_kernels(training_transformer(device, architecture, config), config.train.seq_len)
            kernels += layer_kernels(transformer_for(device, architecture, "bfloat16"), length)
        yield name, *(kernel.name for kernel in kernels)


def targets(gpus):
    yield "job", "XLA, GB", "estimate"
    jobs = {
        "Llama-3-8B's shape scores 131,072 tokens on one": (scoring_of, LLAMA_8B, gpus[:1], 131_072),
        "the same at 327,680, in chunks": (scoring_of, LLAMA_8B, gpus[:1], 327_680),
        "Llama-3.2-3B's shape trains at 16,384 on eight, with remat": (training, LLAMA_3B, gpus),
    }
    for name, (trace, changes, *rest) in jobs.items():
        traced, estimate = trace(changes, WITHOUT_CUDNN, *rest)
        yield name, (size := compiled_bytes(traced)), estimate, *["FAIL"] * (size > H100.memory)


def estimates(gpus):
    yield "config", "devices", "XLA, GB", "estimate", "error"
    for name, (changes, count) in VARIED.items():
        traced, estimate = training(changes, WITHOUT_CUDNN, gpus[:count])
        error = estimate / (size := compiled_bytes(traced)) - 1
        yield name, str(count), size, estimate, f"{error:+.0%}", *["FAIL"] * (abs(error) > memory.TOLERANCE)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (schemes, libraries, targets, estimates)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help="default: all")
    failed = False
    for part in parser.parse_args().parts:
        for row in parts[part](h100s()):
            print("|", " | ".join(x if isinstance(x, str) else f"{x / 1e9:.1f}" for x in row), "|", flush=True)
            failed |= "FAIL" in row
            jax.clear_caches()
        print()
    sys.exit(failed)
