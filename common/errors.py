"""Errors that are reported in a line, without a traceback."""

import traceback


class UsageError(ValueError):
    """Bad input, found before any work was done."""


class WrongTask(UsageError):
    """The environment is unknown, or of a kind that this algorithm cannot play."""


class RunError(RuntimeError):
    """Something failed while the agent was training or playing."""


class NotFiniteError(RunError):
    """A NaN or an infinity appeared, so the weights in memory are not to be trusted."""


def describe(error: BaseException) -> str:
    """An exception and the place that raised it, on one line."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{place}"
