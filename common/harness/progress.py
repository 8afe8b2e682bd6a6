"""Tells how a run is going: a bar or plain lines, progress.csv, TensorBoard and curve.png."""

import argparse
import csv
import io
import math
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from common.errors import RunError
from common.harness.checkpoint import write_atomically
from common.harness.exits import NotFiniteError, say
from common.harness.folder import Table

RETURN_COLUMNS = ["return_mean", "return_median", "return_min", "return_max"]
PROGRESS_COLUMNS = ["step", "seconds", "steps_per_second", "episodes", *RETURN_COLUMNS]
MOST_INFO_KEYS = 50


class Progress:
    """Averages what is logged between two reports."""

    def __init__(
        self, args: argparse.Namespace, folder: Path, table: Table, step: int, seconds: float
    ) -> None:
        self.args, self.table = args, table
        self.step, self.seconds = step, seconds  # at the last report
        self.logged: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])  # sum and count
        self.info_names = {name for name in table.columns if name.startswith("info/")}
        self.warned = False
        self.board: Any = None
        if args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(folder), purge_step=step + 1)
        self.bar = tqdm(
            total=args.total_steps,
            initial=step,
            unit=" steps",
            unit_scale=True,
            smoothing=0.05,
            dynamic_ncols=True,
            disable=not sys.stderr.isatty(),
        )

    def log(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            if name in ("step", "seconds"):  # a resume and the plots go by these
                raise RunError(f"progress.csv has its own column {name!r}. Log under another name")
            value = value.item() if hasattr(value, "item") else value  # a tensor's graph is let go
            if not math.isfinite(value):
                raise NotFiniteError(
                    f"NaN or infinity in {name} at step {step}. "
                    "Lower the learning rate, as you may with --resume"
                )
            self.logged[name][0] += value
            self.logged[name][1] += 1

    def log_info(self, info: Mapping[str, float]) -> None:
        """The numbers of an episode's last step. Keys that are new each time would never end."""
        for key, value in info.items():
            name = f"info/{'_'.join(key.split())}"
            if name in self.info_names or len(self.info_names) < MOST_INFO_KEYS:
                self.info_names.add(name)
                self.log({name: value}, self.step)

    def report(
        self, step: int, seconds: float, counters: dict[str, int], recent: list[float]
    ) -> None:
        if step == self.step:
            return
        facts: dict[str, float] = {**counters}
        if recent:
            summary = float(np.mean(recent)), float(np.median(recent)), min(recent), max(recent)
            facts |= zip(RETURN_COLUMNS, summary, strict=True)
        speed = (step - self.step) / max(seconds - self.seconds, 1e-6)
        means = {name: total / count for name, (total, count) in self.logged.items()}
        row = {"seconds": round(seconds, 2), "steps_per_second": round(speed, 1), **facts, **means}
        self.step, self.seconds = step, seconds
        self.logged.clear()
        self.table.append({"step": step, **row})
        self.plot(step, row)
        left = max(self.args.total_steps - step, 0) / speed
        if self.bar.disable:
            shown = {**facts, **means}.items()
            cells = [f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in shown]
            clock = f"{tqdm.format_interval(seconds)}, {tqdm.format_interval(left)} left"
            say(" | ".join([f"step {step}", clock, f"{speed:.0f} steps/s", *cells]))
        if left > 3 * 3600 and self.args.preset == "classic" and not self.warned:
            self.warned = True
            say(f"note: about {left / 3600:.0f} hours to go. --preset fast learns in minutes")

    def plot(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items() if self.board else ():
            self.board.add_scalar(name, value, step)

    def close(self) -> None:
        self.bar.close()
        if self.board:
            self.board.close()


def draw_curve(folder: Path, title: str, window: int) -> None:
    """Draw curve.png from monitor.csv."""
    from matplotlib.figure import Figure  # here, to keep half a second out of every start

    figure = Figure(figsize=(7, 4), layout="tight")
    axes = figure.subplots()
    axes.set(xlabel="steps", ylabel="return")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    with (folder / "monitor.csv").open(encoding="utf-8") as file:
        next(file)
        rows = csv.DictReader(line for line in file if line.endswith("\n"))
        score, step = np.fromiter(((row["r"], row["step"]) for row in rows), dtype=(float, 2)).T
    if len(score):
        recent = np.minimum(np.arange(1, len(score) + 1), window)
        mean = np.convolve(score, np.ones(window))[: len(score)] / recent
        some = slice(None, None, 1 + len(score) // 5000)
        axes.plot(step[some], score[some], ".", color="C0", alpha=0.25, label="episode")
        axes.plot(step[some], mean[some], color="C0", label=f"mean of the last {window}")
        axes.legend(loc="upper left")
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    try:
        write_atomically(folder / "curve.png", picture.getvalue())
    except RunError as error:  # a viewer may be holding it, which is no reason to stop
        say(f"warning: {error}")
