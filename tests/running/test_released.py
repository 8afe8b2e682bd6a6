"""What a release wrote plays as it did, resumes as it would have, and stands beside new runs."""

import json
import shutil
from pathlib import Path

import pytest
from fixtures.record import behaviour, env_flags, resumed
from helpers import (
    FIXTURES,
    FORMAT_1,
    SCRIPTS,
    contents,
    learned,
    load,
    main,
    probe,
    rows,
    scores,
    settings,
    table_in,
)

from common import atari
from common.checkpoint import load_checkpoint
from common.migrate import FORMAT
from tools import plot, sweep

every_script = pytest.mark.parametrize("script", SCRIPTS)
CASES = {
    f"{file.parent.parent.name}/{file.parent.name}/{name}": command.split()
    for file in sorted(FIXTURES.glob("*/*/cases.json"))
    for name, command in json.loads(file.read_text()).items()
}
OF_A_RUN = {"script", "run_dir", "resume", "max_minutes", "target_return", "tensorboard"}
OF_A_RUN |= {"save_every", "save_freq", "print_freq", "eval_every", "eval_episodes"}
OF_A_RUN |= {"argv", "init_from", "eval", "video", "render", "deterministic"}


@pytest.fixture(autouse=True)
def no_mean_frame(monkeypatch):
    """Measuring one takes seconds, and the saved one replaces it."""
    monkeypatch.setattr(atari.AtariBatch, "mean_frame", lambda games, seed: games.reset(0)[0, 0])


@pytest.mark.parametrize("case", CASES)
def test_a_released_run_plays_and_resumes_as_under_its_release(case):
    script, *flags = CASES[case]
    files, env = contents(shutil.copytree(FIXTURES / case, "run")), env_flags(flags)
    expected = json.loads(files["expected.json"])
    for name in expected.keys() - {"resumed"}:
        for kind, found in behaviour(script, Path("run", name), env).items():
            assert found == pytest.approx(expected[name][kind], rel=1e-3, abs=1e-5), kind
        config = load_checkpoint(Path("run", name))["config"]
        today = vars(settings(script, *env))
        missing = today.keys() - config.keys()
        assert config.keys() <= today.keys() and missing <= OF_A_RUN
    assert contents("run") == files, "reading rewrites nothing"
    if "resumed" in expected:
        moved, found = expected["resumed"], resumed(script, "run", env)
        if "--init-from" in flags:  # its schedules now count from its own first step
            assert found[0] > 0
        else:
            assert found == pytest.approx(moved, abs=0.02 * moved[0])
        assert load("run")["format"] == FORMAT


@every_script
def test_format_1_checkpoints_evaluate_and_resume(script, capsys):
    Path("run").mkdir()
    shutil.copy(FORMAT_1 / f"{script}.pt", "run/latest.pt")
    before = load_checkpoint("run/latest.pt")
    expected = json.loads((FORMAT_1 / "expected.json").read_text())[script]
    found = scores(script, "run/latest.pt", capsys, "--eval-episodes", 2)
    assert found["returns"] == pytest.approx(expected["returns"], rel=1e-3)
    assert probe(script, "run/latest.pt") == pytest.approx(expected["actions"], abs=1e-4)
    total = before["step"] + 64
    assert main(script, "--resume", "--run-dir", "run", "--total-steps", total) == 0
    assert load("run")["step"] == total and learned(before, load("run"))


@every_script
def test_a_format_1_run_folder_evaluates_and_resumes_whole(script, capsys):
    folders = FORMAT_1 / "folders"
    shutil.copytree(folders / script, "run")
    for name, actions in json.loads((folders / "expected.json").read_text())[script].items():
        assert probe(script, f"run/{name}") == pytest.approx(actions, abs=1e-4)
        assert scores(script, f"run/{name}", capsys, "--eval-episodes", 1)["episodes"] == 1
    before = load_checkpoint("run/latest.pt")
    assert main(script, "--resume", "--run-dir", "run", "--total-steps", 160) == 0
    after = load_checkpoint("run/latest.pt")
    assert after["step"] == 160 and learned(before, after)
    changed = {name for name, value in before["config"].items() if after["config"][name] != value}
    assert changed == {"total_steps", "resume", "run_dir"}
    for log in "monitor.csv", "progress.csv", "eval.csv":
        old, new = rows(folders / script / log), rows(f"run/{log}")
        kept = [{name: row[name] for name in old[0]} for row in new[: len(old)]]
        assert kept == old and len(new) > len(old)
        assert all(new[-1][name] for name in old[0].keys() - {"update"})


def test_a_released_sweep_goes_on_with_a_new_seed_and_plots_under_todays_names(capfd):
    shutil.copytree(FORMAT_1 / "fd78cd6" / "ddqn-hard-raw", "out/seed=1")
    shutil.copytree(FORMAT_1 / "fd78cd6" / "rdpg-fast", "old")
    script, *flags = (
        " ".join(CASES["format-1/fd78cd6/ddqn-hard-raw"]).replace("burnin", "warmup").split()
    )
    before = contents("out/seed=1")
    command = "--seeds", "1", "2", "--out", "out", "--", script, *flags, "--target-tau", "0"
    assert sweep.main(command) == 0
    old, new = (row[1] for row in table_in(capfd.readouterr().out))
    assert "earlier release" in old and "earlier" not in new
    assert contents("out/seed=1").items() >= before.items()

    flags = " ".join(CASES["format-1/fd78cd6/rdpg-fast"][1:]).replace(
        "--tau 0.2", "--target-tau 0.5"
    )
    assert main("rdpg", *flags.split(), "--run-dir", "new") == 0
    assert plot.main(["old", "new", "--table"]) == 0
    labels = [row[1].split() for row in table_in(capfd.readouterr().out)]
    differences = [[word for word in label[1:] if "tau" in word] for label in labels]
    assert differences == [["target_tau=0.2"], ["target_tau=0.5"]]


@pytest.mark.parametrize(
    "case", ["fd78cd6/a2c-general", "fd78cd6/rdpg-classic", "379b27a/rdpg-fast"]
)
def test_a_default_that_has_changed_is_no_clash_for_a_released_sweep_and_a_typed_flag_is(case):
    shutil.copytree(FORMAT_1 / case, "out/seed=" + (seed := "42" if "a2c" in case else "1"))
    command = ["--seeds", seed, "--out", "out", "--", *CASES[f"format-1/{case}"]]
    assert [sweep.main(command), sweep.main([*command, "--gamma", "0.5"])] == [0, 2]


def test_a_best_pt_that_an_evaluation_chose_is_kept_beside_the_new_one():
    before = contents(shutil.copytree(FORMAT_1 / "folders" / "rdpg", "run"))
    assert main("rdpg", "--resume", "--run-dir", "run", "--total-steps", 160) == 0
    assert contents("run")["best.pt.earlier"] == before["best.pt"]
    assert load("run", "best.pt")["step"] == 160
