"""A fast preset on six games with sticky actions, beside published scores. For benchmark.py."""

import argparse
import csv
import math
import os
import queue
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tools.loading.scripts import code_digest

ROOT = Path(__file__).resolve().parent.parent
GAMES = ["Pong", "Breakout", "SpaceInvaders", "MsPacman", "RoadRunner", "BattleZone"]
# Training scores, in that order. Dopamine's are with Adam and sticky actions, over five seeds, from
# google/dopamine. Stable-Baselines3's are one run each without them, from rl-trained-agents.
PUBLISHED: dict[str, list[float | None]] = {
    "Dopamine's DQN at 1M": [-13.9, 18.9, 415, 1505, 12029, 12242],
    "its IQN at 1M": [-1.8, 31.6, 612, 1780, 26201, 18448],
    "its IQN at 2M": [12.8, 71.6, 780, 2402, 36877, 22420],
    "Stable-Baselines3's A2C at 5M": [-8, 51, 499, 1247, None, None],
}


def one_a_core(work: Callable[[Any], Any], jobs: Sequence[Any]) -> Iterator[Any]:
    """`map`, with as many jobs at once as there are cores. On Linux each keeps to its own."""
    pinned = hasattr(os, "sched_getaffinity")
    idle: queue.SimpleQueue[int] = queue.SimpleQueue()
    for core in os.sched_getaffinity(0) if pinned else range(os.cpu_count() or 1):
        idle.put(core)

    def on_an_idle_core(job: Any) -> Any:
        core = idle.get()
        try:
            if pinned:
                os.sched_setaffinity(0, {core})  # of this thread, and so of what it starts
            return work(job)
        finally:
            idle.put(core)

    pool = ThreadPoolExecutor(idle.qsize())
    try:
        yield from pool.map(on_an_idle_core, jobs)
    finally:
        pool.shutdown(cancel_futures=True)


def train_on(script: Path, game: str, seed: int, steps: int, keep: Path, flags: str = "") -> Path:
    """Train, or go on training, and return the run folder. Other code or flags get another."""
    words = [script.stem, game, str(seed), code_digest(script), *flags.split()]
    folder = keep / "-".join(words)
    flags = f"--env ALE/{game}-v5 --total-steps {steps} --seed {seed} {flags}"
    command = [sys.executable, str(script), *flags.split(), "--resume", "--run-dir", str(folder)]
    variables = os.environ | {"PYTHONPATH": str(ROOT)}  # for an edited copy of a script
    done = subprocess.run(command, env=variables, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        raise ChildProcessError(f"{folder.name} did not finish:\n{done.stderr[-600:]}")
    (folder / "replay.pt").unlink(missing_ok=True)
    return folder


def last_quarter(folder: Path, steps: int) -> float:
    """The mean score of the training games that ended in the last quarter of so many steps."""
    games = csv.DictReader((folder / "monitor.csv").read_text().splitlines()[1:])
    scores = [float(game["r"]) for game in games if 0.75 * steps < int(game["step"]) <= steps]
    return round(statistics.mean(scores or [math.nan]), 1)


def record(path: Path, result: dict[str, Any]) -> None:
    """Put a row in the CSV, in place of any that differs only in its last cell."""
    rows = [*csv.DictReader(path.read_text().splitlines())] if path.exists() else []
    by_run = {tuple(str(row[name]) for name in [*result][:-1]): row for row in [*rows, result]}
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*result], lineterminator="\n")
        writer.writeheader()
        writer.writerows(by_run.values())


def scorecard(args: argparse.Namespace) -> None:
    """A fast preset on six games with sticky actions. If stopped, it goes on where it was."""
    script, marks = ROOT / f"{args.script}.py", [args.steps // 2, args.steps]
    print(f"| game | `{args.script}` at {marks[0]:,} | at {marks[1]:,} | {' | '.join(PUBLISHED)} |")
    print("|---" * (3 + len(PUBLISHED)) + "|", flush=True)
    runs = one_a_core(
        lambda game: train_on(script, game, args.seed, args.steps, args.keep), args.games
    )
    for game, folder in zip(args.games, runs, strict=True):
        ours = [last_quarter(folder, steps) for steps in marks]
        for steps, score in zip(marks, ours, strict=True):
            run = {"script": args.script, "game": game, "seed": args.seed, "steps": steps}
            record(args.csv, run | {"score": score})
        theirs = [scores[GAMES.index(game)] or "" for scores in PUBLISHED.values()]
        print("| " + " | ".join(map(str, [game, *ours, *theirs])) + " |", flush=True)
