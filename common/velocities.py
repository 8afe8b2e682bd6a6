"""Gymnasium's control tasks with their velocities hidden, so that an agent needs a memory."""

from typing import Any

import gymnasium as gym
import numpy as np

from common.envs import GymBatch
from common.errors import UsageError

VELOCITIES = {  # where each task's observation keeps them
    "Pendulum": slice(2, 3),
    "MountainCarContinuous": slice(1, 2),
    "InvertedPendulum": slice(2, 4),
    "InvertedDoublePendulum": slice(5, 8),
    "Hopper": slice(-6, None),
    "Walker2d": slice(-9, None),
    "HalfCheetah": slice(-9, None),
}


def position_entries(env: gym.Env) -> np.ndarray:
    """Which entries of the flattened observation are not velocities."""
    built_in = type(env.unwrapped).__module__.startswith("gymnasium.")
    if not (built_in and env.spec and env.spec.name in VELOCITIES):
        raise UsageError(f"--hide-velocity knows only these tasks: {', '.join(VELOCITIES)}")
    entries = np.arange(gym.spaces.flatdim(env.observation_space))
    return np.delete(entries, VELOCITIES[env.spec.name])


class WithoutVelocities(GymBatch):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.visible = position_entries(self.envs[0])
        self.spaces = self.spaces._replace(observation=[len(self.visible)])
        self.description += f", {self.size - len(self.visible)} of the numbers hidden"

    def flat(self, observation: Any) -> np.ndarray:
        return super().flat(observation)[self.visible]
