"""How far back the recurrent agents learn: --memory-steps."""

import itertools
import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import main, scores

import a3c_continuous as continuous
import a3c_discrete as discrete
import rdpg
from common.encoder import ActionScores
from common.spaces import Spaces

both = pytest.mark.parametrize("script", [discrete, continuous], ids=["discrete", "continuous"])
STEPS = 60


class Calendar(gym.Env):
    """Each step sets another entry, so the first layer's gradient shows which it reached."""

    observation_space = Box(0, 1, (STEPS + 1,))

    def __init__(self, script, ends=()):
        self.action_space = Discrete(3) if script is discrete else Box(-1, 1, (1,))
        self.ends, self.day = ends, 0

    def reset(self, *, seed=None, options=None):
        return np.eye(STEPS + 1, dtype="f")[self.day], {}

    def step(self, action):
        self.day += 1
        return self.reset()[0], 0.0, self.day in self.ends, False, {}


class Summing:
    """An optimiser that moves nothing, and adds its gradients up."""

    total = 0

    def step(self, gradients, lr):
        self.total = self.total + torch.cat([gradient.flatten() for gradient in gradients])


def gradient_of_one_value(script, monkeypatch, at, flags, ends=()):
    """What the real loop hands its optimiser in all, if the only loss is V at step `at`."""
    flags += " --env mine --num-envs 1 --no-normalize --max-grad-norm 1e9 --hidden-size 16"
    args = script.parse_args(flags.split())
    envs = script.build_envs(args, lambda: Calendar(script, ends))
    agent = script.build_agent(args, envs, seed=0)._replace(optimizer=Summing())
    starts = itertools.count(0, args.num_steps)

    def loss(rollout, *_):
        weights = torch.arange(args.num_steps) + next(starts) == at
        policy = rollout.logits if script is discrete else rollout.means + rollout.variances
        return (weights[:, None] * rollout.values).sum() + 0 * policy.sum(), {}

    monkeypatch.setattr(script, "a3c_loss", loss)
    list(itertools.islice(script.learn(args, envs, agent, seed=0), STEPS // args.num_steps))
    return agent.optimizer.total


def steps_reached(gradient):
    first_layer = gradient[: 16 * (STEPS + 1)].view(16, -1)
    return set(first_layer.any(dim=0).nonzero().flatten().tolist())


@both
def test_the_gradient_of_every_step_reaches_memory_steps_back(script, monkeypatch):
    for at in range(20, 36):  # a whole cycle of rollouts
        gradient = gradient_of_one_value(script, monkeypatch, at, "--num-steps 2 --memory-steps 7")
        assert set(range(at - 7, at + 1)) <= steps_reached(gradient) <= set(range(at - 26, at + 1))


@both
def test_with_no_memory_steps_the_gradient_ends_with_the_rollout(script, monkeypatch):
    gradient = gradient_of_one_value(script, monkeypatch, 22, "--num-steps 4 --memory-steps 0")
    assert steps_reached(gradient) == {20, 21, 22}


@both
@pytest.mark.parametrize("start", [17, 18, 20])
def test_the_gradient_stops_at_an_episodes_start(script, start, monkeypatch):
    flags = "--num-steps 2 --memory-steps 7"
    gradient = gradient_of_one_value(script, monkeypatch, 21, flags, ends=[start])
    assert steps_reached(gradient) == set(range(start, 22))


@both
@pytest.mark.parametrize("at", [13, 15, 22])
def test_the_gradient_is_that_of_one_long_rollout(script, at, monkeypatch):
    short, long = (
        gradient_of_one_value(script, monkeypatch, at, f"--num-steps {n} --memory-steps 8", [9])
        for n in (2, STEPS)
    )
    assert torch.allclose(short, long, atol=1e-6) and long.abs().max() > 0.01


def test_rdpgs_gradient_reaches_memory_steps_back_within_an_episode(monkeypatch):
    flags = "--env mine --no-normalize --no-differences --warmup 59 --train-every 1 --batch-size 8"
    args = rdpg.parse_args(f"{flags} --memory-steps 20 --trajectory-length 3".split())
    envs, spans = rdpg.build_envs(args, lambda: Calendar(rdpg, ends=[40, STEPS])), []

    def update(agent, batch, *_):
        """Which days the last value of each window depends on."""
        seen, previous = batch.observations[:-1], batch.previous_actions[:-1]
        for q, mask in zip(agent.critic(seen, previous, previous).T, batch.mask.T, strict=True):
            weight = agent.critic.history.embed.weight
            (gradient,) = torch.autograd.grad(q[mask][-1], weight, retain_graph=True)
            days = gradient[:, :STEPS].any(dim=0).nonzero()
            assert (days < 40).all() or (days >= 40).all()
            spans.append(days.max() - days.min())
        return {}

    monkeypatch.setattr(rdpg, "update", update)
    list(itertools.islice(rdpg.learn(args, envs, rdpg.build_agent(args, envs, 0), 0), STEPS))
    assert max(spans) >= 20 and min(spans) < 10


@pytest.mark.parametrize("reach", [0, 32, 100])
def test_rdpgs_long_windows_hold_no_more_steps_than_its_short_ones(reach):
    args = rdpg.parse_args(["--memory-steps", str(reach)])
    cycle = [rdpg.windows_at(step, args) for step in range(3, 12, 3)]
    assert sorted(length for _, length, _ in cycle) == [12, 12, 12 + reach]
    assert all(450 < windows * (length + context) <= 512 for windows, length, context in cycle)


def test_the_policy_remembers_its_actions_as_training_does():
    args = discrete.parse_args(["--env", "mine", "--num-envs", "1", "--no-normalize"])
    envs = discrete.build_envs(args, lambda: Calendar(discrete, ends=[4]))
    network, values = discrete.build_agent(args, envs, seed=0).shared, []
    start = envs.reset(0), torch.zeros(1, network.memory_size), 7, np.random.default_rng(1)
    rollout, *_ = discrete.collect_rollout(network, envs, *start)
    told = rollout.memories[:, 0, -3:]
    assert told.any(dim=1).tolist() == [0, 1, 1, 1, 0, 1, 1]
    assert told.argmax(dim=1)[1:4].tolist() == rollout.actions[:3, 0].tolist()

    policy = discrete.Policy(network, envs.spaces, seed=1)
    network.register_forward_hook(lambda _, __, outputs: values.append(outputs[1].item()))
    for observation in rollout.observations[:4, 0]:
        policy.act(observation.numpy())
    assert values == pytest.approx(rollout.values[:4, 0].tolist(), abs=1e-6)


def test_a_multidiscrete_action_is_one_hot_in_each_part():
    spaces = Spaces([1], 6, start=[0, 0], dtype="int64", nvec=[2, 3])
    rows = ActionScores(spaces).one_hot(torch.arange(6))
    values = spaces.env_actions(np.arange(6))
    assert rows.tolist() == np.hstack([np.eye(2)[values[:, 0]], np.eye(3)[values[:, 1]]]).tolist()


@pytest.mark.parametrize(
    ("script", "steps"), [("a3c_discrete", 50_000), ("a3c_continuous", 70_000)]
)
def test_with_no_flags_a_cue_is_carried_past_the_rollout(script, steps, capsys):
    task = {"delay": 14, "discrete": script == "a3c_discrete"}
    env = "--env", "tools.cue_task:Cue-v0", "--env-kwargs", json.dumps(task)
    assert main(script, *env, "--processes", 1, "--total-steps", steps, "--run-dir", "run") == 0
    assert scores(script, "run", capsys, *env, "--eval-episodes", 100)["mean"] > 0.85
