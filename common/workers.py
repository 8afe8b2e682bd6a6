"""A3C's worker processes, which report to the parent after each rollout."""

import contextlib
import multiprocessing.connection
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch.multiprocessing
from gymnasium.vector.utils import CloudpickleWrapper

from common.errors import RunError
from common.machine import tune_process
from common.step import Episode, Report, seed_for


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
        """Hand in a rollout's results, and hear the step over all workers and whether to go on."""
        self.pipe.send(Report(steps, episodes, losses))
        self.step, self.running = self.pipe.recv()


def report_to(parent: Parent, learning: Generator[Report, int | None, None]) -> None:
    """Pass each report of `learn` to the parent, and send the parent's step back into `learn`."""
    parent.report(*next(learning))
    while parent.running:
        parent.report(*learning.send(parent.step))


def serve(work: Callable[..., None], parent: Parent, *shared: Any) -> None:
    tune_process(threads=1)
    with contextlib.suppress(KeyboardInterrupt, EOFError, ConnectionError):  # the parent is ending
        work(parent, *shared)


class WorkerPool:
    """Processes that each run `work(parent, *shared)`. Iterate for their reports as they come."""

    def __init__(self) -> None:
        self.step = 0
        self.processes: dict[Any, Any] = {}  # by the pipe that each reports on

    def start(self, processes: int, seed: int, work: Any, make_env: Any, *shared: Any) -> None:
        context = torch.multiprocessing.get_context("spawn")  # ALE and OpenMP hang after a fork
        for rank in range(processes):
            ours, theirs = context.Pipe()
            arguments = work, Parent(theirs, rank, seed_for(seed, rank), self.step, make_env)
            process = context.Process(target=serve, args=arguments + shared, name=f"worker {rank}")
            process.start()
            self.processes[ours] = process
            theirs.close()

    def __iter__(self) -> Iterator[Report]:
        while True:
            ready: list[Any] = multiprocessing.connection.wait(list(self.processes))
            for pipe in ready:
                report = self.receive(pipe)
                self.step += report.steps
                yield report
                pipe.send((self.step, True))

    def receive(self, pipe: Any) -> Any:
        try:
            return pipe.recv()
        except (EOFError, OSError):
            process = self.processes[pipe]
            process.join(1)
            code = process.exitcode or 0
            cause = f"killed by signal {-code}" if code < 0 else f"exit code {code}"
            raise RunError(f"{process.name} died ({cause})") from None

    def close(self) -> None:
        for pipe, process in self.processes.items():
            process.kill()
            process.join()
            pipe.close()
