"""A Python file as the bundler sees it: its imports, and each other statement with its text."""

import ast
import itertools
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Import = ast.Import | ast.ImportFrom
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.split(".")[0]


def imported_paths(node: Import) -> Iterator[tuple[ast.alias, str]]:
    """Each thing that the statement imports, with its full dotted path."""
    for alias in node.names:
        package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield alias, package + alias.name


def is_common(path: str) -> bool:
    return path.split(".")[0] == "common"


def in_common(node: Import) -> str:
    """The path of the module in common/ that this imports from, or nothing."""
    modules = (
        [node.module or ""]
        if isinstance(node, ast.ImportFrom)
        else [alias.name for alias in node.names]
    )
    return next((module.replace(".", "/") + ".py" for module in modules if is_common(module)), "")


def defined_by(node: ast.AST) -> set[str]:
    """The global names that a top-level statement binds."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, Import):
        return {bound_name(alias) for alias, path in imported_paths(node) if not is_common(path)}
    if isinstance(node, ast.Try) and all(isinstance(n, Import) and in_common(n) for n in node.body):
        return set()  # in a bundle that import cannot fail, so its fallback never runs
    if isinstance(node, ast.comprehension | ast.Lambda):
        return set()
    return set().union(*map(defined_by, ast.iter_child_nodes(node)))


def needed_to_define(node: ast.AST) -> set[str]:
    """The names that are read as the statement runs: not those in a body or an annotation."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    later: list[object] = [getattr(node, "annotation", None), getattr(node, "returns", None)]
    if isinstance(node, Function):
        later += node.body if isinstance(node.body, list) else [node.body]
    now = (child for child in ast.iter_child_nodes(node) if child not in later)
    return set().union(*map(needed_to_define, now))


def sets_environment(node: ast.stmt) -> bool:
    return ast.unparse(node).startswith("os.environ")


class Source:
    """`imports` are those that open the file. Each statement has the comments and gap above it.

    An import of common/ is left out of the text, wherever it stands, and listed in `links`.
    """

    def __init__(self, path: Path, text: str | None = None) -> None:
        if text is None:
            with tokenize.open(path) as file:
                text = file.read()
        self.path, self.text, self.tree = path, text, ast.parse(text, str(path))
        self.lines = [f"{line}\n" for line in text.split("\n")]
        self.doc = ast.get_docstring(self.tree) or ""
        self.docstring = ""  # as it is written
        self.imports: list[Import] = []
        self.statements: dict[ast.stmt, str] = {}
        self.links = [n for n in ast.walk(self.tree) if isinstance(n, Import) and in_common(n)]
        for link in self.links:
            self.leave_out(link)

        body, done = self.tree.body, 0
        for before, after in itertools.pairwise(body):
            if before.end_lineno == after.lineno:
                raise self.refusal(after, "two statements share this line. Split it")
        for node in body:
            opening = all(map(sets_environment, self.statements))
            if not opening and not self.lines[node.lineno - 1]:
                continue  # an import that was left out: the comments above it go with the next
            text, done = "".join(self.lines[done : node.end_lineno]), node.end_lineno or 0
            if node is body[0] and self.doc:
                self.docstring = "".join(self.lines[node.lineno - 1 : done])
            elif isinstance(node, Import) and opening:
                self.imports.append(node)
            else:
                self.statements[node] = text

    def refusal(self, node: Any, problem: str) -> ValueError:
        return ValueError(f"{self.path}, line {node.lineno}: {problem}")

    def leave_out(self, node: Import) -> None:
        first, last = node.lineno - 1, (node.end_lineno or 0) - 1
        before = self.lines[first].encode()[: node.col_offset].decode()
        after = self.lines[last].encode()[node.end_col_offset :].decode()
        if ";" in after.split("#")[0] or ";" in before:
            raise self.refusal(node, "two statements share this line. Split it")
        others = [ast.unparse(alias) for alias, path in imported_paths(node) if not is_common(path)]
        if others:
            kept = f"{before}import {', '.join(others)}\n"
        else:
            kept = "" if node in self.tree.body else f"{before}pass\n"
        self.lines[first : last + 1] = [kept] + [""] * (last - first)
