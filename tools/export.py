"""Take the agent out of a checkpoint: as an .onnx graph, or as a .pt with only what --eval needs.

python tools/export.py runs/pong -o pong.onnx
python tools/export.py runs/pong/latest.pt -o pong.pt
python tools/export.py runs/mine --script mine.py -o mine.onnx
"""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from common.checkpoint import load_checkpoint, replacing, write_file
from common.cli import WITHHELD, is_harmless, refuse, with_exit_code
from common.utils import UsageError
from tools.exporting.onnx_graph import as_onnx

KEYS = ["format", "script", "config", "step", "spaces", "model", "trained_by", "probes"]
PATH = re.compile(r"[/\\]|^\"~|\w\.[A-Za-z]\w{1,4}\"")  # within JSON: a separator or a suffix


def for_sharing(config: dict[str, Any]) -> dict[str, Any]:
    """The settings, less any path, and less the values of a user's own environment's arguments."""

    def is_path(value: Any) -> bool:
        return bool(PATH.search(json.dumps(value, ensure_ascii=False)))

    shared = {name: None if is_path(value) else value for name, value in config.items()}
    given, public = (config["env_kwargs"] or {}).items(), is_harmless(config)
    kwargs = {name: x if public and not is_path(x) else WITHHELD for name, x in given}
    task = {"env": config["env"], "env_kwargs": kwargs or None}
    return shared | task | {"run_dir": None, "init_from": None}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("checkpoint", type=Path, help="a file, or a run folder for its best.pt")
    parser.add_argument("--script", type=Path, help="for ONNX: the edited script that trained it")
    parser.add_argument(
        "-o", "--out", type=Path, required=True, help="a file that is not there yet"
    )
    parser.error = refuse  # type: ignore[method-assign]
    return parser


@with_exit_code
def main(argv: Sequence[str] | None = None) -> None:
    args = make_parser().parse_args(argv)
    if args.out.exists():
        raise UsageError(f"{args.out} exists. Remove it, or choose another name")
    if args.out.suffix.lower() == ".onnx":
        graph = as_onnx(args.checkpoint, args.script)
        with replacing(args.out) as partial:
            partial.write_bytes(graph)
    else:
        checkpoint = load_checkpoint(args.checkpoint)
        checkpoint["config"] = for_sharing(checkpoint["config"])
        write_file(args.out, {key: checkpoint[key] for key in KEYS})


if __name__ == "__main__":
    sys.exit(main())
