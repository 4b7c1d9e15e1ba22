"""The small model with sinusoidal positions."""

import gptjax


def get_config():
    config = gptjax.load_config("rope_small")
    config.model.position = "sinusoidal"
    return config
