"""The Llama block at the default size. `gptjax export` can write it for transformers."""

import gptjax


def get_config():
    config = gptjax.default_config()
    config.model.position = "rope"
    config.model.activation = "swiglu"
    config.model.qk_norm = False
    config.model.kv_heads = 2
    return config
