"""Keeps a replay memory from one invocation of a run to the next."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.errors import RunError
from common.harness.checkpoint import read_plain_data, replacing
from common.harness.exits import say

REFILL = "the replay memory is refilled before updates go on"


def save_replay(path: Path, replay: Any, stamp: list[float]) -> None:
    """`stamp` ties it to one checkpoint. A failure costs a warm-up, so it is only reported."""
    state = {name: np.asarray(value) for name, value in replay.state_dict().items()}
    size = sum(array.nbytes for array in state.values())
    try:
        for old in path, path.with_name(f".{path.name}.partial"):  # of earlier checkpoints
            old.unlink(missing_ok=True)
        if 1.05 * size > shutil.disk_usage(path.parent).free:
            raise RunError(f"its {size / 1e6:,.0f} MB do not fit on the disk")
        if size > 1e9:
            say(f"saving the replay memory, {size / 1e9:.1f} GB")
        with replacing(path) as file:
            torch.save({"stamp": stamp} | {k: torch.from_numpy(x) for k, x in state.items()}, file)
    except (OSError, RuntimeError) as error:
        say(f"warning: {path.name} was not saved: {error}. On a resume {REFILL}")


def load_replay(path: Path, replay: Any, stamp: list[float]) -> None:
    try:
        state = read_plain_data(path, mmap=True)  # not into the RAM, which may hold it only once
        if state.pop("stamp") == stamp:
            return replay.load_state_dict({name: x.numpy() for name, x in state.items()})
        problem = "belongs to another checkpoint"
    except Exception:
        problem = "is damaged" if path.exists() else "is missing"
    say(f"warning: {path.name} {problem}, so {REFILL}")
