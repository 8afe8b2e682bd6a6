"""Names a known mistake when a test fails as it does under that mistake. You need not read this."""

import json
import re
import traceback
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
import torch

compared: list[float] = []  # the numbers on the left of the comparison that last failed


@pytest.fixture(autouse=True)
def same_random_inputs() -> None:
    torch.manual_seed(0)
    compared.clear()


def pytest_assertrepr_compare(left: object) -> None:
    text = re.sub(r"<.*?>|float\d+", "", repr(left))
    compared[:] = map(float, re.findall(r"-?(?:inf|\d+\.?\d*(?:e[-+]\d+)?)", text))


def symptom_of(item: pytest.Item, error: BaseException) -> dict[str, Any]:
    """Which assertion failed, and on what values."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.line for frame in frames if Path(frame.filename).name == item.path.name]
    return {"assertion": lines[-1] if lines else "", "values": list(compared)}


def known_mistakes(symptom: dict[str, Any]) -> list[str]:
    file = Path(__file__).with_name("symptoms.json")
    names = [
        known["mistake"]
        for known in (json.loads(file.read_text(encoding="utf-8")) if file.exists() else [])
        if known["assertion"] == symptom["assertion"]
        and known["values"] == pytest.approx(symptom["values"], rel=1e-3, abs=1e-6)
    ]
    return list(dict.fromkeys(names))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    try:
        return (yield)
    except NotImplementedError as error:
        problem = f"still to do: {error}"
    except AssertionError as error:
        if not (names := known_mistakes(symptom_of(item, error))):
            raise
        problem = f"known mistake: {'; or '.join(names)}\n\n{error}"
    pytest.fail(problem, pytrace=False)
