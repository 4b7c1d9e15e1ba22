import os
import subprocess
import sys

import numpy as np
import psutil
import pytest

from gptjax import UserError
from gptjax.config.schema import DataConfig
from gptjax.data import prepare
from gptjax.data.tokenizers import END_TOKEN
from gptjax.data.workers import map_in_processes
from tests.support import prose


def test_processes_give_the_tokens_of_one(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(prose(200_000) + END_TOKEN + prose(200_000, seed=1), encoding="utf-8")
    config, started = DataConfig(source=str(tmp_path / "a.txt"), tokenizer="bpe", bpe_size=400), []
    alone = prepare.prepare_corpus(config)

    def spy(function, items, count):
        started.append(count)
        return map_in_processes(function, items, count)

    monkeypatch.setenv("GPTJAX_CACHE", str(tmp_path / "cache"))
    changes = {"WORTH_A_PROCESS": 1, "CHARACTERS_PER_BATCH": 1, "usable_cores": lambda: 2, "map_in_processes": spy}
    for name, value in changes.items():
        monkeypatch.setattr(prepare, name, value)
    shared = prepare.prepare_corpus(config)
    assert started == [1, 2]
    np.testing.assert_array_equal(shared.train.ids, alone.train.ids)
    np.testing.assert_array_equal(shared.validation.ids, alone.validation.ids)


def test_a_worker_that_dies_is_an_error_and_not_a_short_corpus():
    with pytest.raises(UserError, match="tokenizing process was ended"):
        list(map_in_processes(os._exit, [1, 1, 1], 2))


def test_workers_end_quietly_with_a_killed_parent():
    program = "from gptjax.data.workers import *\nfor _ in map_in_processes(abs, range(9), 2): input('ready\\n')"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as parent:
        assert parent.stdout.readline() == b"ready\n"
        assert len(psutil.Process(parent.pid).children()) == 2
        parent.kill()
        assert parent.communicate(timeout=60)[1] == b""  # they hold this pipe until they end
