"""A checkpoint's --env-kwargs never act unseen, and an exported file keeps no secret."""

import json
import shlex
from pathlib import Path

import pytest
from helpers import load, main, scores, train

import rdpg
from tools import export

ENV = "--env", "quizzes:Diary-v0"
KWARGS = json.dumps({"log": "thesis.txt", "token": "hunter2"})


@pytest.fixture
def theirs():
    train("a2c_atari", "run", *ENV, "--env-kwargs", KWARGS)
    Path("thesis.txt").write_text("mine")


@pytest.mark.parametrize("flag", ["--eval", "--init-from"])
def test_stored_arguments_reach_a_users_environment_only_if_typed_again(flag, theirs, capsys):
    command = "a2c_atari", flag, "run/latest.pt", *ENV
    assert main(*command) == 2 and f"--env-kwargs {shlex.quote(KWARGS)}" in capsys.readouterr().err
    assert main(*command, "--env-kwargs", "{}") == 0 and Path("thesis.txt").read_text() == "mine"
    assert main(*command, "--env-kwargs", KWARGS) == 0 and "hunter2" in capsys.readouterr().err
    assert Path("thesis.txt").read_text() == "overwritten"


def test_one_refusal_gives_all_the_flags_that_eval_needs(theirs, capsys):
    capsys.readouterr()
    assert main("a2c_atari", "--eval", "run", "--eval-episodes", 3) == 2
    flags = shlex.split(capsys.readouterr().err.partition("flags: ")[2])
    assert main("a2c_atari", *flags) == 0 and json.loads(capsys.readouterr().out)["episodes"] == 3


def test_a_resume_uses_and_prints_them(theirs, capsys):
    capsys.readouterr()
    assert main("a2c_atari", "--resume", "--run-dir", "run", "--total-steps", 128, *ENV) == 0
    assert "hunter2" in capsys.readouterr().err and Path("thesis.txt").read_text() == "overwritten"


def test_gymnasiums_own_task_keeps_them_and_says_so_even_when_exported(capsys):
    train("rdpg", "run", "--env-kwargs", '{"g": 2.5}')
    assert export.main(["run", "-o", "agent.pt"]) == 0
    played = scores("rdpg", "agent.pt", capsys)
    assert played == scores("rdpg", "agent.pt", capsys, "--env-kwargs", '{"g": 2.5}')
    assert played != scores("rdpg", "agent.pt", capsys, "--env-kwargs", "{}")
    assert main("rdpg", "--eval", "agent.pt", "--env", "Pendulum-v1") == 0
    assert "'g': 2.5" in capsys.readouterr().err


def test_an_exported_file_has_the_names_of_a_users_arguments_and_not_their_values(theirs, capsys):
    assert export.main(["run", "-o", "agent.pt"]) == 0
    assert not any(word in Path("agent.pt").read_bytes() for word in (b"hunter2", b"thesis"))
    assert main("a2c_atari", "--eval", "agent.pt", *ENV) == 2 and "token" in capsys.readouterr().err
    assert main("a2c_atari", "--eval", "agent.pt", *ENV, "--env-kwargs", KWARGS) == 0


def test_an_exported_file_has_no_path_even_for_gymnasiums_own_task(capsys):
    mujoco = pytest.importorskip("gymnasium.envs.mujoco")
    model = str(Path(mujoco.__file__).with_name("assets") / "inverted_pendulum.xml")
    kwargs = json.dumps({"xml_file": model, "frame_skip": 3})
    args = rdpg.parse_args(["--env", "InvertedPendulum-v5", "--env-kwargs", kwargs])
    args.total_steps, args.notes = 5, Path.cwd() / "notes"
    assert export.main([str(rdpg.train(args)), "-o", "agent.pt"]) == 0
    config = load(".", "agent.pt")["config"]
    assert "/" not in json.dumps(config) and config["env_kwargs"]["frame_skip"] == 3
    assert main("rdpg", "--eval", "agent.pt") == 2 and "xml_file" in capsys.readouterr().err
