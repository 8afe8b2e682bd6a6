"""Absurd sizes, and machines that are short of something or unlike this one."""

import ctypes
import errno
import os
import sys
from pathlib import Path

import pytest
import torch
from forked import python
from helpers import A3C, ROOT, SCRIPTS, main, tiny, train

from common import machine
from common.harness import workers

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
    ("a3c_continuous", "--processes 500", "GB"),
    ("a2c_atari", "--num-envs 4000 --num-steps 10000", "GB"),
    ("a2c_atari", "--num-steps 90000", "GB"),
    ("a2c_atari", "--num-envs 4096 --num-steps 200", "GB"),
    ("ddqn_atari", "--batch-size 100000 --network nature", "GB"),
    ("rdpg", "--batch-size 100000 --lstm-size 512", "GB"),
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


@linux
def test_too_few_file_descriptors_get_a_line():
    program = "import os, resource, sys, a3c_continuous\n"
    program += "few = max(map(int, os.listdir('/proc/self/fd'))) + 10\n"
    program += "resource.setrlimit(resource.RLIMIT_NOFILE, (few, few))\n"
    Path("few.py").write_text(f"{program}sys.exit(a3c_continuous.main())")
    err = python("few.py", *tiny("a3c_continuous"), path=[ROOT], code=1).err
    assert "ulimit -n" in err and len(err.splitlines()) == 1


@pytest.mark.parametrize("script", A3C)
def test_too_little_shared_memory_gets_a_line(script, monkeypatch, capsys):
    def full(_):
        problem = "unable to allocate shared memory(shm) for file </torch_1_2_0>"
        raise RuntimeError(f"{problem}: {os.strerror(errno.ENOSPC)} (28)")

    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    assert main(script, *tiny(script)) == 1
    assert "/dev/shm" in capsys.readouterr().err and not Path("runs").exists()


def test_ctrl_c_before_the_folder_is_made_gets_a_line(monkeypatch, capsys):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("rdpg.build_agent", interrupted)
    assert main("rdpg", *tiny("rdpg")) == 130
    assert len(capsys.readouterr().err.splitlines()) == 1 and not Path("runs").exists()


@pytest.mark.parametrize("script", [*SCRIPTS[:2], "rdpg"])
def test_a_gpu_that_torch_cannot_run_on_is_passed_over(script, catch, monkeypatch, capsys):
    def ones(*args, real=torch.ones, **options):
        if options.get("device") == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available\nmore advice")
        return real(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "ones", ones)
        patch.setattr(machine, "torch", stand_in := type(torch)("torch"))
        vars(stand_in).update(vars(torch), cuda=type("cuda", (), {"is_available": lambda: True}))
        assert train(script, "run")["step"] == 96
        assert capsys.readouterr().err.count("no kernel image") == 1
        assert main(script, *tiny(script, "--device", "cuda")) == 2
    err = capsys.readouterr().err
    assert "no kernel image" in err and "--index-url" in err


@pytest.mark.parametrize("error", [PermissionError, TypeError, AttributeError])
def test_tuning_malloc_never_stops_a_run(error, monkeypatch):
    def refuse(*_):
        raise error

    monkeypatch.setattr(ctypes, "CDLL", refuse)
    assert train("rdpg", "run", "--total-steps", 8)["step"] == 8


@pytest.mark.parametrize(("quota", "cores"), [("250000", 3), ("-1", 64)])
def test_a_cpu_quota_under_cgroup_v1_counts(quota, cores, monkeypatch):
    group = "/sys/fs/cgroup/cpu,cpuacct/docker"
    files = {"/proc/self/cgroup": "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n"}
    files |= {f"{group}/cpu.cfs_quota_us": f"{quota}\n", f"{group}/cpu.cfs_period_us": "100000\n"}
    monkeypatch.setattr(Path, "read_text", lambda path: files.get(path.as_posix(), "max"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    assert machine.cpu_count() == cores


def test_more_workers_than_windows_can_wait_on_are_all_heard(monkeypatch):
    def wait(pipes, timeout):
        assert len(pipes) <= 63
        return [pipe for pipe in pipes if pipe % 50 == 0]

    monkeypatch.setattr("multiprocessing.connection.wait", wait)
    assert workers.with_news(list(range(200))) == [0, 50, 100, 150]
