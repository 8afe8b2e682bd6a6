"""A trained agent at play: in a user's program, within a run, or for --eval."""

import argparse
import contextlib
import functools
import json
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, Self

import numpy as np
import torch

from common.checkpoint import load_checkpoint, restore
from common.envs import Envs, Episode, gym_make, on_atari
from common.networks import place_on
from common.spaces import Spaces, check_spaces, part_of
from common.utils import say, seed_everything, seed_for
from common.video import showing


class BasePolicy:
    """`reset` at the start of an episode, then `act` on each observation."""

    def __init__(
        self, network: Any, spaces: Spaces, seed: int | None = None, deterministic: bool = False
    ) -> None:
        self.network, self.spaces, self.deterministic = network.eval(), spaces, deterministic
        self.rng = np.random.default_rng(seed)
        self.reset()

    @classmethod
    def load(cls, path: str | Path, script: str, network_class: Any, *options: Any) -> Self:
        checkpoint = load_checkpoint(path, script)
        spaces = Spaces(**checkpoint["spaces"])
        network = network_class(spaces, argparse.Namespace(**checkpoint["config"]))
        place_on("cpu", network)
        restore(network, checkpoint)
        return cls(network, spaces, *options)

    def reset(self) -> None:
        """Forget the episode so far."""

    def choose(self, observation: np.ndarray) -> np.ndarray:
        """A batch of one observation to its action, both as a batch of environments has them."""
        raise NotImplementedError

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """An observation to an action, both as the environment itself has them."""
        actions = self.spaces.env_actions(self.choose(self.as_input(observation, action_mask)))
        return actions[0] if isinstance(actions, list) else actions[0, ...]  # an array even if 0-d

    def as_input(self, observation: Any, mask: Any) -> np.ndarray:
        spaces, paths = self.spaces, [part["path"][:1] for part in self.spaces.parts]
        if type(observation) is tuple and isinstance(observation[-1], dict) and [0] not in paths:
            raise ValueError("act takes the observation alone: observation, info = env.reset()")
        if spaces.mask and mask is None and isinstance(observation, Mapping):
            mask = observation.get("action_mask")
        if bool(spaces.mask) != (mask is not None):
            raise ValueError(f"the policy takes {'an' if spaces.mask else 'no'} action_mask")
        if spaces.atari:
            frames = {"path": [], "shape": spaces.observation, "pixels": True}
            return flat_part(observation, frames).reshape(1, *spaces.observation).astype(np.uint8)
        size = spaces.flat_size
        if spaces.parts and getattr(observation, "shape", None) != (size,):  # not yet flat
            observation = np.concatenate([flat_part(observation, part) for part in spaces.parts])
        if np.size(observation) != size:
            raise ValueError(f"the policy takes {size} numbers, not {np.size(observation)}")
        flat = np.append(observation, spaces.flat_mask(mask) if spaces.mask else [])[None]
        if not (abs(flat) <= np.finfo(np.float32).max).all():  # a memory would keep it for ever
            raise ValueError("NaN or infinity in the observation")
        if spaces.mask and not spaces.has_legal_action(flat).all():
            raise ValueError("the action_mask leaves no legal action")
        return spaces.images_first(flat.astype(np.float32))


def flat_part(observation: Any, part: dict[str, Any]) -> np.ndarray:
    """gymnasium.spaces.flatten, for one of `Spaces.parts`."""
    value = part_of(observation, part)
    if value.squeeze().shape != tuple(side for side in part["shape"] if side != 1):
        raise ValueError(f"the policy takes shape {tuple(part['shape'])}, not {value.shape}")
    if "choices" not in part:
        return value.ravel()
    chosen = [*zip(value.ravel() - part["first"], part["choices"], strict=True)]
    if not all(0 <= choice < choices for choice, choices in chosen):
        raise ValueError(f"{value} is outside the space that the policy learned")
    return np.concatenate([np.arange(choices) == choice for choice, choices in chosen])


@contextlib.contextmanager
def own_random_streams(seed: int) -> Iterator[None]:
    """So that evaluation changes nothing in training, even if an environment draws from these."""
    with contextlib.ExitStack() as stack, torch.random.fork_rng(devices=[]):
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        seed_everything(seed)
        yield


def play_episodes(
    policy: BasePolicy, env: Envs, wanted: int, seed: int, watch: Callable[..., Any] | None = None
) -> list[Episode]:
    """Whole episodes, one after another. `watch(observation, action)` ends the play with True."""
    episodes: list[Episode] = []
    observation = env.reset(seed)
    while len(episodes) < wanted:
        action = policy.choose(observation)
        if watch and watch(observation, action):
            break
        step = env.step(action)
        observation = step.observation
        episodes += step.episodes
        if step.restarted[0]:
            policy.reset()
    return episodes


def play(args: argparse.Namespace, policy: BasePolicy, build_envs: Callable[..., Envs]) -> None:
    """--eval. The scores are the last line of standard output, as JSON."""
    seed = seed_for(args.seed, "evaluation")
    policy.rng, policy.deterministic = np.random.default_rng(seed), args.deterministic
    place_on(getattr(args, "device", "cpu"), policy.network)
    drawn = functools.partial(gym_make, args, "rgb_array" if args.video else "human")
    make_env = drawn if (args.video or args.render) and not on_atari(args) else None
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # one observation at a time is too little to share out
        video = args.video and Path(args.video).absolute()  # before a simulator changes folder
        seed_everything(seed)
        env = stack.enter_context(contextlib.closing(build_envs(args, make_env, training=False)))
        check_spaces(policy.spaces, env.spaces)
        watch = stack.enter_context(showing(env, seed, video, args.render))
        say(env.description)
        episodes = play_episodes(policy, env, args.eval_episodes, seed, watch)
    returns = [episode.score for episode in episodes]
    result = {"env": args.env, "episodes": len(returns), "mean": fmean(returns)}
    result |= {"std": pstdev(returns), "returns": returns}
    for key in dict.fromkeys(key for episode in episodes for key in episode.info):
        result[f"info/{key}"] = fmean(x.info[key] for x in episodes if key in x.info)
    print(json.dumps(result), flush=True)
