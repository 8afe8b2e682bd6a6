"""Imported before torch, which takes seconds to load: a Ctrl-C meanwhile gets no traceback."""

import os
import signal
import sys
import traceback


def stop_loading(number: int, _frame: object) -> None:
    """Within an import, exit at once: a C extension can crash on an exception, or mislabel it."""
    if any("importlib._bootstrap" in caller.filename for caller in traceback.extract_stack()):
        print("interrupted while starting", file=sys.stderr, flush=True)
        os._exit(128 + number)
    raise KeyboardInterrupt


def launched_as_a_program() -> bool:
    """Whether the script was started by its name or its command, and not imported or pasted."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    scopes = (frame.f_globals for frame in frames if "<frozen" not in frame.f_code.co_filename)
    script = next(scope for scope in scopes if scope.get("__name__") != "common.startup")
    command = os.path.basename(sys.argv[0] if sys.argv else "").removesuffix(".exe")
    started = script.get("__name__") in ("__main__", f"rl_scripts.{command.replace('-', '_')}")
    return (
        started
        and "__file__" in script
        and "get_ipython" not in script
        and "IPython" not in sys.modules
    )


if signal.getsignal(signal.SIGINT) is signal.default_int_handler and launched_as_a_program():
    signal.signal(signal.SIGINT, stop_loading)
