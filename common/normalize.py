"""Running normalisation of observations and rewards. It lives in the network, and so is saved."""

import argparse
import functools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.envs import Step
from common.networks import layout_on
from common.spaces import Spaces
from common.utils import UsageError

STRETCH = 256  # steps, over all of a process's environments, that are summed up as one
PROVISIONAL = 256  # observations, after which their statistics start afresh
WINDOW = 64  # stretches that are remembered


class RunningMoments(nn.Module):
    """The mean and variance of all samples so far."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.tensor(0))
        self.mean, self.variance = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(shape))

    def update(self, samples: Tensor, forgotten: int = 0) -> None:  # (samples, *shape)
        """Merge a batch in. There is no lock: a race between workers adds an error that fades."""
        earlier = int(self.count.add_(len(samples))) - len(samples)
        if earlier >= forgotten > 0:  # the first batches past that count replace all before them
            earlier = max(earlier - forgotten - len(samples), 0)
        share = len(samples) / (earlier + len(samples))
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
        self.is_held, self.clips_outliers = False, args.clips_outliers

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
        yield
        self.is_held = False
        self.catch_up()

    def catch_up(self) -> None:
        enough = min(max(int(self.count), 1), 256)  # many at once is quicker
        seen = len(self.waiting) * len(self.waiting[0]) if self.waiting else 0
        if seen >= enough and not self.is_held:
            self.update(torch.from_numpy(np.concatenate(self.waiting)))
            self.waiting.clear()

    def update(self, samples: Tensor, forgotten: int = PROVISIONAL) -> None:
        """One wild reading must not stay in the variance. It is clipped, or if early forgotten."""
        samples = samples.to(self.mean)
        if self.clips_outliers:
            has_varied = (self.variance > (1e-6 * self.mean).square()) & (self.count >= forgotten)
            reach = torch.where(has_varied, 3 * self.limit * self.spread, 1e15)
            samples = samples.clamp(self.mean - reach, self.mean + reach)
        super().update(samples, forgotten * self.clips_outliers)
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
    """A Normalizer for Atari: (frames - background) / scale, and rewards clipped to -1..1."""

    def __init__(self, spaces: Spaces, scale: float, subtract_background: bool = False) -> None:
        super().__init__()
        if not spaces.atari:
            raise UsageError("this --network is for Atari's frames. Use --network dense")
        self.scale, self.subtract_background = scale, subtract_background
        self.mean_frame = nn.Buffer(torch.zeros(spaces.observation[1:]))

    def start(self, envs: Any, seed: int) -> None:
        if self.subtract_background:
            self.mean_frame.copy_(torch.from_numpy(envs.mean_frame(seed)))

    def forward(self, frames: Tensor) -> Tensor:  # (N, stack, H, W) uint8
        layout = layout_on(self.mean_frame.device.type)  # subtraction is quick only if both have it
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


class ReturnScaler(nn.Module):
    """Rewrites rewards so that a network learns (V - offset) * reach / spread in place of V.

    `offset` is the constant that best fits V. Unlike subtracting a constant from each reward, this
    leaves the best policy as it was, since a terminal step gives the whole offset back. `spread` is
    how far discounted sums of such rewards reach. Both are quantiles over recent stretches of play,
    so an outlier does not move them, and they follow the task in both directions.
    """

    def __init__(
        self, gamma: float, reach: float = 10.0, optimistic: bool = False, offset_window: int = 8
    ) -> None:
        """An offset that lags leaves a large constant to learn, which swamps an actor's layers."""
        super().__init__()
        self.gamma, self.reach, self.optimistic = gamma, reach, optimistic
        self.stretches, self.terminates = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.tensor(False))
        self.offsets = nn.Buffer(torch.zeros(offset_window))
        self.peaks = nn.Buffer(torch.zeros(WINDOW))
        self.records = nn.Buffer(torch.zeros(3))  # the largest rewards so far, one a stretch
        self.offset, self.spread = nn.Buffer(torch.tensor(0.0)), nn.Buffer(torch.tensor(0.0))
        self.running_return: Any = 0.0  # (N,) the discounted sum of each episode's rewards so far
        self.last_largest = 0.0  # of the last stretch's rewards
        self.waiting: list[tuple[np.ndarray, ...]] = []

    def see(self, reward: np.ndarray, terminal: np.ndarray, restarted: np.ndarray) -> None:
        """Take one step of N environments."""
        self.waiting.append((reward, terminal, restarted))
        wanted = min(2 ** min(int(self.stretches), 30), STRETCH)  # the first ones are short
        first_reward = not (float(self.spread) or float(self.offset)) and reward.any()
        if first_reward or len(self.waiting) * len(reward) >= wanted:
            self.add_stretch(*map(np.array, zip(*self.waiting, strict=True)))
            self.waiting.clear()

    def add_stretch(self, rewards: np.ndarray, terminal: np.ndarray, restarted: np.ndarray) -> None:
        slot, filled = int(self.stretches) % WINDOW, int(self.stretches.add_(1))
        rewards = rewards.astype(float)
        # If V were the same everywhere, its TD errors would sum to 0 at this value.
        lost = self.share_lost(terminal).sum()
        self.offsets[slot % len(self.offsets)] = rewards.sum() / lost if lost else 0.0
        self.offset.copy_(self.offsets[:filled].median())

        offset, peak = float(self.offset), 0.0
        centred = rewards - offset * self.share_lost(terminal)
        if (largest := abs(centred).max()) < self.last_largest / 10:
            self.running_return = 0.0  # or an outlier would linger in it for many stretches
        self.last_largest = largest
        self.records.copy_(torch.cat([self.records, self.records.new([largest])]).topk(3).values)
        for reward, ended in zip(centred, restarted, strict=True):
            total = self.gamma * self.running_return + reward
            peak, self.running_return = max(peak, abs(total).max()), total * ~ended
        self.peaks[slot] = peak if peak > 1e-5 * abs(offset) else 0  # above rounding errors
        if len(peaks := self.peaks[self.peaks > 0].cpu()):
            self.spread.copy_(peaks.quantile(0.9, interpolation="lower"))
        if self.terminates.logical_or_(torch.tensor(bool(terminal.any()))):
            self.spread.clamp_(min=abs(offset))  # what ending costs, however seldom it happens now

    def share_lost(self, terminal: Any) -> Any:
        """How much of V a step's discount takes away."""
        return 1 - self.gamma * ~terminal

    def scaled(self, rewards: Any, terminal: Any) -> Any:
        """Arrays or tensors of one shape. Nothing changes until a step has been seen."""
        offset = float(self.offset)
        spread = float(self.spread) or abs(offset) or self.reach
        if self.optimistic and offset < 0:  # an output of 0 then looks better than what is known
            offset = min(offset + spread, 0)
        # A loss that recurs counts in full, however rare. One that does not is taken for a glitch.
        most = min(max(2 * float(self.records[-1]), 2 * spread), 1e6 * spread)
        result = (rewards - offset * self.share_lost(terminal)).clip(-most, most)
        result = result * (self.reach / spread)
        return result.astype(np.float32) if isinstance(result, np.ndarray) else result


# By the setting `return_scaling`. migrate.py adds those that older runs were trained with.
RETURN_SCALERS: dict[str, Any] = {
    "centred": ReturnScaler,
    # Q-learning explores by optimism, and its greedy actions are upset by an offset that jumps.
    "optimistic": functools.partial(ReturnScaler, optimistic=True, offset_window=WINDOW),
    "narrow": functools.partial(ReturnScaler, reach=2.0),  # continuous A3C's
}
