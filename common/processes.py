"""Child processes that leave signals to their parent, and do not outlive it."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from typing import Any

STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Processes started within this inherit blocked signals, so Ctrl-C cannot hit their imports."""
    with contextlib.ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):
            resource_tracker.ensure_running()  # starting it later would unblock them
            before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def follow_parent() -> None:
    """For a child. A signal to the whole process group is the parent's to act on."""

    def die_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def cause_of_death(process: Any) -> str:
    process.join(1)
    code = process.exitcode or 0
    return f"killed by signal {-code}" if code < 0 else f"exit code {code}"


def wait_for(name: str, answer: Callable[[], Any]) -> Any:
    """Marks the stack, for a watchdog, while the environment `name` works in another process."""
    return answer()
