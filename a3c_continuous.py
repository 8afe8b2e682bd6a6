"""A3C with a Gaussian policy, for Box actions (Mnih et al. 2016, arXiv:1602.01783, section 9).

Several processes each copy one shared model, play a few steps, and apply their gradient to the
shared weights without waiting for one another. An LSTM network gives a mean and a variance for
each action dimension, and the advantage is GAE (Schulman et al. 2016):

    log pi(a) = -0.5 ((a - mean)^2 / variance + log(2 pi variance))
    loss = sum_t -advantage_t log pi(a_t) + (R_t - V(s_t))^2 - 1e-4 entropy(pi_t)

    python a3c_continuous.py --run-dir runs/pendulum
    python a3c_continuous.py --eval runs/pendulum --eval-episodes 100
    python a3c_continuous.py --env HalfCheetah-v5 --total-steps 1e6

Unlike the paper, actor and critic share one network, returns bootstrap, and the optimiser is a
shared Adam. The default, `--preset fast`, also normalises observations and rewards, steps many
environments in each worker, keeps the variance above a floor and the mean near the action's bounds,
anneals the learning rate, and backpropagates through the last --memory-steps.

Shapes: T steps in a rollout, N environments in a worker, A action dimensions.

As one file: python tools/bundle.py a3c_continuous.py -o my_gaussian.py
"""

import argparse
import functools
import itertools
import math
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common.cli import parse_flags, with_exit_code
from common.encoder import Convolutions
from common.envs import Envs, Episode, GymBatch, MakeEnv, Report
from common.evaluate import BasePolicy, play
from common.flags import decay_rate, fraction, non_negative, positive, real, shared_flags, up_to
from common.networks import copy_sharing_statistics, evaluation_mode
from common.normalize import Normalizer, ReturnScaler
from common.run import Run
from common.shared_adam import Adams, SharedAdam
from common.spaces import Spaces
from common.utils import cpu_count, linear_decay, loss_report
from common.workers import learn_in_workers

SCRIPT = "a3c_continuous"

# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},  # the defaults of the flags below
    "classic": {
        "hidden_size": 200, "lstm_size": 128, "skip_connection": False, "memory_steps": 0,
        "processes": 4, "num_envs": 1, "num_steps": 20, "gamma": 0.99, "gae_lambda": 1.0,
        "normalize": False, "clip_rewards": True, "min_variance": 1e-5, "variance_bias": 0.0,
        "critic_loss_coefficient": 0.5, "action_penalty": 0.0, "lr": 1e-4, "anneal_lr": False,
        "beta1": 0.9, "optimizer_eps": 1e-8, "max_grad_norm": 40.0, "total_steps": 10_000_000,
    },
}


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, parents=[shared_flags(PRESETS)])
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--processes", type=up_to(512), default=min(cpu_count(), 4), help="workers")
    add("--num-envs", type=up_to(4_096), default=16, help="environments in each worker")
    add("--num-steps", type=up_to(100_000), default=10, help="steps in a rollout")
    add("--memory-steps", type=up_to(1_000, 0), default=32, help="how far back learning reaches")
    add("--lstm-size", type=up_to(2_048), default=64, help="its units")
    add("--skip-connection", action=switch, default=True, help="round the LSTM, with LayerNorms")
    add("--gamma", type=fraction, default=0.99, help="discount")
    add("--gae-lambda", type=fraction, default=0.95, help="0 trusts V, 1 the rewards")
    add("--clip-rewards", action=switch, default=False, help="to -1..1, for learning only")
    add("--min-variance", type=positive, default=0.1, help="added to the policy's variance")
    add("--variance-bias", type=real, default=-1.0, help="initial bias of the variance's head")
    add("--action-penalty", type=non_negative, default=0.01, help="on means beyond the bounds")
    add("--critic-loss-coefficient", type=non_negative, default=2.0, help="times (R - V)^2 / 2")
    add("--entropy-loss-coefficient", type=non_negative, default=1e-4, help="times the entropy")
    add("--shared", action=switch, default=True, help="else each worker has its own Adam")
    add("--lr", type=positive, default=2e-3, help="learning rate")
    add("--anneal-lr", action=switch, default=True, help="lower it to 0 at --total-steps")
    add("--beta1", type=decay_rate, default=0.5, help="Adam's decay of gradients")
    add("--optimizer-eps", type=positive, default=1e-4, help="added to the denominator")
    add("--max-grad-norm", type=positive, default=2.5, help="clips the gradient's norm")
    parser.set_defaults(env="Pendulum-v1", total_steps=600_000, return_scaling="narrow")
    return parse_flags(parser, argv, SCRIPT, PRESETS)
# fmt: on


class ActorCritic(nn.Module):
    """An observation and the memory so far, to a Gaussian, a value and the new memory."""

    def __init__(self, spaces: Spaces, args: argparse.Namespace) -> None:
        super().__init__()
        self.min_variance, self.skip_connection = args.min_variance, args.skip_connection
        width, units = args.hidden_size, args.lstm_size
        self.normalizer = Normalizer(spaces, args)
        self.images = Convolutions(spaces, args)  # any other number passes through
        norm = nn.LayerNorm(width) if args.skip_connection else nn.Identity()
        self.encoder = nn.Sequential(nn.Linear(self.images.features, width), norm, nn.ReLU())
        self.lstm = nn.LSTMCell(width, units)
        if args.memory_steps:  # gates with a range of time constants (Tallec, Ollivier 2018)
            forget = torch.linspace(0, math.log(3 * args.memory_steps), units)
            self.lstm.bias_ih.data[: 2 * units] = torch.cat([-forget, forget])  # input gates first
        read = width + units if args.skip_connection else units
        self.mean = nn.Linear(read, spaces.actions)  # the policy's two heads
        self.variance = nn.Linear(read, spaces.actions)
        self.critic = nn.Linear(read, 1)
        for head, gain in [
            (self.mean, 0.01),
            (self.variance, 0.01),
            (self.critic, 0.1 if args.skip_connection else 1.0),
        ]:
            nn.init.orthogonal_(head.weight, gain)
            nn.init.zeros_(head.bias)
        nn.init.constant_(self.variance.bias, args.variance_bias)

    def forward(self, observation: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        hidden, cell = memory  # the LSTM's state, (2, N, units)
        features = self.encoder(self.images(self.normalizer(observation)))
        hidden, cell = self.lstm(features, (hidden, cell))
        memory = torch.stack([hidden, cell])
        if self.skip_connection:  # without the LayerNorm, slow units move too little to be noticed
            past = nn.functional.layer_norm(hidden, hidden.shape[1:])
            hidden = torch.cat([features, 0.5 * past], dim=1)
        variance = nn.functional.softplus(self.variance(hidden)) + self.min_variance  # (N, A)
        return self.mean(hidden), variance, self.critic(hidden).squeeze(1), memory

    def probe(self, observation: Tensor) -> Any:
        """A checkpoint records these outputs, so that no other network can play it."""
        return self(observation, torch.full([2, len(observation), self.lstm.hidden_size], 0.5))


class Agent(NamedTuple):
    shared: ActorCritic
    optimizer: Adams  # one for all workers, or under --no-shared one each


class Rollout(NamedTuple):
    observations: Tensor  # (T, N, observation) as the environment gave them
    means: Tensor  # (T, N, A) still attached to the graph, back through time
    variances: Tensor  # (T, N, A) likewise
    values: Tensor  # (T, N) likewise
    actions: Tensor  # (T, N, A) as sampled, not as clipped
    rewards: Tensor  # (T, N) raw, until `learn` rescales them
    masks: Tensor  # (T, N) False where an episode ended
    cut_values: Tensor  # (T, N) V of the final observation of a truncated episode, else 0
    last_value: Tensor  # (N,) V of the observation that follows the rollout
    terminal: Tensor  # (T, N) True where an episode ended, and not by a time limit
    first_memory: Tensor  # (2, N, units) what the rollout started from


def gaussian_log_density(action: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """log N(action; mean, variance) for each entry, even where the density underflows to 0."""
    return -0.5 * ((action - mean).square() / variance + (2 * math.pi * variance).log())


def gaussian_entropy(variance: Tensor) -> Tensor:
    """The entropy in nats of a Gaussian with this variance, for each entry."""
    return 0.5 * (2 * math.pi * math.e * variance).log()


def collect_rollout(
    network: ActorCritic, envs: Envs, observation: np.ndarray, memory: Tensor, num_steps: int
) -> tuple[Rollout, np.ndarray, Tensor, list[Episode]]:
    """Play T steps. Also returns the observation and memory to go on from, and ended episodes."""
    record, episodes = defaultdict(list), []
    memory = first_memory = memory.detach().requires_grad_()  # `backward` stops here
    for _ in range(num_steps):
        mean, variance, value, memory = network(torch.from_numpy(observation), memory)
        action = mean.detach() + variance.detach().sqrt() * torch.randn_like(mean)
        result = envs.step(action.numpy())  # the batch clips it, and maps -1..1 onto the Box
        cut_value = torch.zeros_like(value)
        if result.truncated.any():  # bootstrap from the final observation, before memory is reset
            with evaluation_mode(network):
                final = torch.from_numpy(result.final_observation[result.truncated])
                _, _, final_value, _ = network(final, memory[:, result.truncated])
            cut_value[result.truncated] = final_value
        if result.restarted.any():  # a new episode starts with a memory of zeros
            memory = memory * torch.from_numpy(~result.restarted).unsqueeze(1)
        record["observations"].append(torch.from_numpy(observation))
        record["means"].append(mean)
        record["variances"].append(variance)
        record["values"].append(value)
        record["actions"].append(action)
        record["rewards"].append(torch.from_numpy(result.reward))
        record["masks"].append(torch.from_numpy(~result.restarted))
        record["terminal"].append(torch.from_numpy(result.terminal))
        record["cut_values"].append(cut_value)
        observation = result.observation
        episodes += result.episodes
    with evaluation_mode(network):
        _, _, last_value, _ = network(torch.from_numpy(observation), memory)
    fields = {name: torch.stack(steps) for name, steps in record.items()}
    rollout = Rollout(**fields, last_value=last_value, first_memory=first_memory)
    return rollout, observation, memory, episodes


def scale_rewards(rewards: Tensor, rollout: Rollout, scaler: ReturnScaler) -> Tensor:
    """Let the scaler see the rollout's (T, N) rewards, and return them in its units."""
    raw = rewards.numpy().copy()  # the scaler keeps them
    for step in zip(raw, rollout.terminal.numpy(), ~rollout.masks.numpy(), strict=True):
        scaler.see(*step)
    return scaler.scaled(rewards, rollout.terminal)


def returns_and_advantages(
    rewards: Tensor,
    masks: Tensor,
    cut_values: Tensor,
    values: Tensor,
    last_value: Tensor,
    gamma: float,
    gae_lambda: float,
) -> tuple[Tensor, Tensor]:
    """n-step returns for the critic and generalised advantages for the actor, both (T, N).

    The tensors are the fields of a Rollout, and `values` is detached.
    """
    rewards = rewards + gamma * cut_values  # a truncated episode bootstraps
    next_values = masks * torch.cat([values[1:], last_value.unsqueeze(0)])
    deltas = rewards + gamma * next_values - values  # TD errors
    returns, advantages = torch.empty_like(rewards), torch.empty_like(rewards)
    future, advantage = last_value, torch.zeros_like(last_value)
    for t in reversed(range(len(rewards))):
        future = rewards[t] + gamma * masks[t] * future
        advantage = deltas[t] + gamma * gae_lambda * masks[t] * advantage
        returns[t], advantages[t] = future, advantage
    return returns, advantages


def a3c_loss(rollout: Rollout, args: argparse.Namespace) -> tuple[Tensor, dict[str, float]]:
    """Summed over time and averaged over environments. Also returns what is worth logging.

    It takes `gamma` and `gae_lambda` from `args`.
    """
    rewards, masks, cut_values = rollout.rewards, rollout.masks, rollout.cut_values
    values, last_value = rollout.values, rollout.last_value
    critic_weight, entropy_weight = args.critic_loss_coefficient, args.entropy_loss_coefficient

    returns, advantages = returns_and_advantages(
        rewards, masks, cut_values, values.detach(), last_value, args.gamma, args.gae_lambda
    )
    log_densities = gaussian_log_density(rollout.actions, rollout.means, rollout.variances)
    log_probability = log_densities.sum(dim=-1)  # (T, N) the dimensions are independent
    entropy = gaussian_entropy(rollout.variances).sum(dim=-1)  # (T, N)
    actor_loss = -advantages * log_probability
    critic_loss = 0.5 * (returns - values).square()
    loss = actor_loss + critic_weight * critic_loss - entropy_weight * entropy
    loss = loss.sum(dim=0).mean()
    terms = {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": entropy}
    return loss, loss_report(values, returns, loss=loss, **terms)


def bounds_loss(means: Tensor) -> Tensor:
    """Pulls (T, N, A) means back towards -1..1, as in rl_games. It is summed like `a3c_loss`.

    Far beyond a bound all samples clip to one action, so the policy gradient cannot do it.
    """
    return (means.abs() - 1).relu().square().sum(dim=(0, 2)).mean()


def earlier_steps_loss(network: ActorCritic, past: Sequence[Rollout]) -> Tensor:
    """Truncated backpropagation through time, across rollouts (Williams and Peng 1990).

    Each update stopped at its rollout's first memory, and left a gradient g there. This runs the
    LSTM over the past again. By the chain rule, the gradient of g . memory is what was left out.
    """
    seen = torch.cat([rollout.observations for rollout in past[:-1]])  # (steps, N, observation)
    features = network.encoder(network.images(network.normalizer(seen.flatten(0, 1))))
    inputs = features.unflatten(0, seen.shape[:2]).chunk(len(past) - 1)  # (T, N, ...) a rollout
    state, loss = tuple(past[0].first_memory.detach()), torch.zeros([])
    for steps, rollout, following in zip(inputs, past[:-1], past[1:], strict=True):
        for step, mask in zip(steps, rollout.masks, strict=True):
            state = network.lstm(step, state)
            state = state if mask.all() else tuple(x * mask.unsqueeze(1) for x in state)
        if (gradient := following.first_memory.grad) is not None:  # `state` is that memory
            loss = loss + (gradient * torch.stack(state)).sum()
            following.first_memory.grad = None  # it counts once
    return loss


def update(local: nn.Module, optimizer: Adams, loss: Tensor, lr: float, max_norm: float) -> None:
    """Hogwild: apply the local gradient to the shared weights with no lock, so it may be stale.

    `local` still holds its last gradient. The new one's norm is clipped, and then
    `optimizer.step(gradients, lr)` takes a list, one per weight.
    """
    local.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(local.parameters(), max_norm)
    optimizer.step([weight.grad for weight in local.parameters()], lr)


def learn(
    args: argparse.Namespace, envs: GymBatch, agent: Agent, seed: int, step: int | Tensor = 0
) -> Iterator[Report]:
    """One worker's loop: copy the shared weights, play, learn, for ever. Yields each update.

    With several workers `step` is a tensor, which the caller keeps at their total count.
    """
    shared, optimizer = agent
    local = copy_sharing_statistics(shared)  # every worker adds to the same ones
    torch.manual_seed(seed)
    observation = envs.reset(seed, stagger=True)  # so that episodes do not all end together
    memory = torch.zeros(2, envs.num_envs, args.lstm_size)
    rollout_steps = envs.num_envs * args.num_steps
    bounded = envs.spaces.bounded.ravel()  # (A,) which actions have bounds
    reach = math.ceil(args.memory_steps / args.num_steps)  # in rollouts
    past: deque[Rollout] = deque(maxlen=3 * reach)  # 2 * reach new ones, and `reach` before those
    for updates in itertools.count(1):
        local.load_state_dict(shared.state_dict())
        rollout, observation, memory, episodes = collect_rollout(
            local, envs, observation, memory, args.num_steps
        )
        if args.clip_rewards:
            rollout.rewards.clamp_(-1, 1)
        if args.normalize:
            shared.normalizer.update(rollout.observations.flatten(0, 1))
            rollout.rewards[:] = scale_rewards(rollout.rewards, rollout, shared.normalizer.returns)
        loss, losses = a3c_loss(rollout, args)
        loss = loss + args.action_penalty * bounds_loss(rollout.means[..., bounded])
        losses["loss"] = loss.item()
        if len(past) > 1 and updates % (2 * reach) == 0:
            loss = loss + earlier_steps_loss(local, list(past))
        past.append(rollout)
        lr = args.lr * linear_decay(int(step), args.total_steps) if args.anneal_lr else args.lr
        update(local, optimizer, loss, lr, args.max_grad_norm)
        step += rollout_steps
        yield Report(rollout_steps, episodes, {**losses, "lr": lr})


def build_envs(
    args: argparse.Namespace, make_env: MakeEnv | None = None, training: bool = True
) -> GymBatch:
    """`make_env` stands in for --env. Without `training`, one copy to evaluate on."""
    return GymBatch(args, args.num_envs if training else 1, make_env, training)


def build_agent(args: argparse.Namespace, envs: Envs, seed: int) -> Agent:
    torch.set_num_threads(1)  # the cores are for the workers
    torch.manual_seed(seed)
    shared = ActorCritic(envs.spaces, args).share_memory()
    betas = args.beta1, 0.999
    copies = 1 if args.shared else args.processes
    adams = [SharedAdam(shared.parameters(), betas, args.optimizer_eps) for _ in range(copies)]
    return Agent(shared, Adams(adams))


class Policy(BasePolicy):
    def reset(self) -> None:
        self.memory = torch.zeros(2, 1, self.network.lstm.hidden_size)

    @torch.no_grad()
    def choose(self, observation: np.ndarray) -> np.ndarray:
        mean, _, _, self.memory = self.network(torch.from_numpy(observation), self.memory)
        return mean.numpy()


def load_policy(path: str | Path, deterministic: bool = True) -> Policy:
    """It acts without noise, whatever `deterministic` says."""
    return Policy.load(path, SCRIPT, ActorCritic)


def train(args: argparse.Namespace, make_env: MakeEnv | None = None) -> Path:
    """Train until a stopping flag says otherwise, and return the run folder."""
    with Run(args, make_env, parse_args) as run:
        if run.complete:
            return run.folder
        args = run.args
        with closing(build_envs(args, make_env, training=False)) as env:  # only to measure it
            agent = build_agent(args, env, run.seed)
        run.start(env, agent)  # which loads --resume or --init-from
        make_envs = functools.partial(build_envs, args, make_env)
        reports = learn_in_workers(learn, args, make_envs, agent, run.seed, run.step)
        run.callback(reports.close)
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
