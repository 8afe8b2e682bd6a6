"""Atari games as the papers play them, on ale-py's threaded C++ vector environment."""

import argparse
from typing import Any

import numpy as np
from ale_py import Action
from ale_py.vector_env import AtariVectorEnv

from common.errors import UsageError
from common.ids import atari_game, make_by_id, refuse_actions
from common.machine import cpu_count
from common.step import LONGEST_EPISODE, Scoreboard, Step, seed_for
from common.viewer import Viewer

FRAMES_PER_STEP = 4


class AtariGames:
    """`num_envs` copies of the game `args.env`. Observations are (N, stack, size, size) uint8.

    A step repeats the action for four frames and shows the brighter of the last two, in grey.
    A game starts with up to 30 no-ops. A lost life is terminal, but the game goes on. Where there
    is a FIRE button it is pressed at the start and, in place of the agent's action, after each
    lost life: Breakout would otherwise wait for ever.
    """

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
        if not (game := atari_game(args.env)):
            raise refuse_actions(args.env, make_by_id(args.env).action_space)
        if args.env_kwargs:
            raise UsageError("--env-kwargs is not for Atari: the id chooses all there is to choose")
        rom, sticky = game
        self.longest = args.max_episode_steps or longest

        def emulator(**screen: int) -> AtariVectorEnv:
            # ALE's own life handling restarts the game, and its clipping loses the score.
            return AtariVectorEnv(
                rom,
                num_envs,
                num_threads=min(num_envs, threads or cpu_count()),
                frameskip=FRAMES_PER_STEP,
                repeat_action_probability=sticky,
                max_num_frames_per_episode=2**31 - 1,
                autoreset_mode="SameStep",
                reward_clipping=False,
                **screen,  # type: ignore[arg-type]
            )

        # ALE cannot crop, so scale all 210 rows and keep those that were rows 35 to 195.
        top, height = (35 * size // 160, 210 * size // 160) if crop else (0, size)
        self.rows = slice(top, top + size)
        self.emulator = emulator(img_height=height, img_width=size, stack_num=stack)
        # Nor can it render, so a twin with the same seeds and actions plays along in colour.
        self.viewer = viewer
        if viewer:
            self.twin = emulator(img_height=210, img_width=160, stack_num=1, grayscale=False)

        buttons = self.emulator.ale.get_action_set()
        self.fire = buttons.index(Action.FIRE) if Action.FIRE in buttons else None
        self.num_envs, self.num_actions = num_envs, len(buttons)
        self.spaces: dict[str, Any] = {
            "observation": [stack, size, size],
            "actions": self.num_actions,
        }
        self.description = f"{args.env}: Atari {rom}, {FRAMES_PER_STEP} frames a step, " + (
            f"sticky actions {sticky}" if sticky else "no sticky actions"
        )

    def reset(self, seed: int) -> np.ndarray:
        seeds = np.array([seed_for(seed, "game", i) for i in range(self.num_envs)])
        frames, info = self.emulator.reset(seed=seeds)
        if self.viewer:
            self.twin.reset(seed=seeds)
        self.lives = info["lives"]
        self.life_lost = np.zeros(self.num_envs, dtype=bool)
        self.scoreboard = Scoreboard(self.num_envs)
        return frames[:, :, self.rows]

    def send(self, action: np.ndarray) -> None:
        """Start a step. The emulator's threads work on it until `receive`."""
        if action.min() < 0 or action.max() >= self.num_actions:  # ALE would hang
            raise ValueError(f"actions must be from 0 to {self.num_actions - 1}, not {action}")
        if self.fire is not None:
            action = np.where(self.life_lost, self.fire, action)
        self.emulator.send(action)
        if self.viewer:
            self.twin.send(action)

    def receive(self) -> Step:
        frames, reward, game_over, _, info = self.emulator.recv()
        observation = final_observation = frames[:, :, self.rows]
        if self.viewer:
            self.viewer.show_atari(self.twin.recv()[0][0, 0], observation[0, -1])
        self.life_lost = (info["lives"] < self.lives) & ~game_over
        terminal = game_over | self.life_lost
        # The time limit is kept here, since ALE's own leaves the last frame half drawn.
        cut = (self.scoreboard.length + 1 >= self.longest) & ~game_over
        if cut.any():
            frames, info = self.emulator.reset(options={"reset_mask": cut})
            observation, self.life_lost = frames[:, :, self.rows], self.life_lost & ~cut
            if self.viewer:
                self.twin.reset(options={"reset_mask": cut})
        self.lives, restarted = info["lives"], game_over | cut
        episodes = self.scoreboard.add(reward, restarted, cut)
        reward, truncated = reward.astype(np.float32), cut & ~terminal
        return Step(
            observation, reward, terminal, truncated, restarted, final_observation, episodes
        )

    def step(self, action: np.ndarray) -> Step:
        self.send(action)
        return self.receive()

    def close(self) -> None:
        """Nothing to do: the emulator's threads end with it."""

    def mean_frame(self, seed: int, steps: int = 3200) -> np.ndarray:
        """The average frame under random play: the game's background. Reset afterwards."""
        rng = np.random.default_rng(seed)
        self.reset(seed_for(seed, "mean frame"))
        rounds = -(-steps // self.num_envs)
        actions = rng.integers(self.num_actions, size=(rounds, self.num_envs))
        total = sum(self.step(action).observation[:, -1].mean(axis=0) for action in actions)
        return np.asarray(total / rounds, dtype=np.float32)
