"""Says whether the bug is mended. It can also draw your run over a healthy one, or give a hint."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from common.logger import read_table

HERE = Path(__file__).resolve().parent
LOGGED = ["loss", "mean_q", "critic_loss", "actor_loss", "entropy", "explained_variance"]


def curves(run: Path) -> dict[str, np.ndarray]:
    """Steps and values: of the return, as a mean of 10 episodes, and of each logged number."""
    episodes = read_table(run / "monitor.csv", ["r", "step"])
    steps, returns = (np.array([float(row[name]) for row in episodes]) for name in ("step", "r"))
    found = {
        "return": np.array([steps, [returns[: i + 1][-10:].mean() for i in range(len(steps))]])
    }
    reports = read_table(run / "progress.csv", ["step"])
    for name in LOGGED:
        if points := [(float(row["step"]), float(row[name])) for row in reports if row.get(name)]:
            found[name] = np.transpose(points)
    return found


def plot() -> str:
    runs = sorted(HERE.glob("runs/*/monitor.csv"), key=lambda path: path.stat().st_mtime)
    if not runs:
        sys.exit("There is no run in runs/ yet. Train first, as README.md says.")
    healthy, yours = curves(HERE / "healthy"), curves(runs[-1].parent)
    figure = Figure(figsize=(12, 3.2 * -(-len(healthy) // 3)), layout="constrained")
    for place, name in enumerate(healthy, 1):
        axes = figure.add_subplot(-(-len(healthy) // 3), 3, place, title=name, xlabel="steps")
        for label, run in ("healthy", healthy), ("yours", yours):
            axes.plot(*run.get(name, ([], [])), label=label, marker="" if place == 1 else "o")
        axes.locator_params(axis="x", nbins=4)
    figure.axes[0].legend()
    figure.savefig(HERE / "curves.png")
    return f"Drew {runs[-1].parent.name} in curves.png."


def check() -> str:
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-x",
        "--tb=line",
        "-p",
        "no:cacheprovider",
        ".check",
    ]
    done = subprocess.run(command, cwd=HERE, capture_output=True, text=True)
    if done.stderr and not done.stdout:  # pytest is not installed
        sys.exit(done.stderr.strip())
    if done.returncode:
        sys.exit("Not yet: the script still has a mistake, or no longer runs.")
    return "Mended. Train again, and see the curves agree."


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", action="store_true", help="draw the newest run in runs/")
    parser.add_argument("--hint", type=int, choices=[1, 2, 3], help="3 gives the answer")
    return parser


def main() -> None:
    args = make_parser().parse_args()
    if args.hint:
        print(json.loads((HERE / ".check" / "hints.json").read_bytes())[args.hint - 1])
    else:
        print(plot() if args.plot else check())


if __name__ == "__main__":
    main()
