"""Errors that are reported in a line, without a traceback."""


class UsageError(ValueError):
    """Bad input, found before any work was done."""


class WrongTask(UsageError):
    """The environment is unknown, or of a kind that this algorithm cannot play."""


class RunError(RuntimeError):
    """Something failed while the agent was training or playing."""
