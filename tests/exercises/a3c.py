"""What the two A3C exercises have in common."""

import torch

REWARDS = [[1.0, -2], [0.5, 3], [2, 1.5], [-1, 4]]  # T is 4, and N 2
MASKS = [[True, False], [True, True], [False, True], [True, True]]
CUT_VALUES = [[0.0, 0], [0, 0], [6, 0], [0, 0]]
VALUES = [[0.5, 1.0], [-1, 2], [3, 0.2], [1.5, -0.7]]


def played():
    """The fields that both kinds of Rollout have."""
    fields = {"rewards": REWARDS, "masks": MASKS, "cut_values": CUT_VALUES}
    fields |= {"values": VALUES, "last_value": [10.0, -4]}
    return {name: torch.tensor(value) for name, value in fields.items()}


def rollout_of(ask, **policy):
    """The fields that the loss has no use for are None."""
    return ask.script.Rollout(**dict.fromkeys(ask.script.Rollout._fields) | played() | policy)


def check_terms(ask, rollout, policy, more_flags="", **more):
    """Each term alone, as the change in the loss when its coefficient is turned on."""

    def loss_with(critic, entropy):
        flags = f"--gamma 0.7 --gae-lambda 0.6 --critic-loss-coefficient {critic}"
        args = ask.settings(f"{flags} --entropy-loss-coefficient {entropy} {more_flags}")
        return ask("a3c_loss", rollout=rollout, args=args, **more)[0]

    actor = loss_with(0, 0)
    for name, weights in ("actor's", None), ("critic's", (0.3, 0)), ("entropy's", (0, 0.9)):
        term = loss_with(*weights) - actor if weights else actor
        ask.check(f"the {name} term of the loss", term)
        for field in "values", *policy:
            gradient = ask.gradient(term, getattr(rollout, field))
            ask.check(f"the gradient of the {name} term by the {field}", gradient)
    ask.check("the whole loss", loss_with(1.3, 0.4))


def test_update__hands_over_a_fresh_and_clipped_gradient(ask):
    local, steps = torch.nn.ParameterList([torch.tensor([1.0]), torch.tensor([2.0])]), []

    class Optimizer:
        def step(self, gradients, lr):
            steps.append(([float("nan") if g is None else g.item() for g in gradients], lr))

    for case, slopes in ("small", (0.6, -0.8)), ("next", (0.3, 1.2)), ("large", (30, -4)):
        loss = (slopes[0] * local[0] + slopes[1] * local[1]).sum()
        ask("update", local=local, optimizer=Optimizer(), loss=loss, lr=0.03, max_norm=2.5)
        ask.check("the number of the optimiser's steps", len(steps), 1)
        gradients, lr = steps.pop()
        ask.check(f"the {case} gradient, {slopes}, as the optimiser got it", gradients)
        ask.check("the learning rate that the optimiser got", lr, 0.03)
        ask.check("the local weights, which must not move", list(local), [[1], [2]])


def test_returns_and_advantages__bootstrap_and_stop_at_an_episodes_end(ask):
    for gamma, gae_lambda in (0.7, 0.6), (0.4, 0.25):
        returns, advantages = ask(
            "returns_and_advantages", **played(), gamma=gamma, gae_lambda=gae_lambda
        )
        ask.check(f"the returns, at gamma {gamma}", returns)
        ask.check(f"the advantages, at gamma {gamma}", advantages)


def test_returns_and_advantages__take_an_end_at_the_last_step(ask):
    returns, advantages = ask(
        "returns_and_advantages",
        rewards=torch.tensor([[1.0, 2, 3]]),
        masks=torch.tensor([[False, False, True]]),
        cut_values=torch.tensor([[-5.0, 0, 0]]),
        values=torch.tensor([[0.5, 4, -1]]),
        last_value=torch.tensor([7.0, 8, 9]),
        gamma=0.7,
        gae_lambda=0.6,
    )
    ask.check("the returns", returns)
    ask.check("the advantages", advantages)
