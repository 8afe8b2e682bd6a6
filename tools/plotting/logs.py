"""Reads run folders and monitor files for plot.py: ours, Stable-Baselines3's, and re-saved ones."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.logger import read_table
from common.migrate import settings_from_format_1, settings_from_format_2

Columns = dict[str, np.ndarray]
SCORE_FILE, CODE_FILE = "score.json", "code.json"  # which a sweep writes


class LogError(ValueError):
    """A file that cannot be read, with what is wrong with it."""


class Log(NamedTuple):
    path: Path
    config: dict[str, Any]  # holds at least "env"
    episodes: Columns  # r, step and t, in the order of play


def read_columns(path: Path, wanted: Sequence[str], optional: Sequence[str] = ()) -> Columns:
    """Empty cells are NaN."""
    rows = read_table(path, wanted)
    names = [*wanted, *(name for name in optional if rows and name in rows[0])]
    return {name: np.array([float(row.get(name) or "nan") for row in rows]) for name in names}


def read_run(path: Path) -> Log:
    """A run folder, a folder of monitor files (one an environment), or one monitor file."""
    files = sorted(path.glob("*monitor.csv")) if path.is_dir() else [path]
    if not files or not files[0].is_file():
        raise LogError(f"{path} is neither a monitor file nor a folder that holds one")
    config: dict[str, Any] = {"env": "unnamed task"}
    tables, starts = [], []
    for file in files:
        table = read_columns(file, ["r", "l", "t"], ["step"])
        preamble = file.read_text("utf-8")[:999].replace('"', "")  # a spreadsheet quotes its JSON
        if (env := re.search(r"env_id:\s*([^\s,;}]+)", preamble)) and env[1] not in (
            "None",
            "null",
        ):
            config["env"] = env[1]
        start = re.search(r"t_start:\s*([\d.]+)", preamble)
        tables.append(table)
        starts.append(float(start[1]) if start else 0.0)
    times = np.concatenate(
        [t["t"] + (s - min(starts)) for t, s in zip(tables, starts, strict=True)]
    )
    own_steps = len(tables) == 1 and "step" in tables[0]
    order = (
        np.lexsort((times, tables[0]["step"])) if own_steps else np.argsort(times, kind="stable")
    )
    scores, lengths = (np.concatenate([table[name] for table in tables])[order] for name in "rl")
    if "NoFrameskip" in config["env"] and "step" not in tables[0]:
        lengths = lengths / 4  # Stable-Baselines3's Monitor lies inside the skip, and counts frames
    steps = tables[0]["step"][order] if own_steps else lengths.cumsum()

    if (settings := files[0].with_name("config.json")).is_file():
        try:
            config |= json.loads(settings.read_bytes())
        except (ValueError, TypeError):
            raise LogError(f"{settings} is not a JSON object. Mend it or move it away") from None
        if config.keys() >= {"preset", "script"}:
            written = config.get("format", 1)
            for step in [settings_from_format_1, settings_from_format_2][written - 1 :]:
                config = step(config["script"], config)
    if (digest := files[0].with_name(CODE_FILE)).is_file():
        config["code"] = json.loads(digest.read_bytes())["code"]
    return Log(path, config, {"r": scores, "step": steps, "t": times[order]})


def read_series(log: Log, name: str) -> Columns:
    """Any logged value, as y with its step and t: `return`, `eval`, or a column of progress.csv."""
    if name == "return":
        return log.episodes | {"y": log.episodes["r"]}
    folder = log.path if log.path.is_dir() else log.path.parent
    if not (folder / "progress.csv").is_file():
        raise LogError(f"{folder} has no progress.csv, so only --y return can be drawn")
    progress = read_columns(folder / "progress.csv", ["step", "seconds"], [name])
    if name == "eval":
        table = read_columns(folder / "eval.csv", ["step", "mean"])
        seconds = np.interp(table["step"], [0, *progress["step"]], [0, *progress["seconds"]])
        return {"y": table["mean"], "step": table["step"], "t": seconds}
    if name not in progress:
        header = (folder / "progress.csv").read_text("utf-8-sig").splitlines()[0]
        raise LogError(f"{folder} logs no {name!r}. --y takes return, eval, {header}")
    logged = ~np.isnan(progress[name])
    return {
        key: progress[c][logged] for key, c in [("y", name), ("step", "step"), ("t", "seconds")]
    }


def final_evaluation(log: Log) -> float | None:
    """The mean that a sweep measured as the run ended. None if there is none, or it trained on."""
    file = (log.path if log.path.is_dir() else log.path.parent) / SCORE_FILE
    if not file.is_file():
        return None
    try:
        score = json.loads(file.read_bytes())
        is_current = score["training_episodes"] == len(log.episodes["r"])
        return float(score["mean"]) if is_current else None
    except (ValueError, KeyError, TypeError):
        raise LogError(f"{file} is damaged. Delete it, and launch the sweep again") from None
