"""One step of a saved agent as a graph: observations in, the environment's actions out."""

import contextlib
import importlib.util
import io
import json
import logging
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.checkpoint import load_checkpoint
from common.spaces import Spaces
from common.utils import RunError, UsageError
from tools.loading.scripts import load_agent

Outputs = dict[str, Tensor]
SURE_TORCH = "2.13"  # some earlier exporters fix the batch's size, or fail on an LSTM


def discrete(scores: Tensor, spaces: Spaces) -> Tensor:
    """The best action, as the environment takes it."""
    actions = torch.tensor(spaces.env_actions(np.arange(spaces.actions))).long()
    return actions[scores.argmax(dim=1)]


def continuous(action: Tensor, spaces: Spaces) -> Tensor:
    """`Spaces.env_actions`, in torch."""
    low, high = np.array(spaces.low, np.float64), np.array(spaces.high, np.float64)
    bottom, top = np.where(spaces.bounded, low, -1), np.where(spaces.bounded, high, 1)
    middle, reach = (torch.tensor(x / 2).float() for x in (top + bottom, top - bottom))
    scaled = middle + reach * action.reshape(-1, *low.shape)
    scaled = scaled.maximum(torch.tensor(low).float()).minimum(torch.tensor(high).float())
    return scaled if "float" in spaces.dtype else scaled.round().long()


def ddqn_step(network: Any, spaces: Spaces, observation: Tensor) -> Outputs:
    q_values = network(observation)
    return {"action": discrete(q_values, spaces), "q_values": q_values}


def a2c_step(network: Any, spaces: Spaces, observation: Tensor) -> Outputs:
    logits, _ = network(observation)
    return {"action": discrete(logits, spaces), "probabilities": logits.softmax(dim=1)}


def gru_step(network: Any, spaces: Spaces, observation: Tensor, state: Tensor) -> Outputs:
    logits, _, state = network(observation, state)
    outputs = {"action": discrete(logits, spaces), "probabilities": logits.softmax(dim=1)}
    return outputs | {"next_state": network.memory(state, logits.argmax(dim=1))}


def lstm_step(network: Any, spaces: Spaces, observation: Tensor, state: Tensor) -> Outputs:
    mean, _, _, (hidden, cell) = network(observation, torch.stack(state.chunk(2, dim=1)))
    return {"action": continuous(mean, spaces), "next_state": torch.cat([hidden, cell], dim=1)}


def rdpg_sizes(actor: Any) -> list[int]:
    """Of the state's parts: the previous action, any LSTM's two, and the last observation."""
    history = actor.history
    if not history.lstm:
        return [history.actions]
    last = [history.differences] if history.differences else []
    return [history.actions, history.lstm.hidden_size, history.lstm.hidden_size, *last]


def rdpg_step(actor: Any, spaces: Spaces, observation: Tensor, state: Tensor) -> Outputs:
    previous, *memory = (x.contiguous() for x in state[None].split(rdpg_sizes(actor), dim=2))
    if len(memory) == 3:  # an episode's first observation is compared with itself
        first = actor.history.images(actor.history.normalizer(observation[None]))
        first = first[..., -actor.history.differences :]
        memory[2] = memory[2].where((state != 0).any(dim=1, keepdim=True), first)
    unbounded, following = actor(observation[None], previous, tuple(memory) or None)
    state = torch.cat([unbounded.tanh(), *(following or ())[: len(memory)]], dim=2)[0]
    return {"action": continuous(unbounded[0].tanh(), spaces), "next_state": state}


# By script: its step, and the size of its state.
STEPS: dict[str, tuple[Callable[..., Outputs], Callable[[Any, Spaces], int]]] = {
    "ddqn_atari": (ddqn_step, lambda *_: 0),
    "a2c_atari": (a2c_step, lambda *_: 0),
    "a3c_discrete": (gru_step, lambda network, _: network.memory_size),
    "a3c_continuous": (lstm_step, lambda network, _: 2 * network.lstm.hidden_size),
    "rdpg": (rdpg_step, lambda actor, _: sum(rdpg_sizes(actor))),
}


class Graph(nn.Module):
    def __init__(self, step: Callable[..., Outputs], network: nn.Module, spaces: Any) -> None:
        super().__init__()
        self.step, self.network, self.spaces = step, network, spaces

    def forward(self, *inputs: Tensor) -> Outputs:
        observation, *state = inputs
        if not self.spaces.atari:
            observation = observation.reshape(-1, self.spaces.flat_size).float()
        if self.spaces.mask:
            observation = torch.cat([observation, state.pop().float()], dim=1)
        if self.spaces.images:
            observation = self.spaces.images_first(observation).float()
        outputs = self.step(self.network, self.spaces, observation, *state)
        if state and not self.spaces.atari:  # a NaN would otherwise stay in the state for ever
            is_good = observation.isfinite().all(dim=1, keepdim=True)
            outputs["next_state"] = outputs["next_state"].where(is_good, state[0])
        return outputs


def example_observations(spaces: Spaces) -> Tensor:
    """A batch of two: Atari's frames, a Box in its own shape, or anything else flattened."""
    if spaces.atari:
        return torch.zeros(2, *spaces.observation, dtype=torch.uint8)
    part, *others = spaces.parts or [{"choices": []}]
    if others or "choices" in part:
        return torch.zeros(2, spaces.flat_size)
    return torch.zeros(2, *part["shape"], dtype=torch.uint8 if part.get("pixels") else None)


def input_parts(spaces: Spaces) -> list[dict[str, Any]]:
    """How to build the observation: each part, and the columns that it takes once flattened."""
    parts, start = [], 0
    for fact in spaces.parts:
        size = sum(fact["choices"]) if "choices" in fact else math.prod(fact["shape"])
        one_hot = {"one_hot": fact["choices"], "first": fact["first"]} if "choices" in fact else {}
        parts.append(
            {"path": fact["path"], "shape": fact["shape"], "start": start, "size": size, **one_hot}
        )
        start += size
    return parts


def traced(graph: Graph, inputs: dict[str, Tensor]) -> Any:
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it talks of its own insides
        program = torch.onnx.export(
            graph,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=list(graph(*inputs.values())),
            dynamic_shapes=(tuple({0: "batch"} for _ in inputs),),
            dynamo=True,
        )
    assert program
    model = program.model_proto
    if not all(given.type.tensor_type.shape.dim[0].dim_param for given in model.graph.input):
        raise RunError("torch's exporter fixed the size of the batch")
    return model


def as_onnx(path: Path, edited: Path | None) -> bytes:
    if not all(map(importlib.util.find_spec, ["onnx", "onnxscript"])):
        raise UsageError("an .onnx file needs an extra: pip install onnx onnxscript")
    checkpoint = load_checkpoint(path)
    script, spaces = checkpoint["script"], Spaces(**checkpoint["spaces"])
    if script not in STEPS:
        raise UsageError(f"{path} is a checkpoint of {script}.py, whose graph is not known here")
    network = load_agent(path, script, edited)[1].network
    step, state_size = STEPS[script]
    graph = Graph(step, network, spaces).eval()

    inputs = {"observation": example_observations(spaces)}
    if state_size(network, spaces):
        inputs["state"] = torch.zeros(2, state_size(network, spaces))
    if spaces.mask:
        inputs["action_mask"] = torch.ones(2, spaces.mask, dtype=torch.bool)
    try:
        model = traced(graph, inputs)
    except Exception as error:
        if torch.__version__ >= SURE_TORCH:
            raise
        raise UsageError(
            f"torch {torch.__version__} cannot export this agent: pip install 'torch>={SURE_TORCH}'"
        ) from error
    for node in model.graph.node:  # each has a stack trace, with paths of this machine
        del node.metadata_props[:]
    if spaces.parts:
        model.metadata_props.add(key="observation_parts", value=json.dumps(input_parts(spaces)))
    return bytes(model.SerializeToString())
