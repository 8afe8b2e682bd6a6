"""A3C's worker processes: started by spawn, heard from after each rollout, never left behind."""

import contextlib
import math
import multiprocessing
import multiprocessing.connection
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import torch.multiprocessing
from gymnasium.vector.utils import CloudpickleWrapper

from common.errors import RunError, UsageError
from common.harness.exits import describe
from common.harness.run import Run
from common.harness.signals import leave_signals_to_parent, signals_blocked
from common.machine import tune_process
from common.step import Episode, Report, seed_for

GRACE_SECONDS = 3  # for a worker to finish its rollout once the run is interrupted


class Parent:
    """A worker's line to the parent, which alone counts steps and decides when to stop."""

    def __init__(self, pipe: Any, rank: int, seed: int, step: int, make_env: Any) -> None:
        self.pipe, self.rank, self.seed = pipe, rank, seed
        self.step, self.running = step, True
        self.packed = CloudpickleWrapper(make_env)  # unlike pickle, this can carry a lambda

    @property
    def make_env(self) -> Any:
        return self.packed.fn

    def report(self, steps: int, episodes: list[Episode], losses: dict[str, float]) -> None:
        """Hand in a rollout's results. This waits only while the parent saves or evaluates."""
        self.pipe.send(Report(steps, episodes, losses))
        self.step, self.running = self.pipe.recv()


def report_to(parent: Parent, reports: Iterator[Report], step: torch.Tensor) -> None:
    """Hand in reports until told to stop, and keep `step` at the count over all workers."""
    while parent.running:
        parent.report(*next(reports))
        step.fill_(parent.step)


def die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def run_worker(work: Callable[..., None], parent: Parent, specs: Any, *shared: Any) -> None:
    leave_signals_to_parent()
    threading.Thread(target=die_with_parent, daemon=True).start()
    tune_process(threads=1)
    torch.manual_seed(parent.seed)  # an environment may draw from it as it is made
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


class Workers(contextlib.AbstractContextManager["Workers"]):
    """Runs `work(parent, *shared)` in each process. Iterating gives their reports as they come."""

    def __init__(self, run: Run, work: Callable[..., None], make_env: Any, *shared: Any) -> None:
        self.run = run
        self.processes: dict[Any, Any] = {}  # by the pipe that each reports on
        context = torch.multiprocessing.get_context("spawn")  # ALE and OpenMP hang after a fork
        # An id that a notebook registered would be unknown in a fresh process.
        known = {name: spec for name, spec in gym.registry.items() if name == run.args.env}
        specs = CloudpickleWrapper(known)  # type: ignore[arg-type]
        try:
            with signals_blocked():
                for rank in range(run.args.processes):
                    ours, theirs = context.Pipe()
                    parent = Parent(theirs, rank, seed_for(run.seed, rank), run.step, make_env)
                    arguments = (work, parent, specs, *shared)
                    process = context.Process(
                        target=run_worker, args=arguments, name=f"worker {rank}"
                    )
                    process.start()
                    self.processes[ours] = process
                    theirs.close()
        except BaseException:
            self.__exit__()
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
        try:
            message: Report | RunError = pipe.recv()
        except (EOFError, OSError):
            process = self.processes[pipe]
            process.join(1)
            code = process.exitcode or 0
            cause = f"killed by signal {-code}" if code < 0 else f"exit code {code}"
            raise RunError(f"{process.name} died ({cause})") from None
        if isinstance(message, RunError):
            raise message
        return message

    def __exit__(self, *_: object) -> None:
        for pipe, process in self.processes.items():
            process.kill()
            process.join()
            pipe.close()
