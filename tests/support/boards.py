"""Tasks with illegal or MultiDiscrete actions. Workers reach one as `boards:Picky-v0`."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

ACTIONS = {
    "discrete": lambda: Discrete(5, start=-2),
    "multidiscrete": lambda: MultiDiscrete([2, 4], start=[10, -1]),
    "grid": lambda: MultiDiscrete([[2, 3], [2, 2]]),
    "switches": lambda: MultiBinary(3),
}


class Picky(gym.Env):
    """Draws a mask each step, and raises on an action that it forbids. Higher actions pay more."""

    def __init__(self, where="info", actions="discrete", form="flat", dead_end=None):
        self.where, self.form, self.dead_end = where, form, dead_end
        space = self.action_space = ACTIONS[actions]()
        sizes = space.n if actions == "discrete" else getattr(space, "nvec", [2, 2, 2])
        self.sizes, self.observation_space = np.ravel(sizes), Box(-1, 1, (2,))
        if where == "dict":
            mask = MultiBinary(int(self.sizes.sum()))
            self.observation_space = Dict(action_mask=mask, board=self.observation_space)
        if where == "method":
            self.action_masks = self.mask

    def mask(self):
        if self.form == "gymnasium":  # 0 for off, 1 for on, 2 for either
            return np.int8([2 if all(legal) else legal[1] for legal in self.legal])
        if self.form == "joint":
            return np.outer(*self.legal)
        return tuple(self.legal) if self.form == "tuple" else np.concatenate(self.legal)

    def show(self):
        draw = self.np_random
        self.legal = [
            (draw.random(n) < 0.4) | (np.arange(n) == draw.integers(n)) for n in self.sizes
        ]
        if self.time == 0:
            self.legal[0][:] = True
        if self.time == self.dead_end:
            self.legal[-1][:] = False
        board = draw.uniform(-1, 1, 2).astype(np.float32)
        if self.where == "dict":
            return {"action_mask": self.mask(), "board": board}, {}
        given = self.where == "info" or (self.where == "late" and self.time)
        return board, {"action_mask": self.mask()} if given else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show()

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        values = np.ravel(action - getattr(self.action_space, "start", 0))
        if self.where != "late":
            assert all(legal[x] for legal, x in zip(self.legal, values, strict=True)), "illegal"
        self.time += 1
        observation, info = self.show()
        return observation, float(values.sum()), False, False, info


class Fork(gym.Env):
    """Action 0 pays 1 and ends. Action 1 leads where only action 0 is legal, and pays nothing."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.moved = False
        return np.float32([0]), {"action_mask": [1, 1]}

    def step(self, action):
        assert not (self.moved and action), "illegal"
        reward, self.moved = float(not (self.moved or action)), bool(action)
        return np.float32([1]), reward, not action, False, {"action_mask": [action, 0]}


gym.register("Picky-v0", Picky, max_episode_steps=6)
gym.register("Fork-v0", Fork)
