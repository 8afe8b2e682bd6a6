"""`--init-from`: a new run that starts with a saved agent, and does not lose its skill."""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.errors import UsageError
from common.harness.checkpoint import load_checkpoint, restore
from common.ids import atari_game
from common.spaces import Spaces


def what_it_sees(spaces: Spaces) -> str:
    return f"{spaces.observation}" + (f" with images {spaces.images}" if spaces.images else "")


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


class Origin:
    """The file that a run starts from. A run that stopped before its first step has a copy."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        latest = folder / "latest.pt"
        own = load_checkpoint(latest, args.script) if latest.exists() else {}
        self.is_copy = bool(own) and own["config"]["init_from"] == args.init_from
        self.checkpoint = own if self.is_copy else load_checkpoint(args.init_from, args.script)
        self.args, self.same_actions = args, True
        self.notes: list[str] = []  # for the user

    def suggest(self, **settings: Any) -> None:
        """Set what follows from the file, unless the user has chosen it or it was set before."""
        if not self.is_copy:
            vars(self.args).update({k: x for k, x in settings.items() if k not in self.args.typed})

    def restore(self, network: nn.Module, name: str) -> None:
        restore(network, self.checkpoint, name)

    def load_into(self, network: nn.Module, spaces: Spaces, earliest: int = 0) -> None:
        """Take the file's agent. Schedules go on where they were, or at least from `earliest`."""
        args, then, config = (
            self.args,
            Spaces(**self.checkpoint["spaces"]),
            self.checkpoint["config"],
        )
        if what_it_sees(then) != what_it_sees(spaces):
            raise UsageError(
                f"{args.init_from} was trained on observations {what_it_sees(then)}, and "
                f"{args.env} has {what_it_sees(spaces)}. Use a task with the same ones, or leave "
                "--init-from out"
            )
        self.suggest(
            schedule_start=max(self.checkpoint["step"] + config["schedule_start"], earliest)
        )
        weights, fresh = self.checkpoint["model"], network.state_dict()
        if then.actions != spaces.actions:
            self.notes.append(
                f"the head is new: {spaces.actions} actions in place of {then.actions}"
            )
            self.suggest(schedule_start=0)  # a policy that knows nothing has to explore
            weights, self.same_actions = with_new_head(weights, fresh, then.actions), False
        if len({game[0] for game in map(atari_game, [config["env"], args.env]) if game}) > 1:
            self.notes.append("the mean frame is new, since this game has another background")
            weights = weights | {k: x for k, x in fresh.items() if k.endswith("mean_frame")}
        restore(network, {"model": weights}, "model")
