"""Learning does not depend on a reward's unit or offset, or on where and how dim a cue is."""

import json

import pytest
import torch
from gymnasium.spaces import Box
from helpers import SCRIPTS, main, scores, settings
from hypothesis import example, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from toy_envs import Showing

from common.encoder import Convolutions
from common.envs import DiscreteBatch
from common.normalize import Normalizer
from common.spaces import Spaces


def task(name, **kwargs):
    return "--env", f"quizzes:{name}-v0", "--env-kwargs", json.dumps(kwargs)


def score_after(script, steps, env, capsys, *flags, play_on=None):
    one = ["--processes", 1] * script.startswith("a3c")
    assert main(script, *env, "--total-steps", steps, "--run-dir", "run", *one, *flags) == 0
    return scores(script, "run", capsys, *(play_on or env))["mean"]


@pytest.mark.parametrize(("base", "unit"), [(50, 1e3), (-50, 1e-3)])
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_reward_is_learned_from_in_any_unit_and_under_any_constant(script, base, unit, capsys):
    steps, *flags = {
        "ddqn_atari": [8000, "--eps-decay-over", 2000],
        "a3c_continuous": [30_000, "--no-anneal-lr"],
        "rdpg": [1200, "--warmup", 300, "--memory", "none"],
    }.get(script, [8000])
    env = task("Copy", continuous=script in SCRIPTS[3:], base=base, unit=unit)
    assert score_after(script, steps, env, capsys, *flags) / unit - 10 * base > 9, "chance is 5"


def test_one_outlying_reward_does_not_stop_learning(capsys):
    env = task("Pole", outlier=-1e4)
    assert score_after("a2c_atari", 30_000, env, capsys, play_on=task("Pole")) > 80, (
        "random play has 22"
    )


@pytest.mark.parametrize(("side", "row"), [(50, 49), (101, 100)])
def test_a_dim_pixel_in_the_last_row_is_learned_from(side, row, capsys):
    assert score_after("a2c_atari", 10_000, task("Glimmer", side=side, row=row), capsys) > 9


@hypothesis_settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(height=st.integers(3, 300), width=st.integers(3, 300))
@example(50, 50)
@example(96, 11)
@example(97, 193)
def test_every_pixel_of_any_image_reaches_the_features(height, width):
    args = settings("a2c_atari", "--env", "toy", "--image-layout", "channels-last")
    spaces = DiscreteBatch(args, 1, lambda: Showing(Box(0, 1, (height, width, 1)))).spaces
    convolutions = Convolutions(spaces, args)
    for weight in convolutions.parameters():
        weight.data.fill_(0.1)  # so that no ReLU is off
    image = torch.ones(1, height * width, requires_grad=True)
    convolutions(spaces.images_first(image)).sum().backward()
    assert image.grad.all()


def test_the_first_lit_pixel_after_black_frames_is_of_a_size_that_a_network_can_take():
    normalizer = Normalizer(Spaces([900], 2, images=[[30, 30, 1]]), settings("a2c_atari"))
    normalizer.update(torch.zeros(50, 900))
    assert normalizer(torch.eye(900)[:1] * 255).max() == 30
