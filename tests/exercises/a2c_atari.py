"""A2C's exercise."""

import torch

REWARDS = [[1.0, -2], [0.5, 3], [2, 1.5]]  # T is 3, and N 2
MASKS = [[True, False], [False, True], [True, True]]
CUT_VALUES = [[0.0, 0], [6, 0], [0, 0]]
LOGITS = [
    [[0.2, 1.0, -1, 0], [2, 0, 0.5, 1]],
    [[0, 0, 1.5, -2], [1, -1, 0, 3]],
    [[0.7, 0, 0, 0], [0, 2, 1, 0]],
]
VALUES = [[0.5, 1.0], [-1, 2], [3, 0.2]]
ACTIONS = [[1, 3], [0, 2], [2, 1]]


def after_updates(ask, actor=0.0, critic=0.0, entropy=0.0, max_norm=99.0, step=0, times=1):
    """The weights are the logits and the values themselves, under SGD at a rate of 0.6."""
    flags = f"--gamma 0.7 --actor-loss-coefficient {actor} --critic-loss-coefficient {critic} "
    flags += (
        f"--entropy-loss-coefficient {entropy} --entropy-halved-at 50 --max-grad-norm {max_norm}"
    )
    network = torch.nn.ParameterList([torch.tensor(LOGITS), torch.tensor(VALUES)])
    agent = ask.script.Agent(network, torch.optim.SGD(network.parameters(), 0.6))
    rest = map(torch.tensor, [ACTIONS, REWARDS, MASKS, CUT_VALUES, [10.0, -4]])
    rollout = ask.script.Rollout(None, None, *rest, observations=None)
    for _ in range(times):
        rollout = rollout._replace(logits=network[0].clone(), values=network[1].clone())
        ask("update", agent=agent, rollout=rollout, args=ask.settings(flags), step=step)
    return network[0] - torch.tensor(LOGITS), network[1] - torch.tensor(VALUES)


def test_n_step_returns__bootstrap_and_stop_at_an_episodes_end(ask):
    for gamma in 0.7, 0.4:
        returns = ask(
            "n_step_returns",
            rewards=torch.tensor(REWARDS),
            masks=torch.tensor(MASKS),
            cut_values=torch.tensor(CUT_VALUES),
            last_value=torch.tensor([10.0, -4]),
            gamma=gamma,
        )
        ask.check(f"the returns, at gamma {gamma}", returns)


def test_n_step_returns__take_a_truncation_at_the_last_step(ask):
    returns = ask(
        "n_step_returns",
        rewards=torch.tensor([[1.0, 2, 3]]),
        masks=torch.tensor([[False, False, True]]),
        cut_values=torch.tensor([[-5.0, 0, 0]]),
        last_value=torch.tensor([7.0, 8, 9]),
        gamma=0.7,
    )
    ask.check("the returns", returns)


def test_loss_terms__and_what_each_moves(ask):
    logits, values = torch.tensor(LOGITS).requires_grad_(), torch.tensor(VALUES).requires_grad_()
    actions, returns = torch.tensor(ACTIONS), torch.tensor(REWARDS)
    terms = ask("loss_terms", logits=logits, values=values, actions=actions, returns=returns)
    for name, term in zip(["actor's loss", "critic's loss", "entropy"], terms, strict=True):
        ask.check(f"the {name}", term)
        ask.check(f"the gradient of the {name} by the values", ask.gradient(term, values))
        ask.check(f"the gradient of the {name} by the logits", ask.gradient(term, logits))


def test_loss_terms__stay_finite_when_an_action_is_ruled_out(ask):
    logits, zeros = torch.tensor([[[1.0, -1e9, 0]]]), torch.zeros(1, 1)
    terms = ask("loss_terms", logits=logits, values=zeros, actions=zeros.long(), returns=zeros + 2)
    ask.check("the three terms", terms)


def test_update__weighs_each_term(ask):
    ask.check("the values' step, under the critic's loss alone", after_updates(ask, critic=0.3)[1])
    ask.check("the logits' step, under the actor's loss alone", after_updates(ask, actor=1.7)[0])
    ask.check("the logits' step, under the entropy alone", after_updates(ask, entropy=0.9)[0])
    later, _ = after_updates(ask, entropy=0.9, step=75)
    ask.check("the logits' step, under the entropy alone and later in the run", later)


def test_update__clips_the_norm_of_the_whole_gradient(ask):
    logits, values = after_updates(ask, 1.7, 0.3, 0.9, max_norm=0.8)
    ask.check("the values' step, with the gradient clipped", values)
    ask.check("the logits' step, with the gradient clipped", logits)


def test_update__starts_from_a_fresh_gradient(ask):
    ask.check("the values' move in two updates", after_updates(ask, critic=0.3, times=2)[1])
