"""Discrete actions that have several dials, or that are not all legal."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from common.spaces import Spaces

MASK = "action_mask"
IN_OBSERVATION, IN_INFO, BY_METHOD = f'observation["{MASK}"]', f'info["{MASK}"]', "action_masks()"
ILLEGAL = -1e9  # an illegal action's score. It is finite, so that 0 * log 0 is 0


def find_mask(env: gym.Env) -> tuple[str, Any]:
    """Start an episode, and say where the environment keeps its mask, and what that is now."""
    observation, info = env.reset(seed=0)
    for source in IN_OBSERVATION, IN_INFO, BY_METHOD:
        if (mask := mask_from(source, env, observation, info)) is not None:
            return source, mask
    return "", None


def mask_from(source: str, env: gym.Env, observation: Any, info: Any) -> Any:
    if source == BY_METHOD:
        method = env.has_wrapper_attr("action_masks") and env.get_wrapper_attr("action_masks")
        return method() if callable(method) else None
    holder = info if source == IN_INFO else observation
    return holder.get(MASK) if isinstance(holder, Mapping) else None


def flat_mask(mask: Any, spaces: Spaces) -> np.ndarray:
    """True for each legal value of each dial, or for each legal combination."""
    in_parts = isinstance(mask, tuple | list) and any(map(np.ndim, mask[:1]))  # of any sizes
    flat = np.concatenate([*map(np.ravel, mask)]) if in_parts else np.ravel(mask)
    sizes = [spaces.mask] if spaces.mask else sorted({spaces.scores, spaces.actions})
    # Gymnasium's form for MultiBinary is 0 for off, 1 for on and 2 for either. With no 2 in the
    # first mask, a 1 could as well mean that the switch may be on.
    if set(spaces.dials) == {2} and flat.size == len(spaces.dials) and (spaces.mask or 2 in flat):
        flat = np.stack([flat != 1, flat != 0], axis=1).ravel()
    if flat.size not in sizes:
        raise ValueError(f"it has {flat.size} entries, not {' or '.join(map(str, sizes))}")
    if flat.dtype != bool and not ((flat == 0) | (flat == 1)).all():
        raise ValueError("each entry must be 1 for legal or 0 for illegal")
    return flat.astype(bool)


def has_legal_action(observations: np.ndarray, spaces: Spaces) -> np.ndarray:
    """(N,) for flat observations that end with their masks."""
    dials = spaces.dials[:-1] if spaces.mask == spaces.scores else []
    masks, starts = observations[:, -spaces.mask :], np.cumsum([0, *dials])
    return np.add.reduceat(masks, starts, axis=1).min(axis=1) > 0


class ActionScores(nn.Module):
    """A head's (N, spaces.scores) outputs to (N, A) logits or Q-values.

    With several dials a combination scores the sum of its parts, so what is learned about one
    carries over to the others. An action that the observation's mask forbids scores ILLEGAL.
    """

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.spaces = spaces
        if spaces.dials:  # (scores, A): 1 where a combination has that value of that dial
            values = np.unravel_index(np.arange(spaces.actions), spaces.dials)
            rows = [np.arange(n)[:, None] == x for n, x in zip(spaces.dials, values, strict=True)]
            self.parts = nn.Buffer(torch.tensor(np.concatenate(rows)).float(), persistent=False)

    def forward(self, scores: Tensor, observation: Tensor) -> Tensor:
        if self.spaces.dials:
            scores = scores @ self.parts.to(scores.device)
        if not self.spaces.mask:
            return scores
        illegal = observation[:, -self.spaces.mask :].to(scores.device) == 0
        if self.spaces.dials and self.spaces.mask == self.spaces.scores:
            illegal = illegal.float() @ self.parts.to(scores.device) > 0
        return scores.masked_fill(illegal, ILLEGAL)

    def random(self, observation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(N,) legal actions, each as likely as any other."""
        if not self.spaces.mask:
            return rng.integers(self.spaces.actions, size=len(observation))
        scores = self(torch.zeros(len(observation), self.spaces.scores), torch.tensor(observation))
        return np.argmax(scores.numpy() + rng.random(scores.shape), axis=1)
