"""`--env-kwargs` on Atari, on the real emulator."""

import json
from argparse import Namespace

import numpy as np
import pytest
from helpers import DISCRETE, load, main, scores, tiny, train

from common.atari import AtariBatch


def games(env, copies, env_kwargs, limit=None):
    return AtariBatch(
        Namespace(env=env, env_kwargs=env_kwargs, max_episode_steps=limit), copies, 42
    )


def frames_of(game, steps=30, **env_kwargs):
    batch = games(game, 1, env_kwargs=env_kwargs)
    batch.reset(0)
    return np.stack([batch.step(np.zeros(1, int)).observation[0, -1] for _ in range(steps)])


def test_a_mode_and_a_difficulty_reach_the_game():
    plain = frames_of("Freeway", mode=0)
    assert np.array_equal(plain, frames_of("Freeway", mode=0))
    assert not np.array_equal(plain, frames_of("Freeway", mode=3))
    paddles = [frames_of("Breakout", 1, difficulty=d)[0, 37:39, 3:-3].sum() for d in (0, 1)]
    assert paddles[1] < paddles[0]


def test_with_a_mode_lives_restarts_and_time_limits_are_as_without():
    batch = games("Breakout", 2, env_kwargs={"mode": 0})
    first, steps = batch.reset(0), []
    assert not first[:, :3].any() and first[:, 3].any()
    while not (steps and steps[-1].restarted[0]):
        steps.append(batch.step(np.zeros(2, int)))
        assert len(steps) < 2_000
    assert sum(step.terminal[0] for step in steps) == 5 and not steps[-1].observation[0, :3].any()
    batch = games("Breakout", 2, limit=5, env_kwargs={"mode": 0})
    batch.reset(0)
    *_, cut, after = (batch.step(np.zeros(2, int)) for _ in range(6))
    assert cut.truncated.all() and cut.final_observation[:, 0].any() and not after.terminal.any()


@pytest.mark.parametrize("kwargs", [{}, {"mode": 0}])
def test_the_full_action_space(kwargs):
    batch = games("Breakout", 1, env_kwargs={"full_action_space": True, **kwargs})
    assert batch.spaces.actions == 18 and batch.fire == 1


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        ({"mode": 99}, "mode"),
        ({"difficulty": "1"}, "cannot make"),
        ({"frameskip": 1}, "takes mode, difficulty"),
        ({"obs_type": "ram", "mode": 99}, "mode"),
    ],
)
def test_other_arguments_are_refused(kwargs, words, capsys):
    assert main("a2c_atari", *tiny("a2c_atari", "--env-kwargs", json.dumps(kwargs))) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("script", DISCRETE)
def test_the_ram_is_a_task_like_any_other(script, capsys):
    saved = train(script, "run", "--env", "Pong", "--env-kwargs", '{"obs_type": "ram"}')
    assert saved["spaces"]["observation"] == [128] and saved["config"]["preset"] == "general"
    assert scores(script, "run", capsys, "--eval-episodes", 1)["episodes"] == 1


def test_an_agent_is_played_and_filmed_in_the_mode_that_it_learned(capsys, monkeypatch):
    monkeypatch.setattr(AtariBatch, "mean_frame", lambda *_: np.zeros((42, 42), "f"))
    train("a2c_atari", "run", "--env-kwargs", '{"mode": 1}', "--num-envs", 2)
    capsys.readouterr()
    assert main("a2c_atari", "--eval", "run", "--eval-episodes", 1, "--video", "a.gif") == 0
    assert "{'mode': 1}" in capsys.readouterr().err and load("run")["step"] == 96
