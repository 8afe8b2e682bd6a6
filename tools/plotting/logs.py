"""Reads run folders and monitor files for plot.py: ours, Stable-Baselines3's, and re-saved ones."""

import csv
import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Columns = dict[str, np.ndarray]
SCORE_FILE = "score.json"
WHOLE_COLUMNS = {"l", "step", "episodes", "update"}
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # 1,234 or 1.234: a fraction or a thousand


class LogError(ValueError):
    """A file that cannot be read, with what is wrong with it."""


class Log(NamedTuple):
    path: Path
    config: dict[str, Any]  # holds at least "env"
    episodes: Columns  # r, step and t, in the order of play


def read_text(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith((b"PK", b"\xd0\xcf")):
        raise LogError(f"{path} is a workbook or an archive. Save it as CSV")
    utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    return data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")


def decimal_mark(path: Path, rows: list[tuple[int, dict[str, str]]], delimiter: str) -> str:
    """Whether this file writes a half as 0.5 or as 0,5, judged by its unambiguous cells."""
    other, marks, doubtful = {".": ",", ",": "."}, {}, []
    for line, row in rows:
        for name, cell in row.items():
            if not (found := re.findall(r"[.,]", cell)):
                continue
            grouped = GROUPED.fullmatch(cell)
            if found.count(found[-1]) > 1 or (grouped and name in WHOLE_COLUMNS):
                marks[other[found[-1]]] = f"{cell!r} on line {line}"
            elif not grouped:
                marks[found[-1]] = f"{cell!r} on line {line}"
            elif (found[-1], delimiter) != (".", ","):
                doubtful.append(f"{cell!r} on line {line}")
    if len(marks) > 1:
        raise LogError(f"{path} mixes decimal marks: {' and '.join(marks.values())}. Use only '.'")
    if doubtful and not marks:
        raise LogError(
            f"{path}: {doubtful[0]} may be a fraction or thousands. Save it with '.' only"
        )
    return next(iter(marks), ".")


def read_table(path: Path, wanted: set[str], optional: set[str]) -> tuple[str, Columns]:
    """The text above the header, and the columns asked for. Empty cells are NaN."""
    text = read_text(path)
    lines = text.splitlines()
    for start, delimiter in ((i, d) for i in range(min(len(lines), 20)) for d in ",;\t|"):
        cells = next(csv.reader([lines[start]], delimiter=delimiter, skipinitialspace=True), [])
        if wanted <= set(header := [cell.strip().lower() for cell in cells]):
            break
    else:
        raise LogError(f"{path} has no header row with the columns {', '.join(sorted(wanted))}")
    names = (wanted | optional) & set(header)
    if any(header.count(name) > 1 for name in names):
        raise LogError(f"{path} names a column twice on line {start + 1}. Delete one")

    rows: list[tuple[int, dict[str, str]]] = []
    width = max(i for i, name in enumerate(header) if name) + 1
    for number, line in enumerate(lines[start + 1 :], start + 2):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        cells = [re.sub(r"[\s'\u2019]", "", cell).replace("\u2212", "-") for cell in cells]
        unfinished = number == len(lines) and text[-1] not in "\r\n"  # the run may be writing it
        if not any(cells) or (unfinished and (len(cells) < width or not cells[width - 1])):
            continue
        if len(cells) < width or any(cells[len(header) :]):
            raise LogError(
                f"{path}, line {number}: {len(cells)} cells under {width} headings. Mend it"
            )
        row = {name: cells[header.index(name)] for name in names}
        if unfinished and rows and len(row.get("step", "")) < len(rows[-1][1].get("step", "")):
            continue
        rows.append((number, row))

    mark = decimal_mark(path, rows, delimiter)
    columns = {name: np.full(len(rows), np.nan) for name in names}
    for i, (number, row) in enumerate(rows):
        for name, cell in row.items():
            try:
                plain = cell.replace("," if mark == "." else ".", "").replace(",", ".")
                columns[name][i] = float(plain or "nan")
                if (cell or name in ("r", "l", "t", "step")) and not math.isfinite(
                    columns[name][i]
                ):
                    raise ValueError
            except ValueError:
                raise LogError(
                    f"{path}, line {number}: {name} is {cell!r}, not a number. Mend it"
                ) from None
    return "\n".join(lines[:start]), columns


def read_run(path: Path) -> Log:
    """A run folder, a folder of monitor files (one an environment), or one monitor file."""
    files = sorted(path.glob("*monitor.csv")) if path.is_dir() else [path]
    if not files or not files[0].is_file():
        raise LogError(f"{path} is neither a monitor file nor a folder that holds one")
    config: dict[str, Any] = {"env": "unnamed task"}
    tables, starts = [], []
    for file in files:
        preamble, table = read_table(file, {"r", "l", "t"}, {"step"})
        preamble = preamble.replace('"', "")  # a spreadsheet quotes and splits the JSON line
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
            config |= json.loads(read_text(settings))
        except (ValueError, TypeError):
            raise LogError(f"{settings} is not a JSON object. Mend it or move it away") from None
        if "preset" in config and "script" in config and "format" not in config:
            from common.harness.migrate import settings_from_format_1  # here, as it loads torch

            config = settings_from_format_1(config["script"], config)
    return Log(path, config, {"r": scores, "step": steps, "t": times[order]})


def read_series(log: Log, name: str) -> Columns:
    """Any logged value, as y with its step and t: `return`, `eval`, or a column of progress.csv."""
    if name == "return":
        return log.episodes | {"y": log.episodes["r"]}
    folder = log.path if log.path.is_dir() else log.path.parent
    if not (folder / "progress.csv").is_file():
        raise LogError(f"{folder} has no progress.csv, so only --y return can be drawn")
    column = name.lower()  # as `read_table` gives the headings
    _, progress = read_table(folder / "progress.csv", {"step", "seconds"}, {column})
    if name == "eval":
        _, table = read_table(folder / "eval.csv", {"step", "mean"}, set())
        seconds = np.interp(table["step"], [0, *progress["step"]], [0, *progress["seconds"]])
        return {"y": table["mean"], "step": table["step"], "t": seconds}
    if column not in progress:
        header = read_text(folder / "progress.csv").splitlines()[0]
        raise LogError(f"{folder} logs no {name!r}. --y takes return, eval, {header}")
    logged = ~np.isnan(progress[column])
    return {
        key: progress[c][logged] for key, c in [("y", column), ("step", "step"), ("t", "seconds")]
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
