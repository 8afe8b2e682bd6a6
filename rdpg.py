"""RDPG, the recurrent deterministic policy gradient (Heess et al. 2015, arXiv:1512.04455).

DDPG for tasks where one observation is not enough. Actor and critic each summarise the history h in
an LSTM, and both are trained through time on replayed stretches of episodes:

    critic: Q(h_t, a_t) -> r_t + gamma Q'(h_t+1, mu'(h_t+1))        actor: maximise Q(h_t, mu(h_t))

    python rdpg.py --hide-velocity --total-steps 15000 --run-dir runs/rdpg
    python rdpg.py --eval runs/rdpg --eval-episodes 100
    python rdpg.py --env HalfCheetah-v5 --hide-velocity

Unlike the paper, it learns from windows unless told `--trajectory-length 0`, updates as it
plays, clips huge errors, and has a skip connection round each LSTM. The default, `--preset fast`,
also normalises observations and rewards, learns from lambda-returns, delays the actor, decays the
critic's weights, anneals the learning rates and penalises an actor whose tanh saturates.

Shapes: T steps in a window, its context included, B windows in a batch, A action dimensions.

As one file: python tools/bundle.py rdpg.py -o my_rdpg.py
"""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common.checkpoint import load_checkpoint
from common.cli import parse_flags, with_exit_code
from common.encoder import Convolutions
from common.envs import Envs, GymBatch, MakeEnv, Report, WithoutVelocities
from common.evaluate import BasePolicy, play
from common.flags import count, fraction, non_negative, positive, shared_flags, size, up_to
from common.networks import copy_sharing_statistics, evaluation_mode, pick_device
from common.normalize import Normalizer
from common.replay import EpisodeReplay, Sequences
from common.run import Run
from common.spaces import Spaces
from common.utils import UsageError, linear_decay, loss_report, use_threads

SCRIPT = "rdpg"
State = tuple[Tensor, Tensor, Tensor] | None  # the LSTM's, and the last observation; None is fresh

# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},  # the defaults of the flags below
    "classic": {
        "memory": "actor", "lstm_size": 50, "hidden_size": 64, "memory_steps": 0,
        "differences": False, "layer_norm": False, "td_lambda": 0.0, "actor_every": 1,
        "gamma": 0.99, "target_tau": 0.001, "weight_decay": 0.0,
        "normalize": False, "reward_scale": 1.0, "action_penalty": 0.0,
        "critic_lr": 1e-3, "actor_lr": 1e-4, "anneal_lr": False, "total_steps": 1_000_000,
        "batch_size": 64, "trajectory_length": 5, "context_steps": 0, "train_every": 5,
        "warmup": 10_000, "pink_noise": False, "ou_theta": 0.15, "ou_sigma": 0.2,
        "noise_decay_over": 50_000, "noise_floor": 0.0, "huber_threshold": 1.0,
    },
}


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, parents=[shared_flags(PRESETS)])
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--hide-velocity", action="store_true", help="show positions only, so memory is needed")
    add("--memory", choices=["both", "actor", "none"], default="both", help="who has an LSTM")
    add("--lstm-size", type=up_to(2_048), default=64, help="units in each LSTM")
    add("--memory-steps", type=up_to(1_000, 0), default=32, help="how far back learning reaches")
    add("--differences", action=switch, default=True, help="an LSTM also reads o_t - o_t-1")
    add("--layer-norm", action=switch, default=True, help="in the critic's head")
    add("--gamma", type=fraction, default=0.99, help="discount")
    add("--td-lambda", type=fraction, default=0.7, help="0 trusts Q', 1 the replayed rewards")
    add("--huber-threshold", type=positive, default=1_000.0, help="errors up to this are squared")
    add("--weight-decay", type=non_negative, help="the critic's: 1, or less for a long memory")
    add("--action-penalty", type=non_negative, default=0.01, help="on tanh inputs beyond +-1.5")
    add("--critic-lr", type=positive, default=3e-3, help="the critic's learning rate")
    add("--actor-lr", type=positive, default=2e-3, help="the actor's learning rate")
    add("--anneal-lr", action=switch, default=True, help="lower both to 0 at --total-steps")
    add("--target-tau", type=fraction, default=0.08, help="how far the targets move in an update")
    add("--critic-warmup", type=count, help="steps before the actor learns, after --init-from")
    add("--buffer-size", type=size, default=1_000_000, help="steps held")
    add("--batch-size", type=up_to(100_000), default=32, help="windows in an update")
    add("--trajectory-length", type=up_to(10**6, 0), default=12, help="a window; 0 for episodes")
    add("--context-steps", type=up_to(10**6, 0), default=4, help="LSTM burn-in, with no loss")
    add("--train-every", type=size, default=3, help="steps between updates")
    add("--actor-every", type=size, default=2, help="updates between the actor's and targets'")
    add("--warmup", type=count, default=1_000, help="random steps before any update")
    add("--pink-noise", action=switch, default=True, help="add slower random walks")
    add("--ou-theta", type=fraction, default=0.7, help="Ornstein-Uhlenbeck mean reversion")
    add("--ou-sigma", type=non_negative, default=1.0, help="its scale, for actions in -1..1")
    add("--noise-decay-over", type=size, default=7_000, help="steps of a linear decay")
    add("--noise-floor", type=fraction, default=0.2, help="the noise's least scale")
    add("--reward-scale", type=positive, help="for learning only: 1, or with --no-normalize 0.1")
    add("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto", help="auto tries CUDA")
    parser.set_defaults(env="Pendulum-v1", total_steps=150_000, save_every=5_000)
    args = parse_flags(parser, argv, SCRIPT, PRESETS)
    if args.reward_scale is None:
        args.reward_scale = 1.0 if args.normalize else 0.1
    if args.weight_decay is None:  # a distant cue's gradient is faint, and decay would smother it
        args.weight_decay = 32 / max(args.memory_steps, 32)
    if args.critic_warmup is None:  # best.pt has no critic, and a new one would mislead its actor
        new_critic = args.init_from and "critic" not in load_checkpoint(args.init_from)
        args.critic_warmup = 1_250 * args.train_every if new_critic else 0
    if max(args.warmup, args.context_steps + 1) > args.buffer_size:
        parser.error("--warmup and --context-steps must fit in --buffer-size")
    if args.pink_noise and not args.ou_theta:
        parser.error("with --ou-theta 0 pink noise never moves. Add --no-pink-noise")
    return args
# fmt: on


class History(nn.Module):
    """Summarises the observations and actions so far. With `lstm_size` 0 it has no memory."""

    def __init__(self, spaces: Spaces, args: argparse.Namespace, lstm_size: int) -> None:
        super().__init__()
        self.normalizer, self.actions = Normalizer(spaces, args), spaces.actions
        self.images = Convolutions(spaces, args)  # any other number passes through
        observed, width = self.images.features, args.hidden_size // 2
        self.differences = self.images.sizes[-1] * args.differences  # not of an image's features
        with_history = observed + spaces.actions + self.differences
        self.embed = nn.Linear(with_history if lstm_size else observed, width)
        self.lstm = nn.LSTM(width, lstm_size) if lstm_size else None
        self.size = width + lstm_size
        if self.lstm and args.memory_steps:  # half the units start slow (Tallec and Ollivier 2018)
            forget = torch.linspace(-1, 1, lstm_size).relu() * math.log(3 * args.memory_steps)
            gates = self.lstm.get_parameter("bias_ih_l0").data  # input, forget, and two more
            gates[: 2 * lstm_size] = torch.cat([-forget, forget])

    def forward(
        self, observations: Tensor, previous_actions: Tensor, state: State = None
    ) -> tuple[Tensor, State]:
        observations = self.images(self.normalizer(observations))
        if self.lstm is None:  # without the previous action, which would leak history
            return self.embed(observations).relu(), None
        inputs, numbers = [observations, previous_actions], observations[..., -self.differences :]
        if self.differences:  # an LSTM is slow to find so small a change. asinh tames a large one
            last = state[2] if state else numbers[:1]
            inputs.append(torch.asinh(4 * numbers.diff(dim=0, prepend=last)))
        present = self.embed(torch.cat(inputs, dim=-1)).relu()
        past, (hidden, cell) = self.lstm(present, state and state[:2])  # all T steps in one call
        history = torch.cat([present, past], dim=-1)  # (T, B, size) with a skip connection
        return history, (hidden, cell, numbers[-1:])


def dense(inputs: int, width: int, outputs: int, layer_norm: bool = False) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, width), *[nn.LayerNorm(width)] * layer_norm, nn.ReLU(),
        nn.Linear(width, width), nn.ReLU(),
        nn.Linear(width, outputs),
    )  # fmt: skip


class Actor(nn.Module):
    """mu(h), before the tanh that bounds it."""

    def __init__(self, spaces: Spaces, args: argparse.Namespace) -> None:
        super().__init__()
        self.history = History(spaces, args, 0 if args.memory == "none" else args.lstm_size)
        self.head = dense(self.history.size, args.hidden_size, spaces.actions)

    def forward(
        self, observations: Tensor, previous_actions: Tensor, state: State = None
    ) -> tuple[Tensor, State]:
        history, state = self.history(observations, previous_actions, state)
        return self.head(history), state  # (T, B, A)

    def probe(self, observations: Tensor) -> Any:
        """A checkpoint records these outputs, so that no other network can play it."""
        actions = torch.full([len(observations), 1, self.history.actions], 0.5)
        return self(observations[:, None], actions)


class Critic(nn.Module):
    """Q(h, a). The action enters after the LSTM, so any action is valued on the same history."""

    def __init__(self, spaces: Spaces, args: argparse.Namespace) -> None:
        super().__init__()
        self.history = History(spaces, args, args.lstm_size if args.memory == "both" else 0)
        self.head = dense(self.history.size + spaces.actions, args.hidden_size, 1, args.layer_norm)

    def forward(self, observations: Tensor, previous_actions: Tensor, actions: Tensor) -> Tensor:
        history, _ = self.history(observations, previous_actions)
        return self.head(torch.cat([history, actions], dim=-1)).squeeze(-1)  # (T, B)

    def probe(self, observations: Tensor) -> Any:
        actions = torch.full([len(observations), 1, self.history.actions], 0.5)
        return self(observations[:, None], actions, -actions)


class Agent(NamedTuple):
    actor: Actor
    critic: Critic
    target_actor: Actor
    target_critic: Critic
    actor_optimizer: torch.optim.Optimizer
    critic_optimizer: torch.optim.Optimizer


def greedy_action(
    actor: Actor, observation: np.ndarray, previous_action: np.ndarray, state: State
) -> tuple[np.ndarray, State]:
    """mu(h) as (1, A), and the LSTM's new state, after one more observation."""
    device = actor.history.embed.weight.device
    seen = torch.tensor(observation[None], device=device)  # (1, 1, observation): T and B are 1
    with evaluation_mode(actor):
        unbounded, state = actor(seen, torch.tensor(previous_action[None], device=device), state)
    return unbounded[0].tanh().cpu().numpy(), state


def ornstein_uhlenbeck(
    noise: np.ndarray, theta: Any, sigma: Any, rng: np.random.Generator
) -> np.ndarray:
    """The next value of a random walk that is pulled back towards 0. It draws from `rng`."""
    return (1 - theta) * noise + sigma * rng.standard_normal(noise.shape)


def pink_noise(walks: np.ndarray, theta: float, rng: np.random.Generator) -> np.ndarray:
    """The next values of (K, A) walks, each four times slower than the last, of variance 1 / K.

    Their sum has like power in every octave, so it both jitters and drifts (Eberhard et al. 2023).
    """
    thetas = theta / 4.0 ** np.arange(len(walks))[:, None]
    return ornstein_uhlenbeck(walks, thetas, np.sqrt(thetas * (2 - thetas) / len(walks)), rng)


def noise_scale_at(step: int, warmup: int, decay_over: int, floor: float) -> float:
    """1 until the warm-up ends, then down in a straight line to `floor`."""
    return max(1 - max(step - warmup, 0) / decay_over, floor)


def explore(
    mu: np.ndarray,
    walks: np.ndarray,
    scale: float,
    warming_up: bool,
    args: argparse.Namespace,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The actor's (1, A) choice with noise added, and the walks that the noise goes on from."""
    if args.pink_noise:
        walks = pink_noise(walks, args.ou_theta, rng)
        action = mu + scale * args.ou_sigma * walks.sum(axis=0)
    else:
        walks = ornstein_uhlenbeck(walks, args.ou_theta, args.ou_sigma, rng)
        action = mu + scale * walks
    if warming_up:
        # One motor explores far by drifting. Several would throw a body over, and it would then
        # learn only how to move while lying down.
        drifts = args.pink_noise and mu.size == 1
        action = walks.sum(axis=0, keepdims=True) if drifts else rng.uniform(-1, 1, mu.shape)
    return action.clip(-1, 1).astype(np.float32), walks


def learning_rates_at(step: int, args: argparse.Namespace) -> tuple[float, float]:
    """The critic's and the actor's, which after --critic-warmup rises over 3,000 updates."""
    decay = linear_decay(step, args.total_steps) if args.anneal_lr else 1.0
    updates = (step - 1 - args.warmup - args.critic_warmup) / args.train_every  # the actor's so far
    ramp = min(max(updates + 1, 0) / 3_000, 1) if args.critic_warmup else 1.0
    return args.critic_lr * decay, args.actor_lr * ramp * decay


@torch.no_grad()
def q_targets(
    target_actor: Actor,
    target_critic: Critic,
    observations: Tensor,
    previous_actions: Tensor,
    rewards: Tensor,
    discounts: Tensor,
) -> Tensor:
    """r_t + discount_t Q'(h_t+1, mu'(h_t+1)), where the LSTMs start afresh with the window.

    `observations` and `previous_actions` are (T + 1, B, ...). The others and the result are (T, B).
    """
    unbounded, _ = target_actor(observations, previous_actions)
    q = target_critic(observations, previous_actions, unbounded.tanh())  # (T + 1, B)
    return rewards + discounts * q[1:]


def lambda_returns(
    y: Tensor, rewards: Tensor, discounts: Tensor, mask: Tensor, td_lambda: float
) -> Tensor:
    """G_t = (1 - lambda) y_t + lambda (r_t + discount_t G_t+1), or y_t at a window's last step.

    All are (T, B). As in Peng's Q(lambda), nothing corrects for the replayed actions.
    """
    returns, lambdas = list(y), td_lambda * mask
    for t in reversed(range(len(y) - 1)):
        returns[t] = y[t].lerp(rewards[t].addcmul(discounts[t], returns[t + 1]), lambdas[t + 1])
    return torch.stack(returns)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of the values where `mask` is True."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


def saturation(unbounded: Tensor) -> Tensor:  # (T, B, A) to (T, B)
    """How far an actor's outputs lie beyond +-1.5, where the gradient of tanh vanishes."""
    return (unbounded.abs() - 1.5).relu().square().mean(dim=-1)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, lr: float) -> None:
    """One gradient step. `inputs` keeps the actor's loss out of the critic's gradients."""
    optimizer.param_groups[0]["lr"] = lr
    optimizer.zero_grad()
    trainable = [weight for weight in optimizer.param_groups[0]["params"] if weight.requires_grad]
    if trainable:  # the whole network may be frozen
        loss.backward(inputs=trainable)
        optimizer.step()


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak averaging: move each of the target's weights a share `tau` of the way."""
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.lerp_(new, tau)


def update(agent: Agent, batch: Sequences, args: argparse.Namespace, step: int) -> dict[str, float]:
    """One step for the critic. If `actor_is_due`, one for the actor against that new critic.

    The critic has the Huber loss with `args.huber_threshold` to the `lambda_returns` of
    `td_lambda`. The actor's loss adds `args.action_penalty` times its `saturation`. After the
    actor's step both targets move by `args.target_tau`. `descend` takes one gradient step. The
    action taken at step t is `previous_actions[t + 1]`.
    """
    actor, critic, target_actor, target_critic, actor_optimizer, critic_optimizer = agent
    observations, previous_actions = batch.observations, batch.previous_actions  # (T + 1, B, ...)
    rewards, terminal = args.reward_scale * batch.rewards, batch.terminal  # (T, B)
    mask = batch.mask  # (T, B) False on padding, and on context unless the episode starts there
    critic_lr, actor_lr = learning_rates_at(step, args)
    actor_is_due = step // args.train_every % args.actor_every == 0  # delayed, as in TD3
    noise = noise_scale_at(step, args.warmup, args.noise_decay_over, args.noise_floor)
    td_lambda = args.td_lambda * (1 - noise)  # noisy play is a poor guide

    discounts = torch.where(terminal, 0.0, args.gamma)  # no bootstrap from a terminal state
    y = q_targets(target_actor, target_critic, observations, previous_actions, rewards, discounts)
    y = lambda_returns(y, rewards, discounts, mask, td_lambda)
    seen, previous = observations[:-1], previous_actions[:-1]  # the history at each of the T steps
    taken = previous_actions[1:]
    q = critic(seen, previous, taken)  # (T, B)
    errors = nn.functional.huber_loss(q, y, reduction="none", delta=args.huber_threshold)
    critic_loss = masked_mean(errors, mask)
    descend(critic_optimizer, critic_loss, critic_lr)
    report = loss_report(q[mask], y[mask], critic_loss=critic_loss, mean_q=masked_mean(q, mask))
    if not actor_is_due:
        return report

    unbounded, _ = actor(seen, previous)
    policy_q = critic(seen, previous, unbounded.tanh())  # Q(h, mu(h)), which the actor maximises
    actor_loss = masked_mean(args.action_penalty * saturation(unbounded) - policy_q, mask)
    descend(actor_optimizer, actor_loss, actor_lr)

    soft_update(target_actor, actor, args.target_tau)
    soft_update(target_critic, critic, args.target_tau)
    return report | {"actor_loss": actor_loss.item()}


@torch.no_grad()
def decay_weights(critic: Critic, rate: float, explained_variance: float, step: int) -> None:
    """As in ridge regression, shrink them while the data are few or the targets are noisy.

    Or else the critic memorises each lucky reward by its history, and learns no cue and no risk.
    """
    doubt = max(linear_decay(step, 15_000), 1 - explained_variance)
    for weight in critic.parameters():
        if weight.ndim > 1 and weight.requires_grad:  # not the biases, which keep slow gates slow
            weight.mul_(1 - min(rate * doubt, 1))


def windows_at(step: int, args: argparse.Namespace) -> tuple[int, int, int]:
    """How many windows an update takes, their length, and the steps of burn-in before that.

    Many short ones make a varied batch. One update in three takes long ones instead, which reach
    --memory-steps further back, and are fewer so that they cost about the same.
    """
    windows, length, context = args.batch_size, args.trajectory_length, args.context_steps
    if length and step // args.train_every % 3 == 0:
        fewer = windows * (context + length) // (context + length + args.memory_steps)
        windows, length = max(fewer, min(windows, 4)), length + args.memory_steps
    return windows, length, context


def learn(
    args: argparse.Namespace,
    envs: Envs,
    agent: Agent,
    seed: int,
    step: int = 0,
    replay: EpisodeReplay | None = None,
) -> Iterator[Report]:
    """Act, store and learn, for ever. Yields after each step."""
    rng, device = np.random.default_rng(seed), next(agent.actor.parameters()).device
    normalizer = agent.actor.history.normalizer
    if replay is None:  # `train` brings one, which it saves
        replay = EpisodeReplay(args.buffer_size, envs.spaces)
    observation, new_episode = envs.reset(seed), True
    while True:
        if new_episode:
            state: State = None
            action: np.ndarray = np.zeros((1, envs.spaces.actions), dtype=np.float32)
            walks = np.zeros((4 if args.pink_noise else 1, envs.spaces.actions))
        # The actor is told the last action that was really taken, noise and all.
        mu, state = greedy_action(agent.actor, observation, action, state)
        scale = noise_scale_at(step, args.warmup, args.noise_decay_over, args.noise_floor)
        action, walks = explore(mu, walks, scale, step < args.warmup, args, rng)

        result = envs.step(action)  # the batch maps -1..1 onto the Box
        replay.add(observation, action, result)
        normalizer.see(result)  # updates its running statistics
        observation, new_episode = result.observation, result.restarted[0]
        step += 1

        losses = {}
        # The replay's size and not `step`, since a run may start again with an empty one.
        if len(replay) >= args.warmup and step % args.train_every == 0:
            batch = replay.sample(*windows_at(step, args), rng, device)
            losses = update(agent, batch.rescaled(normalizer), args, step)
            rate = args.weight_decay * learning_rates_at(step, args)[0]
            decay_weights(agent.critic, rate, losses.get("explained_variance", 1), step)
        yield Report(1, result.episodes, {"noise_scale": scale, **losses})


def build_envs(
    args: argparse.Namespace, make_env: MakeEnv | None = None, training: bool = True
) -> Envs:
    """`make_env` stands in for --env. Without `training`, even an endless task has a time limit."""
    batch = WithoutVelocities if args.hide_velocity else GymBatch
    return batch(args, 1, make_env, training)


def build_agent(args: argparse.Namespace, envs: Envs, seed: int) -> Agent:
    if not envs.spaces.bounded.all():  # tanh has to span them
        raise UsageError(f"{args.env} has unbounded actions. Bound them, or use a3c_continuous.py")
    use_threads(envs.threads)
    torch.manual_seed(seed)
    device = pick_device(args.device)
    actor, critic = Actor(envs.spaces, args).to(device), Critic(envs.spaces, args).to(device)
    critic.history.normalizer = actor.history.normalizer  # all must read an observation alike
    target_actor = copy_sharing_statistics(actor).eval().to(device)  # `to` repacks an LSTM on CUDA
    target_critic = copy_sharing_statistics(critic).eval().to(device)
    actor_optimizer = torch.optim.Adam(actor.parameters(), args.actor_lr, fused=True)
    critic_optimizer = torch.optim.Adam(critic.parameters(), args.critic_lr, fused=True)
    return Agent(actor, critic, target_actor, target_critic, actor_optimizer, critic_optimizer)


class Policy(BasePolicy):
    def reset(self) -> None:
        self.state: State = None
        self.action = np.zeros((1, self.spaces.actions), dtype=np.float32)

    def choose(self, observation: np.ndarray) -> np.ndarray:
        self.action, self.state = greedy_action(self.network, observation, self.action, self.state)
        return self.action


def load_policy(path: str | Path, deterministic: bool = True) -> Policy:
    """It acts without noise, whatever `deterministic` says."""
    return Policy.load(path, SCRIPT, Actor)


def train(args: argparse.Namespace, make_env: MakeEnv | None = None) -> Path:
    """Train until a stopping flag says otherwise, and return the run folder."""
    with Run(args, make_env, parse_args) as run:
        if run.complete:
            return run.folder
        args = run.args
        envs = run.enter_context(closing(build_envs(args, make_env)))
        agent = build_agent(args, envs, run.seed)
        replay = EpisodeReplay(min(args.buffer_size, args.total_steps), envs.spaces)
        run.start(envs, agent, replay)  # which loads --resume or --init-from
        reports = learn(args, envs, agent, run.seed, run.step, replay)
        while run.running:
            run.record(next(reports))
            if run.passed(args.eval_every):
                run.evaluate(Policy, build_envs)
    return run.folder


@with_exit_code
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    if args.eval:
        play(args, load_policy(args.eval), build_envs)
    else:
        train(args)


if __name__ == "__main__":
    sys.exit(main())
