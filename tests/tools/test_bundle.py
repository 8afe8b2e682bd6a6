"""One file to take away: the bare one, the full one, and either from a user's edited copy."""

import functools
import importlib
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from fake_atari import Catch
from forked import python
from helpers import A3C, ATARI, ROOT, SCRIPTS, TINY, load, main, probe, same, scores, tiny, train

from tools import bundle

every_script = pytest.mark.parametrize("script", SCRIPTS)
both_kinds = pytest.mark.parametrize("kind", [["--bare"], []], ids=["bare", "full"])


@functools.cache
def bundled(script, bare):
    return (bundle.bare if bare else bundle.bundle)(bundle.Source(ROOT / f"{script}.py"), "mine.py")


def write(script, bare=True):
    Path("mine.py").write_text(bundled(script, bare), encoding="utf-8")


def brief(script, *flags):
    """Flags that a bare file takes too."""
    return [*TINY[script].split(), "--max-episode-steps", 10, "--total-steps", 96, *flags]


def edited(script, lines, encoding="utf-8", newline="\n"):
    """A copy of the script with `lines` at the end of its upper half."""
    text = (ROOT / f"{script}.py").read_text(encoding="utf-8")
    text = text.replace(bundle.MARK, f"{lines}\n\n\n{bundle.MARK}")
    Path("edited.py").write_text(text, encoding=encoding, newline=newline)
    return "edited.py"


@every_script
@pytest.mark.parametrize("preset", ["classic", "fast"])
def test_a_bare_file_alone_ends_with_the_weights_of_the_full_script(
    script, preset, capsys, monkeypatch
):
    write(script)
    flags = "--preset", preset, "--seed", 7, *["--env", "Pong"] * (script == "a3c_discrete")
    emulator = Catch if script in ATARI else None  # A3C's worker has the real one
    if emulator:
        monkeypatch.setattr("common.atari.AtariVectorEnv", emulator)
    elif (script, preset) == ("a3c_discrete", "fast"):  # or the mean frame takes hundreds of resets
        flags += "--max-episode-steps", 1000
    out = python("mine.py", *brief(script, *flags, "--save", "agent.pt"), emulator=emulator).out
    assert sorted(path.name for path in Path().iterdir()) == ["agent.pt", "mine.py"]
    full = train(script, "run", *flags)
    assert same(load(".", "agent.pt")["model"], full["model"])
    assert load(".", "agent.pt")["step"] == full["step"]
    printed = [float(mean) for mean in re.findall(r"return (\S+)", out)]
    if returns := full["recent_returns"]:
        assert len(printed) > 1 and printed[-1] == pytest.approx(
            sum(returns) / len(returns), rel=1e-3
        )
    played = "--eval-episodes", 1, "--max-episode-steps", 10
    assert scores(script, "agent.pt", capsys, *played)["episodes"] == 1
    assert probe(script, "agent.pt") == probe(script, "run/latest.pt")


def test_two_workers_of_a_bare_file_count_together():
    write("a3c_continuous")
    flags = "--processes", 2, "--no-shared", "--total-steps", 800, "--save", "agent.pt"
    python("mine.py", *brief("a3c_continuous", *flags))
    saved = load(".", "agent.pt")
    assert 800 <= saved["step"] <= 816 and saved["model"]["normalizer.count"] > 700


@every_script
def test_a_bare_file_refuses_bad_input_in_a_line_and_loses_no_file(script):
    write(script)
    Path("agent.pt").write_text("an earlier agent")
    wrong_kind = "CartPole-v1" if script in SCRIPTS[3:] else "Pendulum-v1"
    for flags, word in [
        ("--env Nonsense-v0", "Nonsense"),
        (f"--env {wrong_kind}", wrong_kind),
        ("--gamma 2", "from 0 to 1"),
        ("--resume", "--resume"),
        ("--env Pong --no-normalize" if script in SCRIPTS[:3] else "--tau 1", "--"),
        *[
            (f"--save {path}", "--save")
            for path in ("nowhere/a.pt", "agent.pt/a.pt", ".", "agent.pt", "mine.py")
        ],
    ]:
        err = python("mine.py", "--save", "new.pt", *flags.split(), code=2).err
        assert word in err and len(err.splitlines()) == 1
    assert Path("agent.pt").read_text() == "an earlier agent"


STOPPED = """
def learn(args, envs, agent, *rest, whole=learn):
    for report in whole(args, envs, agent, *rest):
        yield report
        if report.episodes:
            {}
            raise KeyboardInterrupt"""


@pytest.mark.parametrize(
    ("event", "files"),
    [
        ("pass", ["agent.pt"]),
        ("signal.raise_signal(signal.SIGTERM)", ["agent.pt"]),
        ("signal.raise_signal(getattr(signal, 'SIGHUP', signal.SIGTERM))", ["agent.pt"]),
        ("agent.actor.history.normalizer.mean.fill_(float('nan'))", []),
        ("agent.actor.head[0].bias.data.fill_(float('nan'))", []),
    ],
)
def test_a_bare_file_saves_when_it_is_stopped_and_never_a_nan(event, files):
    assert bundle.main([edited("rdpg", STOPPED.format(event)), "--bare", "-o", "stops.py"]) == 0
    python("stops.py", *brief("rdpg", "--save", "agent.pt"), code=130)
    assert [path.name for path in Path().glob("agent*")] == files
    assert not files or load(".", "agent.pt")["step"] == 10


def test_a_bare_file_keeps_both_agents_if_another_run_takes_its_name():
    event = "open('agent.pt', 'w').write('the other')"
    assert bundle.main([edited("rdpg", STOPPED.format(event)), "--bare", "-o", "stops.py"]) == 0
    out = python("stops.py", *brief("rdpg", "--save", "agent.pt"), code=130).out
    (ours,) = Path().glob("agent.pt.*")
    assert Path("agent.pt").read_text() == "the other" and ours.name in out
    assert load(".", ours)["step"] == 10


@every_script
def test_a_bare_file_starts_with_the_algorithm_and_its_own_commands_parse(script):
    text, namespace = bundled(script, True), {"__name__": "mine"}
    exec(text, namespace)
    first = next(name for name, x in namespace.items() if getattr(x, "__module__", "") == "mine")
    assert getattr(importlib.import_module(script), first).__module__ == script
    assert "Run" not in namespace
    assert text.index("\ndef learn(") < text.index("\nclass UsageError") < text.index("\ndef main(")
    commands = re.findall(r"(?m)^ +python mine.py(.*)", namespace["__doc__"])
    defaults = vars(namespace["parse_args"]([]))
    for command in commands:
        assert vars(namespace["parse_args"](shlex.split(command))).keys() == defaults.keys()
    assert commands and all(p.keys() <= defaults.keys() for p in namespace["PRESETS"].values())


@every_script
@both_kinds
def test_the_header_lists_what_the_file_imports(script, kind):
    block = re.search(r"(?s)\A# /// script\n(.*?)# ///\n", bundled(script, bool(kind)))[1]
    needs = {line.split(">=")[0] for line in tomllib.loads(block.replace("# ", ""))["dependencies"]}
    assert ("ale-py" in needs) == (script in SCRIPTS[:3]) and {"torch", "gymnasium"} < needs
    assert ("matplotlib" in needs) == (not kind)


@every_script
@both_kinds
@pytest.mark.parametrize(
    "more", [{}, {"__file__": "cell", "get_ipython": None}], ids=["", "editor"]
)
def test_pasting_into_a_notebook_defines_things_and_starts_nothing(script, kind, more, capsys):
    namespace = {"__name__": "__main__", **more}
    exec(bundled(script, bool(kind)), namespace)
    assert callable(namespace["learn"]) and not any(capsys.readouterr()) and not [*Path().iterdir()]


@every_script
def test_a_full_bundle_trains_alone_beside_another_common(script):
    Path("common.py").write_text("raise SystemExit('the wrong common')")
    write(script, bare=False)
    classic = ["--preset", "classic", "--num-envs", 1, "--total-steps", 32] * (script in ATARI)
    python("mine.py", *tiny(script, "--run-dir", "run", "--eval-every", 32, *classic))
    assert main(script, "--eval", "run/best.pt", "--eval-episodes", 1) == 0
    text = bundled(script, False)
    assert ("class FrameReplay" in text) == (script == "ddqn_atari")
    assert ("class SharedAdam" in text) == (script in A3C)


@both_kinds
def test_the_spin_count_is_set_before_torch_loads(kind):
    text = bundled("a2c_atari", bool(kind))
    assert text.index("import os") < text.rindex("GOMP_SPINCOUNT") < text.index("import torch")


IMPORTS = """
import colorsys
from os.path import *
from common.step import LONGEST_EPISODE, Scoreboard, seed_for
from common.shared_adam import (
    Adams,
)

AS_IT_LOADS = LONGEST_EPISODE, count("1e3"), basename("a/b"), Adams()


class Board(Scoreboard):
    pass


def learn(*args, whole=learn):
    print(*AS_IT_LOADS, Board(2).score, seed_for(1) > 0, colorsys.ONE_THIRD > 0)
    return whole(*args)
"""


@both_kinds
def test_a_copy_that_uses_more_of_common_even_as_it_loads_gives_a_working_file(kind):
    copy = edited("rdpg", IMPORTS, encoding="utf-8-sig", newline="\r\n")  # as Notepad saves it
    assert bundle.main([copy, *kind, "-o", "mine.py"]) == 0
    out = python("mine.py", *brief("rdpg", "--total-steps", 20)).out
    assert "27000 1000 b [] [0. 0.] True True" in out


@both_kinds
def test_an_import_at_the_top_is_kept_for_what_it_does_and_listed_in_the_header(kind):
    text = (ROOT / "rdpg.py").read_text(encoding="utf-8")
    without_docstring = text.split('"""', 2)[2]
    Path("edited.py").write_text(f"import this\nimport hypothesis\n{without_docstring}")
    assert bundle.main(["edited.py", *kind, "-o", "mine.py"]) == 0
    assert '"hypothesis"' in Path("mine.py").read_text()
    assert "Beautiful is better" in python("mine.py", "--help").out


@both_kinds
@pytest.mark.parametrize(
    ("lines", "word"),
    [
        (
            "from common.step import *\nseed_for(1)",
            "from common.step import Envs, Report, seed_for",
        ),
        ("import common.step as st\nst.seed_for(1)", "from common.step import seed_for"),
        ("from common import step\nstep.seed_for(1)", "from common.step import seed_for"),
        ("from common.step import seed_for as sf", "unindented: from common.step import seed_for"),
        ("def f():\n    from common.step import Step", "unindented: from common.step import Step"),
        ("from common.step import nothing", "common.step.nothing"),
        ("import common.nowhere", "common.nowhere"),
        ("from . import helpers", "relative"),
        ("x = __import__('common.step')", "from common"),
        ("import my_helpers", "my_helpers"),
        ("from tools.cue_task import Cue", "tools"),
        ("from common.step import seed_for; x = 1", "Split"),
        ("class Scoreboard: ...", "Scoreboard"),
        ("hashlib = 5", "hashlib"),
    ],
)
def test_what_cannot_be_bundled_is_refused_with_the_cause(kind, lines, word, capsys):
    Path("my_helpers.py").touch()
    assert bundle.main([edited("rdpg", lines), *kind, "-o", "mine.py"]) == 2
    assert word in capsys.readouterr().err and not Path("mine.py").exists()


def test_an_algorithm_that_needs_its_lower_half_has_no_bare_file(capsys):
    copy = edited("rdpg", "def best(path):\n    return load_policy(path)")
    assert bundle.main([copy, "--bare", "-o", "mine.py"]) == 2
    assert "load_policy is defined below" in capsys.readouterr().err


def test_bundling_never_overwrites_someones_changes(capsys):
    assert bundle.main(["rdpg", "-o", "mine.py"]) == bundle.main(["rdpg", "-o", "mine.py"]) == 0
    Path("mine.py").write_text("edited")
    assert bundle.main(["rdpg", "-o", "mine.py"]) == 2
    assert bundle.main(["mine.py", "-o", "mine.py", "--force"]) == 2
    assert bundle.main(["ppo.py", "-o", "other.py"]) == 2
    assert bundle.main(["no/such/rdpg.py", "-o", "other.py"]) == 2
    assert Path("mine.py").read_text() == "edited" and "--force" in capsys.readouterr().err
