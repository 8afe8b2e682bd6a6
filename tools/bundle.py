"""Write a script, and the modules of common/ that it needs, as one file.

python tools/bundle.py ddqn_atari.py -o my_ddqn.py
"""

import argparse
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
    common_modules,
    names,
    needed_modules,
)

SCRIPTS = ["a2c_atari", "a3c_continuous", "a3c_discrete", "ddqn_atari", "rdpg"]
AS_A_SCRIPT = 'if __name__ == "__main__"'
NOT_IN_A_NOTEBOOK = ' and "__file__" in globals() and "get_ipython" not in globals()'


def section(module: Source) -> str:
    return f"# --- {module.doc.partition(chr(10))[0]}\n\n\n{module.body}"


def docstring_of(script: Source, file_name: str) -> str:
    text = re.sub(r"\n\nAs one file: .*", "", script.docstring).replace(script.path.name, file_name)
    note = '\n\nPlumbing comes first. To skip it, search for THE ALGORITHM.\n"""\n'
    return re.sub(r'\s*"""\s*$', note, text)


def bundle(script: Source, file_name: str) -> str:
    """The header, all the imports as one block, the plumbing, and then the script."""
    check_imports(script, available := common_modules(script))
    check_clashes(script, modules := needed_modules(script, available))
    used = set().union(*(names(source.tree) for source in [script, *modules]))
    used |= {bound_name(alias) for node in script.imports for alias in node.names}
    settings = "".join(f"\n{script.text_of(node)}" for node in script.settings)
    imports = import_block([script, *modules], used, settings)
    body = script.body.replace(f"\n{AS_A_SCRIPT}:", f"\n{AS_A_SCRIPT}{NOT_IN_A_NOTEBOOK}:")
    blocks = [*map(section, modules), f"# {'=' * 41} THE ALGORITHM {'=' * 42}\n\n{body}"]
    code = f"{docstring_of(script, file_name)}\n{imports}\n" + "\n\n\n".join(blocks) + "\n"
    return header(code, script) + code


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
    parser.add_argument("--bare", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--force", action="store_true", help="replace that file if it differs")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        if args.bare:
            raise ValueError("leave out --bare, and give the file --run-dir in place of --save")
        path = find_script(args.script)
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
