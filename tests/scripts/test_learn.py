"""Each script's own loop, driven without a run folder, and what editing a script must not break."""

import ast
import importlib
import itertools
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import A3C, GYM, ROOT, SCRIPTS, column, rows, same, scores, tiny, train
from torch import nn
from toy_envs import Counter

from common.normalize import Normalizer
from common.utils import seed_for

every_script = pytest.mark.parametrize("script", SCRIPTS)


def started(script, *flags):
    """The settings, environments and agent that `train` would start with, and its seed."""
    module = importlib.import_module(script)
    args = module.parse_args(tiny(script, *flags))
    seed, envs = seed_for(args.seed, "training", 0), module.build_envs(args)
    agent = module.build_agent(args, envs, seed)
    return module.learn(args, envs, agent, seed_for(seed, 0) if script in A3C else seed), agent


def take(reports, steps):
    taken = []
    while sum(report.steps for report in taken) < steps:
        taken.append(next(reports))
    return taken


@every_script
def test_a_loop_of_ones_own_gives_the_weights_and_episodes_of_train(script, catch):
    reports, agent = started(script)
    taken = take(reports, 96)
    saved = train(script, "run")
    assert same(agent[0].state_dict(), saved["model"])
    scores = [episode.score for report in taken for episode in report.episodes]
    assert scores == pytest.approx(column("run/monitor.csv", "r"))
    assert next(reports).steps, "--total-steps does not end it"


@every_script
def test_learn_touches_no_file_clock_or_signal(script, catch, monkeypatch):
    take(started(script)[0], 96)  # whatever torch imports late
    reports, _ = started(script)
    with monkeypatch.context() as patch:
        forbidden = [(time, "time"), (time, "monotonic"), (time, "perf_counter"), (time, "sleep")]
        forbidden += [(signal, "signal"), (Path, "open"), (sys.modules["builtins"], "open")]
        for module, name in forbidden:
            patch.setattr(module, name, None)
        taken = take(reports, 96)
    assert taken[-1].losses and not list(Path().iterdir())


@pytest.mark.parametrize("script", A3C)
def test_workers_that_share_a_step_follow_one_schedule(script):
    module, step = importlib.import_module(script), torch.tensor(0)
    args = module.parse_args(tiny(script, "--anneal-lr", "--lr", 1e-3, "--total-steps", 80))
    args.lr_halved_at = 0
    agent = module.build_agent(args, module.build_envs(args), 0)
    workers = [module.learn(args, module.build_envs(args), agent, seed, step) for seed in (1, 2)]
    rates = [next(worker).losses["lr"] for worker in workers * 2]
    assert rates == pytest.approx([1e-3, 9e-4, 8e-4, 7e-4]) and step == 32


@pytest.mark.parametrize("script", GYM)
def test_build_envs_takes_ones_own_environment_whatever_the_default_task(script):
    module, env = (
        importlib.import_module(script),
        Counter("box" if script != GYM[0] else "discrete"),
    )
    assert module.build_envs(module.parse_args([]), lambda: env, training=False).envs[0].env is env


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (package + alias.name for alias in node.names)


def test_common_imports_no_script_tool_or_benchmark():
    for path in ROOT.glob("common/**/*.py"):
        barred = ("tools", "benchmarks", *SCRIPTS)
        assert not [name for name in imports_of(path) if name.startswith(barred)], path


@pytest.mark.parametrize("script", SCRIPTS[:3])
def test_a_network_of_ones_own_is_one_more_row_on_any_task(script, monkeypatch, capsys):
    def mine(spaces, args):
        return Normalizer(spaces, args), nn.Sequential(nn.Linear(4, 7), nn.Tanh()), 7

    networks = importlib.import_module(script).NETWORKS
    monkeypatch.setitem(networks, "mine", (mine, *networks["dense"][1:]))
    saved = train(script, "run", "--env", "CartPole-v1", "--network", "mine")
    assert (7, 4) in [weight.shape for weight in saved["model"].values()]
    assert scores(script, "run", capsys)["episodes"] == 10


@every_script
def test_a_value_that_is_logged_reaches_progress_csv(script, trained, catch, monkeypatch):
    """By `run.log` in `train`, and only from the middle of a resumed run on."""
    module = importlib.import_module(script)
    record = module.Run.record

    def logging_too(run, *args, **options):
        record(run, *args, **options)
        if run.step > 128:
            run.log(**{"mine, new": torch.tensor(2.5)})
        run.logger.report(run.step, run.seconds, run.episodes, run.recent)

    train(script, "run")
    before = rows("run/progress.csv")
    monkeypatch.setattr(module.Run, "record", logging_too)
    train(script, "run", "--resume", "--total-steps", 160)
    train(script, "run", "--resume", "--total-steps", 168)
    after = rows("run/progress.csv")
    assert after[: len(before)] == [row | {"mine, new": ""} for row in before]
    assert all(row["mine, new"] == ("2.5" if int(row["step"]) > 128 else "") for row in after)
    assert after[-1]["step"] == "168"


def test_a_value_that_learn_reports_reaches_progress_csv_and_replaces_no_column(monkeypatch):
    rdpg = importlib.import_module("rdpg")
    update, more = rdpg.update, dict.fromkeys(["gradient_norm", "step", "episodes"], 7.0)
    monkeypatch.setattr(rdpg, "update", lambda *args: update(*args) | more)
    train("rdpg", "run")
    assert [column("run/progress.csv", name)[-1] for name in more] == [7, 96, 9]


@every_script
def test_unused_and_frozen_weights_stay_as_they_are(script, catch, monkeypatch):
    module = importlib.import_module(script)
    name = {"ddqn_atari": "QNetwork", "rdpg": "Actor"}.get(script, "ActorCritic")

    class Edited(getattr(module, name)):
        def __init__(self, *args):
            super().__init__(*args)
            next(self.parameters()).requires_grad_(False)
            self.unused = nn.Linear(2, 2)
            self._modules = {"unused": self.unused} | self._modules  # before those that learn

    monkeypatch.setattr(module, name, Edited)
    reports, agent = started(script)
    before = {name: weight.clone() for name, weight in agent[0].named_parameters()}
    take(reports, 96)
    still = [n for n, weight in agent[0].named_parameters() if torch.equal(weight, before[n])]
    assert still == list(itertools.islice(before, 3))


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        *[(s, f"--optimizer {o} --beta2") for s in SCRIPTS[:2] for o in ("adam", "rmsprop")],
        ("a3c_discrete", "--beta2"),
    ],
)
def test_beta2_is_the_decay_of_squared_gradients_under_either_optimiser(script, flags, catch):
    _, agent = started(script, *flags.split(), 0.5)
    weights = list(getattr(agent, "online", agent[0]).parameters())
    for weight in weights:
        weight.grad = torch.full_like(weight, 2)
    if script in A3C:
        agent.optimizer.step([weight.grad for weight in weights], 0.1)
        squares = agent.optimizer.squares[0]
    else:
        agent.optimizer.step()
        state = agent.optimizer.state[weights[0]]
        squares = state.get("exp_avg_sq", state.get("square_avg"))
    assert squares.unique().tolist() == pytest.approx([0.5 * 2**2])
