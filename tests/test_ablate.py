"""Each ingredient can still be left out, and leaving it out changes the run."""

import os
import runpy
from pathlib import Path

import pytest
from helpers import ROOT, load, same, tiny, train

from tools import ablate

CASES = [(script, name) for script, names in ablate.INGREDIENTS.items() for name in names]
linux = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it needs Linux")


@pytest.mark.parametrize(("script", "name"), [case for case in CASES if case[1] != "nothing"])
def test_leaving_an_ingredient_out_changes_the_settings_or_the_weights(script, name, catch):
    flags = ablate.INGREDIENTS[script][name].flags.split()
    Path("edited.py").write_text(ablate.source_without(script, name))
    edited, fast = runpy.run_path("edited.py"), ["--preset", "fast"]
    if flags:
        assert vars(edited["parse_args"](fast + flags)) != vars(edited["parse_args"](fast))
    else:
        assert edited["main"](tiny(script, "--run-dir", "without")) == 0
        assert not same(load("without")["model"], train(script, "with")["model"])


def test_an_edit_that_no_longer_applies_is_an_error(monkeypatch):
    stale = ablate.Without(edits=(("not in the script", ""),))
    monkeypatch.setitem(ablate.INGREDIENTS["a2c_atari"], "stale", stale)
    with pytest.raises(SystemExit, match="no longer has 'not in the script'"):
        ablate.source_without("a2c_atari", "stale")


def test_an_unknown_ingredient_is_refused_with_the_choices(capsys):
    with pytest.raises(SystemExit):
        ablate.main(["a2c_atari", "--only", "salt"])
    assert "LayerNorm" in capsys.readouterr().err


@linux
def test_a_run_becomes_a_row_and_a_failure_is_shown(monkeypatch, capsys):
    brief = ablate.Without("--num-envs 2 --total-steps 60 --max-episode-steps 10")
    runs = {"brief": brief, "broken": ablate.Without("--num-envs 0")}
    monkeypatch.setitem(ablate.INGREDIENTS, "a2c_atari", runs)
    before = (ROOT / "a2c_atari.py").read_text(), os.sched_getaffinity(0)
    assert ablate.main(["a2c_atari"]) == 1
    *_, good, bad = capsys.readouterr().out.splitlines()
    assert good.startswith("| brief |") and good.endswith("| 60 | 0.0 |")
    assert bad.startswith("| broken | failed: ") and "--num-envs" in bad
    assert ((ROOT / "a2c_atari.py").read_text(), os.sched_getaffinity(0)) == before
