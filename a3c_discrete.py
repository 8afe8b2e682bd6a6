"""A3C with a GRU, for Atari and other Discrete actions (Mnih et al. 2016, arXiv:1602.01783).

Several processes each copy one shared model, play a few steps, and apply their gradient to the
shared weights without waiting for one another. The advantage is GAE (Schulman et al. 2016):

    delta_t = r_t + gamma V(s_t+1) - V(s_t)        advantage_t = sum_k (gamma lambda)^k delta_t+k
    loss = sum_t -advantage_t log pi(a_t) + 0.5 (R_t - V(s_t))^2 / 2 - 0.01 entropy(pi_t)

    python a3c_discrete.py --env CartPole-v1 --preset fast --total-steps 3e5 --run-dir runs/pole
    python a3c_discrete.py --env Pong --preset fast --target-return 18 --run-dir runs/a3c-pong
    python a3c_discrete.py --eval runs/a3c-pong/latest.pt --eval-episodes 1 --video pong.mp4

Unlike the paper, the memory is a GRU over single frames and the optimiser is a shared Adam.
`--preset fast` uses the smaller `motion` network, and a worker a core with many environments each.
On any task but Atari, observations and rewards are normalised.

Shapes: T steps in a rollout, N environments in a worker, A actions.

As one file: python tools/bundle.py a3c_discrete.py --bare -o my_a3c.py
"""

import argparse
import copy
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import common.startup  # noqa: F401

# isort: split
import numpy as np
import torch
from scipy.signal import lfilter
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
from common.machine import cpu_count
from common.normalizer import Normalizer
from common.shared_adam import SharedAdam
from common.step import Envs, Episode, Report

SCRIPT = "a3c_discrete"
Batch: TypeAlias = "AtariBatch | DiscreteBatch"
SCREENS: dict[str, dict[str, Any]] = {
    "deep": {"size": 80, "stack": 1, "crop": True},
    "motion": {"size": 42, "stack": 4},
}
MEMORY_SIZE = {"deep": 256, "motion": 64}

PRESETS: dict[str, dict[str, Any]] = {
    "classic": {},  # the defaults below
    "fast": {  # parse_flags adds "processes"
        "network": "motion",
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
PRESETS["general"] = PRESETS["fast"] | {  # what "fast" means on any task but Atari
    "entropy_loss_coefficient": 0.04,
    "entropy_halved_at": 30_000,
    "lr": 2e-3,
    "lr_halved_at": 300_000,
    "total_steps": 1_500_000,
}


def parse_flags(parser: FlagParser, argv: Sequence[str] | None) -> argparse.Namespace:
    parser.set_defaults(env="Breakout-v4", preset="classic", total_steps=40_000_000)
    for preset in PRESETS["fast"], PRESETS["general"]:
        preset.setdefault("processes", cpu_count())  # a worker on every core
    switch = argparse.BooleanOptionalAction
    # fmt: off
    add = parser.add_argument_group("A3C").add_argument
    add("--network", choices=list(SCREENS), default="deep", help="encoder, GRU and skip connection")
    add("--processes", "--num-processes", type=positive_count, default=1, help="workers")
    add("--num-envs", type=positive_count, default=1, help="environments in each worker")
    add("--num-steps", type=positive_count, default=4, help="steps in a rollout")
    add("--gamma", type=fraction, default=0.99, help="discount")
    add("--gae-lambda", "--tau", type=fraction, default=1.0, help="0 trusts V, 1 the rewards")
    add("--life-ends-return", action=switch, default=False, help="a lost Atari life is terminal")
    add("--critic-loss-coefficient", type=non_negative, default=0.5, help="times (R - V)^2 / 2")
    add("--entropy-loss-coefficient", type=non_negative, default=0.01, help="times the entropy")
    add("--entropy-halved-at", type=count, default=0, help="step at which it has halved; 0 never")
    add = parser.add_argument_group("tasks other than Atari").add_argument
    add("--normalize", action=switch, default=True, help="rescale observations and rewards")
    add("--image-layout", choices=LAYOUTS, default="auto", help="flat gets no convolutions")
    add = parser.add_argument_group("shared Adam").add_argument
    add("--lr", type=positive, default=1e-4, help="learning rate")
    add("--anneal-lr", action=switch, default=False, help="lower it to 0 at --total-steps")
    add("--lr-halved-at", type=count, default=0, help="N in lr / (1 + step / N); 0 for never")
    add("--beta1", type=decay_rate, default=0.9, help="decay of gradients")
    add("--beta2", type=decay_rate, default=0.999, help="decay of squared gradients")
    add("--optimizer-eps", type=positive, default=1e-8, help="added to Adam's denominator")
    add("--max-grad-norm", type=positive, default=40.0, help="clips the gradient's norm")
    # fmt: on
    if not atari_game(parser.parse(argv).env):
        parser.presets = PRESETS | {"fast": PRESETS["general"]}
    return parser.parse(argv)


def deep_encoder() -> tuple[nn.Sequential, int]:
    """The classic layers for one 80x80 frame, and the number of features they give."""
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, stride=2, padding=1), nn.ELU(),  # (N, 32, 40, 40)
        nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ELU(),  # (N, 32, 20, 20)
        nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ELU(),  # (N, 32, 10, 10)
        nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ELU(),  # (N, 32, 5, 5)
        nn.Flatten(),
    ), 800  # fmt: skip


class ActorCritic(nn.Module):
    """An observation and the memory so far, to the policy's logits, a value and the new memory."""

    mean_frame: Tensor

    def __init__(
        self, shape: Sequence[int], num_actions: int, network: str = "deep", images: Any = ()
    ) -> None:
        super().__init__()
        self.pixels = len(shape) == 3  # Atari frames rather than a vector
        self.kind, self.memory_size = network, MEMORY_SIZE[network]
        if self.pixels:
            self.encoder, features = ENCODERS[network]()
        else:
            self.normalizer = Normalizer(shape[0], images)
            self.encoder, features = general_encoder(shape[0], images)
        self.gru = nn.GRUCell(features, self.memory_size)
        self.skip = SKIP_CONNECTIONS.get(network)  # "deep" has none: its heads read the GRU alone
        head_inputs = features + self.memory_size if network == "motion" else self.memory_size
        self.actor = nn.Linear(head_inputs, num_actions)
        self.critic = nn.Linear(head_inputs, 1)
        for head, gain in [(self.actor, 0.01), (self.critic, 0.1)]:  # pi starts uniform, V near 0
            nn.init.orthogonal_(head.weight, gain)
            nn.init.zeros_(head.bias)
        # The input is (frames - mean_frame) / scale. Only the small encoders have a mean frame.
        self.register_buffer("mean_frame", torch.zeros(tuple(shape[1:])))
        self.scale = 255.0 if network == "deep" else 16.0
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # quicker on a CPU

    def forward(self, observation: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.pixels:  # (N, stack, H, W) uint8
            observation = (observation - self.mean_frame).div_(self.scale)
            observation = observation.contiguous(memory_format=torch.channels_last)
        features = self.encoder(observation if self.pixels else self.normalizer(observation))
        memory = self.gru(features, memory)  # (N, memory_size)
        hidden = self.skip(features, memory) if self.skip else memory
        return self.actor(hidden), self.critic(hidden).squeeze(1), memory  # (N, A), (N,)


class Agent(NamedTuple):
    shared: ActorCritic
    optimizer: SharedAdam


class Rollout(NamedTuple):
    logits: Tensor  # (T, N, A) still attached to the graph, back through time
    values: Tensor  # (T, N) likewise
    actions: Tensor  # (T, N)
    rewards: Tensor  # (T, N) clipped on Atari, and elsewhere scaled
    masks: Tensor  # (T, N) False where an episode ended, or under --life-ends-return a life
    cut_values: Tensor  # (T, N) V of the final observation of a truncated episode, else 0
    last_value: Tensor  # (N,) V of the observation that follows the rollout


def sample_action(logits: Tensor, rng: np.random.Generator) -> np.ndarray:
    """(N,) actions, each drawn from the softmax of its row of the (N, A) logits."""
    # The Gumbel-max trick: add noise, and take the largest.
    return np.argmax(logits.detach().numpy() + rng.gumbel(size=logits.shape), axis=-1)


def collect_rollout(
    network: ActorCritic,
    envs: Batch,
    observation: np.ndarray,
    memory: Tensor,
    args: argparse.Namespace,
    rng: np.random.Generator,
) -> tuple[Rollout, np.ndarray, Tensor, list[Episode]]:
    """Play T steps. Also returns the observation and memory to go on from, and ended episodes."""
    record, episodes = defaultdict(list), []
    for _ in range(args.num_steps):
        logits, value, memory = network(torch.from_numpy(observation), memory)
        action = sample_action(logits, rng)
        result = envs.step(action + envs.spaces.get("start", 0))  # Discrete need not start at 0
        cut_value = torch.zeros_like(value)
        if result.truncated.any():  # bootstrap from the final observation, before memory is reset
            with torch.no_grad():
                final = torch.from_numpy(result.final_observation[result.truncated])
                _, final_value, _ = network(final, memory[result.truncated])
            cut_value[result.truncated] = final_value
        if result.restarted.any():  # a new episode starts with a memory of zeros
            memory = memory * torch.from_numpy(~result.restarted).unsqueeze(1)
        if network.pixels:
            reward = result.reward.clip(-1, 1)
        else:
            network.normalizer.see(result)
            reward = network.normalizer.scaled(result.reward)
        ended = (result.restarted | result.terminal) if args.life_ends_return else result.restarted
        record["logits"].append(logits)
        record["values"].append(value)
        record["actions"].append(torch.from_numpy(action))
        record["rewards"].append(torch.from_numpy(reward))
        record["masks"].append(torch.from_numpy(~ended))
        record["cut_values"].append(cut_value)
        observation = result.observation
        episodes += result.episodes
    with torch.no_grad():
        _, last_value, _ = network(torch.from_numpy(observation), memory)
    fields = {name: torch.stack(steps) for name, steps in record.items()}
    memory = memory.detach()  # truncated backpropagation through time
    return Rollout(**fields, last_value=last_value), observation, memory, episodes


def discounted_sums(terms: Tensor, masks: Tensor, discount: float) -> Tensor:
    """sums[t] = terms[t] + discount * sums[t + 1], starting afresh at each episode's end.

    All are (T, N), and `masks` is False at an episode's last step. No gradient is needed.
    """

    def backwards(segment: np.ndarray) -> np.ndarray:
        # This filter is y[t] = x[t] + discount * y[t - 1], so time is reversed on the way through.
        return lfilter([1], [1, -discount], segment[::-1], axis=0)[::-1]

    sums = backwards(terms.numpy()).copy()  # (T, N) as if no episode had ended
    for t, env in reversed((masks == 0).nonzero().tolist()):  # then redo what precedes each end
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
    """n-step returns for the critic and generalised advantages for the actor, both (T, N).

    The tensors are the fields of a Rollout, and `values` is detached.
    """
    rewards = rewards + gamma * cut_values  # a truncated episode bootstraps
    next_values = masks * torch.cat([values[1:], last_value.unsqueeze(0)])
    deltas = rewards + gamma * next_values - values  # TD errors
    advantages = discounted_sums(deltas, masks, gamma * gae_lambda)
    rewards[-1] += gamma * next_values[-1]  # bootstrap at the rollout's end
    return discounted_sums(rewards, masks, gamma), advantages


def falling(start: float, step: int, halved_at: int) -> float:
    """Inverse time decay: half of `start` at step `halved_at`, a third at twice that, and so on."""
    return start / (1 + step / halved_at) if halved_at else start


def learning_rate_at(step: int, lr: float, total_steps: int, anneal: bool) -> float:
    """Constant, or annealed in a straight line to 0 at `total_steps`."""
    return lr * max(1 - step / total_steps, 0) if anneal else lr


def a3c_loss(
    rollout: Rollout, args: argparse.Namespace, step: int = 0
) -> tuple[Tensor, dict[str, float]]:
    """Summed over time and averaged over environments. Also returns what is worth logging.

    It takes `gamma`, `gae_lambda` and `critic_loss_coefficient` from `args`.
    """
    rewards, masks, cut_values = rollout.rewards, rollout.masks, rollout.cut_values
    values, last_value = rollout.values, rollout.last_value
    entropy_weight = falling(args.entropy_loss_coefficient, step, args.entropy_halved_at)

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
    return loss, {"loss": loss.item(), "entropy": entropy.mean().item()}


def update(
    local: nn.Module, optimizer: SharedAdam, loss: Tensor, lr: float, max_norm: float
) -> None:
    """Hogwild: apply the local gradient to the shared weights with no lock, so it may be stale.

    Its norm is clipped first. The optimiser takes one gradient a weight: `step(gradients, lr)`.
    """
    local.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(local.parameters(), max_norm)
    optimizer.step([weight.grad for weight in local.parameters()], lr)


def learn(
    args: argparse.Namespace, envs: Batch, agent: Agent, seed: int, step: int | Tensor = 0
) -> Iterator[Report]:
    """One worker's loop: copy the shared weights, play, learn, for ever. Yields each update.

    With several workers `step` is a tensor, which is kept at the count over all of them.
    """
    shared, optimizer = agent
    local, rng = copy.deepcopy(shared), np.random.default_rng(seed)
    if not local.pixels:
        local.normalizer = shared.normalizer  # every worker adds to the same statistics
    observation = envs.reset(seed)
    memory = torch.zeros(len(observation), local.memory_size)
    rollout_steps = len(observation) * args.num_steps
    while True:
        local.load_state_dict(shared.state_dict())
        rollout, observation, memory, episodes = collect_rollout(
            local, envs, observation, memory, args, rng
        )
        loss, losses = a3c_loss(rollout, args, int(step))
        lr = learning_rate_at(int(step), args.lr, args.total_steps, args.anneal_lr)
        lr = falling(lr, int(step), args.lr_halved_at)
        update(local, optimizer, loss, lr, args.max_grad_norm)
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
    options |= SCREENS[args.network] | {"max_episode_steps": args.max_episode_steps or 10_000}
    options |= {"threads": 1, "life_is_terminal": args.life_ends_return}
    return AtariBatch(args.env, num_envs, **options)


def build_agent(args: argparse.Namespace, envs: Batch, seed: int, step: int = 0) -> Agent:
    torch.set_num_threads(1)  # the cores are for the workers
    torch.manual_seed(seed)
    shape, images = envs.spaces["observation"], envs.spaces.get("images", ())
    shared = ActorCritic(shape, envs.num_actions, args.network, images)
    if not shared.pixels and args.normalize:
        shared.normalizer.gamma = args.gamma
    if isinstance(envs, AtariBatch) and args.network != "deep" and step == 0:
        shared.mean_frame.copy_(torch.from_numpy(envs.mean_frame(seed)))
    shared.share_memory()
    optimizer = SharedAdam(shared.parameters(), (args.beta1, args.beta2), args.optimizer_eps)
    return Agent(shared, optimizer)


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


# ---- What only makes it quicker: a smaller encoder and a skip connection ----


class MotionConv(nn.Conv2d):
    """Subtracts 0.8 of each pixel's mean over the frames, so motion stands out from the rest."""

    def forward(self, frames: Tensor) -> Tensor:
        if self.groups > 1:  # no filter sees all the frames
            return super().forward(frames - 0.8 * frames.mean(dim=1, keepdim=True))
        # The same, for far less work: take the mean from the weights instead of the frames.
        weight = self.weight - 0.8 * self.weight.mean(dim=1, keepdim=True)
        return self._conv_forward(frames, weight, self.bias)


def motion_encoder(first_layer: type[nn.Conv2d] = MotionConv) -> tuple[nn.Sequential, int]:
    """For 42x42 frames."""
    return nn.Sequential(
        first_layer(4, 16, 4, stride=2), nn.ReLU(),  # (N, 16, 20, 20)
        nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(),  # (N, 32, 9, 9)
        nn.Flatten(), nn.Linear(2592, 128), nn.LayerNorm(128), nn.ReLU(),
    ), 128  # fmt: skip


def concatenated(features: Tensor, memory: Tensor) -> Tensor:
    """A skip connection bypasses the GRU, whose output is scaled down so as not to dominate."""
    return torch.cat([features, 0.5 * memory], dim=1)


ENCODERS: dict[str, Any] = {"deep": deep_encoder, "motion": motion_encoder}
SKIP_CONNECTIONS = {"motion": concatenated}


# ---- Running it: run folder, checkpoints, evaluation and video. The algorithm ends above. ----

from common import harness  # noqa: E402


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = harness.Parser(SCRIPT, __doc__, PRESETS, device=False)
    parser.set_defaults(save_every=100_000, eval_every=1_000_000)
    return parse_flags(parser, argv)


def work(
    parent: harness.Parent, args: argparse.Namespace, shared: ActorCritic, optimizer: SharedAdam
) -> None:
    """What each worker process runs. The parent keeps the books, and says when to stop."""
    make_env = None if atari_game(args.env) else harness.env_maker(args, parent.make_env)
    with closing(build_envs(args, make_env)) as envs:
        agent, step = Agent(shared, optimizer), torch.tensor(parent.step)
        reports = harness.learn_on(learn, args, envs, agent, parent.seed, step)
        harness.report_to(parent, reports, step)


def train(args: argparse.Namespace, make_env: MakeEnv | None = None) -> Path:
    """Train until a stopping flag says otherwise, and return the run folder."""
    with harness.Run(args, make_env, parse_args) as run:
        if run.complete:
            return run.folder
        args = run.args
        env = run.own(build_envs(args, run.unless_atari, training=False))
        harness.check_workers(run, make_env)
        agent = build_agent(args, env, run.seed, run.step)
        if not args.eval_every:
            env.close()  # it may hold something that a worker needs
        run.start(env, agent)
        workers = run.enter_context(harness.Workers(run, work, make_env, args, *agent))
        for _ in run.follow(workers):
            if run.passed(args.eval_every):
                snapshot = copy.deepcopy(agent.shared)  # other workers may still be updating
                run.record_evaluation(evaluate(snapshot, env, args, run), snapshot)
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
        batch = harness.as_input(observation, self.spaces)
        logits, _, self.memory = self.network(torch.from_numpy(batch), self.memory)
        return int(sample_action(logits, self.rng)[0] + self.spaces.get("start", 0))


def load_policy(path: str | Path, seed: int | None = None) -> Policy:
    checkpoint = harness.load_checkpoint(path, SCRIPT)
    spaces, name = checkpoint["spaces"], checkpoint["config"]["network"]
    network = ActorCritic(spaces["observation"], spaces["actions"], name, spaces.get("images", ()))
    harness.restore(network, checkpoint, "model")
    return Policy(network, spaces, seed)


def evaluate(
    network: ActorCritic, env: Envs, args: argparse.Namespace, run: harness.Run | None = None
) -> list[Episode]:
    return harness.play_episodes(lambda seed: Policy(network, env.spaces, seed), env, args, run)


def play(args: argparse.Namespace) -> None:
    network = load_policy(args.eval).network
    with harness.Playback(args) as playback:
        env = playback.start(build_envs(args, playback.unless_atari, training=False))
        episodes = evaluate(network, env, args)
    harness.print_scores(args.env, episodes)


def main(argv: Sequence[str] | None = None) -> int:
    return harness.run_command(argv, parse_args, train, play)


# ---- A network that no preset uses ----


def small_encoder(first_layer: type[nn.Conv2d] = nn.Conv2d) -> tuple[nn.Sequential, int]:
    return motion_encoder(first_layer)


def added(features: Tensor, memory: Tensor) -> Tensor:
    return features + 0.2 * memory


ENCODERS["small"], SKIP_CONNECTIONS["small"] = small_encoder, added
SCREENS["small"], MEMORY_SIZE["small"] = {"size": 42, "stack": 4}, 128

PRESETS["fast"].setdefault("processes", cpu_count())  # for programs that read it before parsing
__getattr__ = harness.old_script_names(SCRIPT)  # for programs written against earlier releases

if __name__ == "__main__" and not in_notebook(globals()):
    sys.exit(main())
