"""Continue `rope_small` under YaRN at four times its length, on a tenth of its tokens."""

import gptjax


def get_config():
    config = gptjax.default_config()
    config.init_from = "runs/rope_small"
    config.model.rope_scaling = "yarn:4"
    config.train.seq_len = 512
    config.train.batch_size = 4
    config.train.steps = 140
    config.optimizer.learning_rate = 1e-3
    return config
