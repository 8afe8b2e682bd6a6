"""tools/sweep.py, with real scripts in real processes."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, contents, load, scores, table_in, tiny
from processes import wait_for

from tools import sweep
from tools.loading.scripts import code_digest

EDIT = """
    if args.gamma == 0.25 and not Path("mended").exists():
        raise RuntimeError("an edit that breaks")
"""


def main(*argv):
    return sweep.main([str(word) for word in argv])


def planned(*argv):
    args = sweep.make_parser().parse_args(["--out", "out", *argv])
    return sweep.plan(args)


def test_every_combination_is_planned_with_switches_and_environments():
    vary = "--vary env=CartPole-v1,Acrobot-v1 --vary double=on,off --vary n_step=1,3".split()
    jobs = planned("--seeds", "4", "5", *vary, "--", "ddqn_atari.py", "--gamma", "0.5")
    settings = [vars(job.settings) for job in jobs]
    assert {(s["env"], s["double"], s["n_step"], s["seed"], s["gamma"]) for s in settings} == {
        (env, double, n, seed, 0.5)
        for env in ("CartPole-v1", "Acrobot-v1")
        for double in (True, False)
        for n in (1, 3)
        for seed in (4, 5)
    }
    assert len({job.folder for job in jobs}) == 16
    assert {job.folder.parent for job in jobs} == {Path("out")}


def test_a_switch_with_no_negative_and_values_in_json_can_vary():
    vary = "--vary", "hide-velocity=on,off", "--vary", 'env-kwargs={"g": 1},{"g": 2}'
    assert sweep.values_of('x={"a":1,"b":{"c":2}}, {}') == ['{"a":1,"b":{"c":2}}', "{}"]
    jobs = planned("--seeds", "1", *vary, "--", "rdpg")
    chosen = [(job.settings.hide_velocity, job.settings.env_kwargs["g"]) for job in jobs]
    assert chosen == [(True, 1), (True, 2), (False, 1), (False, 2)]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--vary gama=0.9,0.99 -- rdpg.py", "gama"),
        ("--vary gamma=0.9,2 -- rdpg.py", "gamma"),
        ("--vary gamma=0.9,0.90 -- rdpg.py", "the same run"),
        ("--vary gamma -- rdpg.py", "gamma=0.9,0.99"),
        ("--vary anneal-lr=on,perhaps -- rdpg.py", "on or off"),
        ("--vary gamma=0.9,0.8 --vary gamma=0.7,0.6 -- rdpg.py", "twice"),
        ("--vary anneal_lr=on,off -- rdpg.py --no-anneal-lr", "twice"),
        ("-- no/such/rdpg.py", "no/such"),
        ("--vary seed=1,2 -- rdpg.py", "--seeds"),
        ("--vary env=Pendulum-v1,Pendlum-v1 -- rdpg.py", "Pendlum"),
        ("--vary env=Pendulum-v1,CartPole-v1 -- rdpg.py", "CartPole"),
        ("-- rdpg.py --total-step 5", "--total-step"),
        ("-- rdpg.py --seed 5", "--seeds"),
        ("--vary lstm-size=8,5000 -- rdpg.py", "2,048"),
        ("--vary warmup=10,1e7 -- ddqn_atari.py --env CartPole-v1", "--buffer-size"),
        ("-- ppo.py", "ppo.py"),
        ("-- rdpg.py rdpg", "twice"),
        ("-- --gamma 0.9", "name a script"),
        ("-- rdpg.py a3c_continuous.py --td-lambda 0", "--td-lambda"),
    ],
)
def test_bad_input_is_refused_before_anything_trains(words, cause, capsys):
    assert main("--out", "out", *words.split()) == 2
    assert cause in capsys.readouterr().err and not Path("out").exists()


def test_a_failed_run_of_an_edited_copy_is_named_and_finished_later(capfd):
    source = (ROOT / "a3c_continuous.py").read_text(encoding="utf-8")
    hook = (
        "\n\nwhole = train\n\n\ndef train(args, make_env=None):" + EDIT + "    return whole(args)\n"
    )
    head, guard, tail = source.rpartition("\nif __name__")
    Path("mine.py").write_text(head + hook + guard + tail, encoding="utf-8")
    command = "--seeds", 1, "--vary", "gamma=0.25,0.5", "--out", "out", "--", "mine.py"
    command += (*tiny("a3c_continuous"),)

    assert main(*command) == 1
    out, err = capfd.readouterr()
    assert "gamma=0.5" in out and "gamma=0.25" not in out
    assert out.startswith("| task |") and "IQM of the final evaluation" in out
    assert "gamma=0.25_seed=1" in err.splitlines()[-2] and "an edit that breaks" in err
    assert Path("out/curves.png").stat().st_size

    finished = contents("out/gamma=0.5_seed=1")
    Path("mended").touch()
    assert main(*command) == 0
    assert len(table_in(capfd.readouterr().out)) == 2
    assert contents("out/gamma=0.5_seed=1") == finished
    assert load("out/gamma=0.25_seed=1")["config"]["gamma"] == 0.25

    assert main(*command, "--lr", 0.5) == main(*command, "--num-steps", 3) == 2
    assert "another --out" in capfd.readouterr().err
    assert main(*command, "--total-steps", 64) == main(*command, "--total-steps", 128) == 2
    Path("mine.py").write_text(Path("mine.py").read_text("utf-8").replace("0.25", "0.2"), "utf-8")
    assert main(*command) == 2 and "other code" in capfd.readouterr().err
    assert contents("out/gamma=0.5_seed=1") == finished


@pytest.mark.skipif(sys.platform == "win32", reason="it signals a process group")
def test_the_runs_of_a_killed_sweep_save_and_stop_and_the_next_launch_goes_on():
    flags = tiny("a2c_atari", "--env", "CartPole-v1", "--total-steps", "1e9", "--save-every", 0)
    words = ["--seeds", "1", "--out", "out", "--", "a2c_atari.py", *flags]
    log = Path("out/seed=1/monitor.csv")
    command = sys.executable, ROOT / "tools/sweep.py", *words
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            wait_for(lambda: log.exists() and log.read_text().count("\n") > 3)
            process.kill()
            assert main(*words, "--max-minutes", 0.001) == 0
            assert load(log.parent)["episodes"] > 1
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.skipif(sys.platform == "win32", reason="it signals a process group")
def test_ctrl_c_saves_every_run_and_starts_no_more():
    flags = tiny("a2c_atari", "--env", "CartPole-v1", "--total-steps", "1e9", "--save-every", 0)
    command = [sys.executable, ROOT / "tools/sweep.py", "--jobs", "2", "--out", "out", "--"]
    with subprocess.Popen(
        [*command, "a2c_atari.py", *flags],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            logs = [Path(f"out/seed={seed}/monitor.csv") for seed in (1, 2)]
            wait_for(lambda: all(log.exists() and log.read_text().count("\n") > 3 for log in logs))
        finally:
            os.killpg(process.pid, signal.SIGINT)
        assert b"The same command goes on" in process.communicate(timeout=120)[1]
    assert process.returncode == 130
    assert sorted(os.listdir("out")) == ["seed=1", "seed=2"]
    for log in logs:
        last_episode = int(log.read_text().splitlines()[-1].split(",")[-1])
        assert load(log.parent)["step"] >= last_episode > 0
        assert json.loads((log.parent / "config.json").read_text())["seed"] in (1, 2)


def test_a_variant_joins_a_finished_baseline_and_both_are_scored_on_fresh_episodes(capfd):
    Path("mine.py").write_text((ROOT / "a2c_atari.py").read_text("utf-8") + "\nX = 1\n", "utf-8")
    before, flags = ("--seeds", 5, "--out", "out", "--"), tiny("a2c_atari", "--env", "CartPole-v1")
    flags += ["--max-episode-steps", "99", "--eval-episodes", "7"]
    assert main(*before, "a2c_atari.py", *flags) == 0
    baseline = contents("out/seed=5")
    capfd.readouterr()
    assert main(*before, "a2c_atari.py", "mine.py", *flags) == 0
    first, second = table_in(capfd.readouterr().out)
    assert contents("out/seed=5") == baseline and Path("out/variant=mine_seed=5").is_dir()
    played = scores("a2c_atari", "out/seed=5", capfd, "--eval-episodes", 7)["mean"]
    assert (first[1], first[4], first[6]) == ("a2c_atari", f"{played:.1f}", "baseline")
    assert (second[1], second[6]) == ("mine", "0.50, too few seeds")
    assert main(*before, "mine.py", "a2c_atari.py", *flags) == 2


def test_an_edit_of_a_script_or_its_common_changes_the_digest_and_a_comment_does_not():
    script = Path(shutil.copy(ROOT / "rdpg.py", "."))
    module = Path(shutil.copytree(ROOT / "common", "common"), "utils.py")
    digests = [code_digest(script)]
    for path, more in (script, "# a note"), (script, "X = 1"), (module, "X = 1"):
        path.write_text(f"{path.read_text('utf-8')}{more}\n", "utf-8")
        digests.append(code_digest(script))
    assert digests[0] == digests[1] and len(set(digests)) == 3


def test_an_evaluation_runs_on_the_device_of_its_run(monkeypatch):
    job, *others = planned("--", "rdpg", "--device", "cpu")
    monkeypatch.setattr(subprocess, "Popen", lambda command, **_: command)
    assert sweep.launch(job, True, "lock")[-2:] == ["--device", "cpu"] and len(others) == 4
