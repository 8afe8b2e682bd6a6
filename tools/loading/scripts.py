"""Finds the script that a tool was told of, runs its definitions, and tells edits of it apart."""

import ast
import functools
import hashlib
import runpy
import sys
from pathlib import Path
from typing import Any

from common.utils import UsageError
from tools.bundle import find_script
from tools.bundling.source import ROOT, common_for


def load_script(name: str | Path) -> tuple[Path, dict[str, Any]]:
    """The user's own file, or else one of ours, and its global names."""
    try:
        path = find_script(Path(name))
    except ValueError as error:
        raise UsageError(error) from None
    try:
        sys.path.append(str(path.resolve().parent))  # for the user's own modules beside it
        return path, runpy.run_path(str(path))
    except Exception as error:
        raise UsageError(f"{name} does not load: {error!r}") from error


def load_agent(path: Path, script: str, edited: Path | None) -> tuple[dict[str, Any], Any]:
    """The global names of the script that trained a checkpoint, and the checkpoint's policy."""
    # Not by its bare name, which a file in the working directory could answer to.
    _, names = load_script(edited or ROOT / f"{script}.py")
    if "load_policy" not in names:
        raise UsageError(f"--script {edited} has no load_policy. Name the script that trained it")
    try:
        return names, names["load_policy"](path)
    except ValueError as error:  # a bundle has a UsageError of its own
        raise UsageError(error) from error


@functools.cache
def without_comments(source: bytes) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
            node.value.value = ""
    return ast.unparse(tree)


def code_digest(script: Path) -> str:
    """Of the script and its common/, whatever their comments and layout."""
    is_bundle = b"\nfrom common." not in script.read_bytes()
    files = [script, *([] if is_bundle else sorted(common_for(script).glob("*.py")))]
    try:
        code = "".join(without_comments(file.read_bytes()) for file in files)
    except SyntaxError:  # it is being edited
        return "broken"
    return hashlib.sha256(code.encode()).hexdigest()[:6]
