"""The small model with two windowed RoPE layers, then a global one with no positions."""

import gptjax


def get_config():
    config = gptjax.load_config("rope_small")
    config.model.position = "rope(layers='0,1/3') + window(size=64, layers='0,1/3')"
    return config
