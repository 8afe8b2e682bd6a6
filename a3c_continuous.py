"""A3C with a Gaussian policy, for Box actions (Mnih et al. 2016, arXiv:1602.01783, section 9).

Several processes each copy one shared model, play a few steps, and apply their gradient to the
shared weights without waiting for one another. The network gives a mean and a variance for each
action dimension, and the advantage is GAE (Schulman et al. 2016):

    log pi(a) = -0.5 ((a - mean)^2 / variance + log(2 pi variance))
    loss = sum_t -advantage_t log pi(a_t) + 0.5 * 0.5 (R_t - V(s_t))^2 - 1e-4 entropy(pi_t)

    python a3c_continuous.py --run-dir runs/pendulum
    python a3c_continuous.py --eval runs/pendulum/latest.pt --eval-episodes 100
    python a3c_continuous.py --env HalfCheetah-v5 --total-steps 1e6

Unlike the paper, actor and critic share one network, returns bootstrap, and the optimiser is a
shared Adam. The default, `--preset fast`, also normalises observations and rewards, steps many
environments in each worker, keeps the variance above a floor and anneals the learning rate.

Shapes: T steps in a rollout, N environments in a worker, A action dimensions.

As one file: python tools/bundle.py a3c_continuous.py -o my_gaussian.py
"""

import argparse
import copy
import math
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from common.checkpoint import check_spaces, load_checkpoint, restore
from common.cli import Parser, fraction, non_negative, positive, positive_count
from common.run import Run
from common.viewer import print_scores, watch
from gymnasium.spaces import Box
from torch import Tensor, nn

from common.envs import GymEnvs, MakeEnv, as_batch_of_one, to_bounds
from common.errors import exit_code, say
from common.machine import cpu_count, tune_process
from common.shared_adam import Adams, SharedAdam
from common.step import Envs, Episode, seed_for
from common.workers import Parent, Workers, check_portable

SCRIPT = "a3c_continuous"
MEMORY_SIZE = 128

PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},  # the defaults below
    "classic": {
        "processes": 4,
        "num_envs": 1,
        "num_steps": 20,
        "gamma": 0.99,
        "gae_lambda": 1.0,
        "normalize": False,
        "clip_rewards": True,
        "min_variance": 1e-5,
        "lr": 1e-4,
        "anneal_lr": False,
        "max_grad_norm": 40.0,
        "total_steps": 10_000_000,
    },
}


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser(SCRIPT, __doc__, PRESETS, device=False, aliases={"--env": "--env-name"})
    parser.set_defaults(env="Pendulum-v1", preset="fast", total_steps=600_000)
    parser.set_defaults(save_every=100_000, eval_every=100_000)
    switch, workers = argparse.BooleanOptionalAction, min(cpu_count(), 4)
    # fmt: off
    add = parser.add_argument_group("A3C").add_argument
    add("--processes", "--num-processes", type=positive_count, default=workers, help="workers")
    add("--num-envs", type=positive_count, default=16, help="environments in each worker")
    add("--num-steps", type=positive_count, default=10, help="steps in a rollout")
    add("--gamma", type=fraction, default=0.95, help="discount")
    add("--gae-lambda", "--tau", type=fraction, default=0.9, help="0 trusts V, 1 the rewards")
    add("--normalize", action=switch, default=True, help="rescale observations and rewards")
    add("--clip-rewards", action=switch, default=False, help="to -1..1, for learning only")
    add("--min-variance", type=positive, default=0.02, help="added to the policy's variance")
    add("--entropy-loss-coefficient", type=non_negative, default=1e-4, help="weight of the bonus")
    add = parser.add_argument_group("shared Adam").add_argument
    add("--shared", action=switch, default=True, help="--no-shared gives each worker its own")
    add("--lr", type=positive, default=1e-3, help="learning rate")
    add("--anneal-lr", action=switch, default=True, help="lower it to 0 at --total-steps")
    add("--max-grad-norm", type=positive, default=0.5, help="longer gradients are scaled down")
    # fmt: on
    return parser.parse(argv)


class RunningMoments(nn.Module):
    """The mean and variance of all samples so far. As buffers, they are shared and saved."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def update(self, samples: Tensor) -> None:  # (samples, *shape)
        """Merge a batch in. If two workers do so at once one batch is lost, which does no harm."""
        share = len(samples) / (int(self.count) + len(samples))
        shift = samples.mean(dim=0) - self.mean
        spread = samples.var(dim=0, correction=0) + (1 - share) * shift.square()
        self.mean.add_(share * shift)
        self.variance.lerp_(spread, share)
        self.count.add_(len(samples))

    def std(self) -> Tensor:
        return (self.variance + 1e-8).sqrt()


class ActorCritic(nn.Module):
    """An observation and the memory so far, to a Gaussian, a value and the new memory."""

    def __init__(self, observation_size: int, action_size: int, config: dict[str, Any]) -> None:
        super().__init__()
        self.normalize, self.min_variance = config["normalize"], config["min_variance"]
        self.observation_moments = RunningMoments(observation_size)
        self.return_moments = RunningMoments()
        self.encoder = nn.Sequential(nn.Linear(observation_size, 200), nn.ReLU())
        self.lstm = nn.LSTMCell(200, MEMORY_SIZE)
        self.mean = nn.Linear(MEMORY_SIZE, action_size)
        self.variance = nn.Linear(MEMORY_SIZE, action_size)
        self.critic = nn.Linear(MEMORY_SIZE, 1)
        for head, gain in (self.mean, 0.01), (self.variance, 0.01), (self.critic, 1.0):
            nn.init.orthogonal_(head.weight, gain)
            nn.init.zeros_(head.bias)

    def forward(self, observation: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if self.normalize:
            moments = self.observation_moments
            observation = ((observation - moments.mean) / moments.std()).clamp(-10, 10)
        hidden, cell = self.lstm(self.encoder(observation), (memory[0], memory[1]))
        variance = nn.functional.softplus(self.variance(hidden)) + self.min_variance  # (N, A)
        memory = torch.stack([hidden, cell])  # (2, N, MEMORY_SIZE)
        return self.mean(hidden), variance, self.critic(hidden).squeeze(1), memory


def gaussian_log_density(action: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """Written out, since the density itself underflows to 0 a few deviations from the mean."""
    return -0.5 * ((action - mean).square() / variance + (2 * math.pi * variance).log())


def gaussian_entropy(variance: Tensor) -> Tensor:
    return 0.5 * (2 * math.pi * math.e * variance).log()


class Rollout(NamedTuple):
    observations: Tensor  # (T, N, observation) as the environment gave them
    means: Tensor  # (T, N, A) still attached to the graph, back through time
    variances: Tensor  # (T, N, A) likewise
    values: Tensor  # (T, N) likewise
    actions: Tensor  # (T, N, A) as sampled, not as clipped
    rewards: Tensor  # (T, N) raw
    masks: Tensor  # (T, N) 0 where an episode ended
    cut_values: Tensor  # (T, N) V of the last observation where a time limit cut it, else 0
    last_value: Tensor  # (N,) V of the observation that follows the rollout


def collect_rollout(
    network: ActorCritic, envs: Envs, observation: np.ndarray, memory: Tensor, num_steps: int
) -> tuple[Rollout, np.ndarray, Tensor, list[Episode]]:
    """Play on. Also returns the observation and memory to go on from, and finished episodes."""
    rows, episodes = [], []
    for _ in range(num_steps):
        seen = torch.from_numpy(observation)
        mean, variance, value, memory = network(seen, memory)
        action = mean.detach() + variance.detach().sqrt() * torch.randn_like(mean)
        step = envs.step(to_bounds(action.numpy(), envs.spaces))
        cut_value = torch.zeros_like(value)
        if step.truncated.any():  # a time limit is not a death: ask V before the memory is wiped
            with torch.no_grad():
                final = torch.from_numpy(step.final_observation[step.truncated])
                cut_value[step.truncated] = network(final, memory[:, step.truncated])[2]
        reward, mask = torch.from_numpy(step.reward), torch.from_numpy(~step.restarted)
        if step.restarted.any():
            memory = memory * mask.unsqueeze(1)
        rows.append((seen, mean, variance, value, action, reward, mask, cut_value))
        observation = step.observation
        episodes += step.episodes
    with torch.no_grad():
        _, _, last_value, _ = network(torch.from_numpy(observation), memory)
    columns = [torch.stack(column) for column in zip(*rows, strict=True)]
    return Rollout(*[*columns, last_value]), observation, memory.detach(), episodes


def scale_rewards(
    rewards: Tensor, masks: Tensor, running_return: Tensor, moments: RunningMoments, gamma: float
) -> Tensor:
    """Divide by the spread of `running_return`, the discounted sum of the rewards so far."""
    sums = torch.empty_like(rewards)
    for t in range(len(rewards)):
        sums[t] = gamma * running_return + rewards[t]
        running_return.copy_(sums[t] * masks[t])
    moments.update(sums.flatten())
    return (rewards / moments.std()).clamp(-10, 10)


def returns_and_advantages(
    rewards: Tensor,
    masks: Tensor,
    cut_values: Tensor,
    values: Tensor,
    last_value: Tensor,
    gamma: float,
    gae_lambda: float,
) -> tuple[Tensor, Tensor]:
    """n-step returns for the critic and generalised advantages for the actor, both (T, N)."""
    rewards = rewards + gamma * cut_values
    next_values = masks * torch.cat([values[1:], last_value.unsqueeze(0)])
    deltas = rewards + gamma * next_values - values
    returns, advantages = torch.empty_like(rewards), torch.empty_like(rewards)
    future, advantage = last_value, torch.zeros_like(last_value)
    for t in reversed(range(len(rewards))):
        future = returns[t] = rewards[t] + gamma * masks[t] * future
        advantage = advantages[t] = deltas[t] + gamma * gae_lambda * masks[t] * advantage
    return returns, advantages


def a3c_loss(rollout: Rollout, args: argparse.Namespace) -> tuple[Tensor, dict[str, float]]:
    """Summed over time and averaged over environments. Also returns what is worth logging."""
    _, means, variances, values, actions, rewards, masks, cut_values, last_value = rollout
    returns, advantages = returns_and_advantages(
        rewards, masks, cut_values, values.detach(), last_value, args.gamma, args.gae_lambda
    )
    log_probability = gaussian_log_density(actions, means, variances).sum(dim=-1)  # (T, N)
    entropy = gaussian_entropy(variances).sum(dim=-1)
    actor_loss = -advantages * log_probability
    critic_loss = 0.5 * (returns - values).square()
    loss = actor_loss + 0.5 * critic_loss - args.entropy_loss_coefficient * entropy
    loss = loss.sum(dim=0).mean()
    return loss, {"loss": loss.item(), "entropy": entropy.mean().item()}


def update(
    local: nn.Module, optimizer: SharedAdam, loss: Tensor, lr: float, max_norm: float
) -> None:
    """Apply the local model's gradient to the shared weights, whatever they have become since."""
    local.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(local.parameters(), max_norm)
    optimizer.step([weight.grad for weight in local.parameters() if weight.grad is not None], lr)


def learning_rate_at(step: int, lr: float, total_steps: int, anneal: bool) -> float:
    return lr * max(1 - step / total_steps, 0) if anneal else lr


def work(parent: Parent, args: argparse.Namespace, shared: ActorCritic, optimizers: Adams) -> None:
    """One worker process: copy, play, learn, over and over."""
    torch.manual_seed(parent.seed)
    local = copy.deepcopy(shared)
    optimizer = optimizers[0 if args.shared else parent.rank]
    with closing(GymEnvs(args, args.num_envs, Box, parent.make_env)) as envs:
        observation = envs.reset(parent.seed, stagger=True)
        memory = torch.zeros(2, args.num_envs, MEMORY_SIZE)
        running_return = torch.zeros(args.num_envs)
        while parent.running:
            local.load_state_dict(shared.state_dict())
            rollout, observation, memory, episodes = collect_rollout(
                local, envs, observation, memory, args.num_steps
            )
            rewards = rollout.rewards.clamp(-1, 1) if args.clip_rewards else rollout.rewards
            if args.normalize:
                shared.observation_moments.update(rollout.observations.flatten(0, 1))
                rewards = scale_rewards(
                    rewards, rollout.masks, running_return, shared.return_moments, args.gamma
                )
            loss, logged = a3c_loss(rollout._replace(rewards=rewards), args)
            lr = learning_rate_at(parent.step, args.lr, args.total_steps, args.anneal_lr)
            update(local, optimizer, loss, lr, args.max_grad_norm)
            parent.report(args.num_envs * args.num_steps, episodes, {**logged, "lr": lr})


def train(args: argparse.Namespace, make_env: MakeEnv | None = None) -> Path:
    """Start the workers, and keep the books until the run stops. Returns the run folder."""
    run = Run(args, make_env)
    if run.complete:
        return run.folder
    args = run.args
    check_portable(make_env)
    tune_process(threads=1)
    torch.manual_seed(run.seed)

    with closing(GymEnvs(args, 1, Box, make_env, training=False)) as env:  # to measure and evaluate
        shared = ActorCritic(env.spaces["observation"][0], env.spaces["actions"], vars(args))
        shared.share_memory()
        count = 1 if args.shared else args.processes
        optimizers = Adams(SharedAdam(shared.parameters()) for _ in range(count))
        if not args.eval_every:
            env.close()  # it may hold something that a worker needs

        with (
            run.open(env, ["loss", "entropy", "lr"], model=shared, optimizers=optimizers),
            Workers(run, work, make_env, args, shared, optimizers) as workers,
        ):
            for report in workers:
                run.advance(report.steps, report.episodes)
                run.log(**report.losses)
                if run.passed(args.eval_every):
                    snapshot = copy.deepcopy(shared)  # other workers may still be updating
                    run.record_evaluation(evaluate(snapshot, env, args, run), snapshot)
                run.report_and_save()
    return run.folder


class Policy:
    """The agent at play: `reset` at the start of an episode, then `act` on each observation."""

    def __init__(self, network: ActorCritic, spaces: dict[str, Any]) -> None:
        self.network, self.spaces = network, spaces
        self.reset()

    def reset(self) -> None:
        self.memory = torch.zeros(2, 1, MEMORY_SIZE)

    @torch.no_grad()
    def act(self, observation: np.ndarray) -> np.ndarray:
        seen = torch.from_numpy(as_batch_of_one(observation, self.spaces))
        mean, _, _, self.memory = self.network(seen, self.memory)
        return to_bounds(mean.numpy(), self.spaces)[0, ...]


def load_policy(path: str | Path) -> Policy:
    checkpoint = load_checkpoint(path, SCRIPT)
    spaces = checkpoint["spaces"]
    network = ActorCritic(spaces["observation"][0], spaces["actions"], checkpoint["config"])
    restore(network, checkpoint, "model")
    return Policy(network, spaces)


def evaluate(
    network: ActorCritic, env: Envs, args: argparse.Namespace, run: Run | None = None
) -> list[Episode]:
    """Play whole episodes one after another, on a random stream that training never sees."""
    seed = seed_for(args.seed, "validation" if run else "evaluation")  # best.pt gets a fair test
    policy, observation = Policy(network, env.spaces), env.reset(seed)
    episodes: list[Episode] = []
    while len(episodes) < args.eval_episodes and not (run and run.interrupted):
        step = env.step(np.array([policy.act(observation[0])]))
        observation = step.observation
        episodes += step.episodes
        if step.restarted[0]:
            policy.reset()
    return episodes


def play(args: argparse.Namespace) -> None:
    network = load_policy(args.eval).network
    with (
        watch(args) as viewer,
        closing(GymEnvs(args, 1, Box, training=False, viewer=viewer)) as env,
    ):
        check_spaces(load_checkpoint(args.eval, SCRIPT), env.spaces)
        say(env.description)
        episodes = evaluate(network, env, args)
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
