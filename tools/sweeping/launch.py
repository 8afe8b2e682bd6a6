"""Runs a script as `python SCRIPT FLAGS` does, until the sweep lets go of a lock or is killed.

It then gets a SIGTERM from within, on which it saves and stops. That works on Windows too.
"""

import runpy
import signal
import sys
import threading
from pathlib import Path

import filelock


def stop_once_free(lock: str) -> None:
    with filelock.FileLock(lock).acquire(poll_interval=0.2):
        signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    _, lock, *sys.argv = sys.argv
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    threading.Thread(target=stop_once_free, args=[lock], daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")
