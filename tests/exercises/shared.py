"""What several exercises ask for. A test's name starts with its function's, and then has `__`."""

import numpy as np
import torch


def test_sample_action__follows_each_rows_softmax(ask):
    logits = torch.tensor([[0.7, 1.4, 2.7], [-1.0, -2.6, -1.5]]).repeat(20_000, 1)
    actions = ask("sample_action", logits=logits.requires_grad_(), rng=np.random.default_rng(0))
    is_whole = isinstance(actions, np.ndarray) and actions.dtype.kind == "i"
    ask.check("whether it is a NumPy array of integers", is_whole, True)
    ask.check("the shape of the actions", actions.shape)
    shares = [[np.mean(actions[row::2] == action) for action in range(3)] for row in range(2)]
    ask.check("the share of each action, in even rows and in odd ones", shares, within=0.015)


def test_sample_action__takes_large_logits(ask):
    logits = torch.tensor([[900.0, 1000], [-1000, -1100], [0, 200]])
    ask.check("the actions", ask("sample_action", logits=logits, rng=np.random.default_rng(0)))


def test_sample_action__draws_from_rng(ask):
    rng, logits = np.random.default_rng(1), torch.zeros(50, 3)
    first, second = (ask("sample_action", logits=logits, rng=rng) for _ in range(2))
    again = ask("sample_action", logits=logits, rng=np.random.default_rng(1))
    ask.check("whether one seed of `rng` gives the same actions twice", all(first == again), True)
    ask.check("whether a second call gives other actions", any(first != second), True)


def test_soft_update__moves_every_weight_of_the_target_alone(ask):
    for tau in 0.3, 0.85:
        target = torch.nn.ParameterList([torch.tensor([4.0, -1]), torch.tensor([2.0, 0.5])])
        source = torch.nn.ParameterList([torch.tensor([7.0, 3]), torch.tensor([-5.0, 1.5])])
        ask("soft_update", target=target, source=source, tau=tau)
        ask.check("the source's weights, which must not move", list(source), [[7, 3], [-5, 1.5]])
        ask.check(f"the target's weights, at tau {tau}", list(target))
