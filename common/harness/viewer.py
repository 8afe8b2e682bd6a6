"""What `--eval` shows: its scores, a video, or a window."""

import argparse
import contextlib
import ctypes
import importlib.util
import json
import math
import os
import re
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from common.errors import UsageError
from common.harness.exits import NotFiniteError, say
from common.harness.signals import stop_signals_raise
from common.harness.video import VideoFile
from common.step import Episode


def require_pygame() -> None:
    if not importlib.util.find_spec("pygame"):
        raise UsageError("showing this environment needs an extra: pip install pygame-ce")


class Viewer:
    """Takes RGB pictures, one a step. Its libraries load only once there is something to show."""

    def __init__(self, video: str | None, window: bool) -> None:
        self.path, self.window = Path(video) if video else None, window
        self.fps = 15.0  # Atari's steps a second; other environments set their own
        self.file = VideoFile(Path(video)) if video and Path(video).name else None
        self.clock: Any = None
        if video and window:
            raise UsageError("--video records and --render opens a window: give one of them")
        if self.path and (self.path.suffix.lower() not in (".mp4", ".gif") or self.path.is_dir()):
            raise UsageError(f"--video {video}: name a file that ends in .mp4 or .gif")
        if self.path and not self.path.parent.is_dir():
            raise UsageError(f"--video {video}: there is no folder {self.path.parent}. Make it")
        if self.path and not os.access(self.path.parent, os.W_OK):
            raise UsageError(f"--video {video}: cannot write to {self.path.parent}. Name another")

    def prepare(self, env: gym.Env, name: str) -> None:
        """Take an environment's frame rate, once it is clear that it can be shown."""
        with env:
            self.fps = env.metadata.get("render_fps") or 30
        if ("human" if self.window else "rgb_array") not in env.metadata.get("render_modes", []):
            raise UsageError(f"{name} cannot draw itself. Leave out --video and --render")
        if re.match(r"gymnasium\.envs\.(?!mujoco)", type(env.unwrapped).__module__):
            require_pygame()

    def show_atari(self, screen: np.ndarray, frame: np.ndarray) -> None:
        """The game and, beside it, the frame that the agent sees."""
        rows, columns = (np.arange(side) * len(frame) // side for side in (126, 96))
        seen = np.pad(frame[rows][:, columns], [(42, 42), (0, 0)])  # as tall as the screen
        picture = np.hstack([screen, seen[:, :, None].repeat(3, axis=2)])
        if self.window:
            self.draw(picture.repeat(3, axis=0).repeat(3, axis=1))
        else:
            self.record(picture)

    def draw(self, picture: np.ndarray) -> None:
        require_pygame()
        import pygame

        if not self.clock:
            self.clock = pygame.time.Clock()
            self.screen = pygame.display.set_mode(picture.shape[1::-1])
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise KeyboardInterrupt
        pygame.surfarray.blit_array(self.screen, picture.swapaxes(0, 1))
        pygame.display.flip()
        self.clock.tick(self.fps)

    def record(self, picture: np.ndarray) -> None:
        assert self.file
        self.file.add(picture, self.fps)

    def close(self) -> None:
        if self.file:
            self.file.discard()
        if self.clock:
            sys.modules["pygame"].display.quit()


def flush_standard_output() -> None:
    """Python's buffer and the C library's."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
        ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """For `print`, and for C code and child processes, which write to the descriptor."""
    flush_standard_output()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        flush_standard_output()
        os.dup2(original, 1)
        os.close(original)


@contextlib.contextmanager
def watch(args: argparse.Namespace) -> Iterator[Viewer | None]:
    """A viewer if one was asked for. Meanwhile standard output is kept clear for the scores."""
    with output_to_stderr(), contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # one observation at a time is too little to share out
        viewer = Viewer(args.video, args.render) if args.video or args.render else None
        if viewer:
            stack.callback(viewer.close)
            stack.enter_context(stop_signals_raise())  # so that no partial file is left
        yield viewer
        if viewer and viewer.file:
            viewer.file.finish()


def print_scores(env_id: str, episodes: list[Episode]) -> None:
    if cut := [episode.length for episode in episodes if episode.cut]:
        say(f"{len(cut)} of {len(episodes)} episodes were cut by the limit of {max(cut)} steps")
    returns = [episode.score for episode in episodes]
    if not all(map(math.isfinite, returns)):  # JSON has no way to say so
        raise NotFiniteError(f"NaN or infinity in the returns of {env_id}: {returns}")
    summary = {"mean": float(np.mean(returns)), "std": statistics.pstdev(returns)}
    result = {"env": env_id, "episodes": len(returns), **summary, "returns": returns}
    for key in dict.fromkeys(key for episode in episodes for key in episode.info):
        values = [episode.info[key] for episode in episodes if key in episode.info]
        result[f"info/{key}"] = statistics.fmean(values)
    print(json.dumps(result), flush=True)
