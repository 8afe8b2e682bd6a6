"""tools/watch.py: the numbers that it draws, and the films that it writes."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import FIXTURES, ROOT, SCRIPTS, main, scores
from PIL import Image

import a2c_atari
import rdpg
from common.spaces import Spaces
from tools import bundle, watch
from tools.loading.scripts import load_script
from tools.watching import slide, thoughts

CUE = ["--env", "tools.cue_task:Cue-v0"]


@pytest.fixture
def drawn(monkeypatch):
    """Watch without drawing. Gives the film's numbers, and the pictures of each frame."""

    def run(*argv):
        seen = {"pictures": []}

        class Slide:
            def __init__(self, film, *_, **__):
                seen["film"] = film

            def draw(self, t, pictures):
                seen["pictures"].append(pictures)
                return np.full((2, 2, 3), t % 256, np.uint8)

        monkeypatch.setattr(watch, "Slide", Slide)
        assert watch.main([*map(str, argv), "-o", "film.gif"]) == 0
        return seen["film"], seen["pictures"]

    return run


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_pretrained_agent_is_filmed_and_the_frames_move(script):
    argv = [str(ROOT / "pretrained" / f"{script}.pt"), "--max-episode-steps", "40"]
    assert watch.main([*argv, "--start", "30", "--steps", "4", "-o", "film.mp4"]) == 0
    video = cv2.VideoCapture("film.mp4")
    first, *_, last = (video.read()[1].astype(int) for _ in range(4))
    assert video.get(cv2.CAP_PROP_FRAME_COUNT) == 4 and first.shape == (540, 960, 3)
    for half in slice(480), slice(480, None):  # the game, and the charts
        assert abs(first[40:, half] - last[40:, half]).max() > 50


def test_the_episode_is_the_first_of_eval_and_a_good_critic_is_near_the_return(drawn, capsys):
    path = ROOT / "pretrained" / "a3c_continuous.pt"
    film, _ = drawn(path, "--steps", 1, "--seed", 3)
    result = scores("a3c_continuous", path, capsys, "--eval-episodes", 1, "--seed", 3)
    assert film.scores[-1] == pytest.approx(result["mean"], abs=0.5)
    assert abs(film.values - film.returns).mean() < 0.1 * np.ptp(film.returns)
    assert film.states.shape == (200, 64) and film.spreads.min() >= 0.1**0.5


def test_returns_stop_at_a_terminal_state_and_bootstrap_at_a_truncation():
    rewards, terminal = np.array([1, 2, 4, 8.0]), np.array([False, True, False, False])
    assert watch.returns_that_followed(rewards, terminal, 20, 0.5).tolist() == [2, 2, 14, 20]
    terminal[-1] = True
    assert watch.returns_that_followed(rewards, terminal, 20, 0.5).tolist() == [2, 2, 8, 8]


def test_rdpgs_values_are_its_critics_over_the_whole_episode(drawn, monkeypatch):
    flags = "--total-steps 60 --warmup 20 --no-normalize --run-dir run"
    assert main("rdpg", *CUE, *flags.split()) == 0
    seen, choose = [], rdpg.Policy.choose
    film, pictures = drawn("run", *CUE)
    monkeypatch.setattr(rdpg.Policy, "choose", lambda s, x: seen.append(x) or choose(s, x))
    assert main("rdpg", "--eval", "run/latest.pt", *CUE, "--eval-episodes", 1) == 0

    saved = torch.load("run/latest.pt")
    critic = rdpg.Critic(Spaces(**saved["spaces"]), rdpg.parse_args(["--no-normalize"]))
    critic.load_state_dict(saved["critic"])
    actions = torch.tensor(film.actions)[:, None]
    q = critic(torch.tensor(np.array(seen)), torch.cat([0 * actions[:1], actions[:-1]]), actions)
    assert film.values == pytest.approx(q[:, 0].tolist(), abs=1e-5)
    assert abs(film.returns[-1]) == pytest.approx(0.1 * abs(film.actions[-1, 0]))  # --reward-scale
    assert pictures == [[]] * 11
    assert np.isnan(drawn("run/best.pt", *CUE)[0].values).all()


def test_saliency_is_on_what_the_network_reads_and_not_on_what_it_ignores():
    class Corner(torch.nn.Module):
        def forward(self, frames):
            logit = frames[:, -1, :10, 30:].sum(dim=(1, 2))
            return torch.stack([logit, -logit], dim=1), logit

    frames = np.zeros((1, 4, 42, 42), np.uint8)
    frames[0, :, 4, 35] = frames[0, :, 30, 8] = frames[0, :, 9, 30:] = 200
    background = np.zeros((42, 42, 1), "f")
    background[9, 30:] = 200  # a wall, which the network reads too
    policy = a2c_atari.Policy(Corner(), Spaces([4, 42, 42], 2))
    *_, heat = thoughts.MindReader(policy, "a2c_atari", background).choose(frames)
    assert np.argwhere(heat > 0.9 * heat.max()).tolist() == [[4, 35]] and heat[30, 8] == 0
    picture = slide.with_heat(np.zeros((210, 160, 3), np.uint8), heat / heat.max())
    assert picture[22, 135].any() and not picture[105:].any()


def test_an_illegal_action_has_no_bar_and_the_most_used_of_many_are_shown(drawn):
    assert main("ddqn_atari", "--env", "Taxi-v4", "--total-steps", 32, "--run-dir", "run") == 0
    film, _ = drawn("run", "--steps", 1, "--max-episode-steps", 20)
    assert np.isnan(film.bars).any() and np.nanmin(film.bars) > -100
    assert np.isfinite(film.bars[range(20), film.actions]).all()
    many = {"names": list(map(str, range(99))), "bars": np.ones((20, 99))}
    chart = slide.Slide(film._replace(actions=np.arange(78, 98) | 1, **many), [], dpi=20)
    assert len(chart.shown) == 18 and set(range(79, 99, 2)) <= set(chart.shown)


def test_an_image_of_any_task_gets_its_saliency(drawn):
    task = [*CUE, "--env-kwargs", json.dumps({"image": True, "discrete": True, "noise": 2})]
    assert main("a2c_atari", *task, "--total-steps", 256, "--run-dir", "run") == 0
    _, pictures = drawn("run", *task)
    assert {x.shape for (x,) in pictures} == {(12, 24, 3)} and len(pictures) == 11
    assert any((x[..., 0] != x[..., 2]).any() for (x,) in pictures), "the task itself is grey"


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format-1/*.pt")), ids=lambda path: path.stem)
def test_the_agents_of_the_first_release_are_watched(path, drawn):
    film, _ = drawn(path, "--max-episode-steps", 3)
    assert np.isfinite(film.returns).all() and np.isfinite(film.bars).all() and len(film.bars) == 3


def test_an_edited_bundle_needs_its_script(capsys):
    assert bundle.main(["a2c_atari", "-o", "mine.py"]) == 0
    Path("mine.py").write_text(Path("mine.py").read_text().replace("nn.ReLU()", "nn.Tanh()"))
    names = load_script("mine.py")[1]
    assert names["main"]("--env CartPole-v1 --total-steps 128 --run-dir run".split()) == 0
    assert watch.main("run -o film.gif".split()) == 2 and "Use mine.py" in capsys.readouterr().err
    assert watch.main("run -o film.gif --script mine.py --steps 3".split()) == 0
    assert Image.open("film.gif").n_frames == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-o film.avi", "an .mp4 or a .gif"),
        ("-o nowhere/film.gif", "a folder that exists"),
        ("-o film.gif --start 5 --max-episode-steps 5", "past the episode's 5 steps"),
        ("-o film.gif --env CartPole-v1", "has Discrete actions"),
        ("-o film.gif --seed x", "--seed"),
    ],
)
def test_bad_input_gets_one_line_and_no_file(flags, cause, capsys):
    assert watch.main([str(ROOT / "pretrained" / "a3c_continuous.pt"), *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not any(Path().iterdir())
