"""Writes a video beside its name, and gives it that name only once it is whole."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import RunError

GIF_FRAMES = 300  # a GIF is held in memory until it is written, so it has to be short
GIF_FPS = 50  # players do not honour a shorter delay, so frames beyond this rate are dropped
SMALLEST_SIDE = 64  # pixels. A smaller picture is enlarged


def as_rgb(picture: Any) -> np.ndarray:
    """Whatever `render` gave, as (H, W, 3) uint8."""
    image = np.asarray(picture)
    if image.ndim == 2:
        image = image[:, :, None]
    if image.ndim == 3 and image.shape[2] > 4 >= image.shape[0]:  # channels first
        image = image.transpose(1, 2, 0)
    if image.ndim != 3 or not image.size or image.shape[2] > 4 or image.dtype.kind not in "buif":
        got = f"an array of shape {image.shape}" if image.ndim else repr(picture)
        raise RunError(f"the environment's render() must give an (H, W, 3) picture, not {got}")
    image = image[:, :, :3] if image.shape[2] > 2 else image[:, :, :1].repeat(3, axis=2)  # no alpha
    if image.dtype != np.uint8:
        from_0_to_1 = image.dtype.kind in "bf" and not (image > 1.5).any()
        image = np.nan_to_num(image * (255.0 if from_0_to_1 else 1.0)).round().clip(0, 255)
    return image.astype(np.uint8, copy=False)


class VideoFile:
    """An .mp4 that is streamed to disk, or a .gif of the first steps."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # the environment may change the working directory
        self.partial = self.path.with_name(f".{path.stem}.{os.getpid()}.partial{path.suffix}")
        self.is_gif = path.suffix.lower() == ".gif"
        self.writer: Any = None
        self.steps = self.frames = 0

    def start(self, height: int, width: int, fps: float) -> None:
        """All frames get the first one's size, enlarged if tiny and made even, as H.264 needs."""
        import imageio.v2 as imageio

        zoom = math.ceil(SMALLEST_SIDE / min(height, width))
        self.size = [side * zoom + side * zoom % 2 for side in (height, width)]
        options: dict[str, Any] = {"fps": fps, "codec": "libx264", "macro_block_size": 2}
        if self.is_gif:
            options = {"duration": 10 * round(100 / min(fps, GIF_FPS)), "loop": 0}
        self.writer = imageio.get_writer(self.partial, **options)

    def add(self, picture: Any, fps: float) -> None:
        self.steps += 1
        if self.is_gif and self.frames >= min(GIF_FRAMES, self.steps * GIF_FPS / fps):
            return
        image = as_rgb(picture)
        with self.naming_failures():
            if not self.writer:
                self.start(len(image), image.shape[1], fps)
            if list(image.shape[:2]) != self.size:
                sides = zip(image.shape, self.size, strict=False)
                rows, columns = (np.arange(new) * old // new for old, new in sides)
                image = image[rows][:, columns]
            self.writer.append_data(image)
        self.frames += 1

    def finish(self) -> None:
        from imageio_ffmpeg import count_frames_and_secs

        if self.writer:
            with self.naming_failures():
                self.writer.close()  # ffmpeg's failure is not reported, so read the file back
                if not self.is_gif and count_frames_and_secs(self.partial)[0] != self.frames:
                    raise OSError("it came out incomplete")
                os.replace(self.partial, self.path)

    @contextlib.contextmanager
    def naming_failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            raise RunError(f"cannot write {self.path}. Is the disk full?") from error

    def discard(self) -> None:
        """Leave no partial file."""
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            stack.callback(self.partial.unlink, missing_ok=True)
            if self.writer:
                self.writer.close()
