"""Write a script, and just the parts of common/ that it needs, as one file.

python tools/bundle.py ddqn_atari.py -o my_ddqn.py
"""

import argparse
import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = ["a2c_atari", "a3c_continuous", "a3c_discrete", "ddqn_atari", "rdpg"]
DISTRIBUTIONS = {"ale_py": "ale-py", "cv2": "opencv-python-headless"}  # others: the module's name
Import = ast.Import | ast.ImportFrom


class Source:
    """A Python file as its top-level statements, each with the comments and gap above it."""

    def __init__(self, path: Path) -> None:
        self.path, text = path, path.read_text(encoding="utf-8")
        lines, tree = text.splitlines(keepends=True), ast.parse(text)
        self.doc = ast.get_docstring(tree) or ""
        self.imports: list[Import] = []
        self.statements: dict[ast.stmt, str] = {}
        for before, node in zip(tree.body, tree.body[1:], strict=False):
            if isinstance(node, Import):
                self.imports.append(node)
            else:
                self.statements[node] = "".join(lines[before.end_lineno : node.end_lineno])


def in_common(node: Import) -> str:
    """The path of the module in common/ that this imports from, or nothing."""
    module = (node.module or "") if isinstance(node, ast.ImportFrom) else ""
    return module.replace(".", "/") + ".py" if module.startswith("common.") else ""


def add_dependencies(source: Source, found: dict[str, Source]) -> None:
    """Add the modules that `source` needs, each after those that it needs in turn."""
    for path in filter(None, map(in_common, source.imports)):
        if path not in found:
            module = Source(ROOT / path)
            add_dependencies(module, found)
            found[path] = module


def names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def defined_by(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Assign):
        return names(node.targets[0])
    return names(node.target) if isinstance(node, ast.AnnAssign | ast.AugAssign) else set()


def sets_environment(node: ast.stmt) -> bool:
    return ast.unparse(node).startswith("os.environ")


def import_block(sources: list[Source], used: set[str], settings: str) -> str:
    """The standard library's imports, `settings` for the others to find, then those others."""
    wanted: dict[tuple[bool, bool, str], set[str]] = defaultdict(set)
    for node in (node for source in sources for node in source.imports if not in_common(node)):
        for alias in node.names:
            if (alias.asname or alias.name.split(".")[0]) in used:
                module = getattr(node, "module", alias.name)
                foreign = module.split(".")[0] not in sys.stdlib_module_names
                wanted[foreign, isinstance(node, ast.ImportFrom), module].add(ast.unparse(alias))
    groups = ["", ""]
    for (foreign, is_from, module), aliases in sorted(wanted.items()):
        groups[foreign] += f"from {module} " * is_from + f"import {', '.join(sorted(aliases))}\n"
    return f"{groups[0]}{settings}\n{groups[1]}"


def required_modules(node: ast.AST) -> Iterator[str]:
    """What the code imports anywhere, save where it is ready for an ImportError."""
    if isinstance(node, Import):
        yield getattr(node, "module", node.names[0].name).split(".")[0]
    elif not (isinstance(node, ast.Try) and "except ImportError" in ast.unparse(node)):
        for child in ast.iter_child_nodes(node):
            yield from required_modules(child)


def header(code: str) -> str:
    """The PEP 723 block that lets `uv run` or `pipx run` install the dependencies."""
    needed = {DISTRIBUTIONS.get(module, module) for module in required_modules(ast.parse(code))}
    requirements = (ROOT / "requirements.txt").read_text(encoding="utf-8").split()
    listed = [f'  "{line}",' for line in requirements if re.split(r"[<>=]", line)[0] in needed]
    lines = ["/// script", 'requires-python = ">=3.11"', "dependencies = [", *listed, "]", "///"]
    notice = re.findall(r"Copyright .*", (ROOT / "LICENSE").read_text(encoding="utf-8"))[0]
    return "".join(f"# {line}\n" for line in lines) + f"\n# {notice}. MIT License.\n"


def bundle(script: Source, file_name: str) -> str:
    modules: dict[str, Source] = {}
    add_dependencies(script, modules)
    used = set().union(*map(names, script.statements))
    spare = [node for module in modules.values() for node in module.statements]
    kept: set[ast.stmt] = set()
    while needed := [node for node in spare if node not in kept and defined_by(node) & used]:
        kept.update(needed)
        used = used.union(*map(names, needed))

    sections, owners = (
        [],
        dict.fromkeys(set().union(*map(defined_by, script.statements)), "the script"),
    )
    for path, module in modules.items():
        for name in (name for node in kept & module.statements.keys() for name in defined_by(node)):
            if owners.setdefault(name, path) != path:
                raise ValueError(f"{name} is defined in both {path} and {owners[name]}. Rename one")
        if code := "".join(text for node, text in module.statements.items() if node in kept):
            sections.append(f"\n\n# --- {module.doc.splitlines()[0]}\n{code}")

    doc = re.sub(r"\n\nAs one file: .*", "", script.doc).replace(script.path.name, file_name)
    settings = "".join(text for node, text in script.statements.items() if sets_environment(node))
    body = [
        f'"""{doc}\n\nPlumbing comes first. To skip it, search for THE ALGORITHM.\n"""\n\n',
        import_block([*modules.values(), script], used, settings),
        *sections,
        f"\n\n# {'=' * 41} THE ALGORITHM {'=' * 42}\n",
        *(text for node, text in script.statements.items() if not sets_environment(node)),
    ]
    return header("".join(body)) + "".join(body)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("script", type=Path, help=f"one of {', '.join(SCRIPTS)}, or your own copy")
    parser.add_argument("-o", "--out", type=Path, required=True, help="the file to write")
    parser.add_argument("--force", action="store_true", help="replace that file if it differs")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    path = args.script if args.script.is_file() else ROOT / f"{args.script.stem}.py"
    try:
        if not path.is_file():
            raise ValueError(f"there is no script {args.script}. Choose from {', '.join(SCRIPTS)}")
        if args.out.resolve() == path.resolve():
            raise ValueError(f"{args.out} is the script itself. Choose another name")
        text = bundle(Source(path), args.out.name)
        if args.out.exists() and not args.force and args.out.read_bytes() != text.encode():
            raise ValueError(f"{args.out} exists and may hold your changes. --force replaces it")
        args.out.write_bytes(text.encode())
    except (OSError, ValueError, SyntaxError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
