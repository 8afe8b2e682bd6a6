"""The benchmark's bookkeeping. Nothing here is timed."""

import json
import sys
from pathlib import Path

import pytest
from helpers import tiny

import a2c_atari
import a3c_discrete
import ddqn_atari
from tools import benchmark
from tools.benchmark import Trained

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the benchmark needs wait4")


def test_a_seed_that_failed_is_shown(capsys):
    argv = "score --seeds 4 --return 0 --episodes 2 --keep kept -- rdpg".split()
    assert benchmark.main([*argv, *tiny("rdpg")]) == 0
    out = capsys.readouterr().out
    assert "(not reached) | 96 |" in out and "median: inf" in out
    assert json.loads(Path("kept/rdpg-4/config.json").read_text())["seed"] == 4


def test_a_target_is_reached_by_twenty_episodes(capsys):
    argv = "score --seeds 1 --return -1000 --episodes 1 -- rdpg".split()
    assert benchmark.main([*argv, *tiny("rdpg", "--total-steps", 400)]) == 0
    out = capsys.readouterr().out
    assert "| 200 |" in out and "not reached" not in out and "inf" not in out


def test_pong_counts_a_failed_seed_as_slowest_and_averages_the_peer(monkeypatch, capsys):
    runs = {1: (2.0, False), 2: (10.0, True), 3: (4.0, True)}
    speeds = iter([400, 600])

    def train_and_evaluate(args, script, flags, seed, name):
        assert flags == "--env Pong --preset fast --target-return 18".split()
        minutes, reached = runs[seed]
        return Trained(minutes, 1000, reached, [], 17.0)

    monkeypatch.setattr(benchmark, "train_and_evaluate", train_and_evaluate)
    monkeypatch.setattr(benchmark, "peer_speed", lambda *_: (next(speeds), 0))
    assert benchmark.main(["pong", "--scripts", "a2c_atari"]) == 0
    out = capsys.readouterr().out
    assert "| `a2c_atari` | 1 | 2.0 (not reached) |" in out
    assert "223 minutes" in out  # 6.7M steps at 500 a second
    assert "| `a2c_atari` | 10.0 | 22 |" in out


def test_games_reports_the_last_fifty_after_twenty_minutes(monkeypatch, capsys):
    def train_and_evaluate(args, script, flags, seed, name):
        return Trained(args.minutes, 1000, True, list(range(100)), 3.0)

    monkeypatch.setattr(benchmark, "train_and_evaluate", train_and_evaluate)
    assert benchmark.main(["games"]) == 0
    assert capsys.readouterr().out.count("| 1 | 20.0 | 1,000 | 74.5 | 3.0 |") == 6


def test_limits_has_a_row_for_every_network_of_every_script(monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "EPISODE_STEPS_HELD", [1000])
    assert benchmark.main(["limits", "--seconds", "0"]) == 0
    out = capsys.readouterr().out
    networks = {
        "ddqn_atari": ddqn_atari.FRAME_SIZE,
        "a2c_atari": a2c_atari.FRAME_SIZE,
        "a3c_discrete": a3c_discrete.SCREENS,
    }
    for script, names in networks.items():
        for name in names:
            assert out.count(f"| `{script}` {name}, forward and back |") == 1
    assert "| Pong emulation |" in out and "| episode replay holding 1,000, windows |" in out
