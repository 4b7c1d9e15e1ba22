"""The default model with three windowed RoPE layers, then a global one with no positions."""

import gptjax


def get_config():
    config = gptjax.default_config()
    config.model.position = "rope(layers='0,1,2/4') + window(size=64, layers='0,1,2/4')"
    return config
