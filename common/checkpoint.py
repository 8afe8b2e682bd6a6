"""Checkpoints: plain data, written whole or not at all, and read without running any code."""

import contextlib
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.migrate import FORMAT, from_format_1, from_format_2
from common.networks import copy_of, source_file, use_float32
from common.normalize import Normalizer
from common.spaces import Spaces
from common.utils import Diverged, RunError, UsageError, say


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write to the path that this gives. A kill or a full disk leaves the old file as it was."""
    partial = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        yield partial
        with partial.open("ab") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path) as partial:
        try:
            torch.save(contents, partial)
        except RuntimeError as error:  # as torch reports a failed write
            raise RunError(f"cannot write {path}. Is the disk full?") from error
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
            raise RunError(f"{path} would not load. Save only tensors and plain data, not {unsafe}")


def read_file(path: Path, mmap: bool = False) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch itself skips the checksums
            raise zipfile.BadZipFile
    # The first release could save NumPy's floats.
    floats: Any = [np.float64(0).__reduce__()[0], np.dtype, *map(type, map(np.dtype, "fd"))]
    with torch.serialization.safe_globals(floats):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)


def plain_copy(value: Any) -> Any:
    """Plain data on the CPU. A NaN is refused: it must not replace a good checkpoint."""
    if isinstance(value, dict):
        return {key: plain_copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain_copy, value))
    if isinstance(value, Tensor):
        if not value.isfinite().all():
            raise Diverged("NaN or infinity in the weights, which were not saved")
        return value.to("cpu", copy=True)
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


@torch.no_grad()
def probe(network: nn.Module, spaces: Spaces) -> list[Tensor]:
    """Outputs on fixed inputs. Weights fit many networks, and this tells theirs from the others.

    A network whose `forward` takes more than observations has a method `probe` to supply the rest.
    """
    network, rng = copy_of(network).cpu().train(), np.random.RandomState(0)  # a frozen stream
    use_float32(network)
    observations = torch.from_numpy(rng.randint(256, size=(4, *spaces.observation)).astype("B"))
    if normalizer := next((x for x in network.modules() if isinstance(x, Normalizer)), None):
        observations = normalizer.mean + normalizer.spread * (observations / 64 - 2)
    if spaces.mask:  # an illegal action's score would hide any difference
        observations[:, -spaces.mask :] = 1
    with torch.random.fork_rng(devices=[]):  # a network may draw noise
        torch.default_generator.manual_seed(0)
        outputs = getattr(network, "probe", network)(observations)
    return [y for y in (outputs if isinstance(outputs, tuple) else [outputs]) if torch.is_tensor(y)]


def save_checkpoint(path: Path, parts: dict[str, Any], spaces: Spaces, facts: Any) -> None:
    """`parts` are the optimisers and the networks, of which "model" is the one that plays."""
    # A copy stands still, whereas workers may go on updating a network.
    networks = {name: copy_of(x) for name, x in parts.items() if isinstance(x, nn.Module)}
    contents = {name: part.state_dict() for name, part in (parts | networks).items()}
    contents["probes"] = {name: probe(network, spaces) for name, network in networks.items()}
    facts |= {"spaces": spaces._asdict(), "trained_by": source_file(parts["model"]).name}
    write_file(path, plain_copy({"format": FORMAT, **facts, **contents}))


def load_checkpoint(path: str | Path, script: str | None = None) -> dict[str, Any]:
    """A run folder stands for its best.pt, or for its latest.pt if it has none yet."""
    files = Path(path, "best.pt"), Path(path, "latest.pt"), Path(path)
    if not (file := next(filter(Path.is_file, files), None)):
        raise UsageError(f"there is no checkpoint at {path}")
    try:
        checkpoint = read_file(file)
        for step in [from_format_1, from_format_2][checkpoint["format"] - 1 :]:
            checkpoint = step(checkpoint)
        version, owner, _ = checkpoint["format"], checkpoint["script"], checkpoint["config"]["env"]
    except Exception as error:
        raise UsageError(f"{file} is cut short, damaged or not an rl-scripts checkpoint") from error
    if version > FORMAT:
        raise UsageError(f"{file} has format {version}. Upgrade rl-scripts to read it")
    if script and owner != script:
        raise UsageError(f"{file} is a checkpoint of {owner}.py. Use that script")
    return checkpoint


def restore(part: Any, checkpoint: dict[str, Any], name: str = "model") -> None:
    """Load a network or an optimiser. A network must then compute what it did when it was saved."""
    trainer = checkpoint["trained_by"] or f"an edited {checkpoint['script']}.py"
    refusal = f"the checkpoint is of another network. Use {trainer} and its flags as they were then"
    try:
        part.load_state_dict(checkpoint[name])
    except (KeyError, RuntimeError, ValueError) as error:
        raise UsageError(refusal) from error
    for weight, state in part.state.items() if isinstance(part, torch.optim.Optimizer) else ():
        for key in state.keys() - {"step"}:  # fused Adam needs the weight's layout on this device
            state[key] = torch.empty_like(weight).copy_(state[key])
    if name in checkpoint["probes"]:  # format 1 has none
        outputs = probe(part, Spaces(**checkpoint["spaces"]))
        for old, new in zip(checkpoint["probes"][name], outputs, strict=False):
            tolerance = 1e-3 * old.abs().max() + 1e-7  # far above what processors differ by
            if old.shape != new.shape or not (old - new).abs().max() <= tolerance:
                raise UsageError(refusal)


def save_replay(path: Path, replay: Any, stamp: list[int]) -> None:
    """`stamp` ties it to one checkpoint. A failure costs a warm-up, so it is only reported."""
    state = {name: torch.from_numpy(np.asarray(x)) for name, x in replay.state_dict().items()}
    path.unlink(missing_ok=True)  # the disk may not hold two
    try:
        write_file(path, state | {"stamp": stamp})
    except RunError as error:
        say(f"warning: {error}")


def load_replay(path: Path, replay: Any, stamp: list[int]) -> None:
    with contextlib.suppress(Exception):
        state = read_file(path, mmap=True)  # not into the RAM, which may hold it only once
        if state.pop("stamp") == stamp:
            return replay.load_state_dict({name: x.numpy() for name, x in state.items()})
    say(f"warning: {path.name} is missing or out of date, so the memory is refilled")
