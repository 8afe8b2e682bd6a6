"""What the two A3C scripts have in common runs through one test; then each one's own."""

import itertools
import math
import multiprocessing
import os

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import column, load, scores, tiny, train
from torch import tensor
from toy_envs import Counter, Toy

import a3c_continuous as continuous
import a3c_discrete as discrete
from common.evaluate import play_episodes
from common.normalize import RunningMoments
from common.shared_adam import Adams, SharedAdam
from common.spaces import Spaces

both = pytest.mark.parametrize("script", [discrete, continuous], ids=["discrete", "continuous"])


def series(*values):
    return tensor(values, dtype=torch.float32).unsqueeze(1)


def rollout_of(script, network, steps, **kwargs):
    """A rollout in a Counter, and that environment."""
    env = Counter("discrete" if script is discrete else "box", **kwargs)
    envs = script.build_envs(script.parse_args(["--num-envs", "1"]), lambda: env)
    if script is discrete:
        start = envs.reset(0), torch.zeros(1, 256), steps, np.random.default_rng(0)
    else:
        start = envs.reset(0), torch.zeros(2, 1, network.lstm.hidden_size), steps
    return script.collect_rollout(network, envs, *start)[0], env


def network_for(script, *flags, observation=(1,)):
    spaces = Spaces(list(observation), 3 if script is discrete else 2)
    task = ["--preset", "classic", "--env", "Pong" if spaces.atari else "mine"]
    args = script.parse_args([*task * (script is discrete), *flags])
    args.normalize = False
    return script.ActorCritic(spaces, args)


def learning(script, args, shared, make_env=None):
    """One worker's loop on `shared`, in this process."""
    adam = SharedAdam(shared.parameters())
    agent = script.Agent(shared, adam if script is discrete else Adams([adam]))
    return script.learn(args, script.build_envs(args, make_env), agent, seed=0)


def test_actions_are_drawn_from_the_softmax():
    logits = (tensor([0.1, 0.2, 0.7]).log() + 3).repeat(20_000, 1).requires_grad_()
    actions = discrete.sample_action(logits, np.random.default_rng(0))
    shares = np.bincount(actions, minlength=3) / len(logits)
    assert shares.tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.015)


def test_discounted_sums_run_backwards_within_each_episode():
    terms = tensor([[1.0, 1], [2, 2], [4, 4], [8, 8]])
    masks = tensor([[True, True], [True, False], [True, True], [True, True]])
    assert discrete.discounted_sums(terms, masks, 0.5).T.tolist() == [[4, 6, 8, 8], [2, 2, 8, 8]]


@both
def test_returns_do_not_cross_an_episodes_end(script):
    zeros = torch.zeros(4, 1)
    found = script.returns_and_advantages(
        series(0, 0, 1, 1), series(1, 0, 1, 1).bool(), zeros, zeros, zeros[0], 0.99, 1.0
    )
    assert [x.flatten().tolist() for x in found] == [pytest.approx([0, 0, 1.99, 1])] * 2


@both
def test_gae_equals_its_definition(script):
    rewards, values, cuts = torch.randn(3, 8, 5)
    masks, last = torch.rand(8, 5) > 0.3, torch.randn(5)
    cuts = cuts * ~masks * (torch.rand(8, 5) > 0.5)
    returns, advantages = script.returns_and_advantages(
        rewards, masks, cuts, values, last, 0.9, 0.7
    )
    following = torch.where(masks, torch.cat([values[1:], last[None]]), cuts)
    for start, env in np.ndindex(8, 5):
        end = next((t for t in range(start, 8) if not masks[t, env]), 7)
        span = range(start, end + 1)
        deltas = [rewards[t, env] + 0.9 * following[t, env] - values[t, env] for t in span]
        gae = sum(0.63**k * delta for k, delta in enumerate(deltas))
        n_step = sum(0.9 ** (t - start) * rewards[t, env] for t in span)
        n_step += 0.9 ** len(span) * following[end, env]
        assert advantages[start, env].item() == pytest.approx(gae.item(), abs=1e-5)
        assert returns[start, env].item() == pytest.approx(n_step.item(), abs=1e-5)


@both
@pytest.mark.parametrize(("truncate", "target"), [(True, 6), (False, 1)])
def test_a_time_limit_is_not_a_death(script, truncate, target):
    network = network_for(script)
    network.critic.weight.data.zero_()
    network.critic.bias.data.fill_(10)
    r, _ = rollout_of(script, network, 4, truncate=truncate)
    returns, _ = script.returns_and_advantages(
        r.rewards, r.masks, r.cut_values, r.values.detach(), r.last_value, 0.5, 1.0
    )
    assert returns[2].item() == target


@both
def test_truncation_bootstraps_with_the_memory_from_before_the_reset(script):
    network = network_for(script)
    cut, _ = rollout_of(script, network, 6, truncate=True)
    uncut, _ = rollout_of(script, network, 6, length=99)
    assert cut.cut_values[2].item() == pytest.approx(uncut.values[3].item(), abs=1e-7)


@both
def test_memory_starts_afresh_with_each_episode(script):
    rollout, _ = rollout_of(script, network_for(script), 6)
    assert torch.equal(rollout.values[:3], rollout.values[3:])


@both
def test_gradients_flow_back_through_time(script):
    network, features = network_for(script), []
    network.encoder.register_forward_hook(lambda _, __, output: features.append(output))
    rollout, _ = rollout_of(script, network, 3)
    assert torch.autograd.grad(rollout.values[2], features[0])[0].any()


@both
def test_an_update_gives_the_shared_optimiser_a_fresh_and_clipped_gradient(script):
    local, given = torch.nn.Linear(2, 1, bias=False), []

    class Optimizer:
        def step(self, gradients, lr):
            given.append([*next(iter(gradients)).flatten().tolist(), lr])

    for slope in tensor([3.0, 4]), tensor([30.0, 40]), tensor([1.0, 0]):
        script.update(local, Optimizer(), local(slope).sum(), 0.1, 10)
    assert given == [pytest.approx(row) for row in ([3, 4, 0.1], [6, 8, 0.1], [1, 0, 0.1])]


def test_continuous_loss_is_summed_over_time_and_action_dimensions():
    ones, values = torch.ones(2, 3, 4), torch.ones(2, 3, requires_grad=True)  # T 2, N 3, A 4
    zeros = torch.zeros(2, 3)
    ended = zeros + 3, zeros.bool(), zeros, zeros[0]
    rollout = continuous.Rollout(ones, 0 * ones, ones, values, ones, *ended, None, None)
    flags = "--entropy-loss-coefficient 0.5 --critic-loss-coefficient 5"
    loss, _ = continuous.a3c_loss(rollout, continuous.parse_args(flags.split()))
    assert loss.item() == pytest.approx(2 * (2 * 4 * 1.4189 + 2.5 * 4 - 0.5 * 4 * 1.4189), 1e-4)
    loss.backward()
    assert values.grad.flatten().tolist() == pytest.approx([-10 / 3] * 6)


def test_discrete_loss_is_summed_over_time():
    logits, values = torch.zeros(2, 3, 2, requires_grad=True), torch.ones(2, 3, requires_grad=True)
    zeros = torch.zeros(2, 3)
    ended = zeros + 3, zeros.bool(), zeros, zeros[0]
    rollout = discrete.Rollout(logits, values, zeros.long(), *ended, *[None] * 4)
    loss, _ = discrete.a3c_loss(rollout, discrete.parse_args(["--preset", "classic"]))
    assert loss.item() == pytest.approx(2 * (2 * math.log(2) + 0.25 * 4 - 0.01 * math.log(2)))
    loss.backward()
    assert values.grad.flatten().tolist() == pytest.approx([-1 / 3] * 6)
    later, _ = discrete.a3c_loss(
        rollout, discrete.parse_args("--preset classic --entropy-halved-at 50".split()), 150
    )
    assert (later - loss).item() == pytest.approx(2 * 0.0075 * math.log(2), rel=1e-3)


@both
def test_a_worker_copies_the_shared_weights_before_each_rollout(script):
    classic = "--preset", "classic"
    args, shared = script.parse_args(classic), network_for(script, *classic)
    env = Counter("discrete" if script is discrete else "box")
    reports = learning(script, args, shared, lambda: env)
    first = next(reports).losses["entropy"]
    head = shared.actor if script is discrete else shared.variance
    head.bias.data[1:] = -50  # another worker narrows the policy
    assert next(reports).losses["entropy"] < first - 1


def watched_toy():
    if os.getpid() != int(os.environ["TRAINER"]):
        assert torch.get_num_threads() == 1, "many threads"
        assert type(multiprocessing.current_process()).__name__ == "SpawnProcess", "not spawned"
    return Toy()


@pytest.mark.spawn
def test_workers_are_spawned_with_one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("TRAINER", str(os.getpid()))
    folder = continuous.train(continuous.parse_args(tiny("a3c_continuous")), watched_toy)
    assert load(folder)["step"] == 96


@pytest.mark.parametrize(("flags", "masks"), [("", "111110"), ("--life-ends-return", "110110")])
def test_atari_rewards_are_clipped_and_lives_end_returns_on_request(scripted, flags, masks):
    args = discrete.parse_args(f"--preset classic --num-steps 6 {flags}".split())
    games, network = discrete.build_envs(args), network_for(discrete, observation=[1, 80, 80])
    start = games.reset(0), torch.zeros(1, 256), args.num_steps, np.random.default_rng(0)
    rollout, _, _, episodes = discrete.collect_rollout(network, games, *start)
    assert (rollout.rewards == 1).all() and episodes[0].score == 30
    assert rollout.masks.flatten().tolist() == [int(digit) for digit in masks]


@pytest.mark.parametrize(("flags", "value"), [("", 10), ("--life-ends-return", 0)])
def test_a_life_lost_at_the_time_limit_is_terminal_only_if_lives_end_returns(
    scripted, flags, value
):
    args = discrete.parse_args(
        f"--preset classic --num-steps 3 --max-episode-steps 3 {flags}".split()
    )
    games, network = discrete.build_envs(args), network_for(discrete, observation=[1, 80, 80])
    network.critic.weight.data.zero_()
    network.critic.bias.data.fill_(10)
    start = games.reset(0), torch.zeros(1, 256), args.num_steps, np.random.default_rng(0)
    rollout, *_ = discrete.collect_rollout(network, games, *start)
    assert rollout.cut_values.flatten().tolist() == [0, 0, value] and not rollout.masks[2]


def test_a_worker_learns_catch_from_pixels(catch):
    args = discrete.parse_args("--env Pong --preset fast --num-steps 2 --gamma 0.9".split())
    shared = network_for(discrete, "--preset", "fast", observation=[4, 42, 42])
    shared.normalizer.mean_frame.fill_(40)
    assert sum(r.steps for r in itertools.islice(learning(discrete, args, shared), 500)) == 16_000
    game = discrete.build_envs(args, training=False)
    played = play_episodes(discrete.Policy(shared, game.spaces, 0), game, 50, seed=0)
    assert np.mean([episode.score for episode in played]) >= 9


@both
def test_two_workers_learn_to_remember(script, capsys):
    env = ["--env", "toy_envs:Recall-v0"]
    kwargs = '{"continuous": true}' if script is continuous else "{}"
    flags = "--processes 2 --num-envs 16 --num-steps 6 --lr 2e-3 --total-steps 20000".split()
    flags += ["--anneal-lr"]  # at so high a rate the last weights may be caught in a brief relapse
    train(script.SCRIPT, "run", *(env := [*env, "--env-kwargs", kwargs]), *flags)
    played = scores(script.SCRIPT, "run/latest.pt", capsys, *env, "--eval-episodes", 100)
    assert played["mean"] > 0.85


def test_the_gaussians_entropy():
    entropy = continuous.gaussian_entropy(tensor([1.0, 4, 0.01]))
    assert entropy.tolist() == pytest.approx([1.4189, 2.1121, -0.8836], abs=1e-4)


def test_the_gaussians_log_density_even_far_out():
    action, mean, variance = tensor([0.3, 40.0]), tensor([-1.0, 0.0]), tensor([4.0, 0.01])
    reference = torch.distributions.Normal(mean, variance.sqrt())
    found = continuous.gaussian_log_density(action, mean, variance)
    assert found.tolist() == pytest.approx(reference.log_prob(action).tolist(), rel=1e-5)


def test_with_no_advantage_a_step_raises_the_variance():
    network = network_for(continuous)
    network.critic.weight.data.zero_()
    before, _ = rollout_of(continuous, network, 3)
    loss, _ = continuous.a3c_loss(
        before._replace(rewards=torch.zeros(3, 1)), continuous.parse_args([])
    )
    continuous.update(network, SharedAdam(network.parameters()), loss, 1e-3, 40)
    after, _ = rollout_of(continuous, network, 3)
    assert (after.variances > before.variances).all()


def test_the_bounds_loss_counts_only_what_lies_beyond_and_is_a_mean_over_environments():
    means = tensor([[[0.9, -3.0], [1.5, -1]], [[0, 2], [0, 0]]], requires_grad=True)  # T, N, A
    loss = continuous.bounds_loss(means)
    assert loss.item() == pytest.approx((4 + 0.25 + 1) / 2)
    loss.backward()
    assert means.grad.flatten().tolist() == [0, -2, 0.5, 0, 0, 1, 0, 0]


def test_training_pulls_back_only_the_means_of_bounded_actions():
    def half_bounded():
        env = Counter("box")
        env.action_space = Box(np.float32([-1, -np.inf]), np.float32([1, np.inf]))
        return env

    def first_gradient(penalty):
        args = continuous.parse_args(["--action-penalty", penalty, "--max-grad-norm", "1e9"])
        torch.manual_seed(0)
        shared = network_for(continuous)
        shared.mean.weight.data.zero_()
        shared.mean.bias.data.fill_(4)
        adam = SharedAdam(shared.parameters(), betas=(0.0, 0.0))  # its mean is the last gradient
        envs = continuous.build_envs(args, half_bounded)
        next(continuous.learn(args, envs, continuous.Agent(shared, Adams([adam])), seed=0))
        return dict(zip(dict(shared.named_parameters()), adam.means, strict=True))["mean.bias"]

    pull = first_gradient("0.5") - first_gradient("0")
    assert pull.tolist() == pytest.approx([0.5 * 10 * 2 * 3, 0], abs=1e-3)  # over ten steps


def test_the_variance_and_adam_start_as_the_flags_say():
    flags = "--variance-bias -2 --min-variance 0.5 --beta1 0.25 --optimizer-eps 3 --processes 1"
    args = continuous.parse_args(flags.split())
    shared, (adam,) = continuous.build_agent(args, continuous.build_envs(args), 0)
    _, variance, _, _ = shared(torch.zeros(1, 3), torch.zeros(2, 1, 64))
    assert variance.item() == pytest.approx(0.5 + math.log(1 + math.exp(-2)), abs=1e-3)
    before = shared.critic.bias.item()
    adam.step([torch.ones_like(weight) for weight in shared.parameters()], lr=1)
    assert adam.means[-1].item() == 0.75
    assert shared.critic.bias.item() - before == pytest.approx(-1 / (1 + 3))


def test_the_unclipped_sample_is_scored_and_a_bounded_copy_is_sent():
    network = network_for(continuous)
    network.variance.bias.data.fill_(25)
    rollout, env = rollout_of(continuous, network, 200)
    assert rollout.actions.std().item() == pytest.approx(5, rel=0.15)
    assert all(
        action.shape == (2,) and env.action_space.contains(action) for action in env.received
    )


@pytest.mark.parametrize("raw", [-100, 100])
def test_extreme_variance_outputs_stay_finite(raw):
    network = network_for(continuous, "--preset", "classic")
    network.variance.bias.data.fill_(raw)
    loss, _ = continuous.a3c_loss(rollout_of(continuous, network, 5)[0], continuous.parse_args([]))
    loss.backward()
    assert loss.isfinite() and all(weight.grad.isfinite().all() for weight in network.parameters())


@pytest.mark.parametrize(("flags", "reward"), [("--no-normalize", 3), ("--preset classic", 1)])
def test_only_the_classic_preset_clips_rewards(monkeypatch, flags, reward):
    seen, real = [], continuous.a3c_loss
    monkeypatch.setattr(continuous, "a3c_loss", lambda r, args: seen.append(r) or real(r, args))
    args = continuous.parse_args(flags.split())
    shared = continuous.ActorCritic(Spaces([3], 2), args)
    next(learning(continuous, args, shared, Toy))
    assert (seen[0].rewards == reward).all()


def test_running_moments_equal_those_of_all_the_data():
    moments, data = RunningMoments(3), torch.randn(90, 3).cumsum(dim=0) + 100
    for batch in data.split([1, 40, 49]):
        moments.update(batch)
    assert torch.allclose(moments.mean, data.mean(dim=0))
    assert torch.allclose(moments.variance, data.var(dim=0, correction=0), rtol=1e-3)


def test_normalisers_are_shared_saved_and_frozen_in_evaluation(trained):
    saved = load(trained("a3c_continuous"))["model"]
    assert saved["normalizer.count"] == 96 and saved["normalizer.returns.spread"] > 0
    policy = continuous.load_policy(trained("a3c_continuous") / "latest.pt")
    moments, first = policy.network.normalizer, policy.act([1, 0, 2])
    assert torch.equal(moments.mean, saved["normalizer.mean"]) and moments.count == 96
    moments.mean += 1
    policy.reset()
    assert policy.act([2, 1, 3]) == pytest.approx(first, abs=1e-6)


def test_the_episode_cap_counts_steps():
    args = continuous.parse_args(tiny("a3c_continuous", "--max-episode-steps", 6))
    reports = learning(continuous, args, network_for(continuous), lambda: Counter(length=99))
    episodes = {
        episode[:3] for report in itertools.islice(reports, 10) for episode in report.episodes
    }
    assert episodes == {(6, 6, True)}


def test_staggered_starts_are_not_scored(trained):
    monitor = trained("a3c_continuous") / "monitor.csv"
    assert set(column(monitor, "l")) == {10}
    assert column(monitor, "step")[:2] == [24, 32]  # at steps 10 and 15 of the two environments
