"""Characters of Tiny Shakespeare to a loss of 1.55, in a minute or two on two cores."""

import gptjax


def get_config():
    config = gptjax.load_config("shakespeare_char")
    config.model.layers = 4
    config.model.heads = 4
    config.model.width = 128
    config.optimizer.learning_rate = 0.016
    config.optimizer.beta1 = 0.9
    config.optimizer.beta2 = 0.99
    config.train.batch_size = 48
    config.train.steps = 640
    config.train.eval_every = 1000
    return config
