"""A fast preset on six games with sticky actions, beside published scores. For benchmark.py."""

import argparse
import csv
import json
import os
import queue
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
GAMES = ["Pong", "Breakout", "SpaceInvaders", "MsPacman", "RoadRunner", "BattleZone"]
# Training scores, in that order. Dopamine's are with Adam and sticky actions, over five seeds, from
# google/dopamine. Stable-Baselines3's are one run each without them, from rl-trained-agents.
PUBLISHED: dict[str, list[float | None]] = {
    "Dopamine's DQN at 1M": [-13.9, 18.9, 415, 1505, 12029, 12242],
    "at 2M": [-0.8, 38.3, 674, 1961, 28010, 18364],
    "at 5M": [15.8, 85.8, 979, 2347, 36374, 21065],
    "Stable-Baselines3's A2C at 5M": [-8, 51, 499, 1247, None, None],
}
COLUMNS = ["script", "game", "seed", "steps", "games", "last_30"]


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


def train_on(game: str, args: argparse.Namespace) -> dict[str, Any]:
    """Train, or go on training, and return the game's row of the CSV."""
    folder = Path(args.keep, f"{args.script}-{game}-{args.seed}")
    flags = f"--env ALE/{game}-v5 --preset fast --total-steps {args.steps} --seed {args.seed}"
    command = [sys.executable, str(ROOT / f"{args.script}.py"), *flags.split(), "--resume"]
    done = subprocess.run([*command, "--run-dir", folder], stderr=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{game} did not finish. The same command goes on from here\n{done.stderr[-600:]}")
    games = list(csv.DictReader((folder / "monitor.csv").read_text().splitlines()[1:]))
    scores = [float(row["r"]) for row in games]
    steps = json.loads((folder / "config.json").read_text())["total_steps"]
    mean = round(statistics.mean(scores[-30:]), 1) if scores else ""
    return dict(zip(COLUMNS, [args.script, game, args.seed, steps, len(scores), mean], strict=True))


def record(path: Path, result: dict[str, Any]) -> None:
    """Put a row in the CSV, in place of any that has the same first four cells."""
    rows = [*csv.DictReader(path.read_text().splitlines())] if path.exists() else []
    by_run = {tuple(str(row[name]) for name in [*result][:4]): row for row in [*rows, result]}
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*result], lineterminator="\n")
        writer.writeheader()
        writer.writerows(by_run.values())


def scorecard(args: argparse.Namespace) -> None:
    """A fast preset on six games with sticky actions. If stopped, it goes on where it was."""
    print(f"| game | `{args.script}`, last 30 games | {' | '.join(PUBLISHED)} |")
    print("|---" * (2 + len(PUBLISHED)) + "|", flush=True)
    for result in one_a_core(lambda game: train_on(game, args), args.games):
        record(args.csv, result)
        theirs = [scores[GAMES.index(result["game"])] or "" for scores in PUBLISHED.values()]
        cells = [result["game"], result["last_30"], *theirs]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
