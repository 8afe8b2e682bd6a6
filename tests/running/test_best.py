"""Every run leaves its best agent, and a run folder stands for it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SCRIPTS, load, main, same, scores, tiny, train

import a2c_atari
from common.best import BestAgent
from tools import export


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("steps", [8, 600])
def test_a_run_without_evaluation_leaves_a_best_pt_and_its_last_line_names_it(
    script, steps, catch, capsys
):
    train(script, "run", "--total-steps", steps)
    last, best = capsys.readouterr().err.splitlines()[-1], load("run", "best.pt")
    assert f"{best['step']} as best.pt" in last
    assert scores(script, "run", capsys) == scores(script, "run/best.pt", capsys)


def test_a_collapse_at_the_end_spares_best_pt_and_so_does_a_resume(monkeypatch, capsys):
    def update(agent, rollout, args, step, real=a2c_atari.update):
        losses = real(agent, rollout, args, step)
        if step >= 30_000:
            agent.network.actor.bias.data[0] = 50
        return losses

    monkeypatch.setattr(a2c_atari, "update", update)
    for steps in 30_600, 34_000:
        flags = "--env CartPole-v1 --resume --run-dir run --total-steps".split()
        assert main("a2c_atari", *flags, steps) == 0
        assert scores("a2c_atari", "run/latest.pt", capsys)["mean"] < 15
        assert scores("a2c_atari", "run", capsys)["mean"] > 60
    assert export.main(["run", "-o", "agent.pt"]) == 0
    assert same(load(".", "agent.pt")["model"], load("run", "best.pt")["model"])


def chosen_among(returns):
    """The episode after which the chosen agent was taken. Each episode is one step."""
    network = torch.nn.Linear(1, 1)
    choice = BestAgent(network, 0, {})
    for episode, score in enumerate(returns, 1):
        network.weight.data.fill_(episode)
        choice.see(episode, [score])
    agent = choice.choose(len(returns), returns[-20:])
    assert agent["step"] in (0, agent["model"].weight.item())
    return agent["step"]


@pytest.mark.parametrize("seed", range(20))
def test_a_lucky_early_agent_does_not_beat_the_last(seed):
    """A bet wins 1, and one time in 50 loses 100. The agent slowly learns to leave it."""
    rng = np.random.default_rng(seed)
    bets = rng.binomial(20, 0.5 / (1 + np.arange(5000) / 200))
    assert chosen_among((bets - 101 * rng.binomial(bets, 0.02)).tolist()) == 5000


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(
    ("levels", "earliest", "latest"),
    [
        ([0, 100, 200, 200, 200, 200], 1000, 1000),
        ([0, 200, 200, 200, 200, 50], 150, 850),
        ([0, 200, 150, 100, 50, 0], 120, 400),
    ],
    ids=["level", "collapse", "decline"],
)
def test_an_earlier_agent_is_chosen_only_after_a_real_fall(levels, earliest, latest, seed):
    means = np.interp(np.arange(1000), np.linspace(0, 1000, 6), levels)
    assert (
        earliest <= chosen_among(np.random.default_rng(seed).normal(means, 30).tolist()) <= latest
    )


def test_a_folder_that_was_killed_before_it_had_a_best_pt_stands_for_its_latest(trained, capsys):
    Path(shutil.copytree(trained("rdpg"), "run"), "best.pt").unlink()
    assert scores("rdpg", "run", capsys) == scores("rdpg", "run/latest.pt", capsys)


def test_a_diverged_run_keeps_the_best_agent_that_it_had(catch, monkeypatch):
    def update(agent, rollout, args, step, real=a2c_atari.update):
        return real(agent, rollout, args, step) | ({"loss": float("nan")} if step > 400 else {})

    monkeypatch.setattr(a2c_atari, "update", update)
    assert main("a2c_atari", *tiny("a2c_atari", "--run-dir", "run", "--total-steps", 999)) == 1
    assert load("run")["step"] == 0 and load("run", "best.pt")["training_episodes"] >= 20


def test_a_run_that_ends_while_it_improves_leaves_its_last_weights_and_not_its_first():
    assert chosen_among([-1200, -1400] * 6 + [-120, -250] * 6) == 24


def test_a_network_that_keeps_an_activation_is_copied_and_saved(catch, monkeypatch):
    def forward(network, observation, real=a2c_atari.ActorCritic.forward):
        with torch.enable_grad():
            network.penalty = network.actor.weight.square().sum()
        return real(network, observation)

    monkeypatch.setattr(a2c_atari.ActorCritic, "forward", forward)
    assert train("a2c_atari", "run")["step"] == 96 and load("run", "best.pt")["step"]


@pytest.mark.parametrize("seed", range(10))
def test_a_fall_that_is_small_beside_the_noise_shows_over_many_episodes(seed):
    rng, levels = np.random.default_rng(seed), np.repeat([0, -20], [6000, 2000])
    assert chosen_among(rng.normal(levels, 50).tolist()) <= 6000
