"""Gymnasium's control tasks with their velocities hidden, so that an agent needs a memory."""

import argparse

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
    def measure(self, env: gym.Env, args: argparse.Namespace) -> None:
        super().measure(env, args)
        self.visible = position_entries(env)
        self.description += f", {self.spaces.flat_size - len(self.visible)} of the numbers hidden"
        self.spaces = self.spaces._replace(observation=[len(self.visible)], parts=[])

    def seen(self, observations: np.ndarray) -> np.ndarray:
        return observations[:, self.visible]
