"""A2C for Atari and other Discrete actions (Mnih et al. 2016, arXiv:1602.01783).

Play a few steps in many games at once. Make each action likelier in proportion to how much better
things went than the critic expected, and move the critic towards what happened:

    R = r_0 + gamma r_1 + ... + gamma^T V(s_T)        advantage = R - V(s)
    loss = -advantage * log pi(a | s) + 0.5 * advantage^2 - 0.01 * entropy(pi)

    python a2c_atari.py --env Pong --preset fast --target-return 18 --run-dir runs/a2c-pong
    python a2c_atari.py --eval runs/a2c-pong/latest.pt --eval-episodes 1 --video pong.mp4
    python a2c_atari.py --env CartPole-v1

Unlike the paper, one learner steps all the games together, with DQN's larger network and a constant
learning rate. `--preset fast` has a small network, Adam, and a falling rate and entropy bonus.
Any task but Atari gets the `general` preset, which also normalises observations and rewards.

Shapes: T steps in a rollout, N games, A actions.

As one file: python tools/bundle.py a2c_atari.py --bare -o my_a2c.py
"""

import argparse
import math
import os
import sys
from collections import defaultdict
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
from common.flags import (
    FlagParser,
    count,
    decay_rate,
    fraction,
    in_notebook,
    non_negative,
    positive,
    positive_count,
)
from common.ids import atari_game
from common.machine import cpu_count, pick_device, tune_process
from common.normalizer import Normalizer
from common.step import Envs, Episode, Report

SCRIPT = "a2c_atari"
Batch: TypeAlias = "AtariBatch | DiscreteBatch"
FRAME_SIZE = {"nature": 84, "small": 42}

PRESETS: dict[str, dict[str, Any]] = {
    "classic": {},  # the defaults below
    "fast": {
        "network": "small",
        "entropy_loss_coefficient": 0.02,
        "entropy_decay_over": 450_000,
        "optimizer": "adam",
        "lr": 2e-3,
        "lr_halved_at": 500_000,
        "total_steps": 4_000_000,
        "eval_every": 0,
    },
    "general": {  # for any task but Atari
        "num_steps": 8,
        "entropy_loss_coefficient": 0.04,
        "entropy_halved_at": 30_000,
        "optimizer": "adam",
        "lr": 2e-3,
        "lr_halved_at": 300_000,
        "total_steps": 1_500_000,
        "eval_every": 0,
    },
}


def parse_flags(parser: FlagParser, argv: Sequence[str] | None) -> argparse.Namespace:
    parser.set_defaults(env="BreakoutNoFrameskip-v4", preset="classic", total_steps=10_000_000)
    parser.set_defaults(seed=42)
    switch = argparse.BooleanOptionalAction
    # fmt: off
    add = parser.add_argument_group("A2C").add_argument
    add("--network", choices=list(FRAME_SIZE), default="nature", help="84x84 or 42x42 frames")
    add("--num-envs", type=positive_count, default=16, help="games played at once")
    add("--num-steps", "--num_steps", type=positive_count, default=5, help="steps in a rollout")
    add("--gamma", type=fraction, default=0.99, help="discount")
    add("--actor-loss-coefficient", type=non_negative, default=1.0, help="times the policy loss")
    add("--critic-loss-coefficient", type=non_negative, default=0.5, help="times (R - V)^2")
    add("--entropy-loss-coefficient", type=non_negative, default=0.01, help="times the entropy")
    add("--entropy-halved-at", type=count, default=0, help="step at which it has halved; 0 never")
    add("--entropy-decay-over", type=count, default=0, help="steps of a linear decay; 0 for none")
    add("--entropy-floor", type=fraction, default=0.05, help="the share of it that is left then")
    add = parser.add_argument_group("tasks other than Atari").add_argument
    add("--normalize", action=switch, default=True, help="rescale observations and rewards")
    add("--image-layout", choices=LAYOUTS, default="auto", help="flat gets no convolutions")
    add = parser.add_argument_group("optimiser").add_argument
    add("--optimizer", choices=["rmsprop", "adam"], default="rmsprop", help="update rule")
    add("--lr", type=positive, default=7e-4, help="learning rate")
    add("--anneal-lr", action=switch, default=False, help="lower it to 0 at --total-steps")
    add("--lr-halved-at", type=count, default=0, help="N in lr / (1 + step / N); 0 for never")
    add("--beta2", "--alpha", dest="alpha", type=decay_rate, default=0.99,
        help="decay of squared gradients")
    add("--optimizer-eps", "--eps", dest="eps", type=positive, default=1e-5,
        help="added to the optimiser's denominator")
    add("--max-grad-norm", type=positive, default=0.5, help="clips the gradient's norm")
    # fmt: on
    if not atari_game(parser.parse(argv).env):  # the other two presets are made for Atari
        parser.set_defaults(preset="general")
        parser.presets = PRESETS | {"fast": PRESETS["general"]}
    return parser.parse(argv)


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


class ActorCritic(nn.Module):
    """Four stacked frames, or the observation that `spaces` describes, to logits and a value."""

    mean_frame: Tensor

    def __init__(self, num_actions: int, network: str = "nature", spaces: Any = None) -> None:
        super().__init__()
        self.atari = not spaces or len(spaces["observation"]) == 3
        if self.atari:  # the input is (frames - mean_frame) / scale. "nature" has no mean frame
            self.trunk, features = ENCODERS[network]()
            self.register_buffer("mean_frame", torch.zeros([FRAME_SIZE[network]] * 2))
            self.scale = 255.0 if network == "nature" else 16.0
        else:
            size, images = spaces["observation"][0], spaces.get("images", ())
            self.normalizer = Normalizer(size, images)
            self.trunk, features = general_encoder(size, images)
        self.actor = nn.Linear(features, num_actions)
        self.critic = nn.Linear(features, 1)
        if nature := self.atari and network == "nature":
            init_orthogonal(self.trunk, gain=math.sqrt(2))  # torch's own shrinks the activations
        init_orthogonal(self.actor, gain=0.01)  # the policy starts close to uniform
        init_orthogonal(self.critic, gain=1.0 if nature else 0.1)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # quicker on a CPU

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:  # (N, 4, H, W) uint8, or (N, size)
        if self.atari:
            pixels = (frames.to(self.mean_frame.device) - self.mean_frame).div_(self.scale)
            features = self.trunk(pixels.contiguous(memory_format=torch.channels_last))
        else:
            features = self.trunk(self.normalizer(frames))
        return self.actor(features), self.critic(features).squeeze(1)  # (N, A), (N,)


class Agent(NamedTuple):
    network: ActorCritic
    optimizer: torch.optim.Optimizer


class Rollout(NamedTuple):
    logits: Tensor  # (T, N, A) still attached to the graph, so learning needs no second pass
    values: Tensor  # (T, N) likewise
    actions: Tensor  # (T, N)
    rewards: Tensor  # (T, N) clipped to -1, 0 or 1 on Atari, and elsewhere scaled
    masks: Tensor  # (T, N) False where a life or a game ended
    cut_values: Tensor  # (T, N) V of the final frames where a game was truncated, else 0
    last_value: Tensor  # (N,) V of the frames that follow the rollout


def sample_action(logits: Tensor, rng: np.random.Generator) -> np.ndarray:
    """(N,) actions, each drawn from the softmax of its row of the (N, A) logits."""
    # The Gumbel-max trick: add noise, and take the largest.
    return np.argmax(logits.detach().cpu().numpy() + rng.gumbel(size=logits.shape), axis=-1)


def collect_rollout(
    network: ActorCritic,
    games: Envs,
    frames: np.ndarray,
    num_steps: int,
    rng: np.random.Generator,
) -> tuple[Rollout, np.ndarray, list[Episode]]:
    """Play on from `frames`. Also returns the frames to go on from, and the games that ended."""
    record, episodes = defaultdict(list), []
    for _ in range(num_steps):
        logits, value = network(torch.from_numpy(frames))
        action = sample_action(logits, rng)
        result = games.step(action + games.spaces.get("start", 0))  # any that ends is reset at once
        cut_value = torch.zeros_like(value)
        if result.truncated.any():  # a time limit: bootstrap from the final frames
            with torch.no_grad():
                final = torch.from_numpy(result.final_observation[result.truncated])
                _, final_value = network(final)
            cut_value[result.truncated] = final_value
        if frames.ndim == 4:  # Atari
            reward = np.sign(result.reward)
        else:
            network.normalizer.see(result)
            reward = network.normalizer.scaled(result.reward)
        ended = result.terminal | result.truncated  # terminal is game over, or a lost life
        record["logits"].append(logits)
        record["values"].append(value)
        record["actions"].append(torch.from_numpy(action))
        record["rewards"].append(torch.from_numpy(reward))
        record["masks"].append(torch.from_numpy(~ended))
        record["cut_values"].append(cut_value)
        frames = result.observation
        episodes += result.episodes
    with torch.no_grad():
        _, last_value = network(torch.from_numpy(frames))
    fields = {name: torch.stack(steps).to(last_value.device) for name, steps in record.items()}
    return Rollout(**fields, last_value=last_value), frames, episodes


def n_step_returns(
    rewards: Tensor, masks: Tensor, cut_values: Tensor, last_value: Tensor, gamma: float
) -> Tensor:
    """Discounted returns, bootstrapped from V at the rollout's end and at each truncation.

    The arguments are the fields of a Rollout.
    """
    returns = torch.empty_like(rewards)  # (T, N)
    future = last_value
    for t in reversed(range(len(rewards))):
        # Where an episode ended the mask is 0, and cut_values stands in: V if truncated, else 0.
        future = rewards[t] + gamma * (masks[t] * future + cut_values[t])
        returns[t] = future
    return returns


def falling(start: float, step: int, halved_at: int) -> float:
    """Inverse time decay: half of `start` at step `halved_at`, a third at twice that, and so on."""
    return start / (1 + step / halved_at) if halved_at else start


def learning_rate_at(step: int, lr: float, total_steps: int, anneal: bool) -> float:
    """Constant, or annealed in a straight line to 0 at `total_steps`."""
    return lr * max(1 - step / total_steps, 0) if anneal else lr


def loss_terms(
    logits: Tensor, values: Tensor, actions: Tensor, returns: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The actor's loss, the critic's loss and the policy's entropy, each a mean over (T, N).

    `logits` is (T, N, A), and the other arguments are (T, N).
    """
    log_policy = logits.log_softmax(dim=-1)  # (T, N, A)
    log_probability = log_policy.gather(-1, actions.unsqueeze(-1)).squeeze(-1)  # (T, N)
    advantage = returns - values
    actor_loss = -(advantage.detach() * log_probability).mean()  # V is only a baseline here
    critic_loss = advantage.square().mean()
    entropy = -(log_policy.exp() * log_policy).sum(dim=-1).mean()
    return actor_loss, critic_loss, entropy


def update(
    network: ActorCritic,
    optimizer: torch.optim.Optimizer,
    rollout: Rollout,
    args: argparse.Namespace,
    step: int = 0,
) -> dict[str, float]:
    """One gradient step on one rollout, with the gradient's norm clipped to `args.max_grad_norm`.

    The weights of the terms are `args.actor_loss_coefficient`, `args.critic_loss_coefficient` and
    `entropy_weight`. The discount is `args.gamma`.
    """
    entropy_weight = entropy_weight_at(step, args)

    returns = n_step_returns(
        rollout.rewards, rollout.masks, rollout.cut_values, rollout.last_value, args.gamma
    )
    actor_loss, critic_loss, entropy = loss_terms(
        rollout.logits, rollout.values, rollout.actions, returns
    )
    loss = (
        args.actor_loss_coefficient * actor_loss
        + args.critic_loss_coefficient * critic_loss
        - entropy_weight * entropy
    )
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm)
    optimizer.step()
    terms = {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": entropy}
    return {name: term.item() for name, term in terms.items()}


def learn(
    args: argparse.Namespace, games: Batch, agent: Agent, seed: int, step: int = 0
) -> Iterator[Report]:
    """Play a rollout and learn from it, for ever. Yields after each update."""
    network, optimizer = agent
    rng, rollout_steps = np.random.default_rng(seed), games.num_envs * args.num_steps
    frames = games.reset(seed)
    while True:
        rollout, frames, episodes = collect_rollout(network, games, frames, args.num_steps, rng)
        lr = learning_rate_at(step, args.lr, args.total_steps, args.anneal_lr)
        lr = falling(lr, step, args.lr_halved_at)
        optimizer.param_groups[0]["lr"] = lr
        losses = update(network, optimizer, rollout, args, step)
        step += rollout_steps
        yield Report(rollout_steps, episodes, {**losses, "lr": lr})


def build_envs(
    args: argparse.Namespace, make_env: MakeEnv | None = None, training: bool = True
) -> Batch:
    """`make_env` stands in for --env. Without `training`, one copy to evaluate on."""
    num_envs = args.num_envs if training else 1
    options = {"env_kwargs": args.env_kwargs, "max_episode_steps": args.max_episode_steps}
    if make_env or not atari_game(args.env):
        options |= {"make_env": make_env, "training": training}
        return DiscreteBatch(args.env, num_envs, args.image_layout, **options)
    return AtariBatch(args.env, num_envs, FRAME_SIZE[args.network], **options)


def make_optimizer(network: ActorCritic, args: argparse.Namespace) -> torch.optim.Optimizer:
    weights, beta2 = network.parameters(), args.alpha  # RMSprop's name for it
    if args.optimizer == "adam":  # fused is one pass over the weights in place of ten
        return torch.optim.Adam(weights, args.lr, (0.9, beta2), args.eps, fused=True)
    # Too small a decay to change a weight: it keeps squared gradients off 0, where sqrt is slow.
    return torch.optim.RMSprop(weights, args.lr, beta2, args.eps, weight_decay=1e-12)


def build_agent(args: argparse.Namespace, games: Batch, seed: int, step: int = 0) -> Agent:
    # The network and the emulator take turns, so each has every core. Dense layers need but one.
    tune_process(cpu_count() if isinstance(games, AtariBatch) else 1)
    torch.manual_seed(seed)
    network = ActorCritic(games.num_actions, args.network, games.spaces)
    if isinstance(games, AtariBatch) and args.network != "nature" and step == 0:
        network.mean_frame.copy_(torch.from_numpy(games.mean_frame(seed)))  # later it is loaded
    if not network.atari and args.normalize:
        network.normalizer.gamma = args.gamma
    return Agent(network, make_optimizer(network.to(pick_device(args.device)), args))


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


# ---- What only makes it quicker: a falling entropy bonus and a smaller encoder ----


def entropy_weight_at(step: int, args: argparse.Namespace) -> float:
    """Entropy annealing (Ahmed et al. 2019): inverse time decay, or a line down to a floor."""
    weight = falling(args.entropy_loss_coefficient, step, args.entropy_halved_at)
    over = getattr(args, "entropy_decay_over", 0)  # settings from before that flag lack it
    return weight * max(1 - step / over, args.entropy_floor) if over else weight


def small_encoder(first_layer: type[nn.Conv2d] = nn.Conv2d) -> tuple[nn.Sequential, int]:
    """For 42x42 frames."""
    return nn.Sequential(
        first_layer(4, 16, 4, stride=2), nn.ReLU(),  # (N, 16, 20, 20)
        nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(),  # (N, 32, 9, 9)
        nn.Flatten(), nn.Linear(2592, 128), nn.LayerNorm(128), nn.ReLU(),
    ), 128  # fmt: skip


ENCODERS = {"nature": nature_encoder, "small": small_encoder}


# ---- Running it: run folder, checkpoints, evaluation and video. The algorithm ends above. ----

from common import harness  # noqa: E402


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    aliases = {"--total-steps": "--num-frames", "--run-dir": "--log-dir"}
    parser = harness.Parser(SCRIPT, __doc__, PRESETS, aliases=aliases)
    parser.set_defaults(save_every=100_000, eval_every=1_000_000)
    add = parser.add_argument_group("logging by updates").add_argument
    add("--save-freq", type=count, default=0, help="keep update-<N>.pt this often; 0 for never")
    add("--print-freq", type=count, default=0, help="report this often; 0 for every 5 seconds")
    return parse_flags(parser, argv)


def train(args: argparse.Namespace, make_env: MakeEnv | None = None) -> Path:
    """Train until a stopping flag says otherwise, and return the run folder."""
    with harness.Run(args, make_env, parse_args) as run:
        if run.complete:
            return run.folder
        args = run.args
        games = run.own(build_envs(args, run.unless_atari))
        if args.eval_every:
            eval_game = run.own(build_envs(args, run.unless_atari, training=False))
        agent = build_agent(args, games, run.seed, run.step)
        run.start(games, agent)
        rollout_steps = args.num_envs * args.num_steps
        report_every = args.print_freq * rollout_steps if args.print_freq else None
        reports = harness.learn_on(learn, args, games, agent, run.seed, run.step)
        for _ in run.follow(reports, report_every):
            run.counters["update"] = run.step // rollout_steps
            if run.passed(args.eval_every):
                run.record_evaluation(evaluate(agent.network, eval_game, args, run), agent.network)
            if run.passed(args.save_freq * rollout_steps):
                run.save_latest(f"update-{run.counters['update']}.pt")
    return run.folder


class Policy:
    """The agent at play: `act` takes one observation and returns an action."""

    def __init__(self, network: ActorCritic, seed: int | None = None, spaces: Any = None) -> None:
        self.network, self.rng = network, np.random.default_rng(seed)
        self.spaces = spaces or {"observation": [4, *network.mean_frame.shape]}

    def reset(self) -> None:
        """Call at the start of a game. This agent remembers nothing, so there is nothing to do."""

    @torch.no_grad()
    def act(self, observation: np.ndarray) -> int:
        frames = harness.as_input(observation, self.spaces)
        logits, _ = self.network(torch.from_numpy(frames))
        return int(sample_action(logits, self.rng)[0] + self.spaces.get("start", 0))


def load_policy(path: str | Path, seed: int | None = None) -> Policy:
    checkpoint = harness.load_checkpoint(path, SCRIPT)
    spaces = checkpoint["spaces"]
    network = ActorCritic(spaces["actions"], checkpoint["config"]["network"], spaces)
    harness.restore(network, checkpoint, "model")
    return Policy(network, seed, spaces)


def evaluate(
    network: ActorCritic, game: Envs, args: argparse.Namespace, run: harness.Run | None = None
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


def motion_encoder() -> tuple[nn.Sequential, int]:
    return small_encoder(first_layer=MotionConv)


ENCODERS["motion"], FRAME_SIZE["motion"] = motion_encoder, 42

PRESETS["fast"]["entropy_halved_at"] = 0  # for programs that read it
__getattr__ = harness.old_script_names(SCRIPT)  # for programs written against earlier releases

if __name__ == "__main__" and not in_notebook(globals()):
    sys.exit(main())
