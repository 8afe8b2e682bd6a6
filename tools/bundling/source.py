"""A Python file as the bundler sees it: a docstring, imports, and the rest as it was written."""

import ast
import re
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
Import = ast.Import | ast.ImportFrom
HOW_TO_IMPORT = "Write, unindented: from common.MODULE import NAME"
IMPORT_BY_NAME = r"[\w.]*import\w*\('common\b"  # importlib.import_module, or __import__


def common_for(script: Path) -> Path:
    """The copy of common/ that was pasted beside a script, or else ours."""
    beside = script.resolve().parent / "common"
    return beside if (beside / "run.py").is_file() else ROOT / "common"


def names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.split(".")[0]


def imported_paths(node: Import) -> Iterator[tuple[ast.alias, str]]:
    """Each thing that the statement imports, with its full dotted path."""
    for alias in node.names:
        package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield alias, package + alias.name


def defined_by(node: ast.AST) -> set[str]:
    """The global names that a top-level statement binds, other than by an import."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, ast.comprehension | ast.Lambda):
        return set()
    return set().union(*map(defined_by, ast.iter_child_nodes(node)))


def packages_of(node: Import) -> set[str]:
    return {path.split(".")[0] for _, path in imported_paths(node)}


class Source:
    """`links` are its imports from common/, whose code goes into the bundle."""

    def __init__(self, path: Path) -> None:
        with tokenize.open(path) as file:
            text = file.read()
        self.path, self.text, self.tree = path, text, ast.parse(text, str(path))
        self.doc, self.lines = ast.get_docstring(self.tree) or "", text.split("\n")
        self.docstring = self.text_of(self.tree.body[0]) if self.doc else ""  # as it is written
        self.links: list[Any] = []
        self.imports: list[Import] = []  # of libraries, at the top
        self.settings: list[ast.stmt] = []  # environment variables, set among those imports
        self.statements: list[ast.stmt] = []
        for node in self.tree.body[bool(self.doc) :]:
            if isinstance(node, Import) and "common" in packages_of(node):
                self.links.append(node)
            elif isinstance(node, Import) and not self.statements:
                self.imports.append(node)
            elif ast.unparse(node).startswith("os.environ") and not self.statements:
                self.settings.append(node)
            else:
                self.statements.append(node)
        self.defined = set().union(*map(defined_by, self.statements))

    def text_of(self, node: Any) -> str:
        """A statement, with its decorators and the comments right above it."""
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
        while first and self.lines[first - 1].startswith("#") and node is not self.tree.body[0]:
            first -= 1
        return "\n".join(self.lines[first : node.end_lineno]) + "\n"

    @property
    def body(self) -> str:
        """All that follows the opening imports, less any later links."""
        taken = [*self.tree.body[: bool(self.doc)], *self.imports, *self.settings, *self.links]
        start = self.statements[0].lineno if self.statements else len(self.lines)
        done = max((node.end_lineno or 0 for node in taken if node.lineno < start), default=0)
        gone = {i for node in self.links for i in range(node.lineno, node.end_lineno + 1)}
        kept = (line for i, line in enumerate(self.lines, 1) if i > done and i not in gone)
        return "\n".join(kept).strip("\n")

    def refusal(self, node: Any, problem: str) -> ValueError:
        return ValueError(f"{self.path}, line {node.lineno}: {problem}")


def common_modules(script: Source) -> dict[str, Source]:
    return {f"common.{path.stem}": Source(path) for path in common_for(script.path).glob("*.py")}


def needed_modules(source: Source, modules: dict[str, Source]) -> list[Source]:
    """The modules that it imports, each after those that they import in turn."""
    found: dict[str, Source] = {}

    def visit(importer: Source) -> None:
        for name in (link.module for link in importer.links if link.module not in found):
            visit(modules[name])
            found[name] = modules[name]

    visit(source)
    return list(found.values())


def check_imports(script: Source, modules: dict[str, Source]) -> None:
    """Refuse whatever would not run in a file that holds only the script and common/."""
    for node in ast.walk(script.tree):
        if isinstance(node, ast.Call) and re.match(IMPORT_BY_NAME, ast.unparse(node)):
            raise script.refusal(node, f"cannot bundle this. {HOW_TO_IMPORT}")
        if not isinstance(node, Import):
            continue
        if isinstance(node, ast.ImportFrom) and node.level:
            raise script.refusal(node, "cannot bundle a relative import. Start it with common")
        if "common" in packages_of(node):
            check_link(script, node, modules)
        for package in packages_of(node) - {"common"}:
            folders = script.path.parent, ROOT
            if any([*f.glob(f"{package}.py"), *f.glob(f"{package}/*.py")] for f in folders):
                problem = f"the bundle would not run without {package}. Paste in what it needs"
                raise script.refusal(node, problem)
    for before, after in zip(script.tree.body, script.tree.body[1:], strict=False):
        if before.end_lineno == after.lineno:
            raise script.refusal(after, "two statements share this line. Split it")


def check_link(script: Source, node: Import, modules: dict[str, Source]) -> None:
    module = modules.get(getattr(node, "module", None) or "")
    plain = not any(alias.asname or alias.name == "*" for alias in node.names)
    if not (module and plain and node in script.links):
        raise script.refusal(node, f"cannot bundle `{ast.unparse(node)}`. {HOW_TO_IMPORT}")
    for alias, path in imported_paths(node):
        if alias.name not in module.defined:
            raise script.refusal(node, f"there is no {path}. Import it from where it is defined")


def meanings(source: Source) -> Iterator[tuple[str, str]]:
    """Each global name of the file, and where it comes from."""
    yield from ((name, str(source.path)) for name in source.defined)
    for node in (node for node in source.tree.body if isinstance(node, Import)):
        for alias, path in imported_paths(node) if node not in source.links else ():
            whole = alias.asname or isinstance(node, ast.ImportFrom)
            yield bound_name(alias), path if whole else path.split(".")[0]


def check_clashes(script: Source, others: list[Source]) -> None:
    """In one file all share a namespace, so a name can have only one meaning."""
    seen: dict[str, tuple[str, Source]] = {}
    for source in [*others, script]:
        for name, meaning in meanings(source):
            first, owner = seen.setdefault(name, (meaning, source))
            if first != meaning and owner is not source:
                raise ValueError(f"{source.path} and {owner.path} both have a {name}. Rename yours")
