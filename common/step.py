"""What a batch of environments gives back, and what a training loop reports."""

import hashlib
import random
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from common.spaces import Spaces

LONGEST_EPISODE = 27_000  # steps, where nothing else limits an episode: half an hour of Atari


class Episode(NamedTuple):
    score: float  # the sum of raw rewards over a whole episode
    length: int
    cut: bool  # by a time limit
    info: Mapping[str, float] = {}  # the numbers in its last step's


class Step(NamedTuple):
    """One step of N environments. Those that ended have been reset already."""

    observation: np.ndarray  # (N, ...) what to act on next
    reward: np.ndarray  # (N,) raw
    terminal: np.ndarray  # (N,) nothing to bootstrap from: the episode ended, or a life was lost
    truncated: np.ndarray  # (N,) a time limit, and not terminal: bootstrap from final_observation
    restarted: np.ndarray  # (N,) `observation` is the first of a new episode
    final_observation: np.ndarray  # (N, ...) where truncated, what the action really led to
    episodes: list[Episode]  # those that just ended


class Report(NamedTuple):
    """What `learn` yields after each round of its loop."""

    steps: int  # taken in this round, over all environments
    episodes: list[Episode]  # those that ended in it
    losses: dict[str, float]  # and any other number that is worth logging


class Envs(Protocol):
    """A batch of environments, of any kind. `step` is `send` and then `receive`."""

    description: str
    spaces: Spaces
    num_envs: int
    threads: int  # that torch should use beside it

    def reset(self, seed: int) -> np.ndarray: ...
    def step(self, action: np.ndarray) -> Step: ...
    def send(self, action: np.ndarray) -> None: ...
    def receive(self) -> Step: ...
    def close(self) -> None: ...


def numbers_in(info: Any) -> dict[str, float]:
    """The finite numbers among an info's values. True is 1."""
    found = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, int | float) and abs(value) < 1e300:  # NaN is not
            found[str(key)] = float(value)
    return found


class Scoreboard:
    """Adds raw rewards up into whole episodes."""

    def __init__(self, num_envs: int) -> None:
        self.score = np.zeros(num_envs)
        self.length = np.zeros(num_envs, dtype=np.int64)

    def add(
        self, reward: np.ndarray, ended: np.ndarray, cut: np.ndarray, infos: Any = None
    ) -> list[Episode]:
        self.score += reward
        self.length += 1
        episodes = []
        for i in np.flatnonzero(ended):
            info = numbers_in(infos[i]) if infos else {}
            episodes.append(Episode(float(self.score[i]), int(self.length[i]), bool(cut[i]), info))
            self.score[i] = self.length[i] = 0
        return episodes


def seed_for(seed: int, *purpose: str | int) -> int:
    """A seed below 2**31 for one purpose. Unlike seed + i, no two runs share a stream."""
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:4]) >> 1


def seed_global_generators(seed: int) -> None:
    """An environment may draw from any of them, even as it is made."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
