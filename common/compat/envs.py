"""For old programs: a batch of Gymnasium environments that takes the whole `args`."""

import argparse
import random
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from common.envs import GymBatch, MakeEnv, position_entries
from common.errors import UsageError
from common.harness.contract import call_env, not_finite
from common.harness.task import advice_on_wrong_task, unchecked_maker
from common.harness.viewer import Viewer
from common.step import Step


def visible_entries(env: gym.Env, name: str, hide_velocity: bool) -> np.ndarray:
    if not env.observation_space.is_np_flattenable:
        raise UsageError(f"{name} has observations of no fixed size. Wrap it to give a Box")
    if hide_velocity:
        return position_entries(env)
    return np.arange(gym.spaces.flatdim(env.observation_space))


class GymEnvs(GymBatch):
    def __init__(
        self,
        args: argparse.Namespace,
        num_envs: int,
        actions: type[gym.Space],
        make_env: MakeEnv | None = None,
        training: bool = True,
        viewer: Viewer | None = None,
    ) -> None:
        self.name, self.viewer, options = args.env, viewer, {}
        if viewer:
            viewer.prepare(unchecked_maker(args, None)(), args.env)
            options["render_mode"] = "human" if viewer.window else "rgb_array"
        make, limit = unchecked_maker(args, make_env, **options), args.max_episode_steps
        with advice_on_wrong_task(args.env, make):
            super().__init__(args.env, num_envs, actions, make, None, limit, training)
        if len({id(env.unwrapped) for env in self.envs}) < num_envs:
            raise UsageError("make_env gave the same instance twice: make a new one each time")
        hidden = getattr(args, "hide_velocity", False)
        self.visible = visible_entries(self.envs[0], args.env, hidden)
        self.spaces["observation"] = [len(self.visible)]

    def flat(self, observation: Any) -> np.ndarray:
        return super().flat(observation)[self.visible]

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return call_env(self.name, method, *args, **kwargs)

    def check(self, **arrays: Any) -> None:
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise not_finite(name.replace("_", " "), self.name, self.steps)

    def restart(self, env: gym.Env, seed: int | None = None) -> Any:
        observation = self.call(super().restart, env, seed)
        self.check(observation=observation)
        return observation

    def reset(self, seed: int, stagger: bool = False) -> np.ndarray:
        pythons, numpys = random.getstate(), np.random.get_state()
        try:
            return super().reset(seed, stagger)
        finally:  # this batch never seeded the global generators
            random.setstate(pythons)
            np.random.set_state(numpys)

    def step(self, action: np.ndarray) -> Step:
        self.check(action=action)
        step = super().step(action)
        self.check(observation=step.final_observation, reward=step.reward)
        return step

    def act(self, env: gym.Env, action: Any) -> Any:
        result = self.call(super().act, env, action)
        if self.viewer and not self.viewer.window and env is self.envs[0]:
            self.viewer.record(self.call(env.render))
        return result

    def close(self) -> None:
        self.call(super().close)
