"""Process-wide settings. The commands apply them; a library call never does."""

import atexit
import contextlib
import functools
import gc
import glob
import importlib.util
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

from gptjax.devices import cpu
from gptjax.devices.device import GPU_MEMORY_SHARE
from gptjax.system.folders import cache_folder


@functools.cache
def tune_process() -> None:
    """Keep compiled code on disk, and tune JAX and its allocator for the CPU or the GPU.

    Call it before JAX's first computation, and before starting a thread. Settings of your own are kept.
    """
    # Importing and tracing make millions of objects and few cycles. Searching those takes a second of each command.
    gc.set_threshold(100_000, 20, 100)
    atexit.register(gc.freeze)
    # Asking JAX for its devices would start it, and then it is too late.
    platforms = jax.config.values["jax_platforms"]
    if platforms == "cpu" or not (platforms or any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))):
        cpu.tune()
    elif not any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_")) for name in os.environ):
        # By default JAX reserves 75% of a GPU at once: too little for a large job, and none left for a second one.
        os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_CLIENT_MEM_FRACTION=str(GPU_MEMORY_SHARE))
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_compilation_cache_max_size", 2**30)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        _drop_broken_compiled_code(cache_folder("compiled"))


def _drop_broken_compiled_code(folder: Path) -> None:
    """JAX writes its cache in place and never replaces an entry, so one that was cut short would warn for ever."""
    show = warnings.showwarning

    def drop_or_show(message: Warning | str, *rest: Any, **named: Any) -> None:
        if failed := re.match(r"Error \w+ persistent compilation cache entry for '(.+?)'", str(message)):
            for entry in folder.glob(f"{glob.escape(failed[1])}-*"):
                with contextlib.suppress(OSError):
                    entry.unlink()
        else:
            show(message, *rest, **named)

    warnings.showwarning = drop_or_show
