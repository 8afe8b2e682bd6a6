"""The scale and offset of returns."""

import numpy as np
import pytest

from common.normalize import RETURN_SCALERS, ReturnScaler


def fed(rewards, terminal=None, gamma=0.9, **options):
    """A scaler that has seen (T, N) rewards."""
    scaler = ReturnScaler(gamma, **options)
    terminal = np.zeros(rewards.shape, bool) if terminal is None else terminal
    for reward, ended in zip(np.float32(rewards), terminal, strict=True):
        scaler.see(reward, ended, ended)
    return scaler


def noise(steps, seed=0):
    return np.random.default_rng(seed).normal(size=(steps, 16))


def scaled(scaler, rewards, terminal=False):
    return scaler.scaled(np.float32(rewards), np.broadcast_to(terminal, np.shape(rewards)))


def test_every_way_of_playing_loses_the_same_offset_however_soon_it_ends():
    """Subtracting a constant from each reward would instead favour ending early, or late."""
    scaler = fed(5 + noise(200), noise(200, 1) > 1.5)
    offset, factor = float(scaler.offset), 10 / float(scaler.spread)
    assert offset > 20
    for rewards in [3.0], [1.0, -2.0, 7.0], [5.0] * 30:
        discounts, last = (
            0.9 ** np.arange(len(rewards)),
            np.arange(len(rewards)) == len(rewards) - 1,
        )
        found = discounts @ scaled(scaler, rewards, last)
        assert found == pytest.approx((discounts @ rewards - offset) * factor, abs=1e-4)


def test_the_offset_is_the_value_of_a_state_where_all_are_alike():
    assert float(fed(np.full((100, 16), 2.0)).offset) == pytest.approx(2 / (1 - 0.9))
    assert float(fed(np.full((100, 16), 2.0), np.ones((100, 16), bool)).offset) == 2
    assert float(fed(np.full((100, 16), 2.0), gamma=1).offset) == 0


@pytest.mark.parametrize(("unit", "base"), [(1e4, 0), (1e-6, 0), (1, 100), (3, -100)])
def test_neither_the_unit_nor_a_constant_in_the_rewards_shows(unit, base):
    plain, other = fed(noise(400)), fed(unit * (noise(400) + base))
    rewards = np.array([-1.0, 0, 2])
    assert scaled(other, unit * (rewards + base)) == pytest.approx(scaled(plain, rewards), abs=2e-3)


@pytest.mark.parametrize("when", [0, 3, 300])
def test_an_outlier_is_forgotten_even_if_no_episode_ends(when):
    rewards = noise(700)
    plain = fed(rewards, gamma=0.99)
    rewards[when] = -1e6
    assert float(fed(rewards, gamma=0.99).spread) == pytest.approx(float(plain.spread), rel=0.5)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_the_scale_follows_a_lasting_change_in_either_direction(unit):
    changed = fed(np.concatenate([noise(300), unit * noise(1500)]))
    assert float(changed.spread) == pytest.approx(unit * float(fed(noise(1500)).spread), rel=0.2)


def test_a_rare_reward_sets_the_scale_at_once_and_for_good():
    rewards = np.zeros((3000, 16))
    rewards[100, 3] = 0.002
    for steps in 101, 3000:
        assert scaled(fed(rewards[:steps]), [0, 0.002]).tolist() == pytest.approx([0, 10], abs=0.1)


def test_ending_stays_in_proportion_once_the_agent_has_stopped_failing():
    terminal = np.zeros((2000, 16), bool)
    terminal[:100:10] = True
    scaler = fed(1 + 1e-3 * noise(2000), terminal)
    assert scaled(scaler, [1], True).item() == pytest.approx(-9, abs=0.1)


def test_under_optimism_an_output_of_0_is_a_spread_above_a_negative_value():
    scaler = fed(noise(400) - 100, optimistic=True)
    assert scaled(scaler, [-100]).item() / (1 - 0.9) == pytest.approx(-10, abs=1)
    costs = fed(np.full((100, 16), -1.0), optimistic=True)
    assert scaled(costs, [-1], True).item() == scaled(costs, [-1]).item() == pytest.approx(-1)


def test_the_offset_soon_follows_a_better_policy_but_holds_still_for_q_learning():
    found, never = [], np.zeros(256, bool)
    for name in "centred", "optimistic":
        scaler = RETURN_SCALERS[name](0.99)
        for reward in [0.5] * 64 + [1.0] * 5:
            scaler.see(np.full(256, reward), never, never)
        found.append(float(scaler.offset))
    assert found == pytest.approx([100, 50])
