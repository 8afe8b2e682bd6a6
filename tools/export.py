"""Take the agent out of a checkpoint: as an .onnx graph, or as a .pt with only what --eval needs.

python tools/export.py runs/pong -o pong.onnx
python tools/export.py runs/pong/latest.pt -o pong.pt
python tools/export.py runs/mine --script mine.py -o mine.onnx
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from common.errors import UsageError
from common.harness.checkpoint import (
    KEYS,
    agent_file,
    load_checkpoint,
    save_checkpoint,
    write_atomically,
)
from common.harness.env_kwargs import for_sharing
from common.harness.exits import exit_code
from tools.exporting.onnx_graph import as_onnx


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("checkpoint", type=Path, help="a file, or a run folder for its best.pt")
    parser.add_argument("--script", type=Path, help="for ONNX: the edited script that trained it")
    parser.add_argument(
        "-o", "--out", type=Path, required=True, help="a file that is not there yet"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        if args.out.exists():
            raise UsageError(f"{args.out} exists. Remove it, or choose another name")
        if args.out.suffix.lower() == ".onnx":
            write_atomically(args.out, as_onnx(agent_file(args.checkpoint), args.script))
            return 0
        checkpoint = load_checkpoint(agent_file(args.checkpoint))
        checkpoint["config"] = for_sharing(checkpoint["config"])
        save_checkpoint(args.out, {key: checkpoint[key] for key in KEYS})
    except ValueError as error:  # a bundle has a UsageError of its own
        return exit_code(UsageError(error))
    except Exception as error:
        return exit_code(error)
    return 0


if __name__ == "__main__":
    sys.exit(main())
