"""An agent outside Python's torch, and what `load_policy` does with the wrong observation."""

import importlib
import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FORMAT_1, ROOT, SCRIPTS, example, toy, train

from tools import export

onnxruntime = pytest.importorskip("onnxruntime")


def assert_plays_as_load_policy(script, checkpoint):
    """Three episodes in one batch, and then one alone, beside a policy for each."""
    assert export.main([str(checkpoint), "-o", "agent.onnx"]) == 0
    assert str(ROOT).encode() not in Path("agent.onnx").read_bytes()
    session, rng = onnxruntime.InferenceSession("agent.onnx"), np.random.default_rng(0)
    shapes = {given.name: given.shape[1:] for given in session.get_inputs()}
    for batch in 3, 1:
        policies = [importlib.import_module(script).load_policy(checkpoint) for _ in range(batch)]
        state = {"state": np.zeros([batch, *shapes["state"]], "f")} if "state" in shapes else {}
        for _ in range(5):
            size = [batch, *shapes["observation"]]
            seen = rng.integers(256, size=size, dtype="B") if size[2:] else rng.random(size, "f")
            names = [output.name for output in session.get_outputs()]
            found = dict(zip(names, session.run(None, {"observation": seen, **state}), strict=True))
            state = {"state": found["next_state"]} if state else {}
            for i, policy in enumerate(policies):
                if "probabilities" in found:  # then the policy samples, so give both one noise
                    policy.rng = np.random.default_rng(seed := rng.integers(2**31))
                    noise = np.random.default_rng(seed).gumbel(size=found["probabilities"].shape[1])
                    scores = np.log(found["probabilities"][i] + 1e-30)
                    expected = found["action"][i] - scores.argmax() + (scores + noise).argmax()
                    if getattr(policy.network, "action_size", 0):  # as the manual says
                        size = policy.network.action_size
                        state["state"][i, -size:] = np.eye(size)[(scores + noise).argmax()]
                else:
                    expected, policy.rng = found["action"][i], np.random.default_rng(0)
                assert policy.act(seen[i]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("script", [script for script in SCRIPTS if script != "a3c_continuous"])
def test_a_pretrained_agent_plays_the_same_in_onnxruntime(script):
    assert_plays_as_load_policy(script, ROOT / "pretrained" / f"{script}.pt")


@pytest.mark.parametrize("script", SCRIPTS[3:])
def test_an_agent_of_an_earlier_release_plays_the_same_in_onnxruntime(script):
    assert_plays_as_load_policy(script, FORMAT_1 / f"{script}.pt")


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("a3c_discrete", toy("a3c_discrete")),
        ("a2c_atari", toy("a2c_atari", observations="image")),
        ("rdpg", [*toy("rdpg", actions="matrix"), "--memory", "none"]),
        ("rdpg", toy("rdpg")),
    ],
    ids=["actions from -1", "an image", "a matrix of actions and no memory", "differences"],
)
def test_the_graph_gives_the_environments_own_actions(script, flags):
    train(script, "run", *flags)
    assert_plays_as_load_policy(script, "run/latest.pt")


def test_the_example_swings_the_pendulum_up_without_torch(monkeypatch, capsys):
    assert_plays_as_load_policy("a3c_continuous", ROOT / "pretrained" / "a3c_continuous.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    exec(example("onnxruntime"), {})
    assert float(capsys.readouterr().out.split()[-1]) > -400, "random play scores about -1200"


def test_a_missing_extra_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert export.main([str(ROOT / "pretrained" / "rdpg.pt"), "-o", "agent.onnx"]) == 2
    assert "pip install onnx" in capsys.readouterr().err and not Path("agent.onnx").exists()


@pytest.mark.parametrize("script", SCRIPTS[:3])
def test_an_atari_agent_refuses_frames_that_it_would_misread(script):
    policy = importlib.import_module(script).load_policy(ROOT / "pretrained" / f"{script}.pt")
    frames = np.full((4, 42, 42), 87, np.uint8)
    for wrong in frames / 255, frames.transpose(1, 2, 0), frames[0], frames - 99.0:
        with pytest.raises(ValueError, match=r"uint8|\(4, 42, 42\)"):
            policy.act(wrong)
    for right in frames, frames.astype(np.float64), frames.tolist(), np.zeros((4, 42, 42)):
        assert policy.act(right) in range(6)


def test_gymnasiums_own_wrappers_feed_an_agent_that_then_wins():
    exec(example("AtariPreprocessing"), names := {})
    env, checkpoint = names["env"], ROOT / "pretrained" / "ddqn_atari.pt"
    policy, total = importlib.import_module("ddqn_atari").load_policy(checkpoint, seed=0), 0
    observation, _ = env.reset(seed=0)
    for _ in range(600):
        observation, reward, *_ = env.step(policy.act(observation))
        total += reward
    assert total > 0, "random play has lost about 13 points by now"


@pytest.mark.parametrize("fault", ["a fixed batch", "a failure"])
def test_an_older_torch_that_exports_wrongly_is_named(fault, monkeypatch, capsys):
    def older_export(*args, real=torch.onnx.export, dynamic_shapes, **options):
        assert fault == "a fixed batch"
        return real(*args, **options)

    monkeypatch.setattr(torch.onnx, "export", older_export)
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.6.0+cpu"))
    assert export.main([str(ROOT / "pretrained" / "a3c_continuous.pt"), "-o", "agent.onnx"]) == 2
    assert "torch>=2.13" in capsys.readouterr().err and not Path("agent.onnx").exists()


@pytest.mark.parametrize("script", SCRIPTS[3:])
def test_a_bad_reading_does_not_outlast_its_step(script):
    assert export.main([str(ROOT / "pretrained" / f"{script}.pt"), "-o", "agent.onnx"]) == 0
    session = onnxruntime.InferenceSession("agent.onnx")
    seen, state = (np.full([2, given.shape[1]], 0.5, "f") for given in session.get_inputs())
    seen[0, 0] = np.nan
    (after,) = session.run(["next_state"], {"observation": seen, "state": state})
    assert (after[0] == 0.5).all() and np.isfinite(after).all() and (after[1] != 0.5).any()
