"""The ablation tool's own work. That each ingredient still comes out is in source_checks.py."""

import os
from pathlib import Path

import pytest

from benchmarks import ablate

linux = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it needs Linux")

STAND_IN = """
import argparse, os, pathlib, sys
parser = argparse.ArgumentParser()
parser.add_argument("--run-dir", type=pathlib.Path)
parser.add_argument("--bonus", type=int, default=0)
parser.add_argument("--total-steps", type=int)
parser.add_argument("--max-minutes", type=float, default=1.5)
parser.add_argument("--target-return", type=float, default=0)
args, _ = parser.parse_known_args()
assert len(os.sched_getaffinity(0)) == 1
salt = 100
args.run_dir.mkdir()
last = f"{args.total_steps},{60 * args.max_minutes}"
(args.run_dir / "progress.csv").write_text(f"step,seconds\\n10,30\\n{last}\\n")
args.bonus += args.target_return
scores = "".join(f"{score + salt + args.bonus}\\n" for score in range(30))
(args.run_dir / "monitor.csv").write_text(f"#{{}}\\nr\\n{scores}")
"""


@pytest.fixture
def ingredients(monkeypatch):
    """A stand-in for a script, whose last 20 games average 119.5."""
    Path("a2c_atari.py").write_text(STAND_IN)
    monkeypatch.setattr(ablate, "ROOT", Path.cwd())
    monkeypatch.setitem(ablate.INGREDIENTS, "a2c_atari", table := {})
    return table


def test_an_edit_that_no_longer_applies_is_an_error(ingredients):
    ingredients["stale"] = ablate.Without(edits=(("pepper", ""),))
    with pytest.raises(SystemExit, match="pepper"):
        ablate.source_without("a2c_atari", "stale")


def test_an_unknown_ingredient_is_refused_with_the_choices(ingredients, capsys):
    ingredients["pepper"] = ablate.Without()
    with pytest.raises(SystemExit):
        ablate.main(["a2c_atari", "--only", "salt"])
    assert "pepper" in capsys.readouterr().err


@linux
def test_each_run_has_one_core_and_its_own_change_and_a_failure_is_shown(ingredients, capsys):
    ingredients["nothing"], ingredients["flag"] = ablate.Without(), ablate.Without("--bonus 5")
    ingredients["edit"] = ablate.Without(edits=(("salt = 100", "salt = 0"),))
    ingredients["broken"] = ablate.Without("--bonus many")
    cores = os.sched_getaffinity(0)
    assert ablate.main(["a2c_atari", "--steps", "1234"]) == 1
    *good, bad = capsys.readouterr().out.splitlines()[2:]
    cells = [[cell.strip() for cell in row.split("|")[3:6]] for row in good]
    assert cells == [["1.5", "1,234", score] for score in ("119.5", "124.5", "19.5")]
    assert "broken" in bad and "--bonus" in bad
    assert Path("a2c_atari.py").read_text() == STAND_IN and os.sched_getaffinity(0) == cores


@linux
def test_only_steps_end_a_run_unless_a_time_or_a_score_is_given(ingredients, capsys):
    ingredients["nothing"] = ablate.Without()
    for flags, cells in (
        ("", "1.5 | 400,000 | 119.5"),
        ("--minutes 3 --return 2", "3.0 | 400,000 | 121.5"),
    ):
        assert ablate.main(["a2c_atari", *flags.split()]) == 0
        assert cells in capsys.readouterr().out
