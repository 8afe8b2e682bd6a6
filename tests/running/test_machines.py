"""Absurd sizes, and machines that are short of something or unlike this one."""

import ctypes
import errno
import os
import sys
from pathlib import Path

import pytest
from forked import python
from helpers import A3C, ROOT, SCRIPTS, main, tiny, train

from common.utils import cpu_count

linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")

ABSURD = [
    *[(script, "--num-envs 1e7", "4,096") for script in SCRIPTS[:4]],
    *[(script, "--num-steps 1e9", "100,000") for script in SCRIPTS[1:4]],
    *[(script, "--processes 1e5", "512") for script in A3C],
    *[(script, "--batch-size 1e9", "100,000") for script in ("ddqn_atari", "rdpg")],
    ("ddqn_atari", "--n-step 1e9", "10,000"),
    ("rdpg", "--lstm-size 1e6", "2,048"),
    ("rdpg", "--trajectory-length 1e30", "1,000,000"),
    ("a3c_continuous", "--max-episode-steps 1e30", "1,000,000,000,000"),
    *[(script, "--hidden-size 1e6", "8,192") for script in SCRIPTS],
    ("rdpg", "--context-steps 1e30", "1,000,000"),
]


@linux
def test_absurd_sizes_are_refused_under_a_cap_on_memory_and_make_no_folder():
    program = "import resource; resource.setrlimit(resource.RLIMIT_AS, (12 << 30, 12 << 30))\n"
    for script, flags, _ in ABSURD:
        program += f"import {script}; assert {script}.main({tiny(script, *flags.split())}) == 2\n"
    Path("capped.py").write_text(program)
    errors = python("capped.py", path=[ROOT]).err.splitlines()
    for (_, flags, limit), error in zip(ABSURD, errors, strict=True):
        assert flags.split()[0] in error and limit in error
    assert not Path("runs").exists()


def test_ctrl_c_before_the_folder_is_made_leaves_none(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("rdpg.build_agent", interrupted)
    assert main("rdpg", *tiny("rdpg")) == 130
    assert not Path("runs").exists()


@pytest.mark.parametrize("error", [PermissionError, TypeError, AttributeError])
def test_tuning_malloc_never_stops_a_run(error, monkeypatch):
    def refuse(*_):
        raise error

    monkeypatch.setattr(ctypes, "CDLL", refuse)
    assert train("rdpg", "run", "--total-steps", 8)["step"] == 8


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.cfs_quota_us": "250000\n", "cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_containers_cpu_quota_counts(files, cores, monkeypatch):
    monkeypatch.setattr(Path, "read_text", lambda path: files.get(path.name, "max"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    assert cpu_count() == cores


@linux
def test_a_file_system_without_locks_still_trains(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    assert train("rdpg", "run")["step"] == 96
