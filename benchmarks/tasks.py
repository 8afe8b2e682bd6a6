"""The suite's own tasks. From the repository's root: --env benchmarks.tasks:Dispatch-v0."""

import itertools
import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete


class Task(gym.Env):
    """A subclass has `begin()`, `observe()` and `pay(action)`. Only a time limit ends it."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.info: dict[str, Any] = {}
        self.begin()
        return self.observe(), dict(self.info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        reward = float(self.pay(action))
        return self.observe(), reward, False, self.is_over(), dict(self.info)

    def begin(self) -> None:
        pass

    def is_over(self) -> bool:
        return False

    def observe(self) -> Any:
        raise NotImplementedError

    def pay(self, action: Any) -> Any:
        raise NotImplementedError


# ---- Ten questions each, which pay up to 1. Chance scores about 5, or 3.3 of three choices. ----


class Echo(Task):
    """Answer with the number that is shown. Every reward is far from 0."""

    def __init__(self) -> None:
        self.observation_space, self.action_space = Box(-1, 1, (1,)), Box(-1, 1, (1,))

    def observe(self) -> np.ndarray:
        self.wanted = self.np_random.uniform(-1, 1)
        return np.array([self.wanted], np.float32)

    def pay(self, action: np.ndarray) -> float:
        return 1 - abs(float(action[0]) - self.wanted)


class Aim(Echo):
    """Point at a bright square in a camera's frame: -1 is the left edge, and 1 the right."""

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = Box(0, 255, (48, 48, 3), np.uint8)

    def observe(self) -> np.ndarray:
        top, left = self.np_random.integers(0, 40, 2, endpoint=True)
        self.wanted = (left - 20) / 20
        frame = np.full((48, 48, 3), 60, np.uint8)
        frame[top:, left:][:8, :8] = 230
        return frame


class Spot(Task):
    """One pixel is lit, in a given row. Say whether it is the left or the right one."""

    def __init__(self, side: int = 50, row: int = 49, level: int = 255) -> None:
        self.observation_space: gym.Space = Box(0, level, (side, side), np.uint8)
        self.action_space, self.side, self.row, self.level = Discrete(2), side, row, level

    def observe(self) -> Any:
        self.wanted, frame = self.np_random.integers(2), np.zeros((self.side,) * 2, np.uint8)
        frame[self.row, (10, 30)[self.wanted]] = self.level
        return frame

    def pay(self, action: int) -> bool:
        return bool(action == self.wanted)


class Depth(Spot):
    """Say which half of a 16-bit depth map is nearer. A colour frame and two joints distract."""

    def __init__(self) -> None:
        super().__init__()
        colour, depth = Box(0, 255, (16, 16, 3), np.uint8), Box(0, 65535, (16, 16), np.uint16)
        self.observation_space = Dict(colour=colour, depth=depth, joints=Box(-1, 1, (2,)))

    def observe(self) -> Any:
        self.wanted = self.np_random.integers(2)
        halves = np.where(np.arange(16) // 8 == self.wanted, 37_440, 40_000)
        return {
            "colour": np.full((16, 16, 3), self.np_random.integers(256), np.uint8),
            "depth": np.tile(halves.astype(np.uint16), (16, 1)),
            "joints": self.np_random.uniform(-1, 1, 2).astype(np.float32),
        }


class Dials(Task):
    """Set each dial or switch as it is shown. A step may be made to wait, as for a simulator."""

    def __init__(self, binary: bool = False, count: int = 2, seconds: float = 0.0) -> None:
        self.observation_space: MultiDiscrete = MultiDiscrete([2 if binary else 3] * count)
        self.action_space = MultiBinary(count) if binary else MultiDiscrete([3] * count)
        self.seconds = seconds

    def observe(self) -> np.ndarray:
        self.wanted = self.np_random.integers(self.observation_space.nvec)
        return self.wanted

    def pay(self, action: np.ndarray) -> Any:
        if self.seconds:
            time.sleep(self.seconds)
        return np.mean(self.wanted == action)


# ---- Longer tasks ----


class Belt(Task):
    """Small parts ride a belt past a camera. Reject each red one as it passes the gate.

    Twenty get there, and each pays 1 if it is rightly rejected or let through, and else -1.
    """

    GOOD, BAD, SPEED, SPACING = (70, 170, 90), (200, 70, 60), 8, 24  # colours, then pixels

    def __init__(self) -> None:
        self.observation_space = Box(0, 255, (60, 100, 3), np.uint8)
        self.action_space = Discrete(2)

    def new_part(self, left: int) -> list[int]:
        top, shift, is_bad = self.np_random.integers([56, self.SPEED, 2])
        return [left + shift, top, is_bad]

    def begin(self) -> None:
        self.parts = [self.new_part(self.SPACING * i) for i in (3, 2, 1, 0)]

    def observe(self) -> np.ndarray:
        frame = np.full((60, 100, 3), 90, np.uint8)
        for left, top, is_bad in self.parts:
            frame[top : top + 4, left : left + 4] = self.BAD if is_bad else self.GOOD
        return frame

    def pay(self, action: int) -> int:
        for part in self.parts:
            part[0] += self.SPEED
        if self.parts[0][0] < 4 * self.SPACING:
            return 0
        (*_, is_bad), self.parts = self.parts[0], [*self.parts[1:], self.new_part(0)]
        return 1 if action == is_bad else -1


class Dispatch(Task):
    """Choose the next of up to 20 jobs for one machine, or wait. Waiting jobs cost their weight.

    Only a job whose material has come may start. Random legal play scores -130, and taking the
    most weight per unit of work -62.
    """

    SLOTS = 20

    def __init__(self) -> None:
        self.observation_space = Box(0, 100, (4 * self.SLOTS,))
        self.action_space = Discrete(self.SLOTS + 1)

    def begin(self) -> None:
        self.jobs, self.now = np.zeros((self.SLOTS, 4), np.float32), 0  # 1, work, weight, delay
        self.take_orders(5)

    def take_orders(self, count: int) -> None:
        if count:
            free = self.np_random.permutation(np.flatnonzero(self.jobs[:, 0] == 0))[:count]
            self.jobs[free] = self.np_random.integers([1, 1, 1, 0], [2, 5, 6, 6], (len(free), 4))

    def observe(self) -> np.ndarray:
        ready = (self.jobs[:, 0] == 1) & (self.jobs[:, 3] == 0)
        self.info["action_mask"] = np.append(ready, True)
        return self.jobs.flatten()

    def pay(self, action: int) -> float:
        if not self.info["action_mask"][action]:
            raise ValueError(f"slot {action} has no job that is ready")
        work = 1
        if action < self.SLOTS:
            work, self.jobs[action] = int(self.jobs[action, 1]), 0
        cost = 0.1 * work * self.jobs[:, 2].sum()
        self.jobs[:, 3] = np.maximum(self.jobs[:, 3] - work, 0)
        self.now += work
        self.take_orders(self.np_random.poisson(0.33 * work))
        return float(-cost)

    def is_over(self) -> bool:
        return self.now >= 100


class Inventory(Task):
    """Each week of a year, order up to 5 each of three products, which come two weeks later.

    An item costs 1, sells for 2, and costs 0.1 a week on the shelf. A base-stock rule scores 245.
    """

    def __init__(self) -> None:
        self.observation_space, self.action_space = Box(0, 200, (9,)), MultiDiscrete([6] * 3)

    def begin(self) -> None:
        self.shelf, self.coming = np.full(3, 5), [np.zeros(3, int)] * 2

    def observe(self) -> np.ndarray:
        return np.concatenate([self.shelf, *self.coming], dtype=np.float32)

    def pay(self, action: np.ndarray) -> Any:
        stock, demand = self.shelf + self.coming[0], self.np_random.poisson([1, 2, 3])
        sold = np.minimum(stock, demand)
        self.shelf, self.coming = np.minimum(stock - sold, 40), [self.coming[1], action]
        self.info["fill_rate"] = sold.sum() / max(demand.sum(), 1)
        return np.sum(2 * sold - action - 0.1 * self.shelf)


class Reactor(Task):
    """Keep a tank at a set point, by a heater and a coolant valve. Its sensor is three steps late.

    In units of `unit`, random play scores -110 and a proportional controller -30.
    """

    def __init__(self, unit: float = 1.0) -> None:
        reading, goal = Box(200, 600, (1,)), Box(300, 380, (1,))
        self.observation_space = Dict(temperature=reading, goal=goal, last=Box(0, 50, (2,)))
        self.action_space, self.unit = Box(0, np.array([50, 1], np.float32)), unit

    def begin(self) -> None:
        self.jacket = self.np_random.uniform(315, 345)
        self.tank, self.last = [self.jacket] * 4, np.zeros(2)  # the tank's whole history
        self.goals = self.np_random.uniform(320, 360, 2)  # the second holds from step 50

    @property
    def goal(self) -> float:
        return float(self.goals[int(len(self.tank) >= 54)])

    def observe(self) -> dict[str, np.ndarray]:
        reading = self.np_random.normal(self.tank[-4], 0.2)
        shown = {"temperature": reading, "goal": self.goal, "last": self.last}
        return {name: np.array(x, np.float32, ndmin=1) for name, x in shown.items()}

    def pay(self, action: np.ndarray) -> float:
        self.last, (heat, valve), tank = action, action.tolist(), self.tank[-1]
        cooling = (0.01 + 0.08 * valve) * (self.jacket - 290)
        self.jacket += 0.1 * (heat + tank - self.jacket) - cooling
        self.tank.append(0.8 * tank + 0.2 * self.jacket)
        miss = abs(self.tank[-1] - self.goal)
        self.info["is_success"] = miss < 2
        return float(-self.unit * (0.1 * miss + 0.002 * heat))


def spiked_cartpole(spike: float = -1e4) -> gym.Env:
    """CartPole with one outlying reward, at each copy's fiftieth step."""
    steps = itertools.count(1)
    env = gym.make("CartPole-v1").unwrapped
    return gym.wrappers.TransformReward(env, lambda r: float(r) + spike * (next(steps) == 50))


TIME_LIMITS = dict.fromkeys(["Echo", "Aim", "Spot", "Depth", "Dials"], 10)
TIME_LIMITS |= {"Belt": 60, "Dispatch": 100, "Inventory": 52, "Reactor": 100}
for name, limit in TIME_LIMITS.items():
    gym.register(f"{name}-v0", f"{__name__}:{name}", max_episode_steps=limit)
gym.register("Spike-v0", f"{__name__}:spiked_cartpole", max_episode_steps=500)
