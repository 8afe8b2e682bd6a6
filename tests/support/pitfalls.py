"""Small tasks on which a plausible default gives a wrong agent. Each is `pitfalls:Name-v0`."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete


class Signs(gym.Env):
    """Pays 1 for naming the sign of the first number, for 20 steps. Chance scores 10."""

    observation_space, length = Box(-np.inf, np.inf, (2,)), 20

    def __init__(self, continuous=False):
        self.action_space, self.age = Box(-1, 1, (1,)) if continuous else Discrete(2), 0

    def show(self):
        return np.float32([self.sign, self.time / self.length])

    def pay(self, action):
        return (np.ravel(action)[0] > 0) == (self.sign > 0)

    def next_observation(self):
        self.sign = self.np_random.choice([-1, 1])
        return self.show()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.next_observation(), {}

    def step(self, action):
        reward, self.time, self.age = float(self.pay(action)), self.time + 1, self.age + 1
        return self.next_observation(), reward, self.time == self.length, False, {}


class Gamble(Signs):
    """A positive action pays 1, or one time in 50 costs 100. The best score is 0."""

    def pay(self, action):
        return (np.ravel(action)[0] > 0) * (1 if self.np_random.random() > 0.02 else -100)


class Glitch(Signs):
    """At one step of its life, the reading is multiplied by `reading`, and `reward` is added."""

    def __init__(self, at=50, reading=1.0, reward=0.0, continuous=False):
        super().__init__(continuous)
        self.at, self.reading, self.reward = at, reading, reward

    def show(self):
        return super().show() * np.float32([self.reading if self.age == self.at else 1, 1])

    def pay(self, action):
        return super().pay(action) + self.reward * (self.age == self.at)


class Ledger(Signs):
    """The sign is one cell of a table, whose last column is in the tens of thousands."""

    observation_space = Box(-np.inf, np.inf, (6, 6))

    def show(self):
        table = self.np_random.normal(0, [1, 1, 1, 1, 1, 1e4], (6, 6)).astype("f")
        table[0, 0] = self.sign
        return table


class Named(Signs):
    def __init__(self, keys=("sign", "time")):
        super().__init__()
        self.observation_space = Dict([(key, Box(-1, 1, ())) for key in keys])

    def show(self):
        return dict(zip(sorted(self.observation_space), super().show(), strict=True))


class Faint(Signs):
    """It declares bytes, and gives floats below 1."""

    def __init__(self, in_dict=False):
        super().__init__()
        frame, self.in_dict = Box(0, 255, (8, 8, 3), np.uint8), in_dict
        self.observation_space = Dict(frame=frame) if in_dict else frame

    def show(self):
        frame = np.full((8, 8, 3), 0.3 + 0.1 * self.sign, "f")
        return {"frame": frame} if self.in_dict else frame


class Together(Signs):
    """Two parts that have to agree. The best pair pays 11, and a sum over the parts finds 7."""

    length = 1

    def __init__(self):
        super().__init__()
        self.action_space = MultiDiscrete([3, 3])

    def pay(self, action):
        return np.array([[11, -30, 0], [-30, 7, 6], [0, 0, 5]])[tuple(action)]


class Square(Signs):
    """Its mask has four entries, and so have its values and its combinations."""

    def __init__(self, as_tuple=False):
        super().__init__()
        self.action_space, self.as_tuple = MultiDiscrete([2, 2]), as_tuple

    def action_masks(self):
        mask = np.int8([1, 0, 1, 1])
        return (mask[:2], mask[2:]) if self.as_tuple else mask


class Huge(Signs):
    observation_space = Box(-1, 1, (10**6,))

    def show(self):
        return np.zeros(10**6, "f")


class Slow(Signs):
    """Has a file in `open/` until it is closed. From step `hangs_at` on, a step takes minutes."""

    def __init__(self, hangs_at=10**9):
        super().__init__()
        self.hangs_at, self.file = hangs_at, Path("open", f"{os.getpid()}-{id(self)}")
        self.file.parent.mkdir(exist_ok=True)
        self.file.touch()

    def pay(self, action):
        time.sleep(600 if self.age >= self.hangs_at else 0.001)
        return super().pay(action)

    def close(self):
        self.file.unlink()


def wrapped(wrapper):
    return getattr(gym.wrappers, wrapper)(gym.make("Pendulum-v1"))


for task in Signs, Gamble, Glitch, Ledger, Named, Faint, Together, Square, Huge, Slow:
    gym.register(f"{task.__name__}-v0", task)
gym.register("Wrapped-v0", wrapped)
