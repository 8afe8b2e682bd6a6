"""Easy tasks in awkward units. Workers reach one as `quizzes:Copy-v0`."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Copy(gym.Env):
    """Shows -1 or 1, and pays `unit * (base + 1)` for an action of that sign, or `unit * base`."""

    def __init__(self, continuous=False, base=0.0, unit=1.0):
        self.observation_space = Box(-1, 1, (1,))
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)
        self.base, self.unit = base, unit

    def show(self):
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([self.sign])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        right = (np.ravel(action)[0] > 0) == (self.sign > 0)
        return self.show(), self.unit * (self.base + right), False, False, {}


class Glimmer(Copy):
    """The sign is which of two pixels in one row is at level 1, in a black image."""

    def __init__(self, side, row):
        super().__init__()
        self.observation_space, self.row = Box(0, 255, (side, side), np.uint8), row

    def show(self):
        image = np.zeros(self.observation_space.shape, np.uint8)
        image[self.row, 20 + 9 * int(super().show()[0])] = 1
        return image


class Diary(Copy):
    """Overwrites the file that it is given."""

    def __init__(self, log=None, token=None):
        super().__init__()
        if log:
            Path(log).write_text("overwritten")


def pole(unit=1.0, pay=1.0, outlier=0.0):
    env = gym.make("CartPole-v1").unwrapped
    env = gym.wrappers.TransformObservation(env, lambda x: unit * x, Box(-np.inf, np.inf, (4,)))
    extra = iter([0.0] * 40 + [outlier])
    return gym.wrappers.TransformReward(env, lambda reward: pay * reward + next(extra, 0.0))


for task in Copy, Glimmer, Diary:
    gym.register(f"{task.__name__}-v0", task, max_episode_steps=10)
gym.register("Pole-v0", pole, max_episode_steps=500)
