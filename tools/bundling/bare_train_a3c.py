"""Training, in worker processes."""

import argparse
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from a3c_discrete import build_agent, build_envs, learn  # in a bare file, the script's own
from common.errors import UsageError
from common.machine import in_notebook
from common.step import seed_for
from tools.bundling.bare_main import follow, save


def work(rank: int, args: argparse.Namespace, agent: Any, seed: int, step: Tensor) -> None:
    """What each worker process runs. Its `learn` advances the shared `step`."""
    torch.set_num_threads(1)
    agent = agent._replace(optimizer=agent.optimizer.for_worker(rank))
    with closing(build_envs(args)) as envs:
        reports = learn(args, envs, agent, seed_for(seed, rank), step)
        follow(reports, step, args.total_steps, f"worker {rank} | ")


def train(args: argparse.Namespace) -> None:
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
