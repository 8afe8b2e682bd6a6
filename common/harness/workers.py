"""A3C's worker processes: started by spawn, heard from after each rollout, never left behind."""

import contextlib
import math
import multiprocessing
import multiprocessing.connection
import os
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import torch.multiprocessing
from gymnasium.vector.utils import CloudpickleWrapper

from common.errors import RunError, UsageError
from common.harness.advice import users_imports
from common.harness.exits import describe, say
from common.harness.run import Run
from common.harness.signals import leave_signals_to_parent, signals_blocked
from common.harness.task import seed_global_generators
from common.harness.watchdog import SILENCE_SECONDS
from common.ids import atari_game
from common.machine import tune_process
from common.step import Episode, Report, seed_for

GRACE_SECONDS = 3  # for a worker to finish its rollout once the run is interrupted
LAST_ROLLOUT_SECONDS = 10  # likewise once it is complete, or thrice the slowest rollout if longer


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
    try:
        # Importing the environment's module may register an id that came with `specs`.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        gym.registry.update(specs.fn)
        seed_global_generators(parent.seed)
        work(parent, *shared)
    except (Exception, SystemExit) as error:
        cause = error if isinstance(error, UsageError) else describe(error)
        known = isinstance(error, RunError)
        with contextlib.suppress(OSError):  # the parent may be gone
            parent.pipe.send(error if known else RunError(f"worker {parent.rank}: {cause}"))


class Registered:
    """The ids that this process knows, which a fresh one may not. Any that cannot go is left."""

    def __init__(self, env_id: str) -> None:
        self.packed, self.names_module = {}, ":" in env_id
        for name, spec in gym.registry.items():
            if "ale_py" not in str(spec.entry_point):
                with contextlib.suppress(Exception):
                    self.packed[name] = CloudpickleWrapper(spec).__getstate__()  # type: ignore[arg-type]

    @property
    def fn(self) -> dict[str, Any]:
        specs = {}
        with users_imports() if self.names_module else contextlib.nullcontext():
            for name, data in self.packed.items():
                with contextlib.suppress(Exception):
                    specs[name] = pickle.loads(data)  # which imports the module of its class
        return specs


def check_workers(run: Run, make_env: Any) -> None:
    """Find out here, before there is a folder, what the workers could not do."""
    check_portable(make_env)
    if run.args.num_envs > 1 and not atari_game(run.args.env):
        run.make_env().close()  # a second one, beside the one that is open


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
        specs = Registered(run.args.env)
        try:
            with signals_blocked(), contextlib.chdir(run.home):  # they start where the user did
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
        asked = dict.fromkeys(self.processes, time.monotonic())  # when each busy worker last heard
        patience = dict.fromkeys(self.processes, float(SILENCE_SECONDS))
        slowest, deadline = 0.0, math.inf
        while asked:
            ready: list[Any] = multiprocessing.connection.wait(list(asked), timeout=0.2)
            now = time.monotonic()
            if not ready and now > deadline:
                break
            for pipe in [pipe for pipe in asked if pipe not in ready]:
                if now - asked[pipe] > max(patience[pipe], 3 * slowest):
                    self.warn(pipe, now - asked[pipe], "It may only be slow, so it is left running")
                    patience[pipe] *= 4
            for pipe in ready:
                slowest = max(slowest, now - asked[pipe])
                yield self.receive(pipe)
                running, asked[pipe] = self.run.running, time.monotonic()
                with contextlib.suppress(OSError):  # a dead worker shows at the next receive
                    pipe.send((self.run.step, running))
                if not running:
                    del asked[pipe]
            if self.run.interrupted:
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            elif self.run.complete:
                deadline = min(deadline, time.monotonic() + max(LAST_ROLLOUT_SECONDS, 3 * slowest))
        for pipe, process in self.processes.items():
            if pipe in asked:
                self.warn(pipe, time.monotonic() - asked[pipe], "The run ends without it")
            else:
                process.join(1)  # time to close its environments

    def warn(self, pipe: Any, seconds: float, outcome: str) -> None:
        say(f"warning: {self.processes[pipe].name} has not answered for {seconds:.0f} s. {outcome}")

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
