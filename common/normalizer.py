"""What rescales observations and rewards. It lives inside a network, and so is saved and shared."""

import argparse
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.returns import RETURN_SCALERS
from common.spaces import Spaces
from common.step import Step


class RunningMoments(nn.Module):
    """The mean and variance of all samples so far."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.tensor(0))
        self.mean, self.variance = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(shape))

    def update(self, samples: Tensor) -> None:  # (samples, *shape)
        """Merge a batch in. There is no lock: a race between workers adds an error that fades."""
        share = len(samples) / int(self.count.add_(len(samples)))
        mean = samples.mean(dim=0)
        delta, variance = mean - self.mean, (samples - mean).square_().mean(dim=0)  # .var is slow
        self.mean.add_(share * delta)
        self.variance.lerp_(variance + (1 - share) * delta.square(), share)


class Normalizer(RunningMoments):
    """Standardises observations and scales rewards. It changes neither until it has seen a step."""

    def __init__(self, spaces: Spaces, args: argparse.Namespace) -> None:
        (size,) = spaces.observation
        super().__init__(size)
        self.floor = args.variance_floor
        self.pixels = [*map(math.prod, spaces.images)]  # the observation starts with them
        self.spread = nn.Buffer(torch.ones(size))
        self.limit = nn.Buffer(torch.full([size], torch.finfo().max))
        self.returns = RETURN_SCALERS[args.return_scaling](args.gamma)
        self.enabled, self.limits_images = args.normalize, args.whole_images
        self.waiting: list[np.ndarray] = []
        self.is_held = False

    def start(self, envs: Any, seed: int) -> None:
        """Nothing is measured before training."""

    def forward(self, observation: Tensor) -> Tensor:
        copy = observation.to(self.mean, copy=True)  # one, since a batch of images is large
        return copy.sub_(self.mean).div_(self.spread).clamp_(-self.limit, self.limit)

    def see(self, step: Step) -> None:
        if not self.enabled:
            return
        self.returns.see(step.reward, step.terminal, step.restarted)
        self.waiting.append(step.observation)
        self.catch_up()

    @contextmanager
    def held(self, observation: np.ndarray) -> Iterator[None]:
        """Within this the statistics stand still. If there are none, `observation` starts them."""
        if self.enabled and not self.count:
            self.update(torch.from_numpy(observation))
        self.is_held = True
        try:
            yield
        finally:
            self.is_held = False
        self.catch_up()

    def catch_up(self) -> None:
        enough = min(max(int(self.count), 1), 256)  # many at once is quicker
        seen = len(self.waiting) * len(self.waiting[0]) if self.waiting else 0
        if seen >= enough and not self.is_held:
            self.update(torch.from_numpy(np.concatenate(self.waiting)))
            self.waiting.clear()

    def update(self, samples: Tensor) -> None:
        super().update(samples.to(self.mean))
        variance = self.variance + (1e-6 * self.mean).square() + self.floor  # above rounding errors
        images = slice(sum(self.pixels))
        parts = variance[images].split(self.pixels), self.limit[images].split(self.pixels)
        for image, limit in zip(*parts, strict=True):
            image.fill_(image.mean())  # one scale for a whole image keeps its colours
            if self.limits_images:  # to the size of one pixel that has all the variance to itself
                limit.fill_(max(len(image) ** 0.5, 10))
        self.spread.copy_(variance.sqrt())
        self.limit[images.stop :] = 10

    def scaled(self, rewards: Any, terminal: Any) -> Any:
        return self.returns.scaled(rewards, terminal)


class AtariNormalizer(nn.Module):
    """The same methods for Atari: (frames - background) / scale, and rewards clipped to -1..1."""

    def __init__(self, size: int, scale: float, subtract_background: bool = False) -> None:
        super().__init__()
        self.scale, self.subtract_background = scale, subtract_background
        self.mean_frame = nn.Buffer(torch.zeros(size, size))

    def start(self, envs: Any, seed: int) -> None:
        if self.subtract_background:
            self.mean_frame.copy_(torch.from_numpy(envs.mean_frame(seed)))

    def forward(self, frames: Tensor) -> Tensor:  # (N, stack, H, W) uint8
        layout = torch.channels_last  # subtraction is quick only if both have one memory layout
        frames = frames.to(self.mean_frame.device, memory_format=layout)
        background = self.mean_frame.expand_as(frames[:1]).contiguous(memory_format=layout)
        return (frames - background).div_(self.scale)

    def see(self, step: Step) -> None:
        """Nothing is learned from play."""

    def held(self, observation: np.ndarray) -> AbstractContextManager[None]:
        return nullcontext()

    def scaled(self, rewards: Any, terminal: Any) -> Any:
        return rewards.clip(-1, 1)


# What rescales an observation, the layers that follow, and the number of features that they give.
Encoder = tuple[Normalizer | AtariNormalizer, nn.Module, int]
