"""The two promises: a program written against a release runs, and its files open."""

import functools
import importlib
import inspect
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, SCRIPTS, column, load, main, probe, rows, same, scores, tiny

every_script = pytest.mark.parametrize("script", SCRIPTS)
FIXTURES = ROOT / "tests" / "fixtures"
NAMES = (FIXTURES / "released" / "names.txt").read_text().splitlines()


def released(script):
    return importlib.import_module(f"fixtures.released.{script}")


def assert_offers(module, entry):
    """`entry` is `name` or `name(arguments)`. Any call that fitted them must still fit."""
    path, called, arguments = entry.partition("(")
    found = functools.reduce(getattr, path.split("."), module)
    if not called:
        return
    now = inspect.signature(found)
    then = inspect.signature(eval(f"lambda {arguments[:-1]}: None")).parameters.values()
    for old, new in zip(then, list(now.parameters.values())[: len(then)], strict=True):
        assert (old.name, old.kind) == (new.name, new.kind), entry
        assert old.default in (old.empty, new.default), entry
    now.bind(*[None for old in then if old.kind <= old.POSITIONAL_OR_KEYWORD])


@pytest.mark.parametrize("module", sorted({line.split(":")[0] for line in NAMES}))
def test_every_name_imports_from_where_it_was_with_its_arguments(module):
    for line in NAMES:
        if line.startswith(f"{module}:"):
            assert_offers(importlib.import_module(module), line.split(":", 1)[1])


@every_script
def test_a_released_script_trains_resumes_and_plays_on_todays_common(script, catch, capsys):
    old = released(script)
    assert old.main(tiny(script, "--run-dir", "run", "--eval-every", 40)) == 0
    first = load("run")
    assert old.main("--resume --run-dir run --total-steps 160".split()) == 0
    assert load("run")["step"] == 160 and not same(load("run")["model"], first["model"])
    assert column("run/eval.csv", "step") == [40, 80, 120, 160]
    capsys.readouterr()
    assert old.main("--eval run/latest.pt --eval-episodes 2".split()) == 0
    played = json.loads(capsys.readouterr().out)
    assert played == scores(script, "run/latest.pt", capsys, "--eval-episodes", 2)


def test_a_released_batch_leaves_the_callers_generators_and_settings_alone():
    old = released("rdpg")
    args = old.parse_args([])
    args.num_steps, args.batch_size = 128, None  # a user's own meanings
    envs, draws = old.GymEnvs(old.Run(args).args, 1, old.Box), set()
    for _ in range(3):
        envs.reset(np.int64(7))
        draws.add(np.random.rand())
    assert len(draws) == 3


@every_script
def test_the_presets_have_every_released_setting_before_any_flag_is_parsed(script):
    presets = runpy.run_path(str(ROOT / f"{script}.py"))["PRESETS"]
    for name, preset in released(script).PRESETS.items():
        assert preset.keys() <= presets[name].keys()


@every_script
def test_format_1_checkpoints_evaluate_and_resume(script, capsys):
    Path("run").mkdir()
    shutil.copy(FIXTURES / "format-1" / f"{script}.pt", "run/latest.pt")
    before = load("run")
    expected = json.loads((FIXTURES / "format-1" / "expected.json").read_text())[script]
    found = scores(script, "run/latest.pt", capsys, "--eval-episodes", 2)
    assert found["returns"] == pytest.approx(expected["returns"], rel=1e-3)
    assert probe(script, "run/latest.pt") == pytest.approx(expected["actions"], abs=1e-4)
    total = before["step"] + 64
    assert main(script, "--resume", "--run-dir", "run", "--total-steps", total) == 0
    assert load("run")["step"] == total and not same(load("run")["model"], before["model"])


@every_script
def test_a_format_1_run_folder_evaluates_and_resumes_whole(script, capsys):
    folders = FIXTURES / "format-1" / "folders"
    shutil.copytree(folders / script, "run")
    for name, actions in json.loads((folders / "expected.json").read_text())[script].items():
        assert probe(script, f"run/{name}") == pytest.approx(actions, abs=1e-4)
        assert scores(script, f"run/{name}", capsys, "--eval-episodes", 1)["episodes"] == 1
    before = load("run")
    assert main(script, "--resume", "--run-dir", "run", "--total-steps", 160) == 0
    after = load("run")
    assert after["step"] == 160 and not same(after["model"], before["model"])
    changed = {name for name, value in before["config"].items() if after["config"][name] != value}
    assert changed == {"total_steps", "resume", "run_dir"}
    for log in "monitor.csv", "progress.csv", "eval.csv":
        old, new = rows(folders / script / log), rows(f"run/{log}")
        assert new[: len(old)] == old and len(new) > len(old) and all(new[-1].values())


def test_continuous_a3c_trains_as_it_did_under_classic_and_when_an_old_run_resumes():
    old, today = released("a3c_continuous"), importlib.import_module("a3c_continuous")
    for name, script in ("old", old), ("today", today):
        flags = "--preset", "classic", "--run-dir", f"classic-{name}"
        assert script.main(tiny("a3c_continuous", *flags)) == 0
        shutil.copytree(FIXTURES / "format-1" / "folders" / "a3c_continuous", name)
        assert script.main(f"--resume --run-dir {name} --total-steps 160".split()) == 0
    for first, second in ("classic-old", "classic-today"), ("old", "today"):
        torch.testing.assert_close(load(first)["model"], load(second)["model"])


def test_the_continuous_loss_takes_settings_that_have_no_critic_coefficient():
    old, today = released("a3c_continuous"), importlib.import_module("a3c_continuous")
    ones, zeros = torch.ones(2, 3, 4), torch.zeros(2, 3)
    fields = ones, 0 * ones, ones, zeros, ones, zeros + 3, zeros.bool(), zeros, zeros[0]
    args = old.parse_args([])
    assert today.a3c_loss(today.Rollout(*fields), args) == old.a3c_loss(old.Rollout(*fields), args)
