"""What the machine has to offer."""

import contextlib
import ctypes
import math
import os
import platform
from pathlib import Path

import torch

from common.errors import UsageError

TORCH_THREADS = torch.get_num_threads()  # torch's own choice, which obeys OMP_NUM_THREADS


def read_limits(*names: str) -> list[int]:
    """A container's limits, from these Linux cgroup files. cpu.max's "200000 100000" is 2 cores."""
    root = Path("/sys/fs/cgroup")
    groups = {root}
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            groups |= {root / controller / part for part in (group, *group.parents)}
    limits = []
    for path in (group / name for group in groups for name in names):
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            amount, *period = map(int, path.read_text().split())
            limits.append(math.ceil(amount / period[0]) if period else amount)
    return limits


def cpu_count() -> int:
    """The processors that this process may use, under taskset, Slurm or a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK") or allowed or 1)
    return min([allowed or 1, granted, *read_limits("cpu.max")])


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and not torch.cuda.is_available():
        raise UsageError(
            "--device cuda: torch finds no CUDA device. Use --device cpu, "
            "or install a CUDA build: pip install --force-reinstall torch"
        )
    if name == "mps" and not torch.backends.mps.is_available():
        raise UsageError("--device mps: torch finds no Apple GPU. Use --device cpu")
    return torch.device(name)


def tune_process(threads: int) -> None:
    """Give torch at most so many threads, and have malloc keep the buffers that it frees."""
    torch.set_num_threads(max(1, min(threads, TORCH_THREADS)))
    if platform.libc_ver()[0] == "glibc":
        # Left alone, glibc returns each large tensor to the kernel and faults it in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        libc.mallopt(-1, 256 << 20)  # M_TRIM_THRESHOLD
