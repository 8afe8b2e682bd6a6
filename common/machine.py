"""What the machine has to offer."""

import ctypes
import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from common.errors import UsageError

TORCH_THREADS = torch.get_num_threads()  # torch's own choice, which obeys OMP_NUM_THREADS


def read_limits(*names: str) -> list[int]:
    """A container's limits, from these Linux cgroup files. cpu.max's "200000 100000" is 2 cores."""
    root = Path("/sys/fs/cgroup")
    groups = {root}
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            groups |= {root / controller / part for part in (group, *group.parents)}
    limits = []
    for group, name in ((group, name) for group in groups for name in names):
        with suppress(OSError, ValueError):  # absent, or "max"
            text = " ".join((group / file).read_text() for file in name.split())
            amount, *period = map(int, text.split())
            limits.append(math.ceil(amount / period[0]) if period else amount)
    return [limit for limit in limits if limit > 0]  # cgroup v1 says -1 for none


def cpu_count() -> int:
    """The processors that this process may use, under taskset, Slurm or a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK") or allowed or 1)
    quotas = read_limits("cpu.max", "cpu.cfs_quota_us cpu.cfs_period_us")  # cgroup v2, v1
    return min([allowed or 1, granted, *quotas])


def cuda_problem() -> str | None:
    """Why torch cannot use a GPU. `is_available` says yes even to one that this build predates."""
    if torch.cuda.is_available():
        try:
            torch.ones(1, device="cuda").add(1).item()
        except (RuntimeError, AssertionError) as error:
            return f"this build of torch cannot run on the GPU ({str(error).splitlines()[0]})"
        return None
    return "torch finds no CUDA device"


def add_device_flag(parser: Any) -> None:
    devices = ["auto", "cpu", "cuda", "mps"]
    parser.add_argument("--device", choices=devices, default="auto", help="auto is CUDA, or CPU")


def pick_device(name: str) -> torch.device:
    problem = cuda_problem() if name in ("auto", "cuda") else None
    if name == "auto":
        if problem and torch.cuda.is_available():
            print(f"note: using the CPU, since {problem}", file=sys.stderr)
        name = "cpu" if problem else "cuda"
    elif problem:  # PyPI's build for Windows has no CUDA, so a plain reinstall would not help
        raise UsageError(
            f"--device cuda: {problem}. Use --device cpu, or the pip install command that "
            "https://pytorch.org/get-started/locally gives for your GPU, with its --index-url"
        )
    if name == "mps" and not torch.backends.mps.is_available():
        raise UsageError("--device mps: torch finds no Apple GPU. Use --device cpu")
    return torch.device(name)


def place_on(device: str, network: torch.nn.Module) -> None:
    """Move a network to the device, in the memory layout whose convolutions are quickest."""
    network.to(pick_device(device), memory_format=torch.channels_last)  # type: ignore[call-overload]


def tune_process(threads: int) -> None:
    """Give torch at most so many threads, and have malloc keep the buffers that it frees."""
    torch.set_num_threads(max(1, min(threads, TORCH_THREADS)))
    with suppress(OSError, TypeError, AttributeError):  # any C library but glibc
        # Left alone, glibc returns each large tensor to the kernel and faults it in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        libc.mallopt(-1, 256 << 20)  # M_TRIM_THRESHOLD


def in_notebook(namespace: dict[str, Any]) -> bool:
    """Whether these globals are a notebook's or a console's, which are also called __main__."""
    return "__file__" not in namespace or "get_ipython" in namespace
