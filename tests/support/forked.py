"""`python FILE ...` in a process that has imported torch already, and nothing of this project."""

import importlib
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch.multiprocessing

ROOT = Path(__file__).resolve().parents[2]
METHOD = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"


class Finished(NamedTuple):
    code: int
    out: str
    err: str


def is_ours(folder):
    return Path(folder) == ROOT or Path(folder).is_relative_to(ROOT / "tests")


def child(file, argv, path, logs, emulator):
    for number, name in enumerate(["out", "err"], 1):
        os.dup2(os.open(Path(logs, name), os.O_WRONLY | os.O_CREAT), number)
    if METHOD == "forkserver":  # the server may have started with some signals blocked
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
    assert "common" not in sys.modules
    libraries = [folder for folder in sys.path if not is_ours(folder)]
    sys.path[:] = [str(Path(file).resolve().parent), *map(str, path), *filter(None, libraries)]
    context = multiprocessing.get_context("fork" if METHOD == "forkserver" else "spawn")
    torch.multiprocessing.get_context = lambda _: context  # for A3C's workers
    if emulator:
        importlib.import_module("ale_py.vector_env").AtariVectorEnv = emulator
    sys.argv = [str(file), *map(str, argv)]
    runpy.run_path(str(Path(file).resolve()), run_name="__main__")


def python(file, *argv, path=(), code=0, emulator=None):
    """`path` is PYTHONPATH. The process must end with exit code `code`."""
    with tempfile.TemporaryDirectory() as logs:
        context = multiprocessing.get_context(METHOD)
        process = context.Process(target=child, args=(file, argv, path, logs, emulator))
        process.start()
        process.join()
        done = Finished(process.exitcode, *(Path(logs, n).read_text() for n in ("out", "err")))
    assert done.code == code, done.out + done.err
    return done
