"""Any Gymnasium space as the agent has it: flat observations, and numbered or -1..1 actions.

A flat observation is its images as (H, W, C), then its other numbers, then any action mask.
"""

import argparse
import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from common.utils import UsageError

MOST_COMBINATIONS = 16_384  # of a MultiDiscrete. A network scores every one, at every step
MOST_NUMBERS = 250_000  # in an observation, once its images are shrunk
LARGEST_SIDE = 96  # pixels. A larger image is shrunk by a whole factor


class Spaces(NamedTuple):
    """Plain data, from which a checkpoint can rebuild its network."""

    observation: list[int]  # its shape: (stack, H, W) on Atari, and otherwise flat
    actions: int  # how many there are, or a Box's dimensions
    start: Any = 0  # the first action of a Discrete space, or of each part of a MultiDiscrete
    low: Any = None  # a Box's bounds, as nested lists
    high: Any = None
    dtype: str = ""  # of a Box's or a MultiDiscrete's actions
    storage: str = "float32"  # the dtype of observations. Pixels need less
    images: Sequence[list[int]] = ()  # (H, W, C) of each
    axes: Sequence[list[int]] = ()  # where and how the environment has each
    parts: Sequence[dict[str, Any]] = ()  # of a Dict or Tuple
    nvec: Sequence[int] = ()  # the sizes of a MultiDiscrete's parts. An action combines them
    mask: int = 0  # its size

    @property
    def scores(self) -> int:
        """The outputs of a head: one an action, or one for each value of each part."""
        return sum(self.nvec) or self.actions

    @property
    def atari(self) -> bool:
        return len(self.observation) == 3

    @property
    def flat_size(self) -> int:
        """Of an observation as Gymnasium flattens it: before shrinking, and with no mask."""
        shrunk = sum(math.prod(x[1:]) for x in self.axes) - sum(map(math.prod, self.images))
        return self.observation[0] + shrunk - self.mask

    @property
    def bounded(self) -> np.ndarray:
        """Which entries of the Box have both bounds. Some environments write none as a huge one."""
        huge = {"float16": 65504, "int32": 2**31 - 1}.get(self.dtype, 1e18)
        return (np.array(self.low) > -huge) & (np.array(self.high) < huge)

    def env_actions(self, action: np.ndarray) -> Any:
        """A batch of an agent's actions as the environment takes them. A Box's are clipped."""
        if self.nvec:
            values = np.stack(np.unravel_index(action, self.nvec), axis=1)
            return (values.reshape(-1, *np.shape(self.start)) + self.start).astype(self.dtype)
        if self.low is None:
            return (action + self.start).tolist()
        low, high, bounded = np.array(self.low), np.array(self.high), self.bounded
        bottom, top = np.where(bounded, low, -1), np.where(bounded, high, 1)
        scaled = bottom + (action.reshape(-1, *low.shape) + 1.0) / 2 * (top - bottom)
        scaled = scaled if "float" in self.dtype else scaled.round()
        return np.asarray(scaled.clip(low, high), dtype=self.dtype)

    def flat_mask(self, mask: Any) -> np.ndarray:
        """True for each legal value of each part, or for each legal combination."""
        in_parts = isinstance(mask, tuple | list) and any(map(np.ndim, mask[:1]))
        flat = np.concatenate([*map(np.ravel, mask)]) if in_parts else np.ravel(mask)
        if set(self.nvec) == {2} and flat.size == len(self.nvec) and (self.mask or 2 in flat):
            flat = np.stack([flat != 1, flat != 0], axis=1).ravel()  # Gymnasium's off, on, either
        sizes = [self.mask] if self.mask else [self.scores, self.actions]
        if flat.size not in sizes or not ((flat == 0) | (flat == 1)).all():
            raise UsageError(f"an action mask needs {sizes[0]} entries of 0 or 1, not {flat}")
        return flat.astype(bool)

    def has_legal_action(self, observations: np.ndarray) -> np.ndarray:  # (N, size) to (N,)
        starts = np.cumsum([0, *(self.nvec[:-1] if self.mask == self.scores else [])])
        return np.add.reduceat(observations[:, -self.mask :], starts, axis=1).min(axis=1) > 0

    def images_first(self, observations: Any) -> Any:
        """Reorder (N, flat_size), which is an array or a tensor, and shrink large images."""
        if not self.images:
            return observations
        flat, images, rest, end = torch.as_tensor(observations), [], [], 0
        for (start, *axes), (height, width, _) in zip(self.axes, self.images, strict=True):
            rest.append(flat[:, end:start])
            end = start + math.prod(axes)
            image = flat[:, start:end].unflatten(1, axes).permute(0, 1, 4, 2, 3).flatten(1, 2)
            factors = [math.ceil(side / LARGEST_SIDE) for side in axes[1:3]]
            if max(factors) > 1:
                image = torch.nn.functional.avg_pool2d(image, factors, ceil_mode=True)
            images.append(image[:, :, :height, :width].permute(0, 2, 3, 1).flatten(1))
        joined = torch.cat([*images, *rest, flat[:, end:]], dim=1)
        joined = joined.round() if self.storage == "uint8" else joined
        joined = joined.to(getattr(torch, self.storage))
        return joined if torch.is_tensor(observations) else joined.numpy()


def check_spaces(then: Spaces, now: Spaces) -> None:
    """Refuse an environment that sees or acts otherwise than the one the agent learned in."""
    for name in Spaces._fields:
        old, new = getattr(then, name), getattr(now, name)
        if name == "parts":  # some older files have none
            old, new = ([(x["path"], x["shape"]) for x in parts if old] for parts in (old, new))
        if (old or None) != (new or None):
            raise UsageError(f"the checkpoint's task has {name} {old}, and this one has {new}")


def with_actions(actions: Any) -> Spaces:
    """The half of a `Spaces` that an action space decides."""
    if isinstance(actions, Discrete):
        return Spaces([], int(actions.n), start=int(actions.start))
    dtype = actions.dtype.name
    if isinstance(actions, Box):
        low, high = actions.low.tolist(), actions.high.tolist()
        return Spaces([], actions.low.size, low=low, high=high, dtype=dtype)
    if isinstance(actions, MultiBinary):
        actions = MultiDiscrete(np.full(actions.shape, 2))
    nvec = actions.nvec.ravel().tolist()
    if math.prod(nvec) > MOST_COMBINATIONS:
        raise UsageError(f"{actions} has over {MOST_COMBINATIONS:,} combinations. Use fewer")
    return Spaces([], math.prod(nvec), start=actions.start.tolist(), dtype=dtype, nvec=nvec)


def with_observations(spaces: Spaces, space: gym.Space, args: argparse.Namespace) -> Spaces:
    """The other half."""
    parts, images, places, start = parts_of(space), [], [], 0
    size = flat_size = gym.spaces.flatdim(space) + spaces.mask
    rounded = math.ceil if args.whole_images else math.floor
    for part in parts.values():
        if axes := image_axes(part, args.image_layout):
            height, width = (rounded(side / math.ceil(side / LARGEST_SIDE)) for side in axes[1:3])
            places.append([start, *axes])
            images.append([height, width, axes[0] * axes[3]])
            size += math.prod(images[-1]) - math.prod(axes)
        start += gym.spaces.flatdim(part)
    if size > MOST_NUMBERS and args.strict:
        hint = "An image is shrunk, if its bounds or --image-layout show it to be one"
        raise UsageError(f"{size:,} observed numbers are over {MOST_NUMBERS:,}. {hint}")
    if images and all(x.dtype == np.uint8 or isinstance(x, Discrete) for x in parts.values()):
        # Bytes save room in a replay memory, but would round a dim pixel's average to 0.
        averaged = size < flat_size and args.whole_images
        spaces = spaces._replace(storage="float16" if averaged else "uint8")
    return spaces._replace(observation=[size], images=images, axes=places, parts=describe(parts))


def image_axes(space: gym.Space, layout: str) -> list[int] | None:
    """An image's shape as [planes before, height, width, planes after]; None for anything else."""
    shape = list(space.shape or ())
    if layout == "flat" or len(shape) < 2 or isinstance(space, MultiDiscrete):
        return None
    if layout == "auto" and isinstance(space, Box) and space.dtype not in (np.uint8, np.uint16):
        bounds = np.unique([space.low, space.high])  # an image has one scale, and a table many
        if len(bounds) > 2 or abs(bounds).max() > 255:
            return None
    if len(shape) == 2:
        return [1, *shape, 1] if min(shape) >= 6 else None  # less is more likely a table
    first, middle, last = shape[-3:]
    if layout in ("auto", "by-shape"):  # the channels are beside a square, or else the shorter end
        channels_first = middle == last != first or (first < last and first != middle)
        layout = "channels-first" if channels_first else "channels-last"
    axes = [*shape, 1] if layout == "channels-first" else shape
    return [math.prod(axes[:-3]), *axes[-3:]] if min(axes[-3:-1]) >= 3 else None


def parts_of(space: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], gym.Space]:
    """The spaces within any Dict or Tuple, in the order of flattening, by the keys to each."""
    if not isinstance(space, Dict | Tuple):
        return {path: space}
    entries = space.items() if isinstance(space, Dict) else enumerate(space)
    return {k: part for key, entry in entries for k, part in parts_of(entry, (*path, key)).items()}


def describe(parts: dict[tuple[Any, ...], gym.Space]) -> list[dict[str, Any]]:
    """What a saved policy needs to flatten an observation. Empty if a part has no plain form."""
    facts = []
    for path, part in parts.items():
        plain_keys = all(type(key) in (str, int) for key in path)
        if not (plain_keys and isinstance(part, Box | MultiBinary | Discrete | MultiDiscrete)):
            return []
        fact: dict[str, Any] = {"path": list(path), "shape": list(map(int, part.shape or ()))}
        if isinstance(part, Discrete | MultiDiscrete):
            choices = part.n if isinstance(part, Discrete) else part.nvec
            fact |= {"choices": np.ravel(choices).tolist(), "first": np.ravel(part.start).tolist()}
        elif isinstance(part, Box):
            is_bytes = part.dtype == np.uint8 and bool((part.high == 255).all())
            fact["pixels"] = is_bytes and len(part.shape) > 1
        facts.append(fact)
    return facts


def part_of(observation: Any, part: dict[str, Any]) -> np.ndarray:
    """One of `Spaces.parts`. Pixels are kept as bytes, which would round fractions of 1 away."""
    value = np.asarray(functools.reduce(operator.getitem, part["path"], observation))
    if part.get("pixels") and value.dtype.kind == "f" and (value.min() < 0 or 0 < value.max() <= 1):
        raise UsageError("the observation space has uint8 pixels, from 0 to 255, not such floats")
    return value


def flattenable(space: Any) -> Any:
    """`space` less the entries of a Dict that have no fixed size. None if nothing is left."""
    if isinstance(space, Dict):
        parts = [(key, flattenable(part)) for key, part in space.items()]
        return Dict([(key, part) for key, part in parts if part is not None]) or None
    with contextlib.suppress(NotImplementedError):  # as a custom space answers
        return space if space.is_np_flattenable else None
    return None
