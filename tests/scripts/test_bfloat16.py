"""--bfloat16 changes an encoder's arithmetic, and nothing that is saved."""

import copy
import importlib
import pickle

import pytest
import torch
from helpers import SCRIPTS, load, same, scores, train
from torch import nn

from common.networks import use_bfloat16

each = pytest.mark.parametrize("script", SCRIPTS[:3])
FAST = "--env", "Pong", "--preset", "fast"
MIXED = *FAST, "--bfloat16"


def on_a_machine(monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native}, False)


@pytest.mark.parametrize(
    ("native", "batch", "expected"), [(True, 2, 1.0), (False, 2, 1 + 2**-10), (True, 1, 1 + 2**-10)]
)
def test_it_rounds_only_a_batch_on_a_processor_that_has_it(native, batch, expected, monkeypatch):
    on_a_machine(monkeypatch, native)
    encoder = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.ones_(encoder[0].weight)
    use_bfloat16(encoder)
    output = encoder(torch.full((batch, 1), 1 + 2**-10))
    assert (output[0].item(), output.dtype) == (expected, torch.float32)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_such_as_a_target_network_uses_its_own_weights(duplicate, monkeypatch):
    on_a_machine(monkeypatch, native=True)
    encoder = nn.Linear(1, 1, bias=False)
    use_bfloat16(encoder)
    other = duplicate(encoder)
    nn.init.constant_(other.weight, 3 + 2**-10)
    assert other(torch.ones(2, 1)).tolist() == [[3], [3]]


@each
def test_only_the_fast_presets_ask_for_it_and_a2cs_does_not(script):
    parse = importlib.import_module(script).parse_args
    asked = [
        parse(flags).bfloat16 for flags in ([], ["--preset", "classic"], ["--env", "CartPole-v1"])
    ]
    assert asked == [script != "a2c_atari", False, False]


@pytest.mark.parametrize("script", SCRIPTS[:2])
def test_without_the_hardware_a_run_is_the_float32_one(script, catch, monkeypatch):
    plain = train(script, "plain", *FAST, "--no-bfloat16")["model"]
    for native in True, False:
        on_a_machine(monkeypatch, native)
        assert same(train(script, f"run-{native}", *MIXED)["model"], plain) != native


@each
def test_a_run_is_saved_in_float32_and_goes_on_without_it(script, catch, monkeypatch, capsys):
    on_a_machine(monkeypatch, native=True)
    saved = train(script, "run", *MIXED)
    assert {weight.dtype for weight in saved["model"].values()} == {torch.float32}
    on_a_machine(monkeypatch, native=False)
    assert scores(script, "run", capsys, "--eval-episodes", 1)["episodes"] == 1
    train(script, "run", *MIXED, "--resume", "--total-steps", 200)
    assert load("run")["step"] >= 200
