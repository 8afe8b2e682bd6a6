"""The games as the agents get them: on the real emulator, unless a test asks for a made-up one."""

from argparse import Namespace
from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
from ale_py import ALEInterface, roms

from common import video
from common.atari import AtariBatch
from common.envs import atari_game


def games(env, num_envs=1, limit=None, **options):
    return AtariBatch(
        Namespace(env=env, env_kwargs=None, max_episode_steps=limit), num_envs, **options
    )


def noop(batch):
    return batch.step(np.zeros(batch.num_envs, dtype=np.int64))


@pytest.mark.parametrize(
    ("env", "rom", "sticky"),
    [
        ("Pong", "pong", 0),
        ("pong", "pong", 0),
        ("Pong-v4", "pong", 0),
        ("Pong-v0", "pong", 0.25),
        ("Pong-v5", "pong", 0.25),
        ("ALE/Pong-v5", "pong", 0.25),
        ("ale_py:ALE/Pong-v5", "pong", 0.25),
        ("PongNoFrameskip-v4", "pong", 0),
        ("PongDeterministic-v4", "pong", 0),
        ("ALE/PongNoFrameskip-v4", "pong", 0),
        ("space_invaders", "space_invaders", 0),
        ("SpaceInvaders", "space_invaders", 0),
    ],
)
def test_every_spelling_steps_four_frames(env, rom, sticky):
    assert atari_game(env) == (rom, sticky)
    batch = games(env)
    _, before = batch.emulator.reset(seed=0)
    after = batch.emulator.step(np.array([0]))[-1]
    assert after["episode_frame_number"] - before["episode_frame_number"] == 4
    assert "4 frames a step" in batch.description
    assert ("no sticky" in batch.description) == (not sticky)


def test_sticky_actions_reach_the_emulator():
    def screens(env):
        batch = games(env)
        batch.reset(0)
        return np.array([batch.step(np.array([2 + t % 2])).observation for t in range(60)])

    assert np.array_equal(screens("Pong-v4"), screens("PongNoFrameskip-v4"))
    assert not np.array_equal(screens("Pong-v4"), screens("Pong-v5"))


def test_a_registered_id_wins_over_a_cartridge_of_the_same_name(monkeypatch):
    monkeypatch.setitem(gym.registry, "Tennis-v0", gym.spec("CartPole-v1"))
    assert atari_game("Blackjack-v1") is atari_game("Tennis-v0") is None


@pytest.mark.parametrize(
    ("env", "count", "low", "high"),
    [("Pong", 2, -21, -19), ("Breakout", 20, 0.6, 2.6), ("SpaceInvaders", 8, 90, 250)],
)
def test_random_play_scores_as_published(env, count, low, high):
    batch, rng, episodes = games(env), np.random.default_rng(0), []
    batch.reset(0)
    while len(episodes) < count:
        episodes += batch.step(rng.integers(batch.spaces.actions, size=1)).episodes
    assert low <= np.mean([episode.score for episode in episodes]) <= high


def test_idle_breakout_loses_each_life_in_one_game_and_ends():
    batch = games("Breakout")
    batch.reset(0)
    lives, episodes = [5], []
    for _ in range(300):
        step = noop(batch)
        if episodes := step.episodes:
            break
        if step.terminal[0]:
            lives.append(batch.lives[0])
            assert step.observation[0, 0].any(), "the stack goes on"
    assert lives == [5, 4, 3, 2, 1]
    assert not episodes[0].cut


def test_under_sticky_actions_an_idle_breakout_is_served_every_ball():
    batch = games("ALE/Breakout-v5", num_envs=8, limit=60)  # a missed ball takes about 25 steps
    batch.reset(0)
    steps = [noop(batch) for _ in range(240)]
    lost = np.array([step.terminal for step in steps]).reshape(4, 60, 8).sum(axis=1)
    assert lost.min() >= 1, "each of 32 games lost a life"


def test_fire_is_held_only_under_sticky_actions(scripted):
    for env, presses in ("Amidar-v4", "000100000100"), ("Amidar-v5", "110110110110"):
        batch, sent = games(env), []
        batch.fire = 1
        batch.reset(0)
        for _ in presses:
            noop(batch)
            sent.append(str(batch.emulator.action[0]))
        assert "".join(sent) == presses


def test_a_new_game_follows_the_old_with_no_dummy_step():
    batch = games("Breakout")
    batch.reset(0)
    last = next(step for step in (noop(batch) for _ in range(300)) if step.restarted[0])
    for frames, step in enumerate([last, noop(batch)], 1):
        assert step.observation[0].any(axis=(1, 2)).sum() == frames


def test_pong_has_no_lives_to_lose():
    batch = games("Pong")
    batch.reset(0)
    steps = [noop(batch) for _ in range(150)]
    assert any(step.reward[0] for step in steps)
    assert not any(step.terminal[0] for step in steps)


def test_only_a_fall_in_lives_is_terminal(scripted):
    batch = games("Amidar")
    batch.reset(0)
    steps = [noop(batch) for _ in range(6)]
    assert [step.terminal[0] for step in steps] == [0, 0, 1, 0, 0, 1]
    assert [step.restarted[0] for step in steps] == [0, 0, 0, 0, 0, 1]
    assert steps[-1].episodes == [(30, 6, False, {})]


def test_a_game_without_fire_keeps_the_agents_action():
    assert games("Freeway").fire is None


def test_a_time_limit_truncates_and_keeps_the_true_last_frames():
    cut, uncut = games("Pong", limit=20), games("Pong")
    cut.reset(0), uncut.reset(0)
    for _ in range(20):
        step, reference = noop(cut), noop(uncut)
    assert (step.truncated[0], step.terminal[0], step.episodes[0].length) == (True, False, 20)
    assert np.array_equal(step.final_observation, reference.observation)
    assert not step.observation[0, :3].any(), "no frame of the old game is in the new stack"
    assert noop(cut).observation[0, 2:].any(axis=(1, 2)).all(), "and no dummy step follows"


def test_cutting_one_game_leaves_the_others_alone():
    cut, uncut = games("Breakout", num_envs=2, limit=100), games("Breakout", num_envs=2)
    cut.reset(0), uncut.reset(0)
    cut.length[0] = 70
    for _ in range(60):
        step, reference = noop(cut), noop(uncut)
        assert np.array_equal(step.observation[1], reference.observation[1])
        assert step.terminal[1] == reference.terminal[1]
    assert cut.length.tolist() == [30, 60]


def test_neighbouring_seeds_share_no_games():
    batch, seen = games("Pong", num_envs=3), []
    batch.emulator.reset = lambda seed: (
        seen.extend(seed) or (np.zeros((3, 4, 84, 84)), {"lives": 0})
    )
    batch.reset(0), batch.reset(1)
    assert len(set(seen)) == 6
    assert max(seen) < 2**31


def test_the_crop_is_rows_35_to_195():
    batch = games("Pong", size=80, stack=1, crop=True)
    batch.reset(0)
    frame = [noop(batch) for _ in range(30)][-1].observation[0, 0]
    ale = ALEInterface()
    ale.loadROM(roms.get_rom_path("pong"))
    for _ in range(120):
        ale.act(0)
    margin = ale.getScreenGrayscale()[34:194:2, 0]  # the field lies between two white bars
    assert frame.shape == (80, 80)
    assert np.array_equal(frame[:, 0], margin)


@pytest.mark.parametrize("action", [-1, 6])
def test_an_action_out_of_range_raises_rather_than_hangs(action):
    batch = games("Pong")
    batch.reset(0)
    with pytest.raises(ValueError, match="from 0 to 5"):
        batch.step(np.array([action]))


def test_a_video_shows_the_game_that_is_played_beside_the_agents_frame(monkeypatch):
    pictures, batch, rng = [], games("Breakout-v5", limit=150), np.random.default_rng(0)
    monkeypatch.setattr(video, "video_file", lambda *_: nullcontext(pictures.append))
    with video.showing(batch, 0, "a.mp4", render=False) as watch:
        observation, ended = batch.reset(0), 0
        for action in rng.integers(4, size=(400, 1)):
            watch(observation, action)
            step = batch.step(action)
            observation, ended = step.observation, ended + step.restarted[0]
    rows = [(x[190, 8:152, 0] > 0, x[42 + 114, 167:249, 0] > 60) for x in pictures]
    paddles = [[np.median(np.flatnonzero(row)) for row in pair] for pair in rows]
    assert ended >= 2 and np.corrcoef(np.transpose(paddles))[0, 1] > 0.98
