"""An exercise as a student has it: a folder, a function written into it, and plain pytest."""

import ast
import functools
import re
from pathlib import Path

import pytest
from forked import ROOT, python

from tools import exercise


@functools.cache
def files_of(script, solved):
    return exercise.exercise(ROOT / f"{script}.py", solved)


def hand_out(script, solved=True):
    """Write the exercise into the working directory."""
    files = dict(files_of(script, True))
    if not solved:
        names = list(exercise.EXERCISES[script])
        files[f"{script}.py"] = exercise.blanked(files[f"{script}.py"], names)
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


def answer(script, code):
    """Put each function of `code` in the place of the one with its name."""
    path = Path(f"{script}.py")
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
    for name, new in exercise.functions_in(code).items():
        old = exercise.functions_in("".join(lines))[name]
        start = min(node.lineno for node in [old, *old.decorator_list])
        lines[start - 1 : old.end_lineno] = (ast.unparse(new) + "\n").splitlines(keepends=True)
    path.write_text("".join(lines), encoding="utf-8")


def run_pytest(*flags, code):
    """What it prints. Nothing of this project can be imported there."""
    main = Path(pytest.__file__).with_name("__main__.py")
    return python(
        main, "-p", "no:cacheprovider", "-p", "no:hypothesispytest", *flags, code=code
    ).out


def outcomes(output):
    return {word: int(n) for n, word in re.findall(r"(\d+) ([a-z]+)", output.splitlines()[-1])}
