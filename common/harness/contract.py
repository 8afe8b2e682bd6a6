"""Holds an environment to Gymnasium's contract, and names whatever goes wrong in it."""

import functools
import hashlib
import re
import reprlib
import time
import traceback
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from common.errors import RunError
from common.harness.advice import COMMON_CLASH
from common.harness.exits import NotFiniteError, describe, place
from common.spaces import flattenable

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
STEP_RESULT = "(observation, reward, terminated, truncated, info)"
OLD_STEP = f"step() must return {STEP_RESULT}, and it returned the old four values: add truncated"


def call_env(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Every call into the user's environment goes through here. The watchdog looks for it."""
    try:
        return method(*args, **kwargs)
    except RunError:
        raise
    except SystemExit as error:
        code = "" if error.code is None else repr(error.code)
        where = place(traceback.extract_tb(error.__traceback__))
        raise RunError(f"the environment {name} called sys.exit({code}){where}") from error
    except Exception as error:
        problem = f"raised {describe(error)}"
        if "(expected 5, got 4)" in str(error):  # as Gymnasium's own wrappers find out
            problem = f"breaks Gymnasium's contract: {OLD_STEP}"
        elif "reset() got an unexpected keyword" in str(error):
            problem = "breaks Gymnasium's contract: define reset(self, *, seed=None, options=None)"
        elif re.search(r"(module|named|from) 'common\b", str(error)):
            problem += f". {COMMON_CLASH}"
        raise RunError(f"the environment {name} {problem}") from error


def not_finite(what: str, name: str, step: int) -> RunError:
    """Only an action casts doubt on the agent. It never sees the others, and so can be saved."""
    where = f"{name}, at step {step} of that environment"
    return (NotFiniteError if what == "action" else RunError)(
        f"NaN or infinity in the {what} of {where}"
    )


def shown(value: Any) -> str:
    """Short enough for a message."""
    if isinstance(value, np.ndarray) and value.size > 4:
        return f"an array of shape {value.shape}"
    return " ".join(reprlib.repr(value.tolist() if hasattr(value, "tolist") else value).split())


def identity_of(env: gym.Env) -> dict[str, str]:
    """What tells a new environment from another that has no id: its wrappers and plain settings."""
    name = env.spec.id if env.spec else type(env.unwrapped).__name__
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper):
        layers.append(layers[-1].env)
    settings = [
        (
            type(layer).__name__,
            [x for x in vars(layer).items() if isinstance(x[1], int | float | str)],
        )
        for layer in layers
    ]
    return {"make_env": name, "variant": hashlib.sha256(repr(settings).encode()).hexdigest()[:6]}


class Transparent(gym.Wrapper):
    """A wrapper that leaves the environment's id and time limit in view, at no cost."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec


class Checked(Transparent):
    """Gives finite observations that fit their space, and plain rewards, or says what was wrong."""

    def __init__(self, env: gym.Env, name: str) -> None:
        super().__init__(env)
        self.name, self.steps, self.closed = name, 0, False
        self.space = flattenable(env.observation_space)
        self.size, self.is_box = gym.spaces.flatdim(self.space), type(self.space) is gym.spaces.Box
        self.identity, self.seconds = identity_of(env), 0.0  # spent in reset and step
        masks = env.has_wrapper_attr("action_masks") and env.get_wrapper_attr("action_masks")
        if callable(masks):
            self.action_masks = functools.partial(call_env, name, masks)

    def timed(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        began = time.monotonic()
        result = call_env(self.name, method, *args, **kwargs)
        self.seconds += time.monotonic() - began
        return result

    def breach(self, problem: str) -> RunError:
        return RunError(f"the environment {self.name} breaks Gymnasium's contract: {problem}")

    def check(self, what: str, array: np.ndarray) -> None:
        if np.count_nonzero(np.isfinite(array)) < array.size:  # quicker than .all()
            raise not_finite(what, self.name, self.steps)

    def checked(self, observation: Any, method: str) -> Any:
        try:
            flat = observation if self.is_box else gym.spaces.flatten(self.space, observation)
            array = np.asarray(flat, dtype=np.float32).reshape(self.size)
        except (ValueError, TypeError, LookupError):
            got, wanted = shown(observation), " ".join(str(self.space).split())
            if self.is_box and isinstance(observation, np.ndarray):
                got, wanted = f"of shape {observation.shape}", f"of shape {self.space.shape}"
            problem = f"{method}() gave an observation {got}, but observation_space is {wanted}"
            raise self.breach(problem) from None
        self.check("observation", array)
        return array if self.is_box else observation

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:  # which Gymnasium leaves unseeded, though environments sample them
            self.space.seed(seed)
            self.action_space.seed(seed)
        result = self.timed(self.env.reset, seed=seed)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and isinstance(result[1], dict | None)):
            raise self.breach(f"reset() must return (observation, info), not {shown(result)}")
        return self.checked(result[0], "reset"), result[1]

    def step(self, action: Any) -> Any:
        self.steps += 1
        if isinstance(action, np.ndarray):
            self.check("action", action)
        result = self.timed(self.env.step, action)
        try:
            observation, reward, terminated, truncated, info = result
        except (ValueError, TypeError):
            is_old = isinstance(result, tuple) and len(result) == 4
            problem = f"step() must return {STEP_RESULT}, not {shown(result)}"
            raise self.breach(OLD_STEP if is_old else problem) from None
        if not isinstance(reward, float):
            reward = self.one(float, "reward", reward)
        if not abs(reward) <= LARGEST_FLOAT32:
            raise not_finite("reward", self.name, self.steps)
        if not (type(terminated) is type(truncated) is bool):
            terminated = self.one(bool, "terminated", terminated)
            truncated = self.one(bool, "truncated", truncated)
        return self.checked(observation, "step"), reward, terminated, truncated, info

    def one(self, kind: type, what: str, value: Any) -> Any:
        try:
            return kind(np.asarray(value).item())
        except (ValueError, TypeError):
            problem = f"step() must give one {kind.__name__} as {what}, not {shown(value)}"
            raise self.breach(problem) from None

    def render(self) -> Any:
        return call_env(self.name, self.env.render)

    def close(self) -> None:
        self.closed = True
        call_env(self.name, self.env.close)
