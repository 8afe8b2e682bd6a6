"""Write a script, and the modules of common/ that it needs, as one file.

python tools/bundle.py ddqn_atari.py --bare -o mine.py
python tools/bundle.py ddqn_atari.py -o my_ddqn.py
"""

import argparse
import ast
import re
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tools.bundling.preamble import header, import_block
from tools.bundling.source import (
    ROOT,
    Source,
    bound_name,
    check_clashes,
    check_imports,
    defined_by,
    names,
    needed_modules,
    needed_to_define,
)

SCRIPTS = ["a2c_atari", "a3c_continuous", "a3c_discrete", "ddqn_atari", "rdpg"]
MARK = "# ---- Running it"  # the line between a script's two halves
FOR_A_BARE_FILE = {"SCRIPT", "PRESETS", "add_flags", "build_envs", "build_agent", "learn"}


def section(module: Source) -> str:
    return f"# --- {module.doc.splitlines()[0]}\n\n\n{module.body}"


def assemble(script: Source, others: list[Source], top: str, blocks: list[str]) -> str:
    """The header, `top`, all the imports as one block, and then the blocks of code."""
    check_clashes(script, others)
    used = set().union(*(names(source.tree) for source in [script, *others]))
    used |= {bound_name(alias) for node in script.imports for alias in node.names}
    settings = "".join(f"\n{script.text_of(node)}" for node in script.settings)
    imports = import_block([script, *others], used, settings)
    code = f"{top}\n{imports}\n" + "\n\n\n".join(blocks) + "\n"
    return header(code, script) + code


def renamed_docstring(script: Source, file_name: str) -> str:
    without_bundling = re.sub(r"\n\nAs one file: .*", "", script.docstring)
    return without_bundling.replace(script.path.name, file_name)


def bundle(script: Source, file_name: str) -> str:
    """The plumbing, then the script: all that the script does, in one file."""
    check_imports(script)
    modules = needed_modules(script)
    note = '\n\nPlumbing comes first. To skip it, search for THE ALGORITHM.\n"""\n'
    docstring = re.sub(r'\s*"""\s*$', note, renamed_docstring(script, file_name))
    algorithm = f"# {'=' * 41} THE ALGORITHM {'=' * 42}\n\n{script.body}"
    return assemble(script, modules, docstring, [*map(section, modules), algorithm])


def upper_half(script: Source) -> Source:
    above, mark, _ = script.text.partition(f"\n{MARK}")
    if not mark:
        raise ValueError(f"{script.path} has no line '{MARK}' to show where the algorithm ends")
    upper = Source(script.path, above)
    if missing := sorted(FOR_A_BARE_FILE - upper.defined):
        raise ValueError(f"{script.path} must define {', '.join(missing)} above '{MARK}'")
    below = globals_of(script) - globals_of(upper)
    for node in upper.statements:
        for use in (use for use in ast.walk(node) if isinstance(use, ast.Name)):
            if use.id in below and use.id not in local_names(node):
                raise script.refusal(use, f"{use.id} is defined below '{MARK}'. Move it above")
    check_imports(upper)
    unneeded = names(script.tree) - names(upper.tree)  # an import that neither half uses stays
    for node in upper.imports:
        node.names = [alias for alias in node.names if bound_name(alias) not in unneeded]
    return upper


def globals_of(source: Source) -> set[str]:
    return source.defined | {alias.name for link in source.links for alias in link.names}


def local_names(node: ast.stmt) -> set[str]:
    arguments = {inner.arg for inner in ast.walk(node) if isinstance(inner, ast.arg)}
    inner_names = (inner for inner in ast.walk(node) if isinstance(inner, ast.Name))
    return arguments | {name.id for name in inner_names if isinstance(name.ctx, ast.Store)}


def short_main(script: Source) -> list[Source]:
    train = "bare_train_a3c" if '"--processes"' in script.text else "bare_train"
    joined = "common", "tools", *SCRIPTS
    folder = ROOT / "tools" / "bundling"
    return [Source(folder / f"{name}.py", joined=joined) for name in (train, "bare_main")]


def without_harness_flags(docstring: str) -> str:
    """With only the commands that a bare file can run."""
    docstring = re.sub(r"(?m)^ +python .* --eval .*\n| --target-return \S+", "", docstring)
    return re.sub(r"--run-dir \S+", "--save agent.pt", docstring)


def bare(script: Source, file_name: str) -> str:
    """The algorithm, then the modules of the core that it uses, then a short main."""
    upper = upper_half(script)
    if "outputs_on" not in script.defined:
        raise ValueError(f"{script.path} must define outputs_on, which --save needs")
    ending = short_main(upper)
    core = needed_modules(upper, *ending)
    divider = f"# {'=' * 19} The algorithm ends above. What follows is plumbing. {'=' * 20}"
    blocks = [upper.body, divider, *map(section, core)]
    as_it_loads = set().union(*map(needed_to_define, upper.statements))
    if any(as_it_loads & module.defined for module in core):  # as by deriving from a class
        blocks = [*map(section, core), upper.body, divider]
    upper.imports += Source(script.path, "from __future__ import annotations").imports
    docstring = without_harness_flags(renamed_docstring(script, file_name))
    for node in script.statements:  # all that --save needs of the lower half
        if "outputs_on" in defined_by(node) - upper.defined:
            blocks.append(script.text_of(node).strip())
    return assemble(upper, core + ending, docstring, [*blocks, *map(section, ending)])


def find_script(name: Path) -> Path:
    """The user's own file, or one of ours by its bare name."""
    ours = ROOT / f"{name.name.removesuffix('.py').replace('-', '_')}.py"
    if not (name.is_file() or (len(name.parts) == 1 and ours.stem in SCRIPTS)):
        raise ValueError(f"there is no script {name}. Name a file, or one of {', '.join(SCRIPTS)}")
    return name if name.is_file() else ours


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
    try:
        path = find_script(args.script)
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
