"""What an agent sees and does, as plain data from which a checkpoint can rebuild its network."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from common.errors import UsageError

MOST_COMBINATIONS = 16_384  # a network scores every one, at every step


class Spaces(NamedTuple):
    """An agent's actions are 0 to `actions` - 1, or for a Box so many numbers from -1 to 1."""

    observation: list[int]  # its shape: (stack, H, W) on Atari, and otherwise flat
    actions: int
    start: Any = 0  # the first action of a Discrete space, or each dial's as nested lists
    low: Any = None  # a Box's bounds, as nested lists
    high: Any = None
    dtype: str = ""  # of a Box's actions, or of dials'
    storage: str = "float32"  # the dtype of observations. Pixels need less
    images: Sequence[list[int]] = ()  # (H, W, C) of those that it starts with
    axes: Sequence[list[int]] = ()  # where and how the environment has each
    parts: Sequence[dict[str, Any]] = ()  # of a Dict or Tuple
    dials: Sequence[int] = ()  # the sizes of a MultiDiscrete or MultiBinary. Actions combine them
    mask: int = 0  # how many of the observation's last numbers say which actions are legal

    @property
    def scores(self) -> int:
        """The outputs of a head: one an action, or one for each value of each dial."""
        return sum(self.dials) or self.actions

    @property
    def atari(self) -> bool:
        return len(self.observation) == 3

    @property
    def flat_size(self) -> int:
        """The size of an observation as Gymnasium flattens it, with its mask and whole images."""
        before = sum(math.prod(axes) for _, *axes in self.axes)
        return self.observation[0] + before - sum(map(math.prod, self.images))

    @property
    def bounded(self) -> np.ndarray:
        """Which entries of the Box have both bounds. Some environments write none as a huge one."""
        huge = {"float16": 65504, "int32": 2**31 - 1}.get(self.dtype, 1e18)
        return (np.array(self.low) > -huge) & (np.array(self.high) < huge)

    def env_actions(self, action: np.ndarray) -> Any:
        """A batch of an agent's actions as the environment takes them. A Box's are clipped."""
        if self.dials:
            values = np.stack(np.unravel_index(action, self.dials), axis=1)
            return (values.reshape(-1, *np.shape(self.start)) + self.start).astype(self.dtype)
        if self.low is None:
            return (action + self.start).tolist()
        low, high, bounded = np.array(self.low), np.array(self.high), self.bounded
        bottom, top = np.where(bounded, low, -1), np.where(bounded, high, 1)
        scaled = bottom + (action.reshape(-1, *low.shape) + 1.0) / 2 * (top - bottom)
        scaled = scaled if "float" in self.dtype else scaled.round()
        return np.asarray(scaled.clip(low, high), dtype=self.dtype)


def spaces_of(observed: Any, actions: Any, mask: int = 0) -> Spaces:
    """For Gymnasium's two spaces, with observations flattened."""
    spaces = Spaces(
        [gym.spaces.flatdim(observed) + mask], 0, parts=facts_of_parts(observed), mask=mask
    )
    if isinstance(actions, Discrete):
        return spaces._replace(actions=int(actions.n), start=int(actions.start))
    spaces = spaces._replace(dtype=actions.dtype.name)
    if isinstance(actions, Box):
        low, high = actions.low.tolist(), actions.high.tolist()
        return spaces._replace(actions=actions.low.size, low=low, high=high)
    if isinstance(actions, MultiBinary):
        actions = MultiDiscrete(np.full(actions.shape, 2))
    dials = actions.nvec.ravel().tolist()
    if math.prod(dials) > MOST_COMBINATIONS:
        raise UsageError(
            f"the actions have {math.prod(dials):,} combinations, and the most is "
            f"{MOST_COMBINATIONS:,}. Wrap the task to set fewer dials in each step"
        )
    return spaces._replace(actions=math.prod(dials), dials=dials, start=actions.start.tolist())


def facts_of_parts(space: Any) -> list[dict[str, Any]]:
    """An observation's parts as plain data, for a checkpoint. Empty if one has no such form."""
    facts = []
    for path, part in parts_of(space).items():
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
