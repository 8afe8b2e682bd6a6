"""Errors, seeds, schedules, and what the machine has to offer."""

import contextlib
import ctypes
import hashlib
import math
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

TORCH_THREADS = torch.get_num_threads()  # torch's own choice, which obeys OMP_NUM_THREADS


class UsageError(ValueError):
    """Bad input. It is reported in one line, with exit code 2."""


class RunError(RuntimeError):
    """A failure in training. It is reported in one line, with exit code 1."""


class Diverged(RunError):
    """A NaN or an infinity came from the agent, so its weights must not be saved."""


def say(message: str) -> None:
    """Print to standard error without tearing the progress bar."""
    tqdm.write(message, file=sys.stderr)


def seed_for(seed: int, *purpose: str | int) -> int:
    """A seed below 2**31 for one purpose. Unlike seed + i, no two runs share a stream."""
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:4]) >> 1


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def inverse_time_decay(step: int, halved_at: int) -> float:
    """A half at step `halved_at`, a third at twice that, and so on. With 0 it stays at 1."""
    return 1 / (1 + step / halved_at) if halved_at else 1.0


def linear_decay(step: int, over: int, floor: float = 0.0) -> float:
    """A straight line to 0 at step `over`, which stops at `floor`. With 0 it stays at 1."""
    return max(1 - step / over, floor) if over else 1.0


def loss_report(values: Tensor, returns: Tensor, **terms: Tensor) -> dict[str, float]:
    """Each term's mean, and the critic's explained variance, clipped at -1."""
    report = {name: term.detach().mean().item() for name, term in terms.items()}
    if returns.numel() > 1 and (variance := returns.var(correction=0).item()):
        unexplained = (returns - values.detach()).var(correction=0).item() / variance
        report["explained_variance"] = max(1 - unexplained, -1.0)
    return report


def cpu_count() -> int:
    """The cores that this process may use, under taskset, Slurm or a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [allowed, int(os.environ.get("SLURM_CPUS_PER_TASK") or 0)]
    for files in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:  # cgroup v2, v1
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            quota, period = " ".join(Path("/sys/fs/cgroup", f).read_text() for f in files).split()
            limits.append(math.ceil(int(quota) / int(period)))
    return min(filter(None, limits), default=1)


def use_threads(threads: int) -> None:
    """Give torch at most so many threads, and have malloc keep the buffers that it frees."""
    torch.set_num_threads(min(threads, TORCH_THREADS))
    with contextlib.suppress(OSError, TypeError, AttributeError):  # any C library but glibc
        libc = ctypes.CDLL(None)
        libc.mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        libc.mallopt(-1, 256 << 20)  # M_TRIM_THRESHOLD
