"""For old programs: Atari games that take the whole `args`."""

import argparse

import numpy as np

from common.atari import AtariBatch
from common.harness.evaluation import colour_twin
from common.harness.task import CheckedMaker, advice_on_wrong_task
from common.harness.viewer import Viewer
from common.step import LONGEST_EPISODE, Step


class AtariGames(AtariBatch):
    def __init__(
        self,
        args: argparse.Namespace,
        num_envs: int,
        size: int = 84,
        stack: int = 4,
        crop: bool = False,
        longest: int = LONGEST_EPISODE,
        threads: int | None = None,
        viewer: Viewer | None = None,
    ) -> None:
        limit = args.max_episode_steps or longest
        with advice_on_wrong_task(args.env, CheckedMaker(args)):
            super().__init__(args.env, num_envs, size, stack, crop, threads, args.env_kwargs, limit)
        self.viewer: Viewer | None = None  # the twin is a copy, and must not film
        if viewer:
            self.twin, self.viewer = colour_twin(self), viewer

    def reset(self, seed: int) -> np.ndarray:
        if self.viewer:
            self.twin.reset(seed)
        return super().reset(seed)

    def send(self, action: np.ndarray) -> None:
        super().send(action)
        if self.viewer:
            self.twin.send(action)

    def receive(self) -> Step:
        step = super().receive()
        if self.viewer:
            screens = self.twin.receive().final_observation
            self.viewer.show_atari(screens[0, 0], step.final_observation[0, -1])
        return step
