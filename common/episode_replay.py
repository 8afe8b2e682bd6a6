"""RDPG's replay memory, from which stretches of episodes are drawn."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from common.envs import Step
from common.spaces import Spaces
from common.utils import check_replay_fits


class Sequences(NamedTuple):
    """B stretches of T steps, each from one episode. Those that are shorter end in zeros."""

    observations: Tensor  # (T + 1, B, observation)
    previous_actions: Tensor  # (T + 1, B, action) the one before each observation, or 0
    rewards: Tensor  # (T, B)
    terminal: Tensor  # (T, B)
    mask: Tensor  # (T, B) the steps to learn from: neither context nor padding

    def rescaled(self, normalizer: Any) -> Self:
        """With the rewards in the normaliser's units. Those move, so the memory holds raw ones."""
        return self._replace(rewards=normalizer.scaled(self.rewards, self.terminal))


class EpisodeReplay:
    """A ring that holds the last `capacity` steps of one environment, the open episode included.

    Steps and episodes are numbered from the first ever added, and stored at number % capacity.
    """

    def __init__(self, capacity: int, spaces: Spaces) -> None:
        shape = capacity, 2, spaces.observation[0]
        observed = spaces.observation[0] * np.dtype(spaces.storage).itemsize
        check_replay_fits(capacity * (2 * observed + 8 * spaces.actions + 29))
        self.capacity, self.added, self.open_episode = capacity, 0, 0
        self.observations = np.zeros(shape, spaces.storage)  # before, after
        self.actions = np.zeros((capacity, 2, spaces.actions), np.float32)  # the previous, this one
        self.reward = np.zeros(capacity, np.float32)
        self.terminal = np.zeros(capacity, bool)
        self.episode = np.zeros(capacity, np.int64)
        self.spans = np.zeros((capacity, 2), np.int64)  # of each episode: first step, last step + 1
        self.open_start = 0

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, observation: np.ndarray, action: np.ndarray, step: Step) -> None:
        """Store that `action` in `observation` led to `step`. Each has a batch axis of one."""
        slot = self.added % self.capacity
        self.actions[slot, 0] = self.actions[slot - 1, 1] if self.added > self.open_start else 0
        self.actions[slot, 1] = action[0]
        self.observations[slot] = observation[0], step.final_observation[0]
        self.reward[slot], self.terminal[slot] = step.reward[0], step.terminal[0]
        self.episode[slot] = self.open_episode
        self.added += 1
        self.spans[self.open_episode % self.capacity] = self.open_start, self.added
        if step.restarted[0]:
            self.open_episode, self.open_start = self.open_episode + 1, self.added

    def sample(
        self,
        batch_size: int,
        length: int,
        context: int,
        rng: np.random.Generator,
        device: Any = "cpu",
    ) -> Sequences:
        """Windows of `context + length` steps, or whole episodes if `length` is 0."""
        oldest = self.added - len(self)
        if length:
            anchor = rng.integers(oldest, self.added, size=batch_size)
            episode = self.episode[anchor % self.capacity]
        else:
            first, last = self.episode[np.array([oldest, self.added - 1]) % self.capacity]
            episode = rng.integers(first, last + 1, size=batch_size)
        start, end = self.spans[episode % self.capacity].T
        begin = np.maximum(start, oldest)  # the oldest episode may have lost its first steps
        if length:  # put the anchor anywhere in the trained part, then slide into the episode
            wanted = anchor - rng.integers(length, size=batch_size) - context
            begin = np.maximum(begin, np.minimum(wanted, end - context - length))
            end = np.minimum(end, begin + context + length)

        time = np.arange((end - begin).max())[:, None]  # (T, 1)
        slots, real = (begin + time) % self.capacity, begin + time < end  # (T, B)

        def unrolled(pairs: np.ndarray) -> np.ndarray:
            return np.concatenate([pairs[slots[:1], 0], pairs[slots, 1] * real[:, :, None]])

        arrays = (
            unrolled(self.observations),
            unrolled(self.actions),
            self.reward[slots] * real,
            self.terminal[slots] & real,
            real & ((time >= context) | (begin == start)),  # a true start needs no context
        )
        return Sequences(*(torch.as_tensor(array, device=device) for array in arrays))

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}

    def state_dict(self) -> dict[str, Any]:
        """The filled slots. Play will start afresh, so an open episode counts as over."""
        episodes = self.open_episode + (self.added > self.open_start)
        filled = {name: array[: self.added] for name, array in self.arrays().items()}
        return filled | {"added": self.added, "episodes": episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, array in self.arrays().items():
            array[: int(state["added"])] = state[name]
        self.added = self.open_start = int(state["added"])
        self.open_episode = int(state["episodes"])
