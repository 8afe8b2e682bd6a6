"""What an agent sees and does, as plain data from which a checkpoint can rebuild its network."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np


class Spaces(NamedTuple):
    """An agent's actions are 0 to `actions` - 1, or for a Box so many numbers from -1 to 1."""

    observation: list[int]  # its shape: (stack, H, W) on Atari, and otherwise flat
    actions: int
    start: int = 0  # the first action of a Discrete space
    low: Any = None  # a Box's bounds, as nested lists
    high: Any = None
    dtype: str = ""  # of a Box's actions
    storage: str = "float32"  # the dtype of observations. Pixels need less
    images: Sequence[list[int]] = ()  # (H, W, C) of those that it starts with
    axes: Sequence[list[int]] = ()  # where and how the environment has each
    parts: Sequence[dict[str, Any]] = ()  # of a Dict or Tuple

    @property
    def atari(self) -> bool:
        return len(self.observation) == 3

    @property
    def flat_size(self) -> int:
        """The size of an observation as Gymnasium flattens it, before any image is shrunk."""
        before = sum(math.prod(axes) for _, *axes in self.axes)
        return self.observation[0] + before - sum(map(math.prod, self.images))

    @property
    def bounded(self) -> np.ndarray:
        """Which entries of the Box have both bounds. Some environments write none as a huge one."""
        huge = {"float16": 65504, "int32": 2**31 - 1}.get(self.dtype, 1e18)
        return (np.array(self.low) > -huge) & (np.array(self.high) < huge)

    def env_actions(self, action: np.ndarray) -> Any:
        """A batch of an agent's actions as the environment takes them. A Box's are clipped."""
        if self.low is None:
            return (action + self.start).tolist()
        low, high, bounded = np.array(self.low), np.array(self.high), self.bounded
        bottom, top = np.where(bounded, low, -1), np.where(bounded, high, 1)
        scaled = bottom + (action.reshape(-1, *low.shape) + 1.0) / 2 * (top - bottom)
        scaled = scaled if "float" in self.dtype else scaled.round()
        return np.asarray(scaled.clip(low, high), dtype=self.dtype)


def spaces_of(size: int, actions: Any) -> Spaces:
    """For flat observations of this size, and a Discrete or Box action space."""
    if isinstance(actions, gym.spaces.Discrete):
        return Spaces([size], int(actions.n), start=int(actions.start))
    low, high = actions.low.tolist(), actions.high.tolist()
    return Spaces([size], actions.low.size, low=low, high=high, dtype=actions.dtype.name)


def parts_of(space: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], gym.Space]:
    """The spaces within any Dict or Tuple, in the order of flattening, by the keys to each."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return {path: space}
    entries = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
    return {k: part for key, entry in entries for k, part in parts_of(entry, (*path, key)).items()}


def flattenable(space: Any) -> Any:
    """`space` less the entries of a Dict that have no fixed size. None if nothing is left."""
    if isinstance(space, gym.spaces.Dict):
        parts = [(key, flattenable(part)) for key, part in space.items()]
        return gym.spaces.Dict([(k, part) for k, part in parts if part is not None]) or None
    with suppress(NotImplementedError):  # as a custom space answers
        return space if space.is_np_flattenable else None
    return None
