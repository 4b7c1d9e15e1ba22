"""glibc's allocator, set up for XLA, which allocates and frees one large scratch buffer in every call.

By default that buffer goes back to the kernel, and faulting it in again takes a third of a step. So freed
memory is kept. glibc still often fails to reuse an aligned block, and takes another beside it; huge pages
make that cheap.
"""

import contextlib
import ctypes
import mmap
import platform
from collections.abc import Iterator

import psutil

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # from malloc.h
_NEVER, _DEFAULT_MMAP_MAX = -1, 65_536
_MADV_HUGEPAGE = 14  # from mman.h; the mmap module has it only if Python was built with it
_LARGEST_KEPT = 2**29  # a spare copy of a larger buffer would cost too much memory
_RESERVE = min(2**32, psutil.virtual_memory().total // 4)  # of addresses; only what is touched takes memory

_ceiling: float | None = None


def keep_freed_memory() -> None:
    """A thread keeps the arena that it first used, so this must come before JAX starts its threads."""
    if _GLIBC:
        _GLIBC.mallopt(_ARENA_MAX, 1)
        _GLIBC.mallopt(_TRIM_THRESHOLD, _NEVER)
        _keep_up_to(_LARGEST_KEPT)
        _reserve_huge_pages()


def _keep_up_to(size: int) -> None:
    if _GLIBC:
        accepted = _GLIBC.mallopt(_MMAP_THRESHOLD, size)  # older versions accept at most 32 MB
        _GLIBC.mallopt(_MMAP_MAX, _DEFAULT_MMAP_MAX if accepted else 0)


def _reserve_huge_pages() -> None:
    """Grow the heap ahead of need: only addresses that exist can be given advice."""
    if _GLIBC:
        _GLIBC.malloc.restype, size = ctypes.c_void_p, _LARGEST_KEPT // 2
        blocks = [block for _ in range(_RESERVE // size) if (block := _GLIBC.malloc(ctypes.c_size_t(size)))]
        for block in blocks:
            start = block - block % mmap.PAGESIZE
            _GLIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size + mmap.PAGESIZE), _MADV_HUGEPAGE)
            _GLIBC.free(ctypes.c_void_p(block))


@contextlib.contextmanager
def returning_large_blocks() -> Iterator[None]:
    """For a call that packs a large matrix again and again: each copy would be stranded until the call ends."""
    _keep_up_to(2**23)
    if _GLIBC:
        _GLIBC.malloc_trim(0)  # the reserve would serve any size
    try:
        yield
    finally:
        _keep_up_to(_LARGEST_KEPT)
        _reserve_huge_pages()


def release_stranded_memory() -> None:
    """Call between steps."""
    global _ceiling
    if _GLIBC:
        resident = psutil.Process().memory_info().rss
        if _ceiling is None:
            _ceiling = 1.25 * resident + 2**27
        elif resident > _ceiling:
            _GLIBC.malloc_trim(ctypes.c_size_t(_RESERVE))
            _ceiling = None
