import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import learned, load, main, same, scores, tiny, train
from toy_envs import Counter

import rdpg
from common.replay import Sequences
from common.spaces import Spaces

SPACES = Spaces([3], 2, low=[-1, -1], high=[1, 1], dtype="float32")
SMALL = rdpg.parse_args(["--lstm-size", "8"])


def agent():
    actor, critic = rdpg.Actor(SPACES, SMALL), rdpg.Critic(SPACES, SMALL)
    optimizers = [torch.optim.SGD(network.parameters(), 0.5) for network in (actor, critic)]
    return [actor, critic, copy.deepcopy(actor), copy.deepcopy(critic), *optimizers]


def batch():
    """Two windows of five steps. The second has a step of context, and ends after three."""
    observations, actions, rewards = torch.randn(6, 2, 3), torch.randn(6, 2, 2), torch.randn(5, 2)
    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 1, 0, 0]]).T.bool()
    return Sequences(observations, actions, rewards, torch.zeros(5, 2).bool(), mask)


def update(parts, sequences, *flags, step=0):
    return rdpg.update(rdpg.Agent(*parts), sequences, rdpg.parse_args(flags), step)


def test_the_batched_unroll_equals_acting_step_by_step():
    actor, observations = rdpg.Actor(SPACES, SMALL), torch.randn(6, 1, 3)
    policy = rdpg.Policy(actor, SPACES)
    for _ in range(2):
        policy.reset()
        acted = torch.tensor(np.array([policy.act(o.numpy()) for o in observations]))[:, None]
        previous = torch.cat([torch.zeros(1, 1, 2), acted[:-1]])
        assert torch.allclose(actor(observations, previous)[0].tanh(), acted, atol=1e-6)


def test_both_recurrences_are_trained():
    parts = agent()
    update(parts, batch())
    assert all(network.history.lstm.weight_hh_l0.grad.any() for network in parts[:2])


def test_q_depends_on_the_first_observation_and_on_no_other_candidate_action():
    observations, previous, candidates = (
        torch.randn(5, 1, n, requires_grad=True) for n in (3, 2, 2)
    )
    rdpg.Critic(SPACES, SMALL)(observations, previous, candidates)[3].backward()
    assert observations.grad.flatten(1).any(dim=1).tolist() == [1, 1, 1, 1, 0]
    assert candidates.grad.flatten(1).any(dim=1).tolist() == [0, 0, 0, 1, 0]


def test_targets_unroll_from_the_first_observation_without_gradients():
    actor, critic, *_ = agent()
    observations, actions, rewards, _, _ = batch()
    y = rdpg.q_targets(actor, critic, observations, actions, rewards, torch.full((5, 2), 0.5))
    assert not y.requires_grad
    for t in range(5):
        history = observations[: t + 2], actions[: t + 2]
        value = critic(*history, actor(*history)[0].tanh())[-1]
        assert y[t].tolist() == pytest.approx((rewards[t] + 0.5 * value).tolist(), abs=1e-6)


def test_lambda_returns_weigh_the_n_step_returns_and_stop_at_the_padding():
    rewards, values = torch.tensor([1.0, 2, 4, 99]), torch.tensor([10.0, 20, 40, 99])
    mask, discounts = torch.tensor([True, True, True, False]), torch.full([4], 0.5)
    found = rdpg.lambda_returns(rewards + 0.5 * values, rewards, discounts, mask, 0.25)
    one, two, three = 1 + 5, 1 + 1 + 5, 1 + 1 + 1 + 5  # the first step's n-step returns
    first = 0.75 * one + 0.75 * 0.25 * two + 0.25**2 * three
    assert found[:3].tolist() == pytest.approx([first, 0.75 * 12 + 0.25 * 14, 24])


@pytest.mark.parametrize(("step", "differs"), [(1_000, False), (9_000, True)])
def test_the_critic_learns_the_lambda_returns_as_the_noise_falls(step, differs):
    parts, sequences = agent(), batch()
    losses = [update(copy.deepcopy(parts), sequences, "--td-lambda", x, step=step) for x in "01"]
    assert (losses[0]["critic_loss"] != pytest.approx(losses[1]["critic_loss"])) == differs


@pytest.mark.parametrize(
    ("explained", "step", "left"),
    [(1, 0, 0.8), (0.9, 7_500, 0.9), (0.75, 20_000, 0.95), (1, 20_000, 1)],
)
def test_the_critics_matrices_decay_while_data_are_few_or_noisy(explained, step, left):
    critic = rdpg.Critic(SPACES, SMALL)
    critic.history.embed.requires_grad_(False)
    before = copy.deepcopy(critic.state_dict())
    rdpg.decay_weights(critic, 0.2, explained, step)
    for name, weight in critic.named_parameters():
        decays = weight.ndim == 2 and "embed" not in name
        assert torch.allclose(weight, before[name] * (left if decays else 1)), name


def test_the_actor_and_the_targets_move_only_in_their_turn():
    for step, moved in (3, [0, 1, 0, 0]), (6, [1, 1, 1, 1]):
        before = copy.deepcopy(parts := agent())
        update(parts, batch(), "--train-every", "3", "--actor-every", "2", step=step)
        pairs = zip(before[:4], parts, strict=False)
        assert [not same(old.state_dict(), new.state_dict()) for old, new in pairs] == moved


def test_a_masked_mean_counts_only_what_the_mask_keeps():
    values, mask = torch.tensor([[1.0, 3], [8, 1e6]]), torch.tensor([[True, True], [True, False]])
    assert rdpg.masked_mean(values, mask).item() == 4


class ConstantActor(torch.nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = torch.nn.Parameter(torch.tensor(output))

    def forward(self, observations, previous_actions, state=None):
        return self.output.expand_as(previous_actions), None


class LinearCritic(torch.nn.Module):
    """Q is a slope times the action, plus a constant."""

    def __init__(self, slope, constant):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.tensor([slope, constant]))

    def forward(self, observations, previous_actions, actions):
        return self.weights[0] * actions.squeeze(-1) + self.weights[1]


def test_a_soft_update_moves_only_the_target_and_by_tau():
    online, target = LinearCritic(8.0, -4.0), LinearCritic(4.0, 4.0)
    rdpg.soft_update(target, online, 0.25)
    assert [target.weights.tolist(), online.weights.tolist()] == [[5, 2], [8, -4]]


def after_a_small_update(actor_output=0.0):
    """Actions 1 and -1 pay 1 and -0.5, and the episode ends. Then comes a step of padding."""
    networks = [ConstantActor(actor_output), LinearCritic(0.0, 0.0)]
    optimizers = [torch.optim.SGD(network.parameters(), 1) for network in networks]
    parts = [*networks, ConstantActor(0.0), LinearCritic(0.0, 4.0), *optimizers]
    actions = torch.tensor([0.0, 1, -1, 9]).reshape(4, 1, 1)
    rewards = torch.tensor([[1.0], [-0.5], [9]])
    terminal, mask = torch.tensor([[[0], [1], [0]], [[1], [1], [0]]]).bool()
    flags = (
        "--gamma 0.5 --no-normalize --reward-scale 1 --critic-lr 1 --actor-lr 1 --target-tau 0.25"
        " --huber-threshold 1 --td-lambda 0"
    )
    update(parts, Sequences(torch.zeros(4, 1, 1), actions, rewards, terminal, mask), *flags.split())
    return rdpg.Agent(*parts)


def test_the_critic_steps_down_the_huber_loss_of_the_actions_taken():
    assert after_a_small_update().critic.weights.tolist() == pytest.approx([0.75, 0.25])


def test_the_actor_steps_up_the_new_critic_through_tanh_and_back_from_saturation():
    outputs = [after_a_small_update(start).actor.output.item() for start in (0.0, 1.0, 21.5)]
    assert outputs == pytest.approx([0.75, 1.315, 21.1], abs=1e-3)


def test_both_targets_move_after_both_steps():
    new = after_a_small_update()
    moved = [new.target_actor.output.item(), *new.target_critic.weights.tolist()]
    assert moved == pytest.approx([0.1875, 0.1875, 3.0625])


@pytest.mark.parametrize(("truncate", "target"), [(True, 6), (False, 1)])
def test_a_time_limit_is_not_a_death(monkeypatch, truncate, target):
    seen, real = [], rdpg.q_targets

    def with_value_ten(actor, _, observations, *rest):
        y = real(actor, lambda *_: 10.0 * (observations[..., 0] == 3), observations, *rest)
        seen.extend(y[observations[1:, :, 0] == 3].tolist())
        return y

    monkeypatch.setattr(rdpg, "q_targets", with_value_ten)
    args = rdpg.parse_args(tiny("rdpg", "--gamma", 0.5, "--reward-scale", 1, "--no-normalize"))
    rdpg.train(args, lambda: Counter(truncate=truncate))
    assert set(seen) == {target}


def test_garbage_in_the_padding_and_in_the_contexts_rewards_changes_nothing():
    clean, parts = batch(), agent()
    dirty, twins = copy.deepcopy(clean), copy.deepcopy(parts)
    dirty.observations[4:, 1] = dirty.previous_actions[4:, 1] = dirty.rewards[3:, 1] = 1e3
    dirty.rewards[0, 1] = 1e3
    assert update(parts, clean) == update(twins, dirty)
    assert all(same(a.state_dict(), b.state_dict()) for a, b in zip(parts[:4], twins, strict=False))


def test_the_critic_steps_first_and_each_step_moves_only_its_own_network():
    parts, sequences = agent(), batch()
    actor, critic, *_ = copy.deepcopy(parts)
    observations, actions, rewards, _, mask = sequences
    seen, previous = observations[:-1], actions[:-1]

    def stepped(network, loss):
        gradients = torch.autograd.grad(loss, list(network.parameters()))
        for weight, gradient in zip(network.parameters(), gradients, strict=True):
            weight.data -= 0.5 * gradient
        return gradients

    y = rdpg.q_targets(actor, critic, observations, actions, 10 * rewards, torch.tensor(0.9))
    q = critic(seen, previous, actions[1:])
    expected = stepped(critic, torch.nn.functional.huber_loss(q[mask], y[mask], delta=1000))
    expected += stepped(
        actor, -critic(seen, previous, actor(seen, previous)[0].tanh())[mask].mean()
    )

    update(
        parts,
        sequences,
        *"--gamma 0.9 --no-normalize --reward-scale 10 --critic-lr 0.5 --actor-lr 0.5".split(),
        "--td-lambda=0",
    )
    found = [weight.grad for weight in [*parts[1].parameters(), *parts[0].parameters()]]
    right = [torch.allclose(a, b, atol=1e-6) for a, b in zip(found, expected, strict=True)]
    assert all(right[: len(list(critic.parameters()))]), "the critic's gradients"
    assert all(right), "the actor's gradients"


def test_targets_follow_softly():
    parts = agent()
    before = copy.deepcopy(parts)
    update(parts, batch(), "--target-tau", "0.25")
    for i in (0, 1):
        new, target, old = (
            network.head[-1].bias for network in (parts[i], parts[i + 2], before[i])
        )
        assert not torch.equal(new, old)
        assert torch.allclose(target, 0.75 * old + 0.25 * new)


def test_plus_and_minus_one_are_the_bounds():
    spaces = SPACES._replace(low=[0, -5], high=[1, 20])
    actions = np.float32([[-1, -1], [1, 1], [0, 0], [-3, 3]])
    assert spaces.env_actions(actions).tolist() == [[0, -5], [1, 20], [0.5, 7.5], [0, 20]]


def test_noise_is_correlated_and_pulled_back_to_zero():
    rng, walk = np.random.default_rng(0), [np.zeros(4000)]
    for _ in range(40):
        walk.append(rdpg.ornstein_uhlenbeck(walk[-1], 0.15, 0.2, rng))
    assert np.corrcoef(walk[-1], walk[-2])[0, 1] == pytest.approx(0.85, abs=0.02)
    assert walk[-1].std() == pytest.approx(0.2 / (1 - 0.85**2) ** 0.5, rel=0.05)


def test_pink_noise_has_unit_variance_and_power_that_falls_as_one_over_the_frequency():
    rng, walks, sums = np.random.default_rng(0), np.zeros((4, 200)), []
    for _ in range(1500):
        walks = rdpg.pink_noise(walks, 0.7, rng)
        sums.append(walks.sum(axis=0))
    noise = np.array(sums[-1024:])
    power = np.square(abs(np.fft.rfft(noise, axis=0))).mean(axis=1)
    slope = np.log(power[128] / power[4]) / np.log(128 / 4)  # white is 0, and a random walk -2
    assert noise.var() == pytest.approx(1, abs=0.05) and slope == pytest.approx(-1, abs=0.15)


@pytest.mark.parametrize(
    ("flags", "actions", "drifts"), [("", 1, True), ("", 6, False), ("--no-pink-noise", 1, False)]
)
def test_the_warm_up_ignores_the_actor_and_drifts_only_with_one_action(flags, actions, drifts):
    args, rng = rdpg.parse_args(flags.split()), np.random.default_rng(0)
    mu, walks, taken = np.ones((1, actions)), np.zeros((4 if args.pink_noise else 1, actions)), []
    for _ in range(5000):
        action, walks = rdpg.explore(mu, walks, 1.0, True, args, rng)
        taken.append(action[0, 0])
    correlation = np.corrcoef(taken[1:], taken[:-1])[0, 1]
    assert abs(np.mean(taken)) < 0.2 and np.std(taken) > 0.5
    assert correlation > 0.5 if drifts else abs(correlation) < 0.05


def test_noise_fades_after_the_warm_up():
    assert [rdpg.noise_scale_at(step, 10, 100, 0.2) for step in (0, 60, 999)] == [1, 0.5, 0.2]


def test_the_actor_waits_for_the_critic_and_then_follows_it_warily():
    flags = "--critic-lr 8 --actor-lr 6000 --warmup 10 --train-every 2 --no-anneal-lr"
    args = rdpg.parse_args(f"{flags} --critic-warmup 20".split())
    found = [rdpg.learning_rates_at(step, args) for step in (11, 29, 31, 33, 10**5)]
    assert found == [pytest.approx(x) for x in [(8, 0), (8, 0), (8, 2), (8, 4), (8, 6000)]]


def test_noise_and_memory_restart_with_each_episode(monkeypatch):
    monkeypatch.setattr(rdpg, "ornstein_uhlenbeck", lambda noise, *_: noise + 0.1)
    env, flags = (
        Counter(),
        "--no-pink-noise --warmup 0 --train-every 999 --noise-floor 1 --total-steps 6",
    )
    rdpg.train(rdpg.parse_args(tiny("rdpg", *flags.split(), "--no-normalize")), lambda: env)
    assert np.array_equal(env.received[:3], env.received[3:])
    assert not np.array_equal(env.received[0], env.received[1])


def test_a_resumed_run_refills_its_memory_before_it_learns():
    first = train("rdpg", "run", "--warmup", 64)
    Path("run/replay.pt").unlink()
    assert main("rdpg", "--resume", "--run-dir", "run", "--total-steps", 96 + 60) == 0
    assert same(first["model"], load("run")["model"])
    assert main("rdpg", "--resume", "--run-dir", "run", "--total-steps", 260) == 0
    assert learned(first, load("run"))


@pytest.mark.parametrize(
    ("memory", "lstms"), [("both", [1, 1]), ("actor", [1, 0]), ("none", [0, 0])]
)
def test_memory_chooses_the_recurrent_networks(memory, lstms):
    saved = train("rdpg", "run", "--memory", memory, "--trajectory-length", 0)
    assert ["history.lstm.weight_hh_l0" in saved[name] for name in ("model", "critic")] == lstms


@pytest.mark.parametrize(
    ("env_id", "positions"),
    [
        ("Pendulum-v1", 2),
        ("MountainCarContinuous-v0", 1),
        ("InvertedPendulum-v5", 2),
        ("InvertedDoublePendulum-v5", 6),
        ("Hopper-v5", 5),
        ("Walker2d-v5", 8),
        ("HalfCheetah-v5", 8),
    ],
)
def test_hide_velocity_removes_the_velocities_and_nothing_else(env_id, positions):
    if env_id.endswith("v5"):
        pytest.importorskip("mujoco")
    envs = rdpg.build_envs(rdpg.parse_args(["--env", env_id, "--hide-velocity"]))
    envs.reset(0)
    seen = envs.step(np.float32([np.full(envs.spaces.actions, 0.1)])).observation[0]
    env = envs.envs[0].env.unwrapped
    velocities = env.data.qvel if env_id.endswith("v5") else env.state[1:]
    assert len(seen) == positions == gym.spaces.flatdim(env.observation_space) - len(velocities)
    assert not np.isin(np.float32(velocities), seen).any()


@pytest.mark.parametrize(("memory", "low", "high"), [("both", 0.9, 1), ("none", -0.3, 0.3)])
def test_the_real_loop_learns_the_cue_only_with_a_memory(capsys, memory, low, high):
    env = ["--env", "tools.cue_task:Cue-v0", "--env-kwargs", '{"delay": 3}']
    flags = "--warmup 300 --total-steps 1200 --run-dir run --eval-every 0".split()
    assert main("rdpg", *env, "--memory", memory, *flags) == 0
    assert (
        low <= scores("rdpg", "run/latest.pt", capsys, *env, "--eval-episodes", 100)["mean"] <= high
    )
