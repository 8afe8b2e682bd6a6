"""Every run leaves its best agent, and a run folder stands for it."""

import itertools
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import SCRIPTS, column, learned, load, main, same, scores, tiny, train

import a2c_atari
from common.harness import run
from common.harness.best import BestAgent
from tools import export


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("steps", [8, 600])
def test_a_run_without_evaluation_leaves_a_best_pt_and_its_last_line_names_it(
    script, steps, catch, capsys
):
    train(script, "run", "--total-steps", steps)
    last, best = capsys.readouterr().err.splitlines()[-1], load("run", "best.pt")
    assert str(Path("run/best.pt")) in last and f"step {best['step']}," in last
    assert f"{best['score']:.4g}" in last or (steps == 8 and "no episode" in last)
    assert scores(script, "run", capsys) == scores(script, "run/best.pt", capsys)


def test_a_collapse_at_the_end_spares_best_pt_and_so_does_a_resume(monkeypatch, capsys):
    def update(agent, rollout, args, step, real=a2c_atari.update):
        losses = real(agent, rollout, args, step)
        if step >= 30_000:
            agent.network.actor.bias.data[0] = 50
        return losses

    monkeypatch.setattr(a2c_atari, "update", update)
    for steps in 30_300, 34_000:
        flags = "--env CartPole-v1 --resume --run-dir run --total-steps".split()
        assert main("a2c_atari", *flags, steps) == 0
        assert scores("a2c_atari", "run/latest.pt", capsys)["mean"] < 15
        assert scores("a2c_atari", "run", capsys)["mean"] > 60
    assert export.main(["run", "-o", "agent.pt"]) == 0
    assert same(load(".", "agent.pt")["model"], load("run", "best.pt")["model"])


def choose_among(levels, last_episodes):
    """Stage i has a network whose weight is i, and plays 20 episodes at its level."""
    choice, network = BestAgent(), torch.nn.Linear(1, 1)
    for stage, level in enumerate([*levels, None]):
        network.weight.data.fill_(stage)
        choice.see(1000 * stage, [levels[stage - 1]] * 20 if stage else [0], network)
        if level is None:
            choice.finish(1000 * stage, last_episodes, network)
    return choice.best.network.weight.item(), choice.best.score


def test_an_agent_is_scored_by_the_episodes_that_follow_it_and_the_last_must_beat_them():
    assert choose_among([1, 9, 3], [3] * 20) == (1, 9)
    assert choose_among([1, 9, 9], [9] * 20) == (2, 9)
    assert choose_among([1, 5, 9], [10] * 20) == (3, 10)
    assert choose_among([1, 5, 9], [5, 15] * 10) == (2, 9), "that may be luck"


def test_a_lucky_early_score_does_not_beat_a_later_agent_but_a_slow_decline_is_caught():
    def chosen(mean_at, seed):
        choice, network, rng = BestAgent(), torch.nn.Linear(1, 1), np.random.default_rng(seed)
        for stage in range(41):
            choice.see(2**stage, rng.normal(mean_at(stage), 45, 20).tolist(), network)
        return math.log2(choice.best.step)

    assert np.mean([chosen(lambda stage: stage / 4, seed) for seed in range(20)]) > 36
    assert max(chosen(lambda stage: -10 * stage, seed) for seed in range(20)) < 12


def test_a_folder_that_was_killed_before_it_had_a_best_pt_stands_for_its_latest(trained, capsys):
    Path(shutil.copytree(trained("rdpg"), "run"), "best.pt").unlink()
    assert scores("rdpg", "run", capsys) == scores("rdpg", "run/latest.pt", capsys)


@pytest.mark.parametrize("flags", [[], ["--eval-every", 5000]])
def test_evaluations_that_were_not_asked_for_get_a_tenth_of_the_time(flags, monkeypatch):
    """On a clock by which a step of training takes 1, and an evaluation 1,000."""
    clock = SimpleNamespace(now=0.0)

    def play_episodes(policy, env, wanted, seed, stop):
        for _ in range(1000):
            clock.now += 1
            if stop():
                return []
        return [SimpleNamespace(score=1.0, cut=False)] * wanted

    def learn(*_):
        for _ in itertools.count():
            clock.now += 1000
            yield run.Report(1000, [], {})

    monkeypatch.setattr(run, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(run, "play_episodes", play_episodes)
    monkeypatch.setattr("rdpg.learn", learn)
    assert main("rdpg", "--total-steps", 50_000, "--save-every", 0, "--run-dir", "run", *flags) == 0
    done = column("run/eval.csv", "step")
    assert len(done) == 10 if flags else done and clock.now <= 50_000 / 0.9


def test_a_diverged_run_keeps_the_best_agent_that_it_had(catch, monkeypatch):
    def update(agent, rollout, args, step, real=a2c_atari.update):
        return real(agent, rollout, args, step) | ({"loss": float("nan")} if step > 400 else {})

    monkeypatch.setattr(a2c_atari, "update", update)
    assert main("a2c_atari", *tiny("a2c_atari", "--run-dir", "run", "--total-steps", 999)) == 1
    assert load("run")["step"] == 0 and learned(load("run"), load("run", "best.pt"))


def test_a_run_that_ends_while_it_improves_leaves_its_last_weights_and_not_its_first():
    choice, network = BestAgent(), torch.nn.Linear(1, 1)
    returns = [-1200, -1400] * 6 + [-120, -250] * 6  # one environment, which learns halfway
    for episode, score in enumerate(returns, 1):
        choice.see(200 * episode, [score], network)
    assert choice.best.score < -1000, "the first copy gets no credit for what came later"
    choice.finish(200 * len(returns), returns[-20:], network)
    assert (choice.best.step, choice.best.score) == (4800, -185)


def test_a_network_that_keeps_an_activation_is_copied_and_saved(catch, monkeypatch):
    def forward(network, observation, real=a2c_atari.ActorCritic.forward):
        with torch.enable_grad():
            network.penalty = network.actor.weight.square().sum()
        return real(network, observation)

    monkeypatch.setattr(a2c_atari.ActorCritic, "forward", forward)
    assert train("a2c_atari", "run")["step"] == 96 and load("run", "best.pt")["step"]
