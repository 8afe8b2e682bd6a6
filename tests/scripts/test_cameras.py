"""Images with continuous actions, the encoder's width, and what a replay memory costs."""

import importlib
import json

import numpy as np
import pytest
from helpers import GYM, SCRIPTS, load, main, same, settings, tiny, toy, train

from benchmarks.tasks import Aim
from common.replay import EpisodeReplay

AIM = "--env", "benchmarks.tasks:Aim-v0"


@pytest.mark.parametrize("script", GYM[1:])
def test_a_camera_gets_convolutions_that_learn_and_plays_from_a_program(script):
    before = train(script, "run", *AIM, "--total-steps", 32, "--no-anneal-lr")["model"]
    assert main(script, "--resume", "--run-dir", "run", *AIM, "--total-steps", 96) == 0
    kernels = {name: x for name, x in load("run")["model"].items() if x.ndim == 4}
    assert kernels and not any(same(x, before[name]) for name, x in kernels.items())
    env = Aim()
    action = importlib.import_module(script).load_policy("run").act(env.reset(seed=0)[0])
    assert env.action_space.contains(action)


def test_rdpg_keeps_bytes_as_bytes():
    import rdpg

    spaces = rdpg.build_envs(settings("rdpg", *AIM)).spaces
    held = sum(array.nbytes for array in EpisodeReplay(10, spaces).arrays().values())
    assert held < 10 * (2 * 48 * 48 * 3 + 100)


@pytest.mark.parametrize("script", ["ddqn_atari", "rdpg"])
def test_a_replay_memory_is_no_larger_than_the_run_and_grows_with_it(script, capsys):
    flags = tiny(script, *toy(script), "--run-dir", "run", "--buffer-size", 1e13, "--resume")
    assert main(script, *flags) == 0
    assert main(script, *flags, "--total-steps", 200) == 0
    assert "refilled" not in capsys.readouterr().err
    assert len(load("run", "replay.pt")["reward"].flatten()) == 200
    assert main(script, *flags, "--total-steps", 1e13) == 2


@pytest.mark.parametrize("script", SCRIPTS)
def test_hidden_size_is_the_width_and_a_file_keeps_it(script, capsys):
    model = train(script, "run", *toy(script), "--hidden-size", 22)["model"]
    assert 22 in {len(x) for name, x in model.items() if name.endswith("weight")}
    flags = "--init-from", "run/latest.pt", *toy(script), "--hidden-size", 24
    assert main(script, *flags) == 2 and "another network" in capsys.readouterr().err


def test_an_onnx_file_says_how_to_build_its_input():
    onnxruntime = pytest.importorskip("onnxruntime")
    import rdpg
    from tools import export

    train("rdpg", "run", *toy("rdpg", observations="dict"), "--memory", "none")
    assert export.main(["run", "-o", "agent.onnx"]) == 0
    session = onnxruntime.InferenceSession("agent.onnx")
    a, b = json.loads(session.get_modelmeta().custom_metadata_map["observation_parts"])
    assert a == {"path": ["a"], "shape": [2, 2], "start": 0, "size": 4}
    assert b == {"path": ["b"], "shape": [], "start": 4, "size": 3, "one_hot": [3], "first": [0]}
    seen = {"observation": np.float32([[0.1, 0.2, 0.3, 0.4, 0, 0, 1]])}
    action, _ = session.run(None, seen | {"state": np.zeros((1, 2), "f")})
    expected = rdpg.load_policy("run").act({"a": np.float32([[0.1, 0.2], [0.3, 0.4]]), "b": 2})
    assert action[0] == pytest.approx(expected, abs=1e-4)
