"""What --eval can show: a video, or a window."""

import contextlib
import copy
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common.checkpoint import replacing
from common.utils import RunError, UsageError

GIF_FRAMES = 300  # a GIF is held in memory until it is written, so it has to be short
ATARI_FPS = 15
Show = Callable[[np.ndarray], None]


@contextlib.contextmanager
def video_file(path: Path, fps: float) -> Iterator[Show]:
    import imageio.v2 as imageio
    import imageio_ffmpeg

    if path.suffix not in (".mp4", ".gif") or not path.parent.is_dir():
        raise UsageError(f"cannot film to {path}: name an .mp4 or a .gif in a folder that exists")
    frames, is_gif = 0, path.suffix == ".gif"
    try:
        _ = is_gif or imageio_ffmpeg.get_ffmpeg_version()
    except (OSError, RuntimeError) as error:
        raise UsageError(f"an .mp4 needs ffmpeg, and a .gif does not: {error}") from error

    def show(picture: np.ndarray) -> None:
        nonlocal frames
        if (frames := frames + 1) <= GIF_FRAMES or not is_gif:
            writer.append_data(picture)

    gif = {"duration": max(1000 / fps, 20), "loop": 0}  # players do not honour a shorter delay
    options: Any = gif if is_gif else {"fps": fps, "macro_block_size": 2}
    with replacing(path) as partial:
        with imageio.get_writer(partial, **options) as writer:
            yield show
        with contextlib.suppress(RuntimeError):  # ffmpeg's failure is not reported, so read it back
            frames -= 0 if is_gif else imageio_ffmpeg.count_frames_and_secs(partial)[0]
        if frames and not is_gif:
            raise RunError(f"cannot write {path}. Is the disk full?")


@contextlib.contextmanager
def window(fps: float) -> Iterator[Show]:
    if not importlib.util.find_spec("pygame"):
        raise UsageError("--render needs an extra: pip install pygame-ce")
    import pygame

    def show(picture: np.ndarray) -> None:
        image = pygame.transform.scale_by(pygame.surfarray.make_surface(picture.swapaxes(0, 1)), 3)
        (pygame.display.get_surface() or pygame.display.set_mode(image.size)).blit(image)
        pygame.display.flip()
        clock.tick(fps)
        if pygame.event.get(pygame.QUIT):
            raise KeyboardInterrupt

    clock = pygame.time.Clock()
    with contextlib.ExitStack() as stack:
        stack.callback(pygame.display.quit)
        yield show


def in_colour(env: Any) -> Any:
    """The emulator cannot render. Given the same seed and actions, this twin plays along."""
    twin, screen = copy.copy(env), {"img_height": 210, "img_width": 160, "grayscale": False}
    twin.rows, twin.emulator = slice(None), env.make_emulator(**screen, stack_num=1)
    return twin


@contextlib.contextmanager
def showing(env: Any, seed: int, video: Path | None, render: bool) -> Iterator[Any]:
    """Gives a `watch` for `play_episodes`, or None. A video takes the place of a window."""
    if env.spaces.atari and (video or render):
        screens = (twin := in_colour(env)).reset(seed)

        def watch(observation: np.ndarray, action: np.ndarray) -> None:
            """The game and, beside it, the newest frame that the agent sees."""
            nonlocal screens
            frame = observation[0, -1]
            rows, columns = (np.arange(side) * len(frame) // side for side in (126, 96))
            seen = np.pad(frame[rows][:, columns], [(42, 42), (0, 0)])  # as tall as the screen
            show(np.hstack([screens[0, 0], np.dstack([seen] * 3)]))
            screens = twin.step(action).observation

        with video_file(video, ATARI_FPS) if video else window(ATARI_FPS) as show:
            yield watch
    elif video:
        shown = env.envs[0].env
        if "rgb_array" not in shown.metadata.get("render_modes", []):
            raise UsageError(f"{env.name} cannot draw itself. Leave out --video")
        with video_file(video, shown.metadata.get("render_fps") or 30) as show:
            yield lambda *_: show(shown.render())
    else:
        yield None  # any other environment draws its own window
