"""The run folder's files: its name, its lock, its settings and its CSV logs."""

import argparse
import ast
import contextlib
import csv
import functools
import hashlib
import importlib.metadata
import io
import json
import math
import os
import platform
import re
import sys
import time
from pathlib import Path
from typing import IO, Any

from common.errors import RunError, UsageError
from common.harness.checkpoint import as_json, load_checkpoint, write_atomically
from common.harness.exits import say
from common.harness.migrate import FORMAT

RUN_FILES = (
    "latest.pt",
    "best.pt",
    "config.json",
    "monitor.csv",
    "progress.csv",
    "eval.csv",
    "replay.pt",
    "score.json",
)


def new_folder_name(args: argparse.Namespace) -> Path:
    task = re.sub(r"[^\w.-]+", "_", args.env)
    folder = Path("runs", f"{args.script}-{task}-{args.seed}-{time.strftime('%Y%m%d-%H%M%S')}")
    while folder.exists():  # two runs in one second
        folder = folder.with_name(folder.name + "+")
    return folder


def checkpoint_to_resume(folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    """The folder's latest.pt, or nothing if the run starts afresh. Refuses to overwrite a run."""
    if args.resume and (folder / "latest.pt").exists():
        checkpoint = load_checkpoint(folder / "latest.pt", args.script)
        return checkpoint if checkpoint["step"] else {}
    if any((folder / name).exists() for name in RUN_FILES):
        mend = "It has no latest.pt to resume, so" if args.resume else "Add --resume, or"
        raise UsageError(f"{folder} already holds a run. {mend} use another --run-dir")
    return {}


def set_aside(path: Path, reason: str) -> None:
    """Out of the run's way, and not lost."""
    os.replace(path, path.with_name(f"{path.name}.earlier"))
    say(f"warning: {path.name} {reason}, and is now {path.name}.earlier")


@functools.cache
def fingerprint(*texts: str) -> str:
    """Of code, whatever its comments, docstrings and layout."""
    trees = [ast.parse(text) for text in texts]
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return hashlib.sha256("".join(map(ast.unparse, trees)).encode()).hexdigest()[:6]


def source_facts(
    script_file: str, with_core: bool = __package__ == "common.harness"
) -> dict[str, str]:
    """What tells an edited script, or an edited core, from the original."""
    if not os.path.isfile(script_file):
        return {}
    core = sorted(Path(__file__).parent.parent.glob("*.py")) if with_core else []
    texts = [
        path.read_text(encoding="utf-8-sig", errors="replace")
        for path in [Path(script_file), *core]
    ]
    with contextlib.suppress(SyntaxError):  # it is being edited
        return {"file": Path(script_file).name, "code": fingerprint(*texts)}
    return {}


def recorded_source(folder: Path) -> dict[str, Any]:
    """The digest of the code that last trained in this folder, if config.json still has it."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return {"code": json.loads((folder / "config.json").read_bytes())["code"]}
    return {}


def write_config(folder: Path, args: argparse.Namespace, **facts: Any) -> None:
    versions = {"python": platform.python_version()}
    for name in ("torch", "gymnasium", "ale-py", "numpy", "scipy", "mujoco"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    config = as_json({**vars(args), **facts, "format": FORMAT, "versions": versions}, indent=2)
    write_atomically(folder / "config.json", config.encode() + b"\n")


def lock_folder(folder: Path) -> IO[bytes]:
    """Make the folder and hold it, until the returned file is closed or this process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("ab")
    except OSError as error:
        raise UsageError(f"cannot use {folder}: {error.strerror}. Change --run-dir") from error
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        file.close()
        raise UsageError(
            f"a live run is using {folder}. Stop it, or use another --run-dir"
        ) from None
    except OSError:
        pass  # some cluster file systems have no locks, which is no reason not to train
    return file


def csv_line(cells: list[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(cells)
    return line.getvalue()


class Table:
    """A CSV log with a `step` column. Opening it drops any row that the checkpoint has not seen."""

    def __init__(
        self, path: Path, columns: list[str], step: int, preamble: str = "", rows: float = math.inf
    ) -> None:
        """`rows` is how many the checkpoint has seen, if that is known."""
        self.path, self.columns = path, list(columns)
        self.preamble = preamble.splitlines()
        self.size = 0  # as this last left the file
        self.rows: list[str] = []  # read, and not yet written back
        self.waiting: list[dict[str, float]] = []  # appended, and not yet written
        if not (step and path.exists()):
            return
        try:
            lines = path.read_text(encoding="utf-8-sig").split("\n")
            header = len(self.preamble)
            self.preamble, self.columns = lines[:header], next(csv.reader([lines[header]]))
            *ended, unended = lines[header + 1 :] or [""]
            steps = [self.step_of(line) for line in ended if line]
            self.rows = [line for line in ended if line and self.step_of(line) <= step]
            # A last line with no newline is whole if an editor saved it, and torn if a kill did.
            with contextlib.suppress(ValueError):
                if max(steps, default=0) <= self.step_of(unended) <= step and len(steps) < rows:
                    self.rows.append(unended)
            if not set(columns[:4]) <= set(self.columns):
                raise KeyError
        except (ValueError, LookupError):
            raise UsageError(f"{path} has been edited. Restore it or move it away") from None

    def step_of(self, line: str) -> int:
        return int(dict(zip(self.columns, line.split(","), strict=True))["step"])

    def start(self) -> None:
        self.rewrite(self.columns, self.rows)
        self.rows = []

    def rewrite(self, columns: list[str], rows: list[str]) -> None:
        lines = [*self.preamble, csv_line(columns), *rows, ""]
        write_atomically(self.path, "\n".join(lines).encode())
        self.columns = columns

    def add_columns(self, new: list[str]) -> None:
        """Earlier rows get empty cells."""
        with self.path.open(
            "a+", encoding="utf-8-sig", errors="replace"
        ) as file:  # refused while Excel has it
            file.seek(0)
            rows = file.read().splitlines()[len(self.preamble) + 1 :]
        self.rewrite([*self.columns, *new], [row + "," * len(new) for row in rows if row])

    def line(self, row: dict[str, float]) -> str:
        values = [row.get(name, "") for name in self.columns]
        return ",".join(f"{x:.8g}" if isinstance(x, float) else str(x) for x in values) + "\n"

    def append(self, row: dict[str, float]) -> None:
        """Write a row. A name that is new becomes a column."""
        self.waiting.append(row)
        logged = dict.fromkeys(name for waiting in self.waiting for name in waiting)
        try:
            if not self.path.exists():  # it was moved away: go on in a new one
                self.rewrite(self.columns, [])
            if new := [name for name in logged if name not in self.columns]:
                self.add_columns(new)
            with self.path.open("ab") as file:
                if file.tell() not in (0, self.size) and not self.path.read_bytes().endswith(b"\n"):
                    file.write(b"\n")  # an editor has saved it without one
                file.write("".join(map(self.line, self.waiting)).encode())
                self.size = file.tell()
            self.waiting = []
        except PermissionError:
            pass  # Excel locks a file while it shows it, so the rows wait for the next one
        except OSError as error:
            raise RunError(f"cannot write {self.path}: {error.strerror}") from error


def monitor_preamble(env_id: str) -> str:
    """The first line of the Baselines Monitor format."""
    return f"#{json.dumps({'t_start': time.time(), 'env_id': env_id})}\n"
