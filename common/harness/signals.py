"""Ctrl-C, SIGTERM and a closed terminal set a flag, so a run ends between updates and saves."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from common.harness.exits import Terminated
from common.processes import STOP_SIGNALS

IN_A_SWEEP = "RL_SCRIPTS_IN_A_SWEEP"
PATIENCE_SECONDS = 6  # after this, the loop is taken to be stuck in the environment


@contextlib.contextmanager
def stop_signals_call(handler: Callable[[int, object], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    before = signal.signal(number, handler)
                    stack.callback(signal.signal, number, before or signal.SIG_DFL)
        yield


def stop_signals_raise() -> contextlib.AbstractContextManager[None]:
    """SIGTERM and the like unwind the stack, as Ctrl-C does."""

    def unwind(number: int, _frame: object) -> None:
        raise Terminated(number)

    return stop_signals_call(unwind)


class StopFlag:
    def __init__(self) -> None:
        self.signal = 0
        self.armed = self.overdue = False
        self.error: BaseException | None = None  # to raise in place of the signal's own
        self.timer = threading.Timer(PATIENCE_SECONDS, self.insist)

    def handle(self, number: int, _frame: object) -> None:
        if self.armed and self.overdue:
            self.raise_it()
        if not self.signal:
            self.signal = number
            self.timer.start()

    def handle_at_once(self, number: int, _frame: object) -> None:
        self.signal = number
        self.raise_it()

    def insist(self) -> None:
        self.overdue = True
        if hasattr(signal, "pthread_kill"):  # elsewhere it takes a second Ctrl-C
            signal.pthread_kill(threading.main_thread().ident or 0, self.signal)

    def break_in(self, error: BaseException) -> None:
        """From another thread: raise `error` in a main thread that is stuck."""
        handler = self.handle if self.armed else self.handle_at_once
        if not self.signal and signal.getsignal(signal.SIGTERM) == handler:
            self.error, self.signal = error, signal.SIGTERM
            self.insist()

    def raise_it(self) -> None:
        if self.error:
            raise self.error
        raise KeyboardInterrupt if self.signal == signal.SIGINT else Terminated(self.signal)

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Hold a signal back until the end of the block, and raise it there."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(stop_signals_call(self.handle))
            stack.callback(self.timer.cancel)
            yield
        if self.signal:
            self.raise_it()

    @contextlib.contextmanager
    def impatient(self) -> Iterator[None]:
        """Only within this may an overdue signal break in, so the last save is never cut short."""
        self.armed = True
        try:
            yield
        finally:
            self.armed = False


def stop_with_the_sweep() -> None:
    """A sweep holds each run's standard input open. If it is killed, its runs save and stop."""

    def wait() -> None:
        while os.read(0, 1):
            pass
        signal.raise_signal(signal.SIGTERM)

    if os.environ.pop(IN_A_SWEEP, None):
        threading.Thread(target=wait, daemon=True).start()
