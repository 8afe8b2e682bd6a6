"""Writes a run's agent to its checkpoints, and takes it back from them."""

import argparse
import json
from pathlib import Path
from typing import Any

from torch import nn

from common.errors import UsageError
from common.harness.best import BestAgent, Candidate
from common.harness.checkpoint import (
    as_json,
    check_spaces,
    load_checkpoint,
    restore,
    save_checkpoint,
)
from common.harness.folder import set_aside
from common.probe import OutputsOn, copy_of, signature
from common.spaces import Spaces


class Saver:
    """`parts` are the networks and optimisers, by their keys in a checkpoint."""

    def __init__(
        self,
        folder: Path,
        args: argparse.Namespace,
        spaces: Spaces,
        parts: dict[str, Any],
        outputs_on: OutputsOn,
    ) -> None:
        self.folder, self.args, self.spaces = folder, args, spaces
        self.parts, self.outputs_on, self.choice = parts, outputs_on, BestAgent()

    @property
    def config(self) -> Any:
        return json.loads(as_json(vars(self.args)))

    def restore(self, checkpoint: dict[str, Any]) -> None:
        check_spaces(checkpoint, self.spaces)
        for name, part in self.parts.items():
            restore(part, checkpoint, name, self.outputs_on)

    def read_best(self, afresh: bool, free: set[str]) -> None:
        """best.pt holds the score to beat, unless the run starts afresh with other settings."""
        numbered = self.folder.glob("update-*.pt") if afresh else []
        for path in [*self.folder.glob("best.pt"), *numbered]:
            try:
                saved = load_checkpoint(path, self.args.script)
                score = saved["score"] if path.name == "best.pt" else None
            except (UsageError, KeyError):
                set_aside(path, "cannot be read as this run's")
                continue
            then, now = saved["config"], self.config
            if afresh and any(then[name] != now.get(name) for name in then.keys() - free):
                set_aside(path, "was trained with other settings")
            elif score is not None:
                episodes = saved.get("training_episodes", 0)
                self.choice.best = Candidate(score, saved["step"], episodes)

    def save(self, name: str, step: int, parts: dict[str, Any], **more: Any) -> None:
        # A copy stands still, whereas workers may go on updating a network.
        networks = {k: copy_of(part) for k, part in parts.items() if isinstance(part, nn.Module)}
        contents = {"script": self.args.script, "config": self.config, "step": step}
        contents["spaces"] = self.spaces._asdict()
        contents |= signature(networks, self.spaces, self.outputs_on)
        contents |= {key: part.state_dict() for key, part in (parts | networks).items()}
        save_checkpoint(self.folder / name, contents | more)

    def save_best(self) -> None:
        score, step, episodes, network = self.choice.best
        if network is not None:
            source = {"training_episodes": episodes} if episodes else {}
            self.save("best.pt", step, {"model": network}, score=score, **source)
            self.choice.best = self.choice.best._replace(network=None)
