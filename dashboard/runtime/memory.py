"""Keeps a long-running process from holding on to memory that it has freed. Only glibc needs it, or offers it."""

import ctypes
import threading
import time

M_ARENA_MAX = -8
TRIM_SECONDS = 10


def give_back_memory() -> None:
    """Call it before any thread starts. Each would get a heap of its own, which keeps the most that it ever held."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return
    libc.mallopt(M_ARENA_MAX, 1)  # Python runs one thread at a time, so they hardly compete for it

    def trim() -> None:
        while True:
            time.sleep(TRIM_SECONDS)
            libc.malloc_trim(0)

    threading.Thread(target=trim, name="trim", daemon=True).start()
