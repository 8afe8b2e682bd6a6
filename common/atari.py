"""Atari games as the papers play them, on ale-py's threaded C++ vector environment."""

import argparse
import functools
import math
from typing import Any

import numpy as np
from ale_py import Action, AtariEnv
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from common.envs import LONGEST_EPISODE, Envs, Step, atari_game
from common.spaces import Spaces
from common.utils import UsageError, cpu_count, seed_for

FRAMES_PER_STEP = 4


class AtariBatch(Envs):
    """`num_envs` copies of one game. Observations are (N, stack, size, size) uint8.

    A step repeats the action for four frames and shows the brighter of the last two, in grey.
    A game starts with up to 30 no-ops. Breakout waits for FIRE, so it is pressed at the start and,
    in place of the agent's action, after each lost life. Sticky actions can drop a press, so with
    them it is held for two steps.
    """

    def __init__(
        self,
        args: argparse.Namespace,
        num_envs: int,
        size: int = 84,
        stack: int = 4,
        crop: bool = False,
        threads: int | None = None,  # for the emulator, and for torch. By default, every core
        limit: int = LONGEST_EPISODE,  # of a game, unless --max-episode-steps is given
        life_is_terminal: bool = True,  # though the game goes on
    ) -> None:
        if not (game := atari_game(args.env)):
            raise UsageError(f"{args.env} is not an Atari game, such as Pong or ALE/Breakout-v5")
        (rom, sticky), self.threads = game, threads or cpu_count()
        options = {name: x for name, x in (args.env_kwargs or {}).items() if x is not None}
        if options.keys() - {"mode", "difficulty", "full_action_space"}:
            raise UsageError("on Atari --env-kwargs takes mode, difficulty and full_action_space")
        self.make_emulator: Any = functools.partial(
            AtariVectorEnv,
            rom,
            num_envs,
            num_threads=min(num_envs, self.threads),
            frameskip=FRAMES_PER_STEP,
            repeat_action_probability=sticky,
            max_num_frames_per_episode=2**31 - 1,  # see `receive`
            autoreset_mode="SameStep",
            reward_clipping=False,  # it would lose the score
            full_action_space=options.get("full_action_space", False),
        )
        if has_mode := bool(options.keys() & {"mode", "difficulty"}):
            rules = {"repeat_action_probability": sticky, **options}
            self.make_emulator = functools.partial(ModeEmulator, rom, num_envs, **rules)
        # ALE cannot crop, so scale all 210 rows and keep those that were rows 35 to 195.
        top, height = (35 * size // 160, 210 * size // 160) if crop else (0, size)
        self.rows = slice(top, top + size)
        try:
            self.emulator = self.make_emulator(img_height=height, img_width=size, stack_num=stack)
        except (RuntimeError, TypeError) as error:  # a mode or a difficulty that the game lacks
            raise UsageError(f"cannot make {args.env}: {str(error).splitlines()[0]}") from error
        self.longest, self.life_is_terminal = args.max_episode_steps or limit, life_is_terminal
        # Steps of FIRE, besides the one frame that the threaded emulator's own reset has.
        self.hold = 2 if sticky else int(has_mode)

        self.buttons = self.emulator.buttons if has_mode else self.emulator.ale.get_action_set()
        self.fire = self.buttons.index(Action.FIRE) if Action.FIRE in self.buttons else None
        self.name, self.num_envs = args.env, num_envs
        self.spaces = Spaces([stack, size, size], len(self.buttons), storage="uint8")
        stickiness = f"sticky actions {sticky}" if sticky else "no sticky actions"
        self.description = f"{args.env}: Atari {rom}, {FRAMES_PER_STEP} frames a step, {stickiness}"
        self.description += f"; --env-kwargs {options}" if options else ""

    def reset(self, seed: int) -> np.ndarray:
        seeds = np.array([seed_for(seed, "game", i) for i in range(self.num_envs)])
        frames, info = self.emulator.reset(seed=seeds)
        self.lives, self.fire_steps = info["lives"], np.full(self.num_envs, self.hold)
        self.score, self.length = np.zeros(self.num_envs), np.zeros(self.num_envs, dtype=int)
        return frames[:, :, self.rows]

    def send(self, action: np.ndarray) -> None:
        """Start a step. The emulator's threads work on it until `receive`."""
        if action.min() < 0 or action.max() >= self.spaces.actions:  # ALE would hang
            raise ValueError(f"actions must be from 0 to {self.spaces.actions - 1}, not {action}")
        if self.fire is not None:
            action = np.where(self.fire_steps > 0, self.fire, action)
        self.emulator.send(action)

    def receive(self) -> Step:
        frames, reward, game_over, _, info = self.emulator.recv()
        observation = final = frames[:, :, self.rows]
        # Lives are counted here, since ALE's own handling restarts the game at each one.
        life_lost = (info["lives"] < self.lives) & ~game_over
        terminal = game_over | (life_lost & self.life_is_terminal)
        # The time limit is kept here too, since ALE's own leaves the last frame half drawn.
        cut = (self.length + 1 >= self.longest) & ~game_over
        if cut.any():
            frames, info = self.emulator.reset(options={"reset_mask": cut})
            observation = frames[:, :, self.rows]
        self.lives, restarted = info["lives"], game_over | cut
        self.fire_steps = np.where(life_lost, max(self.hold, 1), self.fire_steps - 1)
        self.fire_steps[restarted] = self.hold
        episodes = self.keep_score(reward, restarted, cut)
        reward, truncated = reward.astype(np.float32), cut & ~terminal
        return Step(observation, reward, terminal, truncated, restarted, final, episodes)

    def mean_frame(self, seed: int, steps: int = 3200) -> np.ndarray:
        """The average frame under random play: the game's background. Call `reset` afterwards."""
        rng = np.random.default_rng(seed)
        self.reset(seed_for(seed, "mean frame"))
        rounds = math.ceil(steps / self.num_envs)
        actions = rng.integers(self.spaces.actions, size=(rounds, self.num_envs))
        total = sum(self.step(action).observation[:, -1].mean(axis=0) for action in actions)
        return np.asarray(total / rounds, dtype=np.float32)


class ModeEmulator:
    """Stands in for AtariVectorEnv, which cannot set a mode or a difficulty. It has no threads."""

    def __init__(self, rom: str, num_envs: int, grayscale: bool = True, **game: Any) -> None:
        size, stack = (game.pop("img_width"), game.pop("img_height")), game.pop("stack_num")

        def make() -> Any:
            env = AtariEnv(rom, frameskip=1, obs_type="grayscale" if grayscale else "rgb", **game)
            frames = AtariPreprocessing(env, screen_size=size, grayscale_obs=grayscale)
            return FrameStackObservation(frames, stack, padding_type="zero")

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
