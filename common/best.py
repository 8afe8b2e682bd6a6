"""Chooses the agent of best.pt: the last one, unless an earlier one is clearly better."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from torch import nn

from common.networks import copy_of

TRIAL_EPISODES = 20  # at least, and over at least a twentieth of the steps so far


def noise_of(scores: Sequence[float]) -> float:
    """Their standard deviation, from successive differences so that a trend adds little."""
    return math.sqrt(np.square(np.diff(scores)).sum() / (2 * max(len(scores) - 1, 1)))


def at_most(scores: Sequence[float]) -> float:
    """What their agent may really score: two standard errors over their mean."""
    return fmean(scores) + 2 * noise_of(scores) / len(scores) ** 0.5 if scores else math.inf


class BestAgent:
    """Keeps a copy of the agent on trial, and scores it by the training episodes that follow.

    An agent is a dict of `model`, `step`, `score`, and the `training_episodes` that gave it.
    """

    def __init__(self, model: nn.Module, step: int, peak: dict[str, Any]) -> None:
        self.model, self.peak = model, peak
        self.trial: dict[str, Any] = {"model": copy_of(model), "step": step}
        self.scores: list[float] = []
        self.last_trial = math.inf  # at most. A long one can show a fall that 20 episodes cannot
        # The largest of any trial. A lucky trial shows little, since it has missed the rare losses.
        self.noise = peak.get("noise", 0.0)

    def at_least(self, agent: dict[str, Any]) -> float:
        """What the agent scores beyond doubt: three standard errors under its score."""
        return float(agent["score"] - 3 * self.noise / agent["training_episodes"] ** 0.5)

    def see(self, step: int, scores: Sequence[float]) -> None:
        self.scores += scores
        if len(self.scores) >= TRIAL_EPISODES and step >= 1.05 * self.trial["step"]:
            self.noise = max(self.noise, noise_of(self.scores))
            self.trial |= {"score": fmean(self.scores), "training_episodes": len(self.scores)}
            if not self.peak or self.at_least(self.trial) >= self.at_least(self.peak):
                self.peak = self.trial
            self.last_trial = at_most(self.scores)
            self.trial, self.scores = {"model": copy_of(self.model), "step": step}, []

    def choose(self, step: int, recent: Sequence[float]) -> dict[str, Any]:
        score, episodes = fmean(recent or [-math.inf]), max(len(recent), 1)
        if self.peak and self.at_least(self.peak) > min(at_most(recent), self.last_trial):
            return self.peak
        return {"model": self.model, "step": step, "score": score, "training_episodes": episodes}
