"""Reads what an agent's network makes of one observation, and which pixels it rests on."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from common.encoder import ILLEGAL
from common.spaces import Spaces


class Thought(NamedTuple):
    bars: Any  # (A,) Q-values, probabilities, or the mean action from -1 to 1
    spread: Any = ()  # (A,) a Gaussian's standard deviation
    value: Any = math.nan
    state: Any = ()  # (units,) of a recurrent layer


# A reader takes a network's outputs. It also gives how firmly the action is preferred, as a scalar
# whose gradient is the saliency.
Reading = tuple[Thought, Tensor]


def lead(scores: Tensor) -> Tensor:
    """How far the best action is ahead of the mean of the legal ones."""
    return scores.max() - scores[scores > ILLEGAL / 2].mean()


def read_ddqn(q: Tensor) -> Reading:
    return Thought(q[0].where(q[0] > ILLEGAL / 2, math.nan), value=q.max()), lead(q)


def read_a2c(outputs: Any) -> Reading:
    logits, value, *_ = outputs
    return Thought(logits[0].softmax(dim=0), value=value[0]), lead(logits)


def read_discrete_a3c(outputs: Any) -> Reading:
    thought, preference = read_a2c(outputs)
    return thought._replace(state=outputs[2][0]), preference


def read_continuous_a3c(outputs: Any) -> Reading:
    mean, variance, value, memory, *_ = outputs
    return Thought(mean[0], variance[0].sqrt(), value[0], memory[0, 0]), mean.norm()


def read_rdpg(outputs: Any) -> Reading:
    unbounded, state, *_ = outputs
    return Thought(unbounded[0, 0].tanh(), state=state[0][0, 0] if state else ()), unbounded.norm()


READERS: dict[str, tuple[Callable[[Any], Reading], str]] = {  # with the title of the bars
    "ddqn_atari": (read_ddqn, "Q-values"),
    "a2c_atari": (read_a2c, "Policy"),
    "a3c_discrete": (read_discrete_a3c, "Policy"),
    "a3c_continuous": (read_continuous_a3c, "Action: mean and standard deviation"),
    "rdpg": (read_rdpg, "Action"),
}


def frames_of(observation: np.ndarray, spaces: Spaces) -> np.ndarray:
    """(H, W, C): Atari's stack, or the first image of any other observation."""
    if spaces.atari:
        return observation.reshape(spaces.observation).transpose(1, 2, 0)
    return observation.ravel()[: math.prod(spaces.images[0])].reshape(spaces.images[0])


def normalizer_of(network: Any) -> Any:
    return getattr(network, "history", network).normalizer  # RDPG's is in its History


def background_of(env: Any, network: Any, seed: int) -> np.ndarray | None:
    if env.spaces.atari:
        return env.mean_frame(seed)[..., None]
    return frames_of(normalizer_of(network).mean.numpy(), env.spaces) if env.spaces.images else None


def saliency(frames: np.ndarray, gradient: np.ndarray, background: np.ndarray) -> np.ndarray:
    """(H, W) the squared change in an output if the patch round each pixel showed the background.

    Greydanus et al. (2018) blur each patch and run the network again. This estimates that
    from one gradient. A blur would also change walls that never move, and so light them up.
    """
    change = (gradient * (background - frames)).sum(axis=2)
    return cv2.GaussianBlur(change, (0, 0), max(change.shape) / 27) ** 2


class MindReader:
    """Stands between a policy and its network. It keeps the arguments of each call."""

    def __init__(self, policy: Any, script: str, background: Any, critic: Any = None) -> None:
        """`background` is the (H, W, C) average image, or None if the agent sees no image."""
        self.background = background
        self.policy, self.critic, self.critic_state = policy, critic, None
        self.read, self.title = READERS[script]
        self.arguments: Any = ()
        policy.network.register_forward_pre_hook(lambda _, given: setattr(self, "arguments", given))

    def choose(self, observation: np.ndarray) -> tuple[np.ndarray, Thought, np.ndarray | None]:
        """The policy's own action, what it thought, and any saliency."""
        spaces, network = self.policy.spaces, self.policy.network
        self.arguments = (torch.tensor(observation),)  # a random action of DQN calls no network
        action = self.policy.choose(observation)
        given, *memory = self.arguments
        sees_images = self.background is not None
        seen = given.to(torch.float32, copy=True).requires_grad_(sees_images)
        with torch.set_grad_enabled(sees_images):
            thought, preference = self.read(network(seen, *memory))
        heat = None
        if sees_images:
            (gradient,) = torch.autograd.grad(preference, seen)
            frames, slopes = (frames_of(x.detach().numpy(), spaces) for x in (seen, gradient))
            heat = saliency(frames, slopes, self.background)
        if self.critic:
            thought = thought._replace(value=self.q_value(seen, memory[0], action))
        return (
            action,
            Thought(*(np.array(torch.as_tensor(x).detach().numpy()) for x in thought)),
            heat,
        )

    @torch.no_grad()
    def q_value(self, seen: Tensor, previous_action: Tensor, action: np.ndarray) -> Tensor:
        """RDPG's critic, a step at a time."""
        history, self.critic_state = self.critic.history(seen, previous_action, self.critic_state)
        return self.critic.head(torch.cat([history, torch.tensor(action[None])], dim=-1))[0, 0, 0]
