"""A short main: it prints returns as training goes, and saves the agent."""

import argparse
import math
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from a2c_atari import PRESETS, SCRIPT, add_flags  # in a bare file, the script's own
from common.errors import RunError, UsageError
from common.machine import in_notebook
from common.settings import FlagParser
from common.spaces import Spaces
from common.step import Report
from tools.bundling.bare_train import train


def make_parser() -> FlagParser:
    parser = FlagParser(__doc__, PRESETS)
    parser.add_argument("--save", type=os.path.abspath, metavar="FILE", help="a file for the agent")
    add_flags(parser)
    return parser


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    args = make_parser().parse(argv)
    folder = os.path.dirname(args.save or "")
    if args.save and (os.path.isdir(args.save) or not os.access(f"{folder}/.", os.W_OK)):
        raise UsageError(f"--save {args.save}: name a file in a folder that you can write to")
    return args


def follow(reports: Iterator[Report], step: Tensor, total_steps: int, name: str = "") -> None:
    """Take reports up to `total_steps`, and print the last 20 episodes' mean as it goes."""
    returns: list[float] = []
    next_print = 0.0
    while step < total_steps:
        _, episodes, losses = next(reports)
        if not all(map(math.isfinite, losses.values())):
            raise RunError(f"NaN or infinity in {losses}. Lower the learning rate")
        returns = (returns + [episode.score for episode in episodes])[-20:]
        if returns and ((episodes and time.monotonic() > next_print) or step >= total_steps):
            print(f"{name}step {step} | return {np.mean(returns):.4g}", flush=True)
            next_print = time.monotonic() + 2


def save(args: argparse.Namespace, model: nn.Module, spaces: Spaces, step: int) -> None:
    """Write the settings and the weights. The full script plays this file with --eval."""
    if not (step and all(weight.isfinite().all() for weight in model.parameters())):
        print(f"{args.save} was not written: the agent is untrained or has NaN weights")
        return
    config = {name: value for name, value in vars(args).items() if name != "save"}
    header = {"format": 2, "script": SCRIPT, "config": config, "step": step}
    agent = {"spaces": spaces._asdict(), "model": model.cpu().state_dict()}
    torch.save(header | agent, f"{args.save}.part")
    os.replace(f"{args.save}.part", args.save)  # so that no file is ever half written
    print(f"saved step {step}: torch.load({args.save!r})['model'] is the network's state dict")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parse_args(argv)
        make_parser().refuse_idle_flags(args, args.typed)  # now that --env is sure to be the task
        train(args)
    except KeyboardInterrupt:
        return 130
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return 0


if __name__ == "__main__" and not in_notebook(globals()):  # there, call main([...]) yourself
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # save, as on Ctrl-C
    sys.exit(main())
