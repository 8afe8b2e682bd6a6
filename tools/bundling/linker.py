"""Finds the definitions in common/ that a script needs, whatever form its imports take.

In one file all of them share a namespace, so no two modules of common/ may define the same name.
"""

import ast
import builtins
import functools
from pathlib import Path
from typing import Any

from tools.bundling.source import Source, bound_name, defined_by, imported_paths, is_common, names

ROOT = Path(__file__).resolve().parents[2]
Namespace = dict[str, Any]  # a module as a script uses it: a name, to a definition or a Namespace


class Common:
    """The modules of common/, and the definitions in them."""

    def __init__(self) -> None:
        self.modules: dict[str, Source] = {}
        self.homes: dict[str, Source] = {}
        for path in sorted((ROOT / "common").rglob("*.py")):
            parts = path.relative_to(ROOT).with_suffix("").parts
            self.modules[".".join(parts).removesuffix(".__init__")] = module = Source(path)
            for name in set().union(*map(defined_by, module.statements)) - {"__all__"}:
                if self.homes.setdefault(name, module) is not module:
                    raise ValueError(f"{name} is in both {path} and {self.homes[name].path}")
        for old, new in self.table("MOVED_MODULES").items():
            self.modules[old] = self.modules[new]

    def definitions(self, name: str) -> list[ast.stmt]:
        return [node for node in self.homes[name].statements if name in defined_by(node)]

    def table(self, name: str) -> Any:
        (node,) = self.definitions(name)
        assert isinstance(node, ast.Assign)
        return ast.literal_eval(node.value)


read_common = functools.cache(Common)  # parsing it is most of the work of a bundle


def attribute_chains(tree: ast.AST, root: str) -> list[tuple[ast.expr, list[str]]]:
    """Each use of the name `root`, with the attributes that follow it: a.b.c gives [b, c]."""
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    chains: list[tuple[ast.expr, list[str]]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id == root:
            end: ast.expr = node
            attributes = []
            while isinstance(parent := parents[end], ast.Attribute):
                end = parent
                attributes.append(parent.attr)
            chains.append((end, attributes))
    return chains


def is_also_a_variable(tree: ast.AST, name: str) -> bool:
    return any(
        (isinstance(node, ast.arg) and node.arg == name)
        or (isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store))
        for node in ast.walk(tree)
    )


def module_as_used(source: Source, name: str, module: str, common: Common) -> Namespace:
    """What `source` takes from the module that it knows as `name`."""
    namespace: Namespace = {}
    for end, attributes in attribute_chains(source.tree, name):
        level, path = namespace, module
        while attributes and f"{path}.{attributes[0]}" in common.modules:
            level, path = level.setdefault(attributes[0], {}), f"{path}.{attributes.pop(0)}"
        if attributes and attributes[0] in common.homes:
            level[attributes[0]] = attributes[0]
            if len(attributes) == 1 and isinstance(getattr(end, "ctx", None), ast.Store):
                raise source.refusal(end, f"a bundle has no {path} to change. Edit the bundle")
        elif not is_also_a_variable(source.tree, name):
            problem = f"cannot bundle {ast.unparse(end)}. Use: from {path} import NAME"
            raise source.refusal(end, problem)
    return namespace


def links_of(source: Source, common: Common) -> Namespace:
    """The names that `source` gets from common/."""
    links: Namespace = {}
    for node in source.links:
        for alias, path in imported_paths(node):
            module, _, last = path.rpartition(".")
            if path in common.modules:
                whole_package = isinstance(node, ast.Import) and not alias.asname
                name, path = bound_name(alias), "common" if whole_package else path
                found: Namespace = {name: module_as_used(source, name, path, common)}
            elif module in common.modules and last in common.homes:
                found = {bound_name(alias): last}
            elif last == "*":
                raise source.refusal(node, f"cannot bundle import *. Name what {module} gives")
            elif is_common(path):
                raise source.refusal(node, f"common/ does not define {path}")
            else:
                continue
            if any(links.get(name, target) != target for name, target in found.items()):
                raise source.refusal(node, f"{bound_name(alias)} names two things. Rename one")
            links |= found
    return links


def expression(target: str | Namespace) -> str:
    if isinstance(target, str):
        return target
    fields = "".join(f"    {name}={expression(target[name])},\n" for name in sorted(target))
    return f"SimpleNamespace(\n{fields})"


class Linker:
    """Gathers statements of common/, and writes one for each name that an import had changed."""

    def __init__(self) -> None:
        self.common = read_common()
        self.links = functools.cache(lambda source: links_of(source, self.common))
        self.kept: dict[ast.stmt, Source] = {}
        self.order: list[Source] = []  # each module after those that it needs
        self.aliases: Namespace = {}

    def visit(self, module: Source, seen: tuple[Source, ...] = ()) -> None:
        if module not in self.order and module not in seen:
            for target in self.links(module).values():
                if isinstance(target, str):
                    self.visit(self.common.homes[target], (*seen, module))
            self.order.append(module)

    def take(self, target: str | Namespace) -> None:
        """Keep a definition, or all that are in a namespace, and whatever they need in turn."""
        if not isinstance(target, str):
            for inner in target.values():
                self.take(inner)
            return
        module = self.common.homes[target]
        self.visit(module)
        for node in self.common.definitions(target):
            if node not in self.kept:
                self.kept[node] = module
                for name in sorted(names(node)):
                    if self.common.homes.get(name) is module:
                        self.take(name)
                self.take_for(module, names(node))

    def take_for(self, source: Source, used: set[str]) -> None:
        """Keep what `source` imports under these names."""
        for name, target in self.links(source).items():
            if name in used:
                self.take_as(name, target)

    def take_as(self, name: str, target: str | Namespace) -> None:
        self.take(target)
        if name != target:
            self.aliases[name] = target

    def alias_source(self) -> Source:
        lines = ['"""Names that imports gave."""', "from types import SimpleNamespace", ""]
        lines += [f"{name} = {expression(target)}" for name, target in self.aliases.items()]
        return Source(Path("the imports"), "\n".join(lines))

    def parts(self) -> dict[Source, list[ast.stmt]]:
        """The kept statements, in an order in which they can run."""
        parts = {m: [node for node in m.statements if node in self.kept] for m in self.order}
        aliases = self.alias_source()
        parts[aliases] = list(aliases.statements)
        return {module: nodes for module, nodes in parts.items() if nodes}


def refuse_clashes(parts: dict[Source, list[ast.stmt]], script: Source) -> None:
    """One name must mean one thing, now that the script and common/ share a namespace."""
    meanings: dict[str, tuple[str, Source]] = {}
    for source, nodes in parts.items():
        used = set().union(*map(names, nodes))
        claims = [(name, str(source.path)) for node in nodes for name in defined_by(node)]
        for node in source.imports:
            for alias, path in imported_paths(node):
                if bound_name(alias) in used and not is_common(path):
                    plain = isinstance(node, ast.Import) and not alias.asname
                    claims.append((bound_name(alias), bound_name(alias) if plain else path))
        if source is not script:
            claims += [(name, "a built-in") for name in used & vars(builtins).keys()]
        for name, meaning in claims:
            known, other = meanings.setdefault(name, (meaning, source))
            if known != meaning and other is not source:
                raise ValueError(f"{name} is in both {other.path} and {source.path}. Rename one")
