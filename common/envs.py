"""Gymnasium environments other than Atari, stepped as a batch with flat float32 observations."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from common.errors import NotFiniteError, RunError, UsageError, describe
from common.ids import make_by_id, refuse_actions
from common.step import LONGEST_EPISODE, Scoreboard, Step, seed_for
from common.viewer import Viewer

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


def to_bounds(action: np.ndarray, spaces: dict[str, Any]) -> np.ndarray:
    """Map (N, actions) from -1..1 onto the Box's bounds, shape and dtype. Beyond that, clip."""
    low, high = np.array(spaces["low"]), np.array(spaces["high"])
    bounded = np.isfinite(low) & np.isfinite(high)  # the other entries are not rescaled
    bottom, top = np.where(bounded, low, -1), np.where(bounded, high, 1)
    scaled = bottom + (action.reshape(-1, *low.shape) + 1.0) / 2 * (top - bottom)
    scaled = scaled if "float" in spaces["dtype"] else scaled.round()
    return np.asarray(scaled.clip(low, high), dtype=spaces["dtype"])


def as_batch_of_one(observation: Any, spaces: dict[str, Any]) -> np.ndarray:
    """An observation from the user's own program, as a network takes it."""
    flat = np.array(observation, dtype=np.float32).reshape(1, -1)
    if [flat.size] != spaces["observation"]:
        raise ValueError(
            f"the policy takes {spaces['observation'][0]} numbers, not {flat.size}. As in "
            "training, apply gymnasium.spaces.flatten, and remove velocities if they were hidden"
        )
    return flat


def visible_entries(env: gym.Env, name: str, hide_velocity: bool) -> np.ndarray:
    """Which entries of the flattened observation the agent gets."""
    if not env.observation_space.is_np_flattenable:
        raise UsageError(f"{name} has observations of no fixed size. Wrap it to give a Box")
    entries = np.arange(gym.spaces.flatdim(env.observation_space))
    if not hide_velocity:
        return entries
    built_in = type(env.unwrapped).__module__.startswith("gymnasium.")
    if not (built_in and env.spec and env.spec.name in VELOCITIES):
        raise UsageError(f"--hide-velocity does not know {name}, only {', '.join(VELOCITIES)}")
    return np.delete(entries, VELOCITIES[env.spec.name])


def action_facts(space: Any) -> dict[str, Any]:
    if isinstance(space, gym.spaces.Discrete):
        return {"actions": int(space.n), "start": int(space.start)}
    bounds = {"low": space.low.tolist(), "high": space.high.tolist()}
    return {"actions": space.low.size, **bounds, "dtype": space.dtype.name}


class GymEnvs:
    """`num_envs` copies of `args.env`, or of `make_env()`. Each restarts as soon as it ends."""

    def __init__(
        self,
        args: argparse.Namespace,
        num_envs: int,
        actions: type[gym.Space],
        make_env: MakeEnv | None = None,
        training: bool = True,
        viewer: Viewer | None = None,
    ) -> None:
        self.name, self.viewer = args.env, viewer
        options = dict(args.env_kwargs or {})
        options.pop("render_mode", None)  # that is for --video and --render to choose
        if args.max_episode_steps:
            options["max_episode_steps"] = args.max_episode_steps
        if viewer:
            viewer.prepare(make_by_id(args.env, **options), args.env)
            options["render_mode"] = "human" if viewer.window else "rgb_array"
        if make_env and args.env_kwargs:
            raise UsageError("--env-kwargs cannot reach make_env. Pass those arguments in make_env")
        make_env = make_env or functools.partial(make_by_id, args.env, **options)
        self.envs = [make_env() for _ in range(num_envs)]

        env = self.envs[0]
        if not isinstance(env, gym.Env):
            raise UsageError(f"make_env must return one gymnasium.Env, not {type(env).__name__}")
        if not isinstance(env.action_space, actions):
            raise refuse_actions(args.env, env.action_space)
        self.observation_space = env.observation_space
        self.visible = visible_entries(env, args.env, getattr(args, "hide_velocity", False))
        self.spaces = {"observation": [len(self.visible)], **action_facts(env.action_space)}
        self.size = gym.spaces.flatdim(env.observation_space)
        own_limit = env.spec.max_episode_steps if env.spec else None
        self.limit = args.max_episode_steps or own_limit or (None if training else LONGEST_EPISODE)
        seen = f"{len(self.visible)} of {self.size} observed numbers"
        self.description = " ".join(f"{args.env}: {seen}, actions {env.action_space}".split())

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            raise RunError(f"the environment {self.name} raised {describe(error)}") from error

    def flat(self, observation: Any) -> np.ndarray:
        if not isinstance(self.observation_space, gym.spaces.Box):
            observation = gym.spaces.flatten(self.observation_space, observation)
        observation = np.asarray(observation, dtype=np.float32)
        return observation.reshape(self.size)[self.visible]

    def restart(self, env: gym.Env, seed: int | None = None) -> np.ndarray:
        return self.flat(env.reset(seed=seed)[0])

    def act(self, env: gym.Env, action: Any) -> tuple[np.ndarray, float, bool, bool]:
        observation, reward, terminated, truncated, _ = env.step(action)
        return self.flat(observation), np.asarray(reward).item(), bool(terminated), bool(truncated)

    def check(self, **arrays: np.ndarray) -> None:
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                where = f"{self.name}, at step {self.steps} of that environment"
                raise NotFiniteError(f"NaN or infinity in the {name.replace('_', ' ')} of {where}")

    def reset(self, seed: int, stagger: bool = False) -> np.ndarray:
        """`stagger` cuts the first episodes short, unscored, so they do not all end together."""
        count = len(self.envs)
        self.steps, self.scoreboard = 0, Scoreboard(count)
        self.cut_early = np.arange(count) * (self.limit or 0) // count * stagger  # 0 for never
        seeds = [seed_for(seed, "environment", i) for i in range(count)]
        observation = np.stack(
            [self.call(self.restart, *pair) for pair in zip(self.envs, seeds, strict=True)]
        )
        self.check(observation=observation)
        return observation

    def step(self, action: np.ndarray) -> Step:
        """Take (N, ...) actions that lie in the environment's own action space."""
        self.steps += 1
        self.check(action=action)
        actions = action.tolist() if "start" in self.spaces else action
        results = [self.call(self.act, *pair) for pair in zip(self.envs, actions, strict=True)]
        final_observation, reward, terminal, truncated = map(np.array, zip(*results, strict=True))
        self.check(observation=final_observation, reward=reward)
        if self.viewer and not self.viewer.window:
            self.viewer.record(self.call(self.envs[0].render))

        if self.limit:
            truncated |= self.scoreboard.length + 1 >= self.limit
        whole = terminal | truncated
        restarted = whole | (self.cut_early == self.steps)
        truncated = restarted & ~terminal
        episodes = self.scoreboard.add(reward, whole, truncated)
        observation = final_observation.copy()
        for i in np.flatnonzero(restarted):
            observation[i] = self.call(self.restart, self.envs[i])
            self.check(observation=observation[i])
            self.scoreboard.score[i] = self.scoreboard.length[i] = self.cut_early[i] = 0
        reward = reward.astype(np.float32)
        return Step(
            observation, reward, terminal, truncated, restarted, final_observation, episodes
        )

    def close(self) -> None:
        while self.envs:
            self.call(self.envs.pop().close)
