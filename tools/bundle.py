"""Write a script, and just the parts of common/ that it needs, as one file.

python tools/bundle.py ddqn_atari.py --bare -o mine.py
python tools/bundle.py ddqn_atari.py -o my_ddqn.py
"""

import argparse
import ast
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tools.bundling.linker import ROOT, Linker, refuse_clashes
from tools.bundling.preamble import DISTRIBUTIONS, header, import_block, required_modules  # noqa: F401
from tools.bundling.source import (
    Import,
    Source,
    bound_name,
    defined_by,
    in_common,  # noqa: F401
    names,
    needed_to_define,
    sets_environment,
)

SCRIPTS = ["a2c_atari", "a3c_continuous", "a3c_discrete", "ddqn_atari", "rdpg"]
MARK = "# ---- Running it"  # the line between a script's two halves
IMPORT_BY_NAME = r"[\w.]*import\w*\('common\b"  # importlib.import_module, or __import__
Parts = dict[Source, list[ast.stmt]]


def add_dependencies(source: Source, found: dict[str, Source]) -> None:
    """Add the modules that `source` needs, each after those that it needs in turn."""
    linker = Linker()
    linker.take_for(source, names(source.tree))
    for module in linker.order:
        found.setdefault(module.path.relative_to(ROOT).as_posix(), module)


def refuse_what_would_be_missing(script: Source, nodes: Iterable[ast.stmt]) -> None:
    """A bundle holds common/ and nothing else from beside the script."""
    for node in (node for statement in nodes for node in ast.walk(statement)):
        if isinstance(node, ast.ImportFrom) and node.level:
            raise script.refusal(node, "cannot bundle a relative import. Start it with common")
        if isinstance(node, ast.Call) and re.match(IMPORT_BY_NAME, ast.unparse(node)):
            raise script.refusal(node, "cannot bundle this import. Use: from common... import")
        for module in set(required_modules(node) if isinstance(node, Import) else []) - {"common"}:
            folders = script.path.parent, ROOT
            if any([*f.glob(f"{module}.py"), *f.glob(f"{module}/*.py")] for f in folders):
                problem = f"the bundle would not run without {module}. Paste in what it needs"
                raise script.refusal(node, problem)


def code_of(source: Source, nodes: list[ast.stmt]) -> str:
    """The statements as they were written, two blank lines from a definition."""
    code, after_definition = "", False
    for node in nodes:
        text = re.sub(r"(?m)^(#.*\n\n\n)\n+", r"\1", source.statements[node], count=1)
        is_definition = hasattr(node, "decorator_list")
        gap = "\n\n" if is_definition or after_definition else "\n" * text.startswith("\n")
        code, after_definition = code + gap + text.lstrip("\n"), is_definition
    return code.strip("\n")


def sections(parts: Parts) -> list[str]:
    """Each module's statements, under the first line of its docstring."""
    blocks = []
    for module, nodes in parts.items():
        if nodes:
            title = (module.doc or module.path.name).splitlines()[0]
            blocks.append(f"# --- {title}\n{code_of(module, nodes)}")
    return blocks


def assemble(
    script: Source, docstring: str, parts: Parts, blocks: list[str], startup: Source | None = None
) -> str:
    """The whole file. `parts` has every statement that the blocks hold."""
    refuse_what_would_be_missing(script, [*script.imports, *parts[script]])
    refuse_clashes(parts, script)
    settings = [node for node in script.statements if is_setting(script, node)]
    used = set().union(*(names(node) for nodes in [*parts.values(), settings] for node in nodes))
    imported = {bound_name(alias) for node in script.imports for alias in node.names}
    used |= imported - names(script.tree)  # imported for what importing does, such as to register
    first, sources = "".join(script.statements[node] for node in settings), list(parts)
    if startup:  # it has to run before the libraries load
        first += f"\n\n# ruff: noqa: E402\n{code_of(startup, list(startup.statements))}\n"
        used, sources = used | names(startup.tree), [*sources, startup]
    imports = import_block(sources, used, first)
    gap = "\n\n" if re.match(r"(#.*\n)*(class|def|@)", blocks[0]) else "\n"
    code = f"{docstring}\n{imports}{gap}" + "\n\n\n".join(blocks) + "\n"
    return header(code, script) + code


def is_setting(script: Source, node: ast.stmt) -> bool:
    """Whether this sets an environment variable that a later import is meant to see."""
    return sets_environment(node) and any(node.lineno < later.lineno for later in script.imports)


def renamed_docstring(script: Source, file_name: str) -> str:
    without_bundling = re.sub(r"\n\nAs one file: .*", "", script.docstring)
    return without_bundling.replace(script.path.name, file_name)


def bundle(script: Source, file_name: str) -> str:
    """The plumbing, then the script: all that the script does, in one file."""
    linker = Linker()
    unguarded = r"""(?m)^if __name__ == ["']__main__["']:"""
    guarded = 'if __name__ == "__main__" and not in_notebook(globals()):'
    text, guards = re.subn(unguarded, guarded, script.text)
    text, lookups = re.subn(r"(?m)^__getattr__ = harness\.old_script_names\(.*", "", text)
    script = Source(script.path, text)

    own = [node for node in script.statements if not is_setting(script, node)]
    linker.take_for(script, names(script.tree))
    if guards:
        linker.take("in_notebook")
    if lookups and (found := re.search(r'(?m)^SCRIPT = "(\w+)"', text)):
        for old, new in linker.common.table("SCRIPT_NAMES").get(found[1], {}).items():
            if not any(old in defined_by(node) for node in own):
                linker.take_as(old, new)

    note = '\n\nPlumbing comes first. To skip it, search for THE ALGORITHM.\n"""\n'
    docstring = re.sub(r'\s*"""\s*$', note, renamed_docstring(script, file_name))
    parts = linker.parts()
    algorithm = f"# {'=' * 41} THE ALGORITHM {'=' * 42}\n\n{code_of(script, own)}"
    startup = linker.common.modules["common.startup"] if "import common.startup" in text else None
    blocks = [*sections(parts), algorithm]
    return assemble(script, docstring, parts | {script: own}, blocks, startup)


def upper_half(script: Source) -> list[ast.stmt]:
    marks = [i for i, line in enumerate(script.text.split("\n"), 1) if line.startswith(MARK)]
    if not marks:
        raise ValueError(f"{script.path} has no line '{MARK}' to show where the algorithm ends")
    above = [node for node in script.statements if node.lineno < marks[0]]
    below = [node for node in script.statements if node.lineno > marks[0]]
    only_below = set().union(*map(defined_by, below)) - set().union(*map(defined_by, above))
    for node in above:
        for use in (use for use in ast.walk(node) if isinstance(use, ast.Name)):
            if use.id in only_below and use.id not in local_names(node):
                raise script.refusal(use, f"{use.id} is defined below '{MARK}'. Move it above")
    return [node for node in above if not is_setting(script, node)]


def local_names(node: ast.stmt) -> set[str]:
    arguments = {inner.arg for inner in ast.walk(node) if isinstance(inner, ast.arg)}
    inner_names = (inner for inner in ast.walk(node) if isinstance(inner, ast.Name))
    return arguments | {name.id for name in inner_names if isinstance(name.ctx, ast.Store)}


def short_main(script: Source, algorithm: list[ast.stmt]) -> Source:
    """The text of bare_main.py, with the `train` that suits the script."""
    text = (ROOT / "tools" / "bundling" / "bare_main.py").read_text(encoding="utf-8")
    learn = next((node for node in algorithm if "learn" in defined_by(node)), None)
    if '"--processes"' in code_of(script, algorithm):  # there `learn` itself counts the steps
        text = re.sub(r"(?s)def train\(.*?\n\n\n", "", text).replace("train_with_workers", "train")
        text = text.replace("    add_device_flag(parser)\n", "")
        text = re.sub(r" +step \+= steps.*\n", "", text).replace("steps, episodes,", "_, episodes,")
        if learn and "rank" not in local_names(learn):
            text = text.replace("step, rank)", "step)")
    else:
        text = re.sub(r"(?s)def (work|train_with_workers)\(.*?\n\n\n", "", text)
        text = text.replace(', name: str = ""', "").replace("{name}", "")
    defined = set().union(*map(defined_by, algorithm))
    stand_ins = re.findall(r"from a3c_continuous import (.*)", text)[0]
    if missing := sorted(set(stand_ins.split(", ")) - defined):
        raise ValueError(f"{script.path} must define {', '.join(missing)} above '{MARK}'")
    text = re.sub(r"from a3c_continuous .*", "from __future__ import annotations", text)
    return Source(ROOT / "tools" / "bundling" / "bare_main.py", text)


def without_harness_flags(script: Source, file_name: str, flags: set[str]) -> str:
    """The docstring, whose commands a bare file can run."""
    lines = []
    for line in renamed_docstring(script, file_name).splitlines(keepends=True):
        if line.lstrip().startswith("python "):
            if " --eval " in line:
                continue
            line = re.sub(r"--run-dir \S+", "--save agent.pt", line)
            for flag in flags:
                line = re.sub(rf" {flag}(?![\w-])( [^-\s]\S*)?", "", line)
        lines.append(line)
    return "".join(lines)


def hoisted(parts: Parts, algorithm: list[ast.stmt]) -> set[ast.stmt]:
    """What must stand before the algorithm after all, such as a class that it derives from."""
    everything = [*algorithm, *(node for nodes in parts.values() for node in nodes)]
    needed = set().union(*map(needed_to_define, algorithm))
    early: set[ast.stmt] = set()
    while found := [node for node in everything if node not in early and defined_by(node) & needed]:
        early.update(found)
        needed = needed.union(*map(names, found))
    return early - set(algorithm)


def reading_order(parts: Parts) -> list[Source]:
    """What a reader of the algorithm looks up first, if all is from the core and so can move."""
    modules = "step frame_replay episode_replay shared_adam normalizer atari envs discrete_envs "
    modules += "ids machine errors flags"
    order = [ROOT / "common" / f"{name}.py" for name in modules.split()]
    if any(module.path not in order for module in parts):
        return list(parts)
    return sorted(parts, key=lambda module: order.index(module.path))


def bare(script: Source, file_name: str) -> str:
    """The algorithm, then the parts of the core that it uses, then a short main."""
    linker, algorithm = Linker(), upper_half(script)
    ending = short_main(script, algorithm)
    linker.take_for(script, set().union(*map(names, algorithm)))
    linker.take_for(ending, names(ending.tree))

    harness_flags = set(re.findall(r'add\("(--[\w-]+)', linker.common.homes["Parser"].text))
    for node in (node for node in algorithm if "PRESETS" in defined_by(node)):
        for setting in (flag[2:].replace("-", "_") for flag in harness_flags):
            line = rf'(?m)^ +"{setting}": [\w.]+,\n'
            script.statements[node] = re.sub(line, "", script.statements[node])

    core = linker.parts()
    early = hoisted(core, algorithm)
    before = {module: [n for n in nodes if n in early] for module, nodes in core.items()}
    after = {module: [n for n in core[module] if n not in early] for module in reading_order(core)}
    plumbing = f"# {'=' * 19} The algorithm ends above. What follows is plumbing. {'=' * 20}"
    blocks = [*sections(before), code_of(script, algorithm), plumbing]
    blocks += sections(after | {ending: list(ending.statements)})
    parts = core | {script: algorithm, ending: list(ending.statements)}
    return assemble(script, without_harness_flags(script, file_name, harness_flags), parts, blocks)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("script", type=Path, help=f"one of {', '.join(SCRIPTS)}, or your own copy")
    parser.add_argument("-o", "--out", type=Path, required=True, help="the file to write")
    parser.add_argument("--bare", action="store_true", help="no run folder, resume or evaluation")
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
        text = (bare if args.bare else bundle)(Source(path), args.out.name)
        if args.out.exists() and not args.force and args.out.read_bytes() != text.encode():
            raise ValueError(f"{args.out} exists and may hold your changes. --force replaces it")
        args.out.write_bytes(text.encode())
    except (OSError, ValueError, SyntaxError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
