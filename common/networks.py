"""Where a network runs, in which mode and precision, and how it is copied."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.utils import UsageError


def source_file(network: nn.Module) -> Path:
    return Path(type(network).forward.__code__.co_filename)


def copy_of(network: nn.Module) -> nn.Module:
    """A deep copy, even if a layer has kept an activation, whose graph cannot be copied."""
    kept = (value for layer in network.modules() for value in vars(layer).values())
    detached = {id(x): x.detach() for x in kept if torch.is_tensor(x) and not x.is_leaf}
    return copy.deepcopy(network, detached)


def copy_sharing_statistics(network: nn.Module) -> Any:
    """It has its own weights, and the very same buffers: the normaliser's, and any BatchNorm's."""
    return copy.deepcopy(network, {id(buffer): buffer for buffer in network.buffers()})


@contextlib.contextmanager
def evaluation_mode(network: nn.Module) -> Iterator[None]:
    """No gradients and no Dropout, and BatchNorm uses its running statistics."""
    training = [vars(layer) for layer in network.modules() if layer.training]
    for layer in training:
        layer["training"] = False  # as `eval` does, in a third of the time
    with torch.no_grad():
        yield
    for layer in training:
        layer["training"] = True


def pick_device(name: str) -> str:
    if name in ("cuda", "mps") and not getattr(torch, name).is_available():
        raise UsageError(f"--device {name}: torch finds no such device. Use --device cpu")
    return ("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name


def layout_on(device: str) -> torch.memory_format:
    """That in which convolutions are quickest. On MPS torch has bugs with channels_last."""
    return torch.contiguous_format if device == "mps" else torch.channels_last


def place_on(device: str, network: Any) -> None:
    network.to(pick_device(device), memory_format=layout_on(device))


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16"))


def under_autocast(encoder: nn.Module, inputs: Tensor) -> Tensor:
    """A batch of one stays in float32, since converting the weights costs more than it saves."""
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=len(inputs) > 1):
        return type(encoder).forward(encoder, inputs).float()


def use_bfloat16(encoder: nn.Module) -> None:
    """Only its arithmetic changes. Its weights and its output stay float32."""
    if has_bfloat16(next(encoder.parameters()).device):
        encoder.forward = functools.partial(under_autocast, encoder)  # a copy then calls itself


def use_float32(network: nn.Module) -> None:
    for layer in network.modules():
        if getattr(layer.forward, "func", None) is under_autocast:
            del layer.forward
