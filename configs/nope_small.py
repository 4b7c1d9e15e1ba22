"""The small model with no position scheme."""

import gptjax


def get_config():
    config = gptjax.load_config("rope_small")
    config.model.position = "none"
    return config
