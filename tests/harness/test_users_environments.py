"""A user's environment gives the right result, or a line about its own code. Never a wrong one."""

import importlib
import json
import os
import signal
import sys
import time
import types
from pathlib import Path

import cv2
import gymnasium as gym
import numpy as np
import pytest
from forked import python
from helpers import A3C, GYM, ROOT, SCRIPTS, column, load, main, same, scores, tiny, train
from PIL import Image, ImageSequence
from quirky_envs import PICTURES, Quirky

from common.harness import watchdog, workers
from common.harness.video import VideoFile
from common.harness.viewer import print_scores
from common.spaces import Spaces
from common.step import Episode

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


@gym_scripts
def test_one_instance_is_refused_where_several_are_needed_and_trains_where_not(script):
    module, env = importlib.import_module(script), Quirky(discrete=script == "a3c_discrete")
    several = ["--eval-every", 40] if script == "rdpg" else []
    with pytest.raises(ValueError, match="same instance"):
        module.train(module.parse_args(tiny(script, *several)), lambda: gym.Wrapper(env))
    assert not Path("runs").exists()
    one = tiny(script, *["--num-envs", 1] * (script in A3C))
    assert load(module.train(module.parse_args(one), lambda: env))["step"] == 96


@gym_scripts
def test_a_simulator_that_allows_one_instance_is_told_the_flags_that_work(script, fails):
    flags = [*quirky(script, "one connection"), "--eval-every", 40]
    mend = "--eval-every 0" + " --num-envs 1 --processes 1" * (script in A3C)
    fails(script, flags, 2, "the simulator is busy", mend)
    assert train(script, "run", *flags, *mend.split())["step"] == 96


def test_what_make_env_raises_is_the_callers_to_catch():
    rdpg = importlib.import_module("rdpg")
    with pytest.raises(ZeroDivisionError):
        rdpg.train(rdpg.parse_args(tiny("rdpg")), lambda: 1 / 0)


@gym_scripts
def test_sys_exit_in_a_step_saves_and_fails(script, fails):
    fails(script, quirky(script, "exits"), 1, "sys.exit", "quirky_envs.py")
    assert load("run")["step"] == (11 if script == "rdpg" else 16)


def test_sys_exit_in_a_module_or_in_evaluation_is_no_success(agent, capsys):
    Path("quits.py").write_text("raise SystemExit")
    assert main("rdpg", "--env", "quits:Any-v0") == 2
    assert main("rdpg", "--eval", agent, *quirky("rdpg", "exits")) == 1
    assert not capsys.readouterr().out


@pytest.mark.parametrize("script", ["a3c_discrete", "rdpg"])
@pytest.mark.parametrize(
    ("quirk", "words"),
    [
        ("bare reset", ["reset()", "(observation, info)"]),
        ("old step", ["step()", "add truncated"]),
        ("wrong shape", ["step()", "(5,)", "(2,)"]),
        ("two rewards", ["step()", "reward", "-1.5]"]),
        ("no reward", ["step()", "reward", "None"]),
        ("huge reward", ["infinity in the reward"]),
        ("two flags", ["step()", "terminated", "[True, False]"]),
    ],
)
def test_a_breach_of_the_contract_names_the_method_and_the_value(script, quirk, words, fails):
    looks_for_a_mask = (script, quirk) == ("a3c_discrete", "bare reset")
    fails(script, quirky(script, quirk), 1, *words, started=not looks_for_a_mask)


def test_breaches_are_named_with_no_wrapper_in_between():
    class OldReset(Quirky):
        def reset(self):
            return super().reset()

    class NoSpace(Quirky):
        def __init__(self):
            self.action_space = None

    rdpg = importlib.import_module("rdpg")
    for make_env, words in [
        (lambda: Quirky("old step"), "add truncated"),
        (lambda: Quirky("no return"), r"step\(\) must return .* not None"),
        (OldReset, r"reset\(self, \*, seed=None"),
        (NoSpace, "must set observation_space"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=words):
            rdpg.train(rdpg.parse_args(tiny("rdpg")), make_env)


@gym_scripts
def test_paths_stay_the_users_when_the_environment_changes_folder(script, capsys):
    Path("simulator").mkdir()
    home, flags = (
        Path.cwd(),
        [*quirky(script, "changes folder"), *["--num-envs", 1] * (script in A3C)],
    )
    assert train(script, "run", *flags)["step"] == 96
    Path("simulator/simulator").mkdir()  # filming makes it twice
    assert scores(script, "run/latest.pt", capsys, *flags, "--video", "a.gif")["episodes"] == 10
    assert Path.cwd() == home and Path("a.gif").exists()
    assert not [path for path in Path("simulator").rglob("*") if path.is_file()]


@posix
def test_standard_output_of_eval_is_the_json_alone(agent):
    run_atexit = "import atexit, rdpg; code = rdpg.main(); atexit._run_exitfuncs()\n"
    Path("launch.py").write_text(f"{run_atexit}import ctypes; ctypes.CDLL(None).fflush(None)")
    done = python(
        "launch.py",
        "--eval",
        agent,
        *quirky("rdpg", "prints"),
        path=[ROOT, ROOT / "tests" / "support"],
    )
    assert json.loads(done.out)["episodes"] == 10
    assert all(words in done.err for words in ("from C", "from a child", "simulator closed"))


def test_a_return_that_json_cannot_hold_is_an_error(capsys):
    with pytest.raises(RuntimeError, match="NaN"):
        print_scores("Toy", [Episode(float("nan"), 1, False)])
    print_scores("Toy", [Episode(1e200, 1, False), Episode(-1e200, 1, False)])
    assert json.loads(capsys.readouterr().out)["std"] == 1e200


@pytest.mark.parametrize("quirk", [quirk for quirk in PICTURES if quirk != "nothing"])
def test_any_kind_of_picture_gives_a_video_and_a_gif_of_its_brightness(quirk, agent, capsys):
    for name in "a.mp4", "a.gif":
        scores("rdpg", agent, capsys, *quirky("rdpg", quirk), "--eval-episodes", 1, "--video", name)
    video, gif = cv2.VideoCapture("a.mp4"), Image.open("a.gif")
    for step in range(5):
        gif.seek(step)
        levels = video.read()[1].mean(), np.mean(gif.convert("RGB"))
        assert levels == pytest.approx([51 * (step + 1)] * 2, abs=5)


@pytest.mark.parametrize(("fps", "frames"), [(10, 250), (50, 250), (125, 100)])
def test_a_gif_plays_at_the_environments_speed_with_delays_that_players_honour(fps, frames):
    file = VideoFile(Path("a.gif"))
    for step in range(250):
        file.add(np.full((64, 64, 3), step, np.uint8), fps)
    file.finish()
    delays = [frame.info["duration"] for frame in ImageSequence.Iterator(Image.open("a.gif"))]
    assert len(delays) == frames and min(delays) >= 20 and sum(delays) == 250 * 1000 / fps


@posix
@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
@pytest.mark.parametrize("mishap", ["full disk", "SIGTERM", "exits", "nothing"])
def test_a_failed_video_leaves_no_broken_file_and_keeps_the_good_one(name, mishap, agent):
    Path(name).write_text("a good video")
    before = set(Path().iterdir()) | {Path("launch.py")}
    trouble = {
        "full disk": "resource.setrlimit(resource.RLIMIT_FSIZE, (400, 400))",
        "SIGTERM": "quirky_envs.sleep = lambda _: os.kill(os.getpid(), signal.SIGTERM)",
    }
    Path("launch.py").write_text(
        f"import os, resource, signal, sys, quirky_envs, rdpg\n{trouble.get(mishap, '')}\n"
        "sys.exit(rdpg.main())"
    )
    flags = *quirky("rdpg", "hangs" if mishap == "SIGTERM" else mishap), "--video", name
    code = 128 + signal.SIGTERM if mishap == "SIGTERM" else 1
    done = python(
        "launch.py", "--eval", agent, *flags, path=[ROOT, ROOT / "tests" / "support"], code=code
    )
    assert "Traceback" not in done.err and not done.out
    assert Path(name).read_text() == "a good video" and set(Path().iterdir()) == before


@pytest.fixture
def impatient(monkeypatch):
    for module in watchdog, workers:
        monkeypatch.setattr(module, "SILENCE_SECONDS", 0.3)
    monkeypatch.setattr(workers, "LAST_ROLLOUT_SECONDS", 0.3)


def test_a_run_finishes_without_a_worker_that_hangs_and_names_it(impatient, capfd):
    flags = *quirky("a3c_continuous", "one worker hangs", at=1), "--processes", 2
    assert train("a3c_continuous", "run", *flags)["step"] >= 96
    assert "worker 0 has not answered" in capfd.readouterr().err


@pytest.mark.parametrize("script", ["a3c_discrete", "rdpg"])
def test_a_slow_simulator_is_named_and_waited_for(script, impatient, capfd):
    one = ["--num-envs", 1] * (script in A3C)
    slow = train(script, "slow", *quirky(script, "hangs", seconds=2), *one)
    assert "has not answered" in capfd.readouterr().err
    assert same(slow, train(script, "quick", *quirky(script), *one))


@posix
def test_max_minutes_saves_a_run_whose_environment_hangs(impatient, fails):
    flags = *quirky("rdpg", "hangs"), "--max-minutes", 0.03
    fails("rdpg", flags, 1, "has not answered", "quirky_envs.py")
    assert load("run")["step"] == 11


@pytest.mark.parametrize("script", [SCRIPTS[0], "a3c_discrete", "rdpg"])
@pytest.mark.parametrize("env", ["highway-fast-v0", "minatar/Breakout-v1", "FetchReach-v3", ""])
def test_an_id_that_is_near_none_gets_no_guess(script, env, fails, capfd):
    fails(script, ["--env", env], 2, "module:Id")
    main(script, "--env", env)
    assert "nearest" not in capfd.readouterr().err


def test_the_old_gym_package_is_named(fails, monkeypatch):
    Path("needs_gym.py").write_text("import gym")
    monkeypatch.setitem(sys.modules, "gym", None)
    fails("rdpg", ["--env", "needs_gym:Old-v0"], 2, "old gym package")
    registration = types.SimpleNamespace(registry={"Old-v0": None})
    monkeypatch.setitem(sys.modules, "gym.envs.registration", registration)
    for env in "Old-v0", "toy_envs:Old-v0", "toy_envs:Old":
        fails("rdpg", ["--env", env], 2, "old gym package")


def test_workers_know_every_id_that_this_process_registered(monkeypatch):
    spec = gym.envs.registration.EnvSpec
    monkeypatch.setitem(gym.registry, "Mine-v3", spec("Mine-v3", Quirky))
    monkeypatch.setitem(gym.registry, "Mine-v1", spec("Mine-v1", "no.such:Thing"))
    unsendable = spec("Other-v0", Quirky, kwargs={"quirk": (step for step in ())})
    monkeypatch.setitem(gym.registry, "Other-v0", unsendable)
    assert train("a3c_continuous", "run", "--env", "Mine")["step"] == 96
    module = importlib.import_module("a3c_continuous")
    folder = module.train(module.parse_args(tiny("a3c_continuous")), lambda: gym.make("Mine-v3"))
    assert set(column(folder / "monitor.csv", "l")) == {5}


@pytest.mark.parametrize(("script", "file"), [("rdpg", "common/envs.py"), (A3C[1], "common.py")])
def test_an_environment_gets_its_own_common(script, file, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("common.harness.advice.USERS_COMMON", {})
    if os.path.dirname(file):
        Path("common").mkdir()
        Path("common/__init__.py").touch()
    Path(file).write_text("PAY = 7")
    Path(f"own_{script}.py").write_text(
        f"import {file.removesuffix('.py').replace('/', '.')} as mine\n"
        "import gymnasium as gym, quirky_envs\n"
        "class Own(quirky_envs.Quirky):\n"
        "    def step(self, action): return super().step([mine.PAY])\n"
        f"gym.register('Own{script}-v0', Own)\n"
    )
    saved = train(script, "run", "--env", f"own_{script}:Own{script}-v0")
    assert set(saved["recent_returns"]) == {35} and sys.modules["common"].harness


def test_a_common_that_cannot_be_reached_is_named_with_the_way_out(fails, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("common").mkdir()
    Path("common/utils.py").touch()
    Path("no_package.py").write_text("import common.utils")
    fails("rdpg", ["--env", "no_package:Any-v0"], 2, "rename yours")


def test_an_environment_that_is_slow_to_connect_is_named(impatient, capfd):
    rdpg = importlib.import_module("rdpg")
    rdpg.train(rdpg.parse_args(tiny("rdpg", "--total-steps", 5)), lambda: time.sleep(1) or Quirky())
    assert "has not answered" in capfd.readouterr().err


def test_a3cs_evaluation_stays_in_the_folder_that_its_environment_chose():
    (folder := Path("simulator").resolve()).mkdir()

    class Stays(Quirky):
        def step(self, action):
            assert Path.cwd() == folder
            return super().step(action)

    module = importlib.import_module("a3c_continuous")
    args = module.parse_args(tiny("a3c_continuous", "--num-envs", 1, "--eval-every", 40))
    run = module.train(args, lambda: Stays("changes folder"))
    assert column(run / "eval.csv", "step") == [40, 80]


@posix
def test_max_minutes_ends_a_run_that_hangs_before_it_has_a_folder(impatient, fails):
    flags = *quirky("a2c_atari", "hangs in reset"), "--max-minutes", 0.01
    fails("a2c_atari", flags, 1, "--max-minutes is up", started=False)
