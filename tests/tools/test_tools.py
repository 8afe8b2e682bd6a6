"""Taking the scripts elsewhere: an exported agent, the installed package, and a Slurm sweep."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from forked import python
from helpers import ATARI, ROOT, SCRIPTS, load, scores, tiny

from tools import bundle, export
from tools.bundling.source import Source


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def brief(script):
    classic = ["--preset", "classic", "--num-envs", 1, "--total-steps", 32] * (script in ATARI)
    return tiny(script, "--run-dir", "run", *classic)


def test_an_exported_agent_plays_the_same_and_names_no_folder(trained, capsys):
    latest = trained("rdpg") / "latest.pt"
    assert [export.main([str(latest), "-o", "agent.pt"]) for _ in range(2)] == [0, 2]
    assert scores("rdpg", "agent.pt", capsys) == scores("rdpg", latest, capsys)
    assert "critic" not in load(".", "agent.pt") and not load(".", "agent.pt")["config"]["run_dir"]


def test_the_installed_commands_work_outside_the_checkout():
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "fixtures", "images")
    source = shutil.copytree(ROOT, Path("source").resolve(), ignore=ignored)
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    run(sys.executable, "-m", "pip", "wheel", *offline, source)
    (wheel,) = Path().glob("rl_scripts-*.whl")
    shutil.rmtree(source)
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"rl_scripts"}
        metadata = archive.read(next(n for n in archive.namelist() if "METADATA" in n)).decode()
    for line in (ROOT / "requirements.txt").read_text().split():
        assert f"Requires-Dist: {line}" in metadata

    venv.create("fresh")
    commands = Path("fresh/Scripts" if sys.platform == "win32" else "fresh/bin").resolve()
    run(sys.executable, "-m", "pip", "--python", commands / "python", "install", *offline, wheel)
    borrowed = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}  # torch and the rest
    (installed,) = Path("fresh").resolve().rglob("rl_scripts")
    for script in SCRIPTS:
        (command,) = commands.glob(script.replace("_", "-") + "*")
        done = python(command, *brief(script), path=[installed.parent])
        assert load("run")["script"] == script and "saved in" in done.err
        Path("run").rename(script)
    assert "usage: ddqn-atari" in run(commands / "ddqn-atari", "--help", env=borrowed).stdout

    def tool(name, *argv):
        return run(commands / f"rl-{name}", *argv, env=borrowed).stdout

    assert "Pendulum" in tool("plot", "rdpg", "--table")
    tool("export", "rdpg/latest.pt", "-o", "agent.pt")
    assert load(".", "agent.pt")["script"] == "rdpg"
    tool("bundle", "rdpg.py", "-o", "mine.py")
    assert Path("mine.py").read_text("utf-8") == bundle.bundle(Source(ROOT / "rdpg.py"), "mine.py")
    tool("exercise", "a2c_atari.py", "-o", "homework")
    assert "next episode" in Path("homework/answers.json").read_text()
    flags = tiny("a2c_atari", "--env", "CartPole-v1")
    assert "CartPole" in tool("sweep", "--seeds", 7, "--out", "swept", "--", "a2c-atari", *flags)


@pytest.mark.skipif(sys.platform == "win32", reason="the sweep is a bash script")
def test_the_sweep_gives_each_array_task_its_own_run():
    Path("sbatch").write_text('#!/bin/sh\necho "$@"')
    Path("sbatch").chmod(0o755)
    settings = {
        "SCRIPTS": "ddqn_atari a3c_discrete",
        "TASKS": "Pong ALE/Qbert-v5",
        "SEEDS": "0\n7 9\n",
    }
    settings |= {"FLAGS": "--preset\nfast", "PYTHON": "echo", "PATH": f"{Path.cwd()}:{os.defpath}"}
    sweep = "bash", "tools/sweep.sbatch"
    submitted = run(*sweep, "--time=9", cwd=ROOT, env=settings).stdout
    assert submitted.split() == ["--array=0-11", "--export=ALL", "--time=9", "tools/sweep.sbatch"]
    Path("sbatch").unlink()
    alone = [shutil.which("bash"), sweep[1]]
    refused = subprocess.run(alone, cwd=ROOT, env={"PATH": str(Path.cwd())}, capture_output=True)
    assert refused.returncode == 2 and b"tools/sweep.py" in refused.stderr
    settings |= {"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": "3"}
    lines = [
        run(*sweep, cwd=ROOT, env=settings | {"SLURM_ARRAY_TASK_ID": str(i)}).stdout
        for i in range(12)
    ]
    assert len({re.search(r"--run-dir \S+", line)[0] for line in lines}) == 12
    assert lines[10] == (
        "a3c_discrete.py --env ALE/Qbert-v5 --seed 7 --resume "
        "--run-dir runs/sweep/a3c_discrete-ALE_Qbert-v5-7 --processes 3 --preset fast\n"
    )


@pytest.mark.skipif(not shutil.which("make"), reason="it needs make")
def test_another_torch_index_replaces_torch_once_and_is_remembered():
    for name in "Makefile", "requirements.txt", "constraints.txt":
        shutil.copy(ROOT / name, name)
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/python").write_text('#!/bin/sh\necho "ran $@"')
    Path(".venv/bin/python").chmod(0o755)

    def pip_calls(*settings):
        done = run("make", "demo", "PYTHON=true", *settings, env={"PATH": os.environ["PATH"]})
        return re.findall(r"(?m)^ran -m pip (\w+ \S+)", done.stdout)

    assert pip_calls() == ["install torch", "install -r"] and not pip_calls()
    assert pip_calls("TORCH_INDEX=") == ["uninstall --yes", "install -r"]
    assert not pip_calls("TORCH_INDEX=") and not pip_calls()
