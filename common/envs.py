"""Gymnasium environments other than Atari, stepped as a batch with flat observations."""

import argparse
import functools
import json
import random
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from common.actions import (
    IN_INFO,
    IN_OBSERVATION,
    MASK,
    find_mask,
    flat_mask,
    has_legal_action,
    mask_from,
)
from common.errors import RunError, UsageError, WrongTask
from common.ids import atari_game, make_ram_game
from common.images import images_first, with_images
from common.spaces import Spaces, flattenable, parts_of, spaces_of
from common.step import LONGEST_EPISODE, Scoreboard, Step, seed_for

MakeEnv = Callable[[], gym.Env]
IGNORE_IT = "Mend it, or pass --no-action-masks"


def gym_make(args: argparse.Namespace) -> gym.Env:
    options = {"max_episode_steps": args.max_episode_steps, "disable_env_checker": True}
    options |= args.env_kwargs or {}
    if atari_game(args.env):
        return make_ram_game(args.env, **options)
    try:
        return gym.make(args.env, **options)
    except Exception as error:
        raise WrongTask(f"cannot make {args.env}: {error}") from error


class FlatEnv:
    """One environment, whose observations are flat float32 and end with any mask."""

    def __init__(self, env: Any, name: str, space: Any, spaces: Spaces, mask_source: Any) -> None:
        """`mask_source` is where the mask is: "" if none was found, and None if none is wanted."""
        self.env, self.name, self.space = env, name, space
        self.spaces, self.mask_source = spaces, mask_source

    def reset(self, seed: int | None = None) -> np.ndarray:
        return self.flat(*self.env.reset(seed=seed))

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Any]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        flat = self.flat(observation, info, bool(terminated or truncated))
        return flat, np.asarray(reward).item(), bool(terminated), bool(truncated), info

    def flat(self, observation: Any, info: Any, is_last: bool = False) -> np.ndarray:
        is_box = isinstance(self.space, Box)
        flat = observation if is_box else gym.spaces.flatten(self.space, observation)
        flat = np.asarray(flat, dtype=np.float32).reshape(-1)
        if self.mask_source == "" and isinstance(info, Mapping) and info.get(MASK) is not None:
            raise RunError(f"{self.name} gives {IN_INFO}, but its first reset did not. {IGNORE_IT}")
        if not self.mask_source:
            return flat
        mask = np.zeros(self.spaces.mask)
        with suppress(Exception) if is_last else nullcontext():  # a last state need not have one
            if (given := mask_from(self.mask_source, self.env, observation, info)) is not None:
                mask = self.read(given)
        return np.concatenate([flat, mask], dtype=np.float32)

    def read(self, mask: Any) -> np.ndarray:
        try:
            return flat_mask(mask, self.spaces)
        except ValueError as error:
            raise RunError(f"{self.mask_source} of {self.name} does not fit: {error}") from None


class GymBatch:
    """`num_envs` copies of --env, or of `make_env()`. Each restarts as soon as it ends.

    An observation starts with the images of `spaces.images`, and ends with `spaces.mask`.
    """

    action_kinds: tuple[type, ...] = (Box,)
    threads = 1  # for torch: these tasks' networks are too small to gain from more

    def __init__(
        self,
        args: argparse.Namespace,
        num_envs: int,
        make_env: MakeEnv | None = None,
        training: bool = True,  # in evaluation even an endless task has a time limit
    ) -> None:
        self.make_env = make_env or functools.partial(gym_make, args)
        self.name, self.num_envs, env = args.env, num_envs, self.make_env()
        self.envs: list[FlatEnv] = []
        try:
            self.measure(env, args)
        except BaseException:
            env.close()
            raise
        own_limit = env.spec.max_episode_steps if env.spec else None
        self.limit = args.max_episode_steps or own_limit or (None if training else LONGEST_EPISODE)
        self.open(env)

    def measure(self, env: gym.Env, args: argparse.Namespace) -> None:
        """Work out `spaces` and the description."""
        actions, space = env.action_space, flattenable(env.observation_space)
        if not isinstance(actions, self.action_kinds):
            wanted = " or ".join(kind.__name__ for kind in self.action_kinds)
            raise WrongTask(f"{args.env} has actions {actions}, not {wanted}")
        left_out = [p for p in parts_of(env.observation_space) if p not in parts_of(space)]
        notes = [f"{'/'.join(map(str, p))} is left out: it does not flatten" for p in left_out]
        if args.env_kwargs:  # they may have come from a checkpoint
            notes.insert(0, f"--env-kwargs {json.dumps(args.env_kwargs, default=str)}")

        spaces = spaces_of(space, actions)
        source, mask = find_mask(env) if spaces.low is None and args.action_masks else (None, None)
        if source:
            if source == IN_OBSERVATION and len(space) > 1:  # it moves to the end
                space = gym.spaces.Dict([(k, part) for k, part in space.items() if k != MASK])
            try:
                spaces = spaces_of(space, actions, flat_mask(mask, spaces).size)
            except ValueError as error:
                raise UsageError(
                    f"{source} of {args.env} does not fit: {error}. {IGNORE_IT}"
                ) from None
            notes.append(f"an action mask was found in {source}")
        self.spaces, images = with_images(spaces, space, args)
        self.flat_env = functools.partial(
            FlatEnv, name=args.env, space=space, spaces=spaces, mask_source=source
        )
        shown = " ".join(str(actions).split())  # a Box may print on several lines
        summary = f"{args.env}: {gym.spaces.flatdim(space)} observed numbers, actions {shown}"
        self.description = "; ".join([summary, *notes, *images])

    def open(self, first: gym.Env) -> None:
        self.envs.append(self.flat_env(first))
        self.envs += [self.flat_env(self.make_env()) for _ in range(self.num_envs - 1)]

    def restart(self, seeds: dict[int, int | None]) -> np.ndarray:
        """The first observations of these copies."""
        return np.stack([self.envs[i].reset(seed) for i, seed in seeds.items()])

    def send(self, action: np.ndarray) -> None:
        """Take an agent's actions: (N,) from 0, or (N, A) in which -1 and 1 are a Box's bounds."""
        actions = self.spaces.env_actions(action)
        self.results = [env.step(one) for env, one in zip(self.envs, actions, strict=True)]

    def outcome(self) -> tuple[Any, ...]:
        """Of the last `send`: arrays of observations, rewards and the two flags, and the infos."""
        *arrays, infos = zip(*self.results, strict=True)
        return *map(np.array, arrays), infos

    def seen(self, observations: np.ndarray) -> np.ndarray:
        if not self.spaces.images:
            return observations
        return images_first(torch.from_numpy(observations), self.spaces).numpy()

    def playable(self, observations: np.ndarray) -> np.ndarray:
        if self.spaces.mask and not has_legal_action(observations, self.spaces).all():
            raise RunError(
                f"{self.name} has no legal action, or gave no mask, though its episode goes on. "
                "End the episode there, or add an action that waits"
            )
        return self.seen(observations)

    def reset(self, seed: int, stagger: bool = False) -> np.ndarray:
        """`stagger` cuts the first episodes short, unscored, so they do not all end together."""
        random.seed(seed_for(seed, "random"))  # some environments draw from these two generators
        np.random.seed(seed_for(seed, "numpy"))
        copies = self.num_envs
        self.steps, self.scoreboard = 0, Scoreboard(copies)
        spread = self.limit if stagger and self.limit else 0
        self.cut_early = np.arange(copies) * spread // copies  # at this step; 0 for never
        return self.playable(
            self.restart({i: seed_for(seed, "environment", i) for i in range(copies)})
        )

    def receive(self) -> Step:
        self.steps += 1
        final, reward, terminal, truncated, infos = self.outcome()
        if self.limit:
            truncated |= self.scoreboard.length + 1 >= self.limit
        finished = terminal | truncated
        restarted = finished | (self.cut_early == self.steps)
        episodes = self.scoreboard.add(reward, finished, ~terminal, infos)
        if self.spaces.mask:  # where nothing is legal there is nothing to bootstrap from
            terminal = terminal | (restarted & ~has_legal_action(final, self.spaces))
        truncated = restarted & ~terminal  # a staggered cut is a truncation, but is not scored
        if restarted.any():
            observation = final.copy()
            observation[restarted] = self.restart(dict.fromkeys(np.flatnonzero(restarted).tolist()))
            observation, final = self.playable(observation), self.seen(final)
            self.scoreboard.score[restarted] = self.scoreboard.length[restarted] = 0
            self.cut_early[restarted] = 0
        else:
            observation = final = self.playable(final)
        reward = reward.astype(np.float32)
        return Step(observation, reward, terminal, truncated, restarted, final, episodes)

    def step(self, action: np.ndarray) -> Step:
        self.send(action)
        return self.receive()

    def close(self) -> None:
        while self.envs:
            self.envs.pop().env.close()


class DiscreteBatch(GymBatch):
    action_kinds = Discrete, MultiDiscrete, MultiBinary
