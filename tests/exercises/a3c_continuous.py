"""Continuous A3C's exercise."""

import torch
from a3c import check_terms, rollout_of


def test_gaussian_entropy__of_each_entry(ask):
    variance = torch.tensor([[0.5, 4, 0.01], [2, 1e-5, 30]], requires_grad=True)
    entropy = ask("gaussian_entropy", variance=variance)
    ask.check("the entropies", entropy)
    ask.check("their gradient by the variance", ask.gradient(entropy.sum(), variance))


def test_gaussian_log_density__of_each_entry(ask):
    action = torch.tensor([[0.3, 2.0, -1.5], [0, 1, 4]])
    mean = torch.tensor([[-1.0, 0.5, -1], [0.2, 3, 1]], requires_grad=True)
    variance = torch.tensor([[4.0, 0.3, 0.01], [2, 0.5, 9]], requires_grad=True)
    found = ask("gaussian_log_density", action=action, mean=mean, variance=variance)
    ask.check("the log densities", found)
    ask.check("their gradient by the mean", ask.gradient(found.sum(), mean))
    ask.check("their gradient by the variance", ask.gradient(found.sum(), variance))


def test_gaussian_log_density__far_out(ask):
    action, mean, variance = torch.tensor([[40.0], [0], [0.01]])
    found = ask("gaussian_log_density", action=action, mean=mean, variance=variance)
    ask.check("the log density", found)


def test_a3c_loss__term_by_term(ask):
    numbers = torch.tensor([0.2, 1, -1, 2, 0, 0.5, -0.4, 1.5]).repeat(3).reshape(4, 2, 3)
    means, variances = numbers.clone().requires_grad_(), (numbers.flip(0) + 1.4).requires_grad_()
    policy = {"means": means, "variances": variances, "actions": 1.5 * numbers.flip(2)}
    rollout = rollout_of(ask, **policy)
    rollout.values.requires_grad_()
    check_terms(ask, rollout, ["means", "variances"])
