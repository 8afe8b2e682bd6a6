"""Film an episode beside what the agent thinks: where it looks, what it wants, what it expects.

python tools/watch.py pretrained/a3c_discrete.pt -o pong.mp4
python tools/watch.py pretrained/ddqn_atari.pt -o pong.gif --start 600 --steps 78
python tools/watch.py runs/mine --script mine.py -o mine.mp4
"""

import argparse
import contextlib
import functools
import itertools
import shlex
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
import torch
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from common.checkpoint import load_checkpoint, restore
from common.cli import refuse, with_exit_code
from common.envs import gym_make, on_atari
from common.flags import count, size
from common.spaces import check_spaces
from common.utils import UsageError, say, seed_everything, seed_for
from common.video import ATARI_FPS, GIF_FRAMES, in_colour, video_file
from tools.loading.scripts import load_agent
from tools.watching.slide import Film, Slide, with_heat
from tools.watching.thoughts import READERS, MindReader, background_of, frames_of, normalizer_of

FOR_THE_SCRIPT = ["env", "env_kwargs", "max_episode_steps", "seed"]
SALIENCY = "Pixels that decide the action"


def drawn_if_it_can(args: argparse.Namespace) -> gym.Env:
    with contextlib.closing(gym_make(args)) as env:
        can = "rgb_array" in env.metadata.get("render_modes", [])
    return gym_make(args, "rgb_array" if can else None)


def as_picture(image: np.ndarray) -> np.ndarray:
    """(H, W, C) of any scale, as RGB. The last of several planes is the newest."""
    planes = image[..., -3:] if image.shape[2] % 3 == 0 else image[..., [-1, -1, -1]]
    low, high = min(planes.min(), 0), planes.max()
    return (255 * ((planes - float(low)) / (float(high - low) or 1))).astype(np.uint8)


class Camera:
    """The pictures of each step: the game, and any image that the agent sees."""

    def __init__(self, env: Any, seed: int) -> None:
        self.env, self.fps, self.captions = env, ATARI_FPS, [SALIENCY]
        if env.spaces.atari:
            self.twin = in_colour(env)
            self.screens = self.twin.reset(seed)
        else:
            self.game = env.envs[0].env
            self.fps = self.game.metadata.get("render_fps") or ATARI_FPS
            self.captions = [""] * bool(self.game.render_mode) + [SALIENCY] * bool(
                env.spaces.images
            )

    def pictures(self, observation: np.ndarray) -> list[np.ndarray]:
        spaces = self.env.spaces
        if spaces.atari:
            return [self.screens[0, 0]]
        game = [self.game.render()] if self.game.render_mode else []
        return game + ([as_picture(frames_of(observation, spaces))] if spaces.images else [])

    def follow(self, action: np.ndarray) -> None:
        if self.env.spaces.atari:
            self.screens = self.twin.step(action).observation

    def over_the_picture(self, heat: np.ndarray) -> np.ndarray:
        """A network that crops Atari's screen sees its rows 35 to 195."""
        if self.env.spaces.atari and self.env.rows.start:
            return np.pad(cv2.resize(heat, (160, 160)), [(35, 15), (0, 0)])
        return heat


def action_names(env: Any) -> list[str]:
    spaces = env.spaces
    if spaces.atari:
        return [button.name.replace("FIRE", "\nFIRE").strip() for button in env.buttons]
    if spaces.low is not None:
        return [f"a{i}" for i in range(spaces.actions)]
    game = env.envs[0].env.unwrapped
    names = game.get_action_meanings() if hasattr(game, "get_action_meanings") else []
    numbers = spaces.env_actions(np.arange(spaces.actions))
    return list(map(str, names if len(names) == spaces.actions else numbers))


def returns_that_followed(
    rewards: np.ndarray, terminal: np.ndarray, last_value: float, gamma: float
) -> np.ndarray:
    """As a critic learns them: none crosses a terminal state, and a truncation bootstraps."""
    returns = rewards.astype(float)
    if not terminal[-1] and np.isfinite(last_value):
        returns[-1] = last_value
    for t in reversed(range(len(returns) - 1)):
        returns[t] += gamma * ~terminal[t] * returns[t + 1]
    return returns


def as_learned(rewards: np.ndarray, terminal: np.ndarray, network: Any, args: Any) -> np.ndarray:
    """Rewards in the units of the agent's values."""
    normalizer = normalizer_of(network)
    if getattr(args, "clip_rewards", False):
        rewards = rewards.clip(-1, 1)
    if args.normalize or on_atari(args):
        rewards = np.asarray(normalizer.scaled(torch.tensor(rewards), torch.tensor(terminal)))
    return rewards * getattr(args, "reward_scale", 1)


def play(
    mind: MindReader, env: Any, args: Any, seed: int, keep: Callable[..., None], title: str
) -> Film:
    """One episode. `keep(t, observation, action, heat)` takes what is too large to hold."""
    observation, steps = env.reset(seed), []
    for t in tqdm(itertools.count(), "playing", unit="step", disable=None):
        action, thought, heat = mind.choose(observation)
        keep(t, observation, action, heat)
        step = env.step(action)
        steps.append((action[0], step.reward[0], step.terminal[0], *thought))
        observation = step.observation
        if step.restarted[0]:
            break
    actions, rewards, terminal, bars, spreads, values, states = map(
        np.array, zip(*steps, strict=True)
    )
    learned = as_learned(rewards, terminal, mind.policy.network, args)
    returns = returns_that_followed(learned, terminal, values[-1], args.gamma)
    numbers = actions, bars, spreads, values, returns, states, rewards.cumsum() - rewards
    return Film(title, mind.title, action_names(env), *numbers)


def film(mind: MindReader, env: Any, args: Any, seed: int, out: Path, wanted: range) -> None:
    """The pictures wait on disk until the episode is over, and its returns are known."""
    camera, peaks = Camera(env, seed), []
    with video_file(out, camera.fps) as show, tempfile.TemporaryDirectory() as folder:

        def keep(t: int, observation: np.ndarray, action: np.ndarray, heat: Any) -> None:
            if t in wanted:
                peaks.append(0 if heat is None else heat.max())
                heat = () if heat is None else camera.over_the_picture(heat)
                np.savez_compressed(Path(folder, str(t)), *camera.pictures(observation), heat=heat)
            camera.follow(action)

        numbers = play(mind, env, args, seed, keep, f"{env.name}, {args.script}")
        if not peaks:
            raise UsageError(f"--start is past the episode's {len(numbers.values)} steps")
        slide = Slide(numbers, camera.captions, dpi=75 if out.suffix == ".gif" else 100)
        brightest = np.quantile(peaks, 0.6) or 1  # one scale for the whole film
        for t in tqdm(wanted[: len(peaks)], "drawing", unit="frame", disable=None):
            with np.load(Path(folder, f"{t}.npz")) as kept:
                pictures = [kept[f"arr_{i}"] for i in range(len(camera.captions))]
                if (heat := kept["heat"]).size:
                    pictures[-1] = with_heat(pictures[-1], heat / np.float32(brightest))
            show(slide.draw(t, pictures))
    say(f"wrote {out}: {len(peaks):,} of the episode's {len(numbers.values):,} steps")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("checkpoint", type=Path, help="a file, or a run folder")
    add("-o", "--out", type=Path, required=True, help="an .mp4 or a .gif")
    add("--script", type=Path, help="the edited script that trained it")
    add("--start", type=count, default=0, help="the first step to show")
    add("--steps", type=size, help=f"how many to show: all, or in a .gif at most {GIF_FRAMES}")
    add("--deterministic", action="store_true", help="take the best or likeliest action")
    for name in FOR_THE_SCRIPT:
        add(f"--{name.replace('_', '-')}", help="as for the script's --eval")
    parser.error = refuse  # type: ignore[method-assign]
    return parser


@with_exit_code
def main(argv: Sequence[str] | None = None) -> None:
    given = make_parser().parse_args(argv)
    path, out = given.checkpoint, given.out.absolute()
    checkpoint = load_checkpoint(path)
    if (script := checkpoint["script"]) not in READERS:
        raise UsageError(f"{path} is a checkpoint of {script}.py, whose outputs are not known here")
    if script == "rdpg" and (path / "latest.pt").is_file():  # only this has the critic
        checkpoint = load_checkpoint(path := path / "latest.pt")
    names, policy = load_agent(path, script, given.script)
    typed = [f"--{k.replace('_', '-')}={x}" for k in FOR_THE_SCRIPT if (x := vars(given)[k])]
    try:
        args = names["parse_args"](["--eval", str(path), *typed])
    except ValueError as error:  # its advice is a command of the script's
        raise UsageError(str(error).replace(f"--eval {shlex.quote(str(path))} ", "")) from error
    critic = None
    if "critic" in checkpoint:
        restore(critic := names["Critic"](policy.spaces, args), checkpoint, "critic")
        critic.eval()

    seed = seed_for(args.seed, "evaluation")  # so this is the first episode of --eval
    policy.rng, policy.deterministic = np.random.default_rng(seed), given.deterministic
    most = GIF_FRAMES if out.suffix == ".gif" else 10**12
    wanted = range(given.start, given.start + min(given.steps or most, most))
    make_env = None if on_atari(args) else functools.partial(drawn_if_it_can, args)
    torch.set_num_threads(1)  # one observation at a time is too little to share out
    seed_everything(seed)
    with contextlib.closing(names["build_envs"](args, make_env, training=False)) as env:
        check_spaces(policy.spaces, env.spaces)
        mind = MindReader(policy, script, background_of(env, policy.network, seed), critic)
        film(mind, env, args, seed, out, wanted)


if __name__ == "__main__":
    sys.exit(main())
