"""The small model with linear biases (ALiBi)."""

import gptjax


def get_config():
    config = gptjax.load_config("rope_small")
    config.model.position = "alibi"
    return config
