"""The manual stays true: its commands parse, its example runs, and what it names exists."""

import importlib
import itertools
import re
import shlex
from pathlib import Path

import pytest
from forked import python
from helpers import ROOT, SCRIPTS, column, example, load, scores

from benchmarks import memory, suite
from tools import bundle

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
SOURCES = [ROOT / f"{script}.py" for script in SCRIPTS] + sorted(ROOT.glob("tools/**/*.py"))
SOURCES += sorted(ROOT.glob("benchmarks/*.py"))


def read(path):
    return path.read_text(encoding="utf-8")


def commands():
    for page in PAGES:
        for block in re.findall(r"(?s)```sh\n(.*?)```", read(page)):
            yield from block.splitlines()
        yield from re.findall(r"`((?:python|make) [^`]+)`", read(page))
    for source in SOURCES:
        yield from re.findall(r"(?m)^(?: *|As one file: )(python [\w/]+\.py.*)$", read(source))


def parse_script(script, argv):
    try:
        importlib.import_module(script).parse_args(argv)
    except SystemExit:
        assert "--help" in argv
    except ValueError as error:  # all flags are read before any file that they name
        assert "no checkpoint" in str(error) and "pretrained/" not in str(error), error


@pytest.mark.parametrize("command", sorted(set(commands())))
def test_every_command_parses(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    program, *argv = (w for w in shlex.split(command, comments=True) if not re.match("[A-Z]+=", w))
    if program == "python":
        program, *argv = argv
        if program == "mine.py":
            program = "ddqn_atari.py"
        if program == "check.py":
            program = "tools/exercises/student_check.py"
        assert (ROOT / program).is_file()
    assert all(
        (ROOT / word).is_file() for word in argv if re.match("pretrained/|tools/.*batch", word)
    )
    module = (
        program.removesuffix(".py").replace("rl-", "tools.").replace("-", "_").replace("/", ".")
    )
    if module in SCRIPTS:
        parse_script(module, argv)
    elif module == "benchmarks.peer":
        assert len(argv) in (3, 4, 5)
    elif module == "benchmarks.delays":
        assert not argv
    elif module == "benchmarks.memory":
        suite.make_parser(memory.TASKS).parse_args(argv)
    elif module.startswith(("tools.", "benchmarks.")):
        args = importlib.import_module(module).make_parser().parse_args(argv)
        if inner := getattr(args, "command", None):
            flags = itertools.dropwhile(lambda word: not word.startswith("-"), inner)
            parse_script(inner[0].removesuffix(".py"), list(flags))
    elif program == "make":
        assert f"\n{argv[0]}:" in read(ROOT / "Makefile")
    elif program == "pip":
        assert argv[0] == "install"
        assert all((ROOT / word).is_file() for word in argv if word.endswith(".txt"))
    elif program == "patch":
        assert all((ROOT / word).is_file() for word in argv[2:])
    else:
        assert program in ("bash", "cd", "cp", "pytest", "jupyter")


def example_file(using):
    Path("example.py").write_text(example(using))
    return "example.py"


def test_the_example_of_a_loop_of_ones_own_stops_early_and_logs():
    assert bundle.main(["a3c_discrete", "-o", "a3c_discrete.py"]) == 0
    python(example_file(".learn("))
    steps, returns = column("returns.csv", "step"), column("returns.csv", "return")
    assert steps == sorted(steps) and steps[-1] < 50_000
    assert sum(returns[:20]) / 20 < 50 <= sum(returns[-20:]) / 20


def test_the_example_of_ones_own_environment_trains_and_plays():
    assert bundle.main(["rdpg", "-o", "rdpg.py"]) == 0
    assert -2000 < float(python(example_file("make_env")).out.split()[-1]) < 0
    assert load(next(Path("runs").iterdir()))["step"] > 1000


@pytest.mark.parametrize(("number", "least", "most"), [(0, 20, 26), (1, 7, 9), (2, 60, 500)])
def test_the_first_steps_run_and_learn(number, least, most, capsys):
    programs = re.findall(r"(?s)```python\n(.*?)```", read(ROOT / "docs" / "first_steps.md"))
    exec(programs[number], {})
    assert least < float(capsys.readouterr().out) <= most


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", read(linked).lower())
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_pretrained_agents_are_small_and_play_well(script, capsys):
    path = ROOT / "pretrained" / f"{script}.pt"
    assert path.stat().st_size <= 3e6
    assert not load(path.parent, path.name)["config"]["run_dir"], "it names nobody's folder"
    pong = script in SCRIPTS[:3]
    flags = ["--eval-episodes", 2, "--max-episode-steps", 1000] if pong else []
    assert scores(script, path, capsys, *flags)["mean"] > (0 if pong else -300)
