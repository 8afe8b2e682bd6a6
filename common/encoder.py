"""The layers that fit a network to any task: convolutions before it, and action scores after it."""

import argparse
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.spaces import Spaces
from common.utils import UsageError

ILLEGAL = -1e9  # an illegal action's score. It is finite, so that 0 * log 0 is 0


class MotionConv(nn.Conv2d):
    """Subtracts 0.8 of each pixel's mean over the frames, so motion stands out from the rest."""

    def forward(self, frames: Tensor) -> Tensor:
        if self.groups > 1:  # no filter sees all the frames
            return super().forward(frames - 0.8 * frames.mean(dim=1, keepdim=True))
        # The same, for far less work: take the mean from the weights instead of the frames.
        weight = self.weight - 0.8 * self.weight.mean(dim=1, keepdim=True)
        return self._conv_forward(frames, weight, self.bias)


def padding_to_cover(side: int, stride: int) -> int:
    """The least with which a kernel of `stride + 2` reaches the last row too."""
    return 1 if side % stride <= 1 else 1 + math.ceil(-side % stride / 2)


class Convolutions(nn.Module):
    """Turns each (H, W, C) image that the observation starts with into features. The rest stays."""

    def __init__(self, spaces: Spaces, args: argparse.Namespace) -> None:
        super().__init__()
        if spaces.atari:
            raise UsageError(f"--network {args.network} is not for Atari's frames. Name another")
        (size,), images, whole = spaces.observation, spaces.images, args.whole_images
        self.images, self.stacks = images, nn.ModuleList()
        self.features = size - sum(map(math.prod, images))
        self.sizes = [*map(math.prod, images), self.features]
        for height, width, channels in images:
            stride = min(math.ceil(max(height, width) / 16), height, width)
            padding: Any = [padding_to_cover(x, stride) for x in (height, width)] if whole else 1
            layers = nn.Sequential(nn.Conv2d(channels, 16, stride + 2, stride, padding), nn.ReLU())
            blank = torch.zeros(channels, height, width)
            while max((maps := layers(blank)).shape[1:]) > 10:  # halve them until they are small
                layers.extend([nn.Conv2d(len(maps), 32, 3, stride=2, padding=1), nn.ReLU()])
            self.stacks.append(layers)
            self.features += maps.numel()

    def forward(self, observation: Tensor) -> Tensor:  # (..., size) to (..., features)
        if not self.images:
            return observation
        parts = list(observation.flatten(0, -2).split(self.sizes, dim=1))
        for i, layers in enumerate(self.stacks):
            image = parts[i].unflatten(1, self.images[i]).permute(0, 3, 1, 2)  # channels_last
            parts[i] = layers(image.contiguous() if image.is_mps else image).flatten(1)
        return torch.cat(parts, dim=1).unflatten(0, observation.shape[:-1])


class ActionScores(nn.Module):
    """A head's (N, spaces.scores) outputs to (N, A) logits or Q-values.

    A MultiDiscrete action scores the sum of its parts, so what is learned about one
    carries over to the others. An action that the observation's mask forbids scores ILLEGAL.
    """

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.spaces = spaces

    def combined(self, scores: Tensor) -> Tensor:
        """(..., spaces.scores) to each combination's sum, with the last part changing fastest."""
        *earlier, total = scores.split(list(self.spaces.nvec), dim=-1)
        for part in reversed(earlier):
            total = (part.unsqueeze(-1) + total.unsqueeze(-2)).flatten(-2)
        return total

    def forward(self, scores: Tensor, observation: Tensor) -> Tensor:
        scores = self.combined(scores) if self.spaces.nvec else scores
        if not self.spaces.mask:
            return scores
        illegal = observation[:, -self.spaces.mask :].to(scores.device) == 0
        if self.spaces.nvec and self.spaces.mask == self.spaces.scores:
            illegal = self.combined(illegal.float()) > 0
        return scores.masked_fill(illegal, ILLEGAL)

    def one_hot(self, action: Tensor) -> Tensor:
        """(N,) actions to (N, spaces.scores), with an entry set for the value of each part."""
        parts: list[Tensor] = []
        for size in reversed(self.spaces.nvec or [self.spaces.actions]):
            parts, action = [action[:, None] % size == torch.arange(size), *parts], action // size
        return torch.cat(parts, dim=1)

    def random(self, observation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(N,) legal actions, each as likely as any other."""
        if not self.spaces.mask:
            return rng.integers(self.spaces.actions, size=len(observation))
        scores = self(torch.zeros(len(observation), self.spaces.scores), torch.tensor(observation))
        return np.argmax(scores.numpy() + rng.random(scores.shape), axis=1)
