"""Small tasks with Discrete actions, for the tests, the benchmark and the experiments.

python ddqn_atari.py --env tools.small_tasks:Colours-v0 --max-minutes 1
python a2c_atari.py --env tools.small_tasks:Swing-v0 --max-minutes 1
"""

import math
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np


class Colours(gym.Env):
    """Ten blocks fall, one by one. Catching a blue one or dodging a red one pays 1, and else -1.

    The two colours are the same in grey. So the best return is 10, and a colour-blind agent's is 0.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 5}  # type: ignore[misc]
    RED, BLUE = (210, 85, 85), (52, 148, 180)

    def __init__(self, cells: int = 6, pixels: int = 4, render_mode: str | None = None) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (cells * pixels,) * 2 + (3,), np.uint8)
        self.action_space = gym.spaces.Discrete(3, start=-1)  # left, stay, right
        self.cells, self.pixels, self.render_mode = cells, pixels, render_mode

    def drop(self) -> None:
        self.row, self.column = 0, int(self.np_random.integers(self.cells))
        self.blue = self.np_random.random() < 0.5

    def render(self) -> Any:
        grid = np.zeros((self.cells, self.cells, 3), np.uint8)
        grid[self.row, self.column] = self.BLUE if self.blue else self.RED
        grid[-1, self.paddle] = 255
        return grid.repeat(self.pixels, axis=0).repeat(self.pixels, axis=1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.paddle, self.blocks = self.cells // 2, 10
        self.drop()
        return self.render(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.paddle = min(max(self.paddle + action, 0), self.cells - 1)
        self.row, reward = self.row + 1, 0.0
        if self.row == self.cells - 1:
            reward = 1.0 if (self.paddle == self.column) == self.blue else -1.0
            self.blocks -= 1
            self.drop()
        return self.render(), reward, self.blocks == 0, False, {}


class Swing(gym.Env):
    """A swing pays -1 a step until it is pumped up to `goal` degrees, for at most 500 steps.

    Random play gets there about one time in fifty. Always pushing the way that it moves averages
    about -66, and the best agents -60. It shows its angle and speed, in degrees.
    """

    def __init__(self, goal: float = 90.0) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = gym.spaces.Discrete(3)  # push left, rest, push right
        self.goal = goal

    def observe(self) -> np.ndarray:
        return np.array([math.degrees(self.angle), math.degrees(self.speed)], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.angle, self.speed = self.np_random.uniform(-0.1, 0.1), 0.0
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.speed += 0.1 * (1.15 * (action - 1) - 9.8 * math.sin(self.angle))
        self.angle += 0.1 * self.speed
        return self.observe(), -1.0, abs(math.degrees(self.angle)) >= self.goal, False, {}


class Roulette(gym.Env):
    """Every bet wins or loses 1 with even odds, whatever is shown. So every true Q-value is 0."""

    def __init__(self, bets: int = 20) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (8,))
        self.action_space = gym.spaces.Discrete(bets)

    def observe(self) -> np.ndarray:
        return self.np_random.uniform(-1, 1, 8).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.observe(), 1.0 if self.np_random.random() < 0.5 else -1.0, False, False, {}


gym.register("Roulette-v0", f"{__name__}:Roulette", max_episode_steps=100)
gym.register("Colours-v0", f"{__name__}:Colours")
gym.register("Swing-v0", f"{__name__}:Swing", max_episode_steps=500)
