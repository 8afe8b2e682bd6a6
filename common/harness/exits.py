"""The ways in which a script ends, and the exit code of each."""

import argparse
import re
import signal
import sys
import traceback
from collections.abc import Callable, Sequence

from tqdm import tqdm

from common.errors import RunError, UsageError


class NotFiniteError(RunError):
    """A NaN or an infinity appeared, so the weights in memory are not to be trusted."""


class Terminated(KeyboardInterrupt):
    """Like Ctrl-C, for the other signals that stop a run. Its argument is the signal."""


def say(message: str) -> None:
    """Print to standard error without tearing the progress bar."""
    tqdm.write(message, file=sys.stderr)


def describe(error: BaseException) -> str:
    """An exception and the place that raised it, on one line."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{place}"


def exit_code(error: BaseException) -> int:
    """Explain an expected failure and return its exit code. A bug keeps its traceback."""
    if isinstance(error, SystemExit) and not error.code:  # --help
        return 0
    if isinstance(error, KeyboardInterrupt):
        return 128 + (int(error.args[0]) if isinstance(error, Terminated) else signal.SIGINT)
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate", str(error)):
        error = RunError(f"out of memory: lower the batch or network size. {describe(error)}")
    if not isinstance(error, UsageError | RunError | OSError):
        raise error
    say(f"error: {error}")
    return 2 if isinstance(error, UsageError) else 1


def run_command(
    argv: Sequence[str] | None,
    parse_args: Callable[[Sequence[str] | None], argparse.Namespace],
    train: Callable[[argparse.Namespace], object],
    play: Callable[[argparse.Namespace], object],
) -> int:
    """Train or play, as the command line says, and return the exit code."""
    try:
        args = parse_args(argv)
        if args.eval:
            play(args)
        else:
            train(args)
    except BaseException as error:
        return exit_code(error)
    return 0
