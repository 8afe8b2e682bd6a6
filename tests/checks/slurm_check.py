"""Runs tools/sweep.sbatch on a real one-node Slurm, and requeues a task while it trains.

    sudo apt-get install slurmctld slurmd slurm-client iproute2
    sudo make test-slurm

The daemons use no authentication, so they run in a network namespace of their own, on loopback.
"""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, column, load, rows
from processes import wait_for

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes={host} Default=YES State=UP
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    assert shutil.which("slurmctld"), "apt-get install slurmctld slurmd slurm-client iproute2"
    assert os.readlink("/proc/self/ns/net") != os.readlink(f"/proc/{os.getppid()}/ns/net"), (
        "use make test-slurm"
    )
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # name look-up fails on 127.0.0.1 alone
    Path("slurm.conf").write_text(
        CONFIG.format(host=socket.gethostname().split(".")[0], folder=tmp_path)
    )
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    Path("state").mkdir(), Path("spool").mkdir()
    daemons = [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
    try:
        wait_for(lambda: "idle" in run("sinfo", "--noheader"), 60)
        yield
    finally:
        subprocess.run(["scancel", "--user=root"], check=False)
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()


def test_a_requeued_task_finishes_from_its_checkpoint(slurm, tmp_path):
    settings = {"SCRIPTS": "a3c_continuous", "TASKS": "Pendulum-v1", "SEEDS": "1 2"}
    settings |= {
        "FLAGS": "--total-steps 6e4 --save-every 0",
        "OUT": str(tmp_path),
        "PYTHON": sys.executable,
    }
    options = "--parsable", "--cpus-per-task=1", f"--output={tmp_path}/%a.out"
    job = run("bash", "tools/sweep.sbatch", *options, cwd=ROOT, env=os.environ | settings).strip()
    first, second = (tmp_path / f"a3c_continuous-Pendulum-v1-{seed}" for seed in (1, 2))

    wait_for(lambda: (first / "monitor.csv").exists() and rows(first / "monitor.csv"))
    run("scontrol", "requeue", f"{job}_0")
    wait_for(lambda: "PENDING" in run("squeue", "--noheader", "--format=%T"))
    stopped_at = load(first)["step"]
    assert 0 < stopped_at < 60_000
    run("scontrol", "update", f"JobId={job}_0", "StartTime=now")
    wait_for(lambda: not run("squeue", "--noheader"), 400)

    assert f"resuming from step {stopped_at} " in Path("0.out").read_text()
    assert run("scontrol", "show", "job", job).count("JobState=COMPLETED") == 2
    for folder in first, second:
        saved, steps = load(folder), column(folder / "monitor.csv", "step")
        assert saved["step"] == 60_000 and saved["config"]["processes"] == 1
        assert steps == sorted(steps) and len(steps) == saved["episodes"]
