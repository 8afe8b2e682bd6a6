"""Bad input gets a line or two that name the cause and the mend, exit code 2, and no folder."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import ATARI, GYM, SCRIPTS, contents, load, main, tiny, toy, train

from common import machine
from common.harness.memory import memory_bytes

every_script = pytest.mark.parametrize("script", SCRIPTS)
REPLAY = ["ddqn_atari", "rdpg"]


@pytest.fixture
def refused(capsys):
    def check(script, argv, *words):
        capsys.readouterr()
        before = sorted(Path().rglob("*"))
        assert main(script, *argv) == 2
        out, err = capsys.readouterr()
        assert not out and len(err.splitlines()) <= 2, err
        assert all(word in err for word in words), err
        assert sorted(Path().rglob("*")) == before

    return check


@every_script
@pytest.mark.parametrize(
    ("env", "mend"),
    [
        ("Breakuot", "is Breakout"),
        ("Pendulum-v0", "is Pendulum-v1"),
        ("cartpole", "is CartPole-v1"),
        ("Pong-ram-v4", "is Pong-v4"),
        ("combat", "two players"),
        ("phys2d/Pendulun-v0", "is phys2d/Pendulum-v0"),
        ("toy_envs:Tyo-v0", "is toy_envs:Toy-v0"),
        ("no_such_module:Toy-v0", "cannot import no_such_module"),
    ],
)
def test_unknown_ids(refused, script, env, mend):
    refused(script, tiny(script, "--env", env), mend)


@pytest.mark.parametrize(
    ("script", "env", "suited"),
    [
        *[(script, "CartPole-v1", "a3c_discrete.py") for script in GYM[1:]],
        *[(script, "Pendulum-v1", "rdpg.py") for script in [*ATARI, GYM[0]]],
        *[(script, env, "ddqn_atari.py") for script in GYM[1:] for env in ("pong", "ALE/Pong-v5")],
    ],
)
def test_the_wrong_kind_of_environment_names_the_script_that_suits_it(refused, script, env, suited):
    refused(script, tiny(script, "--env", env), suited)


@every_script
@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ("--gamma 1.5", "from 0 to 1"),
        ("--gamma nan", "--gamma"),
        ("--total-steps 0", "1 or more"),
        ("--total-steps 1.5", "whole number"),
        ("--total-steps inf", "whole number"),
        ("--seed -1", "0 or more"),
        ("--max-minutes soon", "above 0"),
        ("--total 5", "unknown argument --total"),
        ("--total_steps 5", "nearest: --total-steps"),
        ("--preset quick", "fast"),
        ("--env-kwargs [1]", "JSON object"),
        ('--env-kwargs {"colour":1}', "kwargs"),
        ("--resume", "--run-dir"),
        ("--video a.mp4", "--eval"),
        ("--eval a.pt --resume", "one of them"),
        ("--eval missing.pt", "no checkpoint"),
        ("--eval .", "latest.pt"),
    ],
)
def test_bad_flags(refused, script, flags, word):
    refused(script, tiny(script, *flags.split()), word)


@pytest.mark.parametrize(
    ("script", "flags", "word"),
    [
        *[(script, ["--num-envs", 0], "from 1 to") for script in SCRIPTS[:4]],
        *[(script, toy(script, observations="sequence"), "no fixed size") for script in GYM],
        *[(script, toy(script, actions="tuple"), "Wrap it") for script in GYM],
        ("rdpg", toy("rdpg", actions="binary"), "MultiBinary actions: use ddqn_atari.py"),
        ("rdpg", ["--ou-theta", 0], "--no-pink-noise"),
        *[(script, ["--buffer-size", 8], "must fit") for script in REPLAY],
        ("rdpg", toy("rdpg", actions="unbounded"), "unbounded"),
        ("rdpg", [*toy("rdpg"), "--hide-velocity"], "Pendulum"),
    ],
)
def test_settings_that_cannot_work(refused, script, flags, word):
    refused(script, tiny(script, *flags), word)


@pytest.mark.parametrize("script", [*ATARI, "rdpg"])
def test_missing_devices(refused, script, monkeypatch, catch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    for device in "cuda", "mps":
        refused(script, tiny(script, "--device", device), "--device cpu")


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        *[(script, "--env CartPole-v1 --network small") for script in ATARI],
        *[(script, "--env Pong --no-normalize") for script in SCRIPTS[:3]],
        *[(script, "--image-layout flat") for script in SCRIPTS[:3]],
        *[(script, "--env CartPole-v1 --image-layout channels-last") for script in SCRIPTS[:3]],
        ("a2c_atari", "--env Pong --parallel-envs"),
        ("a2c_atari", "--entropy-floor 0.5"),
        ("a3c_discrete", "--env CartPole-v1 --life-ends-return"),
        ("ddqn_atari", "--preset fast --eps-final 0.05"),
        ("ddqn_atari", "--preset fast --sync-every 100"),
        ("rdpg", "--reward-scale 0.1"),
    ],
)
def test_a_flag_that_has_no_effect_is_refused(refused, script, flags):
    flag = [word for word in flags.split() if word.startswith("--")][-1]
    refused(script, [*flags.split(), "--total-steps", 1], f"{flag} has no effect")


@pytest.mark.parametrize(
    ("script", "old", "new"),
    [
        ("ddqn_atari", "--burnin", "--warmup"),
        ("ddqn_atari", "--alpha", "--beta2"),
        ("a2c_atari", "--eps", "--optimizer-eps"),
        ("a2c_atari", "--log-dir", "--run-dir"),
        ("a3c_discrete", "--tau", "--gae-lambda"),
        ("a3c_continuous", "--env-name", "--env"),
        ("rdpg", "--tau", "--target-tau"),
        ("rdpg", "--prate", "--actor-lr"),
    ],
)
def test_an_older_spelling_is_refused_with_todays(refused, script, old, new):
    for flags in [old, 1], [f"{old}=1"]:
        refused(script, flags, f"spelled {new}.")


def test_missing_extras_give_the_install_command(refused, trained, monkeypatch):
    checkpoint, find = trained("rdpg") / "latest.pt", importlib.util.find_spec
    absent = {"tensorboard", "pygame"}
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n in absent else find(n, *a)
    )
    refused("rdpg", ["--tensorboard"], "pip install tensorboard")
    refused("rdpg", ["--eval", checkpoint, "--video", "a.mp4"], "pip install pygame-ce")
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.mujoco")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "mujoco", None)
    refused("rdpg", ["--env", "Hopper-v5"], "pip install", "gymnasium[mujoco]")


def test_a_replay_beyond_the_ram_is_refused_with_both_sizes(refused, monkeypatch):
    monkeypatch.setattr("common.harness.memory.memory_bytes", lambda: (16e9, 1e9))
    refused("ddqn_atari", ["--buffer-size", "1e8", "--total-steps", "1e9"], "707.1 GB", "16.0 GB")
    refused("rdpg", ["--buffer-size", "1e9", "--total-steps", "1e9"], "61.0 GB", "16.0 GB")


def test_a_containers_limits_count(monkeypatch):
    total, free = memory_bytes()
    assert 0 < free <= total < 1e14
    files = {"/proc/self/cgroup": "0::/job/step\n", "/sys/fs/cgroup/job/memory.max": "1000000\n"}
    files["/sys/fs/cgroup/job/step/cpu.max"] = "50000 100000\n"
    monkeypatch.setattr(Path, "read_text", lambda path: files.get(path.as_posix(), "max"))
    assert memory_bytes() == (1e6, 1e6) and machine.cpu_count() == 1


@pytest.mark.parametrize("script", REPLAY)
def test_warnings_about_the_replay(script, catch, capsys, monkeypatch):
    monkeypatch.setattr("common.harness.run.memory_bytes", lambda: (16e9, 1))
    train(script, "run", "--total-steps", 8)
    err = capsys.readouterr().err
    assert "nothing will be learned" in err and "GB is free" in err


class Payload:
    def __reduce__(self):
        return os.mkdir, ("made by a checkpoint",)


@every_script
def test_bad_checkpoints(refused, script, trained, catch):
    good, data = load(trained(script)), (trained(script) / "latest.pt").read_bytes()
    middle = data.index(
        max(good["model"].values(), key=torch.numel).flatten()[:1].numpy().tobytes()
    )
    flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
    for damaged in b"", b"text", data[: len(data) // 2], flipped:
        Path("bad.pt").write_bytes(damaged)
        refused(script, ["--eval", "bad.pt"], "cut short")
    for checkpoint, word in [
        (good["model"], "not an rl-scripts checkpoint"),
        (good | {"config": None}, "not an rl-scripts checkpoint"),
        (good | {"extra": Payload()}, "not an rl-scripts checkpoint"),
        (good | {"format": 99}, "Upgrade"),
        (good | {"script": "other"}, "other.py"),
        (good | {"model": {}}, "does not fit"),
    ]:
        torch.save(checkpoint, "bad.pt")
        refused(script, ["--eval", "bad.pt"], word)


@every_script
def test_a_checkpoint_never_causes_an_import(refused, script, trained):
    Path("run").mkdir()
    Path("planted.py").write_text("raise SystemExit('imported')")
    saved = load(trained(script))
    torch.save(saved | {"config": saved["config"] | {"env": "planted:Toy-v0"}}, "run/latest.pt")
    refused(script, ["--eval", "run/latest.pt"], "--env planted:Toy-v0")
    refused(script, ["--resume", "--run-dir", "run"], "--env planted:Toy-v0")
    importlib.import_module(script).load_policy("run/latest.pt")
    assert "planted" not in sys.modules


@every_script
def test_an_existing_run_is_never_touched(refused, script, trained, catch):
    before = contents(shutil.copytree(trained(script), "run"))
    resume = ["--resume", "--run-dir", "run", "--total-steps", 200]
    refused(script, tiny(script, "--run-dir", "run"), "--resume")
    refused(script, [*resume, "--gamma", 0.5], "--gamma", "not 0.5")
    refused(script, [*resume, "--seed", 5], "--seed 0")
    refused(script, ["--eval", "run/latest.pt", "--gamma", 0.5], "--gamma")
    refused(script, ["--eval", "run/latest.pt", "--video", "a.avi"], ".mp4")
    refused(script, ["--eval", "run/latest.pt", "--video", "nowhere/a.mp4"], "no folder")
    refused(script, tiny(script, "--run-dir", "run/config.json"), "--run-dir")
    assert contents("run") == before

    Path("run/monitor.csv").write_text("r;l;t;step\n1;2;3;4\n")
    refused(script, resume, "monitor.csv has been edited")
    Path("run/latest.pt").unlink()
    refused(script, tiny(script, *resume), "no latest.pt")


@every_script
def test_another_task_does_not_fit_the_checkpoint(refused, script, trained):
    other = "Breakout" if script in ATARI else "Acrobot-v1"
    other = "MountainCarContinuous-v0" if script in GYM[1:] else other
    refused(script, ["--eval", trained(script) / "latest.pt", "--env", other], "same task")
