"""A run's logs: config.json, three CSV files, a progress bar, TensorBoard and curve.png."""

import argparse
import csv
import json
import re
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.metadata import distributions
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
from tqdm import tqdm

from common.checkpoint import replacing
from common.migrate import FORMAT
from common.utils import RunError, UsageError, say

RETURNS = ["return_mean", "return_median", "return_min", "return_max"]


def write_config(folder: Path, config: dict[str, Any]) -> None:
    wanted = "torch", "gymnasium", "ale-py", "numpy", "mujoco"
    versions = {x.name: x.version for name in wanted for x in distributions(name=name)}
    with replacing(folder / "config.json") as partial:
        partial.write_text(json.dumps(config | {"format": FORMAT, "versions": versions}, indent=2))


def read_table(path: Path, wanted: Sequence[str]) -> list[dict[str, str]]:
    """The rows of a log, also after a spreadsheet has saved it. `wanted` columns hold numbers."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        top = next(i for i, x in enumerate(lines) if {*wanted} <= {*re.findall(r"\w+", x.lower())})
        delimiter = csv.Sniffer().sniff(lines[top], ",;\t|").delimiter
    except (UnicodeError, StopIteration, csv.Error):
        raise UsageError(f"{path} must be CSV in UTF-8, with {', '.join(wanted)} on top") from None
    header, *table = csv.reader(lines[top:], delimiter=delimiter, skipinitialspace=True)
    names = [x.lower() if x.lower() in wanted else x for x in map(str.strip, header)]
    rows = [{k: x.strip() for k, x in zip(names, cells, strict=False) if k} for cells in table]
    if lines[-1] and rows:  # it has no newline, so a full disk or a live run may have cut it short
        steps = [len(row.get("step", "1")) for row in rows[-2:]]
        if len(table[-1]) < len(header) or steps[-1] < max(steps[0], 1):
            rows.pop()
    has_points = any("." in row.get(name, "") for row in rows for name in wanted)
    for number, row in enumerate(rows, top + 2):
        if not has_points:  # so a comma is the decimal mark, and does not group thousands
            row.update({k: re.sub(r"^(-?\d+),(\d\S*)$", r"\1.\2", x) for k, x in row.items()})
        for name in wanted if any(row.values()) else ():
            if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", row.get(name, ""), re.I):
                problem = f"{name} is {row.get(name, '')!r}. Write plain numbers, such as 1234.5"
                raise UsageError(f"{path}, line {number}: {problem}")
    return [row for row in rows if any(row.values())]


class Table:
    """A CSV log. Opening it drops the rows after `step`, which the checkpoint has not seen."""

    def __init__(self, path: Path, columns: list[str], step: int, preamble: str = "") -> None:
        self.path, self.columns, self.preamble = path, columns, preamble
        self.wanted = columns[:4]  # which no row lacks
        self.rewrite([row for row in self.rows() if float(row["step"]) <= step])

    def rows(self) -> list[dict[str, Any]]:
        return read_table(self.path, self.wanted) if self.path.exists() else []

    def rewrite(self, rows: list[dict[str, Any]]) -> None:
        self.columns = list(dict.fromkeys([*self.columns, *(k for row in rows for k in row)]))
        with replacing(self.path) as partial, partial.open("w", encoding="utf-8") as file:
            file.write(self.preamble)
            writer = csv.DictWriter(file, self.columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)

    def append(self, row: dict[str, Any]) -> None:
        row = {name: f"{x:.8g}" if isinstance(x, float) else x for name, x in row.items()}
        if row.keys() - self.columns or not self.path.exists():
            return self.rewrite([*self.rows(), row])
        try:
            with self.path.open("a", encoding="utf-8") as file:
                csv.DictWriter(file, self.columns, lineterminator="\n").writerow(row)
        except OSError as error:
            raise RunError(f"cannot write {self.path}: {error.strerror}") from error


class Logger:
    def __init__(self, args: argparse.Namespace, folder: Path, step: int, seconds: float) -> None:
        self.folder, self.title = folder, f"{args.script} on {args.env}"
        self.step, self.seconds = step, seconds  # at the last report
        self.logged: dict[str, list[float]] = defaultdict(list)  # for the next report's means
        baselines = f"#{json.dumps({'t_start': time.time() - seconds, 'env_id': args.env})}\n"
        columns = ["step", "seconds", "steps_per_second", "episodes", *RETURNS]
        self.monitor = Table(folder / "monitor.csv", ["r", "l", "t", "step"], step, baselines)
        self.progress = Table(folder / "progress.csv", columns, step)
        self.evaluations = Table(folder / "eval.csv", ["step", "mean", "std"], step)
        self.board: Any = None
        if args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(folder), purge_step=step + 1)
        style: Any = {"unit": " steps", "unit_scale": True, "smoothing": 0.05}
        self.bar = tqdm(None, None, args.total_steps, initial=step, disable=None, **style)

    def report(self, step: int, seconds: float, episodes: int, recent: Sequence[float]) -> None:
        if step == self.step:
            return
        speed = (step - self.step) / max(seconds - self.seconds, 1e-6)
        row = {"seconds": seconds, "steps_per_second": speed, "episodes": episodes}
        line = f"step {step:,} | {seconds:.0f} s | {speed:.0f} steps/s | {episodes:,} episodes"
        if recent:
            line += f" | return {fmean(recent):.4g}"
            summary = fmean(recent), median(recent), min(recent), max(recent)
            row |= zip(RETURNS, summary, strict=True)
            self.bar.set_postfix_str(f"return {row['return_mean']:.4g}", refresh=False)
        row = {name: fmean(values) for name, values in self.logged.items()} | row
        self.step, self.seconds, self.logged = step, seconds, defaultdict(list)
        self.progress.append({**row, "step": step})
        self.to_board(step, row)
        if not sys.stderr.isatty():
            say(line)

    def to_board(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items() if self.board else ():
            self.board.add_scalar(name, value, step)

    def draw(self, window: int) -> None:
        from matplotlib.figure import Figure  # here, to keep half a second out of every start

        figure = Figure(figsize=(7, 4), layout="tight")
        axes = figure.subplots()
        axes.set(xlabel="steps", ylabel="return", title=self.title)
        if rows := self.monitor.path.read_text(encoding="utf-8").splitlines()[2:]:
            score, step = np.loadtxt(rows, delimiter=",", usecols=(0, 3), ndmin=2).T
            counts = np.minimum(np.arange(1, len(score) + 1), window)
            mean = np.convolve(score, np.ones(window))[: len(score)] / counts
            some = slice(None, None, 1 + len(score) // 5000)
            axes.plot(step[some], score[some], ".", color="C0", alpha=0.25)
            axes.plot(step[some], mean[some], color="C0")
        with replacing(self.folder / "curve.png") as partial:
            figure.savefig(partial)
