"""A run says how it went, and logs what would show why."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SCRIPTS, column, main, rows, scores, settings, tiny, train
from toy_envs import Toy

import a2c_atari
from common.diagnostics import loss_report
from common.harness.verdict import verdict
from common.spaces import Spaces
from tools import plot


def verdict_on(returns, entropy=0.6, explained=0.9):
    Path("monitor.csv").write_text("#{}\nr\n" + "".join(f"{r}\n" for r in returns))
    Path("progress.csv").write_text(f"entropy,explained_variance\n{entropy},{explained}\n")
    return verdict(Path(), len(returns), 1, Spaces([1], 2))


def test_a_rise_is_stated_with_no_diagnosis():
    assert verdict_on([1] * 30 + [7] * 30, entropy=0) == (
        "the last 20 episodes average 7, and the first 1"
    )


def test_noise_is_seldom_called_learning():
    noise = np.random.default_rng(0).normal(-130, 40, (100, 200))
    assert sum("no better" in verdict_on(returns) for returns in noise) >= 93


@pytest.mark.parametrize(
    ("returns", "logs", "clue"),
    [
        ([0] * 40, {}, "no reward was ever seen"),
        ([-200] * 40, {}, "every episode scored -200"),
        ([], {}, "no episode ended"),
        ([1, 2] * 20, {"entropy": 0.01}, "the entropy collapsed"),
        ([1, 2] * 20, {"explained": -0.1}, "the critic explains nothing"),
    ],
)
def test_each_clue_is_given_when_the_logs_show_it_and_alone(returns, logs, clue):
    line = verdict_on(returns, **logs)
    assert clue in line and ";" not in line


def test_a_run_that_learned_nothing_says_so_before_it_names_its_agent(capsys):
    train("a2c_atari", "run", "--env", "MountainCar-v0", "--total-steps", 400)
    lines = capsys.readouterr().err.splitlines()
    assert "no better than it began" in lines[-3] and "every episode scored -10" in lines[-3]
    assert "best.pt" in lines[-1]


def test_explained_variance_ignores_a_constant_error():
    returns = torch.tensor([0.0, 4.0])
    found = [loss_report(torch.tensor(v), returns) for v in ([9.0, 13], [1.0, 3], [5.0, 5])]
    assert [report["explained_variance"] for report in found] == [1, 0.75, 0]
    assert loss_report(returns, torch.ones(2)) == {}


@pytest.mark.parametrize("script", SCRIPTS[1:])
def test_the_actor_critics_log_the_same_names(script, trained):
    names = {"actor_loss", "critic_loss", "explained_variance", "entropy"}
    logged = {name for name, cell in rows(trained(script) / "progress.csv")[-1].items() if cell}
    assert names - logged == ({"entropy"} if script == "rdpg" else set())


class Chatty(Toy):
    def step(self, action):
        *result, _ = super().step(action)
        info = {"is_success": np.True_, "time": np.array([self.time]), "step": 5, "a, b\nc": 1}
        info |= {"text": "3", "list": [1], "nan": np.nan, "nested": {"x": 1}, "none": None}
        return *result, info | ({"late": 7.5} if self.steps == 18 else {})


def test_the_numbers_of_an_episodes_last_info_are_logged_and_plotted(capsys):
    args = settings("a2c_atari", *tiny("a2c_atari", "--run-dir", "run", "--print-freq", 3)[2:])
    a2c_atari.train(args, lambda: Chatty(actions="discrete"))
    names = {name for name in rows("run/progress.csv")[0] if name.startswith("info/")}
    assert names == {f"info/{key}" for key in ("is_success", "time", "step", "a,_b_c", "late")}
    assert column("run/progress.csv", "info/time") == [9, 9]
    assert column("run/progress.csv", "info/late") == [7.5]
    capsys.readouterr()
    assert plot.main(["run", "--table", "--y", "info/late"]) == 0
    assert "7.5" in capsys.readouterr().out


def test_keys_that_are_new_in_each_episode_do_not_grow_the_log_without_end():
    class Numbered(Toy):
        def step(self, action):
            return *super().step(action)[:4], {self.steps: 1}

    flags = "--run-dir", "run", "--total-steps", "400", "--num-envs", "1"
    a2c_atari.train(a2c_atari.parse_args(flags), lambda: Numbered(actions="discrete", length=1))
    assert sum(name.startswith("info/") for name in rows("run/progress.csv")[0]) == 50


def test_eval_gives_the_mean_of_each_number(capsys):
    env = "--env", "benchmarks.tasks:Reactor-v0"
    train("rdpg", "run", *env)
    assert 0 <= scores("rdpg", "run", capsys, *env)["info/is_success"] <= 1
    assert main("rdpg", "--eval", "run", *env, "--deterministic") == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 10


def test_the_short_first_episodes_of_many_copies_are_not_taken_for_a_bad_start(capsys):
    flags = "--env CartPole-v1 --lr 1e-12 --num-envs 64 --total-steps 16000 --seed 1"
    assert main("a2c_atari", *flags.split()) == 0
    assert "no better" in capsys.readouterr().err
