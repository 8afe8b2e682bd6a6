"""No run is ever lost: real processes, real signals, failing environments and failing disks."""

import csv
import os
import random
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from helpers import A3C, GYM, ROOT, SCRIPTS, column, load, main, rows, scores, tensors, tiny, toy

if sys.platform != "linux":
    pytest.skip("these tests find processes in /proc", allow_module_level=True)

from processes import Launched, wait_for

every_script = pytest.mark.parametrize("script", SCRIPTS)


def endless(script, *flags):
    return tiny(script, "--run-dir", "my run", "--total-steps", 1e9, "--save-every", 0, *flags)


def episodes_logged():
    monitor = Path("my run/monitor.csv")
    return monitor.read_text().count("\n") - 2 if monitor.exists() else 0


def assert_logs_are_whole():
    """No row is torn, repeated or ahead of the checkpoint, and no episode is missing."""
    saved = load("my run")
    assert len(rows("my run/monitor.csv")) == saved["episodes"]
    for name in "monitor", "progress", "eval":
        path = Path(f"my run/{name}.csv")
        assert path.read_text().endswith("\n")
        assert all(None not in row and None not in row.values() for row in rows(path))
        steps = column(path, "step")
        assert steps == sorted(steps if name == "monitor" else set(steps))
        assert max(steps, default=0) <= saved["step"]


def finish(script, *flags):
    total = load("my run")["step"] + 32
    assert main(script, "--resume", "--run-dir", "my run", "--total-steps", total, *flags) == 0
    assert_logs_are_whole()


@every_script
@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGINT, os.killpg), (signal.SIGHUP, os.killpg), (signal.SIGTERM, os.kill)],
    ids=["ctrl-c", "hang-up", "term"],
)
def test_a_signal_saves_and_prints_how_to_resume(script, number, send, capsys):
    workers = "spawn" if (script, number) == ("a3c_continuous", signal.SIGINT) else "fork"
    with Launched(script, *endless(script), workers=workers) as run:
        run.until(lambda: episodes_logged() > 3)
        assert main(script, *endless(script, "--resume")) == 2
        assert "a live run is using" in capsys.readouterr().err
        send(run.pid, number)
        assert run.exit_code() == 128 + number
        assert not run.workers() and "Traceback" not in run.stderr()
    assert load("my run")["episodes"] > 3
    assert_logs_are_whole()
    command = shlex.split(run.stderr().splitlines()[-1].removeprefix("resume with: "))
    assert command[1:] == [
        str(ROOT / f"{script}.py"),
        "--resume",
        "--run-dir",
        os.path.abspath("my run"),
    ]
    assert command[0] == sys.executable


@pytest.mark.parametrize("script", ["ddqn_atari", "a3c_continuous"])
def test_ctrl_c_does_not_wait_for_an_evaluation(script):
    with Launched(script, *endless(script, "--eval-every", 64, "--eval-episodes", 1e9)) as run:
        run.until(lambda: episodes_logged() > 3)
        time.sleep(0.5)
        os.killpg(run.pid, signal.SIGINT)
        assert run.exit_code() == 130
    assert load("my run")["step"] == 64 and not rows("my run/eval.csv")


def test_ctrl_c_while_workers_start_prints_no_traceback():
    flags = endless("a3c_discrete", "--processes", 2)
    with Launched("a3c_discrete", *flags, workers="spawn") as run:
        run.until(lambda: len(run.workers()) == 2)
        time.sleep(0.3)
        os.killpg(run.pid, signal.SIGINT)
        assert run.exit_code() == 130
        assert not run.workers() and "Traceback" not in run.stderr()


@pytest.mark.parametrize("script", ["a3c_continuous", "rdpg"])
def test_ctrl_c_gets_out_of_a_hung_environment(script):
    with Launched(script, *endless(script, *toy(script, fault="hang", at=20))) as run:
        run.until(lambda: episodes_logged() >= 2)
        time.sleep(0.5)
        os.killpg(run.pid, signal.SIGINT)
        assert run.exit_code() == 130
        assert not run.workers()
    assert load("my run")["step"] >= 19


def test_a_killed_parent_leaves_no_worker():
    script = "a3c_continuous"
    flags = "--processes", 2, *toy(script, fault="hang", at=20)
    with Launched(script, *endless(script, *flags), workers="spawn") as run:
        run.until(lambda: episodes_logged() >= 2)
        assert len(run.workers()) == 2
        os.kill(run.pid, signal.SIGKILL)
        wait_for(lambda: not run.workers())


@pytest.mark.parametrize("script", A3C)
def test_a_killed_worker_ends_the_run_with_a_save(script):
    with Launched(script, *endless(script, "--processes", 2)) as run:
        run.until(lambda: episodes_logged() > 3)
        os.kill(run.workers()[0], signal.SIGKILL)
        assert run.exit_code() == 1
        assert "died, with exit code -9" in run.stderr() and not run.workers()
    assert load("my run")["episodes"] > 3


@every_script
def test_sigkill_at_random_moments_loses_nothing(script, catch):
    """All five save through the same code, which so meets 40 moments."""
    rng, step = random.Random(script), 0
    flags = endless(script, "--resume", "--save-every", 8, "--eval-every", 16, "--eval-episodes", 1)
    latest = Path("my run/latest.pt")
    for moment in range(8):
        with Launched(script, *flags) as run:
            if moment % 4 == 0:  # as it opens the folder, rather than once it is training
                lock = Path("my run/.lock")
                run.until(lambda lock=lock: lock.exists() and latest.exists())
            else:
                run.until(lambda step=step: latest.exists() and load("my run")["step"] > step)
            time.sleep(rng.uniform(0, 0.3))
        assert load("my run")["step"] >= step
        step = load("my run")["step"]
    finish(script)


@every_script
@pytest.mark.parametrize("limit", [700, 20_000], ids=["in-a-log", "in-a-checkpoint"])
def test_a_full_disk_leaves_the_last_checkpoint(script, limit, catch):
    saves = "--save-every", 40 if limit > 1000 else 0
    with Launched(script, *endless(script, *saves), file_limit=limit) as run:
        assert run.exit_code() == 1
        assert "cannot write" in run.stderr() and "Traceback" not in run.stderr()
    assert load("my run")["step"] == saves[1]
    assert not list(Path("my run").glob("*.partial*"))
    finish(script)


@pytest.mark.parametrize("script", GYM)
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("observation", "NaN or infinity in an observation"),
        ("reward", "in a reward"),
    ],
)
def test_a_failing_environment_is_named_and_the_agent_is_saved(script, fault, words, capfd):
    flags = toy(script, fault=fault)
    assert main(script, *endless(script, *flags)) == 1
    err = capfd.readouterr().err
    assert words in err and "Traceback" not in err
    reached = 49 if script == "rdpg" else 96
    assert load("my run")["step"] == reached


@pytest.mark.parametrize("script", GYM)
def test_an_environment_that_raises_shows_where_and_the_agent_is_saved(script):
    with Launched(script, *endless(script, *toy(script, fault="raise"))) as run:
        assert run.exit_code() == 1
        assert "toy_envs.py" in run.stderr() and "ZeroDivisionError: the toy broke" in run.stderr()
    assert load("my run")["step"] == (49 if script == "rdpg" else 96)


@every_script
def test_a_nan_loss_keeps_the_last_good_checkpoint(script, catch, capfd):
    lr = "--critic-lr" if script == "rdpg" else "--lr"
    assert main(script, *endless(script, lr, 1e30, "--save-every", 8)) == 1
    err = capfd.readouterr().err
    assert "NaN or infinity" in err and "Traceback" not in err
    assert all(tensor.isfinite().all() for tensor in tensors(load("my run")).values())


@pytest.mark.parametrize("script", GYM)
def test_a_module_in_the_working_directory_trains_plays_and_resumes(script, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = (ROOT / "tests" / "support" / "toy_envs.py").read_text()
    Path(f"my_{script}.py").write_text(
        source.replace("{toy.__name__}", f"{script}{{toy.__name__}}")
    )
    env = "--env", f"my_{script}:{script}Toy-v0"
    workers = "spawn" if script == "a3c_continuous" else "fork"
    with Launched(
        script, *tiny(script, "--run-dir", "my run", *toy(script), *env), workers=workers
    ) as run:
        assert run.exit_code() == 0, run.stderr()
    assert scores(script, "my run/latest.pt", capsys, *toy(script), *env)["mean"] == 27
    finish(script, *env)


def test_sigterm_to_a_whole_group_of_workers():
    with Launched("a3c_continuous", *endless("a3c_continuous", "--processes", 2)) as run:
        run.until(lambda: episodes_logged() > 3)
        os.killpg(run.pid, signal.SIGTERM)
        assert run.exit_code() == 143 and not run.workers()
    assert_logs_are_whole()


def test_a_run_that_failed_at_its_first_step_takes_the_correction():
    flags = tiny("rdpg", "--resume", "--run-dir", "my run")
    with pytest.raises(TypeError):
        main("rdpg", *flags, "--env-kwargs", '{"g": "9.8"}')
    assert main("rdpg", *flags, "--env-kwargs", '{"g": 9.8}', "--memory", "none") == 0
    assert_logs_are_whole()


def test_a_monitor_that_a_spreadsheet_saved_again_resumes(trained):
    monitor = Path(shutil.copytree(trained("rdpg"), "my run"), "monitor.csv")
    cells = list(csv.reader(monitor.read_text().splitlines()))
    with monitor.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows(cells)
    assert main("rdpg", "--resume", "--run-dir", "my run", "--total-steps", 200) == 0
    assert len(monitor.read_text().splitlines()) == 2 + load("my run")["episodes"]


def test_a_torn_row_and_rows_past_the_checkpoint_are_dropped(trained):
    shutil.copytree(trained("rdpg"), "my run")
    for name, tail in ("monitor", "1,2,3,9999\n1,2,3,9"), ("eval", "9999,1,1\n"), ("progress", "9"):
        with open(f"my run/{name}.csv", "a") as file:
            file.write(tail)
    finish("rdpg")


def test_a_slow_task_is_saved_by_the_clock(monkeypatch):
    monkeypatch.setattr("common.run.SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr("common.run.Run.finish", lambda *_: None)  # as after SIGKILL
    assert main("a2c_atari", *tiny("a2c_atari", *toy("a2c_atari"), "--run-dir", "run")) == 0
    assert load("run")["step"] == load("run", "best.pt")["step"] == 96


@pytest.mark.parametrize(
    ("script", "flags"), [("a3c_discrete", "--processes=2"), ("a2c_atari", "--parallel-envs")]
)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_workers_close_their_environments_even_within_a_step(script, flags, number):
    env = "--env", "pitfalls:Slow-v0", "--env-kwargs", '{"hangs_at": 30}', "--num-envs", 2
    with Launched(script, *endless(script, *env, flags)) as run:
        run.until(lambda: episodes_logged() >= 2)
        time.sleep(0.3)
        assert os.listdir("open")
        os.kill(run.pid, number)
        run.exit_code()
        wait_for(lambda: not run.workers())
    assert not os.listdir("open")
