"""Playing a trained agent: within a run, or for `--eval`."""

import argparse
import contextlib
import copy
import os
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

import gymnasium as gym
import numpy as np
import torch

from common.envs import MakeEnv
from common.harness.checkpoint import check_spaces, load_checkpoint
from common.harness.contract import Transparent
from common.harness.exits import say
from common.harness.run import Run
from common.harness.task import CheckedMaker, Task, seed_global_generators
from common.harness.viewer import Viewer, watch
from common.step import Envs, Episode, Step, seed_for

SECONDS_BETWEEN_NOTES = 5


class Player(Protocol):
    def reset(self) -> None: ...
    def act(self, observation: np.ndarray) -> Any: ...


@contextlib.contextmanager
def global_generators_set_aside(seed: int) -> Iterator[None]:
    """An environment that draws from them then changes nothing in training by being evaluated."""
    pythons, numpys, torchs = random.getstate(), np.random.get_state(), torch.get_rng_state()
    torch.default_generator.manual_seed(seed)  # a batch's `reset` seeds the other two
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        torch.set_rng_state(torchs)


def play_episodes(
    make_policy: Callable[[int], Player], env: Envs, args: argparse.Namespace, run: Run | None
) -> list[Episode]:
    """Play whole episodes one after another, on a random stream that training never sees."""
    seed = seed_for(args.seed, "validation" if run else "evaluation")  # best.pt gets a fair test
    episodes: list[Episode] = []
    steps, noted = 0, time.monotonic()
    with global_generators_set_aside(seed):
        policy, observation = make_policy(seed), env.reset(seed)
        while len(episodes) < args.eval_episodes and not (run and run.interrupted):
            step = env.step(np.array([policy.act(observation[0])]))
            observation = step.observation
            episodes += step.episodes
            if step.restarted[0]:
                policy.reset()
            steps += 1
            if time.monotonic() > noted + SECONDS_BETWEEN_NOTES:
                say(f"evaluating: {len(episodes)} of {args.eval_episodes} episodes, {steps} steps")
                noted = time.monotonic()
    return episodes


def colour_twin(games: Any) -> Any:
    """The emulator cannot render. Given the same seed and actions, this plays along in colour."""
    twin = copy.copy(games)
    twin.rows = slice(None)
    twin.emulator = games.make_emulator(img_height=210, img_width=160, stack_num=1, grayscale=False)
    return twin


class FilmedGames:
    """An Atari batch that shows each step of its first game to a viewer."""

    def __init__(self, games: Envs, viewer: Viewer) -> None:
        self.games, self.twin, self.viewer = games, colour_twin(games), viewer
        self.spaces, self.description = games.spaces, games.description

    def reset(self, seed: int) -> np.ndarray:
        self.twin.reset(seed)
        return self.games.reset(seed)

    def step(self, action: np.ndarray) -> Step:
        step, screens = self.games.step(action), self.twin.step(action).final_observation
        self.viewer.show_atari(screens[0, 0], step.final_observation[0, -1])
        return step


class Filmed(Transparent):
    """A Gymnasium environment that shows each step to a viewer."""

    def __init__(self, env: gym.Env, viewer: Viewer) -> None:
        super().__init__(env)
        self.viewer = viewer

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if not self.viewer.window:  # a window is drawn by the environment itself
            picture: Any = self.env.render()
            self.viewer.record(picture)
        return result


def filmed_maker(args: argparse.Namespace, viewer: Viewer) -> MakeEnv:
    def make() -> gym.Env:
        viewer.prepare(CheckedMaker(args)(), args.env)
        mode = "human" if viewer.window else "rgb_array"
        return Filmed(CheckedMaker(args, render_mode=mode)(), viewer)

    return make


class Playback(Task):
    """The `with` block of `--eval`: it films if asked to, and keeps standard output clear."""

    def __enter__(self) -> Self:
        super().__enter__()
        self.checkpoint = os.path.abspath(self.args.eval)
        seed_global_generators(seed_for(self.args.seed, "evaluation"))
        self.viewer = self.enter_context(watch(self.args))
        if self.viewer:
            self.make_env = filmed_maker(self.args, self.viewer)
        return self

    def start(self, envs: Any) -> Envs:
        """Check that the agent fits `envs`, and return the batch to play on."""
        self.own(envs)
        check_spaces(load_checkpoint(self.checkpoint, self.args.script), envs.spaces)
        say(envs.description)
        is_atari = hasattr(envs, "emulator")
        return FilmedGames(envs, self.viewer) if self.viewer and is_atari else envs
