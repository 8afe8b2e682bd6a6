"""Adam whose whole state lives in shared memory, so that many processes step it as one."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam


class SharedAdam:
    """Applies a worker's gradients to the shared weights, without a lock.

    `step` is handed the gradients, and no shared weight ever has a `.grad`, so none can go stale.
    It is handed the learning rate too, since a schedule is a function of the step.
    """

    def __init__(
        self,
        weights: Iterable[Tensor],
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        self.weights = [weight.detach() for weight in weights]
        self.betas, self.eps = betas, eps
        self.means = [torch.zeros_like(weight).share_memory_() for weight in self.weights]
        self.squares = [torch.zeros_like(weight).share_memory_() for weight in self.weights]
        # Shared as well: with a count of its own, each worker would correct for bias wrongly.
        self.steps = torch.zeros(len(self.weights)).share_memory_()

    def step(self, gradients: Sequence[Tensor | None], lr: float) -> None:
        """Takes a gradient for each weight. One that is unused or frozen has None, and stays."""
        moving = {}
        for i, (weight, grad) in enumerate(zip(self.weights, gradients, strict=True)):
            if grad is not None:
                # The fused kernel pairs entries by their place in memory, whatever the strides say.
                same_layout = grad.stride() == weight.stride()
                moving[i] = grad if same_layout else torch.empty_like(weight).copy_(grad)
        adam(
            [self.weights[i] for i in moving],
            list(moving.values()),
            [self.means[i] for i in moving],
            [self.squares[i] for i in moving],
            max_exp_avg_sqs=[],
            state_steps=[self.steps[i] for i in moving],
            lr=lr,
            beta1=self.betas[0],
            beta2=self.betas[1],
            eps=self.eps,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
            fused=True,
        )

    def state_dict(self) -> dict[str, Tensor]:
        means = {f"mean.{i}": mean for i, mean in enumerate(self.means)}
        squares = {f"square.{i}": square for i, square in enumerate(self.squares)}
        return {"steps": self.steps, **means, **squares}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])  # in place, or it would no longer be shared


class Adams(list[SharedAdam]):
    """One Adam for all workers, or one each. Their saved state fits any number of workers."""

    def state_dict(self) -> dict[int, Any]:
        return {i: optimizer.state_dict() for i, optimizer in enumerate(self)}

    def load_state_dict(self, state: dict[int, Any]) -> None:
        for i, optimizer in enumerate(self):
            optimizer.load_state_dict(state[i % len(state)])
