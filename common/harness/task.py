"""Makes the user's environments, and looks after them for the length of a `with` block."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, Protocol, Self, TypeVar

import gymnasium as gym

from common.envs import MakeEnv
from common.errors import UsageError, WrongTask
from common.harness.advice import PORT_TO_GYMNASIUM, make_by_id, refuse_actions
from common.harness.contract import Checked
from common.harness.exits import describe, say
from common.harness.registry import Registered
from common.harness.watchdog import watched, watching_for_silence
from common.settings import on_atari
from common.spaces import flattenable

SLOW_STEP = 3e-4  # seconds. A quicker step gains nothing from a process of its own
SECONDS_TO_JUDGE = 3


class Closable(Protocol):
    def close(self) -> None: ...


Owned = TypeVar("Owned", bound=Closable)


def only_one_flags(args: argparse.Namespace) -> str:
    """The flags under which this script has one environment open at a time."""
    counts = [f"--{name.replace('_', '-')} 1" for name in ("num_envs", "processes") if name in args]
    return " ".join(["--eval-every 0", *counts])


def unchecked_maker(args: argparse.Namespace, make_env: MakeEnv | None, **more: Any) -> MakeEnv:
    """What makes one environment: the user's `make_env`, or else the flags."""
    if make_env and args.env_kwargs:
        raise UsageError("--env-kwargs cannot reach make_env. Pass those arguments in make_env")
    options = dict(args.env_kwargs or {})
    options.pop("render_mode", None)  # that is for --video and --render to choose
    if args.max_episode_steps:
        options["max_episode_steps"] = args.max_episode_steps

    def make() -> gym.Env:
        env = make_env() if make_env else make_by_id(args.env, **options | more)
        if isinstance(env, getattr(sys.modules.get("gym"), "Env", ())):
            raise UsageError(f"{args.env} is built on the old gym package. {PORT_TO_GYMNASIUM}")
        if not isinstance(env, gym.Env):
            raise UsageError(f"make_env must return one gymnasium.Env, not {type(env).__name__}")
        for name in "observation_space", "action_space":
            if not isinstance(getattr(env, name, None), gym.Space):
                raise UsageError(f"{args.env} must set {name} to a space from gymnasium.spaces")
        if flattenable(env.observation_space) is None:
            raise UsageError(f"{args.env} has observations of no fixed size. Wrap it to give a Box")
        return env

    return make


class CheckedMaker:
    """Makes environments that are checked, and sees that each is a new one."""

    def __init__(
        self, args: argparse.Namespace, make_env: MakeEnv | None = None, **more: Any
    ) -> None:
        self.args, self.make = args, unchecked_maker(args, make_env, **more)
        self.made: list[Checked] = []
        self.others_exist = False  # set in a worker, which cannot see the other processes' copies
        self.make_env, self.noted = make_env, False
        self.began: tuple[float, float] | None = None  # the time, and the time spent waiting

    def __reduce__(self) -> tuple[Any, ...]:
        return maker_in_a_child, (self.args, self.make_env, Registered(self.args.env))

    def note_if_slow(self) -> None:
        """Say once what would help, if most of the time goes to the environments."""
        now = time.monotonic()
        if self.noted or (self.began and now < self.began[0] + SECONDS_TO_JUDGE):
            return
        waited, steps = sum(env.seconds for env in self.made), sum(env.steps for env in self.made)
        before, self.began = self.began, (now, waited)
        share = (waited - before[1]) / (now - before[0]) if before else 0
        if share <= 0.5 or waited < SLOW_STEP * steps:
            return
        note, self.noted = f"note: {share:.0%} of the time goes to the environment.", True
        if "processes" in self.args:
            say(f"{note} More --processes, each with fewer --num-envs, step its copies at once")
        elif not vars(self.args).get("parallel_envs", True) and self.args.num_envs > 1:
            say(f"{note} --parallel-envs steps its copies at once")

    def __call__(self) -> gym.Env:
        still_open = [env.unwrapped for env in self.made if not env.closed]
        only_one = f"If there can be only one, pass {only_one_flags(self.args)}"
        try:
            env = watched(self.args.env, self.make)
        except Exception as error:
            if not (still_open or self.others_exist):
                raise  # what a user's own make_env raises is theirs to catch
            cause = error if isinstance(error, UsageError) else f"make_env raised {describe(error)}"
            raise UsageError(f"{cause}. This run needs several. {only_one}") from error
        if any(env.unwrapped is other for other in still_open):
            raise UsageError(
                f"{self.args.env} gave the same instance twice: make a new one. {only_one}"
            )
        self.made.append(Checked(env, self.args.env))
        return self.made[-1]


def maker_in_a_child(args: argparse.Namespace, make_env: Any, specs: Registered) -> CheckedMaker:
    specs.register()
    maker = CheckedMaker(args, make_env)
    maker.others_exist = args.num_envs > 1 or args.eval_every > 0
    return maker


@contextlib.contextmanager
def advice_on_wrong_task(env_id: str, make_env: MakeEnv) -> Iterator[None]:
    """The core says only that a task will not do. This says why, and what would."""
    try:
        yield
    except WrongTask:
        with make_env() as env:  # an unknown id fails here, with the nearest valid one
            raise refuse_actions(env_id, env.action_space) from None


class Task(contextlib.ExitStack):
    """A `with` block in which environments are made. They are closed as it ends."""

    def __init__(self, args: argparse.Namespace, make_env: Any = None) -> None:
        super().__init__()
        self.args, self.maker = args, CheckedMaker(args, make_env)
        self.make_env = None if on_atari(args) else self.maker  # Atari has its emulator
        self.home = os.getcwd()  # an environment may change it
        self.explained = False  # whether the user has been told what an interruption left

    def __enter__(self) -> Self:
        self.push(self.say_if_interrupted)
        self.callback(self.go_home)
        self.enter_context(watching_for_silence(self.on_silence))
        self.enter_context(advice_on_wrong_task(self.args.env, self.maker))
        return self

    def go_home(self) -> None:
        with contextlib.suppress(OSError):
            os.chdir(self.home)

    def say_if_interrupted(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, KeyboardInterrupt) and not self.explained:
            say("interrupted. Nothing was written")

    def on_silence(self, problem: str) -> None:
        """Called from another thread while an environment is not answering."""

    def own(self, envs: Owned) -> Owned:
        self.callback(envs.close)
        return envs
