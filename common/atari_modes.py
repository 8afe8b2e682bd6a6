"""An emulator for a game's other modes and difficulties, which ale-py's threaded one cannot set."""

from typing import Any

import numpy as np
from ale_py import Action, AtariEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation


class ModeEmulator:
    """As much of AtariVectorEnv as AtariBatch uses. It steps its games one after another."""

    def __init__(
        self,
        rom: str,
        num_envs: int,
        img_height: int,
        img_width: int,
        stack_num: int,
        grayscale: bool = True,
        **game: Any,
    ) -> None:
        def make() -> Any:
            env = AtariEnv(rom, frameskip=1, obs_type="grayscale" if grayscale else "rgb", **game)
            size = img_width, img_height
            frames = AtariPreprocessing(env, screen_size=size, grayscale_obs=grayscale)
            return FrameStackObservation(frames, stack_num, padding_type="zero")

        self.games = SyncVectorEnv([make] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)
        self.consoles = [game.get_wrapper_attr("ale") for game in self.games.envs]
        meanings = self.games.envs[0].get_wrapper_attr("get_action_meanings")()
        self.buttons = [getattr(Action, name) for name in meanings]

    def lives(self) -> dict[str, np.ndarray]:
        return {"lives": np.array([console.lives() for console in self.consoles])}

    def reset(self, seed: Any = None, options: Any = None) -> tuple[Any, ...]:
        frames, _ = self.games.reset(seed=None if seed is None else seed.tolist(), options=options)
        return frames, self.lives()

    def send(self, action: np.ndarray) -> None:
        self.result = self.games.step(action)

    def recv(self) -> tuple[Any, ...]:
        return *self.result[:4], self.lives()
