"""Puts returns on one scale, whatever the unit, the offset and the outliers of a task's rewards."""

import functools
from typing import Any

import numpy as np
import torch
from torch import nn

STRETCH = 256  # steps, over all of a process's environments, that are summed up as one
WINDOW = 64  # stretches that are remembered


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
        result = (rewards - offset * self.share_lost(terminal)) * (self.reach / spread)
        return result.astype(np.float32) if isinstance(result, np.ndarray) else result


# By the setting `return_scaling`. The harness adds those that older runs were trained with.
RETURN_SCALERS: dict[str, Any] = {
    "centred": ReturnScaler,
    # Q-learning explores by optimism, and its greedy actions are upset by an offset that jumps.
    "optimistic": functools.partial(ReturnScaler, optimistic=True, offset_window=WINDOW),
    "narrow": functools.partial(ReturnScaler, reach=2.0),  # for a critic that reads an LSTM alone
}
