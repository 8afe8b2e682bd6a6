"""Chooses the agent of best.pt: by evaluation, or at no cost by the episodes of training."""

import math
from collections.abc import Sequence
from statistics import fmean, pstdev, pvariance
from typing import Any, NamedTuple

from torch import nn

from common.probe import copy_of

FEWEST_EPISODES = 10  # behind a score, and so in each half of a trial
SHORTEST_TRIAL = 0.02  # of the steps so far, so that a long run does not go by a few lucky episodes
LUCK = 3  # standard errors. The highest of many noisy scores is about so far above the truth


class Candidate(NamedTuple):
    score: float
    step: int
    training_episodes: int  # that gave the score; 0 if an evaluation did
    network: Any = None  # None once it is in best.pt

    @property
    def is_provisional(self) -> bool:
        return 0 < self.training_episodes < FEWEST_EPISODES

    def __str__(self) -> str:
        if self.score == -math.inf:
            return f"step {self.step}, with no score, since no episode has ended"
        source = f"{self.training_episodes} training episodes"
        source = source if self.training_episodes else "an evaluation"
        return f"step {self.step}, with a score of {self.score:.4g} in {source}"


class BestAgent:
    """Holds a copy of the agent on trial, and scores it by the training episodes that follow."""

    def __init__(self) -> None:
        self.best = Candidate(-math.inf, 0, 1)
        self.allowance = 0.0  # by which a later agent may score less than the best, and still win
        self.trial: tuple[int, nn.Module] | None = None
        self.scores: list[float] = []
        self.trusts_evaluation = False  # so that once one has chosen, training episodes cannot

    def see(self, step: int, scores: Sequence[float], network: nn.Module) -> None:
        self.scores += scores
        if self.trial:
            (began, copied), half = self.trial, len(self.scores) // 2
            if half < FEWEST_EPISODES or step < began * (1 + SHORTEST_TRIAL):
                return
            # By the worse half: the copy earns nothing from a rise after it, and pays for a fall.
            halves = self.scores[:half], self.scores[half:]
            worse, variance = min(halves, key=fmean), fmean(map(pvariance, halves))
            luck = LUCK * math.sqrt(variance / half)
            self.offer(Candidate(fmean(worse), began, len(worse), copied), luck)
        self.trial, self.scores = (step, copy_of(network)), []

    def finish(self, step: int, recent: Sequence[float], network: nn.Module) -> None:
        """No episode vouches for the last weights, so those before them must be clearly better."""
        later_half = self.scores[len(self.scores) // 2 :]
        scores = max(later_half, list(recent)[-FEWEST_EPISODES:], key=len) or [-math.inf]
        score, doubt = fmean(scores), 2 * pstdev(scores) / len(scores) ** 0.5 if recent else 0
        if score - doubt > self.best.score or self.best.is_provisional:
            self.offer(Candidate(score, step, len(scores), network))

    def offer(self, candidate: Candidate, luck: float = 0.0) -> None:
        """The later agent has trained longer, so it wins unless an earlier was clearly better."""
        if self.trusts_evaluation and not self.best.training_episodes:
            return
        bar = -math.inf if self.best.is_provisional else self.best.score - self.allowance
        if candidate.score >= bar:
            self.best, self.allowance = candidate, min(luck, candidate.score - bar)

    def evaluated(self, step: int, score: float, network: nn.Module) -> None:
        if (
            score > self.best.score
            or (self.trusts_evaluation and self.best.training_episodes)
            or self.best.is_provisional
        ):
            self.best, self.allowance = Candidate(score, step, 0, network), 0.0
