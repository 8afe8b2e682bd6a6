"""Environments as users write them, a quirk each. Workers reach one as `quirky_envs:Quirky-v0`."""

import os
import random
import sys
from time import sleep
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

BIGGEST = np.finfo(np.float32).max


class Quirky(gym.Env):
    """Five steps an episode. It is paid its action, plus a number that is drawn at the reset."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}
    connected = False

    def __init__(self, quirk="", discrete=False, at=12, seconds=600, render_mode=None):
        self.observation_space = spaces.Box(-99, 99, (2,))
        bound = BIGGEST if quirk == "huge bounds" else 1
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-bound, bound, (1,))
        self.quirk, self.at, self.seconds, self.steps = quirk, at, seconds, 0
        self.render_mode, self.built_with = render_mode, 0.0
        if quirk == "global random":
            self.built_with = random.random() + np.random.rand() + torch.rand(()).item()
        if quirk == "one connection":
            if Quirky.connected:
                raise RuntimeError("the simulator is busy")
            Quirky.connected = True
        if quirk == "changes folder":
            os.chdir("simulator")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.drawn = 0, 0.0
        if self.quirk == "global random":
            self.drawn = random.random() + np.random.rand() + torch.rand(()).item()
            self.drawn += self.built_with + self.observation_space.sample()[0] / 99
        return np.float32([0, self.drawn]), {}

    def step(self, action):
        self.time, self.steps = self.time + 1, self.steps + 1
        if self.steps == self.at:
            if self.quirk == "hangs":
                sleep(self.seconds)
            if self.quirk == "exits":
                sys.exit()
        reward = float(np.ravel(action)[0] + self.drawn)
        reward = 1e39 if self.quirk == "huge reward" else reward
        return np.float32([self.time, self.drawn]), reward, False, self.time == 5, {}

    def render(self):
        return np.full((71, 65, 3), 51 * self.time, np.uint8)

    def close(self):
        Quirky.connected = False


gym.register("Quirky-v0", Quirky)
