"""Show what each ingredient of a fast preset is worth, by training without it.

    python benchmarks/ablate.py ddqn_atari
    python benchmarks/ablate.py a2c_atari --only nothing LayerNorm

Each run changes one thing, and trains on one core for the same number of steps. One seed shows only
the large effects. Ingredients that have no flag are taken out of a copy of the script. It needs
Linux.
"""

import argparse
import csv
import os
import queue
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
STEPS = {"ddqn_atari": 200_000, "a2c_atari": 400_000}  # about when quick seeds begin to win


class Without(NamedTuple):
    flags: str = ""
    edits: tuple[tuple[str, str], ...] = ()  # (old, new) in the script's text


NETWORK = {
    "nothing": Without(),
    "the smaller network": Without("--network nature"),
    "the mean frame": Without(edits=(("subtract_background=True", "subtract_background=False"),)),
    "the input's scale": Without(edits=(("scale=16", "scale=255"),)),
    "LayerNorm": Without(edits=(("2592, 128), nn.LayerNorm(128),", "2592, 128),"),)),
}
INGREDIENTS = {
    "ddqn_atari": NETWORK
    | {
        "the dueling head": Without("--no-dueling"),
        "n-step returns": Without("--n-step 1"),
        "many games": Without("--num-envs 1"),
        "the larger batch": Without("--batch-size 32"),
        "rare updates": Without("--train-every 4"),
        "the short replay": Without("--buffer-size 1e6"),
        "the soft target": Without("--target-tau 0"),
        "the high lr": Without("--lr 1e-4"),
        "the fall of the lr": Without("--lr-halved-at 0"),
        "the low epsilon": Without("--eps-min 0.1"),
    },
    "a2c_atari": NETWORK
    | {
        "Adam": Without("--optimizer rmsprop"),
        "the high lr": Without("--lr 7e-4"),
        "the fall of the lr": Without("--lr-halved-at 0"),
        "the high bonus": Without("--entropy-loss-coefficient 0.01"),
        "the fall of the bonus": Without("--entropy-decay-over 0"),
    },
}


def source_without(script: str, ingredient: str) -> str:
    source = (ROOT / f"{script}.py").read_text()
    for old, new in INGREDIENTS[script][ingredient].edits:
        if old not in source:
            sys.exit(f"cannot leave out {ingredient}: {script}.py no longer has {old!r}")
        source = source.replace(old, new)
    return source


def train_without(ingredient: str, args: argparse.Namespace, core: int) -> str:
    """One run on one core, as a row of the table."""
    without = INGREDIENTS[args.script][ingredient]
    steps = args.steps or STEPS[args.script]
    flags = f"--preset fast --env {args.env} --seed {args.seed} --total-steps {steps}"
    for flag, limit in ("--target-return", args.target), ("--max-minutes", args.minutes):
        flags += "" if limit is None else f" {flag} {limit}"
    flags += f" {without.flags}"
    os.sched_setaffinity(0, {core})  # of this thread, and so of the process that it starts
    with tempfile.TemporaryDirectory() as scratch:
        script, folder = Path(scratch, f"{args.script}.py"), Path(scratch, "run")
        script.write_text(source_without(args.script, ingredient))
        command = [sys.executable, str(script), "--run-dir", str(folder), *flags.split()]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            return f"| {ingredient} | failed: {done.stderr.strip().splitlines()[-1:]} | | | |"
        *_, last = csv.DictReader((folder / "progress.csv").read_text().splitlines())
        games = csv.DictReader((folder / "monitor.csv").read_text().splitlines()[1:])
        scores = [float(game["r"]) for game in games][-20:]
    how = f"`{without.flags}`" if without.flags else "an edit" * bool(without.edits)
    minutes, steps = float(last["seconds"]) / 60, int(last["step"])
    score = f"{statistics.mean(scores):.1f}" if scores else "none ended"
    return f"| {ingredient} | {how} | {minutes:.1f} | {steps:,} | {score} |"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("script", choices=list(INGREDIENTS))
    add("--only", nargs="+", metavar="INGREDIENT", help="default: all, and 'nothing' to compare")
    add("--env", default="Pong", help="default: Pong")
    add("--seed", type=int, default=1, help="default: 1")
    add("--steps", type=int, help=f"of every run; default: {STEPS}")
    add("--return", dest="target", type=float, help="end a run sooner, at this score")
    add("--minutes", type=float, help="or after this long. Steps are then no longer equal")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    known = list(INGREDIENTS[args.script])
    if unknown := [name for name in args.only or [] if name not in known]:
        parser.error(f"{args.script} has no ingredient {unknown[0]!r}. Choose from {known}")
    if not hasattr(os, "sched_setaffinity"):
        parser.error("this needs Linux, to keep each run on one core")
    idle: queue.SimpleQueue[int] = queue.SimpleQueue()
    for core in os.sched_getaffinity(0):
        idle.put(core)

    def on_an_idle_core(ingredient: str) -> str:
        core = idle.get()
        try:
            return train_without(ingredient, args, core)
        finally:
            idle.put(core)

    print("| left out | by | minutes | steps | last 20 games |\n|---|---|---|---|---|", flush=True)
    failed = False
    with ThreadPoolExecutor(idle.qsize()) as pool:
        for row in pool.map(on_an_idle_core, args.only or known):
            print(row, flush=True)
            failed |= "| failed: " in row
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
