"""The top of a bundle: its PEP 723 header, and the imports of all its parts as one block."""

import ast
import importlib.metadata
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator

from tools.bundling.source import ROOT, Import, Source, bound_name, imported_paths

DISTRIBUTIONS = {"ale_py": "ale-py", "cv2": "opencv-python-headless"}  # others: the module's name
DISTRIBUTIONS["imageio_ffmpeg"] = "imageio-ffmpeg"


def member_order(alias: str) -> tuple[bool, bool, str]:
    """As isort has it: constants, then classes, then the rest."""
    name = alias.split()[0]
    return not (name.isupper() and len(name) > 1), not name[0].isupper(), alias.lower()


def import_block(sources: list[Source], used: set[str], settings: str) -> str:
    """The standard library's imports, `settings` for the others to find, then those others."""
    wanted: dict[tuple[int, bool, str], set[str]] = defaultdict(set)
    for node in (node for source in sources for node in source.imports):
        for alias, path in imported_paths(node):
            package = path.split(".")[0]
            group = 0 if package == "__future__" else 1 if package in sys.stdlib_module_names else 2
            if bound_name(alias) in used or not group:
                is_from = isinstance(node, ast.ImportFrom)
                module = path.rpartition(".")[0] if is_from else ast.unparse(alias)
                wanted[group, is_from, module].add(ast.unparse(alias))
    groups = ["", "", ""]
    for (group, is_from, module), aliases in sorted(wanted.items(), key=lambda i: str(i).lower()):
        alone = sorted(alias for alias in aliases if is_from and not alias.isidentifier())
        for members in ", ".join(sorted(aliases - set(alone), key=member_order)), *alone:
            line = f"{f'from {module} ' * is_from}import {members}\n"
            if len(line) > 101:
                line = f"from {module} import (\n    " + members.replace(", ", ",\n    ") + ",\n)\n"
            groups[group] += line if members else ""
    return "\n".join(filter(None, [groups[0], groups[1] + settings, groups[2]]))


def required_modules(node: ast.AST) -> Iterator[str]:
    """What the code imports anywhere, save where it is ready for an ImportError."""
    if isinstance(node, Import):
        yield from (path.split(".")[0] for _, path in imported_paths(node))
    elif not (isinstance(node, ast.Try) and "except ImportError" in ast.unparse(node)):
        for child in ast.iter_child_nodes(node):
            yield from required_modules(child)


def header(code: str, script: Source) -> str:
    """The PEP 723 block that lets `uv run` or `pipx run` install the dependencies."""
    needed = {DISTRIBUTIONS.get(module, module) for module in required_modules(ast.parse(code))}
    requirements = (ROOT / "requirements.txt").read_text(encoding="utf-8").split()
    known = {re.split(r"[<>=]", line)[0]: line for line in requirements}
    listed = [line for name, line in known.items() if name in needed]
    users = needed & set(required_modules(script.tree))
    for module in sorted(users - known.keys() - sys.stdlib_module_names):
        if found := importlib.metadata.packages_distributions().get(module):
            listed.append(found[0])
        else:
            print(f"note: add the package of {module} to the file's header", file=sys.stderr)
    dependencies = [f"dependencies = {json.dumps(listed)}"]
    if len(dependencies[0]) > 98:
        dependencies = ["dependencies = [", *(f'  "{line}",' for line in listed), "]"]
    lines = ["/// script", 'requires-python = ">=3.11,<3.15"', *dependencies, "///"]
    notice = re.findall(r"Copyright .*", (ROOT / "LICENSE").read_text(encoding="utf-8"))[0]
    return "".join(f"# {line}\n" for line in lines) + f"\n# {notice}. MIT License.\n"
