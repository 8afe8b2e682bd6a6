"""The statistics of Agarwal et al. 2021 (arXiv:2108.13264), for scores that come task by task."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

Scores = Sequence[np.ndarray]  # for each task, a score a run
FEWEST_SEEDS = 5  # on each task. With fewer, a bootstrap's interval is far too narrow
RESAMPLES = 10_000


def iqm(*tasks: np.ndarray, axis: int = -1) -> Any:
    """The interquartile mean: that of the middle half of all the runs."""
    return stats.trim_mean(np.concatenate(tasks, axis=axis), 0.25, axis=axis)


def interval(tasks: Scores) -> tuple[float, float] | None:
    """A 95% interval of the IQM, by resampling the runs within each task. None if they are few."""
    if min(map(len, tasks)) < FEWEST_SEEDS:
        return None
    resamples = min(RESAMPLES, max(2_000, 10**6 // sum(map(len, tasks))))
    found = stats.bootstrap(tuple(tasks), iqm, n_resamples=resamples, method="percentile", rng=0)
    return float(found.confidence_interval.low), float(found.confidence_interval.high)


def chance_to_beat(variant: Scores, baseline: Scores) -> tuple[float, float]:
    """The chance that a run beats one of the baseline's, as a mean over tasks, and its p-value.

    A tie counts half. The p-value is two-sided, from shuffling each task's runs between the two.
    """
    rng, chances, by_luck = np.random.default_rng(0), [], []
    for ours, theirs in zip(variant, baseline, strict=True):
        ranks, count = stats.rankdata(np.concatenate([ours, theirs])), len(ours)
        shuffled = rng.permuted(np.tile(ranks, (RESAMPLES, 1)), axis=1)
        wins = np.vstack([ranks, shuffled])[:, :count].sum(axis=1) - count * (count + 1) / 2
        shares = wins / (count * len(theirs))  # Mann and Whitney's U, over the number of pairs
        chances.append(shares[0])
        by_luck.append(shares)
    chance = float(np.mean(chances))
    as_far = abs(np.mean(by_luck, axis=0) - 0.5) >= abs(chance - 0.5) - 1e-9
    return chance, float(as_far.mean())
