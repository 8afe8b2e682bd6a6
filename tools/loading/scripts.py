"""Finds the script that a tool was told of, and runs its definitions."""

import runpy
import sys
from pathlib import Path
from typing import Any

from common.errors import UsageError
from common.harness.exits import describe
from tools.bundle import find_script


def load_script(name: str | Path) -> tuple[Path, dict[str, Any]]:
    """The user's own file, or else one of ours, and its global names."""
    try:
        path = find_script(Path(name))
    except ValueError as error:
        raise UsageError(error) from None
    try:
        sys.path.append(str(path.resolve().parent))  # for the user's own modules beside it
        return path, runpy.run_path(str(path))
    except Exception as error:
        raise UsageError(f"{name} does not load: {describe(error)}") from error
