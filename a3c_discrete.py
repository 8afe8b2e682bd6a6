"""A3C with a GRU, for Atari and other Discrete actions (Mnih et al. 2016, arXiv:1602.01783).

Several processes each copy one shared model, play a few steps, and apply their gradient to the
shared weights without waiting for one another. The advantage is GAE (Schulman et al. 2016):

    delta_t = r_t + gamma V(s_t+1) - V(s_t)        advantage_t = sum_k (gamma lambda)^k delta_t+k
    loss = sum_t -advantage_t log pi(a_t) + 0.5 (R_t - V(s_t))^2 / 2 - 0.01 entropy(pi_t)

    python a3c_discrete.py --env CartPole-v1 --total-steps 3e5 --run-dir runs/pole
    python a3c_discrete.py --env Pong --target-return 18 --run-dir runs/a3c-pong
    python a3c_discrete.py --eval runs/a3c-pong --eval-episodes 1 --video pong.mp4

Unlike the paper, the memory is a GRU, the optimiser a shared Adam, and a game at most 10,000 steps.
The default preset, `fast`, has a small network, and a worker a core with many environments each.
Any task but Atari gets the `general` preset, which normalises observations and rewards, tells the
GRU its previous action, and backpropagates through the last --memory-steps.

Shapes: T steps in a rollout, N environments in a worker, A actions.

As one file: python tools/bundle.py a3c_discrete.py -o my_a3c.py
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

from common.atari import AtariBatch
from common.cli import parse_flags, with_exit_code
from common.encoder import ActionScores, Convolutions, MotionConv
from common.envs import DiscreteBatch, Envs, Episode, MakeEnv, Report, on_atari
from common.evaluate import BasePolicy, play
from common.flags import count, decay_rate, fraction, non_negative, positive, shared_flags, up_to
from common.migrate import retired_networks
from common.networks import copy_sharing_statistics, evaluation_mode, place_on, use_bfloat16
from common.normalize import AtariNormalizer, Encoder, Normalizer
from common.run import Run
from common.shared_adam import SharedAdam
from common.spaces import Spaces
from common.utils import cpu_count, inverse_time_decay, linear_decay, loss_report
from common.workers import learn_in_workers

SCRIPT = "a3c_discrete"

# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},  # Pong in minutes: the defaults of the flags below
    "classic": {
        "network": None, "processes": 1, "num_envs": 1, "num_steps": 4, "life_ends_return": False,
        "critic_loss_coefficient": 0.5, "entropy_loss_coefficient": 0.01, "entropy_halved_at": 0,
        "lr": 1e-4, "lr_halved_at": 0, "beta1": 0.9, "beta2": 0.999, "optimizer_eps": 1e-8,
        "max_grad_norm": 40.0, "total_steps": 40_000_000, "bfloat16": False,
    },
    "general": {  # the default on any task but Atari
        "network": "dense", "memory_steps": 32, "previous_action": True, "gae_lambda": 0.8,
        "critic_loss_coefficient": 0.2, "entropy_loss_coefficient": 0.04, "bfloat16": False,
        "entropy_halved_at": 30_000, "lr_halved_at": 300_000, "total_steps": 1_500_000,
    },
}


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, parents=[shared_flags(PRESETS)])
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--network", choices=list(NETWORKS), default="motion", help="the encoder and the GRU")
    add("--processes", type=up_to(512), default=cpu_count(), help="workers")
    add("--num-envs", type=up_to(4_096), default=16, help="environments in each worker")
    add("--num-steps", type=up_to(100_000), default=5, help="steps in a rollout")
    add("--memory-steps", type=up_to(1_000, 0), default=0, help="how far back learning reaches")
    add("--previous-action", action=switch, default=False, help="the GRU reads it too")
    add("--gamma", type=fraction, default=0.99, help="discount")
    add("--gae-lambda", type=fraction, default=1.0, help="0 trusts V, 1 the rewards")
    add("--critic-loss-coefficient", type=non_negative, default=1.0, help="times (R - V)^2 / 2")
    add("--entropy-loss-coefficient", type=non_negative, default=0.02, help="times the entropy")
    add("--entropy-halved-at", type=count, default=200_000, help="a step, or 0 for never")
    add("--lr", type=positive, default=1e-3, help="learning rate")
    add("--anneal-lr", action=switch, default=False, help="lower it to 0 at --total-steps")
    add("--lr-halved-at", type=count, default=1_000_000, help="N in lr / (1 + step / N), or 0")
    add("--beta1", type=decay_rate, default=0.5, help="Adam's decay of gradients")
    add("--beta2", type=decay_rate, default=0.99, help="decay of squared gradients")
    add("--optimizer-eps", type=positive, default=5e-5, help="added to the denominator")
    add("--max-grad-norm", type=positive, default=2.5, help="clips the gradient's norm")
    add("--life-ends-return", action=switch, default=True, help="a lost Atari life is terminal")
    add("--action-masks", action=switch, default=True, help="obey one, if the task has one")
    add("--bfloat16", action=switch, default=True, help="for the encoder, if supported")
    parser.set_defaults(env="Breakout-v4", total_steps=4_000_000)
    args = parse_flags(parser, argv, SCRIPT, PRESETS)
    if args.network is None:  # the classic preset
        args.network = "deep" if on_atari(args) else "dense-no-skip"
    return args


def deep_encoder(spaces: Spaces, args: argparse.Namespace) -> Encoder:
    """For one 80x80 frame: what rescales it, the layers, and their output's size."""
    return AtariNormalizer(spaces, scale=255), nn.Sequential(
        nn.Conv2d(1, 32, 3, stride=2, padding=1), nn.ELU(),  # (N, 32, 40, 40)
        nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ELU(),  # (N, 32, 20, 20)
        nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ELU(),  # (N, 32, 10, 10)
        nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ELU(),  # (N, 32, 5, 5)
        nn.Flatten(),
    ), 800


def motion_encoder(spaces: Spaces, args: argparse.Namespace) -> Encoder:
    """For four 42x42 frames. MotionConv attenuates what stands still, such as the score."""
    return AtariNormalizer(spaces, scale=16, subtract_background=True), nn.Sequential(
        MotionConv(4, 16, 4, stride=2), nn.ReLU(),  # (N, 16, 20, 20)
        nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(),  # (N, 32, 9, 9)
        nn.Flatten(), nn.Linear(2592, 128), nn.LayerNorm(128), nn.ReLU(),
    ), 128


def dense_encoder(spaces: Spaces, args: argparse.Namespace) -> Encoder:
    """For any task but Atari: two dense layers, after convolutions over any images."""
    convolutions, width = Convolutions(spaces, args), args.hidden_size
    dense = nn.Sequential(
        nn.Linear(convolutions.features, width), nn.ReLU(),
        nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU(),
    )
    layers = nn.Sequential(convolutions, dense) if spaces.images else dense
    return Normalizer(spaces, args), layers, width
# fmt: on


def memory_alone(features: Tensor, memory: Tensor) -> Tensor:
    return memory


def concatenated(features: Tensor, memory: Tensor) -> Tensor:
    """A skip connection bypasses the GRU, whose output is scaled down so as not to dominate."""
    return torch.cat([features, 0.5 * memory], dim=1)


def standardised(features: Tensor, memory: Tensor) -> Tensor:
    """The same through a LayerNorm, since slow units move too little for the heads to notice."""
    return concatenated(features, nn.functional.layer_norm(memory, memory.shape[1:]))


# Each encoder, its frames on Atari, the GRU's size, and what the heads read. Add a row for yours.
NETWORKS: dict[str, Any] = {
    "deep": (deep_encoder, {"size": 80, "stack": 1, "crop": True}, 256, memory_alone),
    "motion": (motion_encoder, {"size": 42, "stack": 4}, 64, concatenated),
    "dense": (dense_encoder, {}, 64, standardised),
    "dense-no-norm": (dense_encoder, {}, 64, concatenated),
    "dense-no-skip": (dense_encoder, {}, 256, memory_alone),
}
NETWORKS |= retired_networks(SCRIPT, dense_encoder)  # only so that old checkpoints still open


def gru_input(features: Tensor, previous_action: Tensor) -> Tensor:
    """A one-hot action is scaled up, or a hundred features would drown it out."""
    return torch.cat([features, 12 * previous_action], dim=-1)


class ActorCritic(nn.Module):
    """An observation and the memory so far, to the policy's logits, a value and the GRU's state.

    The memory is that state and, with --previous-action, the action that followed it.
    """

    def __init__(self, spaces: Spaces, args: argparse.Namespace) -> None:
        super().__init__()
        make_encoder, _, units, self.readout = NETWORKS[args.network]
        self.normalizer, self.encoder, features = make_encoder(spaces, args)
        self.action_size = spaces.scores if args.previous_action else 0
        self.memory_size, self.memory_sizes = units + self.action_size, [units, self.action_size]
        self.gru = nn.GRUCell(features + self.action_size, units)
        if args.memory_steps:  # update gates with a range of time constants (Tallec, Ollivier 2018)
            slowest = math.log(3 * args.memory_steps)
            self.gru.bias_ih.data[units : 2 * units] = torch.linspace(0, slowest, units)
        hidden = self.readout(torch.zeros(1, features), torch.zeros(1, units))
        self.actor = nn.Linear(hidden.shape[1], spaces.scores)
        self.actions = ActionScores(spaces)  # for MultiDiscrete actions and action masks
        self.critic = nn.Linear(hidden.shape[1], 1)
        for head, gain in [(self.actor, 0.01), (self.critic, 0.1)]:  # pi starts uniform, V near 0
            nn.init.orthogonal_(head.weight, gain)
            nn.init.zeros_(head.bias)

    def forward(self, observation: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.encoder(self.normalizer(observation))
        state, previous_action = memory.split(self.memory_sizes, dim=1)
        state = self.gru(gru_input(features, previous_action), state)  # (N, units)
        hidden = self.readout(features, state)
        logits = self.actions(self.actor(hidden), observation)  # (N, A)
        return logits, self.critic(hidden).squeeze(1), state

    def memory(self, state: Tensor, action: Tensor) -> Tensor:
        return torch.cat([state, self.actions.one_hot(action)], 1) if self.action_size else state

    def probe(self, observation: Tensor) -> Any:
        """A checkpoint records these outputs, so that no other network can play it."""
        return self(observation, torch.full([len(observation), self.memory_size], 0.5))


class Agent(NamedTuple):
    shared: ActorCritic
    optimizer: SharedAdam


class Rollout(NamedTuple):
    logits: Tensor  # (T, N, A) still attached to the graph, back through time
    values: Tensor  # (T, N) likewise
    actions: Tensor  # (T, N)
    rewards: Tensor  # (T, N) rescaled; Atari's are clipped to -1..1
    masks: Tensor  # (T, N) False where an episode ended, or a lost life counts as that
    cut_values: Tensor  # (T, N) V of the final observation of a truncated episode, else 0
    last_value: Tensor  # (N,) V of the observation that follows the rollout
    observations: Tensor  # (T, N, observation) with the next three, for `earlier_steps_loss`
    memories: Tensor  # (T, N, memory_size) before each step
    restarted: Tensor  # (T, N) True where the memory was reset after the step
    first_memory: Tensor  # (N, memory_size) what the rollout started from


def sample_action(logits: Tensor, rng: np.random.Generator) -> np.ndarray:
    """(N,) actions, each drawn by `rng` from the softmax of its row of the (N, A) logits."""
    # The Gumbel-max trick: add noise, and take the largest.
    return np.argmax(logits.detach().numpy() + rng.gumbel(size=logits.shape), axis=-1)


def collect_rollout(
    network: ActorCritic,
    envs: Envs,
    observation: np.ndarray,
    memory: Tensor,
    num_steps: int,
    rng: np.random.Generator,
) -> tuple[Rollout, np.ndarray, Tensor, list[Episode]]:
    """Play T steps. Also returns the observation and memory to go on from, and ended episodes."""
    record, episodes = defaultdict(list), []
    memory = first_memory = memory.detach().requires_grad_()  # `backward` stops here
    for _ in range(num_steps):
        record["observations"].append(torch.from_numpy(observation))
        record["memories"].append(memory.detach())
        logits, value, state = network(torch.from_numpy(observation), memory)
        action = sample_action(logits, rng)
        memory = network.memory(state, torch.from_numpy(action))
        result = envs.step(action)  # an episode that ends is reset at once
        cut_value = torch.zeros_like(value)
        if result.truncated.any():  # bootstrap from the final observation, before memory is reset
            with evaluation_mode(network):
                final = torch.from_numpy(result.final_observation[result.truncated])
                _, final_value, _ = network(final, memory[result.truncated])
            cut_value[result.truncated] = final_value
        if result.restarted.any():  # a new episode starts with a memory of zeros
            memory = memory * torch.from_numpy(~result.restarted).unsqueeze(1)
        network.normalizer.see(result)  # updates its running statistics
        reward = network.normalizer.scaled(result.reward, result.terminal)
        record["logits"].append(logits)
        record["values"].append(value)
        record["actions"].append(torch.from_numpy(action))
        record["rewards"].append(torch.from_numpy(reward))
        record["masks"].append(torch.from_numpy(~(result.terminal | result.truncated)))
        record["cut_values"].append(cut_value)
        record["restarted"].append(torch.from_numpy(result.restarted))
        observation = result.observation
        episodes += result.episodes
    with evaluation_mode(network):
        _, last_value, _ = network(torch.from_numpy(observation), memory)
    fields = {name: torch.stack(steps) for name, steps in record.items()}
    rollout = Rollout(**fields, last_value=last_value, first_memory=first_memory)
    return rollout, observation, memory, episodes


def discounted_sums(terms: Tensor, masks: Tensor, discount: float) -> Tensor:
    """sums[t] = terms[t] + discount * sums[t + 1], starting afresh at each episode's end.

    All are (T, N), and `masks` is False at an episode's last step.
    """
    sums, future = torch.empty_like(terms), torch.zeros(terms.shape[1], dtype=torch.float64)
    for t in reversed(range(len(terms))):
        sums[t] = future = terms[t] + discount * future * masks[t]
    return sums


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
    advantages = discounted_sums(deltas, masks, gamma * gae_lambda)
    rewards[-1] += gamma * next_values[-1]  # in our own copy: bootstrap at the rollout's end
    return discounted_sums(rewards, masks, gamma), advantages


def a3c_loss(
    rollout: Rollout, args: argparse.Namespace, step: int = 0
) -> tuple[Tensor, dict[str, float]]:
    """Summed over time and averaged over environments. Also returns what is worth logging.

    The weights of the terms are 1, `args.critic_loss_coefficient` and `entropy_weight`. The
    advantage takes `gamma` and `gae_lambda` from `args`.
    """
    rewards, masks, cut_values = rollout.rewards, rollout.masks, rollout.cut_values
    values, last_value = rollout.values, rollout.last_value
    entropy_weight = args.entropy_loss_coefficient
    entropy_weight *= inverse_time_decay(step, args.entropy_halved_at)

    returns, advantages = returns_and_advantages(
        rewards, masks, cut_values, values.detach(), last_value, args.gamma, args.gae_lambda
    )
    log_policy = rollout.logits.log_softmax(dim=-1)  # (T, N, A)
    log_probability = log_policy.gather(-1, rollout.actions.unsqueeze(-1)).squeeze(-1)  # (T, N)
    entropy = -(log_policy.exp() * log_policy).sum(dim=-1)  # (T, N)
    actor_loss = -advantages * log_probability
    critic_loss = 0.5 * (returns - values).square()
    loss = actor_loss + args.critic_loss_coefficient * critic_loss - entropy_weight * entropy
    loss = loss.sum(dim=0).mean()
    terms = {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": entropy}
    return loss, loss_report(values, returns, loss=loss, **terms)


def earlier_steps_loss(network: ActorCritic, past: Sequence[Rollout]) -> Tensor:
    """Truncated backpropagation through time, across rollouts (Williams and Peng 1990).

    Each update stopped at its rollout's first memory, and left a gradient g there. This runs the
    GRU over the past again. By the chain rule, the gradient of g . memory is what was left out.
    """
    seen = torch.cat([rollout.observations for rollout in past[:-1]])  # (steps, N, observation)
    memories = torch.cat([rollout.memories for rollout in past[:-1]])
    states, previous_actions = memories.split(network.memory_sizes, dim=2)
    features = network.encoder(network.normalizer(seen.flatten(0, 1))).unflatten(0, seen.shape[:2])
    inputs = gru_input(features, previous_actions).chunk(len(past) - 1)  # (T, N, ...) a rollout
    state, loss = states[0], torch.zeros([])
    for steps, rollout, following in zip(inputs, past[:-1], past[1:], strict=True):
        for step, restarted in zip(steps, rollout.restarted, strict=True):
            state = network.gru(step, state)
            state = state * ~restarted.unsqueeze(1) if restarted.any() else state
        if (gradient := following.first_memory.grad) is not None:  # `state` is that memory
            loss = loss + (gradient[:, : state.shape[1]] * state).sum()
            following.first_memory.grad = None  # it counts once
    return loss


def update(
    local: nn.Module, optimizer: SharedAdam, loss: Tensor, lr: float, max_norm: float
) -> None:
    """Hogwild: apply the local gradient to the shared weights with no lock, so it may be stale.

    `local` still holds its last gradient. The new one's norm is clipped, and then
    `optimizer.step(gradients, lr)` takes a list, one per weight.
    """
    local.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(local.parameters(), max_norm)
    optimizer.step([weight.grad for weight in local.parameters()], lr)


def learning_rate_at(step: int, args: argparse.Namespace) -> float:
    lr = args.lr * inverse_time_decay(step, args.lr_halved_at)
    return lr * linear_decay(step, args.total_steps) if args.anneal_lr else lr


def learn(
    args: argparse.Namespace, envs: Envs, agent: Agent, seed: int, step: int | Tensor = 0
) -> Iterator[Report]:
    """One worker's loop: copy the shared weights, play, learn, for ever. Yields each update.

    With several workers `step` is a tensor, which the caller keeps at their total count.
    """
    shared, optimizer = agent
    local = copy_sharing_statistics(shared)  # every worker adds to the same ones
    rng = np.random.default_rng(seed)
    observation, memory = envs.reset(seed), torch.zeros(envs.num_envs, local.memory_size)
    rollout_steps = envs.num_envs * args.num_steps
    reach = math.ceil(args.memory_steps / args.num_steps)  # in rollouts
    past: deque[Rollout] = deque(maxlen=3 * reach)  # 2 * reach new ones, and `reach` before those
    for updates in itertools.count(1):
        local.load_state_dict(shared.state_dict())
        rollout, observation, memory, episodes = collect_rollout(
            local, envs, observation, memory, args.num_steps, rng
        )
        loss, losses = a3c_loss(rollout, args, int(step))
        if len(past) > 1 and updates % (2 * reach) == 0:
            loss = loss + earlier_steps_loss(local, list(past))
        past.append(rollout)
        lr = learning_rate_at(int(step), args)
        update(local, optimizer, loss, lr, args.max_grad_norm)
        step += rollout_steps
        yield Report(rollout_steps, episodes, {**losses, "lr": lr})


def build_envs(
    args: argparse.Namespace, make_env: MakeEnv | None = None, training: bool = True
) -> Envs:
    """`make_env` stands in for --env. Without `training`, one copy to evaluate on."""
    num_envs = args.num_envs if training else 1
    if make_env or not on_atari(args):
        return DiscreteBatch(args, num_envs, make_env, training)
    rules = {"limit": 10_000, "life_is_terminal": args.life_ends_return}
    _, screen, _, _ = NETWORKS[args.network]
    return AtariBatch(args, num_envs, threads=1, **screen, **rules)


def build_agent(args: argparse.Namespace, envs: Envs, seed: int) -> Agent:
    torch.set_num_threads(1)  # the cores are for the workers
    torch.manual_seed(seed)
    shared = ActorCritic(envs.spaces, args)
    shared.normalizer.start(envs, seed)
    place_on("cpu", shared)
    if args.bfloat16:
        use_bfloat16(shared.encoder)
    shared.share_memory()
    optimizer = SharedAdam(shared.parameters(), (args.beta1, args.beta2), args.optimizer_eps)
    return Agent(shared, optimizer)


class Policy(BasePolicy):
    def reset(self) -> None:
        self.memory = torch.zeros(1, self.network.memory_size)

    @torch.no_grad()
    def choose(self, observation: np.ndarray) -> np.ndarray:
        logits, _, state = self.network(torch.from_numpy(observation), self.memory)
        likeliest = logits.argmax(dim=1).cpu().numpy()
        action = likeliest if self.deterministic else sample_action(logits, self.rng)
        self.memory = self.network.memory(state, torch.from_numpy(action))
        return action


def load_policy(path: str | Path, seed: int | None = None, deterministic: bool = False) -> Policy:
    return Policy.load(path, SCRIPT, ActorCritic, seed, deterministic)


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
