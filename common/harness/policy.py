"""A trained agent at play: in a user's program, within a run, or for `--eval`."""

import argparse
import contextlib
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from common.harness.checkpoint import agent_file, load_checkpoint, restore
from common.harness.exits import say
from common.harness.inputs import as_input
from common.machine import place_on
from common.probe import OutputsOn
from common.spaces import Spaces
from common.step import Envs, Episode

SECONDS_BETWEEN_NOTES = 5
MakeNetwork = Callable[[Spaces, argparse.Namespace], nn.Module]


class BasePolicy:
    """`reset` at the start of an episode, then `act` on each observation.

    A script supplies `choose`, and `reset` if its agent has a memory.
    """

    def __init__(
        self, network: Any, spaces: Spaces, seed: int | None = None, deterministic: bool = False
    ) -> None:
        self.deterministic = deterministic
        self.network, self.spaces, self.rng = network, spaces, np.random.default_rng(seed)
        self.reset()

    @classmethod
    def load(
        cls,
        path: str | Path,
        script: str,
        make: MakeNetwork,
        outputs_on: OutputsOn,
        seed: int | None = None,
        deterministic: bool = False,
    ) -> Self:
        checkpoint = load_checkpoint(agent_file(path), script)
        spaces = Spaces(**checkpoint["spaces"])
        network = make(spaces, argparse.Namespace(**checkpoint["config"]))
        place_on("cpu", network)
        restore(network, checkpoint, "model", outputs_on)
        return cls(network, spaces, seed, deterministic)

    def reset(self) -> None:
        """Forget the episode so far."""

    def choose(self, observation: np.ndarray) -> np.ndarray:
        """A batch of one observation to its action, both as a batch of environments has them."""
        raise NotImplementedError

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """An observation to an action, both as the environment itself has them."""
        seen = as_input(observation, self.spaces, action_mask)
        actions = self.spaces.env_actions(self.choose(seen))
        return actions[0] if isinstance(actions, list) else actions[0, ...]  # an array even if 0-d


@contextlib.contextmanager
def global_generators_set_aside(seed: int) -> Iterator[None]:
    """An environment that draws from them then changes nothing in training by being evaluated."""
    pythons, numpys, torchs = random.getstate(), np.random.get_state(), torch.get_rng_state()
    torch.default_generator.manual_seed(seed)  # a batch's `reset` seeds the other two
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        torch.set_rng_state(torchs)


def play_episodes(
    policy: BasePolicy, env: Envs, wanted: int, seed: int, stop: Callable[[], bool] = bool
) -> list[Episode]:
    """Play whole episodes one after another, on a random stream that training never sees."""
    episodes: list[Episode] = []
    steps, noted = 0, time.monotonic()
    with global_generators_set_aside(seed):
        observation = env.reset(seed)
        while len(episodes) < wanted and not stop():
            step = env.step(policy.choose(observation))
            observation, steps = step.observation, steps + 1
            episodes += step.episodes
            if step.restarted[0]:
                policy.reset()
            if time.monotonic() > noted + SECONDS_BETWEEN_NOTES:
                say(f"evaluating: {len(episodes)} of {wanted} episodes, {steps} steps")
                noted = time.monotonic()
    return episodes
