"""Refuses sizes that are far beyond real use, before they can take all the machine's memory."""

import argparse
import math
from typing import Any

from common.errors import UsageError
from common.harness.memory import memory_bytes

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


def check_sizes(args: argparse.Namespace, resuming: bool) -> None:
    """A run that has made progress has shown that its own sizes work."""
    for name in ["processes"] if resuming else LARGEST:
        if (vars(args).get(name) or 0) > LARGEST[name]:
            raise UsageError(f"{flags_of(args, name)} is over the limit of {LARGEST[name]:,}")
    if not resuming and "num_steps" in args and args.num_envs * args.num_steps > LARGEST_ROLLOUT:
        rollout = flags_of(args, "num_envs", "num_steps")
        raise UsageError(f"{rollout} is over the limit of {LARGEST_ROLLOUT:,} steps in a rollout")
    total, _ = memory_bytes()
    if vars(args).get("processes", 1) * WORKER_BYTES > total:
        raise UsageError(
            f"{flags_of(args, 'processes')} is over the limit of {int(total // WORKER_BYTES)} "
            f"that this machine's {total / 1e9:.1f} GB of RAM can hold"
        )


def check_update_fits(args: argparse.Namespace, spaces: dict[str, Any]) -> None:
    """Sizes that pass one by one can still multiply up to more than there is. A low estimate."""
    settings, factors = vars(args), ["batch_size"]
    if "num_steps" in args:  # a whole rollout is kept, with its graph
        factors = ["processes", "num_envs", "num_steps"]
    samples = math.prod(settings.get(name, 1) for name in factors)
    samples *= min(settings.get("trajectory_length", 1) or 1, 200)  # episodes cut windows short
    inputs, recurrent = 12 * math.prod(spaces["observation"]), 40 * settings.get("lstm_size", 0)
    needed, (total, _) = samples * (3_000 + inputs + recurrent), memory_bytes()
    if needed > total:
        raise UsageError(
            f"an update with {flags_of(args, *factors, 'trajectory_length', 'lstm_size')} needs at "
            f"least {needed / 1e9:.1f} GB, over the limit of this machine's {total / 1e9:.1f} GB"
        )
