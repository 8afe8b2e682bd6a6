"""Double DQN on Atari (van Hasselt, Guez and Silver 2016, arXiv:1509.06461).

Q-learning moves Q(s, a) towards r + gamma * max Q(s', .). A maximum over noisy estimates is too
high, so Double DQN lets the online network choose the action and a slow copy of it give the value:

    y = r + gamma * Q_target(s', argmax_a Q_online(s', a))

    python ddqn_atari.py --env Pong --preset fast --target-return 18 --run-dir runs/pong
    python ddqn_atari.py --eval runs/pong/latest.pt --eval-episodes 1 --video pong.mp4
    python ddqn_atari.py --env BreakoutNoFrameskip-v4

Unlike the paper, the defaults run 10M steps rather than 50M, use Adam rather than RMSprop, and let
epsilon fall on to 0.01. `--preset fast` adds a tiny network, a dueling head, n-step returns,
many games at once, and a falling learning rate.

Shapes: N games, B transitions in a batch, n steps in a transition, A actions.

As one file: python tools/bundle.py ddqn_atari.py -o my_ddqn.py
"""

import argparse
import copy
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Torch's idle threads spin on the cores that the emulator needs. It reads this once, as it loads.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

import numpy as np
import torch
from common.checkpoint import check_spaces, load_checkpoint, restore
from common.cli import Parser, count, decay_rate, fraction, positive, positive_count
from common.run import Run
from common.viewer import print_scores, watch
from torch import Tensor, nn

from common.atari import AtariGames
from common.errors import UsageError, exit_code, say
from common.frame_replay import FrameReplay, Transitions
from common.machine import cpu_count, pick_device, tune_process
from common.step import Episode, seed_for

SCRIPT = "ddqn_atari"
FRAME_SIZE = {"nature": 84, "small": 42, "tiny": 42}
EVALUATION_EPSILON = 0.001
LR_AND_EPS = {"adam": (1e-4, 1e-5), "rmsprop": (2.5e-4, 0.01)}  # unless flags say otherwise

PRESETS: dict[str, dict[str, Any]] = {
    "classic": {},  # the defaults below
    "fast": {
        "network": "tiny",
        "dueling": True,
        "num_envs": 32,
        "n_step": 6,
        "buffer_size": 30_000,
        "batch_size": 64,
        "burnin": 4_000,
        "train_every": 32,
        "sync_every": 1_000,
        "lr": 7e-4,
        "lr_halved_at": 300_000,
        "eps_min": 0.003,
        "eps_decay_over": 15_000,
        "total_steps": 4_000_000,
        "eval_every": 0,
    },
}


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser(SCRIPT, __doc__, PRESETS)
    parser.set_defaults(env="BreakoutNoFrameskip-v4", preset="classic", total_steps=10_000_000)
    parser.set_defaults(save_every=50_000, eval_every=250_000)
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
    add("--burnin", type=count, default=50_000, help="steps stored before the first update")
    add("--train-every", type=positive_count, default=4, help="steps between updates")
    add("--sync-every", type=positive_count, default=10_000, help="steps between target copies")
    add = parser.add_argument_group("exploration").add_argument
    add("--eps-initial", type=fraction, default=1.0, help="epsilon when the burn-in ends")
    add("--eps-min", type=fraction, default=0.1, help="epsilon after its first, quick fall")
    add("--eps-decay-over", type=count, default=1_000_000, help="steps of that fall")
    add("--eps-final", type=fraction, default=0.01, help="epsilon after a second, slow fall")
    add("--eps-final-over", type=count, default=24_000_000, help="steps of that fall")
    add = parser.add_argument_group("optimiser").add_argument
    add("--optimizer", choices=list(LR_AND_EPS), default="adam", help="update rule")
    add("--lr", type=positive, help="learning rate; default: 1e-4, or 2.5e-4 for RMSprop")
    add("--lr-halved-at", type=count, default=0, help="N in lr / (1 + step / N); 0 for never")
    add("--optimizer-eps", type=positive, help="in the denominator; default: 1e-5, RMSprop 0.01")
    add("--alpha", type=decay_rate, default=0.95, help="RMSprop's decay of squared gradients")
    add("--momentum", type=decay_rate, default=0.95, help="RMSprop's momentum")
    add("--centered", action=switch, default=False, help="RMSprop divides by the variance")
    # fmt: on
    args = parser.parse(argv)
    lr, eps = LR_AND_EPS[args.optimizer]
    args.lr, args.optimizer_eps = args.lr or lr, args.optimizer_eps or eps
    if args.optimizer == "adam" and parser.given(argv).keys() & {"alpha", "momentum", "centered"}:
        raise UsageError("--alpha, --momentum and --centered need --optimizer rmsprop")
    if args.burnin > args.buffer_size:
        raise UsageError(f"--burnin {args.burnin} must fit in --buffer-size {args.buffer_size}")
    return args


class MotionConv(nn.Conv2d):
    """Sees what stands still in all four frames, such as the score, at a fifth of its contrast."""

    def forward(self, frames: Tensor) -> Tensor:
        # The same as taking 0.8 of the frames' mean from each frame, for far less work.
        weight = self.weight - 0.8 * self.weight.mean(dim=1, keepdim=True)
        return nn.functional.conv2d(frames, weight, self.bias, self.stride)


class RowAndColumnSums(nn.Module):
    """In place of Flatten: what is learned of one spot then holds along its row and its column."""

    def forward(self, maps: Tensor) -> Tensor:  # (B, C, H, W) to (B, (H + W) * C)
        maps = maps.permute(0, 2, 3, 1)  # as they lie in memory
        return torch.cat([maps.sum(dim=2), maps.sum(dim=1)], dim=1).flatten(1)


class QNetwork(nn.Module):
    """Four stacked frames to one value an action."""

    mean_frame: Tensor

    def __init__(self, num_actions: int, network: str = "nature", dueling: bool = False) -> None:
        super().__init__()
        # fmt: off
        if network == "nature":
            self.scale, features, head_gain = 255.0, 512, 1.0
            self.trunk = nn.Sequential(
                nn.Conv2d(4, 32, 8, stride=4), nn.ReLU(),  # (B, 32, 20, 20)
                nn.Conv2d(32, 64, 4, stride=2), nn.ReLU(),  # (B, 64, 9, 9)
                nn.Conv2d(64, 64, 3, stride=1), nn.ReLU(),  # (B, 64, 7, 7)
                nn.Flatten(), nn.Linear(3136, features), nn.ReLU(),
            )
        elif network == "small":  # given the mean frame, these two see what moves, at high contrast
            self.scale, features, head_gain = 16.0, 128, 0.01
            self.trunk = nn.Sequential(
                nn.Conv2d(4, 16, 4, stride=2), nn.ReLU(),  # (B, 16, 20, 20)
                nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(),  # (B, 32, 9, 9)
                nn.Flatten(), nn.Linear(2592, features), nn.LayerNorm(features), nn.ReLU(),
            )
        else:
            self.scale, features, head_gain = 16.0, 256, 0.01
            self.trunk = nn.Sequential(
                MotionConv(4, 16, 6, stride=3), nn.ReLU(),  # (B, 16, 13, 13)
                nn.Conv2d(16, 32, 3, stride=2), nn.ReLU(),  # (B, 32, 6, 6)
                RowAndColumnSums(), nn.Linear(384, features), nn.LayerNorm(features), nn.ReLU(),
            )
        # fmt: on
        self.register_buffer("mean_frame", torch.zeros(FRAME_SIZE[network], FRAME_SIZE[network]))
        self.dueling = dueling
        self.head = nn.Linear(features, num_actions + dueling)
        # Under torch's own initialisation a ball's signal fades with each layer of the large trunk.
        trunk = [(layer, math.sqrt(2)) for layer in self.trunk] if network == "nature" else []
        for layer, gain in [*trunk, (self.head, head_gain)]:
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, gain)
                nn.init.zeros_(layer.bias)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # quicker on a CPU

    def forward(self, frames: Tensor) -> Tensor:  # (B, 4, H, W) uint8
        layout = torch.channels_last  # the replay's too. Subtraction is quick only between equals
        frames = frames.to(self.mean_frame.device, memory_format=layout)
        background = self.mean_frame.expand_as(frames[:1]).contiguous(memory_format=layout)
        output = self.head(self.trunk((frames - background).div_(self.scale)))
        if not self.dueling:
            return output  # (B, A)
        value, advantage = output[:, :1], output[:, 1:]
        return value + advantage - advantage.mean(dim=1, keepdim=True)


def epsilon_at(step: int, burnin: int, initial: float, *falls: tuple[float, int]) -> float:
    """1 during the burn-in, then from `initial` down each (level, steps) of `falls` in turn."""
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
    action = rng.integers(network.head.out_features - network.dueling, size=len(frames))  # (N,)
    greedy = rng.random(len(frames)) >= epsilon
    if greedy.any():
        best = network(torch.tensor(frames)).argmax(dim=1).cpu().numpy()
        action = np.where(greedy, best, action)
    return action


def n_step_return(
    rewards: Tensor, steps: Tensor, terminal: Tensor, gamma: float
) -> tuple[Tensor, Tensor]:
    """The discounted sum of (B, n) rewards, and the discount of the value that follows them."""
    powers = gamma ** torch.arange(rewards.shape[1], device=rewards.device)
    return (rewards * powers).sum(dim=1), gamma**steps * ~terminal


def double_q_target(
    reward: Tensor, discount: Tensor, chooser_q: Tensor, target_q: Tensor
) -> Tensor:
    """One network's Q(s', .) picks the next action, and the other's says what it is worth."""
    best = chooser_q.argmax(dim=1, keepdim=True)  # (B, 1)
    return reward + discount * target_q.gather(1, best).squeeze(1)  # (B,)


def update(
    online: QNetwork,
    target: QNetwork,
    optimizer: torch.optim.Optimizer,
    batch: Transitions,
    gamma: float,
    double: bool = True,
) -> dict[str, float]:
    """One gradient step on the Huber loss between Q(s, a) and its target."""
    tensors = (torch.as_tensor(array, device=online.mean_frame.device) for array in batch)
    frames, action, rewards, steps, terminal, next_frames = tensors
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


def learning_rate_at(step: int, lr: float, halved_at: int) -> float:
    return lr / (1 + step / halved_at) if halved_at else lr


def make_optimizer(network: QNetwork, args: argparse.Namespace) -> torch.optim.Optimizer:
    weights, eps = network.parameters(), args.optimizer_eps
    if args.optimizer == "adam":  # fused is one pass over the weights in place of ten
        return torch.optim.Adam(weights, args.lr, eps=eps, fused=True)
    return torch.optim.RMSprop(
        weights, args.lr, args.alpha, eps, momentum=args.momentum, centered=args.centered
    )


def train(args: argparse.Namespace) -> Path:
    """Train until a stopping flag says otherwise, and return the run folder."""
    run = Run(args)
    if run.complete:
        return run.folder
    device, size = pick_device(args.device), FRAME_SIZE[args.network]
    run.check_replay(FrameReplay.bytes_needed(args.buffer_size, size), args.burnin)
    # A small network learns while the games play, each on half of the cores. A large one needs all.
    threads = cpu_count() if args.network == "nature" else max(cpu_count() // 2, 1)
    tune_process(threads)
    torch.manual_seed(run.seed)
    rng = np.random.default_rng(run.seed)

    games = AtariGames(args, args.num_envs, size, threads=threads)
    eval_game = AtariGames(args, 1, size) if args.eval_every else None
    online = QNetwork(games.num_actions, args.network, args.dueling).to(device)
    if args.network != "nature" and run.step == 0:
        online.mean_frame.copy_(torch.from_numpy(games.mean_frame(run.seed)))
    target = copy.deepcopy(online)
    optimizer = make_optimizer(online, args)
    replay = FrameReplay(args.buffer_size, args.num_envs, [4, size, size], args.n_step)
    falls = (
        (args.eps_min, args.eps_decay_over),
        (min(args.eps_final, args.eps_min), args.eps_final_over),
    )

    columns = ["epsilon", "mean_q", "loss"]
    with run.open(games, columns, model=online, target=target, optimizer=optimizer):
        frames = games.reset(run.seed)
        while run.running:
            epsilon = epsilon_at(run.step, args.burnin, args.eps_initial, *falls)
            action = epsilon_greedy(online, frames, epsilon, rng)
            games.send(action)  # the games play on their own threads while the network learns

            if len(replay) >= max(args.burnin, 1):  # not run.step: a resumed memory starts empty
                lr = learning_rate_at(run.step, args.lr, args.lr_halved_at)
                optimizer.param_groups[0]["lr"] = lr
                for _ in range(run.passed(args.train_every)):
                    batch = replay.sample(args.batch_size, rng)
                    run.log(**update(online, target, optimizer, batch, args.gamma, args.double))

            step = games.receive()
            replay.add(frames, action, np.sign(step.reward), step)
            frames = step.observation
            run.advance(args.num_envs, step.episodes)
            if run.passed(args.sync_every):
                target.load_state_dict(online.state_dict())

            run.log(epsilon=epsilon)
            if eval_game and run.passed(args.eval_every):
                run.record_evaluation(evaluate(online, eval_game, args, run), online)
            run.report_and_save()
    return run.folder


class Policy:
    """The agent at play: `act` takes one (4, H, W) stack of frames and returns an action."""

    def __init__(self, network: QNetwork, seed: int | None = None) -> None:
        self.network, self.rng = network, np.random.default_rng(seed)

    def reset(self) -> None:
        """Call at the start of a game. This agent remembers nothing, so there is nothing to do."""

    def act(self, observation: np.ndarray) -> int:
        frames = np.array([observation])
        return int(epsilon_greedy(self.network, frames, EVALUATION_EPSILON, self.rng)[0])


def load_policy(path: str | Path, seed: int | None = None) -> Policy:
    checkpoint = load_checkpoint(path, SCRIPT)
    config = checkpoint["config"]
    network = QNetwork(checkpoint["spaces"]["actions"], config["network"], config["dueling"])
    restore(network, checkpoint, "model")
    return Policy(network, seed)


def evaluate(
    network: QNetwork, game: AtariGames, args: argparse.Namespace, run: Run | None = None
) -> list[Episode]:
    """Play whole games one after another, on a random stream that training never sees."""
    seed = seed_for(args.seed, "validation" if run else "evaluation")  # best.pt gets a fair test
    policy, observation = Policy(network, seed), game.reset(seed)
    episodes: list[Episode] = []
    while len(episodes) < args.eval_episodes and not (run and run.interrupted):
        step = game.step(np.array([policy.act(observation[0])]))
        observation = step.observation
        episodes += step.episodes
    return episodes


def play(args: argparse.Namespace) -> None:
    network = load_policy(args.eval).network.to(pick_device(args.device))
    with watch(args) as viewer:
        game = AtariGames(args, 1, FRAME_SIZE[args.network], viewer=viewer)
        check_spaces(load_checkpoint(args.eval, SCRIPT), game.spaces)
        say(game.description)
        episodes = evaluate(network, game, args)
    print_scores(args.env, episodes)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parse_args(argv)
        play(args) if args.eval else train(args)
    except BaseException as error:
        return exit_code(error)
    return 0


if __name__ == "__main__":
    sys.exit(main())
