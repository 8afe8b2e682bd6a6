"""The ways in which a script ends, and the exit code of each."""

import re
import signal
import sys
import sysconfig
import traceback

from tqdm import tqdm

from common.errors import RunError, UsageError

SHORTAGES = {  # a pattern in an error, and what it means
    "Too many open files|too many fds": "out of file descriptors: raise `ulimit -n`, or lower "
    "--processes or --num-envs",
    "shared memory|unable to (write to|resize) file </?torch_": "out of shared memory: enlarge "
    "/dev/shm, as with `docker run --shm-size 1g`",
    "MemoryError|out of memory|can't allocate": "out of memory: lower the batch or network size",
}


class NotFiniteError(RunError):
    """A NaN or an infinity appeared, so the weights in memory are not to be trusted."""


class Terminated(KeyboardInterrupt):
    """Like Ctrl-C, for the other signals that stop a run. Its argument is the signal."""


def say(message: str) -> None:
    """Print to standard error without tearing the progress bar."""
    tqdm.write(message, file=sys.stderr)


def place(frames: traceback.StackSummary) -> str:
    """The innermost line of the user's own code, or failing that the innermost of all."""
    ours = re.sub(r"harness.exits\.py$", "", place.__code__.co_filename)  # common/, or a bundle
    libraries = ours, sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), "<frozen"
    calls = [i for i, frame in enumerate(frames) if frame.filename.startswith(ours)]
    inner = frames[calls[-1] + 1 :] if calls else frames  # what we called, and so not the script
    users = [frame for frame in inner if not frame.filename.startswith(libraries)]
    chosen = users or inner or frames
    return f" ({chosen[-1].filename}, line {chosen[-1].lineno})" if chosen else ""


def describe(error: BaseException) -> str:
    """An exception and the place that raised it, on one line."""
    where = place(traceback.extract_tb(error.__traceback__))
    return f"{type(error).__name__}: {' '.join(str(error).split())}{where}"


def exit_code(error: BaseException) -> int:
    """Explain an expected failure and return its exit code. A bug keeps its traceback."""
    if isinstance(error, SystemExit) and not error.code:  # --help
        return 0
    if isinstance(error, KeyboardInterrupt):
        return 128 + (int(error.args[0]) if isinstance(error, Terminated) else signal.SIGINT)
    for symptom, problem in SHORTAGES.items():
        if re.search(symptom, f"{type(error).__name__} {error}"):
            cause = error if isinstance(error, RunError | UsageError) else describe(error)
            error = RunError(f"{problem}. {cause}")
            break
    if not isinstance(error, UsageError | RunError | OSError):
        raise error
    say(f"error: {error}")
    return 2 if isinstance(error, UsageError) else 1
