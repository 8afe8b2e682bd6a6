"""A network's outputs on fixed inputs. Weights fit many networks, and this tells theirs apart."""

import copy
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.precision import use_float32
from common.spaces import Spaces

OutputsOn = Callable[[Any, Spaces, Tensor], Any]  # a script's way to call any of its networks


def copy_of(network: nn.Module) -> nn.Module:
    """A deep copy, even if a layer has kept an activation, whose graph cannot be copied."""
    kept = (value for layer in network.modules() for value in vars(layer).values())
    detached = {id(x): x.detach() for x in kept if torch.is_tensor(x) and not x.is_leaf}
    return copy.deepcopy(network, detached)


@torch.no_grad()
def probe(network: nn.Module, spaces: Spaces, outputs_on: OutputsOn) -> list[Tensor]:
    """Taken on a float32 copy on the CPU, so that it is the same anywhere and changes nothing."""
    network, rng = copy_of(network).cpu(), np.random.RandomState(0)  # whose stream is frozen
    use_float32(network)
    observations = torch.from_numpy(rng.randint(256, size=(4, *spaces.observation)).astype("B"))
    layer: Any
    for layer in network.modules():
        if hasattr(layer, "spread"):  # a Normalizer, perhaps a bundle's: stay within its range
            observations = layer.mean + layer.spread * (observations / 64 - 2)
            break
    if spaces.mask:  # an illegal action's score would hide any difference
        observations[:, -spaces.mask :] = 1
    with torch.random.fork_rng(devices=[]):  # a network may draw noise
        torch.default_generator.manual_seed(0)
        outputs = outputs_on(network, spaces, observations)
    return [y for y in (outputs if isinstance(outputs, tuple) else [outputs]) if torch.is_tensor(y)]


def signature(
    networks: dict[str, nn.Module], spaces: Spaces, outputs_on: OutputsOn
) -> dict[str, Any]:
    """For a checkpoint: the name of the script's file, and a probe of each network."""
    probes = {name: probe(network, spaces, outputs_on) for name, network in networks.items()}
    return {"trained_by": os.path.basename(outputs_on.__code__.co_filename), "probes": probes}
