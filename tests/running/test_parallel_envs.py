"""`--parallel-envs` changes the speed, and nothing else."""

import json
import multiprocessing
import os
import signal
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import pytest
from helpers import ATARI, column, load, main, rows, same, settings, tiny, toy, train
from toy_envs import Toy

import a2c_atari

if sys.platform != "linux":
    pytest.skip("these tests find processes in /proc", allow_module_level=True)

from processes import Launched, wait_for

TWO = "--num-envs", 2, "--parallel-envs"
TASKS = {
    "masks": ["--env", "boards:Picky-v0", "--env-kwargs", '{"actions": "multidiscrete"}'],
    "info": ["--env", "benchmarks.tasks:Inventory-v0"],
    "images": ["--env", "tools.small_tasks:Colours-v0"],
    "uneven ends": ["--env", "CartPole-v1", "--max-episode-steps", 20, "--total-steps", 300],
}


def endless(**toy_kwargs):
    flags = *toy("a2c_atari", **toy_kwargs), *TWO, "--run-dir", "run", "--total-steps", 1e9
    return tiny("a2c_atari", *flags)


def has_trained():
    return os.path.exists("run/monitor.csv") and len(rows("run/monitor.csv")) >= 4


@pytest.mark.parametrize(("script", "name"), list(zip(ATARI * 2, TASKS, strict=True)))
def test_a_seed_gives_the_same_weights_and_logs_either_way(script, name):
    one = train(script, "one", *TASKS[name], "--num-envs", 2)
    many = train(script, "many", *TASKS[name], *TWO)
    assert same(one["model"], many["model"]) and not multiprocessing.active_children()
    assert column("one/monitor.csv", "r") == column("many/monitor.csv", "r")
    if name == "info":
        logged = [column(f"{run}/progress.csv", "info/fill_rate")[-1] for run in ("one", "many")]
        assert 0 < logged[0] <= 1 and 0 < logged[1] <= 1


def test_the_copies_are_in_their_steps_at_the_same_time(tmp_path):
    class Meets(Toy):
        def step(self, action):
            (tmp_path / f"{os.getpid()}.here").touch()
            wait_for(lambda: len(list(tmp_path.glob("*.here"))) == 2, seconds=30)
            return super().step(action)

    args = settings("a2c_atari", "--env", "CartPole-v1", *TWO)
    envs = a2c_atari.build_envs(args, lambda: Meets(actions="discrete"))
    envs.reset(0)
    assert envs.step(np.zeros(2, int)).reward.tolist() == [3, 3]
    envs.close()


def test_global_generators_differ_between_copies_and_repeat_with_the_seed():
    quirk = json.dumps({"quirk": "global random", "discrete": True})
    flags = "--env", "quirky_envs:Quirky-v0", "--env-kwargs", quirk, *TWO
    assert same(*(train("a2c_atari", folder, *flags)["model"] for folder in "ab"))
    assert len({round(score % 1, 4) for score in column("a/monitor.csv", "r")[:2]}) == 2


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", "ZeroDivisionError: the toy broke"),
        ("observation", "NaN or infinity in an observation"),
        ("exit", "died, with exit code 7"),
    ],
)
def test_a_failing_copy_is_named_and_the_agent_is_saved(fault, words):
    with Launched("a2c_atari", *endless(fault=fault)) as run:
        assert run.exit_code() == 1
        wait_for(lambda: not run.workers())
        assert run.stderr().count(words) == 1
    assert load("run")["step"] == 96


@pytest.mark.parametrize(
    ("fault", "number", "send", "code"),
    [
        (None, signal.SIGINT, os.killpg, 130),
        ("hang", signal.SIGTERM, os.killpg, 143),
        ("hang", signal.SIGKILL, os.kill, -9),
    ],
)
def test_a_signal_leaves_no_process_even_if_the_copies_hang(fault, number, send, code):
    with Launched("a2c_atari", *endless(fault=fault, at=20)) as run:
        run.until(has_trained)
        time.sleep(0.3)
        send(run.pid, number)
        assert run.exit_code() == code and "Traceback" not in run.stderr()
        wait_for(lambda: not run.workers())
    assert code < 0 or load("run")["step"] >= 36


def test_each_copy_is_closed_and_an_id_of_this_process_reaches_it(tmp_path, monkeypatch):
    class Closes(Toy):
        def close(self):
            (tmp_path / f"{os.getpid()}.closed").touch()

    spec = gym.envs.registration.EnvSpec("Closes-v0", lambda: Closes(actions="discrete"))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    train("ddqn_atari", "run", "--env", spec.id, *TWO)
    assert len(list(tmp_path.glob("*.closed"))) == 3  # this process made one to measure


def test_a_maker_that_cannot_be_sent_is_refused_before_there_is_a_folder():
    lock, args = threading.Lock(), settings("a2c_atari", "--run-dir", "run", *TWO)
    with pytest.raises(TypeError, match="pickle"):
        a2c_atari.train(args, lambda: lock and Toy(actions="discrete"))
    assert not os.path.exists("run")


def test_a_resume_may_turn_it_on():
    train("a2c_atari", "run", "--env", "CartPole-v1", "--num-envs", 2)
    assert main("a2c_atari", "--resume", "--run-dir", "run", "--total-steps", 128, *TWO) == 0
    assert load("run")["step"] == 128


def test_a_copy_sees_the_variables_of_now(tmp_path, monkeypatch):
    class Levelled(Toy):
        def close(self):
            (tmp_path / f"{os.getpid()}.{os.environ['LEVEL']}").touch()

    args = settings("a2c_atari", "--env", "CartPole-v1", *TWO)
    for level in "easy", "hard":
        monkeypatch.setenv("LEVEL", level)
        envs = a2c_atari.build_envs(args, lambda: Levelled(actions="discrete"))
        envs.reset(0)
        envs.send(np.zeros(2, int))
        envs.close()
        assert len(list(tmp_path.glob(f"*.{level}"))) == 3 and not multiprocessing.active_children()
