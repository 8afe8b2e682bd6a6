"""Running statistics, so that learning does not depend on the units that a task is measured in."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.step import Step


class Normalizer(nn.Module):
    """Standardises observations and scales rewards. It changes neither until it has seen a step."""

    def __init__(self, size: int, images: Any = ()) -> None:
        super().__init__()
        self.pixels = [math.prod(shape) for shape in images]  # the observation starts with them
        self.count, self.largest_return = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.tensor(0.0))
        self.mean, self.variance = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.zeros(size))
        self.spread = nn.Buffer(torch.ones(size))
        self.limit = nn.Buffer(torch.full([size], torch.finfo().max))
        self.gamma: float | None = None  # set it to start gathering statistics
        self.running_return: Any = 0.0  # (N,) the discounted sum of each episode's rewards so far
        self.waiting: list[np.ndarray] = []

    def forward(self, observation: Tensor) -> Tensor:
        observation = observation.to(self.mean.device)
        return ((observation - self.mean) / self.spread).clamp(-self.limit, self.limit)

    def see(self, step: Step) -> None:
        if self.gamma is None:
            return
        total = self.gamma * self.running_return + step.reward
        self.running_return = total * ~step.restarted
        self.largest_return.clamp_(min=float(abs(total).max()))
        self.waiting.append(step.observation)
        if len(self.waiting) * len(total) >= min(int(self.count), 256):  # many at once is quicker
            self.update(torch.from_numpy(np.concatenate(self.waiting)).to(self.mean))
            self.waiting.clear()

    def update(self, samples: Tensor) -> None:
        """Merge a batch in. There is no lock: a race between workers adds an error that fades."""
        share = len(samples) / int(self.count.add_(len(samples)))
        delta = samples.mean(dim=0) - self.mean
        self.mean.add_(share * delta)
        self.variance.lerp_(samples.var(dim=0, correction=0) + (1 - share) * delta.square(), share)
        variance = self.variance + (1e-6 * self.mean).square() + 1e-30  # above rounding errors
        for image in variance[: sum(self.pixels)].split(self.pixels):
            image.fill_(image.mean())  # one scale for a whole image keeps its colours
        self.spread.copy_(variance.sqrt())
        self.limit[sum(self.pixels) :] = 10

    def scaled(self, rewards: np.ndarray) -> np.ndarray:
        """Rewards in units in which the largest discounted sum so far is 10."""
        return rewards * (10 / (float(self.largest_return) or 10))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}count" in state:  # an agent from before there was a normaliser has none
            super()._load_from_state_dict(state, prefix, *rest)
