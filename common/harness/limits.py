"""Refuses sizes that are far beyond real use, before they can take all the machine's memory."""

import argparse
import math
from typing import Any

from common.errors import UsageError
from common.harness.memory import memory_bytes
from common.ids import atari_game

LARGEST = {
    "processes": 512,
    "num_envs": 4_096,
    "lstm_size": 2_048,
    "n_step": 10_000,
    "batch_size": 100_000,
    "num_steps": 100_000,
    "trajectory_length": 1_000_000,
    "context_steps": 1_000_000,
    "max_episode_steps": 10**12,
}
LARGEST_ROLLOUT = 1_000_000  # steps, over the environments of one process
WORKER_BYTES = 200e6  # less than any worker takes


def flags_of(args: argparse.Namespace, *names: str) -> str:
    return " ".join(f"--{n.replace('_', '-')} {vars(args)[n]}" for n in names if n in args)


def size(args: argparse.Namespace, name: str) -> int:
    """A script may lack the setting, or mean something else by it."""
    value = vars(args).get(name)
    return value if value and isinstance(value, int) else 1


def check_sizes(args: argparse.Namespace, resuming: bool) -> None:
    """A run that has made progress has shown that its own sizes work."""
    for name in ["processes"] if resuming else LARGEST:
        if size(args, name) > LARGEST[name]:
            raise UsageError(f"{flags_of(args, name)} is over the limit of {LARGEST[name]:,}")
    total, _ = memory_bytes()
    if size(args, "processes") * WORKER_BYTES > total:
        raise UsageError(
            f"{flags_of(args, 'processes')} is over the limit of {int(total // WORKER_BYTES)} "
            f"that this machine's {total / 1e9:.1f} GB of RAM can hold"
        )
    if resuming:
        return
    if size(args, "num_envs") * size(args, "num_steps") > LARGEST_ROLLOUT:
        rollout = flags_of(args, "num_envs", "num_steps")
        raise UsageError(f"{rollout} is over the limit of {LARGEST_ROLLOUT:,} steps in a rollout")
    if size(args, "num_envs") > 64 and atari_game(args.env):  # they would take minutes to load
        check_update_fits(args, {"observation": [80, 80]})  # the smallest that any script sees


def check_update_fits(args: argparse.Namespace, spaces: dict[str, Any]) -> None:
    """Sizes that pass one by one can still multiply up to more than there is. A low estimate."""
    # An actor-critic keeps a whole rollout, with its graph.
    factors = ["processes", "num_envs", "num_steps"] if "num_steps" in args else ["batch_size"]
    samples = math.prod(size(args, name) for name in factors)
    samples *= min(size(args, "trajectory_length"), 200)  # episodes cut windows short
    inputs, recurrent = 12 * math.prod(spaces.get("observation", [])), 40 * size(args, "lstm_size")
    needed, (total, _) = samples * (3_000 + inputs + recurrent), memory_bytes()
    if needed > total:
        raise UsageError(
            f"an update with {flags_of(args, *factors, 'trajectory_length', 'lstm_size')} needs at "
            f"least {needed / 1e9:.1f} GB, over the limit of this machine's {total / 1e9:.1f} GB"
        )
