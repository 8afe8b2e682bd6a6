"""Gymnasium environments other than Atari, stepped as a batch with flat float32 observations."""

import argparse
import json
import random
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from common.errors import WrongTask
from common.ids import atari_game
from common.spaces import flattenable, parts_of, spaces_of
from common.step import LONGEST_EPISODE, Scoreboard, Step, seed_for

MakeEnv = Callable[[], gym.Env]


def gym_make(args: argparse.Namespace) -> gym.Env:
    if atari_game(args.env):
        raise WrongTask(f"{args.env} is an Atari game, which this script does not play")
    options = {"max_episode_steps": args.max_episode_steps, "disable_env_checker": True}
    try:
        return gym.make(args.env, **options | (args.env_kwargs or {}))
    except Exception as error:
        raise WrongTask(f"cannot make {args.env}: {error}") from error


class GymBatch:
    """`num_envs` copies of --env, or of `make_env()`. Each restarts as soon as it ends."""

    action_kind: type[gym.Space] = gym.spaces.Box
    threads = 1  # for torch: these tasks' networks are too small to gain from more

    def __init__(
        self,
        args: argparse.Namespace,
        num_envs: int,
        make_env: MakeEnv | None = None,
        training: bool = True,  # in evaluation even an endless task has a time limit
    ) -> None:
        self.envs = [make_env() if make_env else gym_make(args) for _ in range(num_envs)]
        self.num_envs, env = num_envs, self.envs[0]
        if not isinstance(env.action_space, self.action_kind):
            self.close()
            wanted = self.action_kind.__name__
            raise WrongTask(f"{args.env} has actions {env.action_space}, not {wanted}")
        self.observation_space = flattenable(env.observation_space)
        self.size = gym.spaces.flatdim(self.observation_space)
        self.spaces = spaces_of(self.size, env.action_space)
        own_limit = env.spec.max_episode_steps if env.spec else None
        self.limit = args.max_episode_steps or own_limit or (None if training else LONGEST_EPISODE)
        action_space = " ".join(str(env.action_space).split())  # a Box may print on several lines
        self.description = f"{args.env}: {self.size} observed numbers, actions {action_space}"
        if args.env_kwargs:  # they may have come from a checkpoint
            self.description += f"; --env-kwargs {json.dumps(args.env_kwargs, default=str)}"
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
        """Take an agent's actions: (N,) from 0, or (N, A) in which -1 and 1 are a Box's bounds."""
        self.steps += 1
        actions = self.spaces.env_actions(action)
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

    def send(self, action: np.ndarray) -> None:
        """As for Atari, though these environments have no threads and step at once."""
        self.result = self.step(action)

    def receive(self) -> Step:
        return self.result

    def close(self) -> None:
        while self.envs:
            self.envs.pop().close()
