"""A user's network may have Dropout or BatchNorm, which train in one mode and play in another."""

import importlib

import numpy as np
import pytest
import torch
from helpers import SCRIPTS, main, scores, tiny, toy
from torch import nn

MODES = set()


class Noisy(nn.Module):
    """Takes a ReLU's place, and notes its mode and whether it is being learned through."""

    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(1), nn.Dropout(0.5)

    def forward(self, x):
        MODES.add((self.training, torch.is_grad_enabled()))
        return self.dropout(self.norm(x.reshape(-1, 1)).reshape(x.shape).relu())


@pytest.fixture(autouse=True)
def noisy_networks(monkeypatch):
    monkeypatch.setattr(nn, "ReLU", Noisy)


def trained_agent(script):
    module = importlib.import_module(script)
    args = module.parse_args(tiny(script, *toy(script), "--max-episode-steps", 5))
    agent = module.build_agent(args, envs := module.build_envs(args), 0)
    MODES.clear()
    for _ in zip(range(40), module.learn(args, envs, agent, 0), strict=False):
        pass
    return agent


@pytest.mark.parametrize("script", SCRIPTS)
def test_acting_and_target_networks_are_in_evaluation_mode(script):
    player = trained_agent(script)[0]
    choosing = {(True, False)} if script == "ddqn_atari" else set()  # the next action, in an update
    assert MODES - choosing == {(True, True), (False, False)}
    counts = [x.num_batches_tracked for x in player.modules() if isinstance(x, nn.BatchNorm1d)]
    assert counts and all(counts), "the agent that plays has BatchNorm's statistics"


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_saved_agent_plays_without_noise(script, capsys):
    assert main(script, *tiny(script, *toy(script), "--run-dir", "run", "--eval-every", 40)) == 0
    assert scores(script, "run", capsys, *toy(script))["episodes"] == 10
    policy, outputs = importlib.import_module(script).load_policy("run", deterministic=True), []
    policy.network.register_forward_hook(lambda _, __, y: outputs.append(y[0].tolist()))
    for _ in range(2):
        policy.reset()
        policy.act(np.ones(3))
    assert outputs[0] == outputs[1]
