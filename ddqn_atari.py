"""Double DQN, for Atari and other Discrete actions (van Hasselt et al. 2016, arXiv:1509.06461).

Q-learning moves Q(s, a) towards r + gamma * max Q(s', .). A maximum over noisy estimates is too
high, so Double DQN lets the online network choose the action and the target network value it:

    y = r + gamma * Q_target(s', argmax_a Q_online(s', a))

    python ddqn_atari.py --env Pong --preset fast --target-return 18 --run-dir runs/pong
    python ddqn_atari.py --eval runs/pong/latest.pt --eval-episodes 1 --video pong.mp4
    python ddqn_atari.py --env CartPole-v1

Unlike the paper, Atari's defaults run 10M steps rather than 50M, use Adam rather than RMSprop, and
go on lowering epsilon below 0.1. `--preset fast` adds a small network, a dueling head, n-step
returns, many games at once, a falling learning rate and a Polyak-averaged target network. Any other
task gets the `general` preset, which also normalises observations and rewards.

Shapes: N games, B transitions in a batch, n steps in a transition, A actions.

As one file: python tools/bundle.py ddqn_atari.py --bare -o my_ddqn.py
"""

import argparse
import copy
import functools
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import common.startup  # noqa: F401

# Torch's idle threads spin on the cores that the emulator needs. It reads this once, as it loads.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

import numpy as np
import torch
from torch import Tensor, nn

from common.atari import AtariBatch
from common.discrete_envs import LAYOUTS, DiscreteBatch
from common.envs import MakeEnv
from common.errors import UsageError
from common.flags import (
    FlagParser,
    count,
    decay_rate,
    fraction,
    in_notebook,
    positive,
    positive_count,
)
from common.frame_replay import FrameReplay, Transitions
from common.ids import atari_game
from common.machine import cpu_count, pick_device, tune_process
from common.normalizer import Normalizer
from common.step import Envs, Episode, Report

SCRIPT = "ddqn_atari"
Batch: TypeAlias = "AtariBatch | DiscreteBatch"
FRAME_SIZE = {"nature": 84, "small": 42}
LR_AND_EPS = {"adam": (1e-4, 1e-5), "rmsprop": (1e-4, 1e-5)}  # unless flags say otherwise

PRESETS: dict[str, dict[str, Any]] = {
    "classic": {},  # the defaults below
    "fast": {
        "network": "small",
        "dueling": True,
        "num_envs": 32,
        "n_step": 6,
        "buffer_size": 30_000,
        "batch_size": 64,
        "burnin": 4_000,
        "train_every": 32,
        "sync_every": 1_000,  # only under --target-tau 0
        "target_tau": 0.05,
        "lr": 7e-4,
        "lr_halved_at": 300_000,
        "eps_min": 0.003,
        "eps_decay_over": 15_000,
        "total_steps": 4_000_000,
        "eval_every": 0,
    },
    "general": {  # for any task but Atari
        "dueling": True,
        "num_envs": 16,
        "n_step": 5,
        "buffer_size": 100_000,
        "batch_size": 64,
        "burnin": 1_000,
        "train_every": 16,
        "target_tau": 0.02,
        "lr": 1e-3,
        "lr_halved_at": 100_000,
        "eps_min": 0.02,
        "eps_decay_over": 20_000,
        "total_steps": 400_000,
        "eval_every": 0,
    },
}


def parse_flags(parser: FlagParser, argv: Sequence[str] | None) -> argparse.Namespace:
    parser.set_defaults(env="BreakoutNoFrameskip-v4", preset="classic", total_steps=10_000_000)
    switch = argparse.BooleanOptionalAction
    # fmt: off
    add = parser.add_argument_group("Double DQN (cadences count steps over all games)").add_argument
    add("--network", choices=list(FRAME_SIZE), default="nature", help="84x84 or 42x42 frames")
    add("--dueling", action=switch, default=False, help="learn Q as value plus advantage")
    add("--double", action=switch, default=True, help="--no-double is plain DQN")
    add("--num-envs", type=positive_count, default=1, help="games played at once")
    add("--n-step", type=positive_count, default=1, help="rewards summed before bootstrapping")
    add("--gamma", type=fraction, default=0.99, help="discount")
    add("--buffer-size", type=positive_count, default=1_000_000, help="steps in the replay memory")
    add("--batch-size", type=positive_count, default=32, help="transitions in an update")
    add("--warmup", "--burnin", dest="burnin", type=count, default=50_000,
        help="random steps stored before the first update")
    add("--train-every", type=positive_count, default=4, help="steps between updates")
    add("--sync-every", type=positive_count, default=10_000, help="steps between target copies")
    add("--target-tau", type=fraction, default=0.0, help="soft updates in their place; 0 for none")
    add = parser.add_argument_group("tasks other than Atari").add_argument
    add("--normalize", action=switch, default=True, help="rescale observations and rewards")
    add("--image-layout", choices=LAYOUTS, default="auto", help="flat gets no convolutions")
    add = parser.add_argument_group("exploration").add_argument
    add("--eps-initial", type=fraction, default=1.0, help="epsilon when the warm-up ends")
    add("--eps-min", type=fraction, default=0.1, help="epsilon after a quick linear decay")
    add("--eps-decay-over", type=count, default=1_000_000, help="steps of that decay")
    add("--eps-final", type=fraction, default=0.01, help="after a slow one; at most --eps-min")
    add("--eps-final-over", type=count, default=24_000_000, help="steps of that decay")
    add = parser.add_argument_group("optimiser").add_argument
    add("--optimizer", choices=list(LR_AND_EPS), default="adam", help="update rule")
    add("--lr", type=positive, help="learning rate; 1e-4 if not given")
    add("--lr-halved-at", type=count, default=0, help="N in lr / (1 + step / N); 0 for never")
    add("--optimizer-eps", type=positive, help="in the denominator; 1e-5 if not given")
    add("--beta2", type=decay_rate, default=0.999, help="decay of squared gradients; RMSprop: 0.95")
    add("--alpha", type=decay_rate, default=0.95, help="an older name of --beta2, for RMSprop only")
    add("--momentum", type=decay_rate, default=0.0, help="RMSprop's momentum")
    add("--centered", action=switch, default=False, help="RMSprop subtracts the squared mean")
    # fmt: on
    if "sync_every" in parser.given(argv):  # hard updates, unless --target-tau is typed as well
        argv = ["--target-tau", "0", *(sys.argv[1:] if argv is None else argv)]
    if not atari_game(parser.parse(argv).env):  # the other two presets are made for Atari
        parser.set_defaults(preset="general")
        parser.presets = PRESETS | {"fast": PRESETS["general"]}
    args, given = parser.parse(argv), parser.given(argv)  # all settings, and those that were typed
    default_lr, default_eps = LR_AND_EPS[args.optimizer]
    args.lr = args.lr or default_lr
    args.optimizer_eps = args.optimizer_eps or default_eps
    if args.optimizer == "rmsprop":
        args.alpha = given.get("beta2", args.alpha)
    elif given.keys() & {"alpha", "momentum", "centered"}:
        raise UsageError("--alpha, --momentum and --centered need --optimizer rmsprop")
    return args


def nature_encoder() -> tuple[nn.Sequential, int]:
    """DQN's layers for 84x84 frames (Mnih et al. 2015), and the number of features they give."""
    return nn.Sequential(
        nn.Conv2d(4, 32, 8, stride=4), nn.ReLU(),  # (N, 32, 20, 20)
        nn.Conv2d(32, 64, 4, stride=2), nn.ReLU(),  # (N, 64, 9, 9)
        nn.Conv2d(64, 64, 3, stride=1), nn.ReLU(),  # (N, 64, 7, 7)
        nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(),
    ), 512  # fmt: skip


def init_orthogonal(module: nn.Module, gain: float) -> None:
    """Orthogonal weights, which preserve the activations' norm, and biases of 0."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class QNetwork(nn.Module):
    """Four stacked frames, or the observation that `spaces` describes, to one value an action."""

    mean_frame: Tensor

    def __init__(
        self, num_actions: int, network: str = "nature", dueling: bool = False, spaces: Any = None
    ) -> None:
        super().__init__()
        self.dueling, self.atari = dueling, not spaces or len(spaces["observation"]) == 3
        if self.atari:  # the input is (frames - mean_frame) / scale. "nature" has no mean frame
            self.trunk, features = ENCODERS[network]()
            self.register_buffer("mean_frame", torch.zeros([FRAME_SIZE[network]] * 2))
            self.scale = 255.0 if network == "nature" else 16.0
        else:
            size, images = spaces["observation"][0], spaces.get("images", ())
            self.normalizer = Normalizer(size, images)
            self.trunk, features = general_encoder(size, images)
        # A dueling head has one more output: the state's value, and then each action's advantage.
        self.head = nn.Linear(features, num_actions + 1 if dueling else num_actions)
        if nature := self.atari and network == "nature":
            init_orthogonal(self.trunk, gain=math.sqrt(2))  # torch's own shrinks the activations
        init_orthogonal(self.head, gain=1.0 if nature else 0.01)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # quicker on a CPU

    def forward(self, frames: Tensor) -> Tensor:  # (N, 4, H, W) uint8, or (N, size)
        if self.atari:
            output = self.head(self.trunk(scaled_pixels(frames, self.mean_frame, self.scale)))
        else:
            output = self.head(self.trunk(self.normalizer(frames)))
        if not self.dueling:
            return output  # (N, A)
        value, advantage = output[:, :1], output[:, 1:]
        return value + advantage - advantage.mean(dim=1, keepdim=True)


class Agent(NamedTuple):
    player: QNetwork  # whichever of the next two is evaluated and saved as the result
    online: QNetwork
    target: QNetwork
    optimizer: torch.optim.Optimizer


def epsilon_at(step: int, burnin: int, initial: float, *falls: tuple[float, int]) -> float:
    """Piecewise linear: 1 in the warm-up, then from `initial` through each (end value, steps)."""
    if step < burnin:
        return 1.0
    epsilon, elapsed = initial, step - burnin
    for level, steps in falls:
        if elapsed < steps:
            return epsilon + (level - epsilon) * elapsed / steps
        epsilon, elapsed = level, elapsed - steps
    return epsilon


@torch.no_grad()
def epsilon_greedy(
    network: QNetwork, frames: np.ndarray, epsilon: float, rng: np.random.Generator
) -> np.ndarray:
    """For each game a random action with probability `epsilon`, and otherwise the best."""
    outputs = network.head.out_features
    num_actions = outputs - 1 if network.dueling else outputs
    action = rng.integers(num_actions, size=len(frames))  # (N,)
    greedy = rng.random(len(frames)) >= epsilon
    if greedy.any():
        best = network(torch.tensor(frames)).argmax(dim=1).cpu().numpy()
        action = np.where(greedy, best, action)
    return action


def n_step_return(
    rewards: Tensor, steps: Tensor, terminal: Tensor, gamma: float
) -> tuple[Tensor, Tensor]:
    """The discounted sum of (B, n) rewards, and the discount of the value that follows: both (B,).

    `steps` (B,) is n, or fewer where an episode ended. The rewards after that are 0. `terminal`
    (B,) is True where it ended in a terminal state, and not at a time limit.
    """
    powers = gamma ** torch.arange(rewards.shape[1], device=rewards.device)
    discount = torch.where(terminal, 0.0, gamma**steps)  # a terminal state has no value
    return (rewards * powers).sum(dim=1), discount


def double_q_target(
    reward: Tensor, discount: Tensor, chooser_q: Tensor, target_q: Tensor
) -> Tensor:
    """One network's Q(s', .) picks the next action, and the other's says what it is worth.

    `reward` and `discount` are (B,), and `chooser_q` and `target_q` are (B, A).
    """
    best = chooser_q.argmax(dim=1, keepdim=True)  # (B, 1)
    return reward + discount * target_q.gather(1, best).squeeze(1)  # (B,)


def falling(start: float, step: int, halved_at: int) -> float:
    """Inverse time decay: half of `start` at step `halved_at`, a third at twice that, and so on."""
    return start / (1 + step / halved_at) if halved_at else start


def times_due(every: int, step: int, stride: int) -> int:
    """The multiples of `every` in the last `stride` steps. `step % every == 0` would miss some."""
    return step // every - (step - stride) // every


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak averaging: move each of the target's weights a share `tau` of the way."""
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.lerp_(new, tau)


def update(
    online: QNetwork,
    target: QNetwork,
    optimizer: torch.optim.Optimizer,
    batch: Transitions,
    gamma: float,
    double: bool = True,
) -> dict[str, float]:
    """One gradient step on the mean Huber loss between Q(s, a) and its n-step target.

    Without `double` the target network also chooses the next action, as in plain DQN.
    """
    tensor = functools.partial(torch.as_tensor, device=next(online.parameters()).device)
    frames, next_frames = tensor(batch.observation), tensor(batch.next_observation)  # (B, 4, H, W)
    action, rewards = tensor(batch.action), tensor(batch.rewards)  # (B,), (B, n)
    steps, terminal = tensor(batch.steps), tensor(batch.terminal)  # (B,)

    with torch.no_grad():
        reward, discount = n_step_return(rewards, steps, terminal, gamma)
        target_q = target(next_frames)  # (B, A)
        chooser_q = online(next_frames) if double else target_q
        y = double_q_target(reward, discount, chooser_q, target_q)
    q = online(frames).gather(1, action.unsqueeze(1)).squeeze(1)  # (B,)
    loss = nn.functional.huber_loss(q, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return {"loss": loss.item(), "mean_q": q.mean().item()}


def learn(
    args: argparse.Namespace, games: Batch, agent: Agent, seed: int, step: int = 0
) -> Iterator[Report]:
    """Act, learn and store, for ever. Yields after each step of the N games."""
    _, online, target, optimizer = agent
    rng, num_envs = np.random.default_rng(seed), games.num_envs
    quick_fall = args.eps_min, args.eps_decay_over
    slow_fall = min(args.eps_final, args.eps_min), args.eps_final_over
    frames = games.reset(seed)
    replay = FrameReplay(args.buffer_size, num_envs, frames.shape[1:], args.n_step, frames.dtype)
    while True:
        epsilon = epsilon_at(step, args.burnin, args.eps_initial, quick_fall, slow_fall)
        action = epsilon_greedy(online, frames, epsilon, rng)
        games.send(action + games.spaces.get("start", 0))  # Atari plays on while the network learns

        losses = {}
        if len(replay) >= max(args.burnin, 1):  # not `step`, which need not start at 0
            optimizer.param_groups[0]["lr"] = falling(args.lr, step, args.lr_halved_at)
            for _ in range(times_due(args.train_every, step, num_envs)):
                batch = replay.sample(args.batch_size, rng)
                if not online.atari:  # scaled here and not when stored, since the scale moves
                    batch = batch._replace(rewards=online.normalizer.scaled(batch.rewards))
                losses = update(online, target, optimizer, batch, args.gamma, args.double)
                if args.target_tau:
                    soft_update(target, online, args.target_tau)

        result = games.receive()
        reward = np.sign(result.reward) if online.atari else result.reward  # clipped to -1, 0, 1
        replay.add(frames, action, reward, result)
        if not online.atari:
            online.normalizer.see(result)
        frames = result.observation
        step += num_envs
        if not args.target_tau and times_due(args.sync_every, step, num_envs):
            target.load_state_dict(online.state_dict())  # a hard update
        yield Report(num_envs, result.episodes, {"epsilon": epsilon, **losses})


def build_envs(
    args: argparse.Namespace, make_env: MakeEnv | None = None, training: bool = True
) -> Batch:
    """`make_env` stands in for --env. Without `training`, one copy to evaluate on."""
    num_envs = args.num_envs if training else 1
    options = {"env_kwargs": args.env_kwargs, "max_episode_steps": args.max_episode_steps}
    if make_env or not atari_game(args.env):
        options |= {"make_env": make_env, "training": training}
        return DiscreteBatch(args.env, num_envs, args.image_layout, **options)
    size, threads = FRAME_SIZE[args.network], thread_count(args.network)
    return AtariBatch(args.env, num_envs, size, threads=threads, **options)


def make_optimizer(network: QNetwork, args: argparse.Namespace) -> torch.optim.Optimizer:
    weights, eps = network.parameters(), args.optimizer_eps
    if args.optimizer == "adam":  # fused is one pass over the weights in place of ten
        betas = 0.9, getattr(args, "beta2", 0.999)  # settings from before --beta2 lack it
        return torch.optim.Adam(weights, args.lr, betas, eps, fused=True)
    return torch.optim.RMSprop(
        weights, args.lr, args.alpha, eps, momentum=args.momentum, centered=args.centered
    )


def build_agent(args: argparse.Namespace, games: Batch, seed: int, step: int = 0) -> Agent:
    if args.burnin > args.buffer_size:
        raise UsageError(f"--warmup {args.burnin} must fit in --buffer-size {args.buffer_size}")
    tune_process(thread_count(args.network) if isinstance(games, AtariBatch) else 1)
    torch.manual_seed(seed)
    online = QNetwork(games.num_actions, args.network, args.dueling, games.spaces)
    if isinstance(games, AtariBatch) and args.network != "nature" and step == 0:
        online.mean_frame.copy_(torch.from_numpy(games.mean_frame(seed)))  # later it is loaded
    target = copy.deepcopy(online.to(pick_device(args.device)))
    if not online.atari:
        online.normalizer.gamma = args.gamma if args.normalize else None
        target.normalizer = online.normalizer  # both must read an observation alike
    player = target if args.target_tau else online  # an average of recent weights is steadier
    return Agent(player, online, target, make_optimizer(online, args))


# ---- For any task but Atari ----


class Convolutions(nn.Module):
    """Turns each (H, W, C) image that the observation starts with into features. The rest stays."""

    def __init__(self, size: int, images: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.images, self.stacks = images, nn.ModuleList()
        self.features = size - sum(map(math.prod, images))
        self.sizes = [*map(math.prod, images), self.features]
        for height, width, channels in images:
            stride = min(math.ceil(max(height, width) / 16), height, width)
            layers = nn.Sequential(nn.Conv2d(channels, 16, stride + 2, stride, 1), nn.ReLU())
            blank = torch.zeros(channels, height, width)
            while max((maps := layers(blank)).shape[1:]) > 10:  # halve them until they are small
                layers.extend([nn.Conv2d(len(maps), 32, 3, stride=2, padding=1), nn.ReLU()])
            self.stacks.append(layers)
            self.features += maps.numel()

    def forward(self, observation: Tensor) -> Tensor:  # (N, size) to (N, features)
        parts = list(observation.split(self.sizes, dim=1))
        for i, layers in enumerate(self.stacks):
            parts[i] = layers(parts[i].unflatten(1, self.images[i]).permute(0, 3, 1, 2)).flatten(1)
        return torch.cat(parts, dim=1)


def general_encoder(size: int, images: Sequence[Sequence[int]]) -> tuple[nn.Sequential, int]:
    convolutions = Convolutions(size, images)
    dense = nn.Sequential(
        nn.Linear(convolutions.features, 128), nn.ReLU(),
        nn.Linear(128, 128), nn.LayerNorm(128), nn.ReLU(),
    )  # fmt: skip
    return nn.Sequential(convolutions, dense) if images else dense, 128


# ---- What only makes it quicker: threads, memory layout and a smaller encoder ----


def thread_count(network: str) -> int:
    """A small network shares the cores with the games, half each. A large one needs them all."""
    return cpu_count() if network == "nature" else max(cpu_count() // 2, 1)


def scaled_pixels(frames: Tensor, mean_frame: Tensor, scale: float) -> Tensor:
    """(frames - mean_frame) / scale. Subtraction is quick only if both have one memory layout."""
    frames = frames.to(mean_frame.device, memory_format=torch.channels_last)
    background = mean_frame.expand_as(frames[:1]).contiguous(memory_format=torch.channels_last)
    return (frames - background).div_(scale)


def small_encoder() -> tuple[nn.Sequential, int]:
    """For 42x42 frames."""
    return nn.Sequential(
        nn.Conv2d(4, 16, 4, stride=2), nn.ReLU(),  # (N, 16, 20, 20)
        nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(),  # (N, 32, 9, 9)
        nn.Flatten(), nn.Linear(2592, 128), nn.LayerNorm(128), nn.ReLU(),
    ), 128  # fmt: skip


ENCODERS = {"nature": nature_encoder, "small": small_encoder}


# ---- Running it: run folder, checkpoints, evaluation and video. The algorithm ends above. ----

from common import harness  # noqa: E402


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = harness.Parser(SCRIPT, __doc__, PRESETS)
    parser.set_defaults(save_every=50_000, eval_every=250_000)
    return parse_flags(parser, argv)


def train(args: argparse.Namespace, make_env: MakeEnv | None = None) -> Path:
    """Train until a stopping flag says otherwise, and return the run folder."""
    with harness.Run(args, make_env, parse_args) as run:
        if run.complete:
            return run.folder
        args = run.args
        games = run.own(build_envs(args, run.unless_atari))
        run.check_replay(harness.replay_bytes(args.buffer_size, games.spaces), args.burnin)
        if args.eval_every:
            eval_game = run.own(build_envs(args, run.unless_atari, training=False))
        agent = build_agent(args, games, run.seed, run.step)
        run.start(games, agent)
        reports = harness.learn_on(learn, args, games, agent, run.seed, run.step)
        for _ in run.follow(reports):
            if run.passed(args.eval_every):
                run.record_evaluation(evaluate(agent.player, eval_game, args, run), agent.player)
    return run.folder


EVALUATION_EPSILON = 0.001


class Policy:
    """The agent at play: `act` takes one observation and returns an action."""

    def __init__(self, network: QNetwork, seed: int | None = None, spaces: Any = None) -> None:
        self.network, self.rng = network, np.random.default_rng(seed)
        self.spaces = spaces or {"observation": [4, *network.mean_frame.shape]}

    def reset(self) -> None:
        """Call at the start of a game. This agent remembers nothing, so there is nothing to do."""

    def act(self, observation: np.ndarray) -> int:
        frames = harness.as_input(observation, self.spaces)
        action = epsilon_greedy(self.network, frames, EVALUATION_EPSILON, self.rng)
        return int(action[0] + self.spaces.get("start", 0))


def load_policy(path: str | Path, seed: int | None = None) -> Policy:
    checkpoint = harness.load_checkpoint(path, SCRIPT)
    config, spaces = checkpoint["config"], checkpoint["spaces"]
    network = QNetwork(spaces["actions"], config["network"], config["dueling"], spaces)
    harness.restore(network, checkpoint, "model")
    return Policy(network, seed, spaces)


def evaluate(
    network: QNetwork, game: Envs, args: argparse.Namespace, run: harness.Run | None = None
) -> list[Episode]:
    return harness.play_episodes(lambda seed: Policy(network, seed, game.spaces), game, args, run)


def play(args: argparse.Namespace) -> None:
    network = load_policy(args.eval).network.to(pick_device(args.device))
    with harness.Playback(args) as playback:
        game = playback.start(build_envs(args, playback.unless_atari, training=False))
        episodes = evaluate(network, game, args)
    harness.print_scores(args.env, episodes)


def main(argv: Sequence[str] | None = None) -> int:
    return harness.run_command(argv, parse_args, train, play)


# ---- An encoder that no preset uses ----


class MotionConv(nn.Conv2d):
    """Subtracts 0.8 of each pixel's mean over the frames, so motion stands out from the rest."""

    def forward(self, frames: Tensor) -> Tensor:
        if self.groups > 1:  # no filter sees all the frames
            return super().forward(frames - 0.8 * frames.mean(dim=1, keepdim=True))
        # The same, for far less work: take the mean from the weights instead of the frames.
        weight = self.weight - 0.8 * self.weight.mean(dim=1, keepdim=True)
        return self._conv_forward(frames, weight, self.bias)


class RowAndColumnSums(nn.Module):
    """In place of Flatten: sum-pools each feature map over its rows, and over its columns."""

    def forward(self, maps: Tensor) -> Tensor:  # (N, C, H, W) to (N, (H + W) * C)
        maps = maps.permute(0, 2, 3, 1)  # (N, H, W, C), which is no copy under channels_last
        return torch.cat([maps.sum(dim=2), maps.sum(dim=1)], dim=1).flatten(1)


def tiny_encoder() -> tuple[nn.Sequential, int]:
    """For 42x42 frames, with half the arithmetic of the small one."""
    return nn.Sequential(
        MotionConv(4, 16, 6, stride=3), nn.ReLU(),  # (N, 16, 13, 13)
        nn.Conv2d(16, 32, 3, stride=2), nn.ReLU(),  # (N, 32, 6, 6)
        RowAndColumnSums(), nn.Linear(384, 256), nn.LayerNorm(256), nn.ReLU(),
    ), 256  # fmt: skip


ENCODERS["tiny"], FRAME_SIZE["tiny"] = tiny_encoder, 42

__getattr__ = harness.old_script_names(SCRIPT)  # for programs written against earlier releases

if __name__ == "__main__" and not in_notebook(globals()):
    sys.exit(main())
