"""Taking a script away: with a copy of common/, or as one file."""

import functools
import re
import shutil
import tomllib
from pathlib import Path

import pytest
from fake_atari import Catch
from forked import python
from helpers import A3C, ATARI, ROOT, SCRIPTS, load, main, same, tiny, train

from tools import bundle

every_script = pytest.mark.parametrize("script", SCRIPTS)


@functools.cache
def bundled(script):
    return bundle.bundle(bundle.Source(ROOT / f"{script}.py"), "mine.py")


def edited(script, lines, encoding="utf-8", newline="\n"):
    """A copy of the script with `lines` before its `main`."""
    text = (ROOT / f"{script}.py").read_text(encoding="utf-8")
    text = text.replace("@with_exit_code", f"{lines}\n\n\n@with_exit_code")
    Path("edited.py").write_text(text, encoding=encoding, newline=newline)
    return "edited.py"


def test_a_script_and_a_copy_of_common_run_alone_and_bundle_with_their_edits():
    shutil.copy(ROOT / "ddqn_atari.py", ".")
    utils = Path(shutil.copytree(ROOT / "common", "common"), "utils.py")
    utils.write_text(f"{utils.read_text('utf-8')}\nprint('edited')\n", "utf-8")
    assert bundle.main(["ddqn_atari.py", "-o", "mine.py"]) == 0
    for file in "ddqn_atari", "mine":
        flags = tiny("ddqn_atari", "--env", "CartPole-v1", "--run-dir", file)
        assert python(f"{file}.py", *flags).out == "edited\n" and load(file)["step"] == 96


@every_script
def test_a_bundle_beside_another_common_ends_with_the_scripts_weights(script, catch):
    Path("common.py").write_text("raise SystemExit('the wrong common')")
    Path("mine.py").write_text(text := bundled(script), encoding="utf-8")
    flags = tiny(script, "--run-dir", "run", "--eval-every", 32)
    python("mine.py", *flags, *["--network", "nature"] * (script in ATARI), emulator=Catch)
    plain = train(script, "plain", *["--network", "nature"] * (script in ATARI))
    assert same(load("run")["model"], plain["model"])
    assert main(script, "--eval", "run/best.pt", "--eval-episodes", 1) == 0
    assert ("class AtariBatch" in text) == (script in SCRIPTS[:3])
    assert ("class SharedAdam" in text) == (script in A3C)


def test_bare_is_refused_with_the_step_to_take(capsys):
    assert bundle.main(["rdpg", "--bare", "-o", "mine.py"]) == 2
    assert "leave out --bare" in capsys.readouterr().err and not Path("mine.py").exists()


@every_script
def test_the_header_lists_what_the_file_imports(script):
    block = re.search(r"(?s)\A# /// script\n(.*?)# ///\n", bundled(script))[1]
    needs = {line.split(">=")[0] for line in tomllib.loads(block.replace("# ", ""))["dependencies"]}
    assert {"torch", "gymnasium", "matplotlib", "filelock"} < needs
    assert ("opencv-python-headless" in needs) == (script in ("ddqn_atari", "rdpg"))


@every_script
@pytest.mark.parametrize(
    "more", [{}, {"__file__": "cell", "get_ipython": None}], ids=["", "editor"]
)
def test_pasting_into_a_notebook_defines_things_and_starts_nothing(script, more, capsys):
    namespace = {"__name__": "__main__", **more}
    exec(bundled(script), namespace)
    assert callable(namespace["learn"]) and not any(capsys.readouterr()) and not [*Path().iterdir()]
    if script == "rdpg":
        assert namespace["main"](tiny(script, "--run-dir", "run")) == 0


def test_the_spin_count_is_set_before_torch_loads():
    text = bundled("a2c_atari")
    assert text.index("import os") < text.rindex("GOMP_SPINCOUNT") < text.index("import torch")


IMPORTS = """
import colorsys
from os.path import *
from common.envs import LONGEST_EPISODE, Episode
from common.utils import seed_for
from common.shared_adam import (
    Adams,
)

AS_IT_LOADS = LONGEST_EPISODE, count("1e3"), basename("a/b"), Adams()


class Board(Episode):
    pass


def learn(*args, whole=learn):
    print(*AS_IT_LOADS, Board(2, 1, False).score, seed_for(1) > 0, colorsys.ONE_THIRD > 0)
    return whole(*args)
"""


def test_a_copy_that_uses_more_of_common_even_as_it_loads_gives_a_working_file():
    copy = edited("rdpg", IMPORTS, encoding="utf-8-sig", newline="\r\n")  # as Notepad saves it
    assert bundle.main([copy, "-o", "mine.py"]) == 0
    out = python("mine.py", *tiny("rdpg", "--total-steps", 20)).out
    assert "27000 1000 b [] 2 True True" in out


def test_an_import_at_the_top_is_kept_for_what_it_does_and_listed_in_the_header():
    text = (ROOT / "rdpg.py").read_text(encoding="utf-8")
    without_docstring = text.split('"""', 2)[2]
    Path("edited.py").write_text(f"import this\nimport hypothesis\n{without_docstring}")
    assert bundle.main(["edited.py", "-o", "mine.py"]) == 0
    assert '"hypothesis"' in Path("mine.py").read_text()
    assert "Beautiful is better" in python("mine.py", "--help").out


@pytest.mark.parametrize(
    ("lines", "word"),
    [
        ("from common.utils import *", "from common.MODULE import NAME"),
        ("import common.utils as utils", "from common.MODULE import NAME"),
        ("from common import utils", "from common.MODULE import NAME"),
        ("from common.utils import seed_for as sf", "from common.MODULE import NAME"),
        ("def f():\n    from common.envs import Step", "unindented"),
        ("from common.envs import nothing", "common.envs.nothing"),
        ("import common.nowhere", "common.nowhere"),
        ("from . import helpers", "relative"),
        ("x = __import__('common.envs')", "from common"),
        ("import my_helpers", "my_helpers"),
        ("from tools.cue_task import Cue", "tools"),
        ("from common.utils import seed_for; x = 1", "Split"),
        ("class Logger: ...", "Logger"),
        ("hashlib = 5", "hashlib"),
    ],
)
def test_what_cannot_be_bundled_is_refused_with_the_cause(lines, word, capsys):
    Path("my_helpers.py").touch()
    assert bundle.main([edited("rdpg", lines), "-o", "mine.py"]) == 2
    assert word in capsys.readouterr().err and not Path("mine.py").exists()


def test_bundling_never_overwrites_someones_changes(capsys):
    assert bundle.main(["rdpg", "-o", "mine.py"]) == bundle.main(["rdpg", "-o", "mine.py"]) == 0
    Path("mine.py").write_text("edited")
    assert bundle.main(["rdpg", "-o", "mine.py"]) == 2
    assert bundle.main(["mine.py", "-o", "mine.py", "--force"]) == 2
    assert bundle.main(["ppo.py", "-o", "other.py"]) == 2
    assert bundle.main(["no/such/rdpg.py", "-o", "other.py"]) == 2
    assert Path("mine.py").read_text() == "edited" and "--force" in capsys.readouterr().err
