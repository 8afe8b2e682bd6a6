"""`--bfloat16`: mixed precision for an encoder, whose convolutions are most of the work."""

import argparse
import functools

import torch
from torch import Tensor, nn

from common.settings import FlagParser, on_atari


def add_bfloat16_flag(parser: FlagParser) -> None:
    add, switch = parser.group("on Atari", on_atari), argparse.BooleanOptionalAction
    add("--bfloat16", action=switch, default=False, help="for the encoder, if the device has it")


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
