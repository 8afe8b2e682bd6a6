"""Batches of Gymnasium environments, and what any batch gives back."""

import argparse
import contextlib
import functools
import math
import os
import random
import re
import sys
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.wrappers import ClipAction, NormalizeObservation, NormalizeReward, TimeLimit

from common.spaces import Spaces, flattenable, part_of, with_actions, with_observations
from common.utils import Diverged, RunError, UsageError, seed_everything, seed_for
from common.workers import Child, serve

MakeEnv = Callable[[], gym.Env]
MAKE_ENV = "<make_env>"  # stands for the id when `train` is handed a maker
LONGEST_EPISODE = 27_000  # steps, where nothing else limits an episode: half an hour of Atari
ATARI_ID = re.compile(r"(?:ale_py:)?(?:ALE/)?(\w+?)(?:NoFrameskip|Deterministic)?(-v[045])?", re.I)
TWO_PLAYER_ROMS = {"combat", "joust", "maze_craze", "warlords"}  # loading one ends the process


class Episode(NamedTuple):
    score: float  # the sum of raw rewards over a whole episode
    length: int
    cut: bool  # by a time limit
    info: Mapping[str, float] = {}  # the numbers in its last step's


class Step(NamedTuple):
    """One step of N environments. Those that ended have been reset already."""

    observation: np.ndarray  # (N, ...) what to act on next
    reward: np.ndarray  # (N,) raw
    terminal: np.ndarray  # (N,) nothing to bootstrap from: the episode ended, or a life was lost
    truncated: np.ndarray  # (N,) a time limit, and not terminal: bootstrap from final_observation
    restarted: np.ndarray  # (N,) `observation` is the first of a new episode
    final_observation: np.ndarray  # (N, ...) where truncated, what the action really led to
    episodes: list[Episode]  # those that just ended


class Report(NamedTuple):
    """What `learn` yields after each round of its loop."""

    steps: int  # taken in this round, over all environments
    episodes: list[Episode]  # those that ended in it
    losses: dict[str, float]  # and any other number that is worth logging


class Envs:
    """A batch of environments, each of which restarts as soon as it ends."""

    name: str
    description: str
    spaces: Spaces
    num_envs: int
    threads = 1  # that torch should use beside it
    score: np.ndarray  # (N,) of the open episodes
    length: np.ndarray
    reset: Callable[..., np.ndarray]  # takes a seed, and gives the first observations
    send: Callable[..., None]  # takes (N,) or (N, A) actions, and starts a step
    receive: Callable[..., Step]  # waits for it

    def step(self, action: np.ndarray) -> Step:
        self.send(action)
        return self.receive()

    def close(self) -> None:
        pass

    def keep_score(self, reward: Any, ended: Any, cut: Any, infos: Any = None) -> list[Episode]:
        """Add raw rewards up, and return the episodes that ended."""
        self.score += reward
        self.length += 1
        episodes = []
        for i in np.flatnonzero(ended):
            info = infos[i] if infos else {}
            episodes.append(Episode(float(self.score[i]), int(self.length[i]), bool(cut[i]), info))
            self.score[i] = self.length[i] = 0
        return episodes


def atari_game(env_id: str) -> tuple[str, float] | None:
    """The ROM and the chance of a sticky action that an id stands for; None if it is not Atari."""
    if env_id in gym.registry and "ale_py" not in str(gym.registry[env_id].entry_point):
        return None  # CartPole-v1, or somebody's own Tennis-v0
    if match := ATARI_ID.fullmatch(env_id):
        from ale_py import roms  # here, so that other tasks need no ale-py

        for rom in set(roms.get_all_rom_ids()) - TWO_PLAYER_ROMS:
            if rom.replace("_", "") == match[1].replace("_", "").lower():
                return rom, 0.25 if (match[2] or "").lower() in ("-v0", "-v5") else 0.0
    return None


def on_atari(args: argparse.Namespace) -> bool:
    """Whether the agent sees an Atari game's screen. Its RAM is a task like any other."""
    return bool(atari_game(args.env)) and (args.env_kwargs or {}).get("obs_type") != "ram"


def gym_make(args: argparse.Namespace, render_mode: str | None = None) -> gym.Env:
    """gym.make for --env. `module:Id` is looked for in the working directory too."""
    if args.env == MAKE_ENV:
        raise UsageError("this run's environment came from make_env: use that program again")
    spec, options = args.env, {**(args.env_kwargs or {}), "render_mode": render_mode}
    if not render_mode:
        del options["render_mode"]  # which an environment need not take
    if game := atari_game(args.env):
        rules = {"game": game[0], "repeat_action_probability": game[1], "frameskip": 4}
        spec = EnvSpec(game[0], "ale_py:AtariEnv", kwargs=rules, max_episode_steps=LONGEST_EPISODE)
    elif ":" in args.env and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if args.max_episode_steps:
        options["max_episode_steps"] = args.max_episode_steps
    try:
        return gym.make(spec, **options)
    except (gym.error.Error, ImportError, TypeError, ValueError, RuntimeError) as error:
        unknown, is_ram = isinstance(error, gym.error.UnregisteredEnv), "-ram" in args.env
        hint = " If a module registers it with Gymnasium, write --env module:Id" * unknown
        hint = """ For Atari's RAM: --env-kwargs '{"obs_type": "ram"}'""" if is_ram else hint
        raise UsageError(f"cannot make {args.env}: {error}{hint}") from error


def first_reset(env: Any, name: str) -> tuple[Any, Any]:
    """An observation and its info. The old gym's environments take no seed, and give no info."""
    wanted = "a gymnasium.Env whose reset(seed=...) returns (observation, info), unlike the old gym"
    try:
        result = isinstance(env, gym.Env) and env.reset(seed=0)
    except TypeError as error:
        raise UsageError(f"{name} must be {wanted}: {error}") from error
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | None)):
        raise UsageError(f"{name} must be {wanted}")
    return result


def check_wrappers(env: Any, longest: int | None) -> None:
    """The first hides the actions' bounds, and no checkpoint has the others' statistics."""
    while isinstance(env, gym.Wrapper):
        if isinstance(env, ClipAction | NormalizeObservation | NormalizeReward):
            raise UsageError(f"remove the wrapper {type(env).__name__}. The agent does that itself")
        if isinstance(env, TimeLimit) and (inner := env._max_episode_steps) < (longest or 0):
            raise UsageError(f"--max-episode-steps cannot lift an inner TimeLimit of {inner} steps")
        env = env.env


def action_mask(env: gym.Env, observation: Any, info: Any) -> Any:
    """From a Dict observation, from `info`, or from sb3-contrib's method. None if there is none."""
    for holder in observation, info:
        if isinstance(holder, Mapping) and holder.get("action_mask") is not None:
            return holder["action_mask"]
    method = env.has_wrapper_attr("action_masks") and env.get_wrapper_attr("action_masks")
    return method() if callable(method) else None


class FlatEnv:
    """One environment, whose observations are flat float32 and end with any mask."""

    def __init__(self, env: gym.Env, space: gym.Space, spaces: Spaces, args: Any) -> None:
        self.env, self.space, self.spaces, self.close = env, space, spaces, env.close
        self.obeys_masks = getattr(args, "action_masks", False)
        self.pixels = [part for part in spaces.parts if part.get("pixels") and args.strict]

    def reset(self, seed: int | None) -> np.ndarray:
        if seed is not None:  # Gymnasium leaves these unseeded, though environments sample them
            self.env.observation_space.seed(seed)
            self.env.action_space.seed(seed)
        return self.flat(*self.env.reset(seed=seed))

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool]:
        observation, reward, terminated, truncated, self.info = self.env.step(action)
        flat = self.flat(observation, self.info, bool(terminated))
        return flat, float(np.asarray(reward).item()), bool(terminated), bool(truncated)

    def numbers_in_info(self) -> dict[str, float]:
        numbers = {k: x for k, x in (self.info or {}).items() if isinstance(x, Real | np.bool_)}
        return {str(key): float(x) for key, x in numbers.items() if math.isfinite(x)}

    def flat(self, observation: Any, info: Any, terminated: bool = False) -> np.ndarray:
        for part in self.pixels:
            part_of(observation, part)  # which refuses rescaled ones
        is_box = isinstance(self.space, Box)
        flat = observation if is_box else gym.spaces.flatten(self.space, observation)
        flat = np.asarray(flat, dtype=np.float32).reshape(-1)
        if not self.spaces.mask:
            if self.obeys_masks and info and info.get("action_mask") is not None:
                raise RunError("reset gave no action_mask. Give one there, or --no-action-masks")
            return flat
        mask = None if terminated else action_mask(self.env, observation, info)
        mask = np.zeros(self.spaces.mask) if mask is None else self.spaces.flat_mask(mask)
        return np.concatenate([flat, mask], dtype=np.float32)


class GymBatch(Envs):
    """`num_envs` copies of --env, or of `make_env()`, with Box actions."""

    action_kinds: tuple[type, ...] = (Box,)

    def __init__(
        self, args: argparse.Namespace, num_envs: int, make_env: Any, training: bool = True
    ) -> None:
        if isinstance(make_env, gym.Env):
            raise UsageError("make_env takes a function that makes one, as in lambda: MyEnv()")
        make = make_env or functools.partial(gym_make, args)
        self.num_envs, env = num_envs, make()
        self.parallel = training and getattr(args, "parallel_envs", False)
        with contextlib.ExitStack() as opened:  # a simulator may own a process, even if refused
            opened.callback(env.close)
            space, self.spaces = self.measure(env, args)
            if args.strict:
                check_wrappers(env, args.max_episode_steps)
            own_limit = env.spec.max_episode_steps if env.spec else None
            self.limit = args.max_episode_steps or own_limit or (not training) * LONGEST_EPISODE
            facts = space, self.spaces, args

            def open_copy(i: int) -> FlatEnv:
                seed_everything(seed_for(args.seed, i))  # or all would draw the same numbers
                return FlatEnv(make(), *facts)

            if self.parallel:
                opened.close()
                jobs = [functools.partial(open_copy, i) for i in range(num_envs)]
                self.envs: list[Any] = [Child(args.env, serve, job, fork=True) for job in jobs]
                return
            copies = [env, *(opened.enter_context(make()) for _ in range(num_envs - 1))]
            if len({id(copy.unwrapped) for copy in copies}) < num_envs:
                raise UsageError(f"{args.env} gave the same instance twice. Make a new one")
            self.envs = [FlatEnv(copy, *facts) for copy in copies]
            opened.pop_all()

    def measure(self, env: gym.Env, args: argparse.Namespace) -> tuple[gym.Space, Spaces]:
        """The part of the observation space that is flattened, and what the agent makes of it."""
        first = first_reset(env, args.env)
        own_name = env.spec.id if env.spec else type(env.unwrapped).__name__
        self.name = own_name if args.env == MAKE_ENV else args.env
        actions, space = env.action_space, flattenable(env.observation_space)
        if not isinstance(actions, self.action_kinds):
            raise UsageError(
                f"{self.name} has {type(actions).__name__} actions. For Box use a3c_continuous.py "
                "or rdpg.py, and for (Multi)Discrete ddqn_atari.py, a2c_atari.py or a3c_discrete.py"
            )
        if space is None:
            raise UsageError(f"{self.name} has observations of no fixed size. Wrap it in a Box")
        spaces = with_actions(actions)
        if spaces.low is None and args.action_masks:
            mask = action_mask(env, *first)
            spaces = spaces._replace(mask=0 if mask is None else spaces.flat_mask(mask).size)
            fits_both = len(spaces.nvec) > 1 and spaces.mask == spaces.scores == spaces.actions
            if fits_both and args.strict and not (isinstance(mask, tuple) and np.ndim(mask[0])):
                mend = "Give a tuple with an array a part, or use Discrete actions"
                raise UsageError(f"the action mask fits both values and combinations. {mend}")
        if spaces.mask and isinstance(space, Dict) and len(space) > 1:  # it moves to the end
            space = Dict([(key, part) for key, part in space.items() if key != "action_mask"])
        spaces = with_observations(spaces, space, args)
        FlatEnv(env, space, spaces, args).flat(*first)  # so that a refusal comes before any folder
        notes = [f"{self.name}: {gym.spaces.flatdim(space)} observed numbers, actions {actions}"]
        notes += [f"an image of (H, W, C) {tuple(image)}" for image in spaces.images]
        notes += [f"--env-kwargs {args.env_kwargs}"] * bool(args.env_kwargs)
        notes += ["an action mask"] * bool(spaces.mask)
        self.description = "; ".join(notes).replace("\n", "")  # a space may print on many lines
        return space, spaces

    def seen(self, observations: np.ndarray) -> np.ndarray:
        if not np.isfinite(observations).all():
            raise RunError(f"NaN or infinity in an observation of {self.name}")
        return self.spaces.images_first(observations)

    def call(self, i: int, method: str, *arguments: Any) -> Any:
        """A method of one copy's FlatEnv, in whichever process that is."""
        if self.parallel:
            self.envs[i].send((method, *arguments))
            return self.envs[i].receive()
        return getattr(self.envs[i], method)(*arguments)

    def reset(self, seed: int, stagger: bool = False) -> np.ndarray:
        """`stagger` cuts the first episodes short, unscored, so they do not all end together."""
        random.seed(seed_for(seed, "random"))  # some environments draw from these two generators
        np.random.seed(seed_for(seed, "numpy"))
        n, spread = self.num_envs, self.limit if stagger else 0
        self.steps, self.score, self.length = 0, np.zeros(n), np.zeros(n, dtype=int)
        self.cut_early = np.arange(n) * spread // n  # at this step; 0 for never
        seeds = [seed_for(seed, "environment", i) for i in range(n)]
        return self.seen(np.stack([self.call(i, "reset", seeds[i]) for i in range(n)]))

    def send(self, action: np.ndarray) -> None:
        """Take an agent's actions: (N,) from 0, or (N, A) in which -1 and 1 are a Box's bounds."""
        if not np.isfinite(action).all():
            raise Diverged(f"NaN or infinity in an action for {self.name}")
        pairs = zip(self.envs, self.spaces.env_actions(action), strict=True)
        if self.parallel:
            for child, one in pairs:
                child.send(("step", one))
        else:
            self.results = [env.step(one) for env, one in pairs]

    def receive(self) -> Step:
        results = [child.receive() for child in self.envs] if self.parallel else self.results
        final, reward, terminal, truncated = map(np.array, zip(*results, strict=True))
        if not np.isfinite(reward.astype(np.float32)).all():
            raise RunError(f"NaN or infinity in a reward of {self.name}")
        self.steps += 1
        if self.limit:
            truncated |= self.length + 1 >= self.limit
        finished = terminal | truncated
        restarted = finished | (self.cut_early == self.steps)  # a staggered cut is not scored
        infos = {i: self.call(i, "numbers_in_info") for i in np.flatnonzero(finished).tolist()}
        episodes = self.keep_score(reward, finished, ~terminal, infos)
        observation = final.copy()
        for i in np.flatnonzero(restarted).tolist():
            observation[i] = self.call(i, "reset", None)
            self.score[i] = self.length[i] = self.cut_early[i] = 0
        if self.spaces.mask:  # where nothing is legal there is nothing to bootstrap from
            terminal = terminal | ~self.spaces.has_legal_action(final)
            if not self.spaces.has_legal_action(observation).all():
                raise RunError(f"{self.name} has no legal action, though its episode goes on")
        observation = self.seen(observation)
        final = self.seen(final) if restarted.any() else observation
        reward, truncated = reward.astype(np.float32), restarted & ~terminal
        return Step(observation, reward, terminal, truncated, restarted, final, episodes)

    def close(self) -> None:
        while self.envs:
            self.envs.pop().close()


class DiscreteBatch(GymBatch):
    action_kinds = Discrete, MultiDiscrete, MultiBinary


class WithoutVelocities(GymBatch):
    """Gymnasium's control tasks with their velocities hidden, so that an agent needs a memory."""

    def measure(self, env: gym.Env, args: argparse.Namespace) -> tuple[gym.Space, Spaces]:
        velocities = {"Pendulum": 1, "MountainCarContinuous": 1, "InvertedPendulum": 2}
        velocities |= {"Hopper": 6, "Walker2d": 9, "HalfCheetah": 9}  # how many, at the end
        hidden = {name: slice(-n, None) for name, n in velocities.items()}
        hidden["InvertedDoublePendulum"] = slice(5, 8)
        space, spaces = super().measure(env, args)
        if not (env.spec and env.spec.name in hidden):
            raise UsageError(f"--hide-velocity knows only these tasks: {', '.join(hidden)}")
        self.visible = np.delete(np.arange(spaces.observation[0]), hidden[env.spec.name])
        self.description += "; velocities hidden"
        return space, spaces._replace(observation=[len(self.visible)], parts=[])

    def seen(self, observations: np.ndarray) -> np.ndarray:
        return super().seen(observations[:, self.visible])
