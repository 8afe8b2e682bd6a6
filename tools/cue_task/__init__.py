"""A task that only an agent with a memory can solve.

python rdpg.py --env tools.cue_task:Cue-v0 --total-steps 4000
python rdpg.py --env tools.cue_task:Cue-v0 --total-steps 4000 --memory none
"""

from typing import Any

import gymnasium as gym
import numpy as np


class Cue(gym.Env):
    """The first observation shows -1 or 1. The action `delay` steps later is paid cue * action.

    So the best return is 1, and any agent that has forgotten the cue averages 0. The observation's
    second entry is 1 when the action that counts is due.
    """

    def __init__(self, delay: int = 10) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (2,))
        self.action_space = gym.spaces.Box(-1, 1, (1,))
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cue, self.time = float(self.np_random.choice([-1, 1])), 0
        return np.array([self.cue, 0], dtype=np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        paid = self.time == self.delay
        self.time += 1
        observation = np.array([0, self.time == self.delay], dtype=np.float32)
        return observation, self.cue * float(action[0]) * paid, paid, False, {}


gym.register("Cue-v0", f"{__name__}:Cue")
