"""Double DQN, for Atari and other Discrete actions (van Hasselt et al. 2016, arXiv:1509.06461).

Q-learning moves Q(s, a) towards r + gamma * max Q(s', .). A maximum over noisy estimates is too
high, so Double DQN lets the online network choose the action and the target network value it:

    y = r + gamma * Q_target(s', argmax_a Q_online(s', a))

    python ddqn_atari.py --env Pong --preset fast --target-return 18 --run-dir runs/pong
    python ddqn_atari.py --eval runs/pong --eval-episodes 1 --video pong.mp4
    python ddqn_atari.py --env CartPole-v1

Unlike the paper, Atari's defaults run 10M steps rather than 50M, use Adam rather than RMSprop, and
go on lowering epsilon below 0.1. `--preset fast` adds a small pooling network, a dueling head,
n-step returns, advantage learning, many games at once and a soft target, and lets n and lr fall.
Any other task gets the `general` preset, which also normalises observations and rewards.

Shapes: N games, B transitions in a batch, n steps in a transition, A actions.

As one file: python tools/bundle.py ddqn_atari.py --bare -o my_ddqn.py
"""

import argparse
import copy
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# Torch's idle threads spin on the cores that the emulator needs. It reads this once, as it loads.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

import numpy as np
import torch
from torch import Tensor, nn

from common.actions import ActionScores
from common.atari import AtariBatch
from common.encoder import add_encoder_flags, general_encoder
from common.envs import MakeEnv
from common.errors import UsageError
from common.flags import count, decay_rate, fraction, positive, positive_count, up_to
from common.frame_replay import FrameReplay, Transitions
from common.machine import add_device_flag, cpu_count, in_notebook, place_on, tune_process
from common.normalizer import AtariNormalizer, Encoder
from common.parallel_envs import add_parallel_flag, discrete_batch
from common.precision import add_bfloat16_flag, use_bfloat16
from common.schedules import inverse_time_decay, linear_decay, ramp_up
from common.settings import FlagParser, off_atari, on_atari
from common.spaces import Spaces
from common.step import Envs, Report

SCRIPT = "ddqn_atari"

# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "classic": {},  # the defaults of the flags below
    "fast": {  # Pong in minutes
        "network": "pooled", "dueling": True, "num_envs": 32, "target_tau": 0.05,
        "n_step": 10, "n_step_min": 3, "n_step_decay_over": 350_000,
        "buffer_size": 100_000, "warmup": 4_000, "batch_size": 64, "train_every": 32,
        "lr": 1e-3, "lr_halved_at": 300_000, "eps_min": 0.003, "eps_decay_over": 15_000,
        "gap_weight": 0.7, "sync_every": 1_000, "total_steps": 4_000_000, "bfloat16": True,
    },
    "general": {  # any task but Atari
        "dueling": True, "num_envs": 16, "n_step": 5, "target_tau": 0.02,
        "buffer_size": 100_000, "warmup": 1_000, "batch_size": 64, "train_every": 16,
        "lr": 1e-3, "lr_halved_at": 100_000, "eps_min": 0.02, "eps_decay_over": 20_000,
        "total_steps": 400_000,
    },
}


def add_flags(parser: FlagParser) -> None:
    parser.set_defaults(env="BreakoutNoFrameskip-v4", total_steps=10_000_000)
    parser.set_defaults(return_scaling="optimistic")  # off Atari, untried actions look promising
    add, switch = parser.group("Double DQN"), argparse.BooleanOptionalAction
    add("--dueling", action=switch, default=False, help="learn Q as value plus advantage")
    add("--double", action=switch, default=True, help="--no-double is plain DQN")
    add("--gap-weight", type=decay_rate, default=0.0, help="advantage learning's alpha; 0 for none")
    add("--num-envs", type=up_to(4_096), default=1, help="games at once; steps count over all")
    add("--n-step", type=up_to(10_000), default=1, help="rewards summed before bootstrapping")
    add("--n-step-decay-over", type=count, default=0, help="steps of its linear decay; 0 for none")
    add("--gamma", type=fraction, default=0.99, help="discount")
    add("--buffer-size", type=positive_count, default=1_000_000, help="steps in the replay memory")
    add("--warmup", type=count, default=50_000, help="random steps before the first update")
    add("--batch-size", type=up_to(100_000), default=32, help="transitions in an update")
    add("--train-every", type=positive_count, default=4, help="steps between updates")
    add("--target-tau", type=fraction, default=0.0, help="soft target updates; 0 for hard copies")
    add("--eps-initial", type=fraction, default=1.0, help="epsilon when the warm-up ends")
    add("--eps-min", type=fraction, default=0.1, help="epsilon after a quick linear decay")
    add("--eps-decay-over", type=count, default=1_000_000, help="steps of that decay")
    add("--optimizer", choices=["adam", "rmsprop"], default="adam", help="update rule")
    add("--lr", type=positive, default=1e-4, help="learning rate")
    add("--lr-halved-at", type=count, default=0, help="N in lr / (1 + step / N); 0 for never")
    add("--optimizer-eps", type=positive, default=1e-5, help="added to the denominator")
    add("--beta2", type=decay_rate, default=lambda a: 0.999 if a.optimizer == "adam" else 0.95,
        help="decay of squared gradients (default: 0.999; RMSprop: 0.95)")
    add = parser.group("with --n-step-decay-over", lambda a: a.n_step_decay_over > 0)
    add("--n-step-min", type=up_to(10_000), default=1, help="where that decay stops")
    add = parser.group("with --target-tau 0", lambda a: not a.target_tau)
    add("--sync-every", type=positive_count, default=10_000, help="steps between target copies")
    add = parser.group("with --eps-final at most --eps-min", lambda a: a.eps_final <= a.eps_min)
    add("--eps-final", type=fraction, default=0.01, help="epsilon after a second, slow decay")
    add("--eps-final-over", type=count, default=24_000_000, help="steps of that decay")
    add = parser.group("with --optimizer rmsprop", lambda a: a.optimizer == "rmsprop")
    add("--momentum", type=decay_rate, default=0.0, help="RMSprop's momentum")
    add("--centered", action=switch, default=False, help="subtract the squared mean gradient")
    add = parser.group("on Atari", on_atari)
    add("--network", choices=list(NETWORKS), default="nature", help="the encoder")
    add_bfloat16_flag(parser)
    add_encoder_flags(parser)
    add_parallel_flag(parser)
    add_device_flag(parser)


def nature_encoder() -> Encoder:
    """DQN's (Mnih et al. 2015): what rescales the frames, the layers, and their output's size."""
    return AtariNormalizer(84, scale=255), nn.Sequential(
        nn.Conv2d(4, 32, 8, stride=4), nn.ReLU(),  # (N, 32, 20, 20)
        nn.Conv2d(32, 64, 4, stride=2), nn.ReLU(),  # (N, 64, 9, 9)
        nn.Conv2d(64, 64, 3, stride=1), nn.ReLU(),  # (N, 64, 7, 7)
        nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(),
    ), 512


def pooled_encoder() -> Encoder:
    """DQN's, scaled down, and then max-pooled as in Impala (Espeholt et al. 2018).

    Pooling tolerates shifts. It comes last, so that the convolutions see exact positions.
    """
    return AtariNormalizer(42, scale=16, subtract_background=True), nn.Sequential(
        nn.Conv2d(4, 16, 4, stride=2), nn.ReLU(),  # (N, 16, 20, 20)
        nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(),  # (N, 32, 9, 9)
        nn.Conv2d(32, 32, 3), nn.MaxPool2d(3, 2, padding=1), nn.ReLU(),  # (N, 32, 4, 4)
        nn.Flatten(), nn.Linear(512, 256), nn.LayerNorm(256), nn.ReLU(),
    ), 256


NETWORKS = {"nature": (nature_encoder, 84), "pooled": (pooled_encoder, 42)}  # and frame size
# fmt: on


def init_orthogonal(module: nn.Module, gain: float) -> None:
    """Orthogonal weights, which preserve the activations' norm, and biases of 0."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class QNetwork(nn.Module):
    """(N, ...) raw observations to (N, A) action values."""

    def __init__(self, spaces: Spaces, args: argparse.Namespace) -> None:
        super().__init__()
        self.dueling = args.dueling
        encoder = NETWORKS[args.network][0]() if spaces.atari else general_encoder(spaces, args)
        self.normalizer, self.trunk, features = encoder
        self.head = nn.Linear(features, spaces.scores + 1 if args.dueling else spaces.scores)
        self.actions = ActionScores(spaces)  # combines dials, and rules illegal actions out
        if nature := (spaces.atari and args.network == "nature"):
            init_orthogonal(self.trunk, gain=math.sqrt(2))  # with no LayerNorm, the scale matters
        init_orthogonal(self.head, gain=1.0 if nature else 0.01)

    def forward(self, observation: Tensor) -> Tensor:
        q = self.head(self.trunk(self.normalizer(observation)))
        if self.dueling:
            value, advantage = q[:, :1], q[:, 1:]  # (N, 1), (N, A)
            q = value + advantage - advantage.mean(dim=1, keepdim=True)
        return self.actions(q, observation)


class Agent(NamedTuple):
    player: QNetwork  # what is evaluated: the target network if it is averaged, else the online one
    online: QNetwork
    target: QNetwork
    optimizer: torch.optim.Optimizer


def epsilon_at(step: int, warmup: int, initial: float, *falls: tuple[float, int]) -> float:
    """1 in the warm-up. Then from `initial`, each (level, steps) falls in a straight line.

    A fall starts where the last one ended, and may take 0 steps. The last level then holds.
    """
    corners = np.cumsum([warmup, *(steps for _, steps in falls)])
    levels = [initial, *(level for level, _ in falls)]
    return float(np.interp(step, corners, levels, left=1.0))


@torch.no_grad()
def epsilon_greedy(
    network: QNetwork, observation: np.ndarray, epsilon: float, rng: np.random.Generator
) -> np.ndarray:
    """For each game a random action with probability `epsilon`, and otherwise the best."""
    action = network.actions.random(observation, rng)  # (N,) legal ones
    greedy = rng.random(len(observation)) >= epsilon
    if greedy.any():
        best = network(torch.tensor(observation)).argmax(dim=1).cpu().numpy()
        action = np.where(greedy, best, action)
    return action


def n_step_return(
    rewards: Tensor, steps: Tensor, terminal: Tensor, gamma: float
) -> tuple[Tensor, Tensor]:
    """The discounted sum of (B, n) rewards, and the discount of the value that follows: both (B,).

    `steps` (B,) is n, or fewer where an episode ended. The rewards after that are 0. `terminal`
    (B,) is True at a terminal state or a lost life, and not at a time limit.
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


def action_gap(all_q: Tensor, q: Tensor) -> Tensor:
    """How far each (B,) Q(s, a) falls short of the best in its row of (B, A), up to 1.

    Advantage learning (Bellemare et al. 2016) takes a share of this off the target. The best action
    keeps its value and the others sink, so a small error no longer changes which one is greedy.
    """
    return (all_q.amax(dim=1) - q).detach().clamp(max=1)


def update(
    agent: Agent, batch: Transitions, gamma: float, double: bool, gap_weight: float = 0.0
) -> dict[str, float]:
    """One gradient step on the mean Huber loss between Q(s, a) and its n-step target.

    Without `double` the target network also chooses the next action, as in plain DQN. The target is
    lowered by `gap_weight` times the online network's `action_gap`. `batch` has `observation`,
    `action`, `next_observation`, and the three tensors of `n_step_return`.
    """
    _, online, target, optimizer = agent

    with torch.no_grad():
        reward, discount = n_step_return(batch.rewards, batch.steps, batch.terminal, gamma)
        target_q = target(batch.next_observation)  # (B, A)
        chooser_q = online(batch.next_observation) if double else target_q
        y = double_q_target(reward, discount, chooser_q, target_q)
    all_q = online(batch.observation)  # (B, A)
    q = all_q.gather(1, batch.action.unsqueeze(1)).squeeze(1)  # (B,)
    y = y - gap_weight * action_gap(all_q, q)  # 0 in the paper
    loss = nn.functional.huber_loss(q, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return {"loss": loss.item(), "mean_q": q.mean().item()}


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak averaging: move each of the target's weights a share `tau` of the way."""
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.lerp_(new, tau)


def learning_rate_at(step: int, args: argparse.Namespace) -> float:
    """`lr_ramp` and `schedule_start` are 0 unless the run starts from a trained agent."""
    updates = (step - args.schedule_start - args.warmup) / args.train_every
    return args.lr * ramp_up(updates, args.lr_ramp) * inverse_time_decay(step, args.lr_halved_at)


def n_step_at(step: int, args: argparse.Namespace) -> int:
    """A receding update horizon (Schwarzer et al. 2023), which never exceeds `--n-step`.

    Long returns spread the first rewards quickly. Short ones owe less to an older policy's actions.
    """
    falling = round(args.n_step * linear_decay(step, args.n_step_decay_over))
    return min(max(falling, args.n_step_min), args.n_step)


def times_due(every: int, step: int, stride: int) -> int:
    """The multiples of `every` in the last `stride` steps. `step % every == 0` would miss some."""
    return step // every - (step - stride) // every


def learn(
    args: argparse.Namespace, envs: Envs, agent: Agent, seed: int, step: int = 0, replay: Any = None
) -> Iterator[Report]:
    """Act, learn and store, for ever. Yields after each step of the N games."""
    _, online, target, optimizer = agent
    rng, device = np.random.default_rng(seed), next(online.parameters()).device
    quick_fall = args.eps_min, args.eps_decay_over
    slow_fall = min(args.eps_final, args.eps_min), args.eps_final_over
    if replay is None:  # `train` brings one, which it saves
        replay = FrameReplay(args.buffer_size, envs.num_envs, envs.spaces, args.n_step)
    observation = envs.reset(seed)
    while True:
        epsilon = epsilon_at(step, args.warmup, args.eps_initial, quick_fall, slow_fall)
        action = epsilon_greedy(online, observation, epsilon, rng)
        envs.send(action)  # an emulator plays on while the network learns

        losses = {}
        if len(replay) >= max(args.warmup, 1):  # not `step`: a run may start again empty
            optimizer.param_groups[0]["lr"] = learning_rate_at(step, args)
            replay.horizon = n_step_at(step, args)
            for _ in range(times_due(args.train_every, step, envs.num_envs)):
                # The normaliser rescales the rewards, or clips Atari's to -1..1.
                batch = replay.sample(args.batch_size, rng, device, online.normalizer.scaled)
                losses = update(agent, batch, args.gamma, args.double, args.gap_weight)
                if args.target_tau:
                    soft_update(target, online, args.target_tau)

        result = envs.receive()
        replay.add(observation, action, result)
        online.normalizer.see(result)  # updates its running statistics
        observation, step = result.observation, step + envs.num_envs
        if not args.target_tau and times_due(args.sync_every, step, envs.num_envs):
            target.load_state_dict(online.state_dict())  # a hard update
        yield Report(envs.num_envs, result.episodes, {"epsilon": epsilon, **losses})


def build_envs(
    args: argparse.Namespace, make_env: MakeEnv | None = None, training: bool = True
) -> Envs:
    """`make_env` stands in for --env. Without `training`, one copy to evaluate on."""
    num_envs = args.num_envs if training else 1
    if make_env or off_atari(args):
        return discrete_batch(args, num_envs, make_env, training)
    # A small network shares the cores with the games, half each. A large one needs them all.
    threads = cpu_count() if args.network == "nature" else max(cpu_count() // 2, 1)
    _, size = NETWORKS[args.network]
    rules = {"limit": args.max_episode_steps, "env_kwargs": args.env_kwargs}
    return AtariBatch(args.env, num_envs, size, threads=threads, **rules)


def make_optimizer(network: QNetwork, args: argparse.Namespace) -> torch.optim.Optimizer:
    weights, lr, eps = network.parameters(), args.lr, args.optimizer_eps
    if args.optimizer == "adam":  # fused is one pass over the weights in place of ten
        return torch.optim.Adam(weights, lr, (0.9, args.beta2), eps, fused=True)
    return torch.optim.RMSprop(
        weights, lr, args.beta2, eps, momentum=args.momentum, centered=args.centered
    )


def build_agent(args: argparse.Namespace, envs: Envs, seed: int) -> Agent:
    if args.warmup > args.buffer_size:
        raise UsageError(f"--warmup {args.warmup} must fit in --buffer-size {args.buffer_size}")
    tune_process(envs.threads)
    torch.manual_seed(seed)
    online = QNetwork(envs.spaces, args)
    online.normalizer.start(envs, seed)
    place_on(args.device, online)
    if args.bfloat16:
        use_bfloat16(online.trunk)
    target = copy.deepcopy(online)
    target.normalizer = online.normalizer  # both must read an observation alike
    player = target if args.target_tau else online  # an average of recent weights is steadier
    return Agent(player, online, target, make_optimizer(online, args))


# ---- Running it: run folder, checkpoints, evaluation and video. The algorithm ends above. ----

# ruff: noqa: E402
from common.harness.cli import Parser
from common.harness.command import run_command
from common.harness.migrate import retired_networks
from common.harness.policy import BasePolicy
from common.harness.run import Run

NETWORKS |= retired_networks(SCRIPT)  # no preset has these, but older checkpoints do
EVALUATION_EPSILON = 0.001


def make_parser() -> Parser:
    shape = ["network", "dueling"]
    parser = Parser(SCRIPT, __doc__, PRESETS, rates=["lr"], shape=shape)
    parser.set_defaults(save_every=50_000)
    parser.set_defaults(eval_every=lambda args: 250_000 if args.preset == "classic" else 0)
    add_flags(parser)
    return parser


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    return make_parser().parse(argv)


def outputs_on(network: QNetwork, spaces: Spaces, observations: Tensor) -> Any:
    """A checkpoint records these, so that a network that computes something else cannot play it."""
    return network(observations)


def train(args: argparse.Namespace, make_env: MakeEnv | None = None) -> Path:
    """Train until a stopping flag says otherwise, and return the run folder."""
    with Run(make_parser(), args, make_env, outputs_on) as run:
        if run.complete:
            return run.folder
        args = run.args
        run.check_update(["batch_size"], samples=args.batch_size)
        envs = run.own(build_envs(args, run.make_env))
        capacity = min(args.buffer_size, args.total_steps)
        run.check_replay(FrameReplay.bytes_needed(capacity, envs.spaces), args.warmup)
        if args.eval_every:
            eval_env = run.own(build_envs(args, run.make_env, training=False))
        agent = build_agent(args, envs, run.seed)
        if run.origin:  # --init-from
            run.origin.load_into(agent.player, envs, earliest=args.warmup)
            for network in agent.online, agent.target:
                network.load_state_dict(agent.player.state_dict())
        replay = FrameReplay(capacity, envs.num_envs, envs.spaces, args.n_step)
        run.start(envs, agent, replay)
        for _ in run.follow(learn(args, envs, agent, run.seed, run.schedule_step, replay)):
            if run.passed(args.eval_every):
                run.evaluate(Policy, agent.player, eval_env)
    return run.folder


class Policy(BasePolicy):
    def choose(self, observation: np.ndarray) -> np.ndarray:
        epsilon = 0.0 if self.deterministic else EVALUATION_EPSILON
        return epsilon_greedy(self.network, observation, epsilon, self.rng)


def load_policy(path: str | Path, seed: int | None = None, deterministic: bool = False) -> Policy:
    return Policy.load(path, SCRIPT, QNetwork, outputs_on, seed, deterministic)


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(argv, parse_args, train, load_policy, build_envs)


if __name__ == "__main__" and not in_notebook(globals()):
    sys.exit(main())
