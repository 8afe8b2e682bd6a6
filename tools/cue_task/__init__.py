"""A task that only an agent with a memory can solve.

python rdpg.py --env tools.cue_task:Cue-v0 --total-steps 4000
python rdpg.py --env tools.cue_task:Cue-v0 --total-steps 4000 --memory none
"""

from typing import Any

import gymnasium as gym
import numpy as np


class Cue(gym.Env):
    """An observation shows -1 or 1. The action `delay` steps later is paid cue * action.

    So the best return is 1, and any agent that has forgotten the cue averages 0. The observation's
    second entry is 1 when the action that counts is due, and `noise` more entries are random.
    With `uneven` the cue comes at a random step, and the delay varies from half of `delay` to all.
    With `discrete` the two actions stand for -1 and 1. With `image` each entry is a bar of pixels.
    """

    def __init__(
        self,
        delay: int = 10,
        noise: int = 0,
        uneven: bool = False,
        discrete: bool = False,
        image: bool = False,
    ) -> None:
        self.delay, self.noise, self.uneven = delay, noise, uneven
        self.discrete, self.image = discrete, image
        self.action_space = gym.spaces.Discrete(2) if discrete else gym.spaces.Box(-1, 1, (1,))
        self.observation_space = gym.spaces.Box(-1, 1, (2 + noise,))
        if image:
            self.observation_space = gym.spaces.Box(0, 255, (12, 6 * (2 + noise), 1), np.uint8)

    def observe(self) -> np.ndarray:
        signals = self.cue * (self.time == self.shown_at), self.time == self.due_at
        entries = np.append(signals, self.np_random.uniform(-1, 1, self.noise)).astype(np.float32)
        if self.image:
            return np.kron(127 * (entries + 1), np.ones((12, 6))).astype(np.uint8)[..., None]
        return entries

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cue, self.time = float(self.np_random.choice([-1, 1])), 0
        self.shown_at, self.due_at = 0, self.delay
        if self.uneven:
            self.shown_at, early = self.np_random.integers(self.delay // 2 + 1, size=2).tolist()
            self.due_at += self.shown_at - early
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        answer = 2.0 * int(action) - 1 if self.discrete else float(action[0])
        paid = self.time == self.due_at
        self.time += 1
        return self.observe(), self.cue * answer * paid, paid, False, {}


gym.register("Cue-v0", f"{__name__}:Cue")
