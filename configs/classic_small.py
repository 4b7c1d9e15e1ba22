"""The GPT-2 block and its usual recipe, at the default size."""

import gptjax


def get_config():
    config = gptjax.default_config()
    config.model.position = "learned"
    config.model.norm = "layer"
    config.model.activation = "gelu"
    config.model.qk_norm = False
    config.model.biases = ("qkv", "out", "mlp", "norm")
    config.model.tie_head = True
    config.model.init = "gpt2"
    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 3e-3
    config.optimizer.schedule = "cosine"
    config.optimizer.final_fraction = 0.1
    return config
