"""Trains, resumes and evaluates on a real GPU: make test-cuda TORCH_INDEX=

Only three scripts take --device. A3C runs on CPUs.
"""

import shutil

import pytest
import torch
from helpers import ATARI, ROOT, load, main, scores, tensors, train
from torch.nn.modules.module import register_module_forward_hook

from common import checkpoint

ON_A_GPU = [*ATARI, "rdpg"]
DISCRETE_RUNS = [
    "--env Pong",
    "--network nature --optimizer rmsprop",
    "--env CartPole-v1",
    "--env tools.small_tasks:Colours-v0",
]
RUNS = [(script, flags) for script in ATARI for flags in DISCRETE_RUNS]
RUNS += [("rdpg", f"--memory {memory}") for memory in ("both", "actor", "none")]
every_run = pytest.mark.parametrize(("script", "flags"), RUNS)


@pytest.fixture(autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.exit("this check needs a GPU, and torch finds none")


@pytest.fixture
def devices(monkeypatch):
    """Where dense layers have run since it was last cleared. A probe is always on the CPU."""
    seen = set()

    def probe(*args, real=checkpoint.probe):
        before, outputs = set(seen), real(*args)
        seen.intersection_update(before)
        return outputs

    monkeypatch.setattr(checkpoint, "probe", probe)

    def note(module, _, output):
        if isinstance(module, torch.nn.Linear):
            seen.add(output.device.type)

    with register_module_forward_hook(note):
        yield seen


@every_run
def test_a_run_moves_between_gpu_and_cpu(script, flags, catch, devices, capsys):
    saved = train(script, "run", *flags.split(), "--eval-every", 40)
    assert devices == {"cuda"}, "auto takes the GPU"
    for device in "cuda", "cpu", "cuda":
        devices.clear()
        before, where = saved, ["--env", saved["config"]["env"], "--device", device]
        more = "--resume", "--run-dir", "run", "--total-steps", saved["step"] + 64
        assert main(script, *more, *where) == 0
        assert scores(script, "run/latest.pt", capsys, *where)["episodes"] == 10
        assert devices == {device}
        saved = load("run")
        assert {tensor.device.type for tensor in tensors(saved).values()} == {"cpu"}
        assert distance(saved, before) > 0


def distance(first, second):
    """Between the weights of two checkpoints' agents."""
    names = [name for name in first["model"] if "weight" in name]
    return torch.cat([(first["model"][n] - second["model"][n]).flatten() for n in names]).norm()


@every_run
def test_a_gpu_makes_the_updates_that_a_cpu_makes(script, flags, catch, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    rates = ["--critic-lr", 1e-30, "--actor-lr", 1e-30] if script == "rdpg" else ["--lr", 1e-30]
    flags = [*flags.split(), "--total-steps", 40, *["--no-bfloat16"] * (script in ATARI)]
    start = train(script, "start", *flags, *rates, "--device", "cpu")
    cpu = train(script, "cpu", *flags, "--device", "cpu")
    gpu = train(script, "gpu", *flags, "--device", "cuda")
    assert distance(gpu, cpu) < 0.02 * distance(start, cpu)


@pytest.mark.parametrize("script", ON_A_GPU)
def test_a_pretrained_agent_trains_on_and_is_filmed(script, devices, capsys):
    source = shutil.copy(ROOT / "pretrained" / f"{script}.pt", ".")
    short = ["--warmup", 64] * (script != "a2c_atari") + ["--max-episode-steps", 20]
    flags = "--init-from", source, "--run-dir", "run", "--total-steps", 320
    assert main(script, *flags, *short) == 0
    assert scores(script, "run/latest.pt", capsys, "--video", "game.gif")["episodes"] == 10
    assert devices == {"cuda"}
