"""Child processes, for A3C's workers and for --parallel-envs. None outlives its parent."""

import argparse
import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator
from typing import Any

import gymnasium as gym
import torch.multiprocessing
from gymnasium.vector.utils import CloudpickleWrapper

from common.signals import STOP_SIGNALS
from common.utils import RunError, UsageError, seed_everything, seed_for, use_threads

CLOSING_SECONDS = 5  # for a child to close its environments, before it is killed


class Child:
    """Runs `job(pipe, function, *args)` in a process. `function` may be a lambda."""

    def __init__(
        self, env_id: str, job: Callable[..., None], function: Any, *args: Any, fork: bool = False
    ) -> None:
        # Simulators hang after a plain fork. A fork server imports torch once for all children.
        method = "forkserver" if fork and sys.platform == "linux" else "spawn"
        context: Any = torch.multiprocessing.get_context(method)
        context.set_forkserver_preload(["torch", "gymnasium"])
        (self.pipe, theirs), (their_bell, self.bell) = context.Pipe(), context.Pipe(duplex=False)
        spec = gym.registry.get(env_id)  # which the user's program may have registered
        carried = CloudpickleWrapper((spec, dict(os.environ), function))  # type: ignore[arg-type]
        arguments = theirs, their_bell, job, carried, *args
        self.process = context.Process(target=child_main, args=arguments)
        with contextlib.ExitStack() as stack:
            if sys.platform != "win32":  # it inherits the mask, so Ctrl-C cannot hit its imports
                multiprocessing.resource_tracker.ensure_running()
                before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
                stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
            self.process.start()
        theirs.close()

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # a dead child shows at the next `receive`
            self.pipe.send(message)

    def receive(self) -> Any:
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(1)
            raise RunError(f"a worker died, with exit code {self.process.exitcode}") from None
        if isinstance(message, Exception):
            raise message
        return message

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self.bell.send("stop")

    def close(self) -> None:
        self.stop()
        self.process.join(CLOSING_SECONDS + 1)
        self.process.kill()
        self.process.join()


def child_main(pipe: Any, bell: Any, job: Callable[..., None], carried: Any, *args: Any) -> None:
    ending, parent = threading.Event(), multiprocessing.parent_process()

    def end_when_told_or_orphaned() -> None:
        multiprocessing.connection.wait([bell, parent.sentinel])  # type: ignore[union-attr]
        ending.set()
        if os.name == "posix":  # this breaks into a slow step, and `job` closes its environments
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        else:
            signal.raise_signal(signal.SIGTERM)
        time.sleep(CLOSING_SECONDS)
        os._exit(1)

    def handle(*_: object) -> None:  # a signal to the whole process group is the parent's to act on
        if ending.is_set() and not sys.exception():  # or it is closing already
            sys.exit()

    for number in STOP_SIGNALS:
        signal.signal(number, handle)
    threading.Thread(target=end_when_told_or_orphaned, daemon=True).start()
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    use_threads(1)
    spec, variables, function = carried.fn
    os.environ.update(variables)  # a fork server has those that it started with
    if spec:
        gym.registry[spec.id] = spec
    try:
        job(pipe, function, *args)
    except Exception as error:
        known = isinstance(error, UsageError | RunError)
        with contextlib.suppress(OSError):  # the parent has closed the pipe, which ends a job
            pipe.send(error if known else RunError(f"in a worker:\n{traceback.format_exc()}"))


def serve(pipe: Any, make: Callable[[], Any]) -> None:
    """A copy of an environment: call its methods as the parent asks."""
    with contextlib.closing(make()) as env:
        while True:
            method, *arguments = pipe.recv()
            pipe.send(getattr(env, method)(*arguments))


def work(pipe: Any, make_envs: Any, learn: Any, args: Any, agent: Any, seed: int) -> None:
    """An A3C worker: report each rollout, and hear back the count of steps over all workers."""
    seed_everything(seed)
    with contextlib.closing(make_envs()) as envs:
        step = torch.tensor(pipe.recv())
        for report in learn(args, envs, agent, seed, step):
            pipe.send(report)
            step.fill_(pipe.recv())  # it waits here while the parent saves or evaluates


def learn_in_workers(
    learn: Any, args: argparse.Namespace, make_envs: Any, agent: Any, seed: int, step: int
) -> Generator[Any, None, None]:
    """Run `learn` in each of --processes, on one shared agent, and yield reports as they come."""
    workers = {}
    try:
        for rank in range(args.processes):
            own = agent._replace(optimizer=agent.optimizer.for_worker(rank))
            worker = Child(args.env, work, make_envs, learn, args, own, seed_for(seed, rank))
            workers[worker.pipe] = worker
            worker.send(step)
        while True:
            for pipe in multiprocessing.connection.wait(list(workers)):
                report = workers[pipe].receive()
                step += report.steps
                yield report
                workers[pipe].send(step)
    finally:
        for worker in workers.values():
            worker.stop()  # first, so that all wind down together
        for worker in workers.values():
            worker.close()
