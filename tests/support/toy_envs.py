"""Made-up environments. Spawned workers reach them as `toy_envs:Toy-v0`."""

import os
import time
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

OBSERVATIONS = {
    "box": lambda: spaces.Box(-1, 1, (3,)),
    "float64": lambda: spaces.Box(-1, 1, (3,), np.float64),
    "image": lambda: spaces.Box(0, 255, (4, 4, 3), np.uint8),
    "table": lambda: spaces.Box(-1, 1, (10, 6)),
    "discrete": lambda: spaces.Discrete(4, start=2),
    "tuple": lambda: spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]),
    "dict": lambda: spaces.Dict(a=spaces.Box(-1, 1, (2, 2)), b=spaces.Discrete(3)),
    "sequence": lambda: spaces.Sequence(spaces.Discrete(2)),
}
ACTIONS = {
    "discrete": lambda: spaces.Discrete(3, start=-1),
    "more": lambda: spaces.Discrete(5),
    "box": lambda: spaces.Box(np.float32([0, -5]), np.float32([1, 20])),
    "float64": lambda: spaces.Box(0.1, 0.7, (2,), np.float64),
    "matrix": lambda: spaces.Box(-2, 3, (2, 2)),
    "unbounded": lambda: spaces.Box(-np.inf, np.inf, (1,)),
    "tuple": lambda: spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1)]),
    "binary": lambda: spaces.MultiBinary(2),
}


class Toy(gym.Env):
    """Insists on valid actions, pays the integer 3 a step, and can go wrong on request."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(
        self, observations="box", actions="box", length=9, fault=None, at=50, render_mode=None
    ):
        self.observation_space, self.action_space = OBSERVATIONS[observations](), ACTIONS[actions]()
        self.length, self.fault, self.at, self.steps = length, fault, at, 0
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.time, self.steps = self.time + 1, self.steps + 1
        observation, reward = self.observation_space.sample(), 3
        fault = self.fault if self.steps == self.at else None
        if fault == "observation":
            observation = observation * np.nan
        elif fault == "reward":
            reward = float("inf")
        elif fault == "raise":
            raise ZeroDivisionError("the toy broke")
        elif fault == "exit":
            os._exit(7)
        elif fault == "hang":
            time.sleep(600)
        elif fault == "print":
            print("noise on standard output")
        return observation, reward, self.time == self.length, False, {}

    def render(self):
        return np.full((32, 48, 3), 20 * self.time, dtype=np.uint8)


class Mission(spaces.Space):
    """As MiniGrid's, it cannot even say whether it flattens."""

    def sample(self, mask=None):
        return "open the door"


class Showing(Toy):
    """Shows samples of any space, and keeps the one that started the episode."""

    def __init__(self, space):
        super().__init__(actions="discrete")
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        self.shown, info = super().reset(seed=seed)
        return self.shown, info


class Counter(gym.Env):
    """Shows how long the episode has lasted and pays 1. It ends after `length` steps."""

    def __init__(self, actions="box", length=3, truncate=False):
        self.observation_space, self.action_space = spaces.Box(0, 99, (1,)), ACTIONS[actions]()
        self.length, self.truncate, self.received = length, truncate, []

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.received.append(action)
        self.time += 1
        over = self.time == self.length
        return np.float32([self.time]), 1.0, over and not self.truncate, over and self.truncate, {}


class Recall(gym.Env):
    """Shows a cue, and two blank steps later pays 1 for the action that matches it."""

    def __init__(self, continuous=False):
        self.observation_space = spaces.Box(-1, 1, (2,))
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.continuous = continuous

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.choice([-1, 1]), 0
        return np.float32([self.cue, 0]), {}

    def step(self, action):
        self.time += 1
        answer = action[0] if self.continuous else 2 * action - 1
        paid = self.time == 3
        return np.float32([0, self.time == 2]), float(self.cue * answer * paid), paid, False, {}


for toy in (Toy, Counter, Recall):
    gym.register(f"{toy.__name__}-v0", toy)
