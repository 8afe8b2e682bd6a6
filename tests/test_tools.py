"""Taking the scripts elsewhere: bundles, the installed package, and the sweep's command lines."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from helpers import ATARI, ROOT, SCRIPTS, load, main, scores, tiny

from tools import bundle, export

every_script = pytest.mark.parametrize("script", SCRIPTS)


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def brief(script):
    classic = ["--preset", "classic", "--num-envs", 1, "--total-steps", 32] * (script in ATARI)
    return tiny(script, "--run-dir", "run", *classic)


@every_script
def test_a_bundle_trains_alone_beside_another_common(script):
    Path("common.py").write_text("raise SystemExit('the wrong common')")
    assert bundle.main([f"{script}.py", "-o", "mine.py"]) == 0
    run(sys.executable, "mine.py", *brief(script))
    assert main(script, "--eval", "run/latest.pt", "--eval-episodes", 1) == 0
    run(sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F", "mine.py")

    text = Path("mine.py").read_text()
    block = re.search(r"(?s)\A# /// script\n(.*?)# ///\n", text)[1]
    needs = {line.split(">=")[0] for line in tomllib.loads(block.replace("# ", ""))["dependencies"]}
    assert ("ale-py" in needs) == (script in SCRIPTS[:3]) and {"torch", "gymnasium"} < needs
    assert ("scipy" in needs) == (script == "a3c_discrete")
    assert ("class FrameReplay" in text) == (script == "ddqn_atari")
    assert ("class SharedAdam" in text) == ("a3c" in script)
    assert f"python tools/bundle.py {script}.py -o " in (ROOT / f"{script}.py").read_text()


def test_a_bundle_sets_the_spin_count_before_torch_loads():
    assert bundle.main(["a2c_atari", "-o", "mine.py"]) == 0
    text = Path("mine.py").read_text()
    assert text.index("import os") < text.rindex("GOMP_SPINCOUNT") < text.index("import torch")


def test_bundling_never_overwrites_someones_changes(capsys):
    assert bundle.main(["rdpg", "-o", "mine.py"]) == bundle.main(["rdpg", "-o", "mine.py"]) == 0
    Path("mine.py").write_text("edited")
    assert bundle.main(["rdpg", "-o", "mine.py"]) == 2
    assert bundle.main(["mine.py", "-o", "mine.py", "--force"]) == 2
    assert bundle.main(["ppo.py", "-o", "other.py"]) == 2
    assert Path("mine.py").read_text() == "edited" and "--force" in capsys.readouterr().err


def test_an_exported_agent_plays_the_same_and_names_no_folder(trained, capsys):
    latest = trained("rdpg") / "latest.pt"
    assert [export.main([str(latest), "-o", "agent.pt"]) for _ in range(2)] == [0, 2]
    assert scores("rdpg", "agent.pt", capsys) == scores("rdpg", latest, capsys)
    assert "critic" not in load(".", "agent.pt") and not load(".", "agent.pt")["config"]["run_dir"]


def test_the_installed_commands_train_outside_the_checkout():
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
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
    for script in SCRIPTS:
        command = script.replace("_", "-")
        done = run(commands / command, *brief(script), env=borrowed)
        assert load("run")["script"] == script and "saved step" in done.stderr
        shutil.rmtree("run")
    assert "\n    ddqn-atari --env" in run(commands / "ddqn-atari", "--help", env=borrowed).stdout


@pytest.mark.skipif(sys.platform == "win32", reason="the sweep is a bash script")
def test_the_sweep_gives_each_array_task_its_own_run():
    Path("sbatch").write_text('#!/bin/sh\necho "$@"')
    Path("sbatch").chmod(0o755)
    settings = {
        "SCRIPTS": "ddqn_atari a3c_discrete",
        "TASKS": "Pong ALE/Qbert-v5",
        "SEEDS": "0 7 9",
    }
    settings |= {"FLAGS": "--preset fast", "PYTHON": "echo", "PATH": f"{Path.cwd()}:{os.defpath}"}
    sweep = "bash", "tools/sweep.sbatch"
    submitted = run(*sweep, "--time=9", cwd=ROOT, env=settings).stdout
    assert submitted.split() == ["--array=0-11", "--time=9", "tools/sweep.sbatch"]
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
