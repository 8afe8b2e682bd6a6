"""How much memory there is, for checking that a replay memory fits before it is filled."""

import contextlib
import ctypes
import math
import os
import platform
from pathlib import Path
from typing import Any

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


def replay_bytes(capacity: int, spaces: dict[str, Any]) -> int:
    """The size of a full FrameReplay: one frame or flat observation a step, and 11 bytes more."""
    shape = spaces["observation"]
    if len(shape) == 3:
        return capacity * (math.prod(shape[1:]) + 11)
    return capacity * (int(shape[0]) * (1 if spaces.get("bytes") else 4) + 11)
