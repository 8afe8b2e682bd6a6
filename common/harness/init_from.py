"""`--init-from`: a new run that starts with a saved agent, and does not lose its skill."""

import argparse
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from common.errors import UsageError
from common.harness.checkpoint import restore
from common.ids import atari_game
from common.step import Report

# Settings that the weights depend on, and so cannot differ from the file's.
SHAPES_THE_NETWORK = {"network", "dueling", "memory", "lstm_size", "image_layout", "normalize"}
RAMP_UPDATES = 200  # a new optimiser's first steps are its largest, so the learning rate ramps up
LONGEST_CRITIC_WARMUP = 3_000  # updates
WARY_RAMP_UPDATES = 3_000  # for an actor that then follows a young critic


def warmup_of(settings: dict[str, Any]) -> int:
    """The steps that fill a replay memory before any update."""
    return int(settings.get("burnin", settings.get("warmup", 0)))


def schedule_start_after(checkpoint: dict[str, Any], settings: dict[str, Any]) -> int:
    """Where the file's schedules had got to, and in any case past the random warm-up."""
    if "critic_lr" in settings and "critic" not in checkpoint:
        return 0  # a new critic learns what a bad action costs only from the random warm-up
    reached = checkpoint["step"] + (checkpoint["config"].get("schedule_start") or 0)
    return max(int(reached), warmup_of(settings))


def critic_warmup_after(checkpoint: dict[str, Any], settings: dict[str, Any]) -> int:
    """The steps for which an actor waits, rather than follow a critic that knows nothing."""
    if "critic" in checkpoint:
        had = max(checkpoint["step"] - warmup_of(checkpoint["config"]), 0)
        return max(int(checkpoint["config"].get("critic_warmup") or 0) - had, 0)
    # Each update takes this share off the critic's error. Wait for 2 / share, or 86% of the error.
    share = max(settings["tau"] * (1 - settings["gamma"]), 2 / LONGEST_CRITIC_WARMUP)
    return int(settings["train_every"] * round(2 / share))


def what_it_sees(spaces: dict[str, Any]) -> str:
    images = f" with images {spaces['images']}" if "images" in spaces else ""
    return f"{spaces['observation']}{images}"


def with_new_head(saved: dict[str, Tensor], fresh: dict[str, Tensor]) -> dict[str, Tensor]:
    """The saved weights, save those that have a row or a column for each action."""
    weights = dict(saved)
    for name, new in fresh.items():
        if name in saved and saved[name].shape[:1] != new.shape[:1]:
            weights[name] = new
        elif name in saved and saved[name].shape != new.shape:  # RDPG also reads its last action
            observed = len(fresh[name.replace("embed.weight", "normalizer.mean")])
            weights[name] = torch.cat([saved[name][:, :observed], 0 * new[:, observed:].cpu()], 1)
    return weights


def take_agent(
    checkpoint: dict[str, Any], args: argparse.Namespace, spaces: dict[str, Any], parts: Any
) -> list[str]:
    """Load the file's networks into `parts`, whose optimisers stay new. Returns what to say."""
    then, notes = checkpoint["spaces"], []
    games = [game and game[0] for game in map(atari_game, [checkpoint["config"]["env"], args.env])]
    if what_it_sees(then) != what_it_sees(spaces):
        raise UsageError(
            f"{args.init_from} was trained on observations {what_it_sees(then)}, and {args.env} "
            f"has {what_it_sees(spaces)}. Use a task with the same ones, or leave --init-from out"
        )
    if then["actions"] != spaces["actions"]:
        notes.append(f"the head is new: {spaces['actions']} actions in place of {then['actions']}")
        if args.schedule_start == schedule_start_after(checkpoint, vars(args)):
            args.schedule_start = 0  # a policy that knows nothing has to explore
        if "critic" in parts and args.critic_warmup == critic_warmup_after(checkpoint, vars(args)):
            args.critic_warmup = 0
        model = with_new_head(checkpoint["model"], parts["model"].state_dict())
        checkpoint = {"model": model}  # a separate critic reads actions too, and so is new
    if games[0] != games[1] and all(games):
        notes.append("the mean frame is new, since this game has another background")
        background = {"mean_frame": parts["model"].mean_frame.clone()}
        checkpoint = checkpoint | {"model": checkpoint["model"] | background}
    if waits := vars(args).get("critic_warmup"):
        notes.append(f"the actor is frozen until step {args.warmup + waits}, while a critic learns")
    networks: dict[str, Any] = {k: part for k, part in parts.items() if isinstance(part, nn.Module)}
    for name, network in networks.items():
        if name.startswith("target") or name == "online":  # each pair starts equal
            source = "critic" if name == "target_critic" else "model"
            network.load_state_dict(networks[source].state_dict())
        elif name in checkpoint:
            restore(network, checkpoint, name)
        elif name == "critic" and network.history.size == networks["model"].history.size:
            # The actor's encoder already infers the hidden state, which is slow to learn.
            network.history.load_state_dict(networks["model"].history.state_dict())
    return [f"starting from {args.init_from}, with schedules at step {args.schedule_start}", *notes]


def learn_on(
    learn: Callable[..., Iterator[Report]], args: argparse.Namespace, *rest: Any
) -> Iterator[Report]:
    """`learn(args, *rest)`, with schedules moved on and learning rates ramped if flags say so."""
    if args.init_from or args.schedule_start:
        return eased_in(learn, args, *rest)
    return learn(args, *rest)


def eased_in(
    learn: Any, args: argparse.Namespace, envs: Any, agent: Any, seed: int, step: Any, *more: Any
) -> Iterator[Report]:
    settings, moved = vars(args), copy.copy(args)
    moved.total_steps += args.schedule_start
    later = step + args.schedule_start  # a worker's `step` is a tensor that the parent sets
    reports = learn(moved, envs, agent, seed, later, *more)
    each_update = settings.get("train_every") or args.num_envs * args.num_steps
    rates = {"lr", "critic_lr", "actor_lr"} & settings.keys() if args.init_from else set()
    while True:
        for name in rates:
            waits = settings.get("critic_warmup", 0) if name == "actor_lr" else 0
            updates = (int(step) - warmup_of(settings) - waits) / each_update
            ramp = WARY_RAMP_UPDATES if waits else RAMP_UPDATES
            setattr(moved, name, settings[name] * min(max(updates + 1, 0) / ramp, 1))
        yield (report := next(reports))
        if isinstance(step, Tensor):
            later.fill_(int(step) + args.schedule_start)
        else:
            step += report.steps
