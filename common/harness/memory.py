"""How much memory there is, so that a size that cannot fit is refused before it is tried."""

import contextlib
import ctypes
import os
import platform
from pathlib import Path

from common.errors import UsageError
from common.machine import read_limits


def memory_bytes() -> tuple[float, float]:
    """The RAM that this machine or container has, and how much is free; infinite if unknown."""
    total = free = float("inf")
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    elif platform.system() == "Windows":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        ctypes.CDLL("kernel32").GlobalMemoryStatusEx(status)
        total, free = status[1], status[2]
    with contextlib.suppress(OSError, IndexError):
        free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    with contextlib.suppress(ImportError):
        import resource

        if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:  # ulimit -v
            total = min(total, cap)
    total = min([total, *read_limits("memory.max", "memory.limit_in_bytes")])
    return total, min(free, total)


def check_fits(what: str, needed: float) -> None:
    total, _ = memory_bytes()
    if needed > total:
        raise UsageError(
            f"{what} needs {needed / 1e9:.1f} GB, and the RAM holds {total / 1e9:.1f} GB. Lower it"
        )
