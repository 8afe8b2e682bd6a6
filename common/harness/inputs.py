"""Turns an observation from the user's own program into what a saved network takes."""

import contextlib
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from common.actions import MASK, flat_mask, has_legal_action
from common.images import images_first
from common.spaces import Spaces


def looks_rescaled(pixels: np.ndarray) -> bool:
    return not (pixels.min() >= 0 and pixels.max() <= 255) or bool(0 < pixels.max() <= 1)


def as_frames(observation: Any, shape: Sequence[int]) -> np.ndarray:
    """A stack of Atari frames, as a batch of one."""
    frames = np.array([observation])
    wanted = (
        f"the policy takes uint8 frames, 0 to 255, of shape {tuple(shape)} with the oldest first"
    )
    if frames.shape[1:] != tuple(shape):
        raise ValueError(f"{wanted}, not of shape {frames.shape[1:]}")
    if frames.dtype == np.uint8:
        return frames
    if looks_rescaled(frames):
        raise ValueError(f"{wanted}, not {frames.dtype} from {frames.min():g} to {frames.max():g}")
    return frames.astype(np.float32)


def flattened_part(observation: Any, fact: dict[str, Any]) -> np.ndarray:
    name, shape = "observation" + "".join(f"[{k!r}]" for k in fact["path"]), tuple(fact["shape"])
    try:
        value = np.asarray(functools.reduce(operator.getitem, fact["path"], observation))
    except (LookupError, TypeError):
        raise ValueError(f"the policy takes {name}, which this observation lacks") from None
    if value.squeeze().shape != tuple(side for side in shape if side != 1):
        raise ValueError(f"the policy takes {name} of shape {shape}, not {value.shape}")
    if fact.get("pixels") and value.dtype.kind == "f" and looks_rescaled(value):
        found = f"{value.dtype} from {value.min():g} to {value.max():g}"
        raise ValueError(f"the policy takes {name} as uint8, 0 to 255, not {found}")
    if "choices" not in fact:
        return value.ravel()
    chosen = zip(value.ravel() - fact["first"], fact["choices"], strict=True)
    one_hot = np.concatenate([np.arange(choices) == choice for choice, choices in chosen])
    if one_hot.sum() < value.size:
        raise ValueError(f"{name} is {value}, which is outside the space that the policy learned")
    return one_hot


def as_mask(observation: Any, mask: Any, spaces: Spaces) -> np.ndarray:
    """A batch of one, which is empty if the agent learned without a mask."""
    if not spaces.mask:
        if mask is not None:
            raise ValueError("the policy was trained without an action_mask, and cannot obey one")
        return np.zeros((1, 0), dtype=bool)
    if mask is None and isinstance(observation, Mapping):
        mask = observation.get(MASK)
    if mask is None:
        raise ValueError("the policy was trained with a mask: call act(observation, action_mask)")
    try:
        batch = flat_mask(mask, spaces)[None]
    except ValueError as error:
        raise ValueError(f"action_mask does not fit the policy: {error}") from None
    if not has_legal_action(batch, spaces).all():
        raise ValueError("action_mask leaves no legal action")
    return batch


def as_input(observation: Any, spaces: Spaces, action_mask: Any = None) -> np.ndarray:
    """A batch of one. The observation is as the environment gives it, or flattened."""
    mask = as_mask(observation, action_mask, spaces)
    if spaces.atari:
        return as_frames(observation, spaces.observation)
    facts, size, is_flat = spaces.parts, spaces.flat_size - spaces.mask, False
    with contextlib.suppress(ValueError):  # a tuple of parts with different shapes
        is_flat = np.squeeze(observation).shape == (size,)
    if is_flat and len(facts) == 1 and not facts[0]["path"] and "choices" not in facts[0]:
        observation, is_flat = np.reshape(observation, facts[0]["shape"]), False  # to be checked
    if facts and not is_flat:
        observation = np.concatenate([flattened_part(observation, fact) for fact in facts])
    batch = np.array(observation, dtype=np.float32).reshape(1, -1)
    if batch.size != size:
        raise ValueError(
            f"the policy takes {size} numbers, not {batch.size}. As in training, apply "
            "gymnasium.spaces.flatten, and remove velocities if they were hidden"
        )
    batch = np.concatenate([batch, mask], axis=1)
    return images_first(torch.from_numpy(batch), spaces).numpy() if spaces.images else batch
