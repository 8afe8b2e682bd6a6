"""Flags: their types, those that choose the task, and how a preset fills in the rest."""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from common.errors import UsageError


def number(wanted: str, allowed: Callable[[float], bool], whole: bool = False) -> Any:
    """An argparse type for finite numbers in a range. Whole ones may be written as 1e6."""

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or not allowed(value) or (whole and value % 1):
            raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}")
        return (int(text) if text.isdecimal() else int(value)) if whole else value

    return parse


count = number("a whole number, 0 or more", lambda x: x >= 0, whole=True)
positive_count = number("a whole number, 1 or more", lambda x: x >= 1, whole=True)
real = number("a finite number", lambda x: True)
positive = number("a number above 0", lambda x: x > 0)
non_negative = number("a number, 0 or more", lambda x: x >= 0)
fraction = number("a number from 0 to 1", lambda x: 0 <= x <= 1)
decay_rate = number("a number from 0 to below 1", lambda x: 0 <= x < 1)


class FlagParser(argparse.ArgumentParser):
    """Starts with the flags that choose the task. `parse` returns the settings."""

    def __init__(self, doc: str | None, presets: dict[str, Any]) -> None:
        with_defaults, summary = argparse.ArgumentDefaultsHelpFormatter, (doc or "").split("\n")[0]
        super().__init__(description=summary, formatter_class=with_defaults, allow_abbrev=False)
        self.presets = presets
        add = self.add_argument_group("task").add_argument
        add("--env", metavar="ID", help="the task; module:Id imports the module first")
        add("--env-kwargs", type=json.loads, metavar="JSON", help="for gym.make; not for Atari")
        add("--max-episode-steps", type=positive_count, help="truncate episodes at this length")
        add("--total-steps", type=positive_count, help="train to this step, over all environments")
        add("--preset", choices=list(presets), help="a table of defaults; explicit flags win")
        add("--seed", type=count, default=1, help="seeds every random stream")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help")

    def given(self, argv: Sequence[str] | None) -> dict[str, Any]:
        """Only the settings that the command line spells out."""
        # argparse fills in a default only where the namespace lacks the name, so start with None.
        unset = argparse.Namespace(**dict.fromkeys(vars(self.parse_args([]))))
        return {k: v for k, v in vars(self.parse_args(argv, unset)).items() if v is not None}

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        """The defaults, then the preset, then the explicit flags."""
        defaults, given = vars(self.parse_args([])), self.given(argv)
        preset = self.presets[given.get("preset", defaults["preset"])]
        return argparse.Namespace(**(defaults | preset | given))


def add_device_flag(parser: Any) -> None:
    devices = ["auto", "cpu", "cuda", "mps"]
    parser.add_argument("--device", choices=devices, default="auto", help="auto is CUDA, or CPU")


def in_notebook(namespace: dict[str, Any]) -> bool:
    """Whether these globals are a notebook's or a console's, which are also called __main__."""
    return "__file__" not in namespace or "get_ipython" in namespace
