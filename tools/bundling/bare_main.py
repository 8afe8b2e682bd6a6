"""A short main: it prints returns as training goes, and saves the agent."""

import argparse
import math
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# In a bare file these are the script's own.
from a3c_continuous import PRESETS, SCRIPT, build_agent, build_envs, learn, parse_flags
from common.errors import RunError, UsageError
from common.flags import FlagParser, add_device_flag, in_notebook
from common.step import Report, seed_for


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = FlagParser(__doc__, PRESETS)
    add_device_flag(parser)
    parser.add_argument("--save", type=os.path.abspath, metavar="FILE", help="a file for the agent")
    args = parse_flags(parser, argv)
    folder = os.path.dirname(args.save or "")
    if args.save and (os.path.isdir(args.save) or not os.access(f"{folder}/.", os.W_OK)):
        raise UsageError(f"--save {args.save}: name a file in a folder that you can write to")
    return args


def follow(reports: Iterator[Report], step: Tensor, total_steps: int, name: str = "") -> None:
    """Take reports up to `total_steps`, and print the last 20 episodes' mean as it goes."""
    returns: list[float] = []
    next_print = 0.0
    while step < total_steps:
        steps, episodes, losses = next(reports)
        if not all(map(math.isfinite, losses.values())):
            raise RunError(f"NaN or infinity in {losses}. Lower the learning rate")
        step += steps  # in place, so that the count survives a Ctrl-C
        returns = (returns + [episode.score for episode in episodes])[-20:]
        if returns and ((episodes and time.monotonic() > next_print) or step >= total_steps):
            print(f"{name}step {step} | return {np.mean(returns):.4g}", flush=True)
            next_print = time.monotonic() + 2


def save(args: argparse.Namespace, model: nn.Module, spaces: dict[str, Any], step: int) -> None:
    """Write the settings and the weights. The full script plays this file with --eval."""
    if not (step and all(weight.isfinite().all() for weight in model.parameters())):
        print(f"{args.save} was not written: the agent is untrained or has NaN weights")
        return
    header = {"format": 1, "script": SCRIPT, "config": vars(args) | {"save": None}, "step": step}
    torch.save(header | {"spaces": spaces, "model": model.cpu().state_dict()}, f"{args.save}.part")
    os.replace(f"{args.save}.part", args.save)  # so that no file is ever half written
    print(f"saved step {step}: torch.load({args.save!r})['model'] is the network's state dict")


def train(args: argparse.Namespace) -> None:
    seed, step = seed_for(args.seed, "training", 0), torch.tensor(0)
    with closing(build_envs(args)) as envs:
        print(envs.description)
        agent = build_agent(args, envs, seed)
        try:
            follow(learn(args, envs, agent, seed), step, args.total_steps)
        finally:
            if args.save:  # an Agent's first field is the network that acts
                save(args, agent[0], envs.spaces, int(step))


def work(rank: int, args: argparse.Namespace, agent: Any, seed: int, step: Tensor) -> None:
    """What each worker process runs. Its `learn` advances the shared `step`."""
    torch.set_num_threads(1)
    with closing(build_envs(args)) as envs:
        reports = learn(args, envs, agent, seed_for(seed, rank), step, rank)
        follow(reports, step, args.total_steps, f"worker {rank} | ")


def train_with_workers(args: argparse.Namespace) -> None:
    seed, step = seed_for(args.seed, "training", 0), torch.tensor(0).share_memory_()
    with closing(build_envs(args, training=False)) as env:  # only to measure
        print(env.description)
        agent = build_agent(args, env, seed)
    try:
        if args.processes == 1:
            work(0, args, agent, seed, step)
        elif in_notebook(globals()):
            raise UsageError("worker processes cannot import a notebook's cell. Use --processes 1")
        else:
            torch.multiprocessing.spawn(
                work, (args, agent, seed, step), args.processes, daemon=True
            )
    finally:
        if args.save:
            save(args, agent.shared, env.spaces, int(step))


def main(argv: Sequence[str] | None = None) -> int:
    try:
        train(parse_args(argv))
    except KeyboardInterrupt:
        return 130
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return 0


if __name__ == "__main__" and not in_notebook(globals()):  # there, call main([...]) yourself
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # save, as on Ctrl-C
    sys.exit(main())
