"""What a script's command line does: train, or under `--eval` play and perhaps film."""

import argparse
import atexit
import copy
import os
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from common.envs import MakeEnv
from common.harness.checkpoint import agent_file, check_spaces, load_checkpoint
from common.harness.contract import Transparent
from common.harness.exits import exit_code, say
from common.harness.policy import BasePolicy, play_episodes
from common.harness.task import CheckedMaker, Task
from common.harness.viewer import Viewer, print_scores, watch
from common.machine import place_on
from common.step import Envs, Step, seed_for, seed_global_generators


class FilmedGames:
    """An Atari batch that shows each step of its first game to a viewer.

    The emulator cannot render. Given the same seed and actions, a twin plays along in colour.
    """

    def __init__(self, games: Any, viewer: Viewer) -> None:
        self.games, self.twin, self.viewer = games, copy.copy(games), viewer
        screen = {"img_height": 210, "img_width": 160, "stack_num": 1, "grayscale": False}
        self.twin.rows, self.twin.emulator = slice(None), games.make_emulator(**screen)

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


def play(args: argparse.Namespace, policy: BasePolicy, build_envs: Callable[..., Envs]) -> None:
    checkpoint, seed = load_checkpoint(agent_file(args.eval)), seed_for(args.seed, "evaluation")
    if "device" in args:
        place_on(args.device, policy.network)
    with Task(args) as task:
        seed_global_generators(seed)
        viewer = task.enter_context(watch(args))
        make_env = filmed_maker(args, viewer) if viewer and task.make_env else task.make_env
        env: Any = task.own(build_envs(args, make_env, training=False))
        check_spaces(checkpoint, env.spaces)
        say(env.description)
        if os.path.isdir(args.eval):
            say(f"playing {agent_file(args.eval)}, of step {checkpoint['step']}")
        if viewer and env.spaces.atari:
            env = FilmedGames(env, viewer)
        policy.rng, policy.deterministic = np.random.default_rng(seed), args.deterministic
        episodes = play_episodes(policy, env, args.eval_episodes, seed)
    print_scores(args.env, episodes)


def run_command(
    argv: Sequence[str] | None,
    parse_args: Callable[[Sequence[str] | None], argparse.Namespace],
    train: Callable[[argparse.Namespace], object],
    load_policy: Callable[[str], BasePolicy],
    build_envs: Callable[..., Envs],
) -> int:
    """Train or play, as the command line says, and return the exit code."""
    try:
        args = parse_args(argv)
        if args.eval:
            play(args, load_policy(args.eval), build_envs)
            if argv is None:  # a command line: what a simulator prints on exit must not follow
                atexit.register(os.dup2, 2, 1)
        else:
            train(args)
    except BaseException as error:
        return exit_code(error)
    return 0
