"""Kernels are chosen for a device that is only a value."""

import re

import jax
import numpy as np
import pytest

from gptjax import UserError
from gptjax.devices.cpu import Cpu
from gptjax.devices.device import Device
from gptjax.inference.placement import describe_attention, layer_kernels, transformer_for
from gptjax.kernels.base import Workload
from gptjax.kernels.blockwise import Blockwise
from gptjax.kernels.choice import BestKernel
from gptjax.kernels.cudnn import Cudnn
from gptjax.kernels.dense import Dense
from gptjax.kernels.splash import Splash
from gptjax.model.transformer import Transformer
from gptjax.position.catalogue import BUILT_IN
from tests.support import random_model

H100, TPU, CPU = Device.named("h100"), Device.named("tpu-v4"), Cpu.present()
OWN_SCORES = {"xpos", "scale_invariant", "stick_breaking", "cope", "path"}


def kernels(device=H100, position="rope", length=1024, dtype="bfloat16", use=None, **fields):
    architecture = random_model(position, **fields).architecture
    return layer_kernels(transformer_for(device, architecture, dtype, **use or {}), length)


@pytest.mark.parametrize(
    ("device", "length", "attention", "expected"),
    [
        (CPU, 256, "auto", Dense()),
        (CPU, 4096, "auto", Blockwise(256, packed=False)),
        (CPU, 4096, "dense", Dense()),
        (CPU, 20, "blockwise", Blockwise(20, packed=False)),
        (TPU, 1000, "auto", Splash()),
        (TPU, 10**6, "auto", Splash(query_chunk=2**15)),
        (TPU, 4096, "blockwise", Blockwise(1024, static_loops=True, packed=False)),
        (H100, 4096, "auto", Cudnn()),
    ],
)
def test_the_choice_by_device_and_length(device, length, attention, expected):
    assert kernels(device, length=length, attention=attention) == [expected] * 2


def test_each_layer_gets_its_own_kernel():
    transformer = transformer_for(TPU, random_model("alibi + t5(layers='1')", layers=3).architecture, "bfloat16")
    expected = "splash attention (layers 0,2) and blockwise attention in tiles of 1024 (layers 1)"
    assert describe_attention(transformer, 4096) == expected


@pytest.mark.parametrize(
    ("device", "left_out"),
    [(H100, OWN_SCORES), (TPU, OWN_SCORES | {"t5", "kerple", "fire", "sandwich", "bam", "far_decay"})],
)
def test_the_schemes_that_get_a_flash_kernel(device, left_out):
    chosen = {name: kernels(device, name, use={"training": True})[0].name for name in BUILT_IN}
    assert {name for name, kernel in chosen.items() if kernel == "blockwise"} == left_out
    assert "dense" not in chosen.values()


@pytest.mark.parametrize("requested", ["auto", "cudnn"])
def test_decoding_is_dense_at_any_length(requested):
    layer, workload = random_model().architecture.position.layer(0), Workload(1, 10**7, 4, 8, "bfloat16", 10**7)
    assert BestKernel(H100, requested).chosen_for(layer, workload) == Dense()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"device": CPU}, "needs an NVIDIA GPU"),
        ({"dtype": "float32"}, "needs bfloat16"),
        ({"position": "t5", "use": {"packed": True}}, "same positions"),
        ({"position": "t5", "use": {"positions": 4096}}, "same positions"),
        ({"position": "forget + t5"}, "depend on the text"),
        ({"position": "forget", "length": 8192, "use": {"training": True}}, "trains gates only"),
        ({"position": "xpos"}, "cannot express"),
        ({"position": "rope + window(sinks=4)"}, "cannot express"),
        ({"position": "alibi", "head_size": 256}, "not 262"),
        ({"position": "alibi", "use": {"positions": 10**6}}, "only up to"),
    ],
)
def test_beyond_cudnns_limits_auto_falls_back_and_the_name_is_an_error(settings, reason):
    assert kernels(**settings)[0].name != "cudnn"
    with pytest.raises(UserError, match=reason):
        kernels(attention="cudnn", **settings)


@pytest.mark.parametrize(("device", "has_cpu_code"), [(CPU, True), (TPU, False)])
def test_what_is_tuned_for_a_cpu_is_compiled_for_no_accelerator(device, has_cpu_code):
    model = random_model(attention="blockwise", layers=1)
    apply = jax.jit(transformer_for(device, model.architecture, "bfloat16").apply)
    traced = apply.trace({"params": model.weights}, np.zeros((1, 1), int))
    code = traced.lower(lowering_platforms=(device.platform,)).as_text()
    assert ("ui16" in code) == has_cpu_code  # the exponential's bits
    assert code.count("dot_general") == (1 if has_cpu_code else 7)  # on a CPU, a row times a matrix is a sum


def test_the_gradient_of_t5s_table_is_no_large_scatter_on_an_accelerator():
    model = random_model("t5", layers=1)
    gradient = jax.jit(jax.grad(lambda w: Transformer(model.architecture).apply(w, np.zeros((1, 50), int)).sum()))

    def scattered_tiles(platform):
        code = gradient.trace({"params": model.weights}).lower(lowering_platforms=(platform,)).as_text()
        return re.findall(r"\}\) : \(.*50x50x1xi32>, tensor<.*50x50xf32>\) ->", code)

    assert scattered_tiles("cpu")
    assert not scattered_tiles("cuda")
