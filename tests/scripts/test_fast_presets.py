"""What the three scripts that play Atari have in common under the fast preset."""

import pytest
import torch
from helpers import SCRIPTS, column, load, same, train

import a2c_atari
from common.encoder import MotionConv
from common.utils import inverse_time_decay

each = pytest.mark.parametrize("script", SCRIPTS[:3])


def test_what_stands_still_is_seen_at_a_fifth_and_what_moves_in_full():
    conv = MotionConv(4, 1, 1, stride=2)
    conv.weight.data, conv.bias.data = torch.tensor([1.0, 2, 3, 4]).view(1, 4, 1, 1), torch.ones(1)
    still, skipped, moving = [5.0, 5, 5, 5], [9.0, 9, 9, 9], [-5.0, 0, 0, 5]
    frames = torch.tensor([still, skipped, moving]).T.reshape(1, 4, 1, 3)
    assert conv(frames).flatten().tolist() == pytest.approx([50 / 5 + 1, 15 + 1])


@pytest.mark.parametrize(
    "options",
    [{"padding": 1}, {"padding": 2, "padding_mode": "reflect"}, {"dilation": 2}, {"groups": 2}],
    ids=str,
)
def test_motion_conv_obeys_conv2ds_arguments(options):
    motion = MotionConv(4, 2, 3, **options)
    plain, frames = torch.nn.Conv2d(4, 2, 3, **options), torch.randn(2, 4, 7, 7)
    plain.load_state_dict(motion.state_dict())
    torch.testing.assert_close(motion(frames), plain(frames - 0.8 * frames.mean(1, keepdim=True)))


def test_an_inverse_time_decay_goes_to_a_half_then_a_third():
    assert [6 * inverse_time_decay(step, 50) for step in (0, 50, 100)] == [6, 3, 2]
    assert inverse_time_decay(100, 0) == 1


@pytest.mark.parametrize("script", ["a2c_atari", "a3c_discrete"])
def test_training_follows_the_falling_entropy_bonus(script, catch):
    def weights(folder, halved_at):
        return train(script, folder, "--entropy-halved-at", halved_at)["model"]

    constant = weights("constant", 0)
    assert same(weights("imperceptible", 1e15), constant)
    assert not same(weights("falling", 1), constant)


def test_a2cs_entropy_bonus_falls_in_a_line_to_a_share_of_itself():
    def weights(flags):
        args = a2c_atari.parse_args(
            f"--preset classic --entropy-loss-coefficient 8 {flags}".split()
        )
        return [a2c_atari.entropy_weight_at(step, args) for step in (0, 25, 50, 75, 1000)]

    assert weights("") == [8] * 5
    assert weights("--entropy-decay-over 100 --entropy-floor 0.375") == [8, 6, 4, 3, 3]
    assert weights("--entropy-decay-over 100 --entropy-halved-at 25")[1] == 3


def test_a2cs_training_follows_the_linear_decay_of_the_bonus(catch):
    def weights(folder, over, *floor):
        flags = "--entropy-decay-over", over, *floor
        return train("a2c_atari", folder, *flags)["model"]

    constant = weights("constant", 0)
    assert same(weights("no-lower", 1, "--entropy-floor", 1), constant)
    assert not same(weights("falling", 1, "--entropy-floor", 0), constant)


@each
def test_training_follows_the_falling_learning_rate(script, catch):
    def moved(folder, halved_at):
        flags = "--env", "Pong", "--lr-halved-at", halved_at
        start = train(script, f"{folder}-start", *flags, "--lr", 1e-30)["model"]
        end = train(script, folder, *flags)["model"]
        return sum((end[name] - start[name]).abs().sum() for name in start)

    assert 0 < moved("falling", 1) < moved("constant", 0) / 2


@pytest.mark.parametrize("script", ["a2c_atari", "a3c_discrete"])
def test_annealing_multiplies_the_falling_learning_rate(script, catch):
    train(script, "run", "--lr", 1e-3, "--lr-halved-at", 48, "--anneal-lr")
    *_, start, end = [0, *column("run/progress.csv", "step")]  # the last row is a mean over these
    steps = torch.arange(start, end, 8)
    expected = (1e-3 * (1 - steps / 96) / (1 + steps / 48)).mean().item()
    assert column("run/progress.csv", "lr")[-1] == pytest.approx(expected, rel=1e-5)


@each
def test_the_mean_frame_is_measured_once_and_saved(script, catch):
    first = train(script, "run", "--env", "Pong")["model"]["normalizer.mean_frame"]
    train(script, "run", "--env", "Pong", "--resume", "--total-steps", 200)
    assert first.any() and torch.equal(load("run")["model"]["normalizer.mean_frame"], first)
