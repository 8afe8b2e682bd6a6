"""A run that stops in an orderly way keeps its replay memory."""

import errno
import importlib
import shutil
from pathlib import Path

import pytest
import torch
from helpers import learned, load, main, train

each = pytest.mark.parametrize("script", ["ddqn_atari", "rdpg"])


def resume(script, steps):
    assert main(script, "--resume", "--run-dir", "run", "--total-steps", steps) == 0
    return load("run")


@each
def test_slices_make_as_many_updates_as_an_unbroken_run(script, catch, monkeypatch, capsys):
    module, calls = importlib.import_module(script), []
    monkeypatch.setattr(
        module, "update", lambda *a, real=module.update: calls.append(1) or real(*a)
    )
    train(script, "whole", "--warmup", 64, "--total-steps", 360)
    unbroken = len(calls)
    train(script, "run", "--warmup", 64, "--total-steps", 36)
    capsys.readouterr()
    for steps in range(72, 361, 36):
        resume(script, steps)
    assert len(calls) == 2 * unbroken > 60 and "warning" not in capsys.readouterr().err


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@each
@pytest.mark.parametrize(
    "mishap",
    [
        Path.unlink,
        flip_a_byte,
        lambda path: path.write_bytes(path.read_bytes()[:999]),
        lambda path: shutil.copy("other/replay.pt", path),
    ],
)
def test_without_its_memory_a_run_says_so_and_refills_it(script, mishap, catch, capsys):
    train(script, "other", "--total-steps", 80)
    first = train(script, "run", "--warmup", 64)
    mishap(Path("run/replay.pt"))
    assert not learned(first, resume(script, 96 + 60)) and "refilled" in capsys.readouterr().err
    assert learned(first, resume(script, 200))


@each
def test_a_memory_that_does_not_fit_on_the_disk_costs_only_itself(
    script, catch, monkeypatch, capsys
):
    def save(contents, path, real=torch.save):
        real(contents, path)
        if "stamp" in contents:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", save)
    assert train(script, "run")["step"] == 96 and not [*Path("run").glob("*replay*")]
    assert "No space left" in capsys.readouterr().err
