"""Write an exercise: a script with its maths left blank, tests that name mistakes, and a page.

python tools/exercise.py ddqn_atari.py -o homework
python tools/exercise.py ddqn_atari.py -o answers --solved
"""

import argparse
import ast
import importlib.util
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tools.bundle import SCRIPTS, bare, find_script
from tools.bundling.source import ROOT, Source
from tools.exercises.lifting import EXERCISES, lifted_tests

DEMONSTRATIONS = {  # flags under which the finished file learns, and what it then prints
    "ddqn_atari": ("--env CartPole-v1 --total-steps 1e5", "from 20 to over 300"),
    "a2c_atari": ("--env CartPole-v1 --total-steps 3e5", "from 20 to over 300"),
    "a3c_discrete": ("--env CartPole-v1 --total-steps 3e5", "from 20 to over 300"),
    "a3c_continuous": ("--env Pendulum-v1", "from -1200 to about -200"),
    "rdpg": ("--env Pendulum-v1 --hide-velocity", "from -1200 to about -200"),
}
PAGE = """\
# Exercise: {title}

`{script}.py` is a whole agent, but for {count} functions that raise `NotImplementedError`. Write
them. Each one's docstring says what it takes and gives, and the top of the file has the paper.

```sh
pip install pytest {packages}
pytest -x
```

`pytest -x` stops at the first function that is not right yet. If yours fails as a known mistake
does, the failure names the mistake. Any right answer passes, however it is written.

## The equations

{equations}

## The order to work in

The easiest is first, and later functions may call earlier ones.

{order}

## Watch it learn

```sh
{command}
```

Within about two minutes on two cores, the return that it prints should rise {rise}.
"""


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def functions_in(text: str) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)}


def blank_part(function: ast.FunctionDef, lines: list[str]) -> list[ast.stmt]:
    """The body, less a first paragraph that unpacks the arguments and a closing log of values."""
    body = function.body[bool(ast.get_docstring(function)) :]
    for i, statement in enumerate(body[:-1]):
        if not isinstance(statement, ast.Assign):
            break
        if not lines[statement.end_lineno or 0].strip():
            body = body[i + 1 :]
            break
    while any(isinstance(node, ast.Dict | ast.DictComp) for node in ast.walk(body[-1])):
        body = body[:-1]
    return body


def blanked(text: str, names: Sequence[str]) -> str:
    """In place of each function's maths: the shapes that its comments gave, and a `raise`."""
    lines, functions = text.splitlines(keepends=True), functions_in(text)
    for function in sorted((functions[name] for name in names), key=lambda f: -f.lineno):
        body = blank_part(function, lines)
        start, end = body[0].lineno - 1, body[-1].end_lineno
        while lines[start - 1].lstrip().startswith("#"):
            start -= 1
        shapes = re.findall(r"(?m)^ +(\w+) .*  # (\([A-Z][^)]*\))", "".join(lines[start:end]))
        hints = [f"    # {name.replace('return', 'result')}: {shape}\n" for name, shape in shapes]
        lines[start:end] = [*hints, f'    raise NotImplementedError("write {function.name}")\n']
    return "".join(lines)


def mistakes_within(script: str, text: str) -> list[tuple[str, str]]:
    """The traps that lie in the blanks: each one's name, and the function with it put in."""
    found = []
    lines, functions = text.splitlines(keepends=True), functions_in(text)
    for trap in runpy.run_path(str(ROOT / "tests" / "checks" / "traps.py"))["TRAPS"][
        f"{script}.py"
    ]:
        for name in EXERCISES[script]:
            body = blank_part(functions[name], lines)
            if trap.right in "".join(lines[body[0].lineno - 1 : body[-1].end_lineno]):
                mistaken = functions_in(text.replace(trap.right, trap.wrong))[name]
                found.append((trap.name, ast.unparse(mistaken)))
    return found


RECORDER = """
import json, pathlib, pytest, {script} as script

failures = []

@pytest.fixture(autouse=True, params=[("", ""), *{mistakes!r}])
def mistake(request):
    right = dict(vars(script))
    exec(request.param[1], vars(script))
    yield
    vars(script).update(right)

def pytest_runtest_makereport(item, call):
    from conftest import symptom_of  # only now is it the copy that pytest has loaded

    name, _ = item.callspec.params["mistake"]  # the first is none, and must pass
    if call.excinfo and (call.excinfo.errisinstance(AssertionError) or not name):
        failures.append({{"mistake": name, **symptom_of(item, call.excinfo.value)}})

def pytest_sessionfinish():
    pathlib.Path("symptoms.json").write_text(json.dumps(failures))
"""


def symptoms(script: str, solved_files: dict[str, str]) -> str:
    """Put each mistake into the solved file, and record the wrong values that the tests then see.

    A student's own wording of a mistake gives the same values, and they give no answer away.
    """
    if not importlib.util.find_spec("pytest"):
        raise ValueError("writing an exercise needs an extra: pip install pytest")
    recorder = RECORDER.format(
        script=script, mistakes=mistakes_within(script, solved_files[f"{script}.py"])
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in (solved_files | {"recorder.py": recorder}).items():
            Path(scratch, name).write_text(text, encoding="utf-8")
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-p", "recorder", "--tb=no"],
            cwd=scratch,
            env=environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            capture_output=True,
            text=True,
        )
        if done.returncode not in (0, 1) or not Path(scratch, "symptoms.json").exists():
            raise ValueError(f"the exercise's tests did not run:\n{done.stdout}{done.stderr}")
        rows = json.loads(read(Path(scratch, "symptoms.json")))
    for row in (row for row in rows if not row["mistake"]):
        raise ValueError(f"the script itself fails the exercise's tests, at: {row['assertion']}")
    return "[\n" + ",\n".join(dict.fromkeys(map(json.dumps, rows))) + "\n]\n"


def page(script: str, code: str) -> str:
    """The equations are the rows of the algorithm's own page that name a blank function."""
    manual, names = read(ROOT / "docs" / f"{script}.md"), list(EXERCISES[script])
    table = re.findall(r"(?s)\| equation \|.*?\n\n", manual)[0].splitlines()
    rows = [row for row in table[2:] if set(re.findall(r"`(\w+)`", row)) & set(names)]
    header = re.findall(r"(?s)\A# /// script\n(.*?)# ///\n", code)[0].replace("# ", "")
    flags, rise = DEMONSTRATIONS[script]
    return PAGE.format(
        title=manual.splitlines()[0].removeprefix("# "),
        script=script,
        count=len(names),
        packages=" ".join(f'"{package}"' for package in tomllib.loads(header)["dependencies"]),
        equations="\n".join([*table[:2], *rows]),
        order="\n".join(f"{i}. `{name}`" for i, name in enumerate(names, 1)),
        command=f"python {script}.py {flags}",
        rise=rise,
    )


def exercise(path: Path, solved: bool) -> dict[str, str]:
    """The folder's files, by name. `path` is one of the scripts, or an edited copy."""
    source = Source(path)
    script = "".join(re.findall(r'(?m)^SCRIPT = "(\w+)"', source.text))
    if script not in SCRIPTS:
        raise ValueError(f"{path} has no exercise. Choose from {', '.join(SCRIPTS)}")
    if missing := sorted(EXERCISES[script].keys() - source.defined):
        raise ValueError(f"{path} lacks {', '.join(missing)}, which the exercise asks for")
    file = f"{script}.py"
    code = bare(source, file)
    files = {
        file: code,
        f"test_{file}": lifted_tests(script),
        "conftest.py": read(ROOT / "tools" / "exercises" / "student_conftest.py"),
        "pytest.ini": f"[pytest]\ntestpaths = test_{file}\naddopts = --tb=short\n",
        "README.md": page(script, code),
    }
    files["symptoms.json"] = symptoms(script, files)
    return files if solved else files | {file: blanked(code, list(EXERCISES[script]))}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("script", type=Path, help=f"one of {', '.join(SCRIPTS)}, or your own copy")
    parser.add_argument("-o", "--out", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--solved", action="store_true", help="leave the answers in")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        path = find_script(args.script)
        if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
            raise ValueError(f"{args.out} exists and may hold someone's work. Name a new folder")
        files = exercise(path, args.solved)
        args.out.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            with (args.out / name).open("x", encoding="utf-8", newline="\n") as file:
                file.write(text)
    except (OSError, ValueError, SyntaxError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"wrote {args.out}. Start at {args.out / 'README.md'}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
