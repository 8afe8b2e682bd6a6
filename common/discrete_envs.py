"""Gymnasium environments with Discrete actions, whose images are made ready for convolutions."""

import argparse
import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from common.envs import GymBatch
from common.errors import UsageError
from common.spaces import Spaces, parts_of
from common.step import Step

LAYOUTS = ["auto", "channels-first", "channels-last", "flat"]
LARGEST_SIDE = 96  # pixels. A larger image is shrunk by a whole factor


def image_axes(space: gym.Space, layout: str) -> list[int] | None:
    """An image's shape as [planes before, height, width, planes after]; None for anything else."""
    shape = list(space.shape or ())
    if layout == "flat" or len(shape) < 2 or isinstance(space, gym.spaces.MultiDiscrete):
        return None
    if len(shape) == 2:
        return [1, *shape, 1] if min(shape) >= 6 else None  # less is more likely a table
    first, middle, last = shape[-3:]
    if layout == "auto":  # the channels are beside a square, or else the shorter end
        channels_first = middle == last != first or (first < last and first != middle)
        layout = "channels-first" if channels_first else "channels-last"
    axes = [*shape, 1] if layout == "channels-first" else shape
    return [math.prod(axes[:-3]), *axes[-3:]] if min(axes[-3:-1]) >= 3 else None


def images_first(observations: Tensor, spaces: Spaces) -> Tensor:
    """From (N, size) as Gymnasium flattens it: each image as (H, W, C), then all the rest."""
    images, rest, end = [], [], 0
    for (start, *axes), (height, width, _) in zip(spaces.axes, spaces.images, strict=True):
        rest.append(observations[:, end:start])
        end = start + math.prod(axes)
        image = observations[:, start:end].unflatten(1, axes).permute(0, 1, 4, 2, 3).flatten(1, 2)
        factors = [math.ceil(side / LARGEST_SIDE) for side in axes[1:3]]
        image = torch.nn.functional.avg_pool2d(image, factors, ceil_mode=True)
        images.append(image[:, :, :height, :width].permute(0, 2, 3, 1).flatten(1))
    joined = torch.cat([*images, *rest, observations[:, end:]], dim=1)
    return (
        joined.round().byte()
        if spaces.storage == "uint8"
        else joined.to(getattr(torch, spaces.storage))
    )


class DiscreteBatch(GymBatch):
    """Observations are still flat. spaces.images has the (H, W, C) of those they start with."""

    action_kind = gym.spaces.Discrete

    def __init__(self, args: argparse.Namespace, *rest: Any) -> None:
        super().__init__(args, *rest)
        parts, start = parts_of(self.observation_space).values(), 0
        images, places, size = [], [], self.size
        rounded = math.ceil if args.whole_images else math.floor
        for part in parts:
            if axes := image_axes(part, args.image_layout):
                height, width = (
                    rounded(side / math.ceil(side / LARGEST_SIDE)) for side in axes[1:3]
                )
                shape = [height, width, axes[0] * axes[3]]
                places.append([start, *axes])
                images.append(shape)
                size += math.prod(shape) - math.prod(axes)
                order = "first" if axes[0] > 1 and axes[3] == 1 else "last"
                self.description += f"; {part.shape} is taken as an image, channels {order}"
            start += gym.spaces.flatdim(part)
        if images:
            self.spaces = self.spaces._replace(observation=[size], images=images, axes=places)
            if all(p.dtype == np.uint8 or isinstance(p, gym.spaces.Discrete) for p in parts):
                # Bytes save room in a replay memory, but would round a dim pixel's average to 0.
                averaged = size < self.size and args.whole_images
                self.spaces = self.spaces._replace(storage="float16" if averaged else "uint8")
        elif args.image_layout.startswith("channels"):
            self.close()
            raise UsageError(f"--image-layout has no effect here: {args.env} shows no image")

    def seen(self, observations: np.ndarray) -> np.ndarray:
        if not self.spaces.images:
            return observations
        return images_first(torch.from_numpy(observations), self.spaces).numpy()

    def reset(self, seed: int, stagger: bool = False) -> np.ndarray:
        return self.seen(super().reset(seed, stagger))

    def step(self, action: np.ndarray) -> Step:
        step = super().step(action)
        observation = self.seen(step.observation)
        final = self.seen(step.final_observation) if step.restarted.any() else observation
        return step._replace(observation=observation, final_observation=final)
