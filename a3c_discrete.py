"""A3C with a GRU, for Atari and other Discrete actions (Mnih et al. 2016, arXiv:1602.01783).

Several processes each copy one shared model, play a few steps, and apply their gradient to the
shared weights without waiting for one another. The advantage is GAE (Schulman et al. 2016):

    delta_t = r_t + gamma V(s_t+1) - V(s_t)        advantage_t = sum_k (gamma lambda)^k delta_t+k
    loss = sum_t -advantage_t log pi(a_t) + 0.5 * 0.5 (R_t - V(s_t))^2 - 0.01 entropy(pi_t)

    python a3c_discrete.py --env CartPole-v1 --preset fast --total-steps 3e5 --run-dir runs/pole
    python a3c_discrete.py --env Pong --preset fast --target-return 18 --run-dir runs/a3c-pong
    python a3c_discrete.py --eval runs/a3c-pong/latest.pt --eval-episodes 1 --video pong.mp4

Unlike the paper, the memory is a GRU over single frames and the optimiser is a shared Adam.
`--preset fast` uses a small network over stacked frames, and many environments in each worker.

Shapes: T steps in a rollout, N environments in a worker, A actions.

As one file: python tools/bundle.py a3c_discrete.py -o my_a3c.py
"""

import argparse
import copy
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from common.checkpoint import check_spaces, load_checkpoint, restore
from common.cli import Parser, count, decay_rate, fraction, non_negative, positive, positive_count
from common.run import Run
from common.viewer import Viewer, print_scores, watch
from gymnasium.spaces import Discrete
from scipy.signal import lfilter
from torch import Tensor, nn

from common.atari import AtariGames
from common.envs import GymEnvs, MakeEnv, as_batch_of_one
from common.errors import exit_code, say
from common.ids import atari_game
from common.machine import cpu_count, tune_process
from common.shared_adam import SharedAdam
from common.step import Envs, Episode, seed_for
from common.workers import Parent, Workers, check_portable

SCRIPT = "a3c_discrete"
SCREENS: dict[str, dict[str, Any]] = {
    "deep": {"size": 80, "stack": 1, "crop": True},
    "small": {"size": 42, "stack": 4},
    "motion": {"size": 42, "stack": 4},
}
MEMORY_SIZE = {"deep": 256, "small": 128, "motion": 64}

PRESETS: dict[str, dict[str, Any]] = {
    "classic": {},  # the defaults below
    "fast": {
        "network": "motion",
        "processes": cpu_count(),
        "num_envs": 16,
        "num_steps": 5,
        "life_ends_return": True,
        "critic_loss_coefficient": 1.0,
        "entropy_loss_coefficient": 0.02,
        "entropy_halved_at": 200_000,
        "lr": 1e-3,
        "lr_halved_at": 1_000_000,
        "beta1": 0.5,
        "beta2": 0.99,
        "optimizer_eps": 5e-5,
        "max_grad_norm": 2.5,
        "total_steps": 4_000_000,
        "eval_every": 0,
    },
}


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser(SCRIPT, __doc__, PRESETS, device=False)
    parser.set_defaults(env="Breakout-v4", preset="classic", total_steps=40_000_000)
    parser.set_defaults(save_every=100_000, eval_every=1_000_000)
    switch = argparse.BooleanOptionalAction
    # fmt: off
    add = parser.add_argument_group("A3C").add_argument
    add("--network", choices=list(SCREENS), default="deep", help="one 80x80 frame or four 42x42")
    add("--processes", "--num-processes", type=positive_count, default=1, help="workers")
    add("--num-envs", type=positive_count, default=1, help="environments in each worker")
    add("--num-steps", type=positive_count, default=4, help="steps in a rollout")
    add("--gamma", type=fraction, default=0.99, help="discount")
    add("--gae-lambda", "--tau", type=fraction, default=1.0, help="0 trusts V, 1 the rewards")
    add("--life-ends-return", action=switch, default=False, help="a lost Atari life is terminal")
    add("--critic-loss-coefficient", type=non_negative, default=0.5, help="weight of the value")
    add("--entropy-loss-coefficient", type=non_negative, default=0.01, help="weight of the bonus")
    add("--entropy-halved-at", type=count, default=0, help="step at which it is half; 0 for never")
    add = parser.add_argument_group("shared Adam").add_argument
    add("--lr", type=positive, default=1e-4, help="learning rate")
    add("--anneal-lr", action=switch, default=False, help="lower it to 0 at --total-steps")
    add("--lr-halved-at", type=count, default=0, help="N in lr / (1 + step / N); 0 for never")
    add("--beta1", type=decay_rate, default=0.9, help="decay of gradients")
    add("--beta2", type=decay_rate, default=0.999, help="decay of squared gradients")
    add("--optimizer-eps", type=positive, default=1e-8, help="added to its denominator")
    add("--max-grad-norm", type=positive, default=40.0, help="longer gradients are scaled down")
    # fmt: on
    return parser.parse(argv)


class MotionConv(nn.Conv2d):
    """Sees what stands still in all four frames, such as the score, at a fifth of its contrast."""

    def forward(self, frames: Tensor) -> Tensor:
        # The same as taking 0.8 of the frames' mean from each frame, for far less work.
        weight = self.weight - 0.8 * self.weight.mean(dim=1, keepdim=True)
        return nn.functional.conv2d(frames, weight, self.bias, self.stride)


class ActorCritic(nn.Module):
    """An observation and the memory so far, to the policy's logits, a value and the new memory."""

    mean_frame: Tensor

    def __init__(self, shape: Sequence[int], num_actions: int, network: str = "deep") -> None:
        super().__init__()
        self.pixels, self.kind, self.memory_size = len(shape) == 3, network, MEMORY_SIZE[network]
        # fmt: off
        if not self.pixels:
            features = 128
            self.encoder = nn.Sequential(
                nn.Linear(shape[0], features), nn.ReLU(),
                nn.Linear(features, features), nn.LayerNorm(features), nn.ReLU(),
            )
        elif network == "deep":
            self.scale, features = 255.0, 800
            self.encoder = nn.Sequential(
                nn.Conv2d(1, 32, 3, stride=2, padding=1), nn.ELU(),  # (N, 32, 40, 40)
                nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ELU(),  # (N, 32, 20, 20)
                nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ELU(),  # (N, 32, 10, 10)
                nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ELU(),  # (N, 32, 5, 5)
                nn.Flatten(),
            )
        else:  # given the game's mean frame, it sees what moves, and at a high contrast
            self.scale, features = 16.0, 128
            first_layer = MotionConv if network == "motion" else nn.Conv2d
            self.encoder = nn.Sequential(
                first_layer(4, 16, 4, stride=2), nn.ReLU(),  # (N, 16, 20, 20)
                nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(),  # (N, 32, 9, 9)
                nn.Flatten(), nn.Linear(2592, features), nn.LayerNorm(features), nn.ReLU(),
            )
        # fmt: on
        self.register_buffer("mean_frame", torch.zeros(tuple(shape[1:])))
        self.gru = nn.GRUCell(features, self.memory_size)
        hidden = features + self.memory_size if network == "motion" else self.memory_size
        self.actor = nn.Linear(hidden, num_actions)
        self.critic = nn.Linear(hidden, 1)
        for head, gain in (self.actor, 0.01), (self.critic, 0.1):  # pi starts uniform, V near 0
            nn.init.orthogonal_(head.weight, gain)
            nn.init.zeros_(head.bias)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # quicker on a CPU

    def forward(self, observation: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.pixels:  # (N, stack, H, W) uint8
            observation = (observation - self.mean_frame).div_(self.scale)
            observation = observation.contiguous(memory_format=torch.channels_last)
        features = self.encoder(observation)
        memory = self.gru(features, memory)  # (N, memory_size)
        # Reflexes take a path round the GRU, whose output is turned down so as not to drown them.
        if self.kind == "motion":
            hidden = torch.cat([features, 0.5 * memory], dim=1)
        elif self.kind == "small":
            hidden = features + 0.2 * memory
        else:
            hidden = memory
        return self.actor(hidden), self.critic(hidden).squeeze(1), memory  # (N, A), (N,)


class Rollout(NamedTuple):
    logits: Tensor  # (T, N, A) still attached to the graph, back through time
    values: Tensor  # (T, N) likewise
    actions: Tensor  # (T, N)
    rewards: Tensor  # (T, N) clipped on Atari
    masks: Tensor  # (T, N) 0 where an episode ended
    cut_values: Tensor  # (T, N) V of the last observation where a time limit cut it, else 0
    last_value: Tensor  # (N,) V of the observation that follows the rollout


def sample_action(logits: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Draw from softmax(logits): the largest logit wins once each has had Gumbel noise added."""
    return np.argmax(logits.detach().numpy() + rng.gumbel(size=logits.shape), axis=-1)


def collect_rollout(
    network: ActorCritic,
    envs: Envs,
    observation: np.ndarray,
    memory: Tensor,
    args: argparse.Namespace,
    rng: np.random.Generator,
) -> tuple[Rollout, np.ndarray, Tensor, list[Episode]]:
    """Play on. Also returns the observation and memory to go on from, and finished episodes."""
    rows, episodes = [], []
    for _ in range(args.num_steps):
        logits, value, memory = network(torch.from_numpy(observation), memory)
        action = sample_action(logits, rng)
        step = envs.step(action + envs.spaces.get("start", 0))
        cut_value = torch.zeros_like(value)
        if step.truncated.any():  # a time limit is not a death: ask V before the memory is wiped
            with torch.no_grad():
                final = torch.from_numpy(step.final_observation[step.truncated])
                cut_value[step.truncated] = network(final, memory[step.truncated])[1]
        if step.restarted.any():
            memory = memory * torch.from_numpy(~step.restarted).unsqueeze(1)
        reward = step.reward.clip(-1, 1) if network.pixels else step.reward
        ended = step.restarted | (step.terminal & args.life_ends_return)
        rows.append((logits, value, *map(torch.from_numpy, (action, reward, ~ended)), cut_value))
        observation = step.observation
        episodes += step.episodes
    with torch.no_grad():
        _, last_value, _ = network(torch.from_numpy(observation), memory)
    columns = [torch.stack(column) for column in zip(*rows, strict=True)]
    return Rollout(*[*columns, last_value]), observation, memory.detach(), episodes


def discounted_sums(terms: Tensor, masks: Tensor, discount: float) -> Tensor:
    """sums[t] = terms[t] + discount * sums[t + 1], starting afresh at each episode's end."""

    def backwards(segment: np.ndarray) -> np.ndarray:
        return np.flip(lfilter([1], [1, -discount], np.flip(segment, 0), axis=0), 0)

    sums = backwards(terms.numpy()).copy()  # (T, N)
    for t, env in reversed((masks == 0).nonzero().tolist()):  # redo what lies before each end
        sums[: t + 1, env] = backwards(terms.numpy()[: t + 1, env])
    return torch.from_numpy(sums).float()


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
    advantages = discounted_sums(rewards + gamma * next_values - values, masks, gamma * gae_lambda)
    rewards[-1] += gamma * next_values[-1]  # V stands for all that comes after the rollout
    return discounted_sums(rewards, masks, gamma), advantages


def falling(start: float, step: int, halved_at: int) -> float:
    """Half of `start` at step `halved_at`, a third at twice that, and so on."""
    return start / (1 + step / halved_at) if halved_at else start


def a3c_loss(
    rollout: Rollout, args: argparse.Namespace, step: int = 0
) -> tuple[Tensor, dict[str, float]]:
    """Summed over time and averaged over environments. Also returns what is worth logging."""
    logits, values, actions, rewards, masks, cut_values, last_value = rollout
    returns, advantages = returns_and_advantages(
        rewards, masks, cut_values, values.detach(), last_value, args.gamma, args.gae_lambda
    )
    log_policy = logits.log_softmax(dim=-1)  # (T, N, A)
    log_probability = log_policy.gather(-1, actions.unsqueeze(-1)).squeeze(-1)  # (T, N)
    entropy = -(log_policy.exp() * log_policy).sum(dim=-1)
    actor_loss = -advantages * log_probability
    critic_loss = 0.5 * (returns - values).square()
    bonus = falling(args.entropy_loss_coefficient, step, args.entropy_halved_at) * entropy
    loss = (actor_loss + args.critic_loss_coefficient * critic_loss - bonus).sum(dim=0).mean()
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


def work(
    parent: Parent, args: argparse.Namespace, shared: ActorCritic, optimizer: SharedAdam
) -> None:
    """One worker process: copy, play, learn, over and over."""
    rng = np.random.default_rng(parent.seed)
    local = copy.deepcopy(shared)
    with closing(make_envs(args, args.num_envs, parent.make_env)) as envs:
        observation = envs.reset(parent.seed)
        memory = torch.zeros(args.num_envs, local.memory_size)
        while parent.running:
            local.load_state_dict(shared.state_dict())
            rollout, observation, memory, episodes = collect_rollout(
                local, envs, observation, memory, args, rng
            )
            loss, logged = a3c_loss(rollout, args, parent.step)
            lr = learning_rate_at(parent.step, args.lr, args.total_steps, args.anneal_lr)
            lr = falling(lr, parent.step, args.lr_halved_at)
            update(local, optimizer, loss, lr, args.max_grad_norm)
            parent.report(args.num_envs * args.num_steps, episodes, {**logged, "lr": lr})


def make_envs(
    args: argparse.Namespace,
    num_envs: int,
    make_env: MakeEnv | None = None,
    training: bool = True,
    viewer: Viewer | None = None,
) -> AtariGames | GymEnvs:
    if not atari_game(args.env):
        return GymEnvs(args, num_envs, Discrete, make_env, training, viewer)
    screen = SCREENS[args.network]
    return AtariGames(args, num_envs, **screen, longest=10_000, threads=1, viewer=viewer)


def train(args: argparse.Namespace, make_env: MakeEnv | None = None) -> Path:
    """Start the workers, and keep the books until the run stops. Returns the run folder."""
    run = Run(args, make_env)
    if run.complete:
        return run.folder
    args = run.args
    check_portable(make_env)
    tune_process(threads=1)
    torch.manual_seed(run.seed)

    with closing(make_envs(args, 1, make_env, training=False)) as env:  # to measure and evaluate
        shared = ActorCritic(env.spaces["observation"], env.spaces["actions"], args.network)
        if isinstance(env, AtariGames) and args.network != "deep" and run.step == 0:
            shared.mean_frame.copy_(torch.from_numpy(env.mean_frame(run.seed)))
        shared.share_memory()
        optimizer = SharedAdam(shared.parameters(), (args.beta1, args.beta2), args.optimizer_eps)
        if not args.eval_every:
            env.close()  # it may hold something that a worker needs

        with (
            run.open(env, ["loss", "entropy", "lr"], model=shared, optimizer=optimizer),
            Workers(run, work, make_env, args, shared, optimizer) as workers,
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

    def __init__(
        self, network: ActorCritic, spaces: dict[str, Any], seed: int | None = None
    ) -> None:
        self.network, self.spaces, self.rng = network, spaces, np.random.default_rng(seed)
        self.reset()

    def reset(self) -> None:
        self.memory = torch.zeros(1, self.network.memory_size)

    @torch.no_grad()
    def act(self, observation: np.ndarray) -> int:
        pixels = self.network.pixels
        batch = np.array([observation]) if pixels else as_batch_of_one(observation, self.spaces)
        logits, _, self.memory = self.network(torch.from_numpy(batch), self.memory)
        return int(sample_action(logits, self.rng)[0] + self.spaces.get("start", 0))


def load_policy(path: str | Path, seed: int | None = None) -> Policy:
    checkpoint = load_checkpoint(path, SCRIPT)
    spaces = checkpoint["spaces"]
    network = ActorCritic(spaces["observation"], spaces["actions"], checkpoint["config"]["network"])
    restore(network, checkpoint, "model")
    return Policy(network, spaces, seed)


def evaluate(
    network: ActorCritic, env: Envs, args: argparse.Namespace, run: Run | None = None
) -> list[Episode]:
    """Play whole episodes one after another, on a random stream that training never sees."""
    seed = seed_for(args.seed, "validation" if run else "evaluation")  # best.pt gets a fair test
    policy, observation = Policy(network, env.spaces, seed), env.reset(seed)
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
    with watch(args) as viewer, closing(make_envs(args, 1, training=False, viewer=viewer)) as env:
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
