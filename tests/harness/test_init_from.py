"""--init-from: a new run that starts with a saved agent."""

import importlib
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ROOT, SCRIPTS, column, learned, load, main, same, scores, tensors, toy, train
from toy_envs import Counter

from common.harness.checkpoint import load_checkpoint
from common.harness.init_from import convert_units

every_script = pytest.mark.parametrize("script", SCRIPTS)
AT_ONCE = "--max-minutes", 1e-9  # stops before the first step


def start_from(script, file, *flags):
    assert main(script, "--init-from", file, "--run-dir", "new", *flags) == 0
    return load("new")


@every_script
@pytest.mark.parametrize("name", ["latest.pt", "best.pt"])
def test_the_run_starts_at_0_with_the_files_agent_and_settings(script, name, trained, catch):
    old = load(trained(script), name)
    new = start_from(script, trained(script) / name, "--seed", 5, "--gamma", 0.5, *AT_ONCE)
    assert new["step"] == new["episodes"] == 0 and same(new["model"], old["model"])
    changed = {key for key, value in old["config"].items() if new["config"][key] != value}
    ours = {"init_from", "schedule_start", "lr_ramp", "run_dir", "max_minutes", "seed", "gamma"}
    assert ours - {"schedule_start"} <= changed <= ours | {"critic_warmup", "processes"}
    for target, source in (
        ("target", "model"),
        ("target_actor", "model"),
        ("target_critic", "critic"),
    ):
        assert target not in new or same(new[target], new[source])
    assert "critic" not in old or same(new["critic"], old["critic"])


@every_script
def test_it_resumes_without_the_file_even_from_step_0(script, trained, catch):
    shutil.copy(trained(script) / "latest.pt", "source.pt")
    flags = "--resume", *["--processes", 1] * script.startswith("a3c")
    whole = start_from(script, "source.pt", *flags)
    shutil.rmtree("new")
    first = start_from(script, "source.pt", *flags, *AT_ONCE)
    Path("source.pt").unlink()
    assert same(start_from(script, "source.pt", *flags), whole)
    assert learned(first, whole)
    assert main(script, "--resume", "--run-dir", "new", "--total-steps", 192) == 0
    assert load("new")["step"] == 192


def test_a_soft_target_and_its_online_network_both_start_as_the_files_agent(trained, catch):
    new = start_from("ddqn_atari", trained("ddqn_atari") / "best.pt", "--target-tau", 0.1, *AT_ONCE)
    old = load(trained("ddqn_atari"), "best.pt")["model"]
    assert same(new["model"], old) and same(new["online"], old)


def test_the_loaded_policy_fills_the_replay_and_exploration_goes_on_where_it_was():
    file = ROOT / "pretrained" / "ddqn_atari.pt"
    brief = "--total-steps", 64, "--num-envs", 2
    saved = start_from("ddqn_atari", file, *brief)
    assert column("new/progress.csv", "epsilon") == [pytest.approx(saved["config"]["eps_min"])]
    assert saved["config"]["target_return"] is None, "it would stop the run at once"
    shutil.rmtree("new")
    start_from("ddqn_atari", file, *brief, "--schedule-start", 0)
    assert column("new/progress.csv", "epsilon") == [1]


@pytest.mark.parametrize("script", ["a2c_atari", "a3c_discrete"])
def test_the_learning_rate_ramps_up_to_where_its_schedule_was(script, trained, catch):
    flags = "--lr 0.01 --lr-halved-at 96 --total-steps 16 --eval-every 0".split()
    start_from(script, trained(script) / "latest.pt", *flags, *["--processes", 1] * ("3" in script))
    rates = 0.01 * 1 / 200 / (1 + 96 / 96), 0.01 * 2 / 200 / (1 + 104 / 96)
    assert column("new/progress.csv", "lr") == [pytest.approx(sum(rates) / 2)]


def test_an_actor_waits_for_a_new_critic(trained):
    old = load(trained("rdpg"), "best.pt")
    new = start_from("rdpg", trained("rdpg") / "best.pt")
    assert new["config"]["critic_warmup"] > 96 and not same(new["critic"], new["target_critic"])
    assert torch.equal(new["model"]["head.0.weight"], old["model"]["head.0.weight"])
    assert main("rdpg", "--init-from", trained("rdpg") / "best.pt", "--critic-warmup", 40) == 0
    moved = load(next(Path("runs").iterdir()))["model"]
    assert not torch.equal(moved["head.0.weight"], old["model"]["head.0.weight"])


def test_a_new_critic_starts_from_the_actors_encoder_and_sees_random_actions(trained, capsys):
    new = start_from("rdpg", trained("rdpg") / "best.pt", *AT_ONCE)
    lstm = "history.lstm.weight_hh_l0"
    assert torch.equal(new["critic"][lstm], new["model"][lstm])
    assert new["config"]["schedule_start"] == 0 and "actor is frozen" in capsys.readouterr().err
    shutil.rmtree("new")
    assert start_from("rdpg", trained("rdpg") / "latest.pt")["config"]["schedule_start"] == 96


@pytest.mark.parametrize(("env", "kept"), [("ALE/Pong-v5", True), ("SpaceInvaders", False)])
def test_the_mean_frame_comes_along_only_to_the_same_game(env, kept, capsys):
    old = load_checkpoint(ROOT / "pretrained" / "ddqn_atari.pt")["model"]
    new = start_from("ddqn_atari", ROOT / "pretrained" / "ddqn_atari.pt", "--env", env, *AT_ONCE)
    assert torch.equal(new["model"]["normalizer.mean_frame"], old["normalizer.mean_frame"]) == kept
    assert torch.equal(new["model"]["head.weight"], old["head.weight"])
    assert same(new["online"], new["model"]) and new["model"]["normalizer.mean_frame"].any()
    assert ("mean frame is new" in capsys.readouterr().err) != kept


@every_script
def test_other_actions_get_a_new_head_and_a_line(script, capsys):
    before, after = ("box", "matrix") if script in SCRIPTS[3:] else ("discrete", "more")
    old = train(script, "old", *toy(script, actions=before))
    capsys.readouterr()
    new = start_from(script, "old/latest.pt", *toy(script, actions=after), *AT_ONCE)
    assert capsys.readouterr().err.count("head is new") == 1
    old, weights = tensors(old["model"]), tensors(new["model"])
    fresh = [name for name in old if old[name].shape != weights[name].shape]
    assert 2 <= len(fresh) <= 4 and new["config"]["schedule_start"] == 0
    assert all(
        torch.equal(old[name], weights[name])
        for name in old.keys() - fresh
        if "normalizer" not in name
    )
    assert main(script, "--resume", "--run-dir", "new", *toy(script, actions=after)) == 0


@every_script
def test_what_cannot_be_taken_over_is_refused_before_there_is_a_folder(
    script, trained, catch, capsys
):
    file, other = trained(script) / "latest.pt", SCRIPTS[SCRIPTS.index(script) - 1]
    shape = {"rdpg": "--lstm-size 3", "a3c_continuous": "--no-normalize"}
    for flags, words in [
        ([ROOT / "pretrained" / f"{other}.pt"], other),
        (["nowhere.pt"], "no checkpoint"),
        ([file, *toy(script, observations="dict")], "observations"),
        ([file, *shape.get(script, "--image-layout flat").split()], "was trained with"),
        ([file, "--eval", file], "give one"),
    ]:
        capsys.readouterr()
        assert main(script, "--init-from", *flags) == 2
        assert words in capsys.readouterr().err and not Path("runs").exists()


def test_another_preset_changes_the_settings_but_not_the_network():
    flags = "--init-from", str(ROOT / "pretrained" / "ddqn_atari.pt"), "--preset", "classic"
    args = importlib.import_module("ddqn_atari").parse_args(flags)
    assert (args.network, args.dueling, args.env, args.n_step) == ("pooled", True, "Pong", 1)


@pytest.mark.parametrize(
    ("script", "name", "value"), [("ddqn_atari", "eps_min", 0.1), ("rdpg", "gamma", 0.99)]
)
def test_another_preset_also_replaces_what_an_older_preset_had_chosen(script, name, value):
    file = ROOT / "tests" / "fixtures" / "format-1" / f"{script}.pt"
    saved = load(".", file)["config"]
    flags = "--init-from", str(file), "--preset", "classic"
    args = importlib.import_module(script).parse_args(flags)
    assert saved[name] != value == getattr(args, name)
    assert (args.env, args.seed) == (saved["env"], saved["seed"])


def test_another_optimiser_gets_its_own_beta2_unless_the_file_had_chosen_one(catch):
    parse = importlib.import_module("ddqn_atari").parse_args
    for folder, flags, beta2 in ("a", [], 0.95), ("b", ["--beta2", 0.5], 0.5):
        train("ddqn_atari", folder, *flags)
        assert parse(f"--init-from {folder}/latest.pt --optimizer rmsprop".split()).beta2 == beta2


def test_a_pretrained_agent_still_plays_well_after_a_short_run(capsys):
    file = ROOT / "pretrained" / "a3c_continuous.pt"
    saved = start_from("a3c_continuous", file, "--total-steps", 8000, "--processes", 1)
    assert not torch.equal(saved["model"]["mean.weight"], load(".", file)["model"]["mean.weight"])
    assert scores("a3c_continuous", "new/latest.pt", capsys)["mean"] > -300


@pytest.mark.parametrize(("unit", "changed"), [(1, 0), (1e-4, 1), (100, 1)])
def test_a_clock_that_has_not_got_far_keeps_its_statistics_and_a_new_unit_does_not(unit, changed):
    def make_env():
        def shown(clock):
            return np.float32([clock[0], unit * rng.normal(), *rng.normal(size=2)])

        counter = Counter("discrete", length=1000)
        return gym.wrappers.TransformObservation(counter, shown, gym.spaces.Box(-1e9, 1e9, (4,)))

    a2c, rng = importlib.import_module("a2c_atari"), np.random.default_rng(0)
    envs = a2c.build_envs(args := a2c.parse_args(["--env", "mine"]), make_env)
    normalizer = a2c.build_agent(args, envs, 0).network.normalizer
    normalizer.update(torch.column_stack([torch.arange(1000.0), torch.randn(1000, 3)]))
    assert convert_units(normalizer, envs) == changed
    assert normalizer.spread.tolist() == pytest.approx([289, unit, 1, 1], rel=0.15)
