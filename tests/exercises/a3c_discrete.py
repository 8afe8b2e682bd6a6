"""Discrete A3C's exercise."""

import torch
from a3c import MASKS, REWARDS, check_terms, rollout_of


def test_discounted_sums__run_backwards_within_each_episode(ask):
    for discount in 0.7, 0.4:
        terms, masks = torch.tensor(REWARDS), torch.tensor(MASKS)
        sums = ask("discounted_sums", terms=terms, masks=masks, discount=discount)
        ask.check(f"the sums, at a discount of {discount}", sums)


def test_a3c_loss__term_by_term(ask):
    logits = torch.tensor([0.2, 1, -1, 2, 0, 0.5, 0, 1.5]).repeat(3).reshape(4, 2, 3)
    actions = torch.tensor([[1, 2], [0, 2], [2, 1], [0, 0]])
    rollout = rollout_of(ask, logits=logits.requires_grad_(), actions=actions)
    rollout.values.requires_grad_()
    check_terms(ask, rollout, ["logits"], "--entropy-halved-at 50", step=75)


def test_a3c_loss__stays_finite_when_an_action_is_ruled_out(ask):
    logits = torch.tensor([1.0, -1e9, 0]).repeat(4, 2, 1)
    rollout = rollout_of(ask, logits=logits, actions=torch.zeros(4, 2).long())
    ask.check("the loss", ask("a3c_loss", rollout=rollout, args=ask.settings("--gamma 0.7"))[0])
