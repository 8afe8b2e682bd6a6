"""A3C's workers within a run: they leave signals to the parent, and none is left behind."""

import argparse
import contextlib
import functools
import math
import multiprocessing
import multiprocessing.connection
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import CloudpickleWrapper

from common.errors import RunError, UsageError, describe
from common.harness.run import Run
from common.harness.signals import leave_signals_to_parent, signals_blocked
from common.harness.task import env_maker
from common.step import Report
from common.workers import Parent, WorkerPool

GRACE_SECONDS = 3  # for a worker to finish its rollout once the run is interrupted


def die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def run_worker(work: Callable[..., None], parent: Parent, specs: Any, *shared: Any) -> None:
    leave_signals_to_parent()
    threading.Thread(target=die_with_parent, daemon=True).start()
    gym.registry.update(specs.fn)
    try:
        work(parent, *shared)
    except Exception as error:
        known = isinstance(error, RunError)
        with contextlib.suppress(OSError):  # the parent may be gone
            parent.pipe.send(
                error if known else RunError(f"worker {parent.rank}: {describe(error)}")
            )


def check_portable(make_env: Any) -> None:
    try:
        CloudpickleWrapper(make_env).__getstate__()
    except Exception as error:
        raise UsageError(
            f"make_env cannot be sent to a worker process. {describe(error)}"
        ) from error


class Workers(WorkerPool, contextlib.AbstractContextManager["Workers"]):
    """A pool that goes on while `run` does, and then takes each worker's last report."""

    def __init__(self, run: Run, work: Callable[..., None], make_env: Any, *shared: Any) -> None:
        super().__init__()
        self.run, self.step = run, run.step
        # An id that a notebook registered would be unknown in a fresh process.
        known = {name: spec for name, spec in gym.registry.items() if name == run.args.env}
        specs = CloudpickleWrapper(known)  # type: ignore[arg-type]
        guarded = functools.partial(run_worker, work)
        try:
            with signals_blocked():
                self.start(run.args.processes, run.seed, guarded, make_env, specs, *shared)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[Report]:
        busy, deadline = list(self.processes), math.inf
        while busy and time.monotonic() < deadline:
            ready: list[Any] = multiprocessing.connection.wait(busy, timeout=0.2)
            for pipe in ready:
                yield self.receive(pipe)
                running = self.run.running
                with contextlib.suppress(OSError):  # a dead worker shows at the next receive
                    pipe.send((self.run.step, running))
                if not running:
                    busy.remove(pipe)
            if self.run.interrupted:
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        for pipe, process in self.processes.items():
            if pipe not in busy:
                process.join(1)  # time to close its environments

    def receive(self, pipe: Any) -> Report:
        message: Report | RunError = super().receive(pipe)
        if isinstance(message, RunError):
            raise message
        return message

    def __exit__(self, *_: object) -> None:
        self.close()


def work_on_checked_envs(
    work: Callable[..., None], args: argparse.Namespace, parent: Parent, *shared: Any
) -> None:
    parent.packed.fn = env_maker(args, parent.make_env)
    work(parent, *shared)


def start_workers(run: Run, work: Callable[..., None], make_env: Any, *shared: Any) -> Workers:
    """Run `work(parent, *shared)` in each of `--processes` workers, until `run` is left."""
    checked = functools.partial(work_on_checked_envs, work, run.args)
    return run.enter_context(Workers(run, checked, make_env, *shared))
