"""The small model with rotary positions."""

import gptjax


def get_config():
    config = gptjax.default_config()
    config.model.position = "rope"
    config.model.layers = 3
    config.model.width = 96
    config.train.steps = 1400
    config.train.eval_every = 500
    return config
