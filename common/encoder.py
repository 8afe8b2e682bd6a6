"""The layers that fit a network to any task: convolutions before it, and action scores after it."""

import argparse
import functools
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
            padding: Any = (
                [padding_to_cover(side, stride) for side in (height, width)] if whole else 1
            )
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
            parts[i] = layers(parts[i].unflatten(1, self.images[i]).permute(0, 3, 1, 2)).flatten(1)
        return torch.cat(parts, dim=1).unflatten(0, observation.shape[:-1])


class ActionScores(nn.Module):
    """A head's (N, spaces.scores) outputs to (N, A) logits or Q-values.

    A MultiDiscrete action scores the sum of its parts, so what is learned about one
    carries over to the others. An action that the observation's mask forbids scores ILLEGAL.
    """

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.spaces = spaces
        if spaces.nvec:  # (scores, A): 1 where a combination has that value of that part
            values = np.unravel_index(np.arange(spaces.actions), spaces.nvec)
            rows = [np.arange(n)[:, None] == x for n, x in zip(spaces.nvec, values, strict=True)]
            self.parts = nn.Buffer(torch.tensor(np.concatenate(rows)).float(), persistent=False)

    def forward(self, scores: Tensor, observation: Tensor) -> Tensor:
        if self.spaces.nvec:
            scores = scores @ self.parts.to(scores.device)
        if not self.spaces.mask:
            return scores
        illegal = observation[:, -self.spaces.mask :].to(scores.device) == 0
        if self.spaces.nvec and self.spaces.mask == self.spaces.scores:
            illegal = illegal.float() @ self.parts.to(scores.device) > 0
        return scores.masked_fill(illegal, ILLEGAL)

    def random(self, observation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(N,) legal actions, each as likely as any other."""
        if not self.spaces.mask:
            return rng.integers(self.spaces.actions, size=len(observation))
        scores = self(torch.zeros(len(observation), self.spaces.scores), torch.tensor(observation))
        return np.argmax(scores.numpy() + rng.random(scores.shape), axis=1)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16"))


def under_autocast(encoder: nn.Module, inputs: Tensor) -> Tensor:
    """A batch of one stays in float32, since converting the weights costs more than it saves."""
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=len(inputs) > 1):
        return type(encoder).forward(encoder, inputs).float()


def use_bfloat16(encoder: nn.Module) -> None:
    """Only its arithmetic changes. Its weights and its output stay float32."""
    if has_bfloat16(next(encoder.parameters()).device):
        encoder.forward = functools.partial(under_autocast, encoder)  # a copy then calls itself


def use_float32(network: nn.Module) -> None:
    for layer in network.modules():
        if getattr(layer.forward, "func", None) is under_autocast:
            del layer.forward
