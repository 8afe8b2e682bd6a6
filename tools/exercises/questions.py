"""Which functions an exercise leaves blank, its tests, and the answers that they compare with."""

import ast
import json
import runpy
import types
import warnings
from collections.abc import Iterator
from typing import Any

from tools.bundling.source import ROOT

EXERCISES = {  # from the easiest function to the hardest
    "ddqn_atari": ["soft_update", "double_q_target", "n_step_return", "epsilon_at", "update"],
    "a2c_atari": ["sample_action", "n_step_returns", "loss_terms", "update"],
    "a3c_discrete": [
        "sample_action",
        "update",
        "discounted_sums",
        "returns_and_advantages",
        "a3c_loss",
    ],
    "a3c_continuous": [
        "gaussian_entropy",
        "gaussian_log_density",
        "update",
        "returns_and_advantages",
        "a3c_loss",
    ],
    "rdpg": ["masked_mean", "soft_update", "ornstein_uhlenbeck", "q_targets", "update"],
}
QUESTIONS = ROOT / "tests" / "exercises"


def functions_in(text: str) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)}


def text_of(node: ast.stmt, text: str) -> str:
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
    return "".join(text.splitlines(keepends=True)[first - 1 : node.end_lineno])


def tests_of(script: str) -> str:
    """One file: the helpers, and then the tests in the order of their functions."""
    helpers, tests = [], []
    for name in dict.fromkeys(["shared", "a3c" if script.startswith("a3c") else script, script]):
        text = (QUESTIONS / f"{name}.py").read_text(encoding="utf-8")
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
                tests.append((node.name, text_of(node, text)))
            elif isinstance(node, ast.Assign | ast.FunctionDef | ast.ClassDef):
                helpers.append(
                    ("" if isinstance(node, ast.Assign) else "\n\n") + text_of(node, text)
                )
    blocks = []
    for number, function in enumerate(EXERCISES[script], 1):
        own = [code for name, code in tests if name.startswith(f"test_{function}__")]
        blocks += [f"# ---- {number}. {function} ----\n", *own]
    body = "\n\n".join(["".join(helpers), *blocks])
    imports = "import numpy as np\nimport torch" if "np." in body else "import torch"
    title = f'"""Tests of {script}.py, from the easiest function to the hardest."""'
    return f"{title}\n\n{imports}\n{'' if body.startswith(chr(10)) else chr(10)}{body}"


def mistakes_in(script: str, text: str) -> Iterator[tuple[str, str, str]]:
    """Each known mistake that fits a blank: its name, its function, and that with it put in."""
    traps = runpy.run_path(str(ROOT / "tests" / "checks" / "traps.py"))["TRAPS"][f"{script}.py"]
    listed, functions = (
        runpy.run_path(str(QUESTIONS / "mistakes.py"))["MISTAKES"],
        functions_in(text),
    )
    for function in EXERCISES[script]:
        code = text_of(functions[function], text)
        for name, right, wrong in [*((t.name, t.right, t.wrong) for t in traps), *listed[function]]:
            if right in code:
                yield name, function, code.replace(right, wrong)


def module_of(code: str) -> Any:
    module = types.ModuleType("exercise")
    exec(code, vars(module))
    return module


def answers(script: str, stock: str, own: str, conftest: str) -> str:
    """What the tests see of the `stock` script, and of it with each mistake put in.

    A student's own wording of a mistake gives the same values, and they give no code away.
    """
    checker, tests = module_of(conftest), vars(module_of(tests_of(script)))
    book: dict[str, dict[str, Any]] = {"right": {}, "mistakes": {}}

    class Recording(checker.Ask):  # type: ignore[name-defined]
        def right_answer(self, quantity: str, found: Any) -> Any:
            return book["right"].setdefault(f"{self.test}: {quantity}", found.tolist())

    def first_failure(module: Any, function: str, ask: Any = checker.Ask) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                for name in (name for name in tests if name.startswith(f"test_{function}__")):
                    tests[name](ask(module, name, book))
        except checker.Wrong as error:
            return error
        return None

    right, edited = module_of(stock), module_of(own)
    for module, ask in (right, Recording), (edited, checker.Ask):
        for function in EXERCISES[script]:
            if error := first_failure(module, function, ask):
                raise ValueError(f"the script itself fails the exercise's tests. {error}")
    for name, function, code in mistakes_in(script, stock):
        kept = getattr(right, function)
        exec(code, vars(right))
        if error := first_failure(right, function):
            book["mistakes"].setdefault(error.key, []).append([name, error.found.tolist()])
        setattr(right, function, kept)
    return json.dumps(book) + "\n"
