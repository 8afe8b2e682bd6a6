"""What `--eval` shows: its scores, a video, or a window."""

import argparse
import contextlib
import importlib.util
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from common.errors import RunError, UsageError
from common.harness.exits import say
from common.step import Episode

GIF_FRAMES = 300  # a GIF is held in memory until it is written, so it has to be short


def require_pygame() -> None:
    if not importlib.util.find_spec("pygame"):
        raise UsageError("showing this environment needs an extra: pip install pygame-ce")


class Viewer:
    """Takes RGB pictures, one a step. Its libraries load only once there is something to show."""

    def __init__(self, video: str | None, window: bool) -> None:
        self.path, self.window = Path(video) if video else None, window
        self.fps = 15.0  # Atari's steps a second; other environments set their own
        self.writer: Any = None
        self.clock: Any = None
        self.gif: list[Any] = []
        if video and window:
            raise UsageError("--video records and --render opens a window: give one of them")
        if self.path and (self.path.suffix.lower() not in (".mp4", ".gif") or self.path.is_dir()):
            raise UsageError(f"--video {video}: name a file that ends in .mp4 or .gif")
        if self.path and not self.path.parent.is_dir():
            raise UsageError(f"--video {video}: there is no folder {self.path.parent}. Make it")

    def prepare(self, env: gym.Env, name: str) -> None:
        """Take an environment's frame rate, once it is clear that it can be shown."""
        with env:
            self.fps = env.metadata.get("render_fps", 30)
        if ("human" if self.window else "rgb_array") not in env.metadata.get("render_modes", []):
            raise UsageError(f"{name} cannot draw itself. Leave out --video and --render")
        if re.match(r"gymnasium\.envs\.(?!mujoco)", type(env.unwrapped).__module__):
            require_pygame()

    def show_atari(self, screen: np.ndarray, frame: np.ndarray) -> None:
        """The game at twice its size and, beside it, the frame that the agent sees."""
        nearest = np.arange(420) * len(frame) // 420
        seen = frame[nearest][:, nearest, None].repeat(3, axis=2)
        picture = np.hstack([screen.repeat(2, axis=0).repeat(2, axis=1), seen])
        if self.window:
            self.draw(picture)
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
        assert self.path
        if self.path.suffix.lower() == ".gif":
            from PIL import Image  # comes with matplotlib

            if len(self.gif) < GIF_FRAMES:
                self.gif.append(Image.fromarray(picture).quantize())
            return
        import cv2

        if not self.writer:  # VP9 is the one codec that OpenCV writes and browsers play
            codec = cv2.VideoWriter.fourcc(*"vp09")
            self.writer = cv2.VideoWriter(str(self.path), codec, self.fps, picture.shape[1::-1])
        if not self.writer.isOpened():
            raise RunError(f"OpenCV cannot write {self.path}. Try another folder, or a .gif")
        self.writer.write(np.ascontiguousarray(picture[:, :, ::-1]))

    def close(self) -> None:
        if self.writer:
            self.writer.release()
        if self.gif:
            first, *rest = self.gif
            first.save(
                self.path, save_all=True, append_images=rest, duration=1000 / self.fps, loop=0
            )
        if self.clock:
            sys.modules["pygame"].display.quit()


@contextlib.contextmanager
def watch(args: argparse.Namespace) -> Iterator[Viewer | None]:
    """A viewer if one was asked for. Meanwhile standard output is kept clear for the scores."""
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # one observation at a time is too little to share out
        wanted = args.video or args.render
        yield (
            stack.enter_context(contextlib.closing(Viewer(args.video, args.render)))
            if wanted
            else None
        )


def print_scores(env_id: str, episodes: list[Episode]) -> None:
    if cut := [episode.length for episode in episodes if episode.cut]:
        say(f"{len(cut)} of {len(episodes)} episodes were cut by the limit of {max(cut)} steps")
    returns = [episode.score for episode in episodes]
    summary = {"mean": float(np.mean(returns)), "std": float(np.std(returns))}
    print(json.dumps({"env": env_id, "episodes": len(returns), **summary, "returns": returns}))
