"""The statistics, on values worked out by hand and on experiments that do not differ."""

import numpy as np
import pytest

from tools.plotting.comparison import chance_to_beat, interval, iqm, least_p_value


def test_the_iqm_drops_a_quarter_of_all_the_runs_at_each_end():
    assert iqm(np.array([-99.0, 1, 2, 3]), np.array([0, 7, 8, 999])) == (1 + 2 + 3 + 7) / 4


def test_runs_are_resampled_within_their_task():
    assert interval([np.zeros(6), np.ones(6)]) == (0.5, 0.5)
    assert interval([np.zeros(6), np.ones(4)]) is None


def test_the_interval_of_a_large_sample_is_that_of_the_normal_theory():
    sample = np.random.default_rng(0).normal(size=400)
    low, high = interval([sample])
    assert high - low == pytest.approx(2 * 1.96 * (1.195 / 400) ** 0.5, rel=0.15)


def test_the_chance_to_beat_counts_pairs_within_each_task_and_a_tie_as_half():
    variant, baseline = [np.array([1, 3]), np.array([9])], [np.array([1, 2]), np.array([0, 10, 11])]
    assert chance_to_beat(variant, baseline)[0] == pytest.approx((2.5 / 4 + 1 / 3) / 2)


def test_five_runs_above_five_others_happen_by_luck_twice_in_252():
    _, p_value = chance_to_beat([np.arange(5) + 9], [np.arange(5)])
    assert p_value == pytest.approx(2 / 252)


def test_two_samples_of_one_experiment_are_seldom_called_different():
    samples = np.random.default_rng(0).exponential(size=(200, 2, 2, 5))  # pair, side, task, seed
    called = [chance_to_beat(*map(list, pair))[1] < 0.05 for pair in samples]
    assert np.mean(called) <= 0.07


def test_the_order_of_the_runs_does_not_move_the_p_value():
    rng = np.random.default_rng(0)
    ours, theirs = rng.normal(size=(2, 2, 6))
    found = {chance_to_beat(rng.permuted(ours, axis=1), theirs) for _ in range(10)}
    assert len(found) == 1


def test_three_seeds_can_give_no_verdict_and_five_can():
    three, five = (least_p_value([np.zeros(n)], [np.zeros(n)]) for n in (3, 5))
    assert (three, five) == pytest.approx((0.1, 2 / 252))
