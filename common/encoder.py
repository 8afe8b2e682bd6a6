"""Layers that adapt an observation: the general encoder, and a filter for Atari's frames."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from common.flags import up_to
from common.images import LAYOUTS
from common.normalizer import Encoder, Normalizer
from common.settings import OFF_ATARI, FlagParser, off_atari
from common.spaces import Spaces


def add_encoder_flags(parser: FlagParser) -> None:
    add, switch = parser.group(OFF_ATARI, off_atari), argparse.BooleanOptionalAction
    add("--normalize", action=switch, default=True, help="rescale observations and rewards")
    add("--action-masks", action=switch, default=True, help="obey one, if the task has one")
    add_layer_flags(add, hidden_size=128)


def add_layer_flags(add: Callable[..., Any], hidden_size: int) -> None:
    add("--hidden-size", type=up_to(8_192, 2), default=hidden_size, help="of the dense layers")
    add("--image-layout", choices=LAYOUTS, default="auto", help="flat gets no convolutions")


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


def general_encoder(spaces: Spaces, args: argparse.Namespace) -> Encoder:
    convolutions, width = Convolutions(spaces, args), args.hidden_size
    dense = nn.Sequential(
        nn.Linear(convolutions.features, width), nn.ReLU(),
        nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU(),
    )  # fmt: skip
    layers = nn.Sequential(convolutions, dense) if spaces.images else dense
    return Normalizer(spaces, args), layers, width
