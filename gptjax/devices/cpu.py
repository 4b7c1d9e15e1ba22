"""All that is tuned for a CPU: sizes, functions that XLA compiles badly there, and glibc's allocator."""

import contextlib
import ctypes
import mmap
import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jaxtyping import Array, Float

from gptjax.devices.device import Device
from gptjax.system.cores import usable_cores

MAX_DEVICES = 8  # each holds a copy of the model; further cores work inside each device's operations
MICRO_BATCH_TOKENS = 1024  # below this, adding up the gradients costs more than a smaller batch saves
MICRO_BATCH_WORK = 2**21  # tokens × layers × width; below this, starting the kernels does
MAX_TILES_ON_ALL_CORES = 150_000


@dataclass(frozen=True)
class Cpu(Device):
    dense_length, scoring_tokens, shares_memory = 256, 2048, True
    static_loops, logits_per_chunk = False, 13 * 2**20

    @classmethod
    def present(cls) -> "Cpu":
        container = Path("/sys/fs/cgroup/memory.max")
        limit = container.read_text().strip() if container.exists() else "max"
        return cls("cpu", "cpu", min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else 2**63))

    def training_dtype(self) -> str:
        cpuinfo = Path("/proc/cpuinfo")
        return "bfloat16" if cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text() else "float32"

    def scoring_dtype(self, trained_in: str) -> str:
        return "float32"

    def tile_size(self, keys: int) -> int:
        """Short sequences are divided evenly, since padding would be much of their work."""
        return 16 * -(-keys // (16 * -(-keys // 128))) if keys <= 1024 else 256

    def micro_batch_rows(self, rows: int, length: int, layers_times_width: int) -> int:
        """A larger micro-batch is no faster here, and takes more memory."""
        enough = min(-(-max(MICRO_BATCH_TOKENS, MICRO_BATCH_WORK // layers_times_width) // length), rows)
        return next((n for n in range(enough, 8 * enough) if rows % n == 0), enough)  # without padding, if possible

    def scoring_devices(self, devices: int, attention_pairs: float, length: int) -> int:
        """While all its threads are busy, XLA keeps up to 5 kB a tile until the call ends. An idle one frees it."""
        return devices - (devices > 1 and attention_pairs / self.tile_size(length) ** 2 > MAX_TILES_ON_ALL_CORES)

    def streams(self, length: int, memory_share: float) -> bool:
        return length > 2**15 and memory_share < 0.5

    def call(self, compiled: Callable[..., Any], *arguments: Any, many_logits: bool = False) -> Any:
        if _heap:
            _heap.trim_if_grown()
            if many_logits:  # XLA packs the head again for each chunk, and the heap would keep every copy
                with _heap.returning_large_blocks():
                    return jax.block_until_ready(compiled(*arguments))
        return compiled(*arguments)


def vector_times_matrix(vector: Float[Array, "1 I"], matrix: Array, axis: int) -> Float[Array, "1 O"]:
    """Summed over that axis of the matrix. XLA runs a sum at the speed of memory, and a dot at a tenth of it."""
    vector, matrix = vector.astype(jnp.float32), matrix.astype(jnp.float32)
    return (matrix * (vector if axis else vector.T)).sum(axis)[None]


def flat_lookup(table: Float[Array, "R C"], row: Array, columns: Array) -> Array:
    """Indexed by row first, XLA lays the result out badly for the softmax."""
    return jnp.take(table.ravel(), row * table.shape[1] + columns, mode="clip")


def bfloat16_exp(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A float32 exp and its cast take longer than a tile's product. Not differentiable; NaN gives infinity.

    The bits of 2^(n + f) are the integer 128·(127 + n + (2^f - 1)), so they are written directly. Schraudolph 1999.
    """
    power = x * np.float32(np.log2(np.e))
    power = jnp.where(power < 128, power, 128)
    power = jnp.where(power > -127, power, -127)
    f = power - jnp.floor(power)
    # 2^f ≈ 1 + f - f(1 - f)(A + Bf), by least squares. The error is a thirtieth of bfloat16's own.
    steps = 128 * (power - f * (1 - f) * (0.30450 + 0.07823 * f))
    # Adding 2^23 rounds to an integer, and leaves it in the low bits.
    bits = jax.lax.bitcast_convert_type(steps + np.float32(2**23 + 128 * 127), jnp.uint32)
    result = jax.lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)
    return jax.lax.optimization_barrier(result)  # or XLA computes it again for each use


_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # from malloc.h
_MADV_HUGEPAGE = 14  # from mman.h; the mmap module has it only if Python was built with it
_LARGEST_KEPT = 2**29  # a spare copy of a larger buffer would cost too much memory


class _Heap:
    """glibc's allocator, set up for XLA, which allocates and frees one large scratch buffer in every call.

    By default that buffer goes back to the kernel, and faulting it in again takes a third of a step. So freed
    memory is kept. glibc still often takes a new block beside a free one; huge pages make that cheap.
    """

    def __init__(self) -> None:
        self._libc, self._ceiling = ctypes.CDLL(None), 0.0
        self._reserve = min(2**32, psutil.virtual_memory().total // 4)  # only what is touched takes memory
        self._libc.malloc.restype = ctypes.c_void_p
        self._libc.mallopt(_ARENA_MAX, 1)
        self._libc.mallopt(_TRIM_THRESHOLD, -1)  # never
        self._keep_large_blocks()

    def _keep_up_to(self, size: int) -> None:
        accepted = self._libc.mallopt(_MMAP_THRESHOLD, size)  # older versions accept at most 32 MB
        self._libc.mallopt(_MMAP_MAX, 65_536 if accepted else 0)

    def _keep_large_blocks(self) -> None:
        self._keep_up_to(_LARGEST_KEPT)
        size = _LARGEST_KEPT // 2  # the heap grows ahead of need, as only existing addresses can get huge pages
        for block in filter(None, [self._libc.malloc(ctypes.c_size_t(size)) for _ in range(self._reserve // size)]):
            start = block - block % mmap.PAGESIZE
            self._libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size + mmap.PAGESIZE), _MADV_HUGEPAGE)
            self._libc.free(ctypes.c_void_p(block))

    @contextlib.contextmanager
    def returning_large_blocks(self) -> Iterator[None]:
        self._keep_up_to(2**23)
        self._libc.malloc_trim(0)  # the reserve would serve any size
        try:
            yield
        finally:
            self._keep_large_blocks()

    def trim_if_grown(self) -> None:
        resident = psutil.Process().memory_info().rss
        if not self._ceiling:
            self._ceiling = 1.25 * resident + 2**27
        elif resident > self._ceiling:
            self._libc.malloc_trim(ctypes.c_size_t(self._reserve))
            self._ceiling = 0


_heap: _Heap | None = None


def tune() -> None:
    """Call it before any thread starts. That would get an arena of its own, which XLA's threads then share."""
    global _heap
    _heap = _Heap() if platform.libc_ver()[0] == "glibc" else None
    flags = os.environ.get("XLA_FLAGS", "")
    if "prefer_vector_width" not in flags:  # XLA leaves AVX-512 half unused, and attention's exp suffers most
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_prefer_vector_width=512".strip()
    if jax.config.values["jax_num_cpu_devices"] <= 0 and "device_count" not in flags:
        with contextlib.suppress(RuntimeError):  # the caller has already started JAX
            jax.config.update("jax_num_cpu_devices", min(usable_cores(), MAX_DEVICES))
