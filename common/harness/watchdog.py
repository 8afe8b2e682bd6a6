"""Names an environment that has stopped answering. It looks on from a thread, at no cost a step."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

import gymnasium as gym

from common.envs import MakeEnv
from common.harness.contract import call_env
from common.harness.exits import place, say
from common.processes import wait_for

SILENCE_SECONDS = 20  # before a silence is reported. A simulator that has been slow gets longer


def watched(name: str, make: MakeEnv) -> gym.Env:
    """Marks the stack, as `call_env` does, while the environment `name` is being made."""
    return make()


@contextlib.contextmanager
def watching_for_silence(on_silence: Callable[[str], None]) -> Iterator[None]:
    """Warn of each long call into an environment, and tell `on_silence` while it lasts."""
    thread, done = threading.get_ident(), threading.Event()
    marks = call_env.__code__, watched.__code__, wait_for.__code__

    def look() -> None:
        call, since, patience, problem = None, 0.0, float(SILENCE_SECONDS), ""
        while not done.wait(SILENCE_SECONDS / 20):
            top = sys._current_frames()[thread]
            frames = (frame for frame, _ in traceback.walk_stack(top))
            now = next((frame for frame in frames if frame.f_code in marks), None)
            if now is not call:
                patience = max(patience, 3 * (time.monotonic() - since)) if call else patience
                call, since, problem = now, time.monotonic(), ""
            elif call and not problem and (waited := time.monotonic() - since) > patience:
                name, is_here = call.f_locals["name"], call.f_code is not wait_for.__code__
                where = place(traceback.extract_stack(top)) if is_here else ""
                problem = f"the environment {name} has not answered for {waited:.0f} s{where}"
                say(f"warning: {problem}. It may only be slow, so the wait goes on. Ctrl-C stops")
            if problem:
                on_silence(problem)

    watcher = threading.Thread(target=look, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()  # it holds frames, and freeing their tensors as Python exits would abort
