"""Draw runs or tabulate them: a panel a task, and seeds as a median with a band over their range.

python tools/plot.py runs/* --out curves.png
python tools/plot.py runs/double runs/plain --y mean_q --out q.png
python tools/plot.py runs/* --table --csv runs.csv
"""

import argparse
import glob
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tools.plotting.comparison import iqm
from tools.plotting.experiments import Groups, group
from tools.plotting.logs import Columns, LogError, read_run, read_series
from tools.plotting.table import Row, Summary, markdown, summarise, write_csv


def band(seeds: list[Columns], x_axis: str, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Points along x, and there the least, the median and the most of the seeds.

    A seed that has stopped keeps its last value, or the slowest would come to stand for all.
    """
    xs = [seed["step"] if x_axis == "steps" else seed["t"] / 60 for seed in seeds]
    grid = np.unique(np.concatenate([x[:: 1 + len(x) // 1000] for x in xs] + [x[-1:] for x in xs]))
    curves = []
    for x, seed in zip(xs, seeds, strict=True):
        sums = np.convolve(seed["y"], np.ones(min(window, len(x))))[: len(x)]
        smooth = sums / np.minimum(np.arange(1, len(x) + 1), window)
        curves.append(np.interp(grid, x, smooth, left=np.nan))
    return grid, np.nanpercentile(curves, [0, 50, 100], axis=0)


def draw_intervals(axes: Any, rows: list[Row], source: str, colours: dict[str, str]) -> None:
    """Each experiment's IQM as a tick, on its interval as a bar."""
    for height, row in enumerate(rows):
        axes.hlines(height, *row.interval or (), colours[row.label], linewidth=10, alpha=0.5)
        axes.plot(iqm(*row.scores), height, "k|", markersize=12)
    axes.set_yticks(range(len(rows)), [row.label for row in rows], fontsize="small")
    axes.set(title=rows[0].task, xlabel=f"{source}: IQM, 95% interval", ylim=(len(rows), -1))
    for text in [axes.title, axes.xaxis.label, *axes.get_yticklabels()]:
        text.set_parse_math(False)


def draw(
    groups: Groups, x_axis: str, y_axis: str, window: int, summary: Summary | None = None
) -> Figure:
    """The curves, and after them a panel for each task that has intervals."""
    intervals = defaultdict(list)
    for row in (row for row in (summary.rows if summary else []) if row.interval):
        intervals[row.task].append(row)
    columns = min(max(len(groups), len(intervals)), 3)
    rows_of_curves = -(-len(groups) // columns)
    rows = rows_of_curves + -(-len(intervals) // columns)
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
        # Named outright, since a label that starts with _ is otherwise left out.
        names = [str(line.get_label()) for line in axes.lines]
        legend = axes.legend(axes.lines, names, fontsize="small")
        for text in [axes.title, axes.yaxis.label, *legend.get_texts()]:
            text.set_parse_math(False)  # a $ is a dollar
    for place, some in enumerate(intervals.values(), rows_of_curves * columns + 1):
        axes = figure.add_subplot(rows, columns, place)
        draw_intervals(axes, some, summary.source if summary else "", colours)
    return figure


def matches(pattern: Path) -> list[Path]:
    """A name that exists is no pattern, and brackets are part of a name before they are a set."""
    if pattern.exists():
        return [pattern]
    found = glob.glob(str(pattern).replace("[", "[[]")) or glob.glob(str(pattern))
    return sorted(map(Path, found)) or [pattern]


def runs_among(patterns: list[Path]) -> list[Path]:
    """Expand runs/*, as Windows shells do not. Look inside a sweep; pass over agents and videos."""
    found = []
    for path in (path for pattern in patterns for path in matches(pattern)):
        if path.suffix in (".pt", ".mp4", ".gif", ".png") and path.is_file():
            print(f"left out: {path} is not a run", file=sys.stderr)
        elif path.is_dir() and not any(path.glob("*monitor.csv")):
            found += sorted(file.parent for file in path.rglob("*monitor.csv")) or [path]
        else:
            found.append(path)
    if not found:
        raise LogError("no run was given. Name a run folder or a monitor file")
    return list({path.resolve(): path for path in found}.values())


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run folder or a monitor file")
    add("--out", type=Path, help="the picture (default: curves.png, or none with --table or --csv)")
    add("--x", choices=["steps", "minutes"], default="steps", help="(default: steps)")
    add("--y", default="return", help="return (default), eval, or any column of progress.csv")
    add("--window", type=int, default=20, help="episodes that a return is averaged over (20)")
    add("--label", nargs="+", action="extend", metavar="NAME", help="one a RUN; equal ones pool")
    add("--table", action="store_true", help="print where --y ends, as Markdown")
    add("--csv", type=Path, metavar="FILE", help="write where --y ends, a row a run")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        if args.window < 1:
            raise LogError(f"--window needs 1 or more, not {args.window}")
        tabulates = bool(args.table or args.csv)
        if tabulates and not args.out and (args.x, args.window) != ("steps", 20):
            raise LogError("--x and --window shape a picture, and not the table. Add --out")
        if args.label and len(args.label) != len(args.runs):
            raise LogError(
                f"--label needs a name for each of the {len(args.runs)} runs, after them"
            )
        logs = [read_run(path) for path in runs_among(args.runs)]
        if tabulates or args.y == "return":
            for log in (log for log in logs if not len(log.episodes["r"])):
                print(f"left out: {log.path} has finished no episode yet", file=sys.stderr)
            if not (logs := [log for log in logs if len(log.episodes["r"])]):
                raise LogError("there is nothing to show yet")
        given = zip(args.runs, args.label or [], strict=False)
        names = {path.resolve(): name for run, name in given for path in runs_among([run])}
        groups = group(logs, [names[log.path.resolve()] for log in logs] if names else None)
        summary = summarise(groups, args.y) if tabulates or args.y == "return" else None
        if summary and args.csv:
            write_csv(summary, args.csv)
        if summary and args.table:
            print(markdown(summary))
        if args.out or not tabulates:
            draw(groups, args.x, args.y, args.window, summary).savefig(args.out or "curves.png")
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
