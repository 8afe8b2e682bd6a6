"""With no flags a task gets the right agent, or a refusal that names the cause."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DISCRETE, SCRIPTS, main, scores, settings, tiny, train
from pitfalls import Signs

from common.encoder import ActionScores
from common.networks import layout_on
from common.normalize import Normalizer, ReturnScaler
from common.spaces import Spaces


def task(name, **kwargs):
    return "--env", f"pitfalls:{name}-v0", "--env-kwargs", json.dumps(kwargs)


def score_after(script, steps, env, capsys, play_on=None):
    assert main(script, *env, "--total-steps", steps, "--run-dir", "run") == 0
    return scores(script, "run", capsys, *(play_on or env), "--eval-episodes", 100)["mean"]


def test_double_dqn_leaves_a_bet_whose_loss_is_rare(capsys):
    assert score_after("ddqn_atari", 50_000, task("Gamble"), capsys) > -3, "betting scores -20"


def test_rdpg_leaves_it_too(capsys):
    """Without weight decay its critic memorises each loss, and takes a new bet to be safe."""
    assert score_after("rdpg", 9_000, task("Gamble", continuous=True), capsys) > -3


@pytest.mark.parametrize(
    ("script", "glitch"),
    [
        ("a2c_atari", {"reading": 1e6}),
        ("a2c_atari", {"reward": -1e30}),
        ("ddqn_atari", {"reading": 9999, "reward": -1e30}),
    ],
    ids=str,
)
def test_one_wild_number_does_not_stop_learning(script, glitch, capsys):
    assert score_after(script, 22_000, task("Glitch", **glitch), capsys, task("Signs")) > 19


@pytest.mark.parametrize("at", [0, 100, 255, 256, 300, 600, 5000])
@pytest.mark.parametrize("batch", [1, 16, 160])
def test_a_wild_reading_at_any_time_leaves_the_spread_near_the_truth(at, batch):
    normalizer, readings = Normalizer(Spaces([2], 2), settings("rdpg")), torch.randn(6400, 2)
    readings[at, 0] = 1e30
    for some in readings.split(batch):
        normalizer.update(some)
    assert normalizer.spread.tolist() == pytest.approx([1, 1], abs=0.3)


@pytest.mark.parametrize("before", [0, 1e-3])
def test_a_reading_that_really_grows_is_followed(before):
    normalizer = Normalizer(Spaces([1], 2), settings("rdpg"))
    for scale in [before] * 100 + [100] * 100:
        normalizer.update(scale * torch.randn(256, 1))
    assert normalizer.spread.item() == pytest.approx(71, rel=0.1)


def test_a_large_loss_counts_in_full_once_it_has_recurred():
    scaler, no, found = ReturnScaler(0.0), np.zeros(256, bool), []
    for stretch in range(90):
        rewards = np.resize(np.float32([1, -1]), 256)
        rewards[0] = -500 if stretch % 30 == 20 else 1
        scaler.see(rewards, no, no)
        found.append(scaler.scaled(np.float32([-500]), no[:1]).item())
    assert [found[25], found[55], found[85]] == pytest.approx([-20, -20, -5000])


def test_a_tables_columns_each_get_their_own_scale(capsys):
    assert score_after("a2c_atari", 60_000, task("Ledger"), capsys) > 18


def test_double_dqn_finds_the_best_pair_where_a_sum_over_the_parts_misses_it(capsys):
    assert score_after("ddqn_atari", 25_000, task("Together"), capsys) > 10.5


def test_one_part_with_many_values_needs_no_matrix():
    layer = ActionScores(Spaces([1], 16_384, nvec=[16_384]))
    scores = torch.randn(2, 16_384)
    assert torch.equal(layer(scores, None), scores) and not list(layer.buffers())


@pytest.mark.parametrize(
    ("script", "flags", "words"),
    [
        ("a2c_atari", task("Faint"), "uint8"),
        ("ddqn_atari", task("Faint", in_dict=True), "uint8"),
        ("a3c_discrete", task("Square"), "tuple"),
        ("ddqn_atari", task("Huge"), "250,000"),
        ("a3c_continuous", task("Wrapped", wrapper="ClipAction"), "ClipAction"),
        ("rdpg", task("Wrapped", wrapper="NormalizeObservation"), "NormalizeObservation"),
        ("rdpg", task("Wrapped", wrapper="NormalizeReward"), "NormalizeReward"),
        ("rdpg", [*task("Wrapped", wrapper="OrderEnforcing"), "--max-episode-steps", 400], "200"),
    ],
)
def test_what_would_be_misread_is_refused(script, flags, words, capsys):
    assert main(script, *flags, "--total-steps", 10) == 2
    assert words in capsys.readouterr().err and not Path("runs").exists()


def test_a_mask_that_is_a_tuple_is_never_ambiguous():
    assert train("a2c_atari", "run", *task("Square", as_tuple=True))["spaces"]["mask"] == 4


@pytest.mark.parametrize("keys", [["time", "sign"], ["sign", "turn"]])
@pytest.mark.parametrize("flag", ["--eval", "--init-from"])
def test_a_dict_with_other_keys_or_another_order_is_refused(flag, keys, capsys):
    train("a2c_atari", "run", *task("Named"))
    assert main("a2c_atari", flag, "run", *task("Named")) == 0
    assert main("a2c_atari", flag, "run", *task("Named", keys=keys)) == 2
    assert str(keys[:1]) in capsys.readouterr().err


@pytest.mark.parametrize("script", SCRIPTS[2:])
def test_a_nan_reading_raises_and_leaves_the_memory_as_it_was(script):
    train(script, "run", *task("Signs", continuous=script not in DISCRETE))
    module = importlib.import_module(script)
    upset, calm = (module.load_policy("run", deterministic=True) for _ in range(2))
    outputs = []
    for policy in upset, calm:
        policy.network.register_forward_hook(lambda _, __, y: outputs.append(y[0].tolist()))
        policy.act([1, 0])
        for bad in [np.nan, 1e39] * (policy is upset):
            with pytest.raises(ValueError, match="NaN or infinity"):
                policy.act([bad, 0])
        policy.act([-1, 0.1])
    assert outputs[:2] == outputs[2:]


def test_two_slips_of_the_pen_are_named():
    module, args = importlib.import_module("a2c_atari"), settings("a2c_atari", *tiny("a2c_atari"))
    with pytest.raises(ValueError, match="lambda"):
        module.train(args, make_env=Signs())
    with pytest.raises(ValueError, match="observation, info"):
        module.load_policy(module.train(args, Signs)).act(Signs().reset())


def test_a_negative_number_may_have_an_exponent():
    assert settings("rdpg", "--target-return", "-1e2").target_return == -100


def test_only_mps_goes_without_channels_last():
    asks = [layout_on(device) == torch.channels_last for device in ("cpu", "cuda", "auto", "mps")]
    assert asks == [True, True, True, False]
