"""Types for flags, which refuse a bad value and say what is wanted."""

import argparse
import json
import math
from collections.abc import Callable
from typing import Any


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


def up_to(most: int, least: int = 1) -> Any:
    """For a size that, far beyond real use, would take all the machine's memory."""
    return number(f"a whole number from {least} to {most:,}", lambda x: least <= x <= most, True)


def json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        wanted = """a JSON object such as '{"g": 9.81}'"""
        raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}") from None
