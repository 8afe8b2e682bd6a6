"""Finds the images in an observation, and makes them ready for convolutions."""

import argparse
import math

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from common.errors import UsageError
from common.spaces import Spaces, parts_of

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
        if max(factors) > 1:
            image = torch.nn.functional.avg_pool2d(image, factors, ceil_mode=True)
        images.append(image[:, :, :height, :width].permute(0, 2, 3, 1).flatten(1))
    joined = torch.cat([*images, *rest, observations[:, end:]], dim=1)
    return (
        joined.round().byte()
        if spaces.storage == "uint8"
        else joined.to(getattr(torch, spaces.storage))
    )


def with_images(
    spaces: Spaces, space: gym.Space, args: argparse.Namespace
) -> tuple[Spaces, list[str]]:
    """`spaces` as it is after `images_first`, and a note on each image in `space`."""
    parts, start = parts_of(space).values(), 0
    images, places, notes, size = [], [], [], spaces.observation[0]
    rounded = math.ceil if args.whole_images else math.floor
    for part in parts:
        if axes := image_axes(part, args.image_layout):
            height, width = (rounded(side / math.ceil(side / LARGEST_SIDE)) for side in axes[1:3])
            places.append([start, *axes])
            images.append([height, width, axes[0] * axes[3]])
            size += math.prod(images[-1]) - math.prod(axes)
            order = "first" if axes[0] > 1 and axes[3] == 1 else "last"
            notes.append(f"{part.shape} is taken as an image, channels {order}")
        start += gym.spaces.flatdim(part)
    if not images:
        if args.image_layout.startswith("channels"):
            raise UsageError(f"--image-layout has no effect here: {args.env} shows no image")
        return spaces, notes
    if all(part.dtype == np.uint8 or isinstance(part, gym.spaces.Discrete) for part in parts):
        # Bytes save room in a replay memory, but would round a dim pixel's average to 0.
        averaged = size < spaces.observation[0] and args.whole_images
        spaces = spaces._replace(storage="float16" if averaged else "uint8")
    return spaces._replace(observation=[size], images=images, axes=places), notes
