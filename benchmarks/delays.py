"""Draws the cue task's rows of docs/memory.csv: the score against the delay, a point a seed.

python benchmarks/delays.py
"""

import csv
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
SCRIPTS = ["a3c_discrete", "a3c_continuous", "rdpg"]
PANELS = {
    "With no flags": {"Cue30": 30, "Cue100NoFlag": 100},
    "With --memory-steps at the delay": {"Cue100": 100, "Cue300": 300},
}


def main() -> None:
    rows = list(csv.DictReader((DOCS / "memory.csv").read_text().splitlines()))
    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, (title, delays) in zip(
        figure.subplots(1, 2, sharey=True), PANELS.items(), strict=True
    ):
        for i, script in enumerate(SCRIPTS):
            places, scores = [], []
            for row in (row for row in rows if row["script"] == script):
                if (task := row["task"].removesuffix("Box")) in delays:
                    places.append(
                        [*delays].index(task) + 0.2 * (i - 1) + 0.04 * (int(row["seed"]) - 2)
                    )
                    scores.append(float(row["score"]))
            axes.scatter(places, scores, label=script, marker="os^"[i], zorder=2)
        axes.set_xticks(range(len(delays)), map(str, delays.values()))
        axes.set(title=title, xlabel="delay in steps", xlim=(-0.5, len(delays) - 0.5))
        axes.grid(axis="y", alpha=0.3)
    figure.axes[0].set_ylabel("score: 0 is chance, and 1 the best")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(DOCS / "images" / "delays.png")


if __name__ == "__main__":
    main()
