"""Runs a script as a real process in a group of its own, so that it can be sent real signals.

Each is forked from a server that has imported torch already, which saves seconds a launch.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import helpers
import pytest

CONTEXT = multiprocessing.get_context("forkserver")


def child(script, argv, log, folder, file_limit, workers):
    import resource

    from conftest import start_workers_by, use_emulator
    from fake_atari import Catch

    os.setsid()
    os.chdir(folder)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the server may have started with some blocked
    use_emulator(pytest.MonkeyPatch(), Catch)
    start_workers_by(pytest.MonkeyPatch(), workers)
    if file_limit:  # once the run has started, writes past this size fail as on a full disk
        from common.run import Run

        def record(run, *args, real=Run.record, **options):
            if run.step >= 48:
                resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
            real(run, *args, **options)

        Run.record = record
    sys.exit(helpers.main(script, *argv))


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


class Launched:
    """A3C's workers are forked, which saves seconds, unless `workers` says "spawn"."""

    def __init__(self, script, *argv, file_limit=None, workers="fork"):
        self.log = Path("stderr.txt").resolve()
        self.log.write_text("")
        arguments = script, argv, self.log, Path.cwd(), file_limit, workers
        self.process = CONTEXT.Process(target=child, args=arguments)
        self.process.start()
        self.pid = self.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        wait_for(lambda: not self.has_open_files())  # a forked worker holds the folder's lock

    def has_open_files(self):
        """Whether any in its group has. A dying process loses its command line before its files."""
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.getpgid(int(folder.name)) == self.pid:
                    state = (folder / "stat").read_text().rpartition(") ")[2][0]
                    if state != "Z" or len(os.listdir(folder / "task")) > 1:
                        return True
        return False

    def until(self, condition):
        wait_for(lambda: condition() or not self.process.is_alive())
        assert self.process.is_alive(), self.stderr()

    def exit_code(self, seconds=120):
        self.process.join(seconds)
        return self.process.exitcode

    def stderr(self):
        return self.log.read_text()

    def workers(self):
        """The other living processes in its group, save multiprocessing's own helper."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                command = (folder / "cmdline").read_bytes()  # a zombie has none
                in_group = os.getpgid(int(folder.name)) == self.pid != int(folder.name)
                if in_group and command and b"resource_tracker" not in command:
                    found.append(int(folder.name))
        return found
