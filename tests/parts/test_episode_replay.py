import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from common.envs import Step
from common.replay import EpisodeReplay
from common.spaces import Spaces


def filled(capacity, lengths, open_steps=0):
    """Step t of episode e sees (e, t), acts t + 1 and is paid t + 1. Even episodes terminate."""
    replay, steps = EpisodeReplay(capacity, Spaces([2], 1)), []
    for episode, length in enumerate([*lengths, open_steps]):
        for t in range(length):
            ended = np.array([t == length - 1 and episode < len(lengths)])
            terminal, final = ended & (episode % 2 == 0), np.array([[episode, t + 1]])
            step = Step(None, [t + 1], terminal, ended & ~terminal, ended, final, [])
            replay.add(np.array([[episode, t]]), np.array([[t + 1]]), step)
            steps.append((episode, t))
    return replay, steps[-capacity:]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    capacity=st.integers(5, 40),
    lengths=st.lists(st.integers(1, 12) | st.just(60), min_size=1, max_size=12),
    open_steps=st.integers(0, 6),
    length=st.integers(0, 6),
    context=st.integers(0, 4),
)
def test_sequences_are_true_stretches_of_one_episode(
    capacity, lengths, open_steps, length, context
):
    replay, kept = filled(capacity, lengths, open_steps)
    assert len(replay) == len(kept)
    batch, trained = replay.sample(800, length, context, np.random.default_rng(0)), set()
    batch = [field.numpy() for field in batch]
    _, distinct = np.unique(batch[0][0], axis=0, return_index=True)
    for observations, actions, rewards, terminal, mask in (
        [x[:, b] for x in batch] for b in distinct
    ):
        (episode, begin), real = observations[0].astype(int), np.count_nonzero(rewards)
        times = list(range(begin, begin + real + 1))
        assert observations[: real + 1].tolist() == [[episode, t] for t in times]
        assert actions[: real + 1, 0].tolist() == times, "each is the action before"
        assert rewards[:real].tolist() == times[1:]
        over = episode < len(lengths) and episode % 2 == 0 and times[-1] == lengths[episode]
        assert np.flatnonzero(terminal).tolist() == [real - 1] * int(over)
        assert np.flatnonzero(mask).tolist() == list(range(context if begin else 0, real))
        available = sum(e == episode for e, _ in kept)
        assert real == (min(available, length + context) if length else available)
        assert {(episode, t) for t in times[:-1]} <= set(kept)
        trained |= {(episode, begin + t) for t in np.flatnonzero(mask)}
    # Every step is learned from, but for those whose context has been overwritten.
    assert trained == {(e, t) for e, t in kept if (e, 0) in kept or (e, t - context) in kept}


def test_a_restored_replay_keeps_its_steps_and_starts_a_new_episode():
    replay, no = EpisodeReplay(8, Spaces([2], 1)), np.zeros(1, bool)
    replay.load_state_dict(filled(8, [6], open_steps=3)[0].state_dict())
    replay.add(
        np.array([[7, 0]]), np.array([[1]]), Step(None, [1], no, no, no, np.array([[7, 1]]), [])
    )
    batch = replay.sample(99, 0, 0, np.random.default_rng(0))
    starts, lengths = batch.observations[0].tolist(), batch.mask.sum(dim=0).tolist()
    assert set(zip(map(tuple, starts), lengths, strict=True)) == {
        ((0, 2), 4),
        ((1, 0), 3),
        ((7, 0), 1),
    }
