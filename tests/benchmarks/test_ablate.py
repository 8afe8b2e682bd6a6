"""The scorecard and the ablation tool. That each ingredient comes out is in source_checks.py."""

import os
from pathlib import Path

import pytest
from helpers import column

from benchmarks import ablate, benchmark, scorecard

linux = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it needs Linux")

STAND_IN = """
import argparse, os, pathlib
parser = argparse.ArgumentParser()
parser.add_argument("--run-dir", type=pathlib.Path)
parser.add_argument("--bonus", type=int, default=0)
parser.add_argument("--total-steps", type=int)
args, _ = parser.parse_known_args()
assert len(os.sched_getaffinity(0)) == 1
salt = 10
args.run_dir.mkdir(parents=True, exist_ok=True)
games = [f"{n + salt + args.bonus},{100 * n}" for n in range(args.total_steps // 100 + 1)]
(args.run_dir / "monitor.csv").write_text("\\n".join(["#{}", "r,step", *games]))
"""


@pytest.fixture
def ingredients(monkeypatch):
    """A stand-in for a script. A game ends every 100 steps, and the nth scores 10 + n."""
    Path("a2c_atari.py").write_text(STAND_IN)
    for module in ablate, scorecard:
        monkeypatch.setattr(module, "ROOT", Path.cwd())
    monkeypatch.setitem(ablate.INGREDIENTS, "a2c_atari", table := {})
    return table


def rows(text):
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in text.splitlines()[2:]]


def test_an_edit_that_no_longer_applies_is_an_error(ingredients):
    ingredients["stale"] = ablate.Without(edits=(("pepper", ""),))
    with pytest.raises(SystemExit, match="pepper"):
        ablate.source_without("a2c_atari", "stale")


def test_an_unknown_ingredient_is_refused_with_the_choices(ingredients, capsys):
    ingredients["pepper"] = ablate.Without()
    with pytest.raises(SystemExit):
        ablate.main(["a2c_atari", "--only", "salt"])
    assert "pepper" in capsys.readouterr().err


def test_each_game_is_scaled_from_random_to_human_and_capped_before_the_mean():
    assert ablate.one_number({"Breakout": 300, "Pong": -20.7, "Freeway": 14.8}) == 2.5 / 3


@linux
def test_each_run_has_one_core_and_its_own_change_and_a_failure_is_shown(ingredients, capsys):
    ingredients["nothing"], ingredients["flag"] = ablate.Without(), ablate.Without("--bonus 5")
    ingredients["edit"] = ablate.Without(edits=(("salt = 10", "salt = 0"),))
    ingredients["broken"] = ablate.Without("--bonus many")
    cores = os.sched_getaffinity(0)
    assert ablate.main("a2c_atari --steps 800 --games Freeway --csv runs.csv".split()) == 1
    out, err = capsys.readouterr()
    expected = [["17.5", "0.59"], ["22.5", "0.76"], ["7.5", "0.25"], ["failed", ""]]
    assert [row[2:] for row in rows(out)] == expected and "--bonus" in err
    assert column("runs.csv", "score") == [17.5, 22.5, 7.5]
    assert Path("a2c_atari.py").read_text() == STAND_IN and os.sched_getaffinity(0) == cores


@linux
def test_the_scorecard_takes_the_last_quarter_halfway_and_at_the_end(ingredients, capsys):
    argv = "scorecard --script a2c_atari --games Breakout --steps 1600 --csv card.csv".split()
    for _ in range(2):
        assert benchmark.main(argv) == 0
        assert rows(capsys.readouterr().out) == ["Breakout 17.5 24.5 18.9 31.6 71.6 51".split()]
    assert column("card.csv", "score") == [17.5, 24.5]
