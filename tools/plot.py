"""Draw runs or tabulate them: a panel a task, and seeds as a median with a band over their range.

python tools/plot.py runs/* --out curves.png
python tools/plot.py runs/double runs/plain --y mean_q --out q.png
python tools/plot.py runs/* --table
"""

import argparse
import glob
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from common.ids import atari_game
from tools.logs import Columns, Log, LogError, read_run, read_series

# Random and human scores with no-op starts, from dqn_zoo's atari_data.py.
REFERENCES = {"Pong": (-20.7, 14.6), "Breakout": (1.7, 30.5), "SpaceInvaders": (148.0, 1669.0)}
# Runs that differ only in these are seeds of one experiment.
INCIDENTAL = {"seed", "env", "script", "run_dir", "resume", "versions", "device", "tensorboard"}
INCIDENTAL |= {"total_steps", "max_minutes", "target_return", "save_every", "save_freq"}
INCIDENTAL |= {"print_freq", "eval_every", "eval_episodes"}
Groups = dict[str, dict[str, list[Log]]]  # by task, then by label


def task_of(log: Log) -> str:
    """The task's name, the same for every spelling of one Atari game."""
    env = str(log.config["env"])
    if game := atari_game(env):
        return game[0].title().replace("_", "") + " (sticky actions)" * bool(game[1])
    return env + " without velocity" * bool(log.config.get("hide_velocity"))


def label_of(log: Log, others: list[Log]) -> str:
    """The script, and the settings that tell this run from that script's other runs."""
    config = log.config
    if "script" not in config:  # another library's run: a2c_1 and a2c_2 are seeds of a2c
        folder = log.path.resolve() if log.path.is_dir() else log.path.resolve().parent
        return re.sub(r"[-_ ]*(seed)?[-_ ]+\d+$", "", folder.name) or folder.name
    kin = [other.config for other in others if other.config.get("script") == config["script"]]
    presets = {other.get("preset") for other in kin}
    kin = [other for other in kin if other.get("preset") == config.get("preset")]
    ignored = INCIDENTAL - ({"total_steps"} if config.get("anneal_lr") else set())  # sets its slope
    differing = [k for k in config if k not in ignored and any(o.get(k) != config[k] for o in kin)]
    differing = ["preset"] * (len(presets) > 1) + differing
    return " ".join([config["script"], *(f"{name}={config[name]}" for name in differing)])


def group(logs: list[Log]) -> Groups:
    groups: Groups = defaultdict(lambda: defaultdict(list))
    for log in logs:
        task = task_of(log)
        groups[task][label_of(log, [other for other in logs if task_of(other) == task])].append(log)
    return groups


def table(groups: Groups) -> str:
    lines = [
        "| task | run | seeds | steps | last 100 episodes | human-normalised |",
        "|---" * 6 + "|",
    ]
    for task, labels in groups.items():
        for label, logs in labels.items():
            means = [log.episodes["r"][-100:].mean() for log in logs]
            steps = np.median([log.episodes["step"][-1] for log in logs])
            score = f"{np.mean(means):.1f}" + (
                f" ± {np.std(means, ddof=1):.1f}" if logs[1:] else ""
            )
            if (fewest := min(len(log.episodes["r"]) for log in logs)) < 100:
                score += f" (only {fewest})"
            normalised = ""
            if known := REFERENCES.get(task.split(" ")[0]):
                normalised = f"{(np.mean(means) - known[0]) / (known[1] - known[0]):.0%}"
            lines.append(
                f"| {task} | {label} | {len(logs)} | {steps:,.0f} | {score} | {normalised} |"
            )
    return "\n".join(lines)


def band(seeds: list[Columns], x_axis: str, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Points along x, and there the least, the median and the most of the seeds that got so far."""
    xs = [seed["step"] if x_axis == "steps" else seed["t"] / 60 for seed in seeds]
    grid = np.unique(np.concatenate([x[:: 1 + len(x) // 1000] for x in xs] + [x[-1:] for x in xs]))
    curves = []
    for x, seed in zip(xs, seeds, strict=True):
        sums = np.convolve(seed["y"], np.ones(min(window, len(x))))[: len(x)]
        smooth = sums / np.minimum(np.arange(1, len(x) + 1), window)
        curves.append(np.interp(grid, x, smooth, left=np.nan, right=np.nan))
    return grid, np.nanpercentile(curves, [0, 50, 100], axis=0)


def draw(groups: Groups, x_axis: str, y_axis: str, window: int) -> Figure:
    columns = min(len(groups), 3)
    rows = -(-len(groups) // columns)
    figure = Figure(figsize=(4.6 * columns + 1, 3.4 * rows), layout="constrained")
    colours: dict[str, str] = {}
    for place, (task, labels) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for label, logs in labels.items():
            seeds = [series for log in logs if len((series := read_series(log, y_axis))["y"])]
            if not seeds:
                raise LogError(f"{logs[0].path} has logged no {y_axis} yet")
            x, (least, median, most) = band(seeds, x_axis, window if y_axis == "return" else 1)
            colour = colours.setdefault(label, f"C{len(colours)}")
            name = f"{label} ({len(seeds)} seeds)" if seeds[1:] else label
            axes.plot(x, median, color=colour, label=name, marker="." if len(x) < 10 else "")
            axes.fill_between(x, least, most, color=colour, alpha=0.2, linewidth=0)
        axes.set(title=task, xlabel=x_axis, ylabel=y_axis)
        if x_axis == "steps":  # 200k, since six-digit labels run into each other
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    return figure


def runs_among(patterns: list[Path]) -> list[Path]:
    """Expand runs/*, as Windows shells do not. Look inside a sweep; pass over agents and videos."""
    found = []
    for path in (Path(p) for run in patterns for p in sorted(glob.glob(str(run))) or [str(run)]):
        if path.suffix in (".pt", ".mp4", ".gif", ".png") and path.is_file():
            print(f"left out: {path} is not a run", file=sys.stderr)
        elif path.is_dir() and not any(path.glob("*monitor.csv")):
            found += sorted(file.parent for file in path.rglob("*monitor.csv")) or [path]
        else:
            found.append(path)
    if not found:
        raise LogError("no run was given. Name a run folder or a monitor file")
    return list(dict.fromkeys(found))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run folder or a monitor file")
    add("--out", type=Path, help="the picture (default: curves.png, or none with --table)")
    add("--x", choices=["steps", "minutes"], default="steps", help="(default: steps)")
    add("--y", default="return", help="return (default), eval, or any column of progress.csv")
    add("--window", type=int, default=20, help="episodes that a return is averaged over (20)")
    add("--table", action="store_true", help="print the last 100 episodes' mean, as Markdown")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        if args.window < 1:
            raise LogError(f"--window needs 1 or more, not {args.window}")
        logs = [read_run(path) for path in runs_among(args.runs)]
        if args.table or args.y == "return":
            for log in (log for log in logs if not len(log.episodes["r"])):
                print(f"left out: {log.path} has finished no episode yet", file=sys.stderr)
            if not (logs := [log for log in logs if len(log.episodes["r"])]):
                raise LogError("there is nothing to show yet")
        if args.table:
            print(table(group(logs)))
        if args.out or not args.table:
            draw(group(logs), args.x, args.y, args.window).savefig(args.out or "curves.png")
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
