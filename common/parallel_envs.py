"""`--parallel-envs`: a batch whose copies each have a process, on Gymnasium's AsyncVectorEnv."""

import argparse
import contextlib
import functools
import math
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.vector.utils import CloudpickleWrapper

from common.actions import find_mask
from common.envs import DiscreteBatch, FlatEnv, MakeEnv
from common.errors import RunError, UsageError
from common.processes import cause_of_death, follow_parent, signals_blocked, wait_for
from common.settings import OFF_ATARI, FlagParser, off_atari
from common.step import numbers_in, seed_for, seed_global_generators

CLOSING_SECONDS = 2  # for the copies to close, once one has failed or is stuck
INTERRUPT = getattr(signal, "SIGUSR1", None)  # gets a copy out of its step. Windows has none


def add_parallel_flag(parser: FlagParser) -> None:
    add, switch = parser.group(OFF_ATARI, off_atari), argparse.BooleanOptionalAction
    add("--parallel-envs", action=switch, default=False, help="a process a copy, for slow ones")


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Gymnasium pickles an error to hand it over, and waits for ever if that fails."""
    try:
        yield
    except UsageError as error:
        raise ValueError(str(error)) from None
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, RunError) else traceback.format_exc()
        raise RuntimeError(cause) from None


class Remote(gym.Env):
    """One copy, in its process. It is made by `open`, so that an error in that is handed over."""

    def __init__(self, make: Callable[[], FlatEnv], size: int, seed: int, is_first: bool) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        self.action_space = gym.spaces.Discrete(1)  # the real actions pass through unread
        self.make, self.seed, self.is_first = make, seed, is_first
        self.flat: Any = None

    def open(self, variables: dict[str, str]) -> None:
        follow_parent()
        if INTERRUPT:
            signal.signal(INTERRUPT, signal.default_int_handler)
        os.environ.clear()  # a fork server has those of the time when it started
        os.environ.update(variables)
        torch.set_num_threads(1)
        seed_global_generators(self.seed)
        with plain_errors():
            self.flat = self.make()
            if self.is_first and self.flat.mask_source is not None:
                find_mask(self.flat.env)  # as in one process, in case it counts its episodes

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None:
            seed_global_generators(seed)
        with plain_errors():
            return self.flat.reset(seed), {}

    def step(self, action: Any) -> Any:
        with plain_errors():
            *result, info = self.flat.step(action)
            return *result, {"numbers": list(numbers_in(info).items())}

    def close(self) -> None:
        try:
            if self.flat:
                self.flat.env.close()
        except RunError as error:  # the parent has stopped listening
            print(f"warning: {error}", file=sys.stderr)


def still_open(pipes: list[Any], seconds: float) -> list[Any]:
    """Throw away what these say until their processes end. Returns those that outlast the wait."""
    deadline, left = time.monotonic() + seconds, []
    for pipe in pipes:
        with contextlib.suppress(EOFError, OSError):
            while pipe.poll(min(max(deadline - time.monotonic(), 0), 1e6)):
                pipe.recv_bytes()
            left.append(pipe)
    return left


class ParallelBatch(DiscreteBatch):
    def __init__(self, args: argparse.Namespace, *rest: Any) -> None:
        self.home, self.seed = os.getcwd(), args.seed  # an environment may change the first
        self.vector: Any = None
        super().__init__(args, *rest)

    def open(self, first: gym.Env) -> None:
        first.close()
        make = functools.partial(lambda flat, make: flat(make()), self.flat_env, self.make_env)
        try:
            CloudpickleWrapper(make).__getstate__()
        except Exception as error:
            raise UsageError(f"make_env cannot be sent to a process: {error}") from error
        size, seeds = self.spaces.flat_size, [seed_for(self.seed, i) for i in range(self.num_envs)]
        copies = [functools.partial(Remote, make, size, x, not i) for i, x in enumerate(seeds)]
        # Many simulators hang after a plain fork. A fork server imports torch once for them all.
        start = "forkserver" if sys.platform == "linux" else "spawn"
        if start == "forkserver":
            multiprocessing.set_forkserver_preload(["torch", "gymnasium"])
            multiprocessing.forkserver.ensure_running()  # with no signal blocked, as it is shared
        self.vector, self.idle = AsyncVectorEnv.__new__(AsyncVectorEnv), False
        try:
            with signals_blocked(), contextlib.chdir(self.home):
                # A daemon could not start a simulator's own processes.
                options = {"context": start, "daemon": False, "shared_memory": False}
                options |= {"autoreset_mode": AutoresetMode.DISABLED}
                self.ask(self.vector.__init__, copies, **options)
            self.ask(self.vector.call, "open", dict(os.environ))
        except BaseException:
            self.close()
            raise

    def ask(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        self.idle = False
        try:
            with warnings.catch_warnings(action="ignore"):  # it would print each error as well
                answer = wait_for(self.name, functools.partial(method, *args, **options))
        except (EOFError, ConnectionError):
            sentinels = {process.sentinel: process for process in self.vector.processes}
            dead = multiprocessing.connection.wait(list(sentinels), CLOSING_SECONDS)
            cause = cause_of_death(sentinels[dead[0]]) if dead else "its pipe closed"
            raise RunError(f"the process of a copy of {self.name} died ({cause})") from None
        except (ValueError, RuntimeError) as error:
            if type(error) not in (ValueError, RuntimeError):
                raise
            raise (UsageError if isinstance(error, ValueError) else RunError)(str(error)) from None
        self.idle = True
        return answer

    def restart(self, seeds: dict[int, int | None]) -> np.ndarray:
        copies = range(self.num_envs)
        chosen = np.isin(copies, list(seeds))
        seed, options = [seeds.get(i) for i in copies], {"reset_mask": chosen}
        observations, _ = self.ask(self.vector.reset, seed=seed, options=options)
        return observations[chosen]

    def send(self, action: np.ndarray) -> None:
        """The copies work on it until `receive`."""
        self.ask(self.vector.step_async, self.spaces.env_actions(action))
        self.idle = False

    def outcome(self) -> tuple[Any, ...]:
        *arrays, infos = self.ask(self.vector.step_wait)
        return *arrays, [dict(numbers) for numbers in infos["numbers"]]

    def close(self) -> None:
        """AsyncVectorEnv's own would wait for ever on a copy that is stuck."""
        vector, self.vector = self.vector, None
        started = zip(
            getattr(vector, "parent_pipes", []), getattr(vector, "processes", []), strict=True
        )
        copies = {pipe: process for pipe, process in started if pipe and process.pid}
        try:
            for pipe in copies:
                with contextlib.suppress(OSError):
                    pipe.send(("close", None))
            patience = math.inf if self.idle else CLOSING_SECONDS
            stuck = wait_for(self.name, lambda: still_open(list(copies), patience))
            for pipe in stuck if INTERRUPT else ():  # it then closes its environment
                with contextlib.suppress(OSError):
                    os.kill(copies[pipe].pid, INTERRUPT)  # type: ignore[arg-type]
            still_open(stuck, CLOSING_SECONDS)
        finally:
            for process in getattr(vector, "processes", []):
                if process.pid:
                    process.join(
                        0 if process in copies.values() else CLOSING_SECONDS
                    )  # one that failed
                    process.kill()
                    process.join()
            if vector is not None:
                vector.closed = True


def discrete_batch(
    args: argparse.Namespace, num_envs: int, make_env: MakeEnv | None, training: bool
) -> DiscreteBatch:
    batch = ParallelBatch if training and args.parallel_envs else DiscreteBatch
    return batch(args, num_envs, make_env, training)
