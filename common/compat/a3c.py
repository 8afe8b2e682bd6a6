"""For old programs: what a3c_discrete.py called `make_envs`."""

import argparse

from gymnasium.spaces import Discrete

from common.compat.atari import AtariGames
from common.compat.envs import GymEnvs
from common.envs import MakeEnv
from common.harness.viewer import Viewer
from common.ids import atari_game


def make_atari_or_gym_envs(
    args: argparse.Namespace,
    num_envs: int,
    make_env: MakeEnv | None = None,
    training: bool = True,
    viewer: Viewer | None = None,
) -> AtariGames | GymEnvs:
    if not atari_game(args.env):
        return GymEnvs(args, num_envs, Discrete, make_env, training, viewer)
    size, stack, crop = (80, 1, True) if args.network == "deep" else (42, 4, False)
    return AtariGames(args, num_envs, size, stack, crop, longest=10_000, threads=1, viewer=viewer)
