"""Tells how a run is going: a bar or plain lines, progress.csv and TensorBoard."""

import argparse
import math
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common.errors import NotFiniteError, say
from common.folder import Table

RETURN_COLUMNS = ["return_mean", "return_median", "return_min", "return_max"]
PROGRESS_COLUMNS = ["step", "seconds", "steps_per_second", "episodes", *RETURN_COLUMNS]


class Progress:
    """Averages what is logged between two reports."""

    def __init__(
        self, args: argparse.Namespace, folder: Path, table: Table, step: int, seconds: float
    ) -> None:
        self.args, self.table = args, table
        self.step, self.seconds = step, seconds  # at the last report
        self.logged: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])  # sum and count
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
            if not math.isfinite(value):
                raise NotFiniteError(
                    f"NaN or infinity in {name} at step {step}. Lower the learning rate"
                )
            self.logged[name][0] += value
            self.logged[name][1] += 1

    def report(self, step: int, seconds: float, facts: dict[str, float]) -> None:
        if step == self.step:
            return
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
        if left > 3 * 3600 and self.args.preset != "fast" and not self.warned:
            self.warned = True
            say(f"note: about {left / 3600:.0f} hours to go. --preset fast learns in minutes")

    def plot(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items() if self.board else ():
            self.board.add_scalar(name, value, step)

    def close(self) -> None:
        self.bar.close()
        if self.board:
            self.board.close()
