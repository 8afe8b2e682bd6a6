"""Corrections, new learning rates, and run folders that something else has touched."""

import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SCRIPTS, column, load, main, rows, same, scores, tiny, train

from common.checkpoint import plain_copy, write_file

every_script = pytest.mark.parametrize("script", SCRIPTS)
RESUME = "--resume", "--run-dir", "run"


def lr_flag(script):
    return "--critic-lr" if script == "rdpg" else "--lr"


@every_script
def test_a_correction_keeps_every_setting_that_it_does_not_name(script, catch):
    flags = "--seed", 5, "--gamma", 0.5, "--save-every", 0
    assert main(script, *tiny(script, *RESUME, *flags, lr_flag(script), 1e30)) == 1
    assert load("run")["step"] == 0
    assert main(script, *RESUME, lr_flag(script), 1e-4, "--gamma", 0.75) == 0
    clean = train(script, "clean", *flags, lr_flag(script), 1e-4, "--gamma", 0.75)
    assert same(load("run"), clean)
    assert load("run")["config"] == clean["config"] | {"run_dir": "run", "resume": True}


def test_a_correction_of_the_preset_keeps_the_flags_and_not_the_old_presets_choices():
    assert main("rdpg", *tiny("rdpg", *RESUME, "--seed", 5, "--critic-lr", 1e30)) == 1
    rdpg = importlib.import_module("rdpg")
    args = rdpg.parse_args([*RESUME, "--preset", "classic"])
    assert (args.seed, args.lstm_size, args.memory, args.gamma) == (5, 50, "actor", 0.99)


@every_script
def test_a_resume_takes_a_new_learning_rate(script, trained, catch):
    before = load(shutil.copytree(trained(script), "run"))
    rates = [lr_flag(script), 1e-30, *["--actor-lr", 1e-30] * (script == "rdpg")]
    assert main(script, *RESUME, "--total-steps", 160, *rates) == 0
    assert main(script, *RESUME, "--total-steps", 200) == 0
    learner = "online" if "online" in before else "model"  # a soft target goes on following it
    for name, weight in before[learner].items():
        statistics = "moments" in name or "normalizer" in name
        assert statistics or torch.allclose(load("run")[learner][name], weight, atol=1e-20)


@every_script
def test_numpy_numbers_in_the_settings_mean_what_pythons_do(script, catch, capsys):
    module, name = importlib.import_module(script), lr_flag(script)[2:].replace("-", "_")
    args = module.parse_args(tiny(script, "--run-dir", "run"))
    vars(args).update({name: np.float64(2e-3), "seed": np.int64(3), "gamma": np.float32(0.5)})
    args.goal = np.arange(2)
    module.train(args)
    assert isinstance(args.goal, np.ndarray), "the caller's arrays are left as they were"
    plain = train(script, "plain", lr_flag(script), 2e-3, "--seed", 3, "--gamma", 0.5)
    assert same(load("run"), plain)
    assert load("run")["config"] == plain["config"] | {"run_dir": "run", "goal": [0, 1]}
    assert main(script, *RESUME, "--total-steps", 104) == 0


def test_whatever_is_saved_loads_and_what_could_not_is_not_saved():
    write_file(Path("a.pt"), plain_copy({"groups": [{"betas": (np.float32(0.5), np.arange(2))}]}))
    with pytest.raises(RuntimeError, match="Path"):
        write_file(Path("a.pt"), {"folder": Path()})
    assert load(".", "a.pt")["groups"] == [{"betas": (0.5, [0, 1])}]


def test_a_released_checkpoint_with_a_numpy_rate_opens(trained, capsys):
    saved = load(shutil.copytree(trained("rdpg"), "run"))
    saved["actor_optimizer"]["param_groups"][0]["lr"] = np.float64(1e-3)
    torch.save(saved, "run/latest.pt")
    assert scores("rdpg", "run/latest.pt", capsys)["episodes"] == 10
    assert main("rdpg", *RESUME, "--total-steps", 104) == 0 and load("run")["step"] == 104


def test_logs_saved_without_their_last_newline_lose_no_row(trained):
    shutil.copytree(trained("rdpg"), "run")
    before = {log: rows(log) for log in Path("run").glob("*.csv")}
    for log in before:
        log.write_text(log.read_text().rstrip(), newline="\r\n")
    assert main("rdpg", *RESUME, "--total-steps", 130) == 0
    assert len(before) == 3 and all(rows(log)[: len(old)] == old for log, old in before.items())


def test_a_torn_step_that_looks_whole_is_still_dropped(trained):
    shutil.copytree(trained("rdpg"), "run")
    with open("run/monitor.csv", "a") as file:
        file.write("-5,10,1.5,9")  # of step 99
    assert main("rdpg", *RESUME, "--total-steps", 100) == 0
    assert column("run/monitor.csv", "step") == list(range(10, 100, 10))


def test_a_damaged_best_pt_does_not_stop_a_resume(trained, capsys):
    Path(shutil.copytree(trained("rdpg"), "run"), "best.pt").write_bytes(b"")
    assert main("rdpg", *RESUME, "--total-steps", 130) == 0
    assert "best.pt" in capsys.readouterr().err and load("run", "best.pt")["step"] == 130


def test_a_run_that_starts_afresh_sets_its_best_agent_aside_and_takes_any_task(catch):
    best = train("a2c_atari", "run", "--env", "CartPole-v1") and load("run", "best.pt")
    torch.save(load("run") | {"step": 0}, "run/latest.pt")  # as if it had died before a save
    assert main("a2c_atari", *RESUME, "--env", "Pong", "--total-steps", 16) == 0
    assert same(load("run", "best.pt.earlier"), best) and load("run")["config"]["preset"] == "fast"


def test_a_program_may_set_the_preset_or_the_resume_after_parsing():
    module = importlib.import_module("a2c_atari")
    args = module.parse_args("--env CartPole-v1 --total-steps 16 --lr 1e-5".split())
    args.preset, args.run_dir = "classic", Path("run")
    assert load(module.train(args))["config"]["optimizer"] == "rmsprop"
    args = module.parse_args(["--total-steps", "160"])
    args.env, args.run_dir, args.resume = "CartPole-v1", "run", True
    saved = load(module.train(args))
    assert (saved["step"], saved["config"]["lr"]) == (160, 1e-5)


@pytest.mark.parametrize("script", SCRIPTS[:2])
def test_adam_resumes_alike_from_a_device_with_another_memory_layout(script, trained, catch):
    for folder in "run", "moved":
        saved = load(shutil.copytree(trained(script), folder))
    for state in saved["optimizer"]["state"].values():
        state.update({name: x.contiguous() for name, x in state.items()})
    torch.save(saved, "moved/latest.pt")
    for folder in "run", "moved":
        assert main(script, "--resume", "--run-dir", folder, "--total-steps", 160) == 0
    assert same(load("moved")["model"], load("run")["model"])


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: "My run\n\n" + text.replace(",", "\t") + "\t\t\t\n",
        lambda text: text.replace("\n", ",\n").replace("r,l,t,step", "R, L, T, Step"),
    ],
    ids=["decimal commas", "a title and tabs", "padded"],
)
def test_logs_that_a_spreadsheet_saved_resume_with_the_same_rows(resave, trained):
    shutil.copytree(trained("rdpg"), "run")
    before = {log: rows(log) for log in Path("run").glob("*.csv")}
    for log in before:
        log.write_text(resave(log.read_text()))
    assert main("rdpg", *RESUME, "--total-steps", 130) == 0
    assert all(rows(log)[: len(old)] == old for log, old in before.items())
