"""`--init-from`: a new run that starts with a saved agent, and does not lose its skill."""

import argparse
import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.actions import ActionScores
from common.errors import UsageError
from common.harness.checkpoint import load_checkpoint, restore
from common.harness.cli import is_another_task
from common.ids import atari_game
from common.normalizer import Normalizer
from common.probe import OutputsOn
from common.spaces import Spaces
from common.step import Envs

MEASURED_STEPS = 1_000
FAR_OFF = 10  # times. Random play and a trained agent can differ by less than that
FAR_OFF_ALONE = 300


def what_it_sees(spaces: Spaces) -> str:
    images = f" with images {spaces.images}" if spaces.images else ""
    return f"{spaces.observation}{images}" + (
        f" with a mask of {spaces.mask}" if spaces.mask else ""
    )


def with_new_head(
    saved: dict[str, Tensor], fresh: dict[str, Tensor], old_actions: int
) -> dict[str, Tensor]:
    """The saved weights, save those that have a row or a column for each action."""
    weights = dict(saved)
    for name in fresh.keys() & saved.keys():
        old, new = saved[name], fresh[name].cpu()
        if old.shape[:1] != new.shape[:1]:
            weights[name] = new
        elif old.shape != new.shape:  # a layer whose input ends with the last action
            kept = old[:, :-old_actions]
            weights[name] = torch.cat([kept, 0 * new[:, kept.shape[1] :]], dim=1)
    return weights


def convert_units(normalizer: Normalizer, envs: Envs) -> int:
    """Measure the task by random play. Replace the statistics that are far off, and count them."""
    rng, spaces, seen = np.random.default_rng(0), envs.spaces, [envs.reset(0)]
    while len(seen) * envs.num_envs < MEASURED_STEPS or len(seen) < 30:
        if spaces.low is None:
            action: Any = ActionScores(spaces).random(seen[-1], rng)
        else:
            action = rng.uniform(-1, 1, (envs.num_envs, spaces.actions))
        seen.append(envs.step(action).observation)
    samples = torch.from_numpy(np.concatenate(seen)).to(normalizer.mean)
    measured = copy.deepcopy(normalizer)
    measured.count.zero_()
    measured.update(samples)
    ratio, shift = measured.spread / normalizer.spread, measured.mean - normalizer.mean
    varies = measured.variance > 0  # a constant shows no unit
    shrunk = varies & (ratio < 1 / FAR_OFF)
    if shrunk.sum() <= varies.sum() / 2:  # a few, such as a clock, merely have not got far yet
        shrunk = varies & (ratio < 1 / FAR_OFF_ALONE)
    far_off = shrunk | (ratio > FAR_OFF) | (shift.abs() > FAR_OFF * normalizer.spread)
    for name in "mean", "variance", "spread":
        getattr(normalizer, name)[far_off] = getattr(measured, name)[far_off]
    normalizer.count.clamp_(max=10 * MEASURED_STEPS)  # so that they go on following this task
    return int(far_off.sum())


class Origin:
    """The file that a run starts from. A run that stopped before its first step has a copy."""

    def __init__(self, args: argparse.Namespace, folder: Path, outputs_on: OutputsOn) -> None:
        latest = folder / "latest.pt"
        own = load_checkpoint(latest, args.script) if latest.exists() else {}
        self.is_copy = bool(own) and own["config"]["init_from"] == args.init_from
        self.checkpoint = own if self.is_copy else load_checkpoint(args.init_from, args.script)
        self.args, self.outputs_on, self.same_actions = args, outputs_on, True
        self.notes: list[str] = []  # for the user

    def suggest(self, **settings: Any) -> None:
        """Set what follows from the file, unless the user has chosen it or it was set before."""
        if not self.is_copy:
            vars(self.args).update({k: x for k, x in settings.items() if k not in self.args.typed})

    def check(self, name: str, network: nn.Module) -> None:
        """Refuse another network than the file's. A twin is built for the task that it had."""
        settings = argparse.Namespace(**vars(self.args) | self.checkpoint["config"])
        twin = type(network)(Spaces(**self.checkpoint["spaces"]), settings)
        restore(twin, self.checkpoint, name, self.outputs_on)

    def restore(self, network: nn.Module, name: str) -> None:
        """Take a second network. It shares the first one's normaliser, which stays as it is."""
        self.check(name, network)
        layers = {k: x for k, x in self.checkpoint[name].items() if "normalizer." not in k}
        network.load_state_dict(network.state_dict() | layers)

    def load_into(self, network: nn.Module, envs: Envs, earliest: int = 0) -> None:
        """Take the file's agent. Schedules go on where they were, or at least from `earliest`."""
        args, saved, spaces = self.args, self.checkpoint, envs.spaces
        then, config = Spaces(**saved["spaces"]), saved["config"]
        if what_it_sees(then) != what_it_sees(spaces):
            raise UsageError(
                f"{args.init_from} was trained on observations {what_it_sees(then)}, and "
                f"{args.env} has {what_it_sees(spaces)}. Use a task with the same ones, or leave "
                "--init-from out"
            )
        self.check("model", network)
        self.suggest(schedule_start=max(saved["step"] + config["schedule_start"], earliest))
        weights, fresh = saved["model"], copy.deepcopy(network.state_dict())
        if then.scores != spaces.scores:
            self.notes.append(
                f"the head is new: {spaces.dials or spaces.actions} actions in place of "
                f"{then.dials or then.actions}"
            )
            self.suggest(schedule_start=0)  # a policy that knows nothing has to explore
            weights, self.same_actions = with_new_head(weights, fresh, then.actions), False
        other_task = not self.is_copy and is_another_task(config, vars(args))
        if other_task:  # rewards may be in other units
            weights = {k: x for k, x in weights.items() if ".returns." not in k}
            weights |= {k: x for k, x in fresh.items() if ".returns." in k}
        network.load_state_dict(weights)
        if len({game[0] for game in map(atari_game, [config["env"], args.env]) if game}) > 1:
            self.notes.append("the mean frame is new, since this game has another background")
            background = {k: x for k, x in fresh.items() if k.endswith("mean_frame")}
            network.load_state_dict(weights | background)
        for layer in network.modules() if other_task and args.normalize else ():
            if isinstance(layer, Normalizer) and (changed := convert_units(layer, envs)):
                self.notes.append(
                    f"{changed} observed numbers are in other units, and are rescaled"
                )
