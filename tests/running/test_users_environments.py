"""A user's environment gives the right result, or an error. Never a wrong one."""

import contextlib
import importlib
import json
import os
import sys
from pathlib import Path

import cv2
import gymnasium as gym
import numpy as np
import pytest
from forked import python
from helpers import GYM, ROOT, SCRIPTS, column, load, main, same, scores, tiny, train
from PIL import Image
from quirky_envs import Quirky

from common.spaces import Spaces

gym_scripts = pytest.mark.parametrize("script", GYM)
posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs Unix")


def quirky(script, quirk="", **kwargs):
    kwargs |= {"quirk": quirk, "discrete": script in SCRIPTS[:3]}
    return ["--env", "quirky_envs:Quirky-v0", "--env-kwargs", json.dumps(kwargs)]


@pytest.fixture
def fails(capfd):
    def check(script, flags, code, *words, started=True):
        capfd.readouterr()
        assert main(script, *tiny(script, "--run-dir", "run", *flags)) == code
        err = capfd.readouterr().err
        error = err[err.index("error: ") :]
        assert len(error.splitlines()) == 1 and all(word in error for word in words), err
        assert str(ROOT / "common") not in error and Path("run").exists() == (code == 1 and started)

    return check


@pytest.fixture
def agent():
    train("rdpg", "run", *quirky("rdpg"), "--total-steps", 5)
    return "run/latest.pt"


@gym_scripts
def test_global_generators_give_one_result_a_seed_with_evaluation_on_or_off(script, capsys):
    flags = quirky(script, "global random")
    first, again = train(script, "a", *flags), train(script, "b", *flags, "--eval-every", 32)
    assert same(first, again) and first["recent_returns"] == again["recent_returns"]
    assert len(set(first["recent_returns"])) > 5
    played = [scores(script, "a/latest.pt", capsys, *flags, "--seed", seed) for seed in (1, 1, 2)]
    assert played[0] == played[1] != played[2]


@pytest.mark.parametrize(
    ("bound", "dtype"),
    [(3.4e38, "float32"), (1.7e308, "float64"), (1e20, "float32"), (2**31 - 1, "int32")],
)
def test_a_huge_bound_is_no_bound(bound, dtype):
    spaces = Spaces([1], 3, low=[-bound, 0, 0], high=[bound, bound, 1000], dtype=dtype)
    assert spaces.env_actions(np.float32([[3, -1, 0]])).tolist() == [[3, 0, 500]]


def test_huge_bounds_train_in_a3c_and_are_refused_by_rdpg(fails):
    fails("rdpg", quirky("rdpg", "huge bounds"), 2, "unbounded")
    saved = train("a3c_continuous", "run", *quirky("a3c_continuous", "huge bounds"))
    assert 0 < max(map(abs, saved["recent_returns"])) < 20


def test_one_instance_is_refused_where_several_are_needed_and_trains_where_not():
    module, env = importlib.import_module("a2c_atari"), Quirky(discrete=True)
    with pytest.raises(ValueError, match="same instance"):
        module.train(module.parse_args(tiny("a2c_atari")), lambda: gym.Wrapper(env))
    assert not Path("runs").exists()
    one = module.parse_args(tiny("a2c_atari", "--num-envs", 1))
    assert load(module.train(one, lambda: env))["step"] == 96


def test_a_simulator_is_closed_when_it_is_refused_or_a_second_copy_fails(fails):
    fails("rdpg", quirky("a2c_atari", "one connection"), 2, "Discrete actions")
    fails("a2c_atari", quirky("a2c_atari", "one connection"), 2, "the simulator is busy")
    assert not Quirky.connected


def test_a_reward_beyond_float32_is_named(fails):
    fails("rdpg", quirky("rdpg", "huge reward"), 1, "infinity in a reward")


def test_what_make_env_raises_is_the_callers_to_catch():
    rdpg = importlib.import_module("rdpg")
    with pytest.raises(ZeroDivisionError):
        rdpg.train(rdpg.parse_args(tiny("rdpg")), lambda: 1 / 0)


@gym_scripts
def test_sys_exit_in_a_step_saves_and_fails(script, fails):
    fails(script, quirky(script, "exits"), 1, "exit")
    assert load("run")["step"] == (11 if script == "rdpg" else 16)


def test_sys_exit_in_a_module_or_in_evaluation_is_no_success(agent, capsys):
    Path("quits.py").write_text("raise SystemExit")
    assert main("rdpg", "--env", "quits:Any-v0") == 1
    assert main("rdpg", "--eval", agent, *quirky("rdpg", "exits")) == 1
    assert not capsys.readouterr().out


def test_paths_stay_the_users_when_the_environment_changes_folder(capsys):
    Path("simulator").mkdir()
    flags = quirky("rdpg", "changes folder")
    for more in tiny("rdpg", "--run-dir", "run"), ["--eval", "run", "--video", "a.gif"]:
        with contextlib.chdir("."):
            assert main("rdpg", *more, *flags) == 0
    assert load("run")["step"] == 96 and Path("a.gif").exists() and not os.listdir("simulator")


def test_a_video_and_a_gif_have_each_step_at_the_environments_speed(agent, capsys):
    for name in "a.mp4", "a.gif":
        scores("rdpg", agent, capsys, *quirky("rdpg"), "--eval-episodes", 1, "--video", name)
    video, gif = cv2.VideoCapture("a.mp4"), Image.open("a.gif")
    assert (video.get(cv2.CAP_PROP_FPS), gif.info["duration"]) == (10, 100)
    for step in range(5):
        gif.seek(step)
        levels = video.read()[1].mean(), np.mean(gif.convert("RGB"))
        assert levels == pytest.approx([51 * step] * 2, abs=5)


@posix
@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
@pytest.mark.parametrize("mishap", ["full disk", "Ctrl-C", "exits"])
def test_a_failed_video_leaves_no_broken_file_and_keeps_the_good_one(name, mishap, agent):
    Path(name).write_text("a good video")
    before = set(Path().iterdir()) | {Path("launch.py")}
    trouble = {
        "full disk": "resource.setrlimit(resource.RLIMIT_FSIZE, (400, 400))",
        "Ctrl-C": "quirky_envs.sleep = lambda _: signal.default_int_handler(2, None)",
    }
    Path("launch.py").write_text(
        f"import os, resource, signal, sys, quirky_envs, rdpg\n{trouble.get(mishap, '')}\n"
        "sys.exit(rdpg.main())"
    )
    flags = *quirky("rdpg", "hangs" if mishap == "Ctrl-C" else mishap), "--video", name
    code = 130 if mishap == "Ctrl-C" else 1
    done = python(
        "launch.py", "--eval", agent, *flags, path=[ROOT, ROOT / "tests" / "support"], code=code
    )
    assert "Traceback" not in done.err and not done.out
    assert Path(name).read_text() == "a good video" and set(Path().iterdir()) == before


def test_workers_know_an_id_that_this_process_registered(monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v3", gym.envs.registration.EnvSpec("Mine-v3", Quirky))
    train("a3c_continuous", "run", "--env", "Mine-v3")
    assert set(column("run/monitor.csv", "l")) == {5}


def test_a_missing_ffmpeg_is_named(agent, monkeypatch, capsys):
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", "no-such-program")
    assert main("rdpg", "--eval", agent, *quirky("rdpg"), "--video", "a.mp4") == 2
    assert "needs ffmpeg" in capsys.readouterr().err
