"""Types for flags, and the flags that all five scripts have."""

import argparse
import json
import math
from collections.abc import Callable, Iterable
from typing import Any

from common.migrate import OF_A_RELEASE


def number(wanted: str, allowed: Callable[[float], bool], whole: bool = False) -> Any:
    """An argparse type for finite numbers in a range. Whole ones may be written as 1e6."""

    def number(text: str) -> float:
        value = float(text)
        if not math.isfinite(value) or not allowed(value) or (whole and value % 1):
            raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}")
        return (int(text) if text.isdecimal() else int(value)) if whole else value

    return number


count = number("a whole number, 0 or more", lambda x: x >= 0, whole=True)
size = number("a whole number, 1 or more", lambda x: x >= 1, whole=True)
real = number("a finite number", lambda x: True)
positive = number("a number above 0", lambda x: x > 0)
non_negative = number("a number, 0 or more", lambda x: x >= 0)
fraction = number("a number from 0 to 1", lambda x: 0 <= x <= 1)
decay_rate = number("a number from 0 to below 1", lambda x: 0 <= x < 1)


def up_to(most: int, least: int = 1) -> Any:
    """For a size that, far beyond real use, would take all the machine's memory."""
    return number(f"a whole number from {least} to {most:,}", lambda x: least <= x <= most, True)


def json_object(text: str) -> dict[str, Any]:
    return {**json.loads(text)}  # argparse reports a ValueError or a TypeError


def shared_flags(presets: Iterable[str]) -> argparse.ArgumentParser:
    """A parent for a script's own parser."""
    parser = argparse.ArgumentParser(add_help=False)
    add, switch = parser.add_argument_group("task").add_argument, argparse.BooleanOptionalAction
    layouts = ["auto", "by-shape", "channels-first", "channels-last", "flat"]
    add("--env", metavar="ID", help="the task; module:Id imports the module first")
    add("--env-kwargs", type=json_object, metavar="JSON", help="arguments for gym.make")
    add("--max-episode-steps", type=up_to(10**12), help="truncate episodes at this length")
    add("--preset", choices=list(presets), help="a table of defaults, as listed below")
    add("--seed", type=count, default=1, help="seeds every random stream")
    add("--normalize", action=switch, default=True, help="observations and rewards, off Atari")
    add("--hidden-size", type=up_to(8_192, 2), default=128, help="of the dense layers, off Atari")
    add("--image-layout", choices=layouts, default="auto", help="flat gets no convolutions")
    add = parser.add_argument_group("run").add_argument
    add("--total-steps", type=size, help="train to this step, over all environments")
    add("--max-minutes", type=positive, help="stop after this much wall time")
    add("--target-return", type=real, help="stop at this mean of the last 20 episodes")
    add("--run-dir", metavar="DIR", help="or else runs/<script>-<env>-<seed>-<time>")
    add("--resume", action="store_true", help="continue the run in --run-dir, or start it")
    add("--init-from", metavar="FILE", help="start a new run with its weights and its settings")
    add("--save-every", type=count, default=100_000, help="steps, and each minute; 0 for neither")
    add("--eval-every", type=count, default=0, help="steps between evaluations; 0 for none")
    add("--tensorboard", action=switch, help="also write event files")
    add = parser.add_argument_group("evaluation").add_argument
    add("--eval", metavar="FILE", help="play this file, or this run's best.pt; prints JSON")
    add("--eval-episodes", type=size, default=10, help="whole episodes to play")
    add("--deterministic", action="store_true", help="take the best or likeliest action")
    add("--video", metavar="FILE", help="write an .mp4 or a short .gif")
    add("--render", action="store_true", help="play in a window")
    parser.set_defaults(**OF_A_RELEASE)
    return parser
