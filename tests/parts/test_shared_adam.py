"""The shared Adam and the workers' update, in real spawned processes."""

import copy
import importlib

import pytest
import torch
from helpers import A3C, load, main, train
from torch import nn

from common.shared_adam import SharedAdam


def in_processes(count, target, *args):
    context = torch.multiprocessing.get_context("spawn")
    processes = [context.Process(target=target, args=args) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * count


def three_steps(optimizer, lock):
    for _ in range(3):
        with lock:  # only so that the count is exact
            optimizer.step([torch.ones(2)], lr=0.1)


@pytest.mark.parametrize("resumed", [False, True])
def test_two_processes_leave_six_steps_in_the_parent(resumed):
    weight = torch.zeros(2).share_memory_()
    optimizer = SharedAdam([weight])
    if resumed:
        optimizer.load_state_dict({k: v.clone() for k, v in optimizer.state_dict().items()})
        assert all(t.is_shared() for t in optimizer.state_dict().values())
    in_processes(2, three_steps, optimizer, torch.multiprocessing.get_context("spawn").Lock())
    assert optimizer.steps.tolist() == [6]
    assert optimizer.means[0].tolist() == pytest.approx([1 - 0.9**6] * 2)
    assert weight.tolist() == pytest.approx([-0.6] * 2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_one_process_matches_torchs_adam_whatever_the_gradients_strides(layout):
    ours = torch.randn(3, 4, 2, 2).contiguous(memory_format=torch.channels_last)
    theirs = nn.Parameter(ours.contiguous())
    shared, plain = SharedAdam([ours], (0.8, 0.9)), torch.optim.Adam([theirs], 0.01, (0.8, 0.9))
    for _ in range(5):
        theirs.grad = torch.randn(3, 4, 2, 2)
        shared.step([theirs.grad.contiguous(memory_format=layout)], lr=0.01)
        plain.step()
    assert torch.allclose(ours, theirs, atol=1e-6)


def three_updates(script, shared, optimizer):
    local = copy.deepcopy(shared)
    for _ in range(3):
        local.load_state_dict(shared.state_dict())
        importlib.import_module(script).update(local, optimizer, local.weight.sum(), 0.1, 40)


@pytest.mark.parametrize("script", A3C)
def test_a_gradient_of_one_is_applied_as_one_every_time(script):
    shared = nn.Linear(1, 1, bias=False).share_memory()
    start = shared.weight.item()
    optimizer = SharedAdam(shared.parameters(), betas=(0.0, 0.0))  # its mean is the last gradient
    in_processes(1, three_updates, script, shared, optimizer)
    assert optimizer.means[0].item() == 1
    assert shared.weight.item() == pytest.approx(start - 0.3)


def test_no_shared_gives_each_worker_an_adam_that_survives_a_resume():
    flags = "--no-shared", "--processes", 2, "--total-steps", 800
    saved = train("a3c_continuous", "run", *flags)
    counts = [state["steps"][0].item() for state in saved["optimizer"].values()]
    assert len(counts) == 2 and min(counts) > 0 and 0 <= sum(counts) - saved["step"] / 8 <= 1
    more = "--resume", "--run-dir", "run", "--processes", 1, "--total-steps", saved["step"] + 16
    assert main("a3c_continuous", *more) == 0
    assert load("run")["optimizer"][0]["steps"][0] == counts[0] + 2
