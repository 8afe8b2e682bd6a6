"""RDPG's exercise."""

import numpy as np
import torch

OBSERVATIONS = [[0.5, -1.0], [1.2, 0.3], [-0.4, 0.8], [0.9, 2]]  # T is 3, and B 2
PREVIOUS_ACTIONS = [[0.0, 0.4], [0.7, -0.6], [-0.9, 0.2], [0.3, 1]]
REWARDS = [[1.0, -0.2], [0.3, 4], [-2, 9]]


class SummingActor(torch.nn.Module):
    """Its memory is the sum of the observations and actions so far."""

    def __init__(self, *weights):
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor(weights))

    def forward(self, observations, previous_actions, state=None):
        return self.w[0] * (observations + 0.5 * previous_actions).cumsum(0) + self.w[1], None


class SummingCritic(SummingActor):
    def forward(self, observations, previous_actions, actions):
        history = (observations - 0.3 * previous_actions).cumsum(0)
        return ((self.w[0] + history) * actions + self.w[1] * history + self.w[2]).squeeze(-1)


def after_updates(ask, penalty=0.0, times=1, step=1500):
    """How far each network moved under SGD. The second window ends after two steps."""
    online = SummingActor(1.1, 0.6), SummingCritic(0.4, -0.7, 0.2)
    networks = *online, SummingActor(-0.5, 0.9), SummingCritic(1.3, 0.6, -0.8)
    agent = ask.script.Agent(*networks, *(torch.optim.SGD(n.parameters(), 1) for n in online))
    batch = ask.script.Sequences(
        observations=torch.tensor(OBSERVATIONS)[..., None],
        previous_actions=torch.tensor(PREVIOUS_ACTIONS)[..., None],
        rewards=torch.tensor(REWARDS),
        terminal=torch.tensor([[False, False], [False, True], [False, False]]),
        mask=torch.tensor([[True, False], [True, True], [True, False]]),
    )
    flags = "--gamma 0.7 --no-normalize --reward-scale 0.8 --critic-lr 0.5 --actor-lr 0.2 "
    flags += "--total-steps 15000 --huber-threshold 1.2 --td-lambda 0.8 --noise-decay-over 1000"
    args = ask.settings(f"{flags} --target-tau 0.3 --action-penalty {penalty}")
    before = [network.w.detach().clone() for network in networks]
    for _ in range(times):
        logged = ask("update", agent=agent, batch=batch, args=args, step=step)
    if times == 1:
        ask.check("the critic's loss", logged["critic_loss"])
    moves = [network.w - old for network, old in zip(networks, before, strict=True)]
    return ask.script.Agent(*moves, None, None)


def test_masked_mean__counts_only_what_the_mask_keeps(ask):
    values = torch.tensor([[1.0, 3, 0], [-8, 1e3, 6]], requires_grad=True)
    mask = torch.tensor([[True, True, True], [True, False, False]])
    mean = ask("masked_mean", values=values, mask=mask)
    ask.check("the mean", mean)
    ask.check("its gradient by the values", ask.gradient(mean, values))


def test_ornstein_uhlenbeck__pulls_back_towards_zero(ask):
    for theta in 0.3, 0.9:
        noise, rng = np.array([[2.0, -5]]), np.random.default_rng(0)
        following = ask("ornstein_uhlenbeck", noise=noise, theta=theta, sigma=0.0, rng=rng)
        ask.check(f"the next noise, at theta {theta}", following)


def test_ornstein_uhlenbeck__adds_a_normal_draw_to_each_entry(ask):
    noise, rng = np.zeros((200, 200)), np.random.default_rng(0)
    kicks = ask("ornstein_uhlenbeck", noise=noise, theta=0.3, sigma=0.6, rng=rng)
    ask.check("the shape of the next noise", kicks.shape)
    ask.check("its mean", kicks.mean(), 0, within=0.02)
    spread = [kicks.std(axis=axis).mean() for axis in (0, 1)]
    ask.check("its standard deviation down the columns, and along the rows", spread, within=0.02)
    ask.check("the share beyond two standard deviations", np.mean(abs(kicks) > 1.2), within=0.007)


def test_ornstein_uhlenbeck__draws_from_rng(ask):
    inputs, rng = {"noise": np.zeros(3), "theta": 0.3, "sigma": 0.6}, np.random.default_rng(1)
    first, second = (ask("ornstein_uhlenbeck", **inputs, rng=rng) for _ in range(2))
    again = ask("ornstein_uhlenbeck", **inputs, rng=np.random.default_rng(1))
    ask.check("whether one seed of `rng` gives the same noise twice", all(first == again), True)
    ask.check("whether a second call gives other noise", any(first != second), True)


def test_q_targets__unroll_from_the_first_observation(ask):
    y = ask(
        "q_targets",
        target_actor=SummingActor(-0.5, 0.9),
        target_critic=SummingCritic(1.3, 0.6, -0.8),
        observations=torch.tensor(OBSERVATIONS)[..., None],
        previous_actions=torch.tensor(PREVIOUS_ACTIONS)[..., None],
        rewards=torch.tensor(REWARDS),
        discounts=torch.tensor([[0.7, 0.6], [0.5, 0], [0.4, 0.3]]),
    )
    ask.check("the targets", y)
    ask.check("whether they carry a gradient", y.requires_grad, False)


def test_update__steps_the_critic_then_the_actor_then_the_targets(ask):
    moves = after_updates(ask)
    ask.check("the critic's step", moves.critic)
    ask.check("the actor's step, with no penalty", moves.actor)
    ask.check("the target critic's move", moves.target_critic)
    ask.check("the target actor's move", moves.target_actor)


def test_update__penalises_saturation(ask):
    share = after_updates(ask, penalty=0.9).actor - after_updates(ask).actor
    ask.check("the penalty's part of the actor's step", share)


def test_update__moves_only_the_critic_when_the_actor_is_not_due(ask):
    moves = after_updates(ask, step=1503)
    ask.check("the critic's step", moves.critic)
    ask.check("the moves of the actor and the targets", torch.cat([moves.actor, *moves[2:4]]))


def test_update__starts_from_fresh_gradients(ask):
    moves = after_updates(ask, times=2)
    ask.check("the critic's move in two updates", moves.critic)
    ask.check("the actor's move in two updates", moves.actor)
