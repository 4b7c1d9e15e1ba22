"""Two local layers under a global one, trained at 128 bytes on text and needles. It uses far longer contexts."""

import gptjax

LOCAL = "rope(layers='0,1') + window(size=16, layers='0,1')"
GLOBAL = "log_scale(kind='scalable', length=12, layers='2') + far_decay(layers='2')"


def get_config():
    config = gptjax.default_config()
    config.model.position = f"conv(sites='AB') + {LOCAL} + {GLOBAL}"
    config.model.layers = 3
    config.model.width = 96
    config.data.task = "needle(keys=4, queries=4)"
    config.data.task_share = 0.25
    config.data.task_weight = 4.0
    config.train.steps = 3000
    config.train.eval_every = 1000
    config.train.eval_tokens = 8192
    config.train.final_eval_tokens = 131_072
    config.train.sample_tokens = 0
    return config
