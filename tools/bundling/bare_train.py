"""Training, in this process."""

import argparse
import copy
from collections.abc import Iterator
from contextlib import closing

import torch
from torch import Tensor

from a2c_atari import build_agent, build_envs, learn  # in a bare file, the script's own
from common.step import Report, seed_for
from tools.bundling.bare_main import follow, save


def counted(reports: Iterator[Report], step: Tensor) -> Iterator[Report]:
    for report in reports:
        step += report.steps  # in place, so that the count survives a Ctrl-C
        yield report


def train(args: argparse.Namespace) -> None:
    seed, step = seed_for(args.seed, "training", 0), torch.tensor(0)
    sized = copy.copy(args)
    if "buffer_size" in args:  # no larger than the run can fill
        sized.buffer_size = min(args.buffer_size, max(args.total_steps, args.warmup, 1_000))
    with closing(build_envs(args)) as envs:
        print(envs.description)
        agent = build_agent(args, envs, seed)
        try:
            follow(counted(learn(sized, envs, agent, seed), step), step, args.total_steps)
        finally:
            if args.save:  # an Agent's first field is the network that acts
                save(args, agent[0], envs.spaces, int(step))
