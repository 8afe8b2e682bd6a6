"""Environments as users write them, a quirk each. Workers reach one as `quirky_envs:Quirky-v0`."""

import atexit
import ctypes
import multiprocessing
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
RESETS = {"bare reset": lambda observation, info: observation}
STEPS = {
    "old step": lambda o, r, terminated, truncated, info: (o, r, terminated or truncated, info),
    "no return": lambda *_: None,
    "wrong shape": lambda o, *rest: (np.zeros(5), *rest),
    "two rewards": lambda o, r, *rest: (o, np.array([r, -1.5]), *rest),
    "no reward": lambda o, r, *rest: (o, None, *rest),
    "huge reward": lambda o, r, *rest: (o, 1e39, *rest),
    "two flags": lambda o, r, terminated, *rest: (o, r, np.array([True, False]), *rest),
}
PICTURES = {  # from a level of 0 to 1
    "floats": lambda level: np.full((70, 80, 3), level),
    "floats to 255": lambda level: np.full((70, 80, 3), 255 * level, np.float32),
    "grey": lambda level: np.full((70, 80), 255 * level, np.uint8),
    "rgba": lambda level: np.full((70, 80, 4), 255 * level, np.uint8),
    "channels first": lambda level: np.full((3, 70, 80), 255 * level, np.int64),
    "tiny": lambda level: np.full((1, 3, 3), level),
    "odd": lambda level: np.full((71, 65, 3), 255 * level, np.uint8),
    "growing": lambda level: np.full((64 + int(50 * level), 80, 3), level),
    "nothing": lambda level: None,
}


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
        if quirk == "prints":
            atexit.register(ctypes.CDLL(None).puts, b"simulator closed")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.drawn = 0, 0.0
        if self.quirk == "hangs in reset":
            sleep(self.seconds)
        if self.quirk == "global random":
            self.drawn = random.random() + np.random.rand() + torch.rand(()).item()
            self.drawn += self.built_with + self.observation_space.sample()[0] / 99
        if self.quirk == "prints":
            ctypes.CDLL(None).puts(b"from C")
            os.system("echo from a child")
        return RESETS.get(self.quirk, lambda *pair: pair)(np.float32([0, self.drawn]), {})

    def step(self, action):
        self.time, self.steps = self.time + 1, self.steps + 1
        if self.steps == self.at:
            first_worker = multiprocessing.current_process().name == "worker 0"
            if self.quirk == "hangs" or (self.quirk == "one worker hangs" and first_worker):
                sleep(self.seconds)
            if self.quirk == "exits":
                sys.exit()
        reward = float(np.ravel(action)[0] + self.drawn)
        result = np.float32([self.time, self.drawn]), reward, False, self.time == 5, {}
        return STEPS.get(self.quirk, lambda *five: five)(*result)

    def render(self):
        return PICTURES.get(self.quirk, PICTURES["floats"])(self.time / 5)

    def close(self):
        Quirky.connected = False


gym.register("Quirky-v0", Quirky)
