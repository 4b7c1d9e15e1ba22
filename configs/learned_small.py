"""The small model with a learned position table."""

import gptjax


def get_config():
    config = gptjax.load_config("rope_small")
    config.model.position = "learned"
    return config
