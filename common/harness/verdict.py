"""Sets a run's last episodes beside its first. If they are no better, says what the logs show."""

import csv
import math
from pathlib import Path

import numpy as np

from common.spaces import Spaces

FEWEST_AT_EACH_END = 5
HELP = 'See "When it does not learn" in the manual'


def logged(path: Path, name: str, preamble: int = 0) -> np.ndarray:
    """A column's numbers."""
    with path.open(encoding="utf-8-sig") as file:
        for _ in range(preamble):
            next(file)
        return np.fromiter((row[name] for row in csv.DictReader(file) if row.get(name)), float)


def clues(folder: Path, scores: np.ndarray, spaces: Spaces) -> list[str]:
    found = []
    if not len(scores):
        found.append("no episode ended")
    elif not scores.any():
        found.append("no reward was ever seen in an episode's score")
    elif scores.min() == scores.max():
        found.append(f"every episode scored {scores[0]:.4g}")
    entropy = logged(folder / "progress.csv", "entropy")[-3:]
    collapsed = 0.05 if spaces.low is None else -1.5 * spaces.actions  # a deviation of 0.05
    if len(entropy) and entropy[-1] < collapsed:
        found.append(f"the entropy collapsed to {entropy[-1]:.2g}")
    explained = logged(folder / "progress.csv", "explained_variance")[-3:]
    if len(explained) and explained.mean() < 0.05:
        found.append(f"the critic explains nothing (explained variance {explained.mean():.2f})")
    return found


def verdict(folder: Path, episodes: int, copies: int, spaces: Spaces) -> str:
    """The run has had `episodes`, in so many `copies` of its environment."""
    try:
        scores = logged(folder / "monitor.csv", "r", preamble=1)
        found = clues(folder, scores, spaces)
    except (OSError, ValueError, StopIteration, csv.Error):
        scores = None
    if scores is None or len(scores) < episodes:
        return "the logs are not whole, so the agent is not set beside its first episodes"
    shown = f" The logs show: {'; '.join(found)}." if found else ""
    # Several from each copy, since the first to end are only the shortest.
    count = min(max(min(len(scores) // 20, 500), 20, 5 * copies), len(scores) // 2)
    if count < FEWEST_AT_EACH_END:
        return (
            f"{len(scores)} episodes are too few to show whether the agent learned.{shown} {HELP}"
        )
    first, last = scores[:count], scores[-count:]
    line = f"the last {count} episodes average {last.mean():.4g}, and the first {first.mean():.4g}"
    standard_error = math.sqrt((first.var(ddof=1) + last.var(ddof=1)) / count)
    if last.mean() - first.mean() > 2 * standard_error:
        return line
    return f"{line}. The agent is no better than it began, beyond chance.{shown} {HELP}"
