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

    A tie counts half. The p-value is two-sided: Mann and Whitney's exact test on each task, joined
    by Fisher's method.
    """
    pairs = list(zip(variant, baseline, strict=True))
    chance = np.mean([np.sign(ours[:, None] - theirs).mean() for ours, theirs in pairs]) / 2 + 0.5
    side = "greater" if chance > 0.5 else "less"
    p_values = [
        stats.mannwhitneyu(*pair, alternative=side, method="exact").pvalue for pair in pairs
    ]
    return float(chance), min(2 * float(stats.combine_pvalues(p_values).pvalue), 1.0)


def least_p_value(variant: Scores, baseline: Scores) -> float:
    """What so many seeds give if every run beats all of the baseline's."""
    return chance_to_beat([*map(np.ones_like, variant)], [*map(np.zeros_like, baseline)])[1]
