"""The user's environment, made so that whatever goes wrong in it is named."""

import argparse
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self, TypeVar

import gymnasium as gym
import numpy as np

from common.envs import MakeEnv
from common.errors import RunError, UsageError, WrongTask
from common.harness.advice import make_by_id, refuse_actions
from common.harness.exits import NotFiniteError, describe


class Closable(Protocol):
    def close(self) -> None: ...


Owned = TypeVar("Owned", bound=Closable)


def call_env(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    except Exception as error:
        raise RunError(f"the environment {name} raised {describe(error)}") from error


class Transparent(gym.Wrapper):
    """A wrapper that leaves the environment's id and time limit in view, at no cost."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec


def not_finite(what: str, name: str, step: int) -> NotFiniteError:
    where = f"{name}, at step {step} of that environment"
    return NotFiniteError(f"NaN or infinity in the {what} of {where}")


class Checked(Transparent):
    """Turns an exception, or a result that nothing can learn from, into a line that says so."""

    def __init__(self, env: gym.Env, name: str) -> None:
        super().__init__(env)
        self.name, self.space, self.steps = name, env.observation_space, 0
        self.size = gym.spaces.flatdim(self.space)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self.size,))

    def flat(self, observation: Any) -> np.ndarray:
        if not isinstance(self.space, gym.spaces.Box):
            observation = gym.spaces.flatten(self.space, observation)
        return np.asarray(observation, dtype=np.float32).reshape(self.size)

    def check(self, what: str, array: np.ndarray) -> None:
        if np.count_nonzero(np.isfinite(array)) < array.size:  # a third of the time of .all()
            raise not_finite(what, self.name, self.steps)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation = call_env(self.name, lambda: self.flat(self.env.reset(seed=seed)[0]))
        self.check("observation", observation)
        return observation, {}

    def step(self, action: Any) -> Any:
        self.steps += 1
        if isinstance(action, np.ndarray):
            self.check("action", action)
        result = call_env(self.name, self.flat_step, action)
        self.check("observation", result[0])
        if not math.isfinite(result[1]):
            raise not_finite("reward", self.name, self.steps)
        return result

    def flat_step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = float(np.asarray(reward).item())
        return self.flat(observation), reward, bool(terminated), bool(truncated), info

    def render(self) -> Any:
        return call_env(self.name, self.env.render)

    def close(self) -> None:
        call_env(self.name, self.env.close)


def unchecked_maker(args: argparse.Namespace, make_env: MakeEnv | None, **more: Any) -> MakeEnv:
    """What makes one environment: the user's `make_env`, or else the flags."""
    if make_env and args.env_kwargs:
        raise UsageError("--env-kwargs cannot reach make_env. Pass those arguments in make_env")
    options = dict(args.env_kwargs or {})
    options.pop("render_mode", None)  # that is for --video and --render to choose
    if args.max_episode_steps:
        options["max_episode_steps"] = args.max_episode_steps

    def make() -> gym.Env:
        env = make_env() if make_env else make_by_id(args.env, **options | more)
        if not isinstance(env, gym.Env):
            raise UsageError(f"make_env must return one gymnasium.Env, not {type(env).__name__}")
        if not env.observation_space.is_np_flattenable:
            raise UsageError(f"{args.env} has observations of no fixed size. Wrap it to give a Box")
        return env

    return make


def env_maker(args: argparse.Namespace, make_env: MakeEnv | None = None, **more: Any) -> MakeEnv:
    make = unchecked_maker(args, make_env, **more)
    return lambda: Checked(make(), args.env)


@contextlib.contextmanager
def advice_on_wrong_task(env_id: str, make_env: MakeEnv) -> Iterator[None]:
    """The core says only that a task will not do. This says why, and what would."""
    try:
        yield
    except WrongTask:
        with make_env() as env:  # an unknown id fails here, with the nearest valid one
            raise refuse_actions(env_id, env.action_space) from None


class Task(contextlib.ExitStack):
    """A `with` block in which environments are made. They are closed as it ends."""

    def __init__(self, args: argparse.Namespace, make_env: Any = None) -> None:
        super().__init__()
        self.args, self.make_env = args, env_maker(args, make_env)

    def __enter__(self) -> Self:
        self.enter_context(advice_on_wrong_task(self.args.env, self.make_env))
        return self

    def own(self, envs: Owned) -> Owned:
        self.callback(envs.close)
        return envs
