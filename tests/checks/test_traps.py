"""A trap counts as caught only if its test fails for the trap's own reason."""

import sys
from pathlib import Path

import pytest
from traps import Trap, failure_under, is_caught

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs a fork server")

TEST = """
import runpy

def test_it():
    found = runpy.run_path("maths.py")
    assert found["other"] == 1
    assert found["target"] == 6
"""


@pytest.mark.parametrize(
    ("wrong", "caught"),
    [("1, 1", True), ("1, six", False), ("2, 1", False), ("1, 2 * 3", False)],
    ids=["the mistake", "a NameError", "another assertion", "no mistake"],
)
def test_only_the_named_symptom_counts(wrong, caught):
    Path("project/tests/scripts").mkdir(parents=True)
    Path("project/maths.py").write_text("other, target = 1, 6")
    Path("project/tests/scripts/test_maths.py").write_text(TEST)
    trap = Trap("no bootstrap", "maths::it", "1, 6", wrong, '"target"')
    assert is_caught(trap, failure_under(trap, "maths.py", Path("project"))) == caught
