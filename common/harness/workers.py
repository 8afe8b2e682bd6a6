"""A3C's worker processes: started by spawn, heard from after each rollout, never left behind."""

import contextlib
import math
import multiprocessing
import multiprocessing.connection
import time
from collections.abc import Iterator
from typing import Any

import torch.multiprocessing
from gymnasium.vector.utils import CloudpickleWrapper

from common.errors import RunError, UsageError
from common.harness.exits import describe, say
from common.harness.memory import check_fits
from common.harness.registry import Registered
from common.harness.run import Run
from common.harness.task import CheckedMaker
from common.harness.watchdog import SILENCE_SECONDS
from common.machine import tune_process
from common.processes import cause_of_death, follow_parent, signals_blocked
from common.settings import on_atari
from common.step import Report, seed_for, seed_global_generators

WORKER_BYTES = 200e6  # less than any worker takes
GRACE_SECONDS = 3  # for a worker to finish its rollout once the run is interrupted
LAST_ROLLOUT_SECONDS = 10  # likewise once it is complete, or thrice the slowest rollout if longer


class Worker:
    """What one process runs. The parent alone counts steps and decides when to stop."""

    def __init__(self, run: Run, rank: int, pipe: Any, make_env: Any) -> None:
        self.args, self.rank, self.pipe = run.args, rank, pipe
        self.seed, self.step = seed_for(run.seed, rank), run.schedule_step
        self.make_env = CloudpickleWrapper(make_env)  # unlike pickle, this can carry a lambda

    def work(self, build_envs: Any, learn: Any, agent: Any) -> None:
        maker = CheckedMaker(self.args, self.make_env.fn)
        maker.others_exist = self.args.processes > 1 or self.args.eval_every > 0
        agent = agent._replace(optimizer=agent.optimizer.for_worker(self.rank))
        envs = build_envs(self.args, None if on_atari(self.args) else maker)
        with contextlib.closing(envs):
            step = torch.tensor(self.step)  # kept at the count over all workers
            for report in learn(self.args, envs, agent, self.seed, step):
                if self.rank == 0:
                    maker.note_if_slow()
                self.pipe.send(report)
                total, running = self.pipe.recv()  # it waits while the parent saves or evaluates
                step.fill_(total)
                if not running:
                    return

    def main(self, specs: Registered, *job: Any) -> None:
        follow_parent()
        tune_process(threads=1)
        try:
            specs.register()
            seed_global_generators(self.seed)
            self.work(*job)
        except (Exception, SystemExit) as error:
            cause = error if isinstance(error, UsageError) else describe(error)
            known = isinstance(error, RunError)
            with contextlib.suppress(OSError):  # the parent may be gone
                self.pipe.send(error if known else RunError(f"worker {self.rank}: {cause}"))


def check_workers(run: Run, make_env: Any) -> None:
    """Find out here, before there is a folder, what the workers could not do."""
    check_fits(f"--processes {run.args.processes}", run.args.processes * WORKER_BYTES)
    try:
        CloudpickleWrapper(make_env).__getstate__()
    except Exception as error:
        raise UsageError(f"make_env cannot be sent to a worker. {describe(error)}") from error
    if run.args.num_envs > 1 and run.make_env:
        run.make_env().close()  # a second one, beside the one that is open


def with_news(pipes: list[Any]) -> list[Any]:
    """Those that have a message, after a short wait. Windows waits on at most 63 at once."""
    batches = [pipes[i : i + 60] for i in range(0, len(pipes), 60)]
    timeout = 0.2 if len(batches) == 1 else 0.001
    return [pipe for some in batches for pipe in multiprocessing.connection.wait(some, timeout)]


class Workers(contextlib.AbstractContextManager["Workers"]):
    """Runs `learn` in each process, on one agent. Iterating gives their reports as they come."""

    def __init__(self, run: Run, build_envs: Any, learn: Any, agent: Any, make_env: Any) -> None:
        self.run = run
        self.processes: dict[Any, Any] = {}  # by the pipe that each reports on
        context = torch.multiprocessing.get_context("spawn")  # ALE and OpenMP hang after a fork
        specs = Registered(run.args.env)
        try:
            with signals_blocked(), contextlib.chdir(run.home):  # they start where the user did
                for rank in range(run.args.processes):
                    ours, theirs = context.Pipe()
                    worker, job = (
                        Worker(run, rank, theirs, make_env),
                        (specs, build_envs, learn, agent),
                    )
                    process = context.Process(target=worker.main, args=job, name=f"worker {rank}")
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
            ready, now = with_news(list(asked)), time.monotonic()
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
                    pipe.send((self.run.schedule_step, running))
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
            raise RunError(f"{process.name} died ({cause_of_death(process)})") from None
        if isinstance(message, RunError):
            raise message
        return message

    def __exit__(self, *_: object) -> None:
        for pipe, process in self.processes.items():
            process.kill()
            process.join()
            pipe.close()
