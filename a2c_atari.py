"""A2C on Atari: synchronous advantage actor-critic (Mnih et al. 2016, arXiv:1602.01783).

Play a few steps in many games at once. Make each action likelier in proportion to how much better
things went than the critic expected, and move the critic towards what happened:

    R = r_0 + gamma r_1 + ... + gamma^T V(s_T)        advantage = R - V(s)
    loss = -advantage * log pi(a | s) + 0.5 * advantage^2 - 0.01 * entropy(pi)

    python a2c_atari.py --env Pong --preset fast --target-return 18 --run-dir runs/a2c-pong
    python a2c_atari.py --eval runs/a2c-pong/latest.pt --eval-episodes 1 --video pong.mp4
    python a2c_atari.py --env BreakoutNoFrameskip-v4

Unlike the paper, one learner steps all the games together, with DQN's larger network and a constant
learning rate. `--preset fast` uses a small network, and lets the rate and the entropy bonus fall.

Shapes: T steps in a rollout, N games, A actions.

As one file: python tools/bundle.py a2c_atari.py -o my_a2c.py
"""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

# Torch's idle threads spin on the cores that the emulator needs. It reads this once, as it loads.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

import numpy as np
import torch
from common.checkpoint import check_spaces, load_checkpoint, restore
from common.cli import Parser, count, decay_rate, fraction, non_negative, positive, positive_count
from common.run import Run
from common.viewer import print_scores, watch
from torch import Tensor, nn

from common.atari import AtariGames
from common.errors import exit_code, say
from common.machine import cpu_count, pick_device, tune_process
from common.step import Episode, seed_for

SCRIPT = "a2c_atari"
FRAME_SIZE = {"nature": 84, "small": 42, "motion": 42}

PRESETS: dict[str, dict[str, Any]] = {
    "classic": {},  # the defaults below
    "fast": {
        "network": "small",
        "entropy_loss_coefficient": 0.02,
        "entropy_halved_at": 200_000,
        "lr": 1e-3,
        "lr_halved_at": 1_000_000,
        "total_steps": 4_000_000,
        "eval_every": 0,
    },
}


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    aliases = {"--total-steps": "--num-frames", "--run-dir": "--log-dir"}
    parser = Parser(SCRIPT, __doc__, PRESETS, aliases=aliases)
    parser.set_defaults(env="BreakoutNoFrameskip-v4", preset="classic", total_steps=10_000_000)
    parser.set_defaults(seed=42, save_every=100_000, eval_every=1_000_000)
    switch = argparse.BooleanOptionalAction
    # fmt: off
    add = parser.add_argument_group("A2C").add_argument
    add("--network", choices=list(FRAME_SIZE), default="nature", help="84x84 or 42x42 frames")
    add("--num-envs", type=positive_count, default=16, help="games played at once")
    add("--num-steps", "--num_steps", type=positive_count, default=5, help="steps in a rollout")
    add("--gamma", type=fraction, default=0.99, help="discount")
    add("--actor-loss-coefficient", type=non_negative, default=1.0, help="weight of the policy")
    add("--critic-loss-coefficient", type=non_negative, default=0.5, help="weight of the value")
    add("--entropy-loss-coefficient", type=non_negative, default=0.01, help="weight of the bonus")
    add("--entropy-halved-at", type=count, default=0, help="step at which it is half; 0 for never")
    add = parser.add_argument_group("optimiser").add_argument
    add("--optimizer", choices=["rmsprop", "adam"], default="rmsprop", help="update rule")
    add("--lr", type=positive, default=7e-4, help="learning rate")
    add("--anneal-lr", action=switch, default=False, help="lower it to 0 at --total-steps")
    add("--lr-halved-at", type=count, default=0, help="N in lr / (1 + step / N); 0 for never")
    add("--alpha", type=decay_rate, default=0.99, help="decay of squared gradients (Adam's beta 2)")
    add("--eps", "--optimizer-eps", type=positive, default=1e-5, help="added to its denominator")
    add("--max-grad-norm", type=positive, default=0.5, help="longer gradients are scaled down")
    add = parser.add_argument_group("logging by updates").add_argument
    add("--save-freq", type=count, default=0, help="keep update-<N>.pt this often; 0 for never")
    add("--print-freq", type=count, default=0, help="report this often; 0 for every 5 seconds")
    # fmt: on
    return parser.parse(argv)


class MotionConv(nn.Conv2d):
    """Sees what stands still in all four frames, such as the score, at a fifth of its contrast."""

    def forward(self, frames: Tensor) -> Tensor:
        # The same as taking 0.8 of the frames' mean from each frame, for far less work.
        weight = self.weight - 0.8 * self.weight.mean(dim=1, keepdim=True)
        return nn.functional.conv2d(frames, weight, self.bias, self.stride)


class ActorCritic(nn.Module):
    """Four stacked frames to the policy's logits and the state's value."""

    mean_frame: Tensor

    def __init__(self, num_actions: int, network: str = "nature") -> None:
        super().__init__()
        # fmt: off
        if network == "nature":
            self.scale, features, value_gain = 255.0, 512, 1.0
            self.trunk = nn.Sequential(
                nn.Conv2d(4, 32, 8, stride=4), nn.ReLU(),  # (N, 32, 20, 20)
                nn.Conv2d(32, 64, 4, stride=2), nn.ReLU(),  # (N, 64, 9, 9)
                nn.Conv2d(64, 64, 3, stride=1), nn.ReLU(),  # (N, 64, 7, 7)
                nn.Flatten(), nn.Linear(3136, features), nn.ReLU(),
            )
        else:  # given the game's mean frame, it sees what moves, and at a high contrast
            self.scale, features, value_gain = 16.0, 128, 0.1
            first_layer = MotionConv if network == "motion" else nn.Conv2d
            self.trunk = nn.Sequential(
                first_layer(4, 16, 4, stride=2), nn.ReLU(),  # (N, 16, 20, 20)
                nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(),  # (N, 32, 9, 9)
                nn.Flatten(), nn.Linear(2592, features), nn.LayerNorm(features), nn.ReLU(),
            )
        # fmt: on
        self.register_buffer("mean_frame", torch.zeros(FRAME_SIZE[network], FRAME_SIZE[network]))
        self.actor = nn.Linear(features, num_actions)
        self.critic = nn.Linear(features, 1)

        # The small trunk keeps torch's own initialisation. The actor's gain starts pi uniform.
        trunk = [(layer, math.sqrt(2)) for layer in self.trunk] if network == "nature" else []
        for layer, gain in [*trunk, (self.actor, 0.01), (self.critic, value_gain)]:
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, gain)
                nn.init.zeros_(layer.bias)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # quicker on a CPU

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:  # (N, 4, H, W) uint8
        pixels = (frames.to(self.mean_frame.device) - self.mean_frame).div_(self.scale)
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        features = self.trunk(pixels)
        return self.actor(features), self.critic(features).squeeze(1)  # (N, A), (N,)


class Rollout(NamedTuple):
    logits: Tensor  # (T, N, A) still attached to the graph, so learning needs no second pass
    values: Tensor  # (T, N) likewise
    actions: Tensor  # (T, N)
    rewards: Tensor  # (T, N) by their sign
    masks: Tensor  # (T, N) 0 where a life or a game ended
    cut_values: Tensor  # (T, N) V of the last frames where a time limit cut the game, else 0
    last_value: Tensor  # (N,) V of the frames that follow the rollout


def sample_action(logits: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Draw from softmax(logits): the largest logit wins once each has had Gumbel noise added."""
    return np.argmax(logits.detach().cpu().numpy() + rng.gumbel(size=logits.shape), axis=-1)


def collect_rollout(
    network: ActorCritic,
    games: AtariGames,
    frames: np.ndarray,
    num_steps: int,
    rng: np.random.Generator,
) -> tuple[Rollout, np.ndarray, list[Episode]]:
    """Play on from `frames`. Also returns the frames to go on from, and the games that ended."""
    rows, episodes = [], []
    for _ in range(num_steps):
        logits, value = network(torch.from_numpy(frames))
        action = sample_action(logits, rng)
        step = games.step(action)
        cut_value = torch.zeros_like(value)
        if step.truncated.any():  # a time limit is not a death: the game still had a future
            with torch.no_grad():
                final_frames = torch.from_numpy(step.final_observation[step.truncated])
                cut_value[step.truncated] = network(final_frames)[1]
        arrays = action, np.sign(step.reward), ~(step.terminal | step.truncated)
        tensors = (torch.as_tensor(array, device=value.device) for array in arrays)
        rows.append((logits, value, *tensors, cut_value))
        frames = step.observation
        episodes += step.episodes
    with torch.no_grad():
        _, last_value = network(torch.from_numpy(frames))
    columns = [torch.stack(column) for column in zip(*rows, strict=True)]
    return Rollout(*[*columns, last_value]), frames, episodes


def n_step_returns(
    rewards: Tensor, masks: Tensor, cut_values: Tensor, last_value: Tensor, gamma: float
) -> Tensor:
    """Each step's discounted rewards up to the end of its rollout or episode, then a value."""
    returns = torch.empty_like(rewards)  # (T, N)
    future = last_value
    for t in reversed(range(len(rewards))):
        future = returns[t] = rewards[t] + gamma * (masks[t] * future + cut_values[t])
    return returns


def loss_terms(
    logits: Tensor, values: Tensor, actions: Tensor, returns: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The actor's loss, the critic's loss and the policy's entropy, each a mean over (T, N)."""
    log_policy = logits.log_softmax(dim=-1)  # (T, N, A)
    log_probability = log_policy.gather(-1, actions.unsqueeze(-1)).squeeze(-1)  # (T, N)
    advantage = returns - values
    actor_loss = -(advantage.detach() * log_probability).mean()  # the actor must not move V
    entropy = -(log_policy.exp() * log_policy).sum(dim=-1).mean()
    return actor_loss, advantage.square().mean(), entropy


def falling(start: float, step: int, halved_at: int) -> float:
    """Half of `start` at step `halved_at`, a third at twice that, and so on."""
    return start / (1 + step / halved_at) if halved_at else start


def update(
    network: ActorCritic,
    optimizer: torch.optim.Optimizer,
    rollout: Rollout,
    args: argparse.Namespace,
    step: int = 0,
) -> dict[str, float]:
    """One gradient step on one rollout."""
    logits, values, actions, rewards, masks, cut_values, last_value = rollout
    returns = n_step_returns(rewards, masks, cut_values, last_value, args.gamma)
    actor_loss, critic_loss, entropy = loss_terms(logits, values, actions, returns)
    loss = (
        args.actor_loss_coefficient * actor_loss
        + args.critic_loss_coefficient * critic_loss
        - falling(args.entropy_loss_coefficient, step, args.entropy_halved_at) * entropy
    )
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm)
    optimizer.step()
    terms = {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": entropy}
    return {name: term.item() for name, term in terms.items()}


def learning_rate_at(step: int, lr: float, total_steps: int, anneal: bool) -> float:
    return lr * max(1 - step / total_steps, 0) if anneal else lr


def make_optimizer(network: ActorCritic, args: argparse.Namespace) -> torch.optim.Optimizer:
    weights = network.parameters()
    if args.optimizer == "adam":  # fused is one pass over the weights in place of ten
        return torch.optim.Adam(weights, args.lr, (0.9, args.alpha), args.eps, fused=True)
    # This decay moves no weight. It keeps dead units' statistics off 0, where sqrt is slow.
    return torch.optim.RMSprop(weights, args.lr, args.alpha, args.eps, weight_decay=1e-12)


def train(args: argparse.Namespace) -> Path:
    """Train until a stopping flag says otherwise, and return the run folder."""
    run = Run(args)
    if run.complete:
        return run.folder
    device, size = pick_device(args.device), FRAME_SIZE[args.network]
    tune_process(cpu_count())  # the network and the emulator take turns, so each has every core
    torch.manual_seed(run.seed)
    rng = np.random.default_rng(run.seed)

    games = AtariGames(args, args.num_envs, size)
    eval_game = AtariGames(args, 1, size) if args.eval_every else None
    network = ActorCritic(games.num_actions, args.network).to(device)
    if args.network != "nature" and run.step == 0:
        network.mean_frame.copy_(torch.from_numpy(games.mean_frame(run.seed)))
    optimizer = make_optimizer(network, args)
    steps_per_update = args.num_envs * args.num_steps

    columns = ["update", "actor_loss", "critic_loss", "entropy", "lr"]
    with run.open(games, columns, model=network, optimizer=optimizer):
        frames = games.reset(run.seed)
        while run.running:
            rollout, frames, episodes = collect_rollout(network, games, frames, args.num_steps, rng)
            lr = learning_rate_at(run.step, args.lr, args.total_steps, args.anneal_lr)
            optimizer.param_groups[0]["lr"] = lr = falling(lr, run.step, args.lr_halved_at)
            run.log(**update(network, optimizer, rollout, args, run.step), lr=lr)
            run.advance(steps_per_update, episodes)

            updates = run.counters["update"] = run.step // steps_per_update
            if eval_game and run.passed(args.eval_every):
                run.record_evaluation(evaluate(network, eval_game, args, run), network)
            if run.passed(args.save_freq * steps_per_update):
                run.save_latest(f"update-{updates}.pt")
            run.report_and_save(args.print_freq * steps_per_update or None)
    return run.folder


class Policy:
    """The agent at play: `act` takes one (4, H, W) stack of frames and returns an action."""

    def __init__(self, network: ActorCritic, seed: int | None = None) -> None:
        self.network, self.rng = network, np.random.default_rng(seed)

    def reset(self) -> None:
        """Call at the start of a game. This agent remembers nothing, so there is nothing to do."""

    @torch.no_grad()
    def act(self, observation: np.ndarray) -> int:
        logits, _ = self.network(torch.from_numpy(np.array([observation])))
        return int(sample_action(logits, self.rng)[0])


def load_policy(path: str | Path, seed: int | None = None) -> Policy:
    checkpoint = load_checkpoint(path, SCRIPT)
    network = ActorCritic(checkpoint["spaces"]["actions"], checkpoint["config"]["network"])
    restore(network, checkpoint, "model")
    return Policy(network, seed)


def evaluate(
    network: ActorCritic, game: AtariGames, args: argparse.Namespace, run: Run | None = None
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
