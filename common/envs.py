"""Gymnasium environments other than Atari, stepped as a batch with flat float32 observations."""

import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from common.errors import UsageError, WrongTask
from common.step import LONGEST_EPISODE, Scoreboard, Step, seed_for

MakeEnv = Callable[[], gym.Env]

VELOCITIES = {  # where each task's observation keeps them
    "Pendulum": slice(2, 3),
    "MountainCarContinuous": slice(1, 2),
    "InvertedPendulum": slice(2, 4),
    "InvertedDoublePendulum": slice(5, 8),
    "Hopper": slice(-6, None),
    "Walker2d": slice(-9, None),
    "HalfCheetah": slice(-9, None),
}


def has_bounds(spaces: dict[str, Any]) -> np.ndarray:
    """Which entries of the Box have both. A huge bound is how some environments write "none"."""
    huge = {"float16": 65504, "int32": 2**31 - 1}.get(spaces["dtype"], 1e18)
    return (np.array(spaces["low"]) > -huge) & (np.array(spaces["high"]) < huge)


def to_bounds(action: np.ndarray, spaces: dict[str, Any]) -> np.ndarray:
    """Map (N, actions) from -1..1 onto the Box's bounds, shape and dtype. Beyond that, clip."""
    low, high = np.array(spaces["low"]), np.array(spaces["high"])
    bounded = has_bounds(spaces)  # the other entries are not rescaled
    bottom, top = np.where(bounded, low, -1), np.where(bounded, high, 1)
    scaled = bottom + (action.reshape(-1, *low.shape) + 1.0) / 2 * (top - bottom)
    scaled = scaled if "float" in spaces["dtype"] else scaled.round()
    return np.asarray(scaled.clip(low, high), dtype=spaces["dtype"])


def position_entries(env: gym.Env) -> np.ndarray:
    """Which entries of the flattened observation are not velocities."""
    built_in = type(env.unwrapped).__module__.startswith("gymnasium.")
    if not (built_in and env.spec and env.spec.name in VELOCITIES):
        raise UsageError(f"--hide-velocity knows only these tasks: {', '.join(VELOCITIES)}")
    entries = np.arange(gym.spaces.flatdim(env.observation_space))
    return np.delete(entries, VELOCITIES[env.spec.name])


def parts_of(space: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], gym.Space]:
    """The spaces within any Dict or Tuple, in the order of flattening, by the keys to each."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return {path: space}
    entries = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
    return {k: part for key, entry in entries for k, part in parts_of(entry, (*path, key)).items()}


def flattenable(space: Any) -> Any:
    """`space` less the entries of a Dict that have no fixed size. None if nothing is left."""
    if isinstance(space, gym.spaces.Dict):
        parts = [(key, flattenable(part)) for key, part in space.items()]
        return gym.spaces.Dict([(k, part) for k, part in parts if part is not None]) or None
    with suppress(NotImplementedError):  # as a custom space answers
        return space if space.is_np_flattenable else None
    return None


def action_facts(space: Any) -> dict[str, Any]:
    if isinstance(space, gym.spaces.Discrete):
        return {"actions": int(space.n), "start": int(space.start)}
    bounds = {"low": space.low.tolist(), "high": space.high.tolist()}
    return {"actions": space.low.size, **bounds, "dtype": space.dtype.name}


def gym_make(env_id: str, env_kwargs: dict[str, Any] | None, limit: int | None) -> gym.Env:
    options: dict[str, Any] = {"max_episode_steps": limit, "disable_env_checker": True}
    try:
        return gym.make(env_id, **options | (env_kwargs or {}))
    except Exception as error:
        raise WrongTask(f"cannot make {env_id}: {error}") from error


class GymBatch:
    """`num_envs` copies of `env_id`, or of `make_env()`. Each restarts as soon as it ends."""

    def __init__(
        self,
        env_id: str,
        num_envs: int,
        actions: type[gym.Space],  # the kind that the algorithm needs
        make_env: MakeEnv | None = None,
        env_kwargs: dict[str, Any] | None = None,
        max_episode_steps: int | None = None,
        training: bool = True,  # in evaluation even an endless task has a time limit
    ) -> None:
        make_env = make_env or (lambda: gym_make(env_id, env_kwargs, max_episode_steps))
        self.envs = [make_env() for _ in range(num_envs)]
        env = self.envs[0]
        if not isinstance(env.action_space, actions):
            self.close()
            raise WrongTask(f"{env_id} has actions {env.action_space}, not {actions.__name__}")
        self.observation_space = flattenable(env.observation_space)
        self.size = gym.spaces.flatdim(self.observation_space)
        self.spaces = {"observation": [self.size], **action_facts(env.action_space)}
        own_limit = env.spec.max_episode_steps if env.spec else None
        self.limit = max_episode_steps or own_limit or (None if training else LONGEST_EPISODE)
        action_space = " ".join(str(env.action_space).split())  # a Box may print on several lines
        self.description = f"{env_id}: {self.size} observed numbers, actions {action_space}"
        for path in parts_of(env.observation_space):
            if path not in parts_of(self.observation_space):
                self.description += f"; {'/'.join(map(str, path))} is left out: it does not flatten"

    def flat(self, observation: Any) -> np.ndarray:
        if not isinstance(self.observation_space, gym.spaces.Box):
            observation = gym.spaces.flatten(self.observation_space, observation)
        return np.asarray(observation, dtype=np.float32).reshape(self.size)

    def restart(self, env: gym.Env, seed: int | None = None) -> np.ndarray:
        return self.flat(env.reset(seed=seed)[0])

    def act(self, env: gym.Env, action: Any) -> tuple[np.ndarray, float, bool, bool]:
        observation, reward, terminated, truncated, _ = env.step(action)
        return self.flat(observation), np.asarray(reward).item(), bool(terminated), bool(truncated)

    def reset(self, seed: int, stagger: bool = False) -> np.ndarray:
        """`stagger` cuts the first episodes short, unscored, so they do not all end together."""
        random.seed(seed_for(seed, "random"))  # some environments draw from these two generators
        np.random.seed(seed_for(seed, "numpy"))
        copies = len(self.envs)
        self.steps, self.scoreboard = 0, Scoreboard(copies)
        spread = self.limit if stagger and self.limit else 0
        self.cut_early = np.arange(copies) * spread // copies  # at this step; 0 for never
        seeds = [seed_for(seed, "environment", i) for i in range(copies)]
        return np.stack(list(map(self.restart, self.envs, seeds)))

    def step(self, action: np.ndarray) -> Step:
        """Take (N, ...) actions that lie in the environment's own action space."""
        self.steps += 1
        actions = action.tolist() if "start" in self.spaces else action  # only Discrete has a start
        results = [self.act(env, one) for env, one in zip(self.envs, actions, strict=True)]
        final, reward, terminal, truncated = map(np.array, zip(*results, strict=True))
        if self.limit:
            truncated |= self.scoreboard.length + 1 >= self.limit
        finished = terminal | truncated
        restarted = finished | (self.cut_early == self.steps)
        truncated = restarted & ~terminal  # a staggered cut is a truncation, but is not scored
        episodes = self.scoreboard.add(reward, finished, truncated)
        observation, reward = final.copy(), reward.astype(np.float32)
        for i in np.flatnonzero(restarted):
            observation[i] = self.restart(self.envs[i])
            self.scoreboard.score[i] = self.scoreboard.length[i] = self.cut_early[i] = 0
        return Step(observation, reward, terminal, truncated, restarted, final, episodes)

    def close(self) -> None:
        while self.envs:
            self.envs.pop().close()


class WithoutVelocities(GymBatch):
    """Shows only the positions, so that an agent needs a memory."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.visible = position_entries(self.envs[0])
        self.spaces["observation"] = [len(self.visible)]
        self.description += f", {self.size - len(self.visible)} of the numbers hidden"

    def flat(self, observation: Any) -> np.ndarray:
        return super().flat(observation)[self.visible]
