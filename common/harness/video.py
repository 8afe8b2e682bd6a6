"""Writes a video beside its name, and gives it that name only once it is whole."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import RunError

GIF_FRAMES = 300  # a GIF is held in memory until it is written, so it has to be short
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
        self.size, self.frames, self.fps = (0, 0), 0, 0.0
        self.writer: Any = None
        self.encoder = ThreadPoolExecutor(1)  # it works on one picture while the next is played
        self.encoding: Future[None] | None = None
        self.gif: list[Any] = []

    def fitted(self, image: np.ndarray) -> np.ndarray:
        """At the size of the first picture, enlarged if tiny and made even, as codecs need."""
        import cv2

        if not self.frames:
            height, width = image.shape[:2]
            zoom = -(-SMALLEST_SIDE // min(height, width))
            self.size = width * zoom + width * zoom % 2, height * zoom + height * zoom % 2
        if image.shape[1::-1] == self.size:
            return image
        return cv2.resize(np.ascontiguousarray(image), self.size, interpolation=cv2.INTER_NEAREST)

    def add(self, picture: Any, fps: float) -> None:
        import cv2
        from PIL import Image  # comes with matplotlib

        if len(self.gif) == GIF_FRAMES:
            return
        image = self.fitted(as_rgb(picture))
        self.frames, self.fps = self.frames + 1, fps
        if self.is_gif:
            self.gif.append(Image.fromarray(image).quantize())
            return
        if not self.writer:  # VP9 is the one codec that OpenCV writes and browsers play
            codec = cv2.VideoWriter.fourcc(*"vp09")
            self.writer = cv2.VideoWriter(str(self.partial), codec, fps, self.size)
        if not self.writer.isOpened():
            raise RunError(f"OpenCV cannot write {self.path}. Try another folder, or a .gif")
        if self.encoding:
            self.encoding.result()
        self.encoding = self.encoder.submit(self.writer.write, image[:, :, ::-1].copy())

    def finish(self) -> None:
        import cv2

        try:
            if self.gif:
                first, *rest = self.gif
                duration = 1000 / self.fps
                first.save(
                    self.partial, save_all=True, append_images=rest, duration=duration, loop=0
                )
            elif self.writer:  # which reports no failure, so read the file back
                self.encoder.submit(self.writer.release).result()
                written = cv2.VideoCapture(str(self.partial))
                frames = written.get(cv2.CAP_PROP_FRAME_COUNT)
                written.release()
                if frames != self.frames:
                    raise OSError(0, "it came out incomplete. Is the disk full?")
            if self.frames:
                os.replace(self.partial, self.path)
        except OSError as error:
            raise RunError(f"cannot write {self.path}: {error.strerror}") from error
        finally:
            self.discard()

    def discard(self) -> None:
        if self.writer:
            self.encoder.submit(self.writer.release).result()  # after any picture in hand
        self.partial.unlink(missing_ok=True)
        self.writer, self.gif, self.frames = None, [], 0
