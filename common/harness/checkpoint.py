"""Checkpoints: plain data, written whole or not at all, and read without running any code."""

import contextlib
import io
import json
import os
import re
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from common.errors import RunError, UsageError
from common.harness.exits import NotFiniteError
from common.harness.migrate import FORMAT, up_to_date
from common.probe import OutputsOn, probe
from common.spaces import Spaces

KEYS = {"script": str, "config": dict, "step": int, "spaces": dict, "model": dict}
KEYS |= {"trained_by": str, "probes": dict}


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Replace `path` in one move, so that a kill or a full disk leaves the old file as it was."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        for _ in range(20):  # Windows refuses while another program is reading the old file
            with contextlib.suppress(PermissionError):
                return os.replace(partial, path)
            time.sleep(0.1)
        os.replace(partial, path)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def plain(value: Any) -> Any:
    """A NumPy number or array as Python's own, since a checkpoint with one would not load."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def as_json(settings: Any, **options: Any) -> str:
    """Whatever JSON has no form for, such as a Path, becomes its text."""
    return json.dumps(
        settings, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x), **options
    )


def read_plain_data(file: Any, mmap: bool = False) -> Any:
    """Runs no code. NumPy's floats are let through, since the first release could save them."""
    if isinstance(file, Path):
        with zipfile.ZipFile(file) as archive:
            if archive.testzip():  # torch itself skips the checksums
                raise zipfile.BadZipFile
    floats = [
        np.float64(0).__reduce__()[0],
        np.dtype,
        np.dtypes.Float64DType,
        np.dtypes.Float32DType,
    ]
    with torch.serialization.safe_globals(floats):  # type: ignore[arg-type]
        return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)


def copy_to_cpu(value: Any, name: str) -> Any:
    """A copy as plain data on the CPU. A NaN is refused: it must not replace a good checkpoint."""
    if isinstance(value, dict):
        return {plain(key): copy_to_cpu(item, f"{name}/{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [copy_to_cpu(item, name) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, torch.Tensor):
        value = value.to("cpu", copy=True)
        if not value.isfinite().all():
            raise NotFiniteError(f"NaN or infinity in {name}, which was not saved")
    return plain(value)


def save_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(copy_to_cpu({"format": FORMAT, **contents}, path.name), buffer)
    try:
        read_plain_data(io.BytesIO(buffer.getvalue()))
    except Exception as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise RunError(
            f"{path} was not replaced: it would hold {culprit[1] if culprit else 'an object'}, "
            "which does not load. A state_dict may hold only tensors and plain data"
        ) from error
    write_atomically(path, buffer.getvalue())


def agent_file(path: str | Path) -> Path:
    """A run folder stands for its best.pt, or for its latest.pt if it has none yet."""
    files = [Path(path, name) for name in ("best.pt", "latest.pt")]
    return next(filter(Path.is_file, files), Path(path))


def load_checkpoint(path: str | Path, script: str | None = None) -> dict[str, Any]:
    """Read a checkpoint, of `script` if that is given, or say why the file is not one."""
    if not Path(path).is_file():
        raise UsageError(f"there is no checkpoint file at {path}. Name one, such as RUN/latest.pt")
    try:
        checkpoint: dict[str, Any] = read_plain_data(Path(path))
        newer = checkpoint["format"] > FORMAT
        checkpoint = up_to_date(checkpoint)
        if not newer and not all(isinstance(checkpoint[k], kind) for k, kind in KEYS.items()):
            raise TypeError
    except Exception as error:
        raise UsageError(
            f"{path} is cut short, damaged or not an rl-scripts checkpoint. Use another copy"
        ) from error
    if newer:
        raise UsageError(
            f"{path} has format {checkpoint['format']} and this version reads up to {FORMAT}. "
            "Upgrade rl-scripts"
        )
    if script and checkpoint["script"] != script:
        raise UsageError(f"{path} is a checkpoint of {checkpoint['script']}.py. Use that script")
    return checkpoint


def restore(part: Any, checkpoint: dict[str, Any], name: str, outputs_on: OutputsOn) -> None:
    """Load a network or an optimiser. A network must then compute what it did when it was saved."""
    try:
        part.load_state_dict(checkpoint[name])
    except (KeyError, RuntimeError, ValueError) as error:
        raise another_network(checkpoint, f"its '{name}' does not fit") from error
    if name in checkpoint["probes"]:
        then, now = (
            checkpoint["probes"][name],
            probe(part, Spaces(**checkpoint["spaces"]), outputs_on),
        )
        for old, new in zip(then, now, strict=False):
            # Far above what processors and libraries differ by, and far below what an edit does.
            if (
                old.shape != new.shape
                or not (old - new).abs().max() <= 1e-3 * old.abs().max() + 1e-7
            ):
                raise another_network(checkpoint, f"its '{name}' computes something else here")


def another_network(checkpoint: dict[str, Any], problem: str) -> UsageError:
    trainer = checkpoint["trained_by"] or f"an edited copy of {checkpoint['script']}.py"
    return UsageError(
        f"the checkpoint is of another network: {problem}. It was trained by {trainer}, so use "
        "that script as it was then. tools/export.py takes it as --script"
    )


def check_spaces(checkpoint: dict[str, Any], spaces: Spaces) -> None:
    """Refuse an environment that sees or acts otherwise than the one the agent learned in."""
    then, now = (
        {name: fact for name, fact in facts.items() if fact and name != "parts"}
        for facts in (checkpoint["spaces"], spaces._asdict())
    )
    if then != now:
        raise UsageError(
            f"the checkpoint was trained on {checkpoint['config']['env']} {then}, "
            f"but this environment has {now}. Use a version of the same task"
        )
