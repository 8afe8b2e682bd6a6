"""Checks your answers, and says what is wrong with one. You need not read this."""

import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch


class Wrong(AssertionError):
    def __init__(self, message: str, key: str, found: np.ndarray) -> None:
        super().__init__(message)
        self.key, self.found = key, found


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, list | tuple):
        return np.array([as_array(item) for item in value])
    return np.array(value.detach().tolist() if torch.is_tensor(value) else value, dtype=float)


def agree(found: np.ndarray, wanted: Any, within: float) -> bool:
    same_shape = found.shape == np.shape(wanted)
    return same_shape and np.allclose(found, wanted, rtol=1e-4, atol=within, equal_nan=True)


def shown(value: Any) -> str:
    """On one line, and short."""
    if isinstance(value, torch.nn.Module):
        return f"a network with weights {', '.join(map(shown, value.parameters()))}"
    if isinstance(value, torch.Tensor | np.ndarray):
        array = np.array(value.tolist())
        formats: Any = {"float": "{:.5g}".format}
        text = np.array2string(array, separator=", ", formatter=formats, threshold=40, edgeitems=2)
        return " ".join(text.split())
    if hasattr(value, "_fields"):
        fields = ((k, x) for k, x in value._asdict().items() if x is not None)
        return "".join(f"\n        .{name} = {shown(field)}" for name, field in fields)
    if hasattr(value, "argv"):  # settings
        return " ".join(value.argv)
    return repr(value) if isinstance(value, int | float | tuple) else type(value).__name__


def pattern(found: np.ndarray, wanted: np.ndarray) -> str:
    """What the error looks like, if it has a simple form."""
    if found.shape != wanted.shape:
        return f"its shape is {found.shape}, not {wanted.shape}"
    if not np.isfinite(found).all():
        return "it is missing, NaN or infinite"
    if not (found.any() and wanted.any()):
        return "it is all 0" if wanted.any() else ""
    ratio, gap = (found * wanted).sum() / np.square(wanted).sum(), found - wanted
    if agree(found, ratio * wanted, 1e-5) and (found.size > 1 or ratio == pytest.approx(-1)):
        return (
            "its sign is flipped"
            if ratio == pytest.approx(-1)
            else f"it is {ratio:.4g} times the right value"
        )
    if found.size > 1 and np.ptp(gap) < 1e-5:
        return f"it is off by a constant, {gap.mean():.4g}"
    return ""


class Ask:
    """Calls one of your functions, and compares what came of it with the right answer."""

    def __init__(self, script: Any, test: str, answers: dict[str, Any]) -> None:
        self.script, self.test, self.answers, self.call = script, test, answers, ""

    def __call__(self, function: str, **inputs: Any) -> Any:
        listed = "".join(f"\n    {name} = {shown(value)}" for name, value in inputs.items())
        self.call = f"{function} was called with{listed}"
        given = dict(inputs)
        for value in inputs.values():
            given |= value._asdict() if hasattr(value, "_fields") else {}
        arrays = {k: x for k, x in given.items() if isinstance(x, torch.Tensor | np.ndarray)}
        before = {name: as_array(array) for name, array in arrays.items()}
        result = getattr(self.script, function)(*inputs.values())
        for name, array in arrays.items():
            if not np.array_equal(as_array(array), before[name]):
                self.fail(
                    f"`{name}`, which must not be changed in place",
                    as_array(array),
                    before[name],
                    1e-5,
                )
        return result

    def settings(self, flags: str) -> Any:
        return self.script.parse_args(flags.split())

    def gradient(self, output: torch.Tensor, by: torch.Tensor) -> torch.Tensor:
        """Zeros if none flows."""
        found = (
            output.requires_grad
            and torch.autograd.grad(output, by, retain_graph=True, allow_unused=True)[0]
        )
        return found if isinstance(found, torch.Tensor) else torch.zeros_like(by)

    def right_answer(self, quantity: str, found: np.ndarray) -> Any:
        return self.answers["right"][f"{self.test}: {quantity}"]

    def check(self, quantity: str, found: Any, right: Any = None, within: float = 2e-5) -> None:
        """Unless `right` is given, it is in answers.json."""
        found = as_array(found)
        right = as_array(self.right_answer(quantity, found) if right is None else right)
        if not agree(found, right, within):
            self.fail(quantity, found, right, within)

    def fail(self, quantity: str, found: np.ndarray, right: np.ndarray, within: float) -> None:
        key = f"{self.test}: {quantity}"
        known = self.answers["mistakes"].get(key, [])
        names = dict.fromkeys(name for name, value in known if agree(found, value, within))
        is_yes_or_no = quantity.startswith("whether")
        values = [("no", "yes")[bool(x)] if is_yes_or_no else shown(x) for x in (found, right)]
        lines = [f"wrong: {quantity}", f"    yours: {values[0]}", f"    right: {values[1]}"]
        if names:
            lines.append(f"known mistake: {'; or '.join(names)}")
        elif not is_yes_or_no and (form := pattern(found, right)):
            lines.append(f"a clue: {form}")
        raise Wrong("\n".join([*lines, self.call]), key, found)


@pytest.fixture
def ask(request: pytest.FixtureRequest) -> Ask:
    script = importlib.import_module(request.path.stem.removeprefix("test_"))
    answers = json.loads(Path(__file__).with_name("answers.json").read_bytes())
    return Ask(script, request.node.name, answers)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: Any) -> Any:
    try:
        return (yield)
    except NotImplementedError as error:
        problem = f"still to do: {error}"
    except Wrong as error:
        problem = str(error)
    except Exception as error:
        error.add_note(item.funcargs["ask"].call if "ask" in item.funcargs else "")
        raise
    pytest.fail(problem, pytrace=False)
