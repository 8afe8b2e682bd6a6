"""RDPG, the recurrent deterministic policy gradient (Heess et al. 2015, arXiv:1512.04455).

DDPG for tasks where one observation is not enough. Actor and critic each summarise the history h in
an LSTM, and both are trained through time on replayed stretches of episodes:

    critic: Q(h_t, a_t) -> r_t + gamma Q'(h_t+1, mu'(h_t+1))        actor: maximise Q(h_t, mu(h_t))

    python rdpg.py --hide-velocity --run-dir runs/rdpg
    python rdpg.py --eval runs/rdpg/latest.pt --eval-episodes 100
    python rdpg.py --hide-velocity --memory none

Unlike the paper, it learns from short windows unless told `--trajectory-length 0`, updates as it
plays, uses the Huber loss, and has a skip connection round each LSTM. The default, `--preset fast`,
also normalises observations, scales rewards, anneals the learning rates and penalises an actor
whose tanh saturates.

Shapes: T steps in a window, its context included, B windows in a batch, A action dimensions.

As one file: python tools/bundle.py rdpg.py --bare -o my_rdpg.py
"""

import argparse
import copy
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import common.startup  # noqa: F401

# isort: split
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from common.envs import GymBatch, MakeEnv, WithoutVelocities, has_bounds, to_bounds
from common.episode_replay import EpisodeReplay, Sequences
from common.errors import UsageError
from common.flags import (
    FlagParser,
    count,
    fraction,
    in_notebook,
    non_negative,
    positive,
    positive_count,
)
from common.machine import pick_device, tune_process
from common.normalizer import Normalizer
from common.step import Envs, Episode, Report

SCRIPT = "rdpg"
State = tuple[Tensor, Tensor] | None  # an LSTM's; None is a fresh one

PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},  # the defaults below
    "classic": {
        "memory": "actor",
        "lstm_size": 50,
        "gamma": 0.99,
        "normalize": False,
        "reward_scale": 1.0,
        "action_penalty": 0.0,
        "critic_lr": 1e-3,
        "actor_lr": 1e-4,
        "anneal_lr": False,
        "tau": 0.001,
        "batch_size": 64,
        "trajectory_length": 5,
        "context_steps": 0,
        "train_every": 5,
        "warmup": 10_000,
        "ou_theta": 0.15,
        "ou_sigma": 0.2,
        "noise_floor": 0.0,
        "total_steps": 1_000_000,
    },
}


def parse_flags(parser: FlagParser, argv: Sequence[str] | None) -> argparse.Namespace:
    parser.set_defaults(env="Pendulum-v1", preset="fast", total_steps=15_000)
    switch = argparse.BooleanOptionalAction
    # fmt: off
    add = parser.add_argument_group("RDPG").add_argument
    add("--hide-velocity", action="store_true", help="show positions only, so memory is needed")
    add("--memory", choices=["both", "actor", "none"], default="both", help="who has an LSTM")
    add("--lstm-size", type=positive_count, default=64, help="units in each LSTM")
    add("--gamma", "--discount", type=fraction, default=0.98, help="discount")
    add("--normalize", action=switch, default=True, help="standardise the observations")
    add("--reward-scale", type=positive, default=0.1, help="multiplies rewards, for learning only")
    add("--action-penalty", type=non_negative, default=0.01, help="on tanh inputs beyond +-1.5")
    add("--critic-lr", "--rate", type=positive, default=3e-3, help="the critic's learning rate")
    add("--actor-lr", "--prate", type=positive, default=1e-3, help="the actor's learning rate")
    add("--anneal-lr", action=switch, default=True, help="lower both to 0 at --total-steps")
    add("--target-tau", "--tau", dest="tau", type=fraction, default=0.08,
        help="how far the target networks move in a soft update")
    add = parser.add_argument_group("replay").add_argument
    add("--buffer-size", "--rmsize", type=positive_count, default=1_000_000, help="steps held")
    add("--batch-size", "--bsize", type=positive_count, default=32, help="windows in an update")
    add("--trajectory-length", type=count, default=12, help="after the context; 0 for episodes")
    add("--context-steps", type=count, default=4, help="burn-in of the LSTMs, with no loss")
    add("--train-every", type=positive_count, default=3, help="steps between updates")
    add = parser.add_argument_group("exploration").add_argument
    add("--warmup", type=count, default=1_000, help="uniformly random steps before any update")
    add("--ou-theta", type=fraction, default=0.7, help="Ornstein-Uhlenbeck mean reversion")
    add("--ou-sigma", type=non_negative, default=0.3, help="its scale, for actions in -1..1")
    add("--noise-decay-over", type=positive_count, default=50_000, help="steps to decay to 0")
    add("--noise-floor", type=fraction, default=0.3, help="the noise's least scale")
    # fmt: on
    args = parser.parse(argv)
    if max(args.warmup, args.context_steps + 1) > args.buffer_size:
        raise UsageError(
            f"--warmup and --context-steps must fit in --buffer-size {args.buffer_size}"
        )
    return args


class History(nn.Module):
    """Summarises the observations and actions so far. With `lstm_size` 0 it has no memory."""

    def __init__(self, observation_size: int, action_size: int, lstm_size: int) -> None:
        super().__init__()
        inputs = observation_size + action_size if lstm_size else observation_size
        self.normalizer = Normalizer(observation_size)
        self.embed = nn.Linear(inputs, 32)
        self.lstm = nn.LSTM(32, lstm_size) if lstm_size else None
        self.size = 32 + lstm_size

    def forward(
        self, observations: Tensor, previous_actions: Tensor, state: State = None
    ) -> tuple[Tensor, State]:
        observations = self.normalizer(observations)
        if self.lstm is None:  # without the previous action, which would leak history
            return self.embed(observations).relu(), None
        present = self.embed(torch.cat([observations, previous_actions], dim=-1)).relu()
        past, state = self.lstm(present, state)  # all T steps in one call
        return torch.cat([present, past], dim=-1), state  # (T, B, size) with a skip connection


def dense(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(),
        nn.Linear(64, 64), nn.ReLU(),
        nn.Linear(64, outputs),
    )  # fmt: skip


class Actor(nn.Module):
    """mu(h), before the tanh that bounds it."""

    def __init__(self, observation_size: int, action_size: int, lstm_size: int) -> None:
        super().__init__()
        self.history = History(observation_size, action_size, lstm_size)
        self.head = dense(self.history.size, action_size)

    def forward(
        self, observations: Tensor, previous_actions: Tensor, state: State = None
    ) -> tuple[Tensor, State]:
        history, state = self.history(observations, previous_actions, state)
        return self.head(history), state  # (T, B, A)


class Critic(nn.Module):
    """Q(h, a). The action enters after the LSTM, so any action is valued on the same history."""

    def __init__(self, observation_size: int, action_size: int, lstm_size: int) -> None:
        super().__init__()
        self.history = History(observation_size, action_size, lstm_size)
        self.head = dense(self.history.size + action_size, 1)

    def forward(self, observations: Tensor, previous_actions: Tensor, actions: Tensor) -> Tensor:
        history, _ = self.history(observations, previous_actions)
        return self.head(torch.cat([history, actions], dim=-1)).squeeze(-1)  # (T, B)


class Agent(NamedTuple):
    actor: Actor
    critic: Critic
    target_actor: Actor
    target_critic: Critic
    actor_optimizer: torch.optim.Optimizer
    critic_optimizer: torch.optim.Optimizer


@torch.no_grad()
def greedy_action(
    actor: Actor, observation: np.ndarray, previous_action: np.ndarray, state: State
) -> tuple[np.ndarray, State]:
    """mu(h) as (1, A), and the LSTM's new state, after one more observation."""
    device = actor.history.embed.weight.device
    seen = torch.tensor(observation[None], device=device)  # (1, 1, observation): T and B are 1
    unbounded, state = actor(seen, torch.tensor(previous_action[None], device=device), state)
    return unbounded[0].tanh().cpu().numpy(), state


def ornstein_uhlenbeck(
    noise: np.ndarray, theta: float, sigma: float, rng: np.random.Generator
) -> np.ndarray:
    """The next value of a random walk that is pulled back towards 0."""
    return (1 - theta) * noise + sigma * rng.standard_normal(noise.shape)


def noise_scale_at(step: int, warmup: int, decay_over: int, floor: float) -> float:
    """1 until the warm-up ends, then down in a straight line to `floor`."""
    return max(1 - max(step - warmup, 0) / decay_over, floor)


def learning_rate_at(step: int, lr: float, total_steps: int, anneal: bool) -> float:
    """Constant, or annealed in a straight line to 0 at `total_steps`."""
    return lr * max(1 - step / total_steps, 0) if anneal else lr


@torch.no_grad()
def q_targets(
    target_actor: Actor,
    target_critic: Critic,
    observations: Tensor,
    previous_actions: Tensor,
    rewards: Tensor,
    discounts: Tensor,
) -> Tensor:
    """r_t + discount_t Q'(h_t+1, mu'(h_t+1)), where h_t+1 starts at the window's first step.

    `observations` and `previous_actions` are (T + 1, B, ...). The others and the result are (T, B).
    """
    unbounded, _ = target_actor(observations, previous_actions)
    q = target_critic(observations, previous_actions, unbounded.tanh())  # (T + 1, B)
    return rewards + discounts * q[1:]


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
    """One step for the critic, then one for the actor against the critic as it now is.

    The critic has the Huber loss, and the actor's loss adds `args.action_penalty` times its
    `saturation`. Then both targets move by `args.tau`. `descend` takes one gradient step.
    """
    actor, critic, target_actor, target_critic, actor_optimizer, critic_optimizer = agent
    tensor = functools.partial(torch.as_tensor, device=next(actor.parameters()).device)
    observations = tensor(batch.observations)  # (T + 1, B, observation)
    previous_actions = tensor(batch.previous_actions)  # (T + 1, B, A)
    mask = tensor(batch.mask)  # (T, B) False on context steps and on padding
    rewards, terminal = args.reward_scale * tensor(batch.rewards), tensor(batch.terminal)  # (T, B)
    critic_lr = learning_rate_at(step, args.critic_lr, args.total_steps, args.anneal_lr)
    actor_lr = learning_rate_at(step, args.actor_lr, args.total_steps, args.anneal_lr)

    discounts = torch.where(terminal, 0.0, args.gamma)  # no bootstrap from a terminal state
    y = q_targets(target_actor, target_critic, observations, previous_actions, rewards, discounts)
    seen, previous = observations[:-1], previous_actions[:-1]  # the history at each of the T steps
    taken = previous_actions[1:]  # the action at step t is the one before observation t + 1
    q = critic(seen, previous, taken)  # (T, B)
    critic_loss = masked_mean(nn.functional.smooth_l1_loss(q, y, reduction="none"), mask)
    descend(critic_optimizer, critic_loss, critic_lr)

    unbounded, _ = actor(seen, previous)
    policy_q = critic(seen, previous, unbounded.tanh())  # Q(h, mu(h)), which the actor maximises
    actor_loss = masked_mean(args.action_penalty * saturation(unbounded) - policy_q, mask)
    descend(actor_optimizer, actor_loss, actor_lr)

    soft_update(target_actor, actor, args.tau)
    soft_update(target_critic, critic, args.tau)
    terms = {"critic_loss": critic_loss, "actor_loss": actor_loss, "mean_q": masked_mean(q, mask)}
    return {name: term.item() for name, term in terms.items()}


def learn(
    args: argparse.Namespace, env: Envs, agent: Agent, seed: int, step: int = 0
) -> Iterator[Report]:
    """Act, store and learn, for ever. Yields after each step."""
    rng, action_size = np.random.default_rng(seed), env.spaces["actions"]
    replay = EpisodeReplay(args.buffer_size, env.spaces["observation"][0], action_size)
    observation, new_episode = env.reset(seed), True
    while True:
        if new_episode:
            state: State = None
            action = np.zeros((1, action_size), dtype=np.float32)
            noise = np.zeros((1, action_size))
        # The actor is told the last action that was really taken, noise and all.
        mu, state = greedy_action(agent.actor, observation, action, state)
        scale = noise_scale_at(step, args.warmup, args.noise_decay_over, args.noise_floor)
        noise = ornstein_uhlenbeck(noise, args.ou_theta, args.ou_sigma, rng)
        if step < args.warmup:
            action = rng.uniform(-1, 1, mu.shape).astype(np.float32)
        else:
            action = (mu + scale * noise).clip(-1, 1).astype(np.float32)

        result = env.step(to_bounds(action, env.spaces))
        replay.add(observation, action, result)
        agent.actor.history.normalizer.see(result)
        observation, new_episode = result.observation, result.restarted[0]
        step += 1

        losses = {}
        # The replay's size and not `step`, which need not start at 0.
        if len(replay) >= args.warmup and step % args.train_every == 0:
            batch = replay.sample(args.batch_size, args.trajectory_length, args.context_steps, rng)
            losses = update(agent, batch, args, step)
        yield Report(1, result.episodes, {"noise_scale": scale, **losses})


def build_envs(
    args: argparse.Namespace, make_env: MakeEnv | None = None, training: bool = True
) -> GymBatch:
    """`make_env` stands in for --env. Without `training`, one copy to evaluate on."""
    batch = WithoutVelocities if args.hide_velocity else GymBatch
    return batch(args.env, 1, Box, make_env, args.env_kwargs, args.max_episode_steps, training)


def make_agent(observation_size: int, action_size: int, args: argparse.Namespace) -> Agent:
    actor = Actor(observation_size, action_size, 0 if args.memory == "none" else args.lstm_size)
    critic = Critic(observation_size, action_size, args.lstm_size if args.memory == "both" else 0)
    target_actor, target_critic = copy.deepcopy(actor), copy.deepcopy(critic)
    device = pick_device(args.device)
    for network in actor, critic, target_actor, target_critic:
        network.history.normalizer = actor.history.normalizer  # all must read an observation alike
        network.to(device)
    actor_optimizer = torch.optim.Adam(actor.parameters(), args.actor_lr, fused=True)
    critic_optimizer = torch.optim.Adam(critic.parameters(), args.critic_lr, fused=True)
    return Agent(actor, critic, target_actor, target_critic, actor_optimizer, critic_optimizer)


def build_agent(args: argparse.Namespace, env: Envs, seed: int) -> Agent:
    if not has_bounds(env.spaces).all():  # tanh has to span them
        raise UsageError(f"{args.env} has unbounded actions. Bound them, or use a3c_continuous.py")
    tune_process(threads=1)  # these networks are too small to gain from more
    torch.manual_seed(seed)
    agent = make_agent(env.spaces["observation"][0], env.spaces["actions"], args)
    agent.actor.history.normalizer.gamma = args.gamma if args.normalize else None
    return agent


# ---- Running it: run folder, checkpoints, evaluation and video. The algorithm ends above. ----

from common import harness  # noqa: E402


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = harness.Parser(SCRIPT, __doc__, PRESETS)
    parser.set_defaults(save_every=5_000, eval_every=5_000)
    explained = "steps that only the critic learns for; if not given, what a new one needs"
    add = parser.add_argument_group("with --init-from").add_argument
    add("--critic-warmup", type=count, default=0, help=explained)
    return parse_flags(parser, argv)


def train(args: argparse.Namespace, make_env: MakeEnv | None = None) -> Path:
    """Train until a stopping flag says otherwise, and return the run folder."""
    with harness.Run(args, make_env) as run:
        if run.complete:
            return run.folder
        args = run.args
        env = run.own(build_envs(args, run.make_env))
        if args.eval_every:
            eval_env = run.own(build_envs(args, run.make_env, training=False))
        sizes = env.spaces["observation"][0], env.spaces["actions"]
        run.check_replay(EpisodeReplay.bytes_needed(args.buffer_size, *sizes), args.warmup)
        agent = build_agent(args, env, run.seed)
        run.start(env, agent)
        for _ in run.follow(harness.learn_on(learn, args, env, agent, run.seed, run.step)):
            if run.passed(args.eval_every):
                run.record_evaluation(evaluate(agent.actor, eval_env, args, run), agent.actor)
    return run.folder


class Policy:
    """The agent at play: `reset` at the start of an episode, then `act` on each observation."""

    def __init__(self, actor: Actor, spaces: dict[str, Any]) -> None:
        self.actor, self.spaces = actor, spaces
        self.reset()

    def reset(self) -> None:
        self.state: State = None
        self.previous_action = np.zeros((1, self.spaces["actions"]), dtype=np.float32)

    def propose(self, observation: np.ndarray) -> np.ndarray:
        """Take a (1, observation) in, and return mu(h). The caller sets `previous_action`."""
        mu, self.state = greedy_action(self.actor, observation, self.previous_action, self.state)
        return mu

    def act(self, observation: np.ndarray) -> np.ndarray:
        self.previous_action = self.propose(harness.as_input(observation, self.spaces))
        return to_bounds(self.previous_action, self.spaces)[0, ...]  # an array even if 0-d


def load_policy(path: str | Path) -> Policy:
    checkpoint = harness.load_checkpoint(path, SCRIPT)
    spaces, config = checkpoint["spaces"], checkpoint["config"]
    lstm_size = 0 if config["memory"] == "none" else config["lstm_size"]
    actor = Actor(spaces["observation"][0], spaces["actions"], lstm_size)
    harness.restore(actor, checkpoint, "model")
    return Policy(actor, spaces)


def evaluate(
    actor: Actor, env: Envs, args: argparse.Namespace, run: harness.Run | None = None
) -> list[Episode]:
    return harness.play_episodes(lambda _: Policy(actor, env.spaces), env, args, run)


def play(args: argparse.Namespace) -> None:
    actor = load_policy(args.eval).actor.to(pick_device(args.device))
    with harness.Playback(args) as playback:
        env = playback.start(build_envs(args, playback.make_env, training=False))
        episodes = evaluate(actor, env, args)
    harness.print_scores(args.env, episodes)


def main(argv: Sequence[str] | None = None) -> int:
    return harness.run_command(argv, parse_args, train, play)


__getattr__ = harness.old_script_names(SCRIPT)  # for programs written against earlier releases

if __name__ == "__main__" and not in_notebook(globals()):
    sys.exit(main())
