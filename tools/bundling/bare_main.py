"""A short main: it prints losses and returns as training goes, and saves the agent."""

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

from a2c_atari import PRESETS, SCRIPT, add_flags, outputs_on  # in a bare file, the script's own
from common.errors import RunError, UsageError
from common.machine import in_notebook
from common.probe import copy_of, signature
from common.settings import FlagParser
from common.spaces import Spaces
from common.step import Report
from tools.bundling.bare_train import train


def make_parser() -> FlagParser:
    parser = FlagParser(__doc__, PRESETS)
    parser.add_argument(
        "--save", type=os.path.abspath, metavar="FILE", help="a new file for the agent"
    )
    add_flags(parser)
    return parser


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    args = make_parser().parse(argv)
    if args.save and os.path.lexists(args.save):
        raise UsageError(f"--save {args.save} exists. Remove it, or name a new file")
    if args.save and not os.access(f"{os.path.dirname(args.save)}/.", os.W_OK):
        raise UsageError(f"--save {args.save}: name a file in a folder that you can write to")
    return args


def follow(reports: Iterator[Report], step: Tensor, total_steps: int, name: str = "") -> None:
    """Take reports up to `total_steps`, and print the losses and the last 20 episodes' mean."""
    returns: list[float] = []
    latest: dict[str, float] = {}
    next_print = 0.0
    while step < total_steps:
        _, episodes, losses = next(reports)
        if not all(map(math.isfinite, losses.values())):
            raise RunError(f"NaN or infinity in {losses}. Lower the learning rate")
        latest |= losses
        returns = (returns + [episode.score for episode in episodes])[-20:]
        if returns and ((episodes and time.monotonic() > next_print) or step >= total_steps):
            cells = [f"{key} {value:.4g}" for key, value in latest.items()]
            print(
                " | ".join([f"{name}step {step}", *cells, f"return {np.mean(returns):.4g}"]),
                flush=True,
            )
            next_print = time.monotonic() + 2


def save(args: argparse.Namespace, model: nn.Module, spaces: Spaces, step: int) -> None:
    """Write the settings and the weights. The full script plays this file with --eval."""
    model = copy_of(model).cpu()
    if not (step and all(tensor.isfinite().all() for tensor in model.state_dict().values())):
        print(f"{args.save} was not written: the agent is untrained, or holds a NaN")
        return
    config = {name: value for name, value in vars(args).items() if name != "save"}
    agent = {"format": 2, "script": SCRIPT, "config": config, "step": step}
    agent |= {"spaces": spaces._asdict(), "model": model.state_dict()}
    path = f"{args.save}.{os.getpid()}"  # at first, so that no file is ever half written
    torch.save(agent | signature({"model": model}, spaces, outputs_on), path)
    if not os.path.lexists(args.save):  # another run may have taken the name meanwhile
        os.replace(path, args.save)
        path = args.save
    print(f"saved step {step}: torch.load({path!r})['model'] is the network's state dict")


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
    for stop in signal.Signals:  # save as on Ctrl-C, unless nohup has the signal ignored
        if stop.name in ("SIGTERM", "SIGHUP") and signal.getsignal(stop) == signal.SIG_DFL:
            signal.signal(stop, signal.default_int_handler)
    sys.exit(main())
