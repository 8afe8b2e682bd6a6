"""The suite's bookkeeping, and its tasks' stated scores."""

import gymnasium as gym
import numpy as np
import pytest
from forked import python
from helpers import ROOT, rows, scores

from benchmarks import suite, tasks  # noqa: F401


def test_a_run_is_scored_by_its_best_agent_and_is_not_repeated(monkeypatch, capsys):
    calls = []

    def call(script, *flags):
        calls.append(flags)
        if "Nowhere-v0" in flags:
            raise ChildProcessError
        return python(ROOT / f"{script}.py", *flags).out

    monkeypatch.setattr(suite, "call", call)
    pole = suite.Task("CartPole-v1", 475, {"a2c_atari": 256}, episodes=3)
    two = {"Gone": pole._replace(env="Nowhere-v0"), "Pole": pole}
    for _ in range(2):
        assert suite.main(["--seeds", "7", "--keep", "kept", "--csv", "suite.csv"], two) == 1
    assert sum("CartPole-v1" in flags for flags in calls) == 2  # to train, and to evaluate
    (row,), table = rows("suite.csv"), capsys.readouterr().out
    assert "**failed**" in table and f"**{float(row['score']):g}**" in table
    (folder,) = suite.Path("kept").iterdir()
    played = scores("a2c_atari", folder / "best.pt", capsys, "--eval-episodes", 3)
    assert float(row["score"]) == pytest.approx(played["mean"], rel=1e-3) and row["seed"] == "7"


def at_random(env, observation, info):
    mask = {"mask": info["action_mask"].astype("b")} if "action_mask" in info else {}
    return env.action_space.sample(**mask)


def base_stock(env, observation, info):
    return np.clip([4, 8, 12] - observation.reshape(3, 3).sum(axis=0), 0, 5)


def by_the_colour_at_the_gate(env, frame, info):
    return int((frame[:, 88:, 0] == 200).any())


@pytest.mark.parametrize(
    ("name", "policy", "expected", "within"),
    [
        ("Dispatch", at_random, -130, 25),
        ("Reactor", at_random, -110, 25),
        ("Inventory", base_stock, 245, 8),
        ("Belt", by_the_colour_at_the_gate, 20, 0),
    ],
)
def test_a_task_scores_as_it_says(name, policy, expected, within):
    env, total = gym.make(f"{name}-v0", disable_env_checker=True), 0.0
    env.action_space.seed(0)
    for seed in range(50):
        (observation, info), over = env.reset(seed=seed), False
        while not over:
            observation, reward, _, over, info = env.step(policy(env, observation, info))
            total += reward
    assert total / 50 == pytest.approx(expected, abs=within)
