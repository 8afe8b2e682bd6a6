"""Write an exercise: a script with its maths left blank, tests that name mistakes, and a page.

python tools/exercise.py ddqn_atari.py -o homework
python tools/exercise.py ddqn_atari.py -o answers --solved
python tools/exercise.py ddqn_atari.py -o puzzle --bug 1

With --bug the script is whole, but has one silent mistake to find.
"""

import argparse
import ast
import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tools.bundle import SCRIPTS, find_script
from tools.bundling.source import ROOT, Source, common_for
from tools.exercises.bugs import with_a_bug
from tools.exercises.questions import EXERCISES, answers, functions_in, tests_of

DEMONSTRATIONS = {  # flags under which the finished file learns, and what it then prints
    "ddqn_atari": ("--env CartPole-v1 --total-steps 1e5", "from 20 to over 300"),
    "a2c_atari": ("--env CartPole-v1 --total-steps 3e5", "from 20 to over 300"),
    "a3c_discrete": ("--env CartPole-v1 --total-steps 3e5", "from 20 to over 300"),
    "a3c_continuous": ("--env Pendulum-v1", "from -1200 to about -200"),
    "rdpg": ("--env Pendulum-v1 --hide-velocity --total-steps 15000", "from -1200 to about -200"),
}
PAGE = """\
# Exercise: {title}

`{script}.py` is a whole agent, but for {count} functions that raise `NotImplementedError`. Write
them. Each one's docstring says what it takes and gives, and the top of the file has the paper.
`common/` is plumbing, which you need not read.

```sh
pip install pytest -r requirements.txt
pytest -x
```

`pytest -x` stops at the first function that is not right yet. It says which quantity is wrong,
on what input, and the mistake if it is a known one. Any right answer passes, however it is written.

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


def blank_part(function: ast.FunctionDef, lines: list[str]) -> list[ast.stmt]:
    """The body, less a first paragraph that unpacks the arguments and a closing log of values."""
    body = function.body[bool(ast.get_docstring(function)) :]
    for i, statement in enumerate(body[:-1]):
        if not isinstance(statement, ast.Assign | ast.AugAssign):
            break
        if not lines[statement.end_lineno or 0].strip():
            body = body[i + 1 :]
            break
    while re.search(r"\{|loss_report", ast.unparse(body[-1])):
        body = body[:-1]
    return body


def names_for_the_log(function: ast.FunctionDef, blank: list[ast.stmt]) -> list[str]:
    """The variables of the blank that the lines after it use."""

    def names(statements: list[ast.stmt], use: type) -> set[str]:
        nodes = (node for statement in statements for node in ast.walk(statement))
        return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, use)}

    after = function.body[function.body.index(blank[-1]) + 1 :]
    return sorted(names(blank, ast.Store) & names(after, ast.Load))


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
        if needed := names_for_the_log(function, body):
            hints.append(f"    # The lines below log these, so name them so: {', '.join(needed)}\n")
        lines[start:end] = [*hints, f'    raise NotImplementedError("write {function.name}")\n']
    return "".join(lines)


def page(script: str) -> str:
    """The equations are the rows of the algorithm's own page that name a blank function."""
    manual, names = read(ROOT / "docs" / f"{script}.md"), EXERCISES[script]
    table = re.findall(r"(?s)\| equation \|.*?\n\n", manual)[0].splitlines()
    rows = [row for row in table[2:] if set(re.findall(r"`(\w+)`", row)) & set(names)]
    flags, rise = DEMONSTRATIONS[script]
    return PAGE.format(
        title=manual.splitlines()[0].removeprefix("# "),
        script=script,
        count=len(names),
        equations="\n".join([*table[:2], *rows]),
        order="\n".join(f"{i}. `{name}`" for i, name in enumerate(names, 1)),
        command=f"python {script}.py {flags}",
        rise=rise,
    )


def exercise(path: Path, solved: bool, bug: int | None = None) -> dict[str, str]:
    """The folder's files, by name. `path` is one of the scripts, or an edited copy."""
    source = Source(path)
    script = "".join(re.findall(r'(?m)^SCRIPT = "(\w+)"', source.text))
    if script not in SCRIPTS:
        raise ValueError(f"{path} has no exercise. Choose from {', '.join(SCRIPTS)}")
    if missing := sorted(set(EXERCISES[script]) - source.defined):
        raise ValueError(f"{path} lacks {', '.join(missing)}, which the exercise asks for")
    if not importlib.util.find_spec("pytest"):
        raise ValueError("writing an exercise needs an extra: pip install pytest")
    file, code = f"{script}.py", re.sub(r"\n\nAs one file: .*", "", source.text)
    files = {
        file: code,
        f"test_{file}": tests_of(script),
        "conftest.py": read(ROOT / "tools" / "exercises" / "student_conftest.py"),
        "pytest.ini": f"[pytest]\ntestpaths = test_{file}\naddopts = --tb=short\n",
        "README.md": page(script),
        "requirements.txt": read(ROOT / "requirements.txt"),
        "LICENSE": read(ROOT / "LICENSE"),
    }
    files |= {f"common/{module.name}": read(module) for module in common_for(path).glob("*.py")}
    files["answers.json"] = answers(script, read(ROOT / file), code, files["conftest.py"])
    if bug is not None:
        return with_a_bug(script, files, bug)
    return files if solved else files | {file: blanked(code, EXERCISES[script])}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("script", type=Path, help=f"one of {', '.join(SCRIPTS)}, or your own copy")
    parser.add_argument("-o", "--out", type=Path, required=True, help="a new or empty folder")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--solved", action="store_true", help="leave the answers in")
    add("--bug", type=int, metavar="SEED", help="plant a mistake, which the seed chooses")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        path = find_script(args.script)
        if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
            raise ValueError(f"{args.out} exists and may hold someone's work. Name a new folder")
        files = exercise(path, args.solved, args.bug)
        for name, text in files.items():
            (args.out / name).parent.mkdir(parents=True, exist_ok=True)
            with (args.out / name).open("x", encoding="utf-8", newline="\n") as file:
                file.write(text)
    except (OSError, ValueError, SyntaxError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"wrote {args.out}. Start at {args.out / 'README.md'}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
