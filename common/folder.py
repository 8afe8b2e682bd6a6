"""The run folder's files: its lock, its CSV logs and its learning curve."""

import io
import json
import sys
import time
from pathlib import Path
from typing import IO

import numpy as np

from common.checkpoint import write_atomically
from common.errors import RunError, UsageError


def lock_folder(folder: Path) -> IO[bytes]:
    """Hold the folder until the returned file is closed, or this process dies in any way."""
    file = (folder / ".lock").open("ab")
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        file.close()
        raise UsageError(
            f"a live run is using {folder}. Stop it, or use another --run-dir"
        ) from None
    except OSError:
        pass  # some cluster file systems have no locks, which is no reason not to train
    return file


class Table:
    """A CSV log with a `step` column. Opening it drops any row that the checkpoint has not seen."""

    def __init__(self, path: Path, columns: list[str], step: int, preamble: str = "") -> None:
        self.path, self.columns = path, columns
        self.head = (preamble + ",".join(columns)).split("\n")
        self.rows: list[str] = []
        if not path.exists():
            return
        try:
            *lines, _torn = path.read_text(encoding="utf-8-sig").split("\n")
            start = 1 + bool(preamble)
            self.head, self.columns = lines[:start], lines[start - 1].split(",")
            column = self.columns.index("step")
            self.rows = [
                row for row in lines[start:] if row and int(row.split(",")[column]) <= step
            ]
        except (ValueError, IndexError):
            raise UsageError(f"{path} has been edited. Restore it or move it away") from None

    def start(self) -> None:
        write_atomically(self.path, "\n".join([*self.head, *self.rows, ""]).encode())
        self.rows = []

    def append(self, row: dict[str, float]) -> None:
        values = [row.get(name, "") for name in self.columns]
        cells = [f"{value:.8g}" if isinstance(value, float) else str(value) for value in values]
        try:
            with self.path.open("ab") as file:
                file.write(",".join(cells).encode() + b"\n")
        except OSError as error:
            raise RunError(f"cannot write {self.path}: {error.strerror}") from error


def monitor_preamble(env_id: str) -> str:
    """The first line of the Baselines Monitor format."""
    return f"#{json.dumps({'t_start': time.time(), 'env_id': env_id})}\n"


def draw_curve(folder: Path, title: str, window: int) -> None:
    """Draw curve.png from monitor.csv."""
    from matplotlib.figure import Figure  # here, to keep half a second out of every start

    figure = Figure(figsize=(7, 4), layout="tight")
    axes = figure.subplots()
    axes.set(xlabel="steps", ylabel="return")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    with (folder / "monitor.csv").open(encoding="utf-8") as file:
        rows = (line.split(",") for line in file if line[0] not in "#r" and line[-1] == "\n")
        score, step = np.fromiter(((row[0], row[3]) for row in rows), dtype=(float, 2)).T
    if len(score):
        recent = np.minimum(np.arange(1, len(score) + 1), window)
        mean = np.convolve(score, np.ones(window))[: len(score)] / recent
        some = slice(None, None, 1 + len(score) // 5000)
        axes.plot(step[some], score[some], ".", color="C0", alpha=0.25, label="episode")
        axes.plot(step[some], mean[some], color="C0", label=f"mean of the last {window}")
        axes.legend(loc="upper left")
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    write_atomically(folder / "curve.png", picture.getvalue())
