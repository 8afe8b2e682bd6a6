"""The manual stays true: its commands parse, its example runs, and what it names exists."""

import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, SCRIPTS, load, scores
from traps import TRAPS

from common.cli import Parser
from tools import bundle

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = [ROOT / f"{script}.py" for script in SCRIPTS] + sorted(ROOT.glob("tools/*.py"))


def read(path):
    return path.read_text(encoding="utf-8")


def commands():
    for page in PAGES:
        for block in re.findall(r"(?s)```sh\n(.*?)```", read(page)):
            yield from block.splitlines()
        yield from re.findall(r"`((?:python|make) [^`]+)`", read(page))
    for source in SOURCES:
        yield from re.findall(r"(?m)^(?: *|As one file: )(python \S+\.py.*)$", read(source))


class Parsed(Exception):
    pass


def parse_script(script, argv, monkeypatch):
    def only_the_flags(parser, argv):  # the files that they name need not exist yet
        parser.given(argv)
        raise Parsed

    monkeypatch.setattr(Parser, "parse", only_the_flags)
    with pytest.raises(SystemExit if "--help" in argv else Parsed):
        importlib.import_module(script).parse_args(argv)


@pytest.mark.parametrize("command", sorted(set(commands())))
def test_every_command_parses(command, monkeypatch):
    program, *argv = (w for w in shlex.split(command, comments=True) if not re.match("[A-Z]+=", w))
    if program == "python":
        program, *argv = argv
        assert (ROOT / program).is_file()
    assert all(
        (ROOT / word).is_file() for word in argv if re.match("pretrained/|tools/.*batch", word)
    )
    module = program.removesuffix(".py").replace("-", "_").replace("/", ".")
    if module in SCRIPTS:
        parse_script(module, argv, monkeypatch)
    elif module == "tools.peer":
        assert len(argv) == 3
    elif module.startswith("tools."):
        args = importlib.import_module(module).make_parser().parse_args(argv)
        if inner := getattr(args, "command", None):
            parse_script(inner[0], inner[1:], monkeypatch)
    elif program == "make":
        assert f"\n{argv[0]}:" in read(ROOT / "Makefile")
    elif program == "pip":
        assert argv[0] == "install"
        assert all((ROOT / word).is_file() for word in argv if word.endswith(".txt"))
    else:
        assert program == "bash"


def test_the_example_program_runs_with_a_bundle():
    (example,) = re.findall(r"(?s)```python\n(.*?)```", read(ROOT / "docs" / "reuse.md"))
    Path("example.py").write_text(example)
    assert bundle.main([str(ROOT / "rdpg.py"), "-o", "rdpg.py"]) == 0
    done = subprocess.run(
        [sys.executable, "example.py"], capture_output=True, text=True, check=True
    )
    assert re.fullmatch(r"return -\d+\n", done.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", read(linked).lower())
            assert anchor in [heading.replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_algorithms_page_names_real_functions_and_proven_tests(script):
    page, module = read(ROOT / "docs" / f"{script}.md"), importlib.import_module(script)
    equations = re.search(r"(?s)\| equation \|.*?\n\n", page)[0]
    functions = re.findall(r"`(\w+)`", equations)
    assert functions and all(hasattr(module, name) for name in functions)
    proven = {trap.node.split("::")[1] for traps in TRAPS.values() for trap in traps}
    named = set(re.findall(r"`(test_\w+)`", page))
    assert named and named <= proven


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_pretrained_agents_are_small_and_play_well(script, capsys):
    path = ROOT / "pretrained" / f"{script}.pt"
    assert path.stat().st_size <= 3e6
    assert load(path.parent, path.name).keys() == {
        "format",
        "script",
        "config",
        "step",
        "spaces",
        "model",
    }
    pong = script in SCRIPTS[:3]
    flags = ["--eval-episodes", 3, "--max-episode-steps", 1000] if pong else []
    assert scores(script, path, capsys, *flags)["mean"] > (0 if pong else -300)
