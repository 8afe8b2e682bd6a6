"""RDPG, the recurrent deterministic policy gradient (Heess et al. 2015, arXiv:1512.04455).

DDPG for tasks where one observation is not enough. Actor and critic each sum the history h up in an
LSTM, and both are trained through time on replayed stretches of episodes:

    critic: Q(h_t, a_t) -> r_t + gamma Q'(h_t+1, mu'(h_t+1))        actor: maximise Q(h_t, mu(h_t))

    python rdpg.py --hide-velocity --run-dir runs/rdpg
    python rdpg.py --eval runs/rdpg/latest.pt --eval-episodes 100
    python rdpg.py --hide-velocity --memory none

Unlike the paper, it learns from short windows unless told `--trajectory-length 0`, updates as it
plays, and passes each LSTM's input round it as well. The default, `--preset fast`, also scales the
rewards, anneals the learning rates and keeps the actor off the flat ends of its tanh.

Shapes: T steps in a window, B windows in a batch, A action dimensions.

As one file: python tools/bundle.py rdpg.py -o my_rdpg.py
"""

import argparse
import copy
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from common.checkpoint import check_spaces, load_checkpoint, restore
from common.cli import Parser, count, fraction, non_negative, positive, positive_count
from common.run import Run
from common.viewer import print_scores, watch
from gymnasium.spaces import Box
from torch import Tensor, nn

from common.envs import GymEnvs, MakeEnv, as_batch_of_one, to_bounds
from common.episode_replay import EpisodeReplay, Sequences
from common.errors import UsageError, exit_code, say
from common.machine import pick_device, tune_process
from common.step import Envs, Episode, seed_for

SCRIPT = "rdpg"
State = tuple[Tensor, Tensor] | None  # an LSTM's; None is a fresh one

PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},  # the defaults below
    "classic": {
        "memory": "actor",
        "lstm_size": 50,
        "gamma": 0.99,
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


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser(SCRIPT, __doc__, PRESETS)
    parser.set_defaults(env="Pendulum-v1", preset="fast", total_steps=15_000)
    parser.set_defaults(save_every=5_000, eval_every=5_000)
    switch = argparse.BooleanOptionalAction
    # fmt: off
    add = parser.add_argument_group("RDPG").add_argument
    add("--hide-velocity", action="store_true", help="show positions only, so memory is needed")
    add("--memory", choices=["both", "actor", "none"], default="both", help="who has an LSTM")
    add("--lstm-size", type=positive_count, default=64, help="units in each LSTM")
    add("--gamma", "--discount", type=fraction, default=0.95, help="discount")
    add("--reward-scale", type=positive, default=0.1, help="multiplies rewards, for learning only")
    add("--action-penalty", type=non_negative, default=0.01, help="on saturating the actor's tanh")
    add("--critic-lr", "--rate", type=positive, default=3e-3, help="the critic's learning rate")
    add("--actor-lr", "--prate", type=positive, default=1e-3, help="the actor's learning rate")
    add("--anneal-lr", action=switch, default=True, help="lower both to 0 at --total-steps")
    add("--tau", type=fraction, default=0.03, help="how far the targets follow in an update")
    add = parser.add_argument_group("replay").add_argument
    add("--buffer-size", "--rmsize", type=positive_count, default=1_000_000, help="steps held")
    add("--batch-size", "--bsize", type=positive_count, default=32, help="windows in an update")
    add("--trajectory-length", type=count, default=12, help="steps in a window; 0 for episodes")
    add("--context-steps", type=count, default=4, help="earlier steps that only warm the LSTMs up")
    add("--train-every", type=positive_count, default=3, help="steps between updates")
    add = parser.add_argument_group("exploration").add_argument
    add("--warmup", type=count, default=1_000, help="uniformly random steps before any update")
    add("--ou-theta", type=fraction, default=0.7, help="the noise's pull to 0; 1 is white noise")
    add("--ou-sigma", type=non_negative, default=0.3, help="the noise's step, in half ranges")
    add("--noise-decay-over", type=positive_count, default=50_000, help="steps in which it fades")
    add("--noise-floor", type=fraction, default=0.3, help="the share of it that never fades")
    # fmt: on
    args = parser.parse(argv)
    if max(args.warmup, args.context_steps + 1) > args.buffer_size:
        raise UsageError(
            f"--warmup and --context-steps must fit in --buffer-size {args.buffer_size}"
        )
    return args


class History(nn.Module):
    """Sums up what has been seen and done. Without an LSTM it knows only what it sees now."""

    def __init__(self, observation_size: int, action_size: int, lstm_size: int) -> None:
        super().__init__()
        self.embed = nn.Linear(observation_size + (action_size if lstm_size else 0), 32)
        self.lstm = nn.LSTM(32, lstm_size) if lstm_size else None
        self.size = 32 + lstm_size

    def forward(
        self, observations: Tensor, previous_actions: Tensor, state: State = None
    ) -> tuple[Tensor, State]:
        if self.lstm is None:  # not even the previous action, which could carry a memory
            return self.embed(observations).relu(), None
        present = self.embed(torch.cat([observations, previous_actions], dim=-1)).relu()
        past, state = self.lstm(present, state)  # all T steps in one call
        return torch.cat([present, past], dim=-1), state  # (T, B, size)


def dense(inputs: int, outputs: int) -> nn.Sequential:
    hidden = [nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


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
    """Q(h, a). The action joins after the LSTM: trying another changes no history."""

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


def make_agent(observation_size: int, action_size: int, args: argparse.Namespace) -> Agent:
    actor = Actor(observation_size, action_size, 0 if args.memory == "none" else args.lstm_size)
    critic = Critic(observation_size, action_size, args.lstm_size if args.memory == "both" else 0)
    target_actor, target_critic = copy.deepcopy(actor), copy.deepcopy(critic)
    for network in actor, critic, target_actor, target_critic:
        network.to(pick_device(args.device))
    actor_optimizer = torch.optim.Adam(actor.parameters(), args.actor_lr, fused=True)
    critic_optimizer = torch.optim.Adam(critic.parameters(), args.critic_lr, fused=True)
    return Agent(actor, critic, target_actor, target_critic, actor_optimizer, critic_optimizer)


def ornstein_uhlenbeck(
    noise: np.ndarray, theta: float, sigma: float, rng: np.random.Generator
) -> np.ndarray:
    """The next value of a random walk that is pulled back towards 0."""
    return (1 - theta) * noise + sigma * rng.standard_normal(noise.shape)


def noise_scale_at(step: int, warmup: int, decay_over: int, floor: float) -> float:
    return max(1 - max(step - warmup, 0) / decay_over, floor)


def learning_rate_at(step: int, lr: float, total_steps: int, anneal: bool) -> float:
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
    """r_t + discount_t Q'(h_t+1, mu'(h_t+1)). Unroll all T + 1 steps, then drop the first."""
    next_actions = target_actor(observations, previous_actions)[0].tanh()
    return rewards + discounts * target_critic(observations, previous_actions, next_actions)[1:]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, lr: float) -> None:
    """One step, with gradients for this optimiser's network alone."""
    optimizer.param_groups[0]["lr"] = lr
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.lerp_(new, tau)


def update(agent: Agent, batch: Sequences, args: argparse.Namespace, step: int) -> dict[str, float]:
    """One step for the critic, then one for the actor against the critic as it now is."""
    actor, critic, target_actor, target_critic, actor_optimizer, critic_optimizer = agent
    tensors = (torch.as_tensor(array, device=actor.history.embed.weight.device) for array in batch)
    observations, previous_actions, rewards, terminal, mask = tensors  # T + 1 of the first two
    rewards, discounts = args.reward_scale * rewards, args.gamma * ~terminal
    y = q_targets(target_actor, target_critic, observations, previous_actions, rewards, discounts)
    # The action taken at step t is the one that came before observation t + 1.
    seen, previous, taken = observations[:-1], previous_actions[:-1], previous_actions[1:]

    q = critic(seen, previous, taken)
    critic_loss = masked_mean(nn.functional.smooth_l1_loss(q, y, reduction="none"), mask)
    critic_lr = learning_rate_at(step, args.critic_lr, args.total_steps, args.anneal_lr)
    descend(critic_optimizer, critic_loss, critic_lr)

    unbounded, _ = actor(seen, previous)
    excess = (unbounded.abs() - 1.5).relu()  # out there tanh has no slope to find the way back by
    penalty = args.action_penalty * excess.square().mean(dim=-1)
    actor_loss = masked_mean(penalty - critic(seen, previous, unbounded.tanh()), mask)
    actor_lr = learning_rate_at(step, args.actor_lr, args.total_steps, args.anneal_lr)
    descend(actor_optimizer, actor_loss, actor_lr)

    soft_update(target_actor, actor, args.tau)
    soft_update(target_critic, critic, args.tau)
    terms = {"critic_loss": critic_loss, "actor_loss": actor_loss, "mean_q": masked_mean(q, mask)}
    return {name: term.item() for name, term in terms.items()}


class Policy:
    """The agent at play: `reset` at the start of an episode, then `act` on each observation."""

    def __init__(self, actor: Actor, spaces: dict[str, Any]) -> None:
        self.actor, self.spaces = actor, spaces
        self.reset()

    def reset(self) -> None:
        self.state: State = None
        self.previous_action = np.zeros((1, self.spaces["actions"]), dtype=np.float32)

    @torch.no_grad()
    def propose(self, observation: np.ndarray) -> np.ndarray:
        """Take a (1, observation) in, and return mu(h). The caller sets `previous_action`."""
        device = self.actor.history.embed.weight.device
        inputs = (torch.tensor(x[None], device=device) for x in (observation, self.previous_action))
        unbounded, self.state = self.actor(*inputs, self.state)
        return np.asarray(unbounded[0].tanh().cpu())  # (1, A)

    def act(self, observation: np.ndarray) -> np.ndarray:
        self.previous_action = self.propose(as_batch_of_one(observation, self.spaces))
        return to_bounds(self.previous_action, self.spaces)[0, ...]


def train(args: argparse.Namespace, make_env: MakeEnv | None = None) -> Path:
    """Train until a stopping flag says otherwise, and return the run folder."""
    run = Run(args, make_env)
    if run.complete:
        return run.folder
    args = run.args
    tune_process(threads=1)  # these networks are too small to gain from more
    torch.manual_seed(run.seed)
    rng = np.random.default_rng(run.seed)

    with ExitStack() as stack:
        env = stack.enter_context(closing(GymEnvs(args, 1, Box, make_env)))
        if not np.isfinite([env.spaces["low"], env.spaces["high"]]).all():
            raise UsageError(f"{args.env} has unbounded actions: use a3c_continuous.py")
        if args.eval_every:
            eval_env = stack.enter_context(closing(GymEnvs(args, 1, Box, make_env, training=False)))
        sizes = env.spaces["observation"][0], env.spaces["actions"]
        run.check_replay(EpisodeReplay.bytes_needed(args.buffer_size, *sizes), args.warmup)
        replay = EpisodeReplay(args.buffer_size, *sizes)
        agent = make_agent(*sizes, args)
        parts = agent._asdict()
        columns = ["noise_scale", "critic_loss", "actor_loss", "mean_q"]
        stack.enter_context(run.open(env, columns, model=parts.pop("actor"), **parts))

        policy, observation = Policy(agent.actor, env.spaces), env.reset(run.seed)
        noise = np.zeros((1, sizes[1]))
        while run.running:
            scale = noise_scale_at(run.step, args.warmup, args.noise_decay_over, args.noise_floor)
            noise = ornstein_uhlenbeck(noise, args.ou_theta, args.ou_sigma, rng)
            action = (policy.propose(observation) + scale * noise).clip(-1, 1)
            if run.step < args.warmup:
                action = rng.uniform(-1, 1, action.shape)
            action = policy.previous_action = action.astype(np.float32)  # what was really done

            step = env.step(to_bounds(action, env.spaces))
            replay.add(observation, action, step)
            observation = step.observation
            if step.restarted[0]:
                policy.reset()
                noise = np.zeros_like(noise)
            run.advance(1, step.episodes)

            if len(replay) >= args.warmup and run.passed(args.train_every):  # empty on a resume
                window = args.trajectory_length, args.context_steps
                run.log(
                    **update(agent, replay.sample(args.batch_size, *window, rng), args, run.step)
                )

            run.log(noise_scale=scale)
            if run.passed(args.eval_every):
                run.record_evaluation(evaluate(agent.actor, eval_env, args, run), agent.actor)
            run.report_and_save()
    return run.folder


def load_policy(path: str | Path) -> Policy:
    checkpoint = load_checkpoint(path, SCRIPT)
    spaces, config = checkpoint["spaces"], checkpoint["config"]
    lstm_size = 0 if config["memory"] == "none" else config["lstm_size"]
    actor = Actor(spaces["observation"][0], spaces["actions"], lstm_size)
    restore(actor, checkpoint, "model")
    return Policy(actor, spaces)


def evaluate(
    actor: Actor, env: Envs, args: argparse.Namespace, run: Run | None = None
) -> list[Episode]:
    """Play whole episodes one after another, on a random stream that training never sees."""
    seed = seed_for(args.seed, "validation" if run else "evaluation")  # best.pt gets a fair test
    policy, observation = Policy(actor, env.spaces), env.reset(seed)
    episodes: list[Episode] = []
    while len(episodes) < args.eval_episodes and not (run and run.interrupted):
        step = env.step(np.array([policy.act(observation[0])]))
        observation = step.observation
        episodes += step.episodes
        if step.restarted[0]:
            policy.reset()
    return episodes


def play(args: argparse.Namespace) -> None:
    actor = load_policy(args.eval).actor.to(pick_device(args.device))
    with (
        watch(args) as viewer,
        closing(GymEnvs(args, 1, Box, training=False, viewer=viewer)) as env,
    ):
        check_spaces(load_checkpoint(args.eval, SCRIPT), env.spaces)
        say(env.description)
        episodes = evaluate(actor, env, args)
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
