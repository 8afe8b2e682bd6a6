"""Ctrl-C, SIGTERM and a closed terminal set a flag, so that a run ends between updates."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator

STOP_SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]
PATIENCE_SECONDS = 6  # after a signal. The loop is then taken to be stuck in the environment


class StopFlag:
    def __init__(self) -> None:
        self.signal, self.deadline = 0, math.inf
        self.may_break_in = True  # by raising KeyboardInterrupt, once the deadline has passed
        self.timer = threading.Timer(PATIENCE_SECONDS, lambda: os.kill(os.getpid(), self.signal))

    def handle(self, number: int, _frame: object) -> None:
        if not self.signal:
            self.signal, self.deadline = number, time.monotonic() + PATIENCE_SECONDS
            if os.name == "posix":  # elsewhere it takes a second Ctrl-C
                self.timer.start()
        elif self.may_break_in and time.monotonic() >= self.deadline:
            self.may_break_in = False
            raise KeyboardInterrupt(self.signal)

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Hold a signal back until the end of the block, and raise it there."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as stack:
            for number in STOP_SIGNALS if in_main_thread else ():
                if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    stack.callback(signal.signal, number, signal.signal(number, self.handle))
            stack.callback(self.timer.cancel)
            yield
        if self.signal:
            raise KeyboardInterrupt(self.signal)
